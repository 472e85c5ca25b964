//! The files in a tar, one after another.

use std::io::{self, BufRead, BufReader, Read};

use blobflow_blob::Descriptor;
use bytes::Bytes;
use tokio_util::sync::CancellationToken;

use crate::RECORD_LIMIT;
use crate::error::{check_stop, invalid};
use crate::finding::ListFile;
use crate::finding::siblings::{is_clutter, note_kind};
use crate::formats::text::decode::decode;
use crate::setting::FORMAT;

const BLOCK: u64 = 512;
/// A smaller body travels with its row. The fetcher reads a larger one from the tar, if it can.
const LARGEST_CARRIED: u64 = 1 << 20;
/// The most of one sample that is held in memory.
const MOST_HELD: u64 = 64 << 20;
/// The most that a name and its attributes may take.
const LONGEST_HEADER: u64 = 1 << 20;
const CUT_SHORT: &str = "it is cut short; replace or remove it";

pub(super) struct Member {
    pub name: String,
    pub content: Content,
}

pub(super) enum Content {
    Bytes(Bytes),
    Range(Descriptor),
    /// Why, as the rest of a sentence about it.
    Unusable(String),
}

struct Header {
    name: String,
    /// Where its first header starts.
    start: u64,
    size: u64,
    is_file: bool,
}

pub(super) struct Members {
    file: ListFile,
    stop: CancellationToken,
    stream: BufReader<Box<dyn Read + Send>>,
    is_compressed: bool,
    /// In the archive as it is unpacked.
    position: u64,
    /// Whether the last block was of zeros, as at the end of a tar.
    is_closed: bool,
    /// The header that the stream has just passed.
    next: Option<Header>,
}

impl Members {
    /// A header starts at `offset`.
    pub fn open(file: &ListFile, offset: u64, stop: &CancellationToken) -> io::Result<Self> {
        let mut start = Vec::new();
        file.open_at(0)?.take(BLOCK).read_to_end(&mut start)?;
        // A first name may look like the start of a compressed file.
        let is_compressed = !start.get(257..).is_some_and(|rest| rest.starts_with(b"ustar"))
            && decode(io::Cursor::new(start))?.1.is_none();
        let stream = if is_compressed { decode(file.open_at(0)?)?.0 } else { file.open_at(0)? };
        let (file, stop, stream) = (file.clone(), stop.clone(), BufReader::new(stream));
        let mut members =
            Self { file, stop, stream, is_compressed, position: 0, is_closed: false, next: None };
        members.skip(offset).map(|()| members)
    }

    /// Refuses a tar that lacks its closing zeros, before any of its rows is stored.
    pub fn check_end(&self) -> io::Result<()> {
        let (size, mut end) = (self.file.stat.size, Vec::new());
        if !self.is_compressed {
            self.file.open_at(size.saturating_sub(BLOCK))?.take(BLOCK).read_to_end(&mut end)?;
        }
        match !self.is_compressed && (size % BLOCK != 0 || end.iter().any(|byte| *byte != 0)) {
            true => Err(invalid("it is no tar, or is cut short; replace or remove it")),
            false => Ok(()),
        }
    }

    /// Where the next member's header starts.
    pub fn offset(&self) -> u64 {
        self.next.as_ref().map_or(self.position, |header| header.start)
    }

    /// The next member's name, or `None` at the end.
    pub fn peek(&mut self) -> io::Result<Option<&str>> {
        while self.next.is_none() && !self.stream.fill_buf()?.is_empty() {
            check_stop(&self.stop)?;
            self.next = self.read_header()?;
        }
        if self.next.is_none() && !self.is_closed {
            return Err(invalid(CUT_SHORT));
        }
        Ok(self.next.as_ref().map(|header| &*header.name))
    }

