//! A list's bytes, decompressed and decoded, with look-ahead and line numbers.

use std::io::{self, Read};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use memchr::{memchr2, memchr2_iter};
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

use super::decode::{CHUNK, decode};
use super::pipe::Pipe;
use crate::RECORD_LIMIT;
use crate::error::check_stop;
use crate::finding::ListFile;

/// The most text that is kept for [`Text::look_ahead`].
const LOOK_AHEAD_LIMIT: usize = 4 * RECORD_LIMIT;
/// How much of a record over the limit is kept, to recognise it by.
const EXCERPT: usize = 1024;

/// A point in the decoded text. Stored in checkpoints.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Place {
    pub offset: u64,
    lines_before: u64,
    after_carriage_return: bool,
    /// Between the brackets of a JSON array of records.
    pub in_array: bool,
}

impl Place {
    /// For a format that is no text: an offset of its own, with this many records before it.
    pub fn after(records: u64, offset: u64) -> Self {
        Self { offset, lines_before: records, ..Self::default() }
    }

    pub fn records_before(self) -> u64 {
        self.lines_before
    }
}

/// One record as it stands in the file.
#[derive(Default)]
pub(crate) struct Record {
    pub line: u64,
    pub bytes: Vec<u8>,
    pub fault: Option<String>,
}

impl Record {
    /// Adds bytes, or notes that the record has passed the limit.
    pub fn extend(&mut self, bytes: &[u8]) {
        if self.fault.is_none() {
            self.bytes.extend_from_slice(bytes);
        }
        if self.bytes.len() > RECORD_LIMIT {
            self.bytes.truncate(EXCERPT);
            self.fault =
                Some(format!("the record is over the limit of {} MiB", RECORD_LIMIT >> 20));
        }
    }
}

enum Feed {
    File {
        reader: Box<dyn Read + Send>,
        /// The text's offset in the file, if it is neither compressed nor transcoded and so allows
        /// seeking.
        plain_from: Option<u64>,
    },
    Pipe(Box<Pipe>),
}

pub(crate) struct Text {
    pub place: Place,
    pub stop: CancellationToken,
    feed: Feed,
    stored_bytes_read: Arc<AtomicU64>,
    buffer: Vec<u8>,
    start: usize,
    looking_ahead: bool,
    ended: bool,
}

impl Text {
    /// The text that the file held when it had `size` bytes.
    pub fn of_file(file: &ListFile, size: u64, stop: &CancellationToken) -> io::Result<Self> {
        let count = Arc::new(AtomicU64::new(0));
        let (reader, plain_from) = decode(Counted(file.open_at(0)?.take(size), count.clone()))?;
        Ok(Self::new(Feed::File { reader, plain_from }, count, stop))
    }

    pub fn of_pipe(path: PathBuf, stop: &CancellationToken) -> io::Result<Self> {
        Ok(Self::new(Feed::Pipe(Box::new(Pipe::open(path)?)), Arc::default(), stop))
    }

    fn new(feed: Feed, stored_bytes_read: Arc<AtomicU64>, stop: &CancellationToken) -> Self {
        Self {
            place: Place::default(),
            stop: stop.clone(),
            feed,
            stored_bytes_read,
            buffer: Vec::new(),
            start: 0,
            looking_ahead: false,
            ended: false,
        }
    }

    pub fn is_pipe(&self) -> bool {
        matches!(self.feed, Feed::Pipe(_))
    }

    pub fn pipe(&mut self) -> Option<&mut Pipe> {
        if let Feed::Pipe(pipe) = &mut self.feed { Some(pipe) } else { None }
    }

    pub fn stored_bytes_read(&self) -> u64 {
        match self.feed {
            Feed::File { plain_from: Some(from), .. } => from + self.place.offset,
            _ => self.stored_bytes_read.load(Ordering::Relaxed),
        }
    }

    /// Whether the next line has yet to be written to the pipe.
    pub fn would_wait(&self) -> bool {
        matches!(&self.feed, Feed::Pipe(pipe) if pipe.would_wait())
            && memchr2(b'\n', b'\r', self.pending().trim_ascii_start()).is_none()
    }

    /// What has been read and not consumed.
    pub fn pending(&self) -> &[u8] {
        &self.buffer[self.start..]
    }

    /// Reads more text into the buffer. Returns false at the end.
    pub fn fill(&mut self) -> io::Result<bool> {
        check_stop(&self.stop)?;
        if self.ended {
            return Ok(false);
        }
        if !self.looking_ahead {
            self.buffer.drain(..std::mem::take(&mut self.start));
        } else if self.buffer.len() > LOOK_AHEAD_LIMIT {
            let problem = format!("its first {} MiB hold no header", LOOK_AHEAD_LIMIT >> 20);
            return Err(io::Error::new(io::ErrorKind::FileTooLarge, problem));
        }
        let before = self.buffer.len();
        match &mut self.feed {
            Feed::File { reader, .. } => {
                reader.take(CHUNK as u64).read_to_end(&mut self.buffer)?;
            }
            Feed::Pipe(pipe) => self.buffer.extend(pipe.next(&self.stop)?),
        }
        self.ended = self.buffer.len() == before;
        Ok(!self.ended)
    }

