//! JPEG, which can be decoded at a reduced scale for much less work.

use libjpeg_turbo_rs::{ColorSpace, Decoder, JpegError, PixelFormat, ScalingFactor};

use super::{CUT_SHORT, Memory, Opened, Problem};
use crate::color::ycbcr_to_rgb;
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
    let sampling = frame.components.iter().map(|it| [it.horizontal_sampling, it.vertical_sampling]);
    let sampling: Vec<_> = sampling.map(|it| it.map(usize::from)).collect();
    // The decoder takes it that the first and last inks are at full size, and the other two alike.
    let has_uneven_inks =
        matches!(sampling[..], [a, b, c, d] if a != d || b != c || a[0] < b[0] || a[1] < b[1]);
    let blocks = sampling.iter().map(|[across, down]| across * down);
    let samples =
        size.stored_area() * blocks.clone().sum::<usize>() / blocks.max().unwrap_or(1).max(1);
    let is_plain = frame.precision == 8 && !frame.is_lossless;
    // The planes and the pixels, or for other kinds those at 16 bits and then again at 8.
    let copies = if is_plain { 2 } else { 6 };
    Ok(Opened {
        orientation: None,
        size,
        color,
        profile: decoder.icc_profile()?,
        exif: decoder.exif_data().map(|exif| exif.to_vec().into()),
        memory: Memory {
            // A progressive image keeps all its 16-bit coefficients until the last scan.
            fixed: if frame.is_progressive { 2 * samples } else { 0 },
            at_full_scale: size.stored_area() * (copies * color.channels() + 1),
        },
        can_shrink: is_plain && !has_uneven_inks,
        decode: Box::new(move |shrink| {
            let mut pixels = if has_uneven_inks {
                interleave_inks(decoder, &sampling)?
            } else {
                decoder.set_output_format(layout);
                decoder.set_scale(ScalingFactor::try_new(1, shrink as u32)?);
                let image = decoder.decode_image().map_err(describe)?;
                Pixels { size: Size::new(image.width, image.height), color, data: image.data }
            };
            if color == Color::Cmyk {
                // Photoshop stores inks inverted, and browsers expect that of every JPEG.
                pixels.data.iter_mut().for_each(|ink| *ink = !*ink);
            }
            Ok(pixels)
        }),
    })
}

/// Decodes four planes of any sizes, and repeats the samples of the smaller ones.
fn interleave_inks(decoder: Decoder<'_>, sampling: &[[usize; 2]]) -> Result<Pixels, Problem> {
    let is_ycck = decoder.jpeg_color_space() == ColorSpace::Ycck;
    let raw = decoder.decode_raw().map_err(describe)?;
    let full = [0, 1].map(|axis| sampling.iter().fold(1, |most, it| it[axis].max(most)));
    let mut pixels = Pixels::filled(Size::new(raw.width, raw.height), Color::Cmyk, 0);
    for (at, pixel) in pixels.data.as_chunks_mut().0.iter_mut().enumerate() {
        *pixel = [0, 1, 2, 3].map(|ink| {
            let [across, down] = sampling[ink];
            let (x, y) = (at % raw.width * across / full[0], at / raw.width * down / full[1]);
            raw.planes[ink][y * raw.plane_widths[ink] + x]
        });
        if is_ycck {
            let [colors @ .., _] = pixel;
            ycbcr_to_rgb(colors);
            *colors = colors.map(|it| !it);
        }
    }
    Ok(pixels)
}

fn describe(error: JpegError) -> Problem {
    if matches!(error, JpegError::UnexpectedEof) { CUT_SHORT.into() } else { error.into() }
}
