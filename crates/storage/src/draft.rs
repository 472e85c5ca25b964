//! A hidden file that keeps growing across checkpoints and runs.
//!
//! A local draft is one file, which a restore cuts back to its checkpointed size. An object cannot
//! be appended to, so in a bucket each checkpoint ends a piece, and publishing joins the pieces.

use std::io::{self, Read, Write};
use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Folder, OutputError, OutputFile, Outputs, Unsealed};

/// The names and sizes of a draft's pieces, in order. It is what a checkpoint stores.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Draft(Vec<(String, u64)>);

impl Draft {
    /// A draft that consists of existing files.
    pub fn of(pieces: Vec<(String, u64)>) -> Self {
        Self(pieces)
    }

    /// The size in bytes.
    pub fn size(&self) -> u64 {
        self.0.iter().map(|piece| piece.1).sum()
    }

    /// The names of its files.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|piece| piece.0.as_str())
    }

    /// Reads all pieces as one file. The reader blocks, and fails if a piece is cut short.
    pub fn reader(&self, folder: &Folder) -> impl Read + Send + use<> {
        let (folder, pieces) = (folder.clone(), self.0.clone().into_iter());
        DraftReader { folder, pieces, open: Box::new(io::empty()), left: 0 }
    }

    /// Gives the draft's bytes the final name `name`. Call [`Draft::remove`] afterwards. It blocks.
    pub fn publish(&self, folder: &Folder, name: &str) -> Result<(), OutputError> {
        match &self.0[..] {
            [(only, _)] if !folder.is_remote() => folder.rename(&folder.root().join(only), name),
            _ => self.copy_to(folder, name),
        }
    }

    /// Joins the pieces into the file `name`, and leaves them in place. It blocks.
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

struct DraftReader {
    folder: Folder,
    pieces: std::vec::IntoIter<(String, u64)>,
    open: Box<dyn Read + Send>,
    /// The bytes still to come from `open`.
    left: u64,
}

impl Read for DraftReader {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        while self.left == 0 {
            let Some((name, size)) = self.pieces.next() else { return Ok(0) };
            let named = |it: OutputError| io::Error::other(format!("{name}: {}", it.cause));
            (self.open, self.left) = (self.folder.open(&name, size).map_err(named)?, size);
        }
        let count = self.open.read(into)?;
        if count == 0 && !into.is_empty() {
            return Err(io::Error::other("a draft is shorter than at the last checkpoint"));
        }
        self.left -= count as u64;
        Ok(count)
    }
}

/// Appends to a [`Draft`]. All methods block.
pub struct DraftWriter {
    folder: Folder,
    outputs: Arc<Outputs>,
    /// The pieces before the open one.
    closed: Draft,
    open: Option<(String, OutputFile)>,
}

impl DraftWriter {
    /// Continues `draft`, which may be empty. No file is touched until the first write.
    pub fn new(draft: Draft, folder: &Folder, outputs: &Arc<Outputs>) -> Self {
        Self { folder: folder.clone(), outputs: outputs.clone(), closed: draft, open: None }
    }

    /// Appends a range of a local file, without passing it through memory.
    pub fn copy_from(&mut self, file: &Path, offset: u64, length: u64) -> io::Result<()> {
        self.file()?.copy_from(file, offset, length)
    }

    /// Closes the open file, and returns the draft so far. The file is added to `written`, and must
    /// be made durable and kept before the next write.
    pub fn pause(&mut self, written: &mut Vec<Unsealed>) -> io::Result<Draft> {
        if let Some((name, file)) = self.open.take() {
            let (file, size) = file.close()?;
            self.closed.0.push((name, size));
            written.push(file);
        }
        Ok(self.closed.clone())
    }

    fn file(&mut self) -> io::Result<&mut OutputFile> {
        let (root, is_local) = (self.folder.root(), !self.folder.is_remote());
        let open = match &mut self.open {
            Some(open) => open,
            none => none.insert(match self.closed.0.pop_if(|_| is_local) {
                Some((name, size)) => {
                    let file = OutputFile::reopen(root.join(&name), size, &self.outputs)?;
                    (name, file)
                }
                None => {
                    let name = self.folder.new_draft();
                    let file = OutputFile::create(root.join(&name), &self.outputs)?;
                    (name, file)
                }
            }),
        };
        Ok(&mut open.1)
    }
}

impl Write for DraftWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file()?.write(bytes)
    }

    fn write_vectored(&mut self, slices: &[io::IoSlice]) -> io::Result<usize> {
        self.file()?.write_vectored(slices)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
