//! Appends values to a `.blob` file.

use std::collections::HashSet;
use std::io::{self, IoSlice, Write};
use std::ops::Range;

use bytes::{Bytes, BytesMut};
use crc32fast::Hasher;

use super::{
    ARRAY_MAGIC, BlobError, BlobValue, MAP_MAGIC, NULL, PLACEHOLDER, RECORD_MAGIC, RECORD_TRAILER,
    VERSION, index,
};

/// Linux takes at most this many slices in one vectored write.
const MOST_SLICES: usize = 1024;
const MOST_QUEUED_BYTES: u64 = 4 << 20;

/// Writes a `.blob` file. The [module's example](super) uses one.
///
/// Payloads are never copied: they are queued and then written with vectored writes, so `out` needs
/// no buffer. After an error the file is unusable, and every later call fails.
#[derive(Debug)]
pub struct BlobFileWriter<W> {
    out: W,
    lengths: Vec<i64>,
    /// The size of the file so far, including bytes that are still queued.
    position: u64,
    written: u64,
    queue: Vec<Bytes>,
    /// Header and trailer bytes to be written after everything in `queue`.
    framing: BytesMut,
    broken: bool,
}

impl<W: Write> BlobFileWriter<W> {
    /// Starts an empty file.
    pub fn new(out: W) -> Self {
        let (lengths, queue, framing) = Default::default();
        Self { out, lengths, position: 0, written: 0, queue, framing, broken: false }
    }

    /// How many values have been appended.
    pub fn rows(&self) -> usize {
        self.lengths.len()
    }

    /// The size of the records so far.
    pub fn size(&self) -> u64 {
        self.position
    }

    #[doc(hidden)]
    pub fn output(&mut self) -> &mut W {
        &mut self.out
    }

    /// Appends a row's value, and returns where each of its elements lies in the file.
    pub fn append(&mut self, value: BlobValue) -> Result<BlobValue<Range<u64>>, BlobError> {
        self.append_with(value, |bytes, record| record.put(bytes).map(|()| true))
    }

    /// Appends a value, calling `write` to put each element's bytes into the record. To make an
    /// element NULL, `write` puts nothing and returns false.
    #[doc(hidden)]
    pub fn append_with<T, E: From<BlobError>>(
        &mut self,
        value: BlobValue<T>,
        mut write: impl FnMut(T, &mut Record<W>) -> Result<bool, E>,
    ) -> Result<BlobValue<Range<u64>>, E> {
        if let BlobValue::Map(entries) = &value
            && entries.iter().map(|it| &it.0).collect::<HashSet<_>>().len() < entries.len()
        {
            return Err(BlobError::Unrepresentable("a MAP with the same key twice").into());
        }
        self.begin_call()?;
        let mut record = Record { start: self.position, file: self, crc: Hasher::new() };
        let (mut lengths, key_index) = record.open_collection(&value)?;
        let mut failure = None;
        let ranges = value.filter_map(|position, element| {
            let start = record.payload_position();
            let outcome = failure.is_none().then(|| write(element, &mut record))?;
            let present = outcome.map_err(|error| failure = Some(error)).ok()?;
            let range = present.then(|| start..record.payload_position())?;
            lengths[position] = (range.end - range.start).cast_signed();
            Some(range)
        });
        failure.map_or(Ok(()), Err)?;
        let length = match ranges {
            BlobValue::Null => NULL,
            BlobValue::Placeholder => PLACEHOLDER,
            BlobValue::Scalar(_) => record.close(),
            _ => record.close_collection(key_index, &lengths)?,
        };
        self.lengths.push(length);
        self.broken = false;
        Ok(ranges)
    }

    /// Writes everything that is queued, which frees the payloads' memory.
    pub fn flush(&mut self) -> Result<(), BlobError> {
        self.begin_call()?;
        self.write_queue()?;
        self.broken = false;
        Ok(self.out.flush()?)
    }

    /// Writes the index and returns the output, which the caller should sync.
    pub fn finish(mut self) -> Result<W, BlobError> {
        self.frame(&file_ending(&self.lengths)?);
        self.flush()?;
        Ok(self.out)
    }

    /// Marks the writer as broken. The caller clears the mark when it succeeds, so that any early
    /// return leaves it set.
    fn begin_call(&mut self) -> Result<(), BlobError> {
        if std::mem::replace(&mut self.broken, true) {
            return Err(BlobError::Corrupt("an earlier write to this file failed"));
        }
        Ok(())
    }

    fn frame(&mut self, bytes: &[u8]) {
        self.framing.extend_from_slice(bytes);
        self.position += bytes.len() as u64;
    }

    fn enqueue(&mut self, bytes: Bytes) -> io::Result<()> {
        self.position += bytes.len() as u64;
        let parts = [self.framing.split().freeze(), bytes];
        self.queue.extend(parts.into_iter().filter(|part| !part.is_empty()));
        if self.queue.len() + 2 >= MOST_SLICES || self.position - self.written > MOST_QUEUED_BYTES {
            self.write_queue()?;
        }
        Ok(())
    }

