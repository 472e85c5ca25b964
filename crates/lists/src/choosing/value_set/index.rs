//! Finds the number of the first row that has a value, in memory or else on disk.
//!
//! An entry is 88 bits of the value's hash and then 40 of the number. Among a billion values, two
//! share a hash with a chance of 2 in a billion.

use std::io;
use std::path::PathBuf;

use tokio_util::sync::CancellationToken;

use super::ValueHash;
use super::run::{Entries, Run};

const NUMBER: u128 = (1 << 40) - 1;
/// The most runs that one merge reads.
const FAN_IN: usize = 24;
/// In memory, a look-up searches about this many entries.
const SLICE: usize = 8;

/// Gathers the entries of a [`ValueIndex`]. Every method may block.
#[doc(hidden)]
pub struct ValueIndexBuilder {
    recent: Vec<u128>,
    recent_limit: usize,
    runs: Vec<Run>,
    folder: PathBuf,
    stop: CancellationToken,
}

/// Row numbers by value.
#[doc(hidden)]
pub struct ValueIndex(Store);

enum Store {
    /// The entries, and where each of equal ranges of hashes starts among them.
    Memory(Vec<u128>, Vec<usize>),
    Disk(Run),
}

impl ValueIndexBuilder {
    /// Uses about `memory` bytes, and unnamed files in `folder`. `stop` interrupts a long merge.
    pub fn new(memory: u64, folder: PathBuf, stop: CancellationToken) -> Self {
        let recent_limit = (memory / 17).max(4096) as usize;
        Self { recent: Vec::new(), recent_limit, runs: Vec::new(), folder, stop }
    }

    /// Notes that the row with this number has the value.
    pub fn insert(&mut self, ValueHash(hash): ValueHash, number: u64) -> io::Result<()> {
        if self.recent.len() == self.recent.capacity() {
            let room = self.recent.len().max(1024).min(self.recent_limit - self.recent.len());
            self.recent.reserve_exact(room);
        }
        self.recent.push(hash & !NUMBER | u128::from(number));
        if self.recent.len() == self.recent_limit {
            // The newest runs are the small ones.
            let merged = if self.runs.len() % FAN_IN == FAN_IN - 1 { FAN_IN / 2 } else { 0 };
            self.spill(merged)?;
        }
        Ok(())
    }

    fn spill(&mut self, merged: usize) -> io::Result<()> {
        self.recent.sort_unstable();
        let (recent, older) =
            (std::mem::take(&mut self.recent), self.runs.split_off(self.runs.len() - merged));
        self.runs.insert(0, Run::merge(recent, older, &self.folder, &self.stop)?);
        self.runs.sort_by_key(|run| std::cmp::Reverse(run.len));
        Ok(())
    }

    /// Ends the gathering.
    pub fn finish(mut self) -> io::Result<ValueIndex> {
        if !self.runs.is_empty() {
            self.spill(self.runs.len())?;
        }
        if let Some(run) = self.runs.pop() {
            return Ok(ValueIndex(Store::Disk(run)));
        }
        self.recent.sort_unstable();
        let slices = self.recent.len() / SLICE + 1;
        let mut starts = Vec::with_capacity(slices + 1);
        for (at, entry) in self.recent.iter().enumerate() {
            starts.resize(starts.len().max(slice_of(*entry, slices) + 1), at);
        }
        starts.resize(slices + 1, self.recent.len());
        Ok(ValueIndex(Store::Memory(self.recent, starts)))
    }
}

fn slice_of(entry: u128, slices: usize) -> usize {
    (((entry >> 64) * slices as u128) >> 64) as usize
}

impl ValueIndex {
    /// The least number that has this value. It may block.
    pub fn get(&self, ValueHash(hash): ValueHash) -> io::Result<Option<u64>> {
        let least = hash & !NUMBER;
        let found = match &self.0 {
            Store::Disk(run) => run.first_from(least)?,
            Store::Memory(entries, starts) => {
                let slice = slice_of(least, starts.len() - 1);
                let near = &entries[starts[slice]..starts[slice + 1]];
                near.get(near.partition_point(|entry| *entry < least)).copied()
            }
        };
        Ok(found.filter(|entry| entry & !NUMBER == least).map(|entry| (entry & NUMBER) as u64))
    }

    /// Each number whose value a lesser one has too, after the least of those.
    pub fn repeats(&self) -> io::Result<impl Iterator<Item = io::Result<(u64, u64)>>> {
        let entries: Box<dyn Iterator<Item = _>> = match &self.0 {
            Store::Disk(run) => run.entries()? as Entries,
            Store::Memory(entries, _) => Box::new(entries.iter().copied().map(Ok)),
        };
        let mut first = None::<u128>;
        let mut repeat = move |entry: u128| match first.filter(|it| it & !NUMBER == entry & !NUMBER)
        {
            Some(first) => Some(((first & NUMBER) as u64, (entry & NUMBER) as u64)),
            None => first.replace(entry).and(None),
        };
        Ok(entries.filter_map(move |entry| entry.map(&mut repeat).transpose()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_finds_first_rows_and_repeats_in_memory_and_on_disk() {
        let hash = |value: u64| ValueHash::of_key(&value.to_le_bytes(), 0);
        for (memory, rows) in [(1 << 30, 0), (1 << 30, 9000), (0, 9000), (0, 150_000)] {
            let folder = std::env::temp_dir();
            let mut index = ValueIndexBuilder::new(memory, folder, CancellationToken::new());
            // Each value has three rows.
            (0..rows).for_each(|row| index.insert(hash(row % (rows / 3)), row).unwrap());
            let index = index.finish().unwrap();
            for value in (0..rows / 3 + 100).step_by(7) {
                assert_eq!(
                    index.get(hash(value)).unwrap(),
                    Some(value).filter(|it| *it < rows / 3)
                );
            }
            let repeats: Vec<_> = index.repeats().unwrap().map(Result::unwrap).collect();
            assert_eq!(repeats.len() as u64, rows / 3 * 2);
            assert!(repeats.iter().all(|(first, row)| *first == row % (rows / 3) && row > first));
        }
    }
}
