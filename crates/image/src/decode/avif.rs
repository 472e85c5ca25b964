//! An AVIF image that is one AV1 frame, and perhaps another for its alpha.

use std::io::Read;

use avif_parse::AV1Metadata;
use re_rav1d::pixel::{MatrixCoefficients, YUVRange};
use re_rav1d::{Decoder, Picture, PixelLayout, PlanarImageComponent, Settings};

use super::{CUT_SHORT, Opened, Problem};
use crate::layout::Size;
use crate::orientation::Orientation;
use crate::pixels::{Color, Pixels};

pub(super) fn open(bytes: &[u8]) -> Result<Opened<'_>, Problem> {
    // An animation has a still image too, which the parser reads only under a still's brand.
    let (head, rest) = bytes.get(..8).zip(bytes.get(12..)).ok_or(CUT_SHORT)?;
    let file =
        avif_parse::read_avif(&mut head.chain(&b"avif"[..]).chain(rest)).map_err(|cause| {
            match cause {
                avif_parse::Error::UnexpectedEOF => CUT_SHORT.to_owned(),
                cause => cause.to_string(),
            }
        })?;
    let AV1Metadata { max_frame_width, max_frame_height, monochrome, .. } =
        file.primary_item_metadata()?;
    let size = Size::new(max_frame_width.get() as usize, max_frame_height.get() as usize);
    let color = match (&file.alpha_item, monochrome) {
        (Some(_), _) => Color::Rgba,
        (None, true) => Color::Grey,
        (None, false) => Color::Rgb,
    };
    // Four planes of two bytes, a copy with film grain, the decoder's own data, and the pixels.
    let memory = size.stored_area() * 20 + 3 * bytes.len();
    let decode = move || {
        let mut pixels = Pixels::filled(size, color, 0);
        convert(&frame(&file.primary_item, size)?, &mut pixels);
        if let Some(alpha) = &file.alpha_item {
            add_alpha(&frame(alpha, size)?, file.premultiplied_alpha, &mut pixels);
        }
        Ok(pixels)
    };
    let profile = properties(bytes, b"colr")
        .find_map(|it| it.strip_prefix(b"prof").or(it.strip_prefix(b"rICC")));
    let (profile, orientation) = (profile.map(<[u8]>::to_vec), Some(orientation(bytes)));
    Ok(Opened { profile, orientation, ..Opened::new(size, color, memory, decode) })
}

/// The contents of the boxes of one kind.
fn boxes<'a>(mut rest: &'a [u8], kind: &'a [u8; 4]) -> impl Iterator<Item = &'a [u8]> {
    let next =
        move || rest.split_off(..u32::from_be_bytes(*rest.first_chunk()?) as usize)?.get(4..);
    std::iter::from_fn(next).filter_map(move |it| it.strip_prefix(kind))
}

/// The parser gives none of these.
fn properties<'a>(file: &'a [u8], kind: &'a [u8; 4]) -> impl Iterator<Item = &'a [u8]> {
    let all =
        boxes(file, b"meta").filter_map(|meta| meta.get(4..)).flat_map(|it| boxes(it, b"iprp"));
    all.flat_map(|it| boxes(it, b"ipco")).flat_map(move |it| boxes(it, kind))
}

/// An image is turned anticlockwise by some quarters, and then mirrored.
fn orientation(file: &[u8]) -> Orientation {
    let first = |kind| properties(file, kind).find_map(|it| it.first().copied());
    let tags = match first(b"imir").map(|it| it & 1) {
        None => [1, 8, 3, 6],
        Some(0) => [4, 5, 2, 7],
        Some(_) => [2, 7, 4, 5],
    };
    Orientation::of_tag(tags[usize::from(first(b"irot").unwrap_or(0) & 3)])
}

fn frame(av1: &[u8], size: Size) -> Result<Picture, Problem> {
    let mut settings = Settings::new();
    // The pool has a thread for each core already.
    settings.set_n_threads(1);
    settings.set_max_frame_delay(1);
    settings.set_all_layers(false);
    settings.set_frame_size_limit(size.area().try_into()?);
    let mut decoder = Decoder::with_settings(&settings)?;
    match decoder.send_data(av1.to_vec(), None, None, None) {
        Err(error) if !error.is_again() => return Err(error.into()),
        _ => {}
    }
    let picture = decoder.get_picture()?;
    let is_as_declared = Size::new(picture.width() as usize, picture.height() as usize) == size;
    if is_as_declared {
        Ok(picture)
    } else {
        Err("its frame has another size than it declares".into())
    }
}

