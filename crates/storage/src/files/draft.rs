//! A hidden file that keeps growing across checkpoints and runs.
//!
//! It consists of pieces, which publishing joins. In a bucket each checkpoint ends a piece, since an
//! object cannot be appended to. In a local folder each run has one, since a run that was taken over
//! may still write to its own.

use std::fmt::Display;
use std::io::{self, Read, Write};
use std::path::Path;
use std::sync::Arc;

use blobflow_runtime::Cancelled;
use crc32fast::Hasher;
use serde::{Deserialize, Serialize};

use crate::{Folder, OutputError, OutputFile, Outputs, Unsealed};

/// A draft's pieces, in order. It is what a checkpoint stores.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Draft(Vec<Piece>);

/// The first `size` bytes of a file.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Piece {
    name: String,
    size: u64,
    crc: Option<u32>,
}

impl Draft {
    /// A draft of files with these names and sizes, and no checksums.
    pub fn of(pieces: Vec<(String, u64)>) -> Self {
        Self(pieces.into_iter().map(|(name, size)| Piece { name, size, crc: None }).collect())
    }

    /// The size in bytes.
    pub fn size(&self) -> u64 {
        self.0.iter().map(|piece| piece.size).sum()
    }

    /// The names of its files.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|piece| piece.name.as_str())
    }

    /// Reads all pieces as one file.
    pub fn reader(&self, folder: &Folder) -> DraftReader {
        let (folder, pieces) = (folder.clone(), self.0.clone().into_iter());
        let (piece, crc, left) = Default::default();
        DraftReader { folder, pieces, piece, open: Box::new(io::empty()), crc, left }
    }

    /// Whether [`Draft::publish`] renames it, and so reads none of it.
    pub fn is_renamed(&self, folder: &Folder) -> bool {
        self.0.len() == 1 && !folder.is_remote()
    }

    /// Gives the draft's bytes the final name `name`. Call [`Draft::remove`] afterwards. It blocks.
    pub fn publish(&self, folder: &Folder, name: &str) -> Result<(), OutputError> {
        let path = folder.root().join(name);
        if self.is_renamed(folder) {
            let only = &self.0[0];
            if folder.size_of(&only.name)? != Some(only.size) {
                return Err(OutputError { path, cause: only.fault(folder, "its size is wrong") });
            }
            return folder.rename(&folder.root().join(&only.name), name);
        }
        self.copy_to(folder, name)
    }

    /// Like [`Draft::publish`], but it always reads and checks the pieces, which may have grown since.
    pub fn copy_to(&self, folder: &Folder, name: &str) -> Result<(), OutputError> {
        let (mut file, path) = (folder.create(name)?, folder.root().join(name));
        io::copy(&mut self.reader(folder), &mut file).map_err(OutputError::at(&path))?;
        file.finish()
    }

    /// Removes the pieces that still exist. It blocks.
    pub fn remove(&self, folder: &Folder) -> Result<(), OutputError> {
        self.names().try_for_each(|name| folder.remove(name))
    }
}

impl Piece {
    fn fault(&self, folder: &Folder, why: impl Display) -> io::Error {
        let (path, why) = (folder.root().join(&self.name), why.to_string());
        // A parser passes the reader's own error on.
        if why.contains(&self.name) {
            return io::Error::other(why);
        }
        io::Error::other(format!(
            "cannot read the draft {} ({why}); if it is damaged or gone, restore it or use a new \
             folder",
            path.display()
        ))
    }
}

/// Reads a [`Draft`], and blocks. It fails in place of the last bytes of a piece that is damaged.
pub struct DraftReader {
    folder: Folder,
    pieces: std::vec::IntoIter<Piece>,
    piece: Piece,
    open: Box<dyn Read + Send>,
    crc: Hasher,
    /// The bytes still to come from `open`.
    left: u64,
}

