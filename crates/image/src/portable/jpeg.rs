//! A JPEG's markers (ITU-T T.81, annex B).

use super::LONGEST_JPEG_SIDE;

/// Whether it is 8-bit and Huffman-coded, and has only known segments up to an end marker.
pub(super) fn is_sound(file: &[u8]) -> bool {
    let mut rest = &file[2..];
    while let Some(at) = memchr::memchr(0xff, rest) {
        rest = &rest[at + 1..];
        match *rest {
            [0xd9, ..] => return true,
            // A stuffed zero, a restart marker, or padding.
            [0 | 0xd0..=0xd7 | 0xff, ..] => {}
            [marker, high, low, ..] => {
                let end = 1 + usize::from(u16::from_be_bytes([high, low]));
                if !rest.get(3..end).is_some_and(|data| is_sound_segment(marker, data)) {
                    return false;
                }
                rest = &rest[end..];
            }
            _ => break,
        }
    }
    false
}

fn is_sound_segment(marker: u8, data: &[u8]) -> bool {
    match (marker, data) {
        (0xc0..=0xc2, &[8, a, b, c, d, count @ (1 | 3 | 4), ref components @ ..]) => {
            u16::from_be_bytes([a, b]).max(u16::from_be_bytes([c, d])) <= LONGEST_JPEG_SIDE
                && components.len() == 3 * usize::from(count)
        }
        (0xe0 | 0xee, _) if data.starts_with(b"JFIF") || data.starts_with(b"Adobe") => {
            data.len() >= 7
        }
        (0xe2, _) if data.starts_with(b"ICC_PROFILE\0") => data.len() >= 14,
        (0xdb, _) => [65, 129].iter().any(|table| data.len().is_multiple_of(*table)),
        // Huffman tables, a scan's header, the restart interval, application data and comments.
        (0xc4 | 0xda | 0xdd | 0xe0..=0xef | 0xfe, _) => true,
        _ => false,
    }
}
