//! Memory that is shared with Python. A pipe would take twice the processor time.
//!
//! It is a file of equal slots, which are filled in turn. The reader frees each with a byte.

use std::fs::File;
use std::io::{self, IoSlice, Read, Seek, SeekFrom};
use std::path::Path;

use blobflow_storage::write_all_vectored;

/// Most steps of a scan fit.
const SLOT: u64 = 2 << 20;

pub(crate) struct Ring {
    memory: File,
    freed: File,
    slots: u64,
    filled: u64,
}

impl Ring {
    pub(crate) fn open(memory: &Path, freed: &Path) -> io::Result<Self> {
        let memory = File::options().write(true).open(memory)?;
        Ok(Self {
            slots: memory.metadata()?.len() / SLOT,
            memory,
            freed: File::open(freed)?,
            filled: 0,
        })
    }

    /// Waits for a slot, and returns its offset. It writes nothing if the pieces do not fit in one.
    pub(crate) fn put(&mut self, pieces: &[IoSlice]) -> io::Result<Option<u64>> {
        if self.slots == 0 || pieces.iter().map(|piece| piece.len() as u64).sum::<u64>() > SLOT {
            return Ok(None);
        }
        if self.filled >= self.slots {
            self.freed.read_exact(&mut [0])?;
        }
        let offset = self.memory.seek(SeekFrom::Start(self.filled % self.slots * SLOT))?;
        write_all_vectored(&mut self.memory, pieces.to_vec())?;
        self.filled += 1;
        Ok(Some(offset))
    }
}
