//! Tells whether a body is as long as its outermost structure says.

use std::io;

use blobflow_fetch::BodyReader;
use mp4_atom::{Atom, Sidx};

use crate::container::{Container, read_at};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Length {
    Whole,
    CutShort,
    /// It was written as a stream, so it ends where the body does, and a stated duration means nothing.
    Streamed,
    /// Only its packets can tell.
    Unknown,
}

impl Length {
    pub fn of(container: Container, body: &mut BodyReader) -> io::Result<Self> {
        let is_whole = match container {
            Container::Mp4 | Container::QuickTime => has_whole_boxes(body)?,
            Container::Ogg => has_last_page(body)?,
            Container::Matroska | Container::Webm => return of_segment(body),
            Container::Wav => return of_riff(body),
            _ => return Ok(Self::Unknown),
        };
        Ok(if is_whole { Self::Whole } else { Self::CutShort })
    }
}

fn big_endian(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0, |number, byte| number << 8 | u64::from(*byte))
}

fn of_riff(body: &mut BodyReader) -> io::Result<Length> {
    Ok(match read_at(body, 4, 4)?.try_into().map_or(0, u32::from_le_bytes) {
        size if u64::from(size) + 8 == body.size() => Length::Whole,
        // A writer that cannot seek gives the largest size, signed or not, less a little.
        0x7fff_0000..=0x8000_0100 | u32::MAX => Length::Streamed,
        // Many count their header wrongly.
        _ => Length::Unknown,
    })
}

fn has_whole_boxes(body: &mut BodyReader) -> io::Result<bool> {
    const LARGEST_INDEX: u64 = 1 << 20;
    let (mut offset, mut has_data, mut last) = (0, false, Vec::new());
    while offset < body.size() {
        let (header, left) = (read_at(body, offset, 16)?, body.size() - offset);
        let kind = header
            .get(4..8)
            .filter(|kind| kind.iter().all(|it| it.is_ascii_graphic() || *it == b' '));
        // Cameras append data of their own. Fewer bytes than a header are the start of a box.
        let Some(kind) = kind else {
            return Ok(has_data && header.len() >= 8 && last != b"moof");
        };
        let size = match big_endian(&header[..4]) {
            0 => left,
            1 => big_endian(&header[8..]),
            size => size,
        };
        if size > left {
            return Ok(has_data && !matches!(kind, b"mdat" | b"moov" | b"moof" | b"free"));
        }
        // Only the index shows a cut between fragments.
        if kind == b"sidx"
            && let Ok(index) =
                Sidx::decode_body(&mut &read_at(body, offset + 8, size.min(LARGEST_INDEX))?[..])
            && index
                .references
                .iter()
                .map(|it| u64::from(it.referenced_size))
                .sum::<u64>()
                .saturating_add(index.first_offset)
                > left - size
        {
            return Ok(false);
        }
        (offset, has_data, last) =
            (offset + size.max(8), has_data || kind == b"mdat", kind.to_vec());
    }
    Ok(has_data && last != b"moof")
}

/// A live recording knows the size of neither its segment nor its clusters, so those are entered.
fn of_segment(body: &mut BodyReader) -> io::Result<Length> {
    const SEGMENT: [u8; 4] = [0x18, 0x53, 0x80, 0x67];
    let mut offset = 0;
    while offset < body.size() {
        let header = read_at(body, offset, 12)?;
        let width =
            |at: usize| header.get(at).map_or(9, |first| first.leading_zeros() as usize + 1);
        let (id, width) = (width(0), width(width(0)));
        let Some(size) = header.get(id..id + width).filter(|_| width <= 8) else { break };
        let unknown = u64::MAX >> (64 - 7 * width);
        let size = Some(big_endian(size) & unknown).filter(|size| *size != unknown);
        offset += (id + width) as u64 + size.unwrap_or(0);
        if header[..id] == SEGMENT && size.is_some() && offset <= body.size() {
            return Ok(Length::Whole);
        }
    }
    Ok(if offset == body.size() { Length::Streamed } else { Length::CutShort })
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
