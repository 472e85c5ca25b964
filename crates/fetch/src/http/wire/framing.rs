//! Finds where an HTTP/1 body ends (RFC 9112, sections 6 and 7).
//!
//! It accepts the mistakes that browsers accept, but only those that leave no doubt about the
//! body's bytes.

use bytes::{Buf, Bytes, BytesMut};
use http::header::{CONTENT_LENGTH, TRANSFER_ENCODING};
use http::{HeaderMap, HeaderName, StatusCode};

/// The limit for a line that gives a chunk's size or a trailer.
const LONGEST_LINE: usize = 16 << 10;

/// A response that breaks the rules of HTTP/1.
#[derive(Debug, PartialEq, thiserror::Error)]
#[error("{0}")]
pub(crate) struct Malformed(pub &'static str);

/// How the end of a body is marked, and how far the body has been read.
pub(crate) enum Framing {
    /// The bytes still to come. A finished body of any kind is `Length(0)`.
    Length(u64),
    Chunked(Chunks),
    UntilClose,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Step {
    Data(Bytes),
    NeedsInput,
    End,
}

impl Framing {
    pub fn of(status: StatusCode, headers: &HeaderMap) -> Result<Self, Malformed> {
        if matches!(status.as_u16(), 101 | 204 | 304) {
            return Ok(Self::Length(0));
        }
        if items(headers, TRANSFER_ENCODING).any(|item| item.eq_ignore_ascii_case(b"chunked")) {
            return Ok(Self::Chunked(Chunks::default()));
        }
        let mut lengths = items(headers, CONTENT_LENGTH).map(|item| number(item, 10));
        match lengths.next() {
            None => Ok(Self::UntilClose),
            Some(Some(length)) if lengths.all(|other| other == Some(length)) => {
                Ok(Self::Length(length))
            }
            Some(_) => Err(Malformed("Content-Length is not one number")),
        }
    }

    /// The bytes still to come, if that is known.
    pub fn left(&self) -> Option<u64> {
        if let Self::Length(left) = self { Some(*left) } else { None }
    }

    /// Takes the next part of the body from the front of `input`.
    pub fn take(&mut self, input: &mut BytesMut) -> Result<Step, Malformed> {
        let step = match self {
            Self::Length(0) => Step::End,
            _ if input.is_empty() => Step::NeedsInput,
            Self::Length(left) => Step::Data(take_up_to(left, input)),
            Self::Chunked(chunks) => chunks.take(input)?,
            Self::UntilClose => Step::Data(input.split().freeze()),
        };
        if matches!(step, Step::End) {
            *self = Self::Length(0);
        }
        Ok(step)
    }
}

/// A decoder of the chunked transfer coding, whose lines may end in CRLF or a bare LF.
#[derive(Default)]
pub(crate) struct Chunks {
    next: Part,
    has_seen_bare_lf: bool,
}

#[derive(Clone, Copy, Default)]
enum Part {
    #[default]
    Size,
    Data(u64),
    LineEnd {
        data_ended_in_cr: bool,
    },
    Trailer,
}

impl Chunks {
    fn take(&mut self, input: &mut BytesMut) -> Result<Step, Malformed> {
        loop {
            if input.is_empty() {
                return Ok(Step::NeedsInput);
            }
            if let Part::Data(left) = &mut self.next {
                let data = take_up_to(left, input);
                if *left == 0 {
                    self.next = Part::LineEnd { data_ended_in_cr: data.ends_with(b"\r") };
                }
                return Ok(Step::Data(data));
            }
            let Some(end) = memchr::memchr(b'\n', input) else {
                let too_long = Malformed("a line between the body's chunks is too long");
                return if input.len() > LONGEST_LINE {
                    Err(too_long)
                } else {
                    Ok(Step::NeedsInput)
                };
            };
            let next = self.after(&input[..end])?;
            input.advance(end + 1);
            let Some(next) = next else { return Ok(Step::End) };
            self.next = next;
        }
    }

    /// What follows this line, which lacks its LF. `None` if it was the last.
    fn after(&mut self, line: &[u8]) -> Result<Option<Part>, Malformed> {
        let is_bare = !line.ends_with(b"\r");
        let is_first_bare = is_bare && !self.has_seen_bare_lf;
        self.has_seen_bare_lf |= is_bare;
        let line = line.strip_suffix(b"\r").unwrap_or(line);
        match self.next {
            Part::Size => {
                let size = line.split(|&byte| byte == b';').next().unwrap_or_default();
                match number(size.trim_ascii(), 16) {
                    None => Err(Malformed("a chunk's size is not a number")),
                    Some(0) => Ok(Some(Part::Trailer)),
                    Some(size) => Ok(Some(Part::Data(size))),
                }
            }
            // A chunk that is one byte short would take the CR of its CRLF for data.
            Part::LineEnd { data_ended_in_cr }
                if line.is_empty() && !(data_ended_in_cr && is_first_bare) =>
            {
                Ok(Some(Part::Size))
            }
            Part::Trailer => Ok((!line.is_empty()).then_some(Part::Trailer)),
            _ => Err(Malformed("a chunk does not have the size that it declares")),
        }
    }
}

fn take_up_to(left: &mut u64, input: &mut BytesMut) -> Bytes {
    let count = (*left).min(input.len() as u64);
    *left -= count;
    input.split_to(count as usize).freeze()
}

/// The comma-separated items of all headers with this name, without the empty ones.
pub(crate) fn items(headers: &HeaderMap, name: HeaderName) -> impl Iterator<Item = &[u8]> {
    let values = headers.get_all(name).into_iter();
    let items = values.flat_map(|value| value.as_bytes().split(|&byte| byte == b','));
    items.map(<[u8]>::trim_ascii).filter(|item| !item.is_empty())
}

fn number(digits: &[u8], radix: u32) -> Option<u64> {
    let digits = str::from_utf8(digits).ok().filter(|digits| !digits.starts_with('+'))?;
    u64::from_str_radix(digits, radix).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Decodes chunks that arrive `step` bytes at a time. `None` if they do not reach their end.
    fn decode(wire: &[u8], step: usize) -> Result<Option<Vec<u8>>, Malformed> {
        let (mut framing, mut arrivals) = (Framing::Chunked(Chunks::default()), wire.chunks(step));
        let (mut input, mut body) = (BytesMut::new(), Vec::new());
        loop {
            match framing.take(&mut input)? {
                Step::Data(data) => body.extend(data),
                Step::End => return Ok(Some(body)),
                Step::NeedsInput => match arrivals.next() {
                    Some(bytes) => input.extend_from_slice(bytes),
                    None => return Ok(None),
                },
            }
        }
    }

    #[test]
    fn any_body_survives_any_split_and_no_prefix_passes_as_whole() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let body: Vec<_> =
                (0..random.usize(..60)).map(|_| b"\r\n0a"[random.usize(..4)]).collect();
            let end = ["\r\n", "\n"][random.usize(..2)];
            let mut wire = Vec::new();
            for chunk in body.chunks(random.usize(1..20)) {
                let note = ["", " ", ";a=b"][random.usize(..3)];
                wire.extend(format!("{:02X}{note}{end}", chunk.len()).bytes());
                wire.extend(chunk.iter().copied().chain(end.bytes()));
            }
            wire.extend(
                format!("0{end}{}{end}", format!("A: b{end}").repeat(random.usize(..2))).bytes(),
            );
            assert_eq!(decode(&wire, random.usize(1..30)), Ok(Some(body)));
            assert!((0..wire.len()).all(|cut| decode(&wire[..cut], 7) == Ok(None)));
        }
    }

    #[test]
    fn a_wrong_size_is_an_error() {
        let endless = "1".repeat(2 * LONGEST_LINE);
        for size in ["1", "3", "4", "", "+2", "0x2", "10000000000000002", &endless] {
            let wire = format!("{size}\r\nok\r\n0\r\n\r\n");
            assert!(decode(wire.as_bytes(), 1000).is_err(), "{size:.20}");
        }
    }
}
