//! Reads a staged body where it lies.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;

use crate::staging::SPILL_HEADER;

/// A body in memory or in its spill file. A clone has a position of its own.
#[derive(Clone, Debug)]
pub struct BodyReader {
    pub(super) bytes: Bytes,
    /// With the first error in reading it, which a parser would take for damage.
    spilled: Option<Arc<(File, OnceLock<String>)>>,
    size: u64,
    position: u64,
}

impl From<Bytes> for BodyReader {
    fn from(bytes: Bytes) -> Self {
        Self { size: bytes.len() as u64, bytes, spilled: None, position: 0 }
    }
}

impl BodyReader {
    pub(super) fn of_spill_file(file: File, size: u64) -> Self {
        Self { spilled: Some(Arc::new((file, OnceLock::new()))), size, ..Bytes::new().into() }
    }

    /// The size of the body in bytes.
    pub fn size(&self) -> u64 {
        self.size
    }

    pub(super) fn disk_fault(&self) -> Option<&String> {
        self.spilled.as_ref()?.1.get()
    }
}

impl Read for BodyReader {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let start = self.position.min(self.size);
        let length = (self.size - start).min(into.len() as u64) as usize;
        let into = &mut into[..length];
        match self.spilled.as_deref() {
            None => into.copy_from_slice(&self.bytes[start as usize..][..length]),
            Some((file, fault)) => file
                .read_exact_at(into, SPILL_HEADER + start)
                .inspect_err(|error| drop(fault.set(error.to_string())))?,
        }
        self.position += length as u64;
        Ok(length)
    }
}

impl Seek for BodyReader {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(offset) => Some(offset),
            SeekFrom::End(step) => self.size.checked_add_signed(step),
            SeekFrom::Current(step) => self.position.checked_add_signed(step),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}
