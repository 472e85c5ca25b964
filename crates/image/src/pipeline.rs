//! One image's steps: read the header, filter, decode, resize, blur, turn, pad and encode.

use std::panic::{AssertUnwindSafe, catch_unwind};

use blobflow_fetch::{Reason, Rejection};
use fast_image_resize::FilterType;

use crate::augment::Augment;
use crate::decode::{self, Opened, Problem};
use crate::format::Format;
use crate::layout::{Layout, Rect, Size};
use crate::orientation::Orientation;
use crate::pixels::Pixels;
use crate::portable::is_portable;
use crate::recipe::{Encode, Recipe};
use crate::resize::{self, resize};
use crate::{blur, color, encode, exif_json, phash};

/// Decoding at a reduced scale is coarser than resizing, so it leaves at least this factor to that.
const LEFT_TO_RESIZE: f64 = 1.5;
/// An image that would take more than this to decode gives that factor up. It is no share of the
/// budget, so that the result does not depend on the budget.
const LARGE_DECODING: usize = 128 << 20;

/// What to store. The sizes are as a viewer shows the image.
pub(crate) struct Processed {
    /// `None` keeps the bytes as served.
    pub bytes: Option<Vec<u8>>,
    pub format: Format,
    pub size: Size,
    pub original_size: Size,
    pub exif: Option<String>,
    pub phash: Option<u64>,
}

/// `reserve` is told the working memory before any pixel is decoded, and may wait or refuse.
pub(crate) fn run(
    recipe: &Recipe,
    bytes: &[u8],
    boxes: &[Rect],
    as_pixels: Option<Augment>,
    reserve: impl FnOnce(u64) -> Result<(), Rejection>,
) -> Result<Processed, Rejection> {
    let format = Format::of(bytes).map_err(|what| Rejection::because(Reason::NotImage, what))?;
    let Opened { size, color, profile, exif, orientation, memory, can_shrink, decode } =
        decoding(format, || decode::open(format, bytes))?;
    let orientation = orientation.or(exif.as_deref().map(Orientation::in_exif)).unwrap_or_default();
    filter(recipe, orientation.shown(size))?;

    let mut layout = match recipe.resize {
        Some((side, mode)) => Layout::fit(size, side as usize, mode, recipe.upscale),
        None => Layout::whole(size),
    };
    layout.kept = as_pixels.and_then(|it| it.crop(size)).unwrap_or(layout.kept);
    let stored_size = orientation.shown(layout.padded);
    check_pixels(recipe.max_stored_pixels(), "stored, it would be", stored_size)?;
    let is_changed = layout != Layout::whole(size) || !boxes.is_empty();
    // Pixels take about the memory of a PNG.
    let encode = as_pixels.map(|_| Encode::Png).or(recipe.encode);
    let output = output_format(encode, format, is_changed).or_else(|| {
        let stays = recipe.keeps_bytes || is_portable(format, bytes, exif.as_deref());
        output_format(Some(Encode::Same), format, !stays)
    });

    let for_output = output.map(|_| layout.reduction(size));
    let for_hash = recipe.phash.then(|| size.shorter() as f64 / (2 * phash::SIDE) as f64);
    let reduction = for_output.into_iter().chain(for_hash).fold(f64::INFINITY, f64::min);
    let decoding_at =
        |shrink: usize| memory.fixed.saturating_add(memory.at_full_scale / shrink.pow(2));
    let fits = |&shrink: &usize| {
        let is_hurried = as_pixels.is_some() || decoding_at(shrink / 2) > LARGE_DECODING;
        let left = if is_hurried { 1.0 } else { LEFT_TO_RESIZE };
        can_shrink && shrink as f64 * left <= reduction
    };
    let shrink = [8, 4, 2].into_iter().find(fits).unwrap_or(1);
    let reduced = Size::new(size.width.div_ceil(shrink), size.height.div_ceil(shrink));
    let resizing = |layout: Layout| resize::memory(reduced, color, layout.kept, layout.scaled);
    let per_output_pixel = |output| match boxes {
        [] => encode::bytes_per_pixel(output, color),
        _ => encode::bytes_per_pixel(output, color).max(color.channels() + blur::BYTES_PER_PIXEL),
    };
    // Each step frees what the one before it needed.
    let steps = [
        Some(decoding_at(shrink)),
        recipe.phash.then(|| resizing(Layout::whole(Size::square(phash::SIDE)))),
        output.filter(|_| !layout.keeps_scale(size)).map(|_| resizing(layout)),
        output.map(|output| layout.padded.stored_area() * per_output_pixel(output)),
    ];
    reserve(steps.into_iter().flatten().max().unwrap_or(0) as u64)?;

    let pixels = decoding(format, || decode(shrink))?;
    let filter = match as_pixels {
        Some(_) => FilterType::Bilinear,
        // The dearer filter makes up for the coarseness of a reduced scale, on few pixels.
        None if shrink > 1 => FilterType::Lanczos3,
        None => FilterType::CatmullRom,
    };
    let source = Source { size, shrink, filter, profile: profile.as_deref(), orientation };
    let phash = recipe.phash.then(|| source.phash(&pixels)).transpose();
    let phash = phash.map_err(|error| Rejection::failed(format!("cannot hash it: {error}")))?;
    let write = |output: Format| {
        let rendered = source.render(pixels, layout, boxes);
        let encoded = rendered.and_then(|pixels| match as_pixels {
            Some(augment) => Ok(pixels.into_rgb(augment.is_flipped())),
            None => encode::encode(pixels, output, recipe.quality),
        });
        encoded.map_err(|it| Rejection::failed(format!("cannot write {}: {it}", output.name())))
    };
    Ok(Processed {
        bytes: output.map(write).transpose()?,
        format: output.unwrap_or(format),
        size: stored_size,
        original_size: orientation.shown(size),
        exif: exif.filter(|_| recipe.exif).and_then(|exif| exif_json::to_json(&exif)),
        phash,
    })
}

