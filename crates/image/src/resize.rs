//! Scales pixels.

use fast_image_resize::images::{TypedImage, TypedImageRef};
use fast_image_resize::pixels::{U8, U8x3, U8x4};
use fast_image_resize::{FilterType, PixelTrait, ResizeAlg, ResizeOptions, Resizer};

use crate::decode::Problem;
use crate::layout::{Rect, Size};
use crate::pixels::{Color, Pixels};

/// The peak bytes of [`resize`], with its source. The filter's weights grow with the sides and not
/// with the area, so they are most of it for a thin image.
pub(crate) fn memory(source: Size, color: Color, kept: Rect, size: Size) -> usize {
    // The pixels that a side reads, and the bytes of its weights as `f64` and again as `i16`.
    let side = |length: usize, share: f64, to: usize| {
        let length = length as f64 * share;
        let window = 2 * (3.0 * (length / to as f64).max(1.0)).ceil() as usize + 1;
        (length as usize + window, to * (10 * window + 48))
    };
    let (columns, across) = side(source.width, kept.width(), size.width);
    let (_, down) = side(source.height, kept.height(), size.height);
    // Alpha is multiplied into a copy, and the height is scaled before the width.
    let sources = source.area() * if color == Color::Rgba { 2 } else { 1 };
    let pixels = sources + columns.min(source.width) * size.height + size.area();
    pixels * color.channels() + across + down
}

/// Scales the part `kept` of `source` to `size`.
pub(crate) fn resize(
    source: &Pixels,
    kept: Rect,
    size: Size,
    filter: FilterType,
) -> Result<Pixels, Problem> {
    match source.color {
        Color::Grey => resize_as::<U8>(source, kept, size, filter),
        Color::Rgb => resize_as::<U8x3>(source, kept, size, filter),
        Color::Rgba | Color::Cmyk => resize_as::<U8x4>(source, kept, size, filter),
    }
}

fn resize_as<P: PixelTrait>(
    source: &Pixels,
    kept: Rect,
    size: Size,
    filter: FilterType,
) -> Result<Pixels, Problem> {
    let Size { width, height } = source.size;
    let from = TypedImageRef::<P>::from_buffer(width as u32, height as u32, &source.data)?;
    let mut resized = Pixels::filled(size, source.color, 0);
    let mut to = TypedImage::from_buffer(size.width as u32, size.height as u32, &mut resized.data)?;
    let kept = kept.scaled(width as f64, height as f64);
    let options = ResizeOptions::new()
        .resize_alg(ResizeAlg::Convolution(filter))
        .use_alpha(source.color == Color::Rgba)
        .crop(kept.left, kept.top, kept.width(), kept.height());
    Resizer::new().resize_typed(&from, &mut to, &options)?;
    Ok(resized)
}