    fn write_queue(&mut self) -> io::Result<()> {
        let parts = self.queue.iter().map(Bytes::as_ref).chain([self.framing.as_ref()]);
        let mut slices: Vec<_> = parts.filter(|it| !it.is_empty()).map(IoSlice::new).collect();
        let mut rest = slices.as_mut_slice();
        while !rest.is_empty() {
            match self.out.write_vectored(rest) {
                Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
                Ok(count) => IoSlice::advance_slices(&mut rest, count),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        self.queue.clear();
        self.framing.clear();
        self.written = self.position;
        Ok(())
    }
}

/// The index and footer that follow records of these lengths. A length may be [`NULL`] or
/// [`PLACEHOLDER`].
pub fn file_ending(lengths: &[i64]) -> Result<Vec<u8>, BlobError> {
    let mut bytes = index::encode(lengths);
    bytes.extend(size_of_index(&bytes)?);
    bytes.push(VERSION);
    Ok(bytes)
}

fn size_of_index(index: &[u8]) -> Result<[u8; 4], BlobError> {
    let size = i32::try_from(index.len()).map_err(|_| BlobError::Unrepresentable("so many values"));
    Ok(size?.to_le_bytes())
}

/// The record that is being written. Its magic number is not written until the first payload byte
/// is, because a scalar that turns out to be NULL has no record at all.
pub struct Record<'a, W> {
    file: &'a mut BlobFileWriter<W>,
    start: u64,
    crc: Hasher,
}

impl<W: Write> Record<'_, W> {
    /// Appends `bytes` to the element that is being written.
    pub fn put(&mut self, bytes: Bytes) -> Result<(), BlobError> {
        self.open();
        self.crc.update(&bytes);
        Ok(self.file.enqueue(bytes)?)
    }

    /// Appends `length` bytes whose CRC is already known. `copy` writes them directly to the
    /// output, so they need not pass through memory.
    pub fn copy_hashed(
        &mut self,
        length: u64,
        crc: u32,
        copy: impl FnOnce(&mut W) -> io::Result<()>,
    ) -> Result<(), BlobError> {
        self.account(length, crc);
        self.file.write_queue()?;
        copy(&mut self.file.out)?;
        self.skip(length);
        Ok(())
    }

    /// Counts `length` payload bytes without writing them. Use it when the output already holds
    /// this record's magic number and payload, as a reused spill file does.
    pub fn adopt(&mut self, length: u64, crc: u32) {
        self.account(length, crc);
        self.file.framing.clear();
        self.skip(length);
    }

    fn skip(&mut self, length: u64) {
        self.file.position += length;
        self.file.written = self.file.position;
    }

    fn account(&mut self, length: u64, crc: u32) {
        self.open();
        self.crc.combine(&Hasher::new_with_initial_len(crc, length));
    }

    fn open(&mut self) {
        if self.file.position == self.start {
            self.crc.update(&RECORD_MAGIC);
            self.file.frame(&RECORD_MAGIC);
        }
    }

    fn payload_position(&self) -> u64 {
        self.file.position.max(self.start + RECORD_MAGIC.len() as u64)
    }

    fn frame(&mut self, bytes: &[u8]) {
        self.open();
        self.crc.update(bytes);
        self.file.frame(bytes);
    }

    /// Writes an ARRAY's or MAP's header, and a MAP's keys. Returns the elements' lengths, all NULL
    /// until the caller fills them in, and a MAP's encoded key index.
    fn open_collection<T>(
        &mut self,
        value: &BlobValue<T>,
    ) -> Result<(Vec<i64>, Option<Vec<u8>>), BlobError> {
        let (magic, count) = match value {
            BlobValue::Array(elements) => (ARRAY_MAGIC, elements.len()),
            BlobValue::Map(entries) => (MAP_MAGIC, entries.len()),
            _ => return Ok((vec![NULL], None)),
        };
        let stored =
            i32::try_from(count).map_err(|_| BlobError::Unrepresentable("so many elements"));
        self.frame(&magic);
        self.frame(&[VERSION]);
        self.frame(&stored?.to_le_bytes());
        let BlobValue::Map(entries) = value else { return Ok((vec![NULL; count], None)) };
        let mut key_lengths = Vec::with_capacity(count);
        for (key, _) in entries {
            self.frame(key.as_deref().unwrap_or_default());
            key_lengths.push(key.as_ref().map_or(NULL, |key| key.len() as i64));
        }
        Ok((vec![NULL; count], Some(index::encode(&key_lengths))))
    }

    fn close_collection(
        mut self,
        keys: Option<Vec<u8>>,
        lengths: &[i64],
    ) -> Result<i64, BlobError> {
        let indexes: Vec<_> = keys.into_iter().chain([index::encode(lengths)]).collect();
        indexes.iter().for_each(|index| self.frame(index));
        for index in &indexes {
            self.frame(&size_of_index(index)?);
        }
        Ok(self.close())
    }

    fn close(mut self) -> i64 {
        let length = self.payload_position() + RECORD_TRAILER - self.start;
        self.frame(&length.to_le_bytes());
        self.file.frame(&self.crc.finalize().to_le_bytes());
        length.cast_signed()
    }
}
