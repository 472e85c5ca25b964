//! A file of sorted entries, with an index in memory that finds any entry with one read.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use tokio_util::sync::CancellationToken;

use super::REMOVED;
use crate::error::check_stop;

const ENTRY_BYTES: usize = size_of::<u128>();
/// A block is one page of 4 KiB.
const BLOCK_ENTRIES: usize = 256;
const BUFFER_BYTES: usize = 64 << 10;

pub(super) struct Run {
    file: File,
    len: u64,
    /// The hash of each block's first entry.
    index: Vec<u128>,
}

type Entries = Box<dyn Iterator<Item = io::Result<u128>>>;

impl Run {
    pub fn len(&self) -> u64 {
        self.len
    }

    /// The entry for `hash`, which may be a removal.
    pub fn find(&self, hash: u128) -> io::Result<Option<u128>> {
        let Some(block) = self.index.partition_point(|&first| first <= hash).checked_sub(1) else {
            return Ok(None);
        };
        let start = (block * BLOCK_ENTRIES) as u64;
        let mut entries = [[0; ENTRY_BYTES]; BLOCK_ENTRIES];
        let entries = &mut entries[..(self.len - start).min(BLOCK_ENTRIES as u64) as usize];
        self.file.read_exact_at(entries.as_flattened_mut(), start * ENTRY_BYTES as u64)?;
        let found = entries.binary_search_by_key(&hash, |it| u128::from_ne_bytes(*it) & !REMOVED);
        Ok(found.ok().map(|at| u128::from_ne_bytes(entries[at])))
    }

    /// Merges sorted `newest` entries with `older` runs, which are given oldest first. Of several
    /// entries for one hash, it keeps the newest.
    pub fn merge(
        newest: Vec<u128>,
        older: Vec<Self>,
        folder: &Path,
        stop: &CancellationToken,
    ) -> io::Result<Self> {
        let most = newest.len() as u64 + older.iter().map(Self::len).sum::<u64>();
        let mut index = Vec::with_capacity(most.div_ceil(BLOCK_ENTRIES as u64) as usize);
        let mut sources: Vec<Entries> = vec![Box::new(newest.into_iter().map(Ok))];
        for run in older.into_iter().rev() {
            sources.push(run.into_entries()?);
        }
        let heads = sources.iter_mut().map(|source| source.next().transpose());
        let mut heads = heads.collect::<io::Result<Vec<_>>>()?;
        let mut output = BufWriter::with_capacity(BUFFER_BYTES, tempfile::tempfile_in(folder)?);
        let mut len = 0;
        // Among equals, `min_by_key` returns the first, which is the newest.
        while let Some(entry) = heads.iter().flatten().copied().min_by_key(|it| it & !REMOVED) {
            let hash = entry & !REMOVED;
            if len % BLOCK_ENTRIES as u64 == 0 {
                check_stop(stop)?;
                index.push(hash);
            }
            output.write_all(&entry.to_ne_bytes())?;
            len += 1;
            for (head, source) in heads.iter_mut().zip(&mut sources) {
                if head.is_some_and(|it| it & !REMOVED == hash) {
                    *head = source.next().transpose()?;
                }
            }
        }
        Ok(Self { file: output.into_inner()?, len, index })
    }

    fn into_entries(mut self) -> io::Result<Entries> {
        self.file.rewind()?;
        let mut reader = BufReader::with_capacity(BUFFER_BYTES, self.file);
        Ok(Box::new((0..self.len).map(move |_| {
            let mut entry = [0; ENTRY_BYTES];
            reader.read_exact(&mut entry).map(|()| u128::from_ne_bytes(entry))
        })))
    }
}
