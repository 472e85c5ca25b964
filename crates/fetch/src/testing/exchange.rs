//! One request to the origin, and the ways to answer it.

use std::collections::HashMap;
use std::io::{self, BufRead, Write};
use std::net::TcpStream;
use std::ops::Range;

use super::body;
use super::record::Traffic;

const PIECE: u64 = 128 << 10;

pub(crate) struct Exchange<'a> {
    /// The request line's target, query included.
    pub path: String,
    /// Names are in lower case.
    pub headers: HashMap<String, String>,
    /// Counts the requests for this path, from 1.
    pub attempt: u64,
    pub socket: &'a TcpStream,
    record: &'a Traffic,
}

/// Ends the connection, when a handler returns it.
pub(crate) fn hang_up() -> io::Result<()> {
    Err(io::ErrorKind::ConnectionAborted.into())
}

impl<'a> Exchange<'a> {
    pub(super) fn read(
        input: &mut impl BufRead,
        socket: &'a TcpStream,
        record: &'a Traffic,
    ) -> Option<Self> {
        let mut lines = input.lines().map_while(Result::ok).take_while(|line| !line.is_empty());
        let path = lines.next()?.split(' ').nth(1)?.to_owned();
        let field = |line: String| {
            let (name, value) = line.split_once(':')?;
            Some((name.to_ascii_lowercase(), value.trim().to_owned()))
        };
        let headers = lines.filter_map(field).collect();
        Some(Self { attempt: record.count_request(&path), path, headers, socket, record })
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(String::as_str)
    }

    /// The bytes that `Range` asks for, in an object of `size`.
    pub fn range(&self, size: u64) -> Option<Range<u64>> {
        let (first, last) = self.header("range")?.strip_prefix("bytes=")?.split_once('-')?;
        let end = last.parse().map_or(size, |last: u64| size.min(last.saturating_add(1)));
        Some(first.parse().ok()?..end)
    }

    pub fn head(&mut self, status: u16, fields: &[&str]) -> io::Result<()> {
        let fields: String = fields.iter().flat_map(|field| [field, "\r\n"]).collect();
        self.socket.write_all(format!("HTTP/1.1 {status} X\r\n{fields}\r\n").as_bytes())
    }

    /// Sends response headers that declare `length`.
    pub fn promise(&mut self, status: u16, length: u64, fields: &[&str]) -> io::Result<()> {
        self.head(status, &[&[&*format!("Content-Length: {length}")], fields].concat())
    }

    pub fn send(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.record.count_bytes(bytes.len() as u64);
        self.socket.write_all(bytes)
    }

    pub fn reply(&mut self, status: u16, bytes: &[u8], fields: &[&str]) -> io::Result<()> {
        self.promise(status, bytes.len() as u64, fields)?;
        self.send(bytes)
    }

    /// Sends part of the body called `name`.
    pub fn stream(&mut self, name: &str, range: Range<u64>) -> io::Result<()> {
        let mut starts = range.clone().step_by(PIECE as usize);
        starts.try_for_each(|at| self.send(&body::slice(name, at..range.end.min(at + PIECE))))
    }

    pub fn whole(&mut self, name: &str, size: u64, fields: &[&str]) -> io::Result<()> {
        self.promise(200, size, fields)?;
        self.stream(name, 0..size)
    }

    /// Declares a length, but sends only a third of the body.
    pub fn cut(&mut self, name: &str, size: u64, fields: &[&str]) -> io::Result<()> {
        self.promise(200, size, fields)?;
        self.stream(name, 0..size / 3)?;
        hang_up()
    }

    pub fn partial(
        &mut self,
        name: &str,
        range: Range<u64>,
        size: u64,
        fields: &[&str],
    ) -> io::Result<()> {
        if range.is_empty() {
            return self.reply(416, b"", &[&format!("Content-Range: bytes */{size}")]);
        }
        let span = format!("Content-Range: bytes {}-{}/{size}", range.start, range.end - 1);
        self.promise(206, range.end - range.start, &[&[&*span], fields].concat())?;
        self.stream(name, range)
    }

    /// Chunked framing, without the last chunk.
    pub fn chunks(&mut self, name: &str, size: u64) -> io::Result<()> {
        self.head(200, &["Transfer-Encoding: chunked"])?;
        (0..size).step_by(30_000).try_for_each(|at| {
            let part = body::slice(name, at..size.min(at + 30_000));
            self.send(&[format!("{:x}\r\n", part.len()).as_bytes(), &part, b"\r\n"].concat())
        })
    }

    /// Waits until the origin is released.
    pub fn stall(&self) {
        self.record.stall();
    }
}
