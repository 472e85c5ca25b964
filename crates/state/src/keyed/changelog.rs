//! Appends changes to a [`Log`], and drops its start once a sweep has logged every key again.

use std::fs::File;
use std::hash::Hash;
use std::marker::PhantomData;
use std::sync::Arc;

use super::log::{GROUPS, Log, StateFile};
use crate::encoding::ListEncoder;
use crate::hash::{hash_of, task_for_hash};
use crate::{Error, Host, State};

const FILE_SIZE: u64 = 2 << 20;
/// A tail of up to this size stays in the checkpoint, so that small state makes no files.
pub(super) const TAIL_SIZE: u64 = 256 << 10;

#[derive(Clone, Copy, Default)]
pub(super) struct Amount {
    pub changes: u64,
    pub bytes: u64,
}

pub(super) struct Changelog<K, V> {
    pub log: Log,
    /// What has been logged since the last sweep began, and since the last checkpoint.
    pub kept: Amount,
    pub recent: Amount,
    /// Set during a restore, whose changes are in the log already.
    pub is_muted: bool,
    /// How many files and tail blocks were there when the present sweep began.
    swept: (usize, usize),
    blocks: Vec<ListEncoder>,
    buffered: u64,
    spill: Option<Arc<File>>,
    /// A change cannot fail, so its error waits for the next call that can.
    error: Option<Error>,
    types: PhantomData<fn(K, V)>,
}

impl<K, V> Default for Changelog<K, V> {
    fn default() -> Self {
        let (log, kept, recent, is_muted, swept, buffered, spill, error) = Default::default();
        let (blocks, types) = (vec![ListEncoder::default(); GROUPS], PhantomData);
        Self { log, kept, recent, is_muted, swept, blocks, buffered, spill, error, types }
    }
}

impl<K: State + Hash, V: State> Changelog<K, V> {
    pub(super) fn push(&mut self, key: &K, value: Option<&V>, replaces: bool) {
        if self.is_muted {
            return;
        }
        let hash = hash_of(key);
        let (least, greatest) = self.log.hashes.unwrap_or((hash, hash));
        self.log.hashes = Some((least.min(hash), greatest.max(hash)));
        let size = self.blocks[task_for_hash(hash, GROUPS)].push(&(key, value));
        let size = size.map_err(|error| self.error = Some(error)).unwrap_or(0) as u64;
        for amount in [&mut self.kept, &mut self.recent] {
            *amount = Amount { changes: amount.changes + 1, bytes: amount.bytes + size };
        }
        self.buffered += size;
        self.log.garbage += size * u64::from(replaces);
    }

    pub(super) fn is_full(&self) -> bool {
        self.buffered >= FILE_SIZE
    }

    /// Whether about half of the log will be garbage after `changed` of `keys` are logged.
    pub(super) fn is_wasteful(&self, changed: usize, keys: usize) -> bool {
        self.log.garbage > self.kept.bytes / 2
            || self.kept.changes + changed as u64 >= 2 * keys as u64
    }

    pub(super) fn begin_sweep(&mut self) {
        self.swept = (self.log.files.len(), self.log.tail.len());
        (self.kept, self.log.garbage) = Default::default();
    }

    pub(super) fn end_sweep(&mut self) {
        self.log.files.drain(..self.swept.0);
        self.log.tail.drain(..self.swept.1);
    }

    /// Moves all changes into the log, which a checkpoint can then name.
    pub(super) async fn seal(&mut self, host: &Arc<dyn Host>) -> Result<(), Error> {
        self.error.take().map_or(Ok(()), Err)?;
        for (group, block) in (0..).zip(&mut self.blocks) {
            let bytes = std::mem::take(block).finish::<(K, Option<V>)>()?;
            self.log.tail.extend(bytes.map(|bytes| (group, bytes)));
        }
        self.buffered = 0;
        if self.log.tail_size() > TAIL_SIZE {
            let (spill, blocks) = (self.spill.take(), std::mem::take(&mut self.log.tail));
            let dir = host.spill_dir().to_owned();
            let append = move || {
                let spill = spill.map_or_else(|| tempfile::tempfile_in(dir).map(Arc::new), Ok)?;
                Ok((StateFile::append(spill.clone(), &blocks)?, spill))
            };
            let (file, spill) = host.blocking(append).await?;
            self.log.files.push(file);
            (self.spill, self.swept.1) = (Some(spill), 0);
        }
        Ok(())
    }

    /// The log for a checkpoint. Its spill file goes once that has stored its part.
    pub(super) fn snapshot(&mut self) -> Log {
        (self.spill, self.recent) = Default::default();
        self.log.clone()
    }
}
