//! The redb file that holds an index, and the edits that change it.

use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use blobflow_runtime::{BoxError, CancellationToken, Cancelled};
use redb::{BackendError, Database, ReadOnlyTable, ReadableDatabase, TableDefinition};
use tempfile::NamedTempFile;

use blobflow_columns::sorter::Sorter;

const ENTRIES: TableDefinition<&[u8], &[u8]> = TableDefinition::new("entries");

pub(super) type Entries = ReadOnlyTable<&'static [u8], &'static [u8]>;

/// The first byte of a row's key. The lookup key follows, and then the row's `Identity`.
pub(super) const ROW: &[u8] = &[0];
/// The first byte of a pointer's key. A primary key follows. The value is the key of that row.
pub(super) const POINTER: &[u8] = &[1];

// An edit is a sorter entry whose value starts with one of these.
/// Stores the rest of the value.
pub(super) const PUT: &[u8] = &[0];
/// Removes the entry, and its row if it is a pointer.
pub(super) const DELETE: &[u8] = &[1];
/// Replaces a pointer's row. The rest is the u64 size of the row's key, that key, and the row.
pub(super) const MOVE: &[u8] = &[2];

/// A redb database in a temporary file, which is deleted on drop.
pub(super) struct Store {
    database: Database,
    file: NamedTempFile,
}

impl Store {
    pub fn create(dir: &Path, memory: usize) -> Result<Self, BoxError> {
        let file = tempfile::Builder::new().prefix("lookup-").suffix(".redb").tempfile_in(dir)?;
        let backend = Unsynced(file.as_file().try_clone()?);
        let database = redb::Builder::new().set_cache_size(memory).create_with_backend(backend)?;
        Ok(Self { database, file })
    }

    /// Applies all edits or none, and returns a read-only view of the result.
    pub fn apply(&self, edits: Sorter, abandoned: &CancellationToken) -> Result<Entries, BoxError> {
        let transaction = self.database.begin_write()?;
        let mut entries = transaction.open_table(ENTRIES)?;
        edits.drain(|key, edit| -> Result<(), BoxError> {
            if abandoned.is_cancelled() {
                return Err(Cancelled.into());
            }
            let (kind, value) = edit.split_at(1);
            if kind == PUT {
                entries.insert(key, value)?;
                return Ok(());
            }
            let old = entries.remove(key)?.filter(|_| key.starts_with(POINTER));
            if let Some(old_row) = old.map(|pointer| pointer.value().to_vec()) {
                entries.remove(old_row.as_slice())?;
            }
            if kind == MOVE
                && let Some((size, rest)) = value.split_first_chunk()
            {
                let (row_key, row) = rest.split_at(u64::from_le_bytes(*size) as usize);
                entries.insert(key, row_key)?;
                entries.insert(row_key, row)?;
            }
            Ok(())
        })?;
        drop(entries);
        transaction.commit()?;
        Ok(self.database.begin_read()?.open_table(ENTRIES)?)
    }

    /// The disk space in use. The file is sparse, so its length would overstate that.
    pub fn disk_bytes(&self) -> std::io::Result<u64> {
        Ok(self.file.as_file().metadata()?.blocks() * 512)
    }
}

/// A redb backend that skips fsync, because a cache never outlives its process.
#[derive(Debug)]
struct Unsynced(File);

impl redb::StorageBackend for Unsynced {
    fn len(&self) -> Result<u64, BackendError> {
        Ok(self.0.metadata()?.len())
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        Ok(self.0.read_exact_at(out, offset)?)
    }

    fn set_len(&self, len: u64) -> Result<(), BackendError> {
        Ok(self.0.set_len(len)?)
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        Ok(())
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), BackendError> {
        Ok(self.0.write_all_at(data, offset)?)
    }
}
