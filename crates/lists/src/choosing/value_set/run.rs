//! A file of sorted entries, with an index in memory that finds any entry with one read.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use tokio_util::sync::CancellationToken;

use crate::error::check_stop;

const ENTRY_BYTES: usize = size_of::<u128>();
/// A block is one page of 4 KiB.
const BLOCK_ENTRIES: usize = 256;
const BUFFER_BYTES: usize = 64 << 10;

pub(super) struct Run {
    file: File,
    pub len: u64,
    /// Each block's first entry.
    index: Vec<u128>,
}

pub(super) type Entries = Box<dyn Iterator<Item = io::Result<u128>>>;

impl Run {
    pub fn contains(&self, hash: u128) -> io::Result<bool> {
        Ok(self.first_from(hash)? == Some(hash))
    }

    /// The first entry that is not below `least`.
    pub fn first_from(&self, least: u128) -> io::Result<Option<u128>> {
        let Some(block) = self.index.partition_point(|&first| first <= least).checked_sub(1) else {
            return Ok(self.index.first().copied());
        };
        let start = (block * BLOCK_ENTRIES) as u64;
        let mut entries = [[0; ENTRY_BYTES]; BLOCK_ENTRIES];
        let entries = &mut entries[..(self.len - start).min(BLOCK_ENTRIES as u64) as usize];
        self.file.read_exact_at(entries.as_flattened_mut(), start * ENTRY_BYTES as u64)?;
        let at = entries.partition_point(|it| u128::from_ne_bytes(*it) < least);
        let found = entries.get(at).map(|it| u128::from_ne_bytes(*it));
        Ok(found.or(self.index.get(block + 1).copied()))
    }

    /// Merges sorted `newest` entries with `older` runs, and keeps each entry once.
    pub fn merge(
        newest: Vec<u128>,
        older: Vec<Self>,
        folder: &Path,
        stop: &CancellationToken,
    ) -> io::Result<Self> {
        let most = newest.len() as u64 + older.iter().map(|run| run.len).sum::<u64>();
        let mut index = Vec::with_capacity(most.div_ceil(BLOCK_ENTRIES as u64) as usize);
        let mut sources: Vec<Entries> = vec![Box::new(newest.into_iter().map(Ok))];
        for run in older {
            sources.push(run.entries()?);
        }
        let heads = sources.iter_mut().map(|source| source.next().transpose());
        let mut heads = heads.collect::<io::Result<Vec<_>>>()?;
        let mut output = BufWriter::with_capacity(BUFFER_BYTES, tempfile::tempfile_in(folder)?);
        let mut len = 0;
        while let Some(entry) = heads.iter().flatten().copied().min() {
            if len % BLOCK_ENTRIES as u64 == 0 {
                check_stop(stop)?;
                index.push(entry);
            }
            output.write_all(&entry.to_ne_bytes())?;
            len += 1;
            for (head, source) in heads.iter_mut().zip(&mut sources) {
                if *head == Some(entry) {
                    *head = source.next().transpose()?;
                }
            }
        }
        Ok(Self { file: output.into_inner()?, len, index })
    }

    pub fn entries(&self) -> io::Result<Entries> {
        let mut reader = BufReader::with_capacity(BUFFER_BYTES, self.file.try_clone()?);
        reader.rewind()?;
        Ok(Box::new((0..self.len).map(move |_| {
            let mut entry = [0; ENTRY_BYTES];
            reader.read_exact(&mut entry).map(|()| u128::from_ne_bytes(entry))
        })))
    }
}
