//! Writes pixels as a file, with no metadata.

use libjpeg_turbo_rs::{PixelFormat, Subsampling};
use lodepng::ColorType;

use crate::decode::Problem;
use crate::format::Format;
use crate::layout::Size;
use crate::pixels::{Color, Pixels};
use crate::portable::LONGEST_JPEG_SIDE;

/// The peak while pixels that do not compress are turned, padded and encoded.
pub(crate) fn bytes_per_pixel(format: Format, color: Color) -> usize {
    match format {
        Format::Jpeg => color.channels() + 4,
        // libwebp's planes and tokens, and for alpha its lossless encoder.
        Format::Webp if color == Color::Rgba => 24,
        Format::Webp => 12,
        _ => 4 * color.channels(),
    }
}

/// The pixels must not be CMYK. Any format but JPEG and WebP gives PNG.
pub(crate) fn encode(pixels: Pixels, format: Format, quality: u8) -> Result<Vec<u8>, Problem> {
    match format {
        Format::Jpeg => jpeg(&pixels.on_white(), quality),
        Format::Webp => webp(pixels, quality),
        _ => png(&pixels),
    }
}

fn jpeg(pixels: &Pixels, quality: u8) -> Result<Vec<u8>, Problem> {
    let (layout, subsampling) = match pixels.color {
        Color::Grey => (PixelFormat::Grayscale, Subsampling::S444),
        _ => (PixelFormat::Rgb, Subsampling::S420),
    };
    let Size { width, height } = pixels.size;
    if pixels.size.longer() > LONGEST_JPEG_SIDE.into() {
        return Err(format!("a side is longer than {LONGEST_JPEG_SIDE}").into());
    }
    Ok(libjpeg_turbo_rs::compress(&pixels.data, width, height, layout, quality, subsampling)?)
}

fn webp(pixels: Pixels, quality: u8) -> Result<Vec<u8>, Problem> {
    let (data, layout) = match pixels.color {
        Color::Grey => {
            (pixels.data.iter().flat_map(|it| [*it; 3]).collect(), webp::PixelLayout::Rgb)
        }
        Color::Rgb => (pixels.data, webp::PixelLayout::Rgb),
        _ => (pixels.data, webp::PixelLayout::Rgba),
    };
    let (width, height) = (pixels.size.width as u32, pixels.size.height as u32);
    let encoded =
        webp::Encoder::new(&data, layout, width, height).encode_simple(false, quality.into());
    Ok(encoded.map_err(|error| format!("{error:?}"))?.to_vec())
}

fn png(pixels: &Pixels) -> Result<Vec<u8>, Problem> {
    let color = match pixels.color {
        Color::Grey => ColorType::GREY,
        Color::Rgb => ColorType::RGB,
        _ => ColorType::RGBA,
    };
    let mut encoder = lodepng::Encoder::new();
    // A palette would be smaller at times, but many loaders then give indexes in place of colours.
    encoder.set_auto_convert(false);
    encoder.info_raw_mut().colortype = color;
    encoder.info_png_mut().color.colortype = color;
    Ok(encoder.encode(&pixels.data, pixels.size.width, pixels.size.height)?)
}
