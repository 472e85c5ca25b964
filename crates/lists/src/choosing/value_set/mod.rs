//! A set of values that moves to disk when it outgrows its memory.
//!
//! It is a small log-structured merge tree of 128-bit hashes. New entries gather in a hash table.
//! A full table is written out as a sorted run, and runs of similar size are merged, so there are
//! few of them. A Bloom filter spares most new values the search through the runs.

mod hashes;
mod index;
mod run;

use std::collections::HashSet;
use std::hash::{BuildHasherDefault, Hasher};
use std::io;
use std::path::PathBuf;

use tokio_util::sync::CancellationToken;

pub use self::hashes::{ValueHash, hash_values};
pub use self::index::{ValueIndex, ValueIndexBuilder};
use self::run::Run;

/// A slot of the hash table, and its share of the copy that is sorted for a run.
const SLOT_BYTES: u64 = 17 + 14;
const LEAST_MEMORY: u64 = 64 << 10;

/// A set of hashed values within a memory limit. Every method may block.
#[doc(hidden)]
pub struct ValueSet {
    recent: HashSet<u128, BuildHasherDefault<LowBits>>,
    recent_limit: usize,
    /// Oldest first.
    runs: Vec<Run>,
    /// Covers the runs. It is empty until the first is written.
    bloom: Vec<u64>,
    bloom_words: usize,
    folder: PathBuf,
    stop: CancellationToken,
}

impl ValueSet {
    /// Uses about `memory` bytes, and unnamed files in `folder`. `stop` interrupts a long merge.
    pub fn new(memory: u64, folder: PathBuf, stop: CancellationToken) -> Self {
        let memory = memory.max(LEAST_MEMORY);
        // The standard hash table has a power of two of slots, and fills seven eighths of them.
        let slots = 1_u64 << (memory / 2 / SLOT_BYTES).ilog2();
        Self {
            recent: HashSet::default(),
            recent_limit: (slots / 8 * 7) as usize,
            runs: Vec::new(),
            bloom: Vec::new(),
            // This leaves an eighth for the runs' indexes and the buffers of a merge.
            bloom_words: (memory / 8 * 3 / 8) as usize,
            folder,
            stop,
        }
    }

    /// Whether the value is in the set.
    pub fn contains(&self, ValueHash(hash): ValueHash) -> io::Result<bool> {
        let is_recent = self.recent.contains(&hash);
        if is_recent || self.runs.is_empty() {
            return Ok(is_recent);
        }
        let (word, bits) = bloom_place(hash, self.bloom.len());
        if self.bloom[word] & bits == bits {
            for run in self.runs.iter().rev() {
                if run.contains(hash)? {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }

    /// Adds a value without looking whether it is there already.
    pub fn insert(&mut self, value: ValueHash) -> io::Result<()> {
        self.recent.insert(value.0);
        if self.recent.len() >= self.recent_limit { self.spill() } else { Ok(()) }
    }

    /// Adds a value, and tells whether it is new.
    pub fn add(&mut self, value: ValueHash) -> io::Result<bool> {
        if self.contains(value)? { Ok(false) } else { self.insert(value).map(|()| true) }
    }

    fn spill(&mut self) -> io::Result<()> {
        let mut entries: Vec<_> = self.recent.drain().collect();
        entries.sort_unstable();
        self.bloom.resize(self.bloom_words, 0);
        for &entry in &entries {
            let (word, bits) = bloom_place(entry, self.bloom.len());
            self.bloom[word] |= bits;
        }
        // Absorb each run that is not much larger than all newer entries together. The sizes of
        // the remaining runs then grow geometrically.
        let (mut size, mut kept) = (entries.len() as u64, self.runs.len());
        while kept > 0 && self.runs[kept - 1].len <= size + size / 2 {
            kept -= 1;
            size += self.runs[kept].len;
        }
        let merged = Run::merge(entries, self.runs.split_off(kept), &self.folder, &self.stop)?;
        self.runs.push(merged);
        Ok(())
    }
}

/// A hash's word in the Bloom filter, and its two bits there. The word comes from the highest
/// bits, so that sorted entries fill the filter from front to back.
fn bloom_place(hash: u128, words: usize) -> (usize, u64) {
    let word = ((hash >> 64) * words as u128) >> 64;
    (word as usize, 1 << ((hash >> 8) & 63) | 1 << ((hash >> 14) & 63))
}

/// Entries are hashes already, so the table uses their bits as they are.
#[derive(Default)]
struct LowBits(u64);

impl Hasher for LowBits {
    fn write(&mut self, bytes: &[u8]) {
        self.0 = xxhash_rust::xxh3::xxh3_64(bytes);
    }

    fn write_u128(&mut self, entry: u128) {
        self.0 = entry as u64;
    }

    fn finish(&self) -> u64 {
        self.0
    }
}

#[cfg(test)]
mod tests {
    use xxhash_rust::xxh3::xxh3_128;

    use super::*;

    #[test]
    fn it_agrees_with_a_plain_set_through_spills_and_merges() {
        let folder = tempfile::tempdir().unwrap();
        let mut set = ValueSet::new(0, folder.path().into(), CancellationToken::new());
        let (mut plain, mut random) = (HashSet::new(), fastrand::Rng::with_seed(7));
        let mut most_runs = 0;
        for _ in 0..100_000 {
            let number = random.u32(..40_000);
            let value = ValueHash(xxh3_128(&number.to_le_bytes()));
            assert_eq!(set.contains(value).unwrap(), plain.contains(&number), "{number}");
            plain.insert(number);
            set.insert(value).unwrap();
            most_runs = most_runs.max(set.runs.len());
        }
        assert!((3..=8).contains(&most_runs), "{most_runs} runs");
        assert!(set.recent.capacity() <= 2 * set.recent_limit);
    }
}
