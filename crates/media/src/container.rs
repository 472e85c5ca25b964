//! Tells a body's container, and whether its outermost structure is whole.
//!
//! The parser's own probe is not used. It searches a megabyte, and finds MP3 frames in anything.

use std::io::{self, Read, Seek, SeekFrom};

use blobflow_fetch::BodyReader;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Container {
    Mp4,
    QuickTime,
    Matroska,
    Webm,
    Ogg,
    Wav,
    Aiff,
    Flac,
    Mp3,
    Aac,
}

/// Up to this many bytes at `offset`.
fn read_at(body: &mut BodyReader, offset: u64, most: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    body.seek(SeekFrom::Start(offset))?;
    body.take(most).read_to_end(&mut bytes).map(|_| bytes)
}

fn big_endian(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0, |number, byte| number << 8 | u64::from(*byte))
}

impl Container {
    /// Also gives where it starts, which is behind any ID3 tags.
    pub fn find(mut body: BodyReader) -> io::Result<Option<(Self, u64)>> {
        let mut start = 0;
        loop {
            let head = read_at(&mut body, start, 1024)?;
            let container = match head[..] {
                [b'I', b'D', b'3', _, _, flags, a, b, c, d, ..] => {
                    let size = [a, b, c, d]
                        .iter()
                        .fold(0, |size, byte| size << 7 | u64::from(byte & 0x7f));
                    start += size + if flags & 0x10 == 0 { 10 } else { 20 };
                    continue;
                }
                // Taggers leave padding that their size does not count.
                [0, 0, ..] if start > 0 => {
                    start += head.iter().take_while(|byte| **byte == 0).count() as u64;
                    continue;
                }
                [_, _, _, _, b'f', b't', b'y', b'p', ref rest @ ..] => match rest.get(..4) {
                    Some(b"avif" | b"avis" | b"heic" | b"heix" | b"mif1" | b"msf1" | b"crx ") => {
                        return Ok(None);
                    }
                    Some(b"qt  ") => Self::QuickTime,
                    _ => Self::Mp4,
                },
                [0x1a, 0x45, 0xdf, 0xa3, ..]
                    if head[..head.len().min(64)].windows(4).any(|it| it == b"webm") =>
                {
                    Self::Webm
                }
                [0x1a, 0x45, 0xdf, 0xa3, ..] => Self::Matroska,
                [b'O', b'g', b'g', b'S', ..] => Self::Ogg,
                [b'R', b'I', b'F', b'F', _, _, _, _, b'W', b'A', b'V', b'E', ..] => Self::Wav,
                [b'F', b'O', b'R', b'M', _, _, _, _, b'A', b'I', b'F', ..] => Self::Aiff,
                [b'f', b'L', b'a', b'C', ..] => Self::Flac,
                [0xff, second, ..] if second & 0xf6 == 0xf0 => Self::Aac,
                // UTF-16 text starts with FF FE, which would be the unused layer 1.
                [0xff, second, ..] if second & 0xe0 == 0xe0 && matches!(second & 6, 2 | 4) => {
                    Self::Mp3
                }
                _ => return Ok(None),
            };
            return Ok(Some((container, start)));
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Mp4 => "mp4",
            Self::QuickTime => "mov",
            Self::Matroska => "matroska",
            Self::Webm => "webm",
            Self::Ogg => "ogg",
            Self::Wav => "wav",
            Self::Aiff => "aiff",
            Self::Flac => "flac",
            Self::Mp3 => "mp3",
            Self::Aac => "aac",
        }
    }

    pub fn holds_video(self) -> bool {
        matches!(self, Self::Mp4 | Self::QuickTime | Self::Matroska | Self::Webm)
    }

    /// Whether the body is as long as its outermost structure says. `None` if that says nothing.
    pub fn is_whole(self, body: &mut BodyReader) -> io::Result<Option<bool>> {
        match self {
            Self::Mp4 | Self::QuickTime => has_whole_boxes(body),
            Self::Matroska | Self::Webm => has_whole_segment(body),
            Self::Ogg => has_last_page(body).map(Some),
            _ => Ok(None),
        }
    }
}

fn has_whole_boxes(body: &mut BodyReader) -> io::Result<Option<bool>> {
    let (mut offset, mut has_data, mut last) = (0, false, Vec::new());
    while offset < body.size() {
        let header = read_at(body, offset, 16)?;
        let kind = header
            .get(4..8)
            .filter(|kind| kind.iter().all(|it| it.is_ascii_graphic() || *it == b' '));
        // Cameras append data of their own. Fewer bytes than a header are the start of a box.
        let Some(kind) = kind else {
            return Ok(Some(has_data && header.len() >= 8 && last != b"moof"));
        };
        let size = match big_endian(&header[..4]) {
            0 => return Ok(None),
            1 => big_endian(&header[8..]),
            size => size,
        };
        if size > body.size() - offset {
            return Ok(Some(has_data && !matches!(kind, b"mdat" | b"moov" | b"moof" | b"free")));
        }
        (offset, has_data, last) =
            (offset + size.max(8), has_data || kind == b"mdat", kind.to_vec());
    }
    Ok(Some(has_data && last != b"moof"))
}

/// A live recording does not know the size of its segment.
fn has_whole_segment(body: &mut BodyReader) -> io::Result<Option<bool>> {
    const SEGMENT: [u8; 4] = [0x18, 0x53, 0x80, 0x67];
    let head = read_at(body, 0, 1024)?;
    let start = head.windows(4).position(|id| id == SEGMENT).map_or(head.len(), |at| at + 4);
    let width = head.get(start).map_or(9, |first| first.leading_zeros() as usize + 1);
    let Some(size) = head.get(start..start + width).filter(|_| width <= 8) else {
        return Ok(Some(false));
    };
    let unknown = u64::MAX >> (64 - 7 * width);
    let size = Some(big_endian(size) & unknown).filter(|size| *size != unknown);
    Ok(size.map(|size| (start + width) as u64 + size <= body.size()))
}

/// Whether the last page is all there. Recorders often leave out the flag that ends a stream, so
/// a cut between pages does not show.
fn has_last_page(body: &mut BodyReader) -> io::Result<bool> {
    const LARGEST_PAGE: u64 = 65_307;
    const HEADER: usize = 27;
    let end = read_at(body, body.size().saturating_sub(2 * LARGEST_PAGE), u64::MAX)?;
    let page = memchr::memmem::rfind(&end, b"OggS\0").map_or(&[][..], |at| &end[at..]);
    let sizes =
        page.get(HEADER - 1).and_then(|count| page.get(HEADER..HEADER + usize::from(*count)));
    let length = |sizes: &[u8]| {
        HEADER + sizes.len() + sizes.iter().map(|it| usize::from(*it)).sum::<usize>()
    };
    Ok(sizes.is_some_and(|sizes| length(sizes) <= page.len()))
}
