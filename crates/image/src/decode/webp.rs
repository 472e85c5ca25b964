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
    let bytes_per_pixel = if decoder.is_animated() { 12 } else { 8 };
    let decode = move || {
        let mut pixels = Pixels::filled(size, color, 0);
        decoder.read_image(&mut pixels.data)?;
        Ok(pixels)
    };
    Ok(Opened {
        profile: profile.ok().flatten(),
        exif: exif.ok().flatten().map(|exif| without_prefix(&exif).to_vec().into()),
        ..Opened::new(size, bytes_per_pixel, decode)
    })
}
