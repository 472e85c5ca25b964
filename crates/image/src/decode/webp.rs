//! WebP: lossy, lossless, or the first frame of an animation.

use std::io::Cursor;

use image_webp::WebPDecoder;

use super::{Opened, Problem, without_prefix};
use crate::layout::Size;
use crate::pixels::{Color, Pixels};

pub(super) fn open(bytes: &[u8]) -> Result<Opened<'_>, Problem> {
    let mut decoder = WebPDecoder::new(Cursor::new(bytes))?;
    // Metadata chunks are allocated at the length that they claim.
    decoder.set_memory_limit(bytes.len());
    let (profile, exif) = (decoder.icc_profile(), decoder.exif_metadata());
    let (width, height) = decoder.dimensions();
    let size = Size::new(width as usize, height as usize);
    let color = if decoder.has_alpha() { Color::Rgba } else { Color::Rgb };
    let bytes_per_pixel = if decoder.is_animated() { 14 } else { 8 };
    // The decoder finds that a lossy frame is larger than its canvas only once it has decoded it.
    let frames = memchr::memmem::find_iter(bytes, b"VP8 ").filter_map(|at| {
        let &[0x9d, 0x01, 0x2a, a, b, c, d] = bytes.get(at + 11..)?.first_chunk()? else {
            return None;
        };
        let side = |bytes| usize::from(u16::from_le_bytes(bytes) & 0x3fff);
        Some(2 * Size::new(side([a, b]), side([c, d])).stored_area())
    });
    let memory = frames.fold(size.stored_area() * bytes_per_pixel, usize::max) + bytes.len();
    let decode = move || {
        let mut pixels = Pixels::filled(size, color, 0);
        decoder.read_image(&mut pixels.data)?;
        Ok(pixels)
    };
    Ok(Opened {
        profile: profile.ok().flatten(),
        exif: exif.ok().flatten().map(|exif| without_prefix(&exif).to_vec().into()),
        ..Opened::new(size, color, memory, decode)
    })
}