/// Makes a decoder's error or panic a `bad_image`.
fn decoding<T>(format: Format, step: impl FnOnce() -> Result<T, Problem>) -> Result<T, Rejection> {
    let result = catch_unwind(AssertUnwindSafe(step));
    result.unwrap_or_else(|_| Err("the decoder panicked".into())).map_err(|problem| {
        Rejection::because(Reason::BadImage, format!("cannot decode {}: {problem}", format.name()))
    })
}

fn filter(recipe: &Recipe, size: Size) -> Result<(), Rejection> {
    check_pixels(recipe.max_pixels, "it is", size)?;
    let (Size { width, height }, ratio) = (size, size.longer() as f64 / size.shorter() as f64);
    if let Some(least) = recipe.min_side.filter(|least| size.shorter() < *least as usize) {
        let detail = format!("it is {width} by {height}, with a side below {least}");
        return Err(Rejection::because(Reason::TooSmall, detail));
    }
    if let Some(most) = recipe.max_aspect_ratio.filter(|most| ratio > *most) {
        let detail = format!("it is {width} by {height}, a ratio above {most}");
        return Err(Rejection::because(Reason::AspectRatio, detail));
    }
    Ok(())
}

fn check_pixels(most: u64, subject: &str, size: Size) -> Result<(), Rejection> {
    let Size { width, height } = size;
    if size.area() as u64 > most {
        let detail = format!("{subject} {width} by {height}, more than {most} pixels");
        return Err(Rejection::because(Reason::TooManyPixels, detail));
    }
    Ok(())
}

/// `None` keeps the bytes as served.
fn output_format(encode: Option<Encode>, input: Format, is_changed: bool) -> Option<Format> {
    Some(match encode {
        None | Some(Encode::Same) if !is_changed => return None,
        None | Some(Encode::Jpeg) => Format::Jpeg,
        Some(Encode::Same) if input == Format::Avif => Format::Jpeg,
        Some(Encode::Webp) => Format::Webp,
        Some(Encode::Same) if matches!(input, Format::Jpeg | Format::Webp) => input,
        Some(Encode::Png | Encode::Same) => Format::Png,
    })
}

/// How to interpret the decoded pixels.
struct Source<'a> {
    /// As stored, at full scale.
    size: Size,
    shrink: usize,
    filter: FilterType,
    profile: Option<&'a [u8]>,
    orientation: Orientation,
}

impl Source<'_> {
    /// Resizing comes first, so that every later step handles few pixels.
    fn render(
        &self,
        mut pixels: Pixels,
        layout: Layout,
        boxes: &[Rect],
    ) -> Result<Pixels, Problem> {
        if !layout.keeps_scale(self.size) {
            pixels = self.resize(&pixels, layout)?;
        }
        pixels = color::to_srgb(pixels, self.profile);
        if !boxes.is_empty() {
            // Detectors differ on whether they obey the orientation, so blur both places.
            let as_shown = boxes.iter().filter(|_| !self.orientation.is_upright());
            let all = boxes.iter().copied().chain(as_shown.map(|it| self.orientation.stored(*it)));
            blur::blur(&mut pixels, &all.map(|it| it.within(layout.kept)).collect::<Vec<_>>());
        }
        Ok(self.orientation.turn_upright(pixels).padded(self.orientation.shown(layout.padded)))
    }

    fn phash(&self, decoded: &Pixels) -> Result<u64, Problem> {
        let thumbnail = self.resize(decoded, Layout::whole(Size::square(phash::SIDE)))?;
        let thumbnail = self.orientation.turn_upright(color::to_srgb(thumbnail, self.profile));
        Ok(phash::phash(&thumbnail.on_white()))
    }

    fn resize(&self, decoded: &Pixels, layout: Layout) -> Result<Pixels, Problem> {
        // A reduced size is rounded up, so the last row and column are only partly in the image.
        let used = |full: usize, reduced: usize| full as f64 / (reduced * self.shrink) as f64;
        let x = used(self.size.width, decoded.size.width);
        let y = used(self.size.height, decoded.size.height);
        resize(decoded, layout.kept.scaled(x, y), layout.scaled, self.filter)
    }
}
