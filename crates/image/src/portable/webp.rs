//! A WebP's container (RFC 9649), which libwebp checks whole before it decodes a frame.

use webp::BitstreamFeatures;

pub(super) fn is_sound(file: &[u8]) -> bool {
    let chunks = split_chunk(file).and_then(|(_, riff, _)| riff.get(4..));
    let canvas = BitstreamFeatures::new(file).map(|it| [it.width(), it.height()]);
    chunks
        .zip(canvas)
        .is_some_and(|(chunks, canvas)| holds_pixels(chunks, canvas, false) == Some(true))
}

/// The first chunk's name and data, and what follows its padding.
fn split_chunk(bytes: &[u8]) -> Option<(&[u8; 4], &[u8], &[u8])> {
    let (name, rest) = bytes.split_first_chunk()?;
    let (length, rest) = rest.split_first_chunk()?;
    let (data, rest) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)?;
    Some((name, data, rest.get(data.len() % 2..)?))
}

/// `None` unless the chunks fill `bytes` exactly, and each picture has the right `size`.
fn holds_pixels(mut bytes: &[u8], size: [u32; 2], is_frame: bool) -> Option<bool> {
    let mut has_pixels = false;
    while !bytes.is_empty() {
        let (name, data, rest) = split_chunk(bytes)?;
        let is_sound = match name {
            b"VP8X" => data.len() == 10 && data[0] & 0xc1 == 0,
            b"VP8 " | b"VP8L" => {
                let features = BitstreamFeatures::new(&bytes[..bytes.len() - rest.len()])?;
                [features.width(), features.height()] == size
            }
            b"ANMF" if !is_frame => {
                let (head, chunks) = data.split_first_chunk::<16>()?;
                let number =
                    |at: usize| u32::from_le_bytes([head[at], head[at + 1], head[at + 2], 0]);
                let part = [number(6) + 1, number(9) + 1];
                let fits = 2 * number(0) + part[0] <= size[0] && 2 * number(3) + part[1] <= size[1];
                fits && holds_pixels(chunks, part, true)?
            }
            _ => true,
        };
        has_pixels |= matches!(name, b"VP8 " | b"VP8L" | b"ANMF");
        bytes = is_sound.then_some(rest)?;
    }
    Some(has_pixels)
}
