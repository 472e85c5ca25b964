//! A PNG's chunks, most of which our decoder skips unread.

use std::borrow::Cow;
use std::io::Read;

use flate2::read::ZlibDecoder;

use super::exif;
use crate::decode::png::chunks;
use crate::decode::without_prefix;

/// Pillow's limit for one text or profile. It allows 64 times this in all.
const LARGEST_TEXT: usize = 1 << 20;

pub(super) fn is_sound(file: &[u8]) -> bool {
    let (mut all_texts, mut frames) = (0, 0);
    // The number of bytes that `tRNS` needs for this colour type.
    let transparency = match file.get(25) {
        Some(0) => 2,
        Some(2) => 6,
        _ => 0,
    };
    for chunk in chunks(file) {
        let (key, text) = split_at_zero(chunk.data);
        let text = match (chunk.name, text) {
            (b"zTXt" | b"iCCP", [0, packed @ ..]) => unpack(packed),
            (b"zTXt" | b"iCCP", _) => None,
            (b"iTXt", [is_packed, _, rest @ ..]) => {
                let text = split_at_zero(split_at_zero(rest).1).1;
                if *is_packed > 0 { unpack(text) } else { Some(text.into()) }
            }
            (b"tEXt", _) => Some(text.into()),
            _ => Some(Cow::default()),
        };
        let Some(text) = text else { return false };
        all_texts += text.len();
        let is_sound = match chunk.name {
            b"IHDR" => chunk.data.get(11) == Some(&0),
            b"sRGB" => !chunk.data.is_empty(),
            b"gAMA" => chunk.data.len() >= 4,
            b"acTL" => chunk.data.len() >= 8,
            b"cHRM" => chunk.data.len() >= 32,
            b"tRNS" => chunk.data.len() >= transparency,
            b"fcTL" | b"fdAT" => {
                // They are numbered in one sequence, and the first frame is the whole image.
                let is_next = chunk.data.starts_with(&u32::to_be_bytes(frames));
                let is_whole = chunk.data.len() == 26
                    && chunk.data[4..12] == file[16..24]
                    && chunk.data[12..20] == [0; 8];
                frames += 1;
                is_next && (frames > 1 || is_whole)
            }
            b"tEXt" | b"zTXt" | b"iTXt" => match key {
                b"Raw profile type exif" => is_sound_hex_exif(&text),
                // Pillow would take these texts for its own fields.
                _ => !matches!(key, b"exif" | b"interlace" | b"bbox" | b"transparency"),
            },
            name => name.iter().all(u8::is_ascii_alphabetic),
        };
        // The decoder checks the pixels' own chunks.
        if !is_sound
            || all_texts > 64 * LARGEST_TEXT
            || (chunk.name != b"IDAT" && !chunk.has_right_crc())
        {
            return false;
        }
        if chunk.name == b"IEND" {
            return true;
        }
    }
    false
}

fn split_at_zero(data: &[u8]) -> (&[u8], &[u8]) {
    memchr::memchr(0, data).map_or((data, &[]), |at| (&data[..at], &data[at + 1..]))
}

/// `None` if it is too large. A broken stream does no harm.
fn unpack(packed: &[u8]) -> Option<Cow<'_, [u8]>> {
    let mut text = Vec::new();
    let _ = ZlibDecoder::new(packed).take(LARGEST_TEXT as u64).read_to_end(&mut text);
    (text.len() < LARGEST_TEXT).then_some(text.into())
}

/// ImageMagick stores EXIF as lines of hex digits, after three lines of heading.
fn is_sound_hex_exif(text: &[u8]) -> bool {
    let digits = text.split(|byte| *byte == b'\n').skip(3).collect::<Vec<_>>().concat();
    hex::decode(digits).is_ok_and(|raw| exif::is_sound(without_prefix(&raw)))
}
