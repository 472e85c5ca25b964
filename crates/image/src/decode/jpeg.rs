//! JPEG, which can be decoded at a reduced scale for much less work.

use libjpeg_turbo_rs::{Decoder, JpegError, PixelFormat, ScalingFactor};

use super::{CUT_SHORT, Memory, Opened, Problem};
use crate::layout::Size;
use crate::pixels::{Color, Pixels};

/// Encoders write about ten. Each is a pass over the whole image, so thousands would take minutes.
const MOST_SCANS: u32 = 256;

pub(super) fn open(bytes: &[u8]) -> Result<Opened<'_>, Problem> {
    let mut decoder = Decoder::new(bytes).map_err(describe)?;
    decoder.set_scan_limit(MOST_SCANS);
    let frame = decoder.header();
    let size = Size::new(frame.width(), frame.height());
    let (color, layout) = match frame.components.len() {
        1 => (Color::Grey, PixelFormat::Grayscale),
        4 => (Color::Cmyk, PixelFormat::Cmyk),
        _ => (Color::Rgb, PixelFormat::Rgb),
    };
    let blocks = frame.components.iter().map(|it| it.horizontal_sampling * it.vertical_sampling);
    let blocks = blocks.map(usize::from);
    let samples = size.area() * blocks.clone().sum::<usize>() / blocks.max().unwrap_or(1).max(1);
    Ok(Opened {
        size,
        profile: decoder.icc_profile()?,
        exif: decoder.exif_data().map(|exif| exif.to_vec().into()),
        memory: Memory {
            // A progressive image keeps all its 16-bit coefficients until the last scan.
            fixed: if frame.is_progressive { 2 * samples } else { 0 },
            at_full_scale: 2 * size.area() * color.channels(),
        },
        can_shrink: frame.precision == 8 && !frame.is_lossless,
        decode: Box::new(move |shrink| {
            decoder.set_output_format(layout);
            decoder.set_scale(ScalingFactor::try_new(1, shrink as u32)?);
            let mut image = decoder.decode_image().map_err(describe)?;
            if color == Color::Cmyk {
                // Photoshop stores inks inverted, and browsers expect that of every JPEG.
                image.data.iter_mut().for_each(|ink| *ink = !*ink);
            }
            Ok(Pixels { size: Size::new(image.width, image.height), color, data: image.data })
        }),
    })
}

fn describe(error: JpegError) -> Problem {
    if matches!(error, JpegError::UnexpectedEof) { CUT_SHORT.into() } else { error.into() }
}