    /// `None` if it has passed something that is no member: zeros, a folder or clutter.
    fn read_header(&mut self) -> io::Result<Option<Header>> {
        let (start, mut limited) = (self.position, (&mut self.stream).take(LONGEST_HEADER));
        // An archive of its own for each member leaves the stream to us in between.
        let mut archive = tar::Archive::new(&mut limited);
        let entry = archive.entries()?.next().transpose().map_err(|cause| match cause.kind() {
            io::ErrorKind::Other => invalid(format!(
                "it is damaged at byte {start}, or is no tar; replace or remove it"
            )),
            _ => cause,
        })?;
        let found =
            entry.map(|it| (it.path_bytes().into_owned(), it.size(), it.header().entry_type()));
        self.position += LONGEST_HEADER - limited.limit();
        self.is_closed = found.is_none();
        let Some((name, size, kind)) = found else { return Ok(None) };
        let parts =
            || name.split(|byte| *byte == b'/').filter(|part| !matches!(*part, b"" | b"." | b".."));
        if kind.is_gnu_sparse() {
            return Err(invalid(format!(
                "it has sparse files; unpack it, and set {FORMAT} to files"
            )));
        }
        let is_file = kind.is_file() || kind.is_contiguous();
        let is_member =
            (is_file && !name.ends_with(b"/")) || kind.is_hard_link() || kind.is_symlink();
        if !is_member || parts().any(is_clutter) {
            return self.skip(padded(size)?).map(|()| None);
        }
        let name = String::from_utf8_lossy(&parts().collect::<Vec<_>>().join(&b'/')).into_owned();
        Ok(Some(Header { name, start, size, is_file }))
    }

    /// Moves past the member that [`Members::peek`] has shown, and gives it if it `is_wanted`. `held`
    /// counts the bytes that are read.
    pub fn take(&mut self, is_wanted: bool, held: &mut u64) -> io::Result<Option<Member>> {
        let Some(Header { name, size, is_file, .. }) = self.next.take() else { return Ok(None) };
        let most = match note_kind(name.as_bytes()) {
            _ if self.is_compressed => MOST_HELD,
            Some(_) => RECORD_LIMIT as u64,
            None => LARGEST_CARRIED,
        };
        let mut unread = padded(size)?;
        let content = if !is_wanted {
            None
        } else if !is_file {
            Some(Content::Unusable(format!("is a link; unpack the tar, and set {FORMAT} to files")))
        } else if size <= most && *held + size <= MOST_HELD {
            let mut bytes = Vec::with_capacity(size as usize);
            // A short read shows in the skip below.
            let read = (&mut self.stream).take(size).read_to_end(&mut bytes)? as u64;
            (self.position, unread, *held) = (self.position + read, unread - read, *held + read);
            Some(Content::Bytes(bytes.into()))
        } else if self.is_compressed {
            let limit = MOST_HELD >> 20;
            Some(Content::Unusable(format!(
                "takes its sample past {limit} MiB, the limit in a compressed tar; decompress that"
            )))
        } else {
            Some(Content::Range(Descriptor::new(self.file.uri(), self.position, Some(size))))
        };
        self.skip(unread)?;
        Ok(content.map(|content| Member { name, content }))
    }

    fn skip(&mut self, bytes: u64) -> io::Result<()> {
        let end = self.position.saturating_add(bytes);
        let is_far = bytes > if self.file.object.is_some() { LARGEST_CARRIED } else { 64 << 10 };
        if is_far && !self.is_compressed && end <= self.file.stat.size {
            (self.stream, self.position) = (BufReader::new(self.file.open_at(end)?), end);
        }
        while self.position < end {
            check_stop(&self.stop)?;
            let step = (self.stream.fill_buf()?.len() as u64).min(end - self.position);
            if step == 0 {
                return Err(invalid(CUT_SHORT));
            }
            self.stream.consume(step as usize);
            self.position += step;
        }
        Ok(())
    }
}

fn padded(size: u64) -> io::Result<u64> {
    size.checked_next_multiple_of(BLOCK).ok_or_else(|| invalid(CUT_SHORT))
}