/// Reads a plane's rows as numbers from 0 to 255, or for chroma from -127.5 to 127.5.
fn rows_of(picture: &Picture, component: PlanarImageComponent) -> impl Fn(usize, &mut Vec<f32>) {
    let (plane, stride) = (picture.plane(component), picture.stride(component) as usize);
    let (is_wide, step) = (picture.bit_depth() > 8, (1 << (picture.bit_depth() - 8)) as f32);
    let is_luma = component == PlanarImageComponent::Y
        || picture.matrix_coefficients() == MatrixCoefficients::Identity;
    let (zero, range) = match (picture.color_range(), is_luma) {
        (YUVRange::Full, true) => (0.0, 256.0 * step - 1.0),
        (YUVRange::Full, false) => (128.0 * step, 256.0 * step - 1.0),
        (_, true) => (16.0 * step, 219.0 * step),
        (_, false) => (128.0 * step, 224.0 * step),
    };
    move |row, into| {
        let (row, scaled) =
            (&plane[row * stride..][..stride], |it: f32| (it - zero) * (255.0 / range));
        into.clear();
        match is_wide {
            true => into
                .extend(row.as_chunks().0.iter().map(|it| scaled(u16::from_ne_bytes(*it).into()))),
            false => into.extend(row.iter().map(|it| scaled((*it).into()))),
        }
    }
}

/// The cast saturates.
fn byte(value: f32) -> u8 {
    (value + 0.5) as u8
}

fn convert(picture: &Picture, pixels: &mut Pixels) {
    use PlanarImageComponent::{U, V, Y};
    let (layout, matrix) = (picture.pixel_layout(), picture.matrix_coefficients());
    let (red, blue) = match matrix {
        MatrixCoefficients::BT709 => (0.2126, 0.0722),
        MatrixCoefficients::BT2020NonConstantLuminance => (0.2627, 0.0593),
        _ => (0.299, 0.114),
    };
    let luma = rows_of(picture, Y);
    let chroma = (layout != PixelLayout::I400).then(|| [U, V].map(|it| rows_of(picture, it)));
    let (across, down) =
        (usize::from(layout != PixelLayout::I444), usize::from(layout == PixelLayout::I420));
    let (mut ys, mut us, mut vs) = Default::default();
    let (channels, row_bytes) = (pixels.color.channels(), pixels.row_bytes());
    for (row, out) in pixels.data.chunks_exact_mut(row_bytes).enumerate() {
        luma(row, &mut ys);
        let out = out.chunks_exact_mut(channels).zip(&ys);
        let Some([u_rows, v_rows]) = chroma.as_ref().filter(|_| channels > 1) else {
            out.for_each(|(pixel, y)| pixel.fill(byte(*y)));
            continue;
        };
        u_rows(row >> down, &mut us);
        v_rows(row >> down, &mut vs);
        for (column, (pixel, &y)) in out.enumerate() {
            let (u, v) = (us[column >> across], vs[column >> across]);
            let rgb = match matrix {
                MatrixCoefficients::Identity => [v, y, u],
                MatrixCoefficients::YCgCo => [y - u + v, y + u, y - u - v],
                _ => {
                    let (r, b) = (y + 2.0 * (1.0 - red) * v, y + 2.0 * (1.0 - blue) * u);
                    [r, (y - red * r - blue * b) / (1.0 - red - blue), b]
                }
            };
            pixel[..3].copy_from_slice(&rgb.map(byte));
        }
    }
}

fn add_alpha(picture: &Picture, is_premultiplied: bool, pixels: &mut Pixels) {
    let (alphas_of, mut alphas, row_bytes) =
        (rows_of(picture, PlanarImageComponent::Y), Vec::new(), pixels.row_bytes());
    for (row, out) in pixels.data.chunks_exact_mut(row_bytes).enumerate() {
        alphas_of(row, &mut alphas);
        for (pixel, alpha) in out.as_chunks_mut::<4>().0.iter_mut().zip(&alphas) {
            pixel[3] = byte(*alpha);
            if is_premultiplied {
                super::tiff::divide_by_alpha(pixel);
            }
        }
    }
}
