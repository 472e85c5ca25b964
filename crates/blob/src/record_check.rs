//! Checks a record's frame and CRC.

use super::BlobError::{self, Corrupt};
use super::{RECORD_MAGIC, RECORD_TRAILER};

/// Checks one whole record, whose bytes may come in any number of pieces.
#[derive(Debug)]
pub struct RecordCheck {
    length: u64,
    seen: u64,
    crc: crc32fast::Hasher,
    /// The magic and the trailer.
    frame: Vec<u8>,
}

/// Whether `uri` is a table's `.blob` file or pack. Any other file may hold anything.
pub fn has_records(uri: &str) -> bool {
    uri.ends_with(".blob") && uri.rsplit('/').nth(1).is_some_and(|it| it.starts_with("bucket-"))
}

impl RecordCheck {
    /// `length` is the record's in the index, which counts its magic and its trailer.
    pub fn new(length: u64) -> Self {
        Self { length, seen: 0, crc: crc32fast::Hasher::new(), frame: Vec::new() }
    }

    /// Checks a record that is in memory.
    pub fn whole(record: &[u8]) -> Result<(), BlobError> {
        let mut check = Self::new(record.len() as u64);
        check.update(record);
        check.finish()
    }

    /// Takes the next bytes, and gives back those past the record's end.
    pub fn update<'a>(&mut self, bytes: &'a [u8]) -> &'a [u8] {
        let at = |offset: u64| offset.saturating_sub(self.seen).min(bytes.len() as u64) as usize;
        let from_end = |count| at(self.length.saturating_sub(count));
        let (own, rest) = bytes.split_at(from_end(0));
        self.crc.update(&own[..from_end(4)]);
        self.frame.extend(&own[..at(RECORD_MAGIC.len() as u64).min(own.len())]);
        self.frame.extend(&own[from_end(RECORD_TRAILER)..]);
        self.seen += own.len() as u64;
        rest
    }

    /// Whether it has had all of the record.
    pub fn is_complete(&self) -> bool {
        self.seen == self.length
    }

    /// Whether either end of all the bytes is a record's. A small length may be there by chance.
    pub fn resembles_record(&self) -> bool {
        let trailer = self.frame.get(RECORD_MAGIC.len()..).unwrap_or_default();
        self.frame.starts_with(&RECORD_MAGIC)
            || self.length > 4096 && trailer.starts_with(&self.length.to_le_bytes())
    }

    fn is_framed(&self) -> bool {
        let trailer = self.frame.strip_prefix(&RECORD_MAGIC).unwrap_or_default();
        self.is_complete() && trailer.starts_with(&self.length.to_le_bytes())
    }

    /// Fails unless it has had all of the record, as that was written.
    pub fn finish(self) -> Result<(), BlobError> {
        if !self.is_framed() {
            return Err(Corrupt("a record does not match the index"));
        }
        if !self.frame.ends_with(&self.crc.finalize().to_le_bytes()) {
            return Err(Corrupt("a record's CRC is wrong"));
        }
        Ok(())
    }
}
