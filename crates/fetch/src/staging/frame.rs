//! Checks the record around a BLOB that is copied from a table.

use blobflow_blob::{RECORD_MAGIC, RECORD_TRAILER, RecordCheck, has_records};
use bytes::Bytes;

use crate::base::{ByteRange, LinkError, Reason};

const MAGIC: u64 = RECORD_MAGIC.len() as u64;

/// The record around a BLOB that is copied from a table. Unchecked, damage would get a new CRC.
pub(crate) struct Frame {
    check: RecordCheck,
    /// The length of the BLOB.
    pub length: u64,
    seen: u64,
    /// Only in a primary-key table's packs is each element a record.
    may_be_element: bool,
}

impl Frame {
    /// Widens `range` to the record, if it may be one's payload.
    pub fn around(uri: &str, range: &mut Option<ByteRange>) -> Option<Box<Self>> {
        let inner = range.filter(|_| has_records(uri))?;
        let (offset, length) = (inner.offset.checked_sub(MAGIC)?, inner.length?);
        let whole = length.checked_add(MAGIC + RECORD_TRAILER)?;
        *range = Some(ByteRange { offset, length: Some(whole) });
        let may_be_element = !uri.ends_with(".managed.blob");
        Some(Self { check: RecordCheck::new(whole), length, seen: 0, may_be_element }.into())
    }

    /// Takes the next bytes of the record, and gives those of the BLOB.
    pub fn strip(&mut self, chunk: Bytes) -> Bytes {
        self.check.update(&chunk);
        let at = |offset: u64| offset.saturating_sub(self.seen).min(chunk.len() as u64) as usize;
        let own = chunk.slice(at(MAGIC)..at(MAGIC + self.length));
        self.seen += chunk.len() as u64;
        own
    }

    /// An element of an ARRAY or MAP that shares its record has no frame, and passes.
    pub fn finish(self) -> Result<(), LinkError> {
        if self.may_be_element && self.check.is_complete() && !self.check.resembles_record() {
            return Ok(());
        }
        self.check.finish().map_err(|damage| LinkError::new(Reason::Body, damage.to_string()))
    }
}