    pub fn consume(&mut self, length: usize) {
        let bytes = &self.buffer[self.start..self.start + length];
        let Some(&last) = bytes.last() else { return };
        let follows_return = |at: usize| match at {
            0 => self.place.after_carriage_return,
            _ => bytes[at - 1] == b'\r',
        };
        let ends = memchr2_iter(b'\n', b'\r', bytes);
        let lines = ends.filter(|&at| bytes[at] == b'\r' || !follows_return(at)).count();
        self.place.lines_before += lines as u64;
        self.place.after_carriage_return = last == b'\r';
        self.place.offset += length as u64;
        self.start += length;
    }

    /// Consumes the bytes that `skip` accepts, and returns the one after them.
    pub fn skip_while(&mut self, skip: impl Fn(u8) -> bool) -> io::Result<Option<u8>> {
        loop {
            let kept = self.pending().iter().position(|&byte| !skip(byte));
            self.consume(kept.unwrap_or(self.pending().len()));
            if kept.is_some() || !self.fill()? {
                return Ok(self.pending().first().copied());
            }
        }
    }

    /// Empties `record` for one that starts here.
    pub fn begin(&self, record: &mut Record) {
        record.line = self.place.lines_before + 1;
        record.bytes.clear();
        record.fault = None;
    }

    /// Reads the next line that is not blank. Returns false at the end.
    pub fn read_line(&mut self, record: &mut Record) -> io::Result<bool> {
        while self.skip_while(is_line_end)?.is_some() {
            self.begin(record);
            loop {
                let end = memchr2(b'\n', b'\r', self.pending());
                let length = end.unwrap_or(self.pending().len());
                record.extend(&self.pending()[..length]);
                self.consume(length);
                if end.is_some() || !self.fill()? {
                    break;
                }
            }
            if record.fault.is_some() || !record.bytes.trim_ascii().is_empty() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The start of the next line that is not blank, which may be of any length. Consumes nothing.
    pub fn first_line(&mut self) -> io::Result<Vec<u8>> {
        self.look_ahead(|text| {
            text.skip_while(|byte| byte.is_ascii_whitespace())?;
            let end = |text: &Self| memchr2(b'\n', b'\r', text.pending());
            while end(text).is_none() && text.pending().len() < CHUNK && text.fill()? {}
            let length = end(text).unwrap_or(usize::MAX).min(text.pending().len()).min(CHUNK);
            Ok(text.pending()[..length].to_vec())
        })
    }

    /// The rest of this line, and whether a carriage return ends it. Consumes nothing.
    pub fn rest_of_line(&mut self) -> io::Result<(&[u8], bool)> {
        let mut searched = 0;
        loop {
            if let Some(end) = memchr2(b'\n', b'\r', &self.pending()[searched..]) {
                let (line, rest) = self.pending().split_at(searched + end);
                return Ok((line, rest[0] == b'\r'));
            }
            searched = self.pending().len();
            if searched > RECORD_LIMIT || !self.fill()? {
                return Ok((self.pending(), false));
            }
        }
    }

    /// Runs `look`, then rewinds to where it began.
    pub fn look_ahead<R>(&mut self, look: impl FnOnce(&mut Self) -> R) -> R {
        if !self.looking_ahead && self.start > CHUNK {
            self.buffer.drain(..std::mem::take(&mut self.start));
        }
        let before = (self.start, self.place, self.looking_ahead);
        self.looking_ahead = true;
        let found = look(self);
        (self.start, self.place, self.looking_ahead) = before;
        found
    }

    /// Moves on to a place that an earlier run reached in the same file.
    pub fn jump(&mut self, file: &ListFile, to: Place) -> io::Result<()> {
        if let Feed::File { reader, plain_from: Some(from) } = &mut self.feed {
            *reader = file.open_at(*from + to.offset)?;
            (self.buffer, self.start, self.ended) = (Vec::new(), 0, false);
            self.place = to;
        }
        self.advance_to(to)
    }

    /// Reads on to a later place in the same text.
    pub fn advance_to(&mut self, to: Place) -> io::Result<()> {
        while self.place.offset < to.offset && (!self.pending().is_empty() || self.fill()?) {
            let length = (to.offset - self.place.offset).min(self.pending().len() as u64);
            self.place.offset += length;
            self.start += length as usize;
        }
        self.place = to;
        Ok(())
    }
}

pub(crate) fn is_line_end(byte: u8) -> bool {
    matches!(byte, b'\n' | b'\r')
}

struct Counted<R>(R, Arc<AtomicU64>);

impl<R: Read> Read for Counted<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.0.read(buffer)?;
        self.1.fetch_add(length as u64, Ordering::Relaxed);
        Ok(length)
    }
}
