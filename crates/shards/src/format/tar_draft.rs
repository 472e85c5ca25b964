//! Appends files to a tar archive, without copying their bytes on the way.

use std::io::{self, IoSlice, Write};
use std::path::Path;

use blobflow_fetch::SPILL_HEADER;
use blobflow_runtime::{TaskContext, TaskError};
use blobflow_storage::{Draft, DraftWriter, Unsealed};
use bytes::Bytes;
use crc32fast::Hasher;

use crate::error::ExportError;
use crate::ranges::FileRange;
use crate::sample::Content;

const BLOCK: u64 = 512;
/// Two empty blocks end an archive.
static ZEROS: [u8; 1024] = [0; 1024];
/// Pieces gather up to either limit for one write. Linux takes at most 1,024 in a call.
const GATHERED_BYTES: usize = 1 << 20;
const GATHERED_PIECES: usize = 1000;

/// All methods block.
pub(crate) struct TarDraft {
    file: DraftWriter,
    /// What is still to be written to `file`.
    pieces: Vec<Bytes>,
    gathered_bytes: usize,
    size: u64,
}

impl TarDraft {
    /// Goes on with an archive that has `size` bytes.
    pub(crate) fn new(file: DraftWriter, size: u64) -> Self {
        Self { file, pieces: Vec::new(), gathered_bytes: 0, size }
    }

    pub(crate) fn size(&self) -> u64 {
        self.size
    }

    /// `folder` is only for error messages.
    pub(crate) fn append(
        &mut self,
        name: &str,
        content: &Content,
        folder: &Path,
        context: &TaskContext,
    ) -> Result<FileRange, TaskError> {
        let (fault, length) = (ExportError::output(folder), content.size());
        let head = head(name, length).map_err(&fault)?;
        let padding = length.next_multiple_of(BLOCK) - length;
        let (offset, mut crc) = (self.size + head.len() as u64, Hasher::new());
        self.size += head.len() as u64 + length + padding;
        self.gather(head.into()).map_err(&fault)?;
        if let Some(chunks) = content.in_memory() {
            context.fail_point("export.write").map_err(&fault)?;
            chunks.iter().for_each(|chunk| crc.update(chunk));
            chunks.iter().try_for_each(|chunk| self.gather(chunk.clone())).map_err(&fault)?;
        } else {
            self.flush().map_err(&fault)?;
            match content.spill_file() {
                Some((spill, known)) => {
                    crc = Hasher::new_with_initial(known);
                    self.file.copy_from(spill, SPILL_HEADER, length, known).map_err(&fault)?
                }
                None => {
                    content.write_to(&mut Summing(&mut self.file, &mut crc), folder, context)?
                }
            }
        }
        self.gather(Bytes::from_static(&ZEROS[..padding as usize])).map_err(&fault)?;
        Ok(FileRange { offset, size: length, crc: Some(crc.finalize()) })
    }

    pub(crate) fn end(&mut self) -> io::Result<()> {
        self.gather(Bytes::from_static(&ZEROS))
    }

    /// See [`DraftWriter::pause`].
    pub(crate) fn pause(&mut self, written: &mut Vec<Unsealed>) -> io::Result<Draft> {
        self.flush()?;
        self.file.pause(written)
    }

    fn gather(&mut self, piece: Bytes) -> io::Result<()> {
        self.gathered_bytes += piece.len();
        self.pieces.extend(Some(piece).filter(|piece| !piece.is_empty()));
        let is_full = self.gathered_bytes >= GATHERED_BYTES || self.pieces.len() >= GATHERED_PIECES;
        if is_full { self.flush() } else { Ok(()) }
    }

    fn flush(&mut self) -> io::Result<()> {
        let slices: Vec<_> = self.pieces.iter().map(|piece| IoSlice::new(piece)).collect();
        blobflow_storage::write_all_vectored(&mut self.file, slices)?;
        self.pieces.clear();
        self.gathered_bytes = 0;
        Ok(())
    }
}

struct Summing<'a>(&'a mut DraftWriter, &'a mut Hasher);

impl Write for Summing<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes).inspect(|count| self.1.update(&bytes[..*count]))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

/// The tar header for one file. A long name takes more than one block.
fn head(name: &str, size: u64) -> io::Result<Vec<u8>> {
    let mut header = tar::Header::new_gnu();
    header.set_size(size);
    header.set_mode(0o644);
    header.set_entry_type(tar::EntryType::Regular);
    if header.set_path(name).is_ok() {
        header.set_cksum();
        return Ok(header.as_bytes().to_vec());
    }
    let mut builder = tar::Builder::new(Vec::new());
    builder.append_data(&mut header, name, io::empty())?;
    Ok(std::mem::take(builder.get_mut()))
}