impl DraftReader {
    /// How many bytes are still to come.
    pub fn unread(&self) -> u64 {
        self.left + self.pieces.as_slice().iter().map(|piece| piece.size).sum::<u64>()
    }

    /// An error that names the piece which was read last.
    pub fn fault(&self, why: impl Display) -> io::Error {
        self.piece.fault(&self.folder, why)
    }
}

impl Read for DraftReader {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        if self.folder.stop.is_cancelled() {
            return Err(io::Error::other(Cancelled));
        }
        while self.left == 0 {
            let Some(piece) = self.pieces.next() else { return Ok(0) };
            (self.left, self.crc, self.piece) = (piece.size, Hasher::new(), piece);
            let opened = self.folder.open(&self.piece.name, self.left);
            self.open = opened.map_err(|error| self.fault(error.cause))?;
        }
        let count = self.open.read(into).map_err(|error| self.fault(error))?;
        if count == 0 && !into.is_empty() {
            return Err(self.fault("it is cut short"));
        }
        self.left -= count as u64;
        self.crc.update(&into[..count]);
        if self.left == 0 && self.piece.crc.is_some_and(|crc| crc != self.crc.clone().finalize()) {
            return Err(self.fault("its checksum is wrong"));
        }
        Ok(count)
    }
}

/// Appends to a [`Draft`]. All methods block.
pub struct DraftWriter {
    folder: Folder,
    outputs: Arc<Outputs>,
    /// The pieces before the open one.
    closed: Draft,
    /// Whether the last of them is a local file that this writer made.
    can_reopen: bool,
    open: Option<(String, OutputFile)>,
    /// Of the piece that this writer began last.
    crc: Hasher,
}

impl DraftWriter {
    /// Continues `draft`, which may be empty. No file is touched until the first write.
    pub fn new(draft: Draft, folder: &Folder, outputs: &Arc<Outputs>) -> Self {
        let (folder, outputs) = (folder.clone(), outputs.clone());
        Self { folder, outputs, closed: draft, can_reopen: false, open: None, crc: Hasher::new() }
    }

    /// Appends a range of a local file, whose CRC-32 is `crc`, without passing it through memory.
    pub fn copy_from(&mut self, file: &Path, offset: u64, length: u64, crc: u32) -> io::Result<()> {
        self.file()?.copy_from(file, offset, length)?;
        self.crc.combine(&Hasher::new_with_initial_len(crc, length));
        Ok(())
    }

    /// Closes the open file, and returns the draft so far. The file is added to `written`, and must
    /// be made durable and kept before the next write.
    pub fn pause(&mut self, written: &mut Vec<Unsealed>) -> io::Result<Draft> {
        if let Some((name, file)) = self.open.take() {
            let (file, size) = file.close()?;
            self.closed.0.push(Piece { name, size, crc: Some(self.crc.clone().finalize()) });
            self.can_reopen = !self.folder.is_remote();
            written.push(file);
        }
        Ok(self.closed.clone())
    }

    fn file(&mut self) -> io::Result<&mut OutputFile> {
        let root = self.folder.root();
        let open = match &mut self.open {
            Some(open) => open,
            none => none.insert(match self.closed.0.pop_if(|_| self.can_reopen) {
                Some(piece) => {
                    let file =
                        OutputFile::reopen(root.join(&piece.name), piece.size, &self.outputs);
                    (piece.name.clone(), file.map_err(|why| piece.fault(&self.folder, why))?)
                }
                None => {
                    let name = self.folder.new_draft();
                    let file = OutputFile::create(root.join(&name), &self.outputs)?;
                    self.crc.reset();
                    (name, file)
                }
            }),
        };
        Ok(&mut open.1)
    }
}

impl Write for DraftWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[io::IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, slices: &[io::IoSlice]) -> io::Result<usize> {
        let count = self.file()?.write_vectored(slices)?;
        slices.iter().fold(count, |left, slice| {
            self.crc.update(&slice[..left.min(slice.len())]);
            left.saturating_sub(slice.len())
        });
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
