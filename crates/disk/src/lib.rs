//! Keeps keyed state on disk, in [fjall](https://docs.rs/fjall)'s log-structured merge trees.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use blobflow_runtime::{SortedStore, StateBackend};
use fjall::config::{PartitioningPolicy, PinningPolicy};
use fjall::{Database, Keyspace, KeyspaceCreateOptions};

/// Fewer changes than this go through the memtable, and more become a table at once.
const BULK: usize = 16_384;
/// With this many tables in the first level, writes wait for compaction.
const MOST_FIRST_LEVEL_TABLES: usize = 20;

/// Lets keyed state outgrow memory. Each task of a node caches its latest keys, and moves them to its
/// spill directory whenever the cache is full.
///
/// Keys that are equal must serialize to equal bytes, of at most 65,526.
///
/// ```
/// use blobflow_disk::OnDisk;
/// use blobflow_runtime::Job;
///
/// let job = Job::builder("state").spill_root("/mnt/ssd").keyed_state(OnDisk::new()).build();
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct OnDisk {
    cached_keys: usize,
}

impl OnDisk {
    /// Caches 250,000 keys in each task.
    pub fn new() -> Self {
        Self { cached_keys: 250_000 }
    }

    /// Sets how many keys each task caches. Choose fewer for large values.
    pub fn cached_keys(self, cached_keys: usize) -> Self {
        Self { cached_keys }
    }
}

impl Default for OnDisk {
    fn default() -> Self {
        Self::new()
    }
}

fn fault(error: fjall::Error) -> io::Error {
    match error {
        fjall::Error::Io(cause) | fjall::Error::Storage(fjall::LsmError::Io(cause)) => cause,
        other => io::Error::other(other),
    }
}

impl StateBackend for OnDisk {
    fn cached_keys(&self) -> usize {
        self.cached_keys
    }

    fn create(&self, folder: &Path) -> io::Result<Arc<dyn SortedStore>> {
        let builder = Database::builder(folder).worker_threads(1).max_cached_files(Some(64));
        let database = builder.cache_size(32 << 20).manual_journal_persist(true).open();
        let database = database.map_err(fault)?;
        // With all filters in memory, a new key costs no read.
        let options = KeyspaceCreateOptions::default()
            .manual_journal_persist(true)
            .max_memtable_size(16 << 20)
            .filter_block_partitioning_policy(PartitioningPolicy::all(false))
            .filter_block_pinning_policy(PinningPolicy::all(true));
        let rows = database.keyspace("rows", || options).map_err(fault)?;
        Ok(Arc::new(Tree { rows, database }))
    }
}

struct Tree {
    rows: Keyspace,
    database: Database,
}

/// The store panics on a longer key.
fn check_size(key: &[u8]) -> io::Result<()> {
    let refuse = |_| io::Error::other("a key is over 64 KiB, too long for the disk; use its hash");
    u16::try_from(key.len()).map(drop).map_err(refuse)
}

impl Tree {
    fn write_rows(&self, changes: Vec<(Vec<u8>, Option<Vec<u8>>)>) -> fjall::Result<()> {
        if changes.len() < BULK {
            return changes.into_iter().try_for_each(|(key, value)| match value {
                Some(value) => self.rows.insert(key, value),
                None => self.rows.remove(key),
            });
        }
        // Unlike an insert, a bulk write does not wait by itself.
        while self.rows.l0_table_count() > MOST_FIRST_LEVEL_TABLES
            && self.database.active_compactions() > 0
        {
            std::thread::sleep(Duration::from_millis(5));
        }
        let mut table = self.rows.start_ingestion()?;
        changes.into_iter().try_for_each(|(key, value)| match value {
            Some(value) => table.write(key, value),
            None => table.write_tombstone(key),
        })?;
        table.finish()
    }
}

impl SortedStore for Tree {
    fn get(&self, key: &[u8]) -> io::Result<Option<Vec<u8>>> {
        check_size(key)?;
        Ok(self.rows.get(key).map_err(fault)?.map(|value| value.to_vec()))
    }

    fn write(&self, changes: Vec<(Vec<u8>, Option<Vec<u8>>)>) -> io::Result<()> {
        changes.iter().try_for_each(|(key, _)| check_size(key))?;
        self.write_rows(changes).map_err(fault)
    }

    fn scan(&self, start: &[u8], limit: usize) -> io::Result<Vec<(Vec<u8>, Vec<u8>)>> {
        let rows = self.rows.range(start..).take(limit).map(|row| row.into_inner());
        rows.map(|row| row.map(|(key, value)| (key.to_vec(), value.to_vec())).map_err(fault))
            .collect()
    }
}
