//! The first page of a TIFF with unsigned samples of up to 16 bits.

use std::io::Cursor;

use tiff::ColorType;
use tiff::decoder::{Decoder, DecodingResult, Limits};
use tiff::tags::Tag;

use super::{Opened, Problem};
use crate::color::ycbcr_to_rgb;
use crate::layout::Size;
use crate::pixels::{Color, Pixels};

/// The values of the tag `ExtraSamples` for alpha that is, and is not, multiplied into the colours.
const PREMULTIPLIED_ALPHA: u16 = 1;
const STRAIGHT_ALPHA: u16 = 2;
/// A value of the tag `FillOrder`. The decoder ignores it, and would give noise.
const LOWEST_BIT_FIRST: u16 = 2;
/// A value of the tag `Compression`.
const JPEG: u16 = 7;

pub(super) fn open(bytes: &[u8]) -> Result<Opened<'_>, Problem> {
    let mut decoder = Decoder::new(Cursor::new(bytes))?;
    let ((width, height), stored) = (decoder.dimensions()?, decoder.colortype()?);
    let size = Size::new(width as usize, height as usize);
    if decoder.find_tag_unsigned(Tag::FillOrder)? == Some(LOWEST_BIT_FIRST) {
        return Err("bytes with their bits in reverse order are not supported".into());
    }
    let extra = decoder.find_tag_unsigned_vec::<u16>(Tag::ExtraSamples)?;
    let extra = extra.and_then(|all| all.first().copied());
    let has_alpha = matches!(extra, Some(PREMULTIPLIED_ALPHA | STRAIGHT_ALPHA));
    // Which of a pixel's samples goes into each channel.
    let (color, picks): (_, &[usize]) = match stored {
        ColorType::Multiband { .. } if has_alpha => (Color::Rgba, &[0, 0, 0, 1]),
        ColorType::Gray(_) | ColorType::Multiband { .. } => (Color::Grey, &[0]),
        ColorType::RGB(_) | ColorType::YCbCr(_) => (Color::Rgb, &[0, 1, 2]),
        ColorType::RGBA(_) => (Color::Rgba, &[0, 1, 2, 3]),
        ColorType::CMYK(_) => (Color::Cmyk, &[0, 1, 2, 3]),
        _ => return Err(format!("{stored:?} is not supported").into()),
    };
    let (bits, samples) = (usize::from(stored.bit_depth()), usize::from(stored.num_samples()));
    if ![1, 2, 4, 8, 16].contains(&bits) || samples > 8 {
        return Err(format!("{stored:?} is not supported").into());
    }
    let stored_bytes = samples * bits.div_ceil(8);
    let profile = decoder.get_tag_u8_vec(Tag::IccProfile).ok();
    let is_jpeg = decoder.find_tag_unsigned(Tag::Compression)? == Some(JPEG);
    let strip = if is_jpeg { 3 * most_jpeg_samples(bytes) } else { 0 };
    let decode = move || {
        let mut limits = Limits::default();
        limits.decoding_buffer_size = limits.decoding_buffer_size.max(size.area() * stored_bytes);
        let mut pixels = Pixels::filled(size, color, 0);
        read(decoder.with_limits(limits), (bits, samples), picks, &mut pixels)?;
        if matches!(stored, ColorType::YCbCr(_)) {
            pixels.data.as_chunks_mut().0.iter_mut().for_each(ycbcr_to_rgb);
        } else if color == Color::Rgba && extra == Some(PREMULTIPLIED_ALPHA) {
            pixels.data.as_chunks_mut().0.iter_mut().for_each(divide_by_alpha);
        }
        Ok(pixels)
    };
    let memory =
        size.area().saturating_mul(stored_bytes + samples * (bits / 16) + color.channels());
    let opened = Opened::new(size, color, memory.saturating_add(strip + bytes.len()), decode);
    Ok(Opened { profile, exif: Some(bytes.into()), ..opened })
}

/// The decoder holds each strip's JPEG whole, at the size in its own frame header.
fn most_jpeg_samples(file: &[u8]) -> usize {
    let samples =
        memchr::memchr_iter(0xff, file).filter_map(|at| match *file[at + 1..].first_chunk()? {
            [0xc0..=0xc2, 0, _, 8, a, b, c, d, count @ 1..=4] => {
                let side = |bytes| usize::from(u16::from_be_bytes(bytes));
                Some(side([a, b]) * side([c, d]) * usize::from(count))
            }
            _ => None,
        });
    samples.max().unwrap_or(0)
}

/// Fills `pixels` from samples that are interleaved, or that lie in a plane for each channel.
fn read(
    mut decoder: Decoder<Cursor<&[u8]>>,
    (bits, samples): (usize, usize),
    picks: &[usize],
    pixels: &mut Pixels,
) -> Result<(), Problem> {
    let mut result = DecodingResult::U8(Vec::new());
    let layout = decoder.read_image_to_buffer(&mut result)?;
    let (bytes, bits) = match result {
        DecodingResult::U8(bytes) => (bytes, bits),
        DecodingResult::U16(words) => (words.into_iter().map(|it| (it >> 8) as u8).collect(), 8),
        _ => return Err("signed and floating-point samples are not supported".into()),
    };
    let (plane_bytes, is_planar) = (bytes.len() / layout.planes, layout.planes > 1);
    let (stride, row_bytes) = (plane_bytes / pixels.size.height, pixels.row_bytes());
    let largest = u8::MAX >> (8 - bits);
    for (y, row) in pixels.data.chunks_exact_mut(row_bytes).enumerate() {
        for (x, pixel) in row.chunks_exact_mut(picks.len()).enumerate() {
            for (value, pick) in pixel.iter_mut().zip(picks) {
                let (plane, nth) = if is_planar { (*pick, x) } else { (0, x * samples + pick) };
                let byte = bytes.get(plane * plane_bytes + y * stride + nth * bits / 8);
                let sample = byte.ok_or("it lacks samples")? >> (8 - bits - nth * bits % 8);
                *value = (sample & largest) * (u8::MAX / largest);
            }
        }
    }
    Ok(())
}

pub(super) fn divide_by_alpha([colors @ .., alpha]: &mut [u8; 4]) {
    let divide = |color: u8| (u32::from(color) * 255 / u32::from(*alpha).max(1)).min(255) as u8;
    *colors = colors.map(divide);
}
