//! The `.blobref` file beside a primary-key data file, which lists the packs that its rows need.
//!
//! Big-endian: i32 magic, u8 version, i32 count, each pack's folder and name in order, and the
//! CRC-32 of all after the magic.

use std::path::Path;

use bytes::{Buf, BufMut};

const START: &[u8] = b"PBLR\x01";

/// The sidecar that lists these packs.
pub fn encode(mut packs: Vec<&Path>) -> Vec<u8> {
    packs.sort();
    let mut bytes = Vec::from(START);
    bytes.put_u32(packs.len() as u32);
    for pack in packs {
        put_java_text(&mut bytes, &pack.parent().unwrap_or(pack).to_string_lossy());
        put_java_text(&mut bytes, &pack.file_name().unwrap_or_default().to_string_lossy());
    }
    bytes.put_u32(crc32fast::hash(&bytes[4..]));
    bytes
}

/// The paths at which the packs were written, or `None` if the sidecar is damaged.
pub fn decode(bytes: &[u8]) -> Option<Vec<String>> {
    let (body, crc) = bytes.split_last_chunk()?;
    let mut rest = body.strip_prefix(START)?;
    if crc32fast::hash(&body[4..]) != u32::from_be_bytes(*crc) {
        return None;
    }
    let count = rest.try_get_u32().ok()?;
    let path = |_| Some(format!("{}/{}", get_java_text(&mut rest)?, get_java_text(&mut rest)?));
    (0..count).map(path).collect()
}

/// Java's `writeUTF`, which encodes each UTF-16 unit by itself. A path has no NUL.
fn put_java_text(bytes: &mut Vec<u8>, text: &str) {
    let mut encoded = Vec::new();
    for unit in text.encode_utf16() {
        let six_bits = |shift: u16| 0x80 | (unit >> shift & 0x3f) as u8;
        match unit {
            ..0x80 => encoded.push(unit as u8),
            0x80..0x800 => encoded.extend([0xc0 | (unit >> 6) as u8, six_bits(0)]),
            _ => encoded.extend([0xe0 | (unit >> 12) as u8, six_bits(6), six_bits(0)]),
        }
    }
    bytes.put_u16(encoded.len() as u16);
    bytes.extend(encoded);
}

fn get_java_text(bytes: &mut &[u8]) -> Option<String> {
    let size = bytes.try_get_u16().ok()?;
    let mut units = Vec::<u16>::new();
    for byte in bytes.split_off(..usize::from(size))?.iter().copied().map(u16::from) {
        match byte {
            ..0x80 => units.push(byte),
            0x80..0xc0 => units.last_mut().map(|unit| *unit = *unit << 6 | byte & 0x3f)?,
            _ => units.push(byte & 0x1f),
        }
    }
    String::from_utf16(&units).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sidecar_has_paimons_bytes() {
        let mut bytes = encode(vec![Path::new("/é😀/p")]);
        let body = b"\x01\0\0\0\x01\0\x09/\xc3\xa9\xed\xa0\xbd\xed\xb8\x80\0\x01p";
        let crc = crc32fast::hash(body).to_be_bytes();
        assert_eq!(bytes, [&0x5042_4C52_u32.to_be_bytes()[..], body, &crc].concat());
        assert_eq!(decode(&bytes).unwrap(), ["/é😀/p"]);
        bytes[11] ^= 1;
        assert_eq!(decode(&bytes), None);
    }
}
