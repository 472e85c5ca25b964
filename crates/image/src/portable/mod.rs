//! Whether other programs can load a file as it is.
//!
//! Our decoders are as forgiving as a browser. Pillow, which most training code uses, is not, and
//! one sample that it refuses ends an epoch. A file that fails here is encoded again.

mod exif;
mod jpeg;
mod png;
mod webp;

use std::io::Cursor;

use tiff::ColorType;
use tiff::tags::Tag;

use crate::format::Format;

/// Pillow takes a larger image for an attack.
pub(crate) const MOST_PIXELS: u64 = 178_956_970;
/// libjpeg reads no more.
pub(crate) const LONGEST_JPEG_SIDE: u16 = 65_500;

/// `exif` is what the decoder found in the file.
pub(crate) fn is_portable(format: Format, file: &[u8], exif: Option<&[u8]>) -> bool {
    let is_sound = match format {
        Format::Jpeg => jpeg::is_sound(file),
        Format::Png => png::is_sound(file),
        Format::Webp => webp::is_sound(file),
        Format::Gif => true,
        // Pillow reads it only from 11.3 on, and OpenCV and torchvision mostly not at all.
        Format::Avif => false,
        Format::Bmp => is_common_bmp(file),
        Format::Tiff => return is_common_tiff(file).unwrap_or(false),
    };
    is_sound && exif.is_none_or(exif::is_sound)
}

fn is_common_bmp(file: &[u8]) -> bool {
    let number =
        |at| file.get(at..).and_then(<[u8]>::first_chunk).map_or(0, |it| u32::from_le_bytes(*it));
    let (header, bits, masks) = (number(14), number(26) >> 16, [54, 58, 62].map(number));
    let is_common_layout = match number(30) {
        0..=2 => bits != 2,
        _ => matches!(
            masks,
            [0xff0000, 0xff00, 0xff] | [0xf800, 0x7e0, 0x1f] | [0x7c00, 0x3e0, 0x1f]
        ),
    };
    header == 12 || (header != 16 && is_common_layout && number(46) <= 256)
}

fn is_common_tiff(file: &[u8]) -> tiff::TiffResult<bool> {
    let mut decoder = tiff::decoder::Decoder::new(Cursor::new(file))?;
    Ok(match decoder.colortype()? {
        ColorType::Gray(_) | ColorType::YCbCr(8) => true,
        ColorType::RGB(bits) | ColorType::RGBA(bits) | ColorType::CMYK(bits) => bits >= 8,
        // Grey with straight alpha.
        ColorType::Multiband { bit_depth: 8, num_samples: 2 } => {
            decoder.find_tag_unsigned(Tag::ExtraSamples)? == Some(2_u16)
        }
        _ => false,
    })
}
