//! Tells a body's container.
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
pub(crate) fn read_at(body: &mut BodyReader, offset: u64, most: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    body.seek(SeekFrom::Start(offset))?;
    body.take(most).read_to_end(&mut bytes).map(|_| bytes)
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
}
