//! Sorts more entries than fit in memory.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek, Write};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

/// How much is sorted in memory at a time.
pub const RUN_BYTES: usize = 32 << 20;
const READ_BUFFER: usize = 16 << 10;

/// An external merge sort. Entries with equal keys keep the order in which they were pushed.
pub struct Sorter {
    dir: PathBuf,
    run_bytes: usize,
    bytes: Vec<u8>,
    slots: Vec<Slot>,
    spill: Option<File>,
    /// Where each run starts in the spill file, and how many entries it has.
    runs: Vec<(u64, usize)>,
}

/// Where an entry lies in memory.
struct Slot {
    /// The key's first bytes, which settle most comparisons without a cache miss.
    head: u128,
    key: usize,
    value: usize,
    end: usize,
}

impl Sorter {
    /// Keeps about `run_bytes` in memory, and the rest in a nameless file in `dir`.
    pub fn new(dir: PathBuf, run_bytes: usize) -> Self {
        Self { dir, run_bytes, bytes: Vec::new(), slots: Vec::new(), spill: None, runs: Vec::new() }
    }

    /// Adds an entry whose key and value are the concatenations of these parts.
    pub fn push(&mut self, key_parts: &[&[u8]], value_parts: &[&[u8]]) {
        let key = self.bytes.len();
        key_parts.iter().for_each(|part| self.bytes.extend_from_slice(part));
        let value = self.bytes.len();
        let (mut head, known) = ([0; 16], (value - key).min(16));
        head[..known].copy_from_slice(&self.bytes[key..key + known]);
        value_parts.iter().for_each(|part| self.bytes.extend_from_slice(part));
        self.slots.push(Slot {
            head: u128::from_be_bytes(head),
            key,
            value,
            end: self.bytes.len(),
        });
    }

    /// Whether it is time to [spill](Self::spill).
    pub fn is_full(&self) -> bool {
        self.bytes.len() + self.slots.len() * size_of::<Slot>() >= self.run_bytes
    }

    /// Moves what is in memory to disk, as one sorted run.
    pub fn spill(&mut self) -> io::Result<()> {
        self.sort();
        let file = match &mut self.spill {
            Some(file) => file,
            none => none.insert(tempfile::tempfile_in(&self.dir)?),
        };
        self.runs.push((file.stream_position()?, self.slots.len()));
        let mut output = BufWriter::with_capacity(1 << 20, file);
        for slot in self.slots.drain(..) {
            for part in [&self.bytes[slot.key..slot.value], &self.bytes[slot.value..slot.end]] {
                let size = u32::try_from(part.len()).map_err(|_| io::ErrorKind::FileTooLarge)?;
                output.write_all(&size.to_le_bytes())?;
                output.write_all(part)?;
            }
        }
        self.bytes.clear();
        output.flush()
    }

    /// Hands over every key and value, in order.
    pub fn drain<E: From<io::Error>>(
        mut self,
        mut visit: impl FnMut(&[u8], &[u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        if self.spill.is_some() {
            self.spill()?;
        }
        let Some(file) = self.spill.take() else {
            self.sort();
            return self.slots.iter().try_for_each(|slot| {
                visit(&self.bytes[slot.key..slot.value], &self.bytes[slot.value..slot.end])
            });
        };
        drop((self.bytes, self.slots));
        let (mut inputs, mut heads) = (Vec::new(), BinaryHeap::new());
        for (offset, entries) in self.runs.into_iter().filter(|run| run.1 > 0) {
            let mut input = BufReader::with_capacity(READ_BUFFER, At { file: &file, offset });
            let mut key = Vec::new();
            read_part(&mut input, &mut key)?;
            heads.push(Reverse((key, inputs.len(), entries)));
            inputs.push(input);
        }
        let mut value = Vec::new();
        while let Some(mut head) = heads.peek_mut() {
            let Reverse((key, run, entries)) = &mut *head;
            read_part(&mut inputs[*run], &mut value)?;
            visit(key, &value)?;
            *entries -= 1;
            match entries {
                0 => drop(PeekMut::pop(head)),
                _ => read_part(&mut inputs[*run], key)?,
            }
        }
        Ok(())
    }

    fn sort(&mut self) {
        let rest = |slot: &Slot| (&self.bytes[slot.key..slot.value], slot.key);
        self.slots.sort_unstable_by(|a, b| a.head.cmp(&b.head).then_with(|| rest(a).cmp(&rest(b))));
    }
}

fn read_part(input: &mut impl Read, part: &mut Vec<u8>) -> io::Result<()> {
    let mut size = [0; 4];
    input.read_exact(&mut size)?;
    part.resize(u32::from_le_bytes(size) as usize, 0);
    input.read_exact(part)
}

/// Reads a shared file from an offset, without moving the file's cursor.
struct At<'a> {
    file: &'a File,
    offset: u64,
}

impl Read for At<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.file.read_at(buffer, self.offset).inspect(|count| self.offset += *count as u64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_equals_a_stable_sort_with_any_number_of_runs() {
        let (dir, mut random) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(5));
        for run_bytes in [1, 2000, RUN_BYTES] {
            let mut sorter = Sorter::new(dir.path().to_owned(), run_bytes);
            let mut expected = Vec::new();
            for arrival in 0..600_u32 {
                let mut key = vec![0; random.usize(..20)];
                key.push(random.u8(..3));
                sorter.push(&[&key], &[&arrival.to_le_bytes()]);
                expected.push((key, arrival.to_le_bytes().to_vec()));
                if sorter.is_full() {
                    sorter.spill().unwrap();
                }
            }
            expected.sort_by(|a, b| a.0.cmp(&b.0));
            let mut sorted = Vec::new();
            let keep = |key: &[u8], value: &[u8]| -> io::Result<()> {
                sorted.push((key.to_vec(), value.to_vec()));
                Ok(())
            };
            sorter.drain(keep).unwrap();
            assert_eq!(sorted, expected);
        }
    }
}
