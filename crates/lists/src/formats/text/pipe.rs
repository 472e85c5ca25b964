//! The text that comes through standard input or a named pipe.

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use crossbeam_channel::{Receiver, RecvTimeoutError};
use tokio_util::sync::CancellationToken;

use super::decode::{CHUNK, decode};
use super::outline::{Outline, Outliner};
use crate::error::check_stop;
use crate::finding::open_pipe;

/// Until [`Pipe::begin`], all that has come can be read again, to compare it with other lists.
pub(crate) struct Pipe {
    chunks: Receiver<io::Result<Vec<u8>>>,
    has_ended: bool,
    outliner: Outliner,
    /// The text that has been passed on.
    start: Option<Vec<u8>>,
    /// A nameless file, and the part of it that has been read ahead and not passed on.
    ahead: Option<(File, Range<u64>)>,
}

impl Pipe {
    /// A read from a pipe cannot be interrupted, so it gets a thread that nobody waits for.
    pub fn open(path: PathBuf) -> io::Result<Self> {
        let (sender, chunks) = crossbeam_channel::bounded(4);
        std::thread::Builder::new().name("list-pipe".to_owned()).spawn(move || {
            let pump = || {
                let (mut reader, _) = decode(open_pipe(&path)?)?;
                let mut chunk = vec![0; CHUNK];
                while let length @ 1.. = reader.read(&mut chunk)? {
                    if sender.send(Ok(chunk[..length].to_vec())).is_err() {
                        break;
                    }
                }
                Ok(())
            };
            if let Err(error) = pump() {
                let _ = sender.send(Err(error));
            }
        })?;
        let (outliner, start) = (Outliner::default(), Some(Vec::new()));
        Ok(Self { chunks, has_ended: false, outliner, start, ahead: None })
    }

    pub fn begin(&mut self) {
        self.start = None;
    }

    pub fn has_ended(&self) -> bool {
        self.has_ended
    }

    /// The outline of all that has come.
    pub fn outline(&self) -> Outline {
        self.outliner.outline()
    }

    pub fn would_wait(&self) -> bool {
        self.chunks.is_empty() && self.ahead.is_none()
    }

    /// Waits a moment for the next chunk, which is empty if none came.
    fn receive(&mut self, stop: &CancellationToken) -> io::Result<Vec<u8>> {
        check_stop(stop)?;
        let chunk = self.chunks.recv_timeout(Duration::from_millis(20));
        self.has_ended = matches!(chunk, Err(RecvTimeoutError::Disconnected));
        chunk.unwrap_or(Ok(Vec::new())).inspect(|chunk| self.outliner.add(chunk))
    }

    /// The next chunk, which is empty at the end.
    pub fn next(&mut self, stop: &CancellationToken) -> io::Result<Vec<u8>> {
        let mut chunk = Vec::new();
        if let Some((file, unread)) = &mut self.ahead {
            Section(file, unread.clone()).take(CHUNK as u64).read_to_end(&mut chunk)?;
            unread.start += chunk.len() as u64;
            self.ahead.take_if(|(_, unread)| unread.is_empty());
        }
        while chunk.is_empty() && !self.has_ended {
            chunk = self.receive(stop)?;
        }
        self.start.iter_mut().for_each(|start| start.extend(&chunk));
        Ok(chunk)
    }

    /// Keeps the next chunk in a file in `folder`, and returns whether one came within a moment.
    pub fn read_ahead(&mut self, folder: &Path, stop: &CancellationToken) -> io::Result<bool> {
        let chunk = self.receive(stop)?;
        if !chunk.is_empty() {
            let (file, unread) = match &mut self.ahead {
                Some(ahead) => ahead,
                none => none.insert((tempfile::tempfile_in(folder)?, 0..0)),
            };
            file.write_all_at(&chunk, unread.end)?;
            unread.end += chunk.len() as u64;
        }
        Ok(!chunk.is_empty())
    }

    /// All that has come.
    pub fn replay(&self) -> impl Read {
        let ahead: Box<dyn Read> = match &self.ahead {
            Some((file, unread)) => Box::new(Section(file, unread.clone())),
            None => Box::new(io::empty()),
        };
        self.start.as_deref().unwrap_or_default().chain(ahead)
    }
}

/// A file from the start of a range to its own end.
struct Section<'a>(&'a File, Range<u64>);

impl Read for Section<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.0.read_at(into, self.1.start).inspect(|length| self.1.start += *length as u64)
    }
}
