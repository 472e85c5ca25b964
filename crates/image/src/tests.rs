//! Runs the pipeline on images that the tests make.

use std::io::Cursor;

use crate::format::Format;
use crate::layout::{Rect, Size};
use crate::pipeline::{self, Processed};
use crate::pixels::{Color, Pixels};
use crate::recipe::{Encode, Recipe, ResizeMode};
use crate::{decode, encode};

fn drawn<const N: usize>(
    size: Size,
    color: Color,
    pixel: impl Fn(usize, usize) -> [u8; N],
) -> Pixels {
    let data = (0..size.area()).flat_map(|at| pixel(at % size.width, at / size.width)).collect();
    Pixels { size, color, data }
}

/// Red grows to the right, and green downwards.
fn ramps(width: usize, height: usize) -> Pixels {
    let pixel = |x, y| [(x * 255 / width) as u8, (y * 255 / height) as u8, 90];
    drawn(Size::new(width, height), Color::Rgb, pixel)
}

fn file(pixels: &Pixels, format: Format) -> Vec<u8> {
    let Size { width, height } = pixels.size;
    let mut bytes = Vec::new();
    match format {
        Format::Tiff => {
            use tiff::encoder::{TiffEncoder, colortype::RGB16};
            let samples: Vec<_> = pixels.data.iter().map(|it| u16::from(*it) * 257).collect();
            let mut encoder = TiffEncoder::new(Cursor::new(&mut bytes)).unwrap();
            encoder.write_image::<RGB16>(width as _, height as _, &samples).unwrap();
        }
        Format::Bmp => {
            let header =
                [0, 0, 54, 40, width as u32, height as u32, 24 << 16 | 1, 0, 0, 0, 0, 0, 0];
            bytes
                .extend(b"BM".iter().copied().chain(header.into_iter().flat_map(u32::to_le_bytes)));
            let rows = pixels.data.rchunks(pixels.row_bytes());
            bytes.extend(rows.flat_map(|row| row.chunks(3)).flat_map(|it| [it[2], it[1], it[0]]));
        }
        _ => bytes = encode::encode(pixels.clone(), format, 95).unwrap(),
    }
    bytes
}

/// A JPEG with this segment after its first marker.
fn with_segment(jpeg: &[u8], marker: u8, data: &[u8]) -> Vec<u8> {
    let length = (data.len() as u16 + 2).to_be_bytes();
    [&jpeg[..2], &[0xff, marker], &length, data, &jpeg[2..]].concat()
}

fn oriented(jpeg: &[u8], tag: u8) -> Vec<u8> {
    let exif = b"Exif\0\0II*\0\x08\0\0\0\x01\0\x12\x01\x03\0\x01\0\0\0";
    with_segment(jpeg, 0xe1, &[&exif[..], &[tag, 0, 0, 0, 0, 0, 0, 0]].concat())
}

fn resizing(side: u32, mode: ResizeMode) -> Recipe {
    Recipe { resize: Some((side, mode)), ..Recipe::default() }
}

fn encoding(encode: Encode) -> Recipe {
    Recipe { encode: Some(encode), ..Recipe::default() }
}

fn run(recipe: &Recipe, bytes: &[u8], boxes: &[Rect]) -> Result<Processed, String> {
    let recipe = recipe.clone().checked().unwrap();
    pipeline::run(&recipe, bytes, boxes, None, |_| Ok(()))
        .map_err(|rejection| format!("{rejection:?}"))
}

fn stored(recipe: &Recipe, bytes: &[u8], boxes: &[Rect]) -> Pixels {
    let Processed { bytes, format, size, .. } = run(recipe, bytes, boxes).unwrap();
    let bytes = bytes.unwrap();
    assert_eq!(Format::of(&bytes), Ok(format));
    let opened = decode::open(format, &bytes).unwrap();
    assert_eq!((opened.size, opened.exif, opened.profile), (size, None, None));
    (opened.decode)(1).unwrap()
}

#[track_caller]
fn assert_rejected(recipe: &Recipe, bytes: &[u8], reason: &str) {
    let rejection = run(recipe, bytes, &[]).err().unwrap_or_default();
    assert!(rejection.contains(reason), "wanted {reason}, got {rejection:?}");
}

fn difference(a: &Pixels, b: &Pixels) -> f64 {
    assert_eq!((a.size, a.color), (b.size, b.color));
    let sum: f64 = a.data.iter().zip(&b.data).map(|(a, b)| f64::from(a.abs_diff(*b))).sum();
    sum / a.data.len() as f64
}

#[test]
fn each_mode_keeps_the_right_part_at_the_right_size() {
    let wide = |x: usize, y: usize| [(64 + x * 128 / 60) as u8, (y * 255 / 60) as u8, 90];
    let cases = [
        (ResizeMode::Shortest, ramps(120, 60)),
        (ResizeMode::Longest, ramps(60, 30)),
        (ResizeMode::Crop, drawn(Size::square(60), Color::Rgb, wide)),
        (ResizeMode::Pad, ramps(60, 30).padded(Size::square(60))),
    ];
    // These sizes reach each scale of JPEG decoding, and none is a whole number of blocks.
    for height in [61, 125, 199, 403, 739] {
        let jpeg = file(&ramps(2 * height, height), Format::Jpeg);
        for (mode, wanted) in &cases {
            let found = stored(&resizing(60, *mode), &jpeg, &[]);
            assert!(difference(&found, wanted) < 4.0, "{mode:?} from {height}");
        }
    }
}

#[test]
fn only_upscale_and_the_square_modes_enlarge() {
    let png = file(&ramps(20, 10), Format::Png);
    let size = |recipe| run(&recipe, &png, &[]).unwrap().size;
    assert_eq!(size(resizing(40, ResizeMode::Shortest)), Size::new(20, 10));
    assert_eq!(
        size(Recipe { upscale: true, ..resizing(40, ResizeMode::Longest) }),
        Size::new(40, 20)
    );
    assert_eq!(size(resizing(40, ResizeMode::Crop)), Size::square(40));
    assert_eq!(size(resizing(1, ResizeMode::Longest)), Size::square(1));
    let huge = Recipe { upscale: true, ..resizing(16_000, ResizeMode::Shortest) };
    assert_rejected(&huge, &png, "TooManyPixels");
}

#[test]
fn each_orientation_is_turned_upright() {
    let jpeg = file(&ramps(80, 40), Format::Jpeg);
    // Whether the corner shown at the top left, and at the top right, is red and is green.
    let corners = [0b00_10, 0b10_00, 0b11_01, 0b01_11, 0b00_01, 0b01_00, 0b11_10, 0b10_11];
    for (tag, wanted) in (1..).zip(corners) {
        let found = stored(&resizing(20, ResizeMode::Shortest), &oriented(&jpeg, tag), &[]);
        assert_eq!(found.size, if tag < 5 { Size::new(40, 20) } else { Size::new(20, 40) });
        let channels = [0, 1, found.row_bytes() - 3, found.row_bytes() - 2];
        assert_eq!(channels.iter().fold(0, |bits, at| bits << 1 | found.data[*at] >> 7), wanted);
    }
}

#[test]
fn each_format_is_read_whole_or_refused() {
    let picture = ramps(64, 48);
    for format in [Format::Jpeg, Format::Png, Format::Webp, Format::Bmp, Format::Tiff] {
        let bytes = file(&picture, format);
        assert!(difference(&stored(&encoding(Encode::Png), &bytes, &[]), &picture) < 3.0);
        let kept = run(&Recipe::default(), &[&bytes[..], b"\r\n<!-- -->"].concat(), &[]).unwrap();
        assert_eq!((kept.bytes, kept.format), (None, format));
        for percent in [30, 60, 90] {
            assert_rejected(&Recipe::default(), &bytes[..bytes.len() * percent / 100], "BadImage");
        }
    }
    for body in [&b""[..], b"<html>For sale</html>", b"BMW, one owner, low mileage"] {
        assert_rejected(&Recipe::default(), body, "NotImage");
    }
}

#[test]
fn a_jpeg_may_have_stray_bytes_and_broken_metadata_but_not_a_hole() {
    let jpeg = file(&ramps(64, 48), Format::Jpeg);
    let recipe = Recipe { exif: true, ..resizing(32, ResizeMode::Shortest) };
    let clean = run(&recipe, &jpeg, &[]).unwrap().bytes;
    let profile = [&b"ICC_PROFILE\0\x01\x01"[..], &[7; 16], b"RGB ", &[7; 200]].concat();
    for variant in [
        [&jpeg[..20], b"junk", &jpeg[20..]].concat(),
        with_segment(&jpeg, 0xe1, b"Exif\0\0II*\0\xff\xff\xff\xff"),
        with_segment(&jpeg, 0xe2, &profile),
    ] {
        assert_eq!(run(&recipe, &variant, &[]).unwrap().bytes, clean);
    }
    assert_rejected(&recipe, &[&jpeg[..jpeg.len() - 200], &[0xff, 0xd9]].concat(), "cut short");
}

/// A PNG with this chunk after its header.
fn with_chunk(png: &[u8], name: &[u8; 4], data: &[u8]) -> Vec<u8> {
    let (length, chunk) = ((data.len() as u32).to_be_bytes(), [name, data].concat());
    [&png[..33], &length, &chunk, &crc32fast::hash(&chunk).to_be_bytes(), &png[33..]].concat()
}

fn packed(key: &[u8], size: usize) -> Vec<u8> {
    let mut encoder = flate2::write::ZlibEncoder::new(key.to_vec(), flate2::Compression::fast());
    std::io::Write::write_all(&mut encoder, &vec![b'x'; size]).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn bytes_are_kept_only_if_strict_loaders_can_read_them() {
    let picture = ramps(64, 48);
    let [jpeg, png, webp] = [Format::Jpeg, Format::Png, Format::Webp].map(|it| file(&picture, it));
    let turned = |x_resolution_type: u8| {
        let exif = b"Exif\0\0II*\0\x08\0\0\0\x02\0\x12\x01\x03\0\x01\0\0\0\x03\0\0\0\x1a\x01";
        let rest = [x_resolution_type, 0, 2, 0, 0, 0, b'7', 0, 0, 0, 0, 0, 0, 0];
        with_segment(&jpeg, 0xe1, &[&exif[..], &rest].concat())
    };
    let (mut wrong_crc, mut long_riff) = (with_chunk(&png, b"prVt", b"a\0b"), webp.clone());
    wrong_crc[43] ^= 1;
    long_riff[5] += 1;
    let twelve_bits = libjpeg_turbo_rs::compress_12bit(
        &[2048; 64],
        8,
        8,
        1,
        95,
        libjpeg_turbo_rs::Subsampling::S444,
    );
    let sound = [
        turned(3),
        [&jpeg[..20], b"junk", &jpeg[20..]].concat(),
        with_chunk(&png, b"zTXt", &packed(b"note\0\0", 1_000_000)),
        with_chunk(&png, b"tEXt", b"Raw profile type exif\0\nexif\n8\n49492a00\n08000000\n"),
    ];
    let unsound = [
        jpeg[..jpeg.len() - 2].to_vec(),
        turned(2),
        twelve_bits.unwrap(),
        with_chunk(&png, b"zTXt", &packed(b"note\0\0", 1_100_000)),
        with_chunk(&png, b"iTXt", &packed(b"note\0\x01\0en\0\0", 1_100_000)),
        with_chunk(&png, b"iCCP", &packed(b"p\0\0", 1_100_000)),
        with_chunk(&png, b"eXIf", b"not a TIFF header"),
        with_chunk(&png, b"cHRM", b"short"),
        with_chunk(&png, b"tEXt", b"Raw profile type exif\0\nexif\n2\n4949\n"),
        wrong_crc,
        long_riff,
    ];
    for recipe in [Recipe::default(), encoding(Encode::Same)] {
        let output = |bytes| run(&recipe, bytes, &[]).unwrap().bytes;
        assert_eq!(sound.each_ref().map(|bytes| output(bytes).is_some()), [false; 4]);
        assert_eq!(unsound.each_ref().map(|bytes| output(bytes).is_some()), [true; 11]);
    }
    for bytes in &unsound {
        let mended = run(&Recipe::default(), bytes, &[]).unwrap().bytes.unwrap();
        assert_eq!(Format::of(&mended), Format::of(bytes));
        assert_eq!(run(&Recipe::default(), &mended, &[]).unwrap().bytes, None);
    }
    assert_eq!(stored(&Recipe::default(), &unsound[3], &[]).data, picture.data);
}

#[test]
fn nothing_is_stored_that_is_too_large_for_loaders() {
    let side = 13_400_u32.to_be_bytes();
    let ihdr = [&side[..], &side, &[1, 0, 0, 0, 0]].concat();
    let png = file(&ramps(4, 4), Format::Png);
    let header = [&png[..8], &with_chunk(&png, b"IHDR", &ihdr)[33..58]].concat();
    assert_rejected(&Recipe::default(), &header, "TooManyPixels");
    // These get as far as the missing pixels.
    assert_rejected(&resizing(256, ResizeMode::Shortest), &header, "BadImage");
    assert_rejected(&Recipe { max_pixels: 200_000_000, ..Recipe::default() }, &header, "BadImage");
    let strip = file(&Pixels::filled(Size::new(65_501, 1), Color::Grey, 0), Format::Png);
    assert_rejected(&encoding(Encode::Jpeg), &strip, "longer than 65500");
}

#[test]
fn a_cmyk_jpeg_may_hold_any_ink_at_half_size() {
    use libjpeg_turbo_rs::{Encoder, PixelFormat};
    let ink = |x, y| [x * 4, y * 5, 200, 255 - x - y].map(|it: usize| it as u8);
    let inks = drawn(Size::new(61, 47), Color::Cmyk, ink);
    let shown = |sampling: [u8; 4]| {
        let encoder = Encoder::new(&inks.data, 61, 47, PixelFormat::Cmyk).quality(95);
        let jpeg = encoder.sampling_factors(sampling.map(|it| (it, it)).into()).encode().unwrap();
        stored(&encoding(Encode::Png), &jpeg, &[])
    };
    for sampling in [[2, 1, 1, 1], [2, 1, 1, 2], [1, 1, 1, 2], [1, 2, 1, 2]] {
        assert!(difference(&shown(sampling), &shown([1; 4])) < 3.0, "{sampling:?}");
    }
}

#[test]
fn a_bmps_rows_are_padded_at_each_depth() {
    let bmp = |start: u32, bits: u32, width: u32, rest: &[u8]| {
        let header = [0, 0, start, 40, width, 2, bits << 16 | 1, 0, 0, 0, 0, 0, 0];
        [b"BM", header.map(u32::to_le_bytes).as_flattened(), rest].concat()
    };
    let black_on_white = |bmp: Vec<u8>, width: usize| {
        let wanted = drawn(Size::new(width, 2), Color::Rgb, |_, y| [y as u8 * 255; 3]);
        assert_eq!(stored(&encoding(Encode::Png), &bmp, &[]).data, wanted.data);
    };
    let palette_and_rows = [&[0, 0, 0, 0, 255, 255, 255, 0][..], &[255; 13], &[0; 19]].concat();
    black_on_white(bmp(62, 1, 100, &palette_and_rows), 100);
    black_on_white(bmp(54, 16, 9, &[&[255; 18][..], &[0; 22]].concat()), 9);
    assert_rejected(&Recipe::default(), &bmp(54, 1, 100, &palette_and_rows), "palette");
}

#[test]
fn a_tiff_with_reversed_bits_is_refused() {
    let mut bytes = Vec::new();
    let mut encoder = tiff::encoder::TiffEncoder::new(Cursor::new(&mut bytes)).unwrap();
    let mut page = encoder.new_image::<tiff::encoder::colortype::Gray8>(1, 1).unwrap();
    page.encoder().write_tag(tiff::tags::Tag::FillOrder, 2_u16).unwrap();
    page.write_data(&[1]).unwrap();
    assert_rejected(&Recipe::default(), &bytes, "reverse order");
}

#[test]
fn a_gifs_first_frame_lies_on_a_clear_screen() {
    let mut bytes = Vec::new();
    let mut encoder = gif::Encoder::new(&mut bytes, 3, 1, &[9, 8, 7, 0, 0, 0]).unwrap();
    for index in [0, 1] {
        let frame = gif::Frame::from_indexed_pixels(1, 1, [index], None);
        encoder.write_frame(&gif::Frame { left: 1, ..frame }).unwrap();
    }
    drop(encoder);
    let found = stored(&encoding(Encode::Png), &bytes, &[]);
    assert_eq!(found.data, [0, 0, 0, 0, 9, 8, 7, 255, 0, 0, 0, 0]);
}

#[test]
fn alpha_is_kept_except_in_jpeg_where_it_lies_on_white() {
    let png = file(&drawn(Size::square(32), Color::Rgba, |_, _| [0, 0, 200, 128]), Format::Png);
    let wanted = drawn(Size::square(16), Color::Rgb, |_, _| [127, 127, 227]);
    let recipe = resizing(16, ResizeMode::Shortest);
    assert!(difference(&stored(&recipe, &png, &[]), &wanted) < 2.0);
    for encode in [Encode::Same, Encode::Webp] {
        let found = stored(&Recipe { encode: Some(encode), ..recipe.clone() }, &png, &[]);
        assert_eq!((found.color, found.data[3]), (Color::Rgba, 128));
    }
}

#[test]
fn a_colour_profile_is_applied() {
    // A grey profile whose only tag is a tone curve of gamma 1.
    let mut profile = vec![0; 160];
    let tag = b"\0\0\0\x01kTRC\0\0\0\x90\0\0\0\x0ecurv\0\0\0\0\0\0\0\x01\x01\0";
    for (at, part) in [(3, &[160][..]), (8, &[2]), (12, b"mntrGRAYXYZ "), (36, b"acsp"), (128, tag)]
    {
        profile[at..][..part.len()].copy_from_slice(part);
    }
    let jpeg = file(&Pixels::filled(Size::square(8), Color::Grey, 128), Format::Jpeg);
    let jpeg = with_segment(&jpeg, 0xe2, &[&b"ICC_PROFILE\0\x01\x01"[..], &profile].concat());
    assert!(stored(&encoding(Encode::Png), &jpeg, &[]).data[0].abs_diff(188) <= 1);
}

#[test]
fn filters_and_memory_are_decided_before_any_pixel_is_decoded() {
    let png = file(&ramps(90, 30), Format::Png);
    let header = &png[..40];
    assert_rejected(&Recipe { min_side: Some(31), ..Recipe::default() }, header, "TooSmall");
    assert_rejected(&Recipe { max_aspect_ratio: Some(2.9), ..Recipe::default() }, header, "Aspect");
    assert_rejected(&Recipe { max_pixels: 2699, ..Recipe::default() }, header, "TooManyPixels");
    let (min_side, max_aspect_ratio) = (Some(30), Some(3.0));
    let just = Recipe { min_side, max_aspect_ratio, max_pixels: 2700, ..Recipe::default() };
    assert!(run(&just, &png, &[]).is_ok());
    let mut reserved = 0;
    let reserve = |bytes| {
        reserved = bytes;
        Ok(())
    };
    assert!(pipeline::run(&just, header, &[], None, reserve).is_err());
    assert!(reserved >= 2700 * 3);
}

#[test]
fn a_large_jpeg_that_is_halved_is_decoded_at_a_reduced_scale() {
    let mut jpeg = file(&ramps(16, 16), Format::Jpeg);
    let frame = jpeg.windows(2).position(|it| it == [0xff, 0xc0]).unwrap();
    jpeg[frame + 5..frame + 9].copy_from_slice(&[5464_u16, 8192].map(u16::to_be_bytes).concat());
    let mut reserved = 0;
    let reserve = |bytes| {
        reserved = bytes;
        Err(blobflow_fetch::Rejection::failed("only the reservation counts"))
    };
    assert!(pipeline::run(&resizing(3000, ResizeMode::Pad), &jpeg, &[], None, reserve).is_err());
    assert!((1..128 << 20).contains(&reserved), "{reserved}");
}

#[test]
fn boxes_are_blurred_even_where_the_bytes_would_be_kept() {
    let checks = drawn(Size::square(200), Color::Grey, |x, y| [((x + y) % 2 * 255) as u8]);
    let (png, recipe) = (file(&checks, Format::Png), encoding(Encode::Same));
    assert_eq!(run(&recipe, &png, &[]).unwrap().bytes, None);
    let large = Rect { left: 0.0, top: 0.0, right: 0.5, bottom: 0.5 };
    let small = Rect { left: 0.9, top: 0.1, right: 0.95, bottom: 0.15 };
    let found = stored(&recipe, &png, &[large, small]);
    for at in [0, 50 * 200 + 50, 25 * 200 + 185] {
        assert!(found.data[at].abs_diff(128) < 5, "{at}");
    }
    assert_eq!(found.data[160 * 200..], checks.data[160 * 200..]);

    let turned = oriented(&file(&checks, Format::Jpeg), 3);
    let found = stored(&encoding(Encode::Png), &turned, &[large]);
    let is_blurred = |(x, y): (usize, usize)| found.data[y * 200 + x].abs_diff(128) < 20;
    assert_eq!([(20, 20), (180, 180), (180, 20)].map(is_blurred), [true, true, false]);
}

#[test]
fn the_hash_survives_resizing_and_encoding_and_tells_pictures_apart() {
    let waves = |side: usize, phase: f64| {
        drawn(Size::square(side), Color::Grey, |x, y| {
            let (x, y) = (x as f64 / side as f64, y as f64 / side as f64);
            [(128.0 + 100.0 * (19.0 * x * x + 23.0 * y * y * y + 9.0 * x * y + phase).sin()) as u8]
        })
    };
    let recipe = Recipe { phash: true, exif: true, ..Recipe::default() };
    let hash = |pixels, format| run(&recipe, &file(&pixels, format), &[]).unwrap().phash.unwrap();
    let original = hash(waves(800, 0.0), Format::Jpeg);
    assert!((original ^ hash(waves(90, 0.0), Format::Png)).count_ones() <= 4);
    assert!((original ^ hash(waves(90, 2.0), Format::Png)).count_ones() >= 16);

    let jpeg = oriented(&file(&ramps(8, 8), Format::Jpeg), 6);
    assert!(run(&recipe, &jpeg, &[]).unwrap().exif.unwrap().starts_with(r#"{"Orientation":"#));
}

#[test]
fn a_recipes_text_is_stable() {
    let text =
        r#"images {"resize":[256,"pad"],"encode":"jpeg","quality":95,"max-pixels":180000000}"#;
    assert_eq!(resizing(256, ResizeMode::Pad).checked().unwrap().to_text(), text);
    assert_eq!(Recipe::from_text(text).unwrap().to_text(), text);
    assert!(Recipe::from_text(&text.replace("encode", "sharpen")).is_err());
}

/// The bytes that a run reserves, and the most that it then allocates.
fn reserved_and_used(recipe: &Recipe, bytes: &[u8], boxes: &[Rect]) -> (u64, u64) {
    let (recipe, mut reserved) = (recipe.clone().checked().unwrap(), 0);
    let reserve = |bytes| {
        reserved = bytes;
        Ok(())
    };
    let run = || drop(pipeline::run(&recipe, bytes, boxes, None, reserve));
    let used = allocation_counter::measure(run).bytes_max;
    (reserved, used)
}

#[test]
fn every_shape_format_and_mode_stays_within_what_it_reserves() {
    /// The tables of a codec, which do not grow with the image.
    const FIXED: u64 = 1 << 20;
    let noise = |x: usize, y: usize| crc32fast::hash(&(x << 32 | y).to_le_bytes()).to_le_bytes();
    let grey = |size| file(&drawn(size, Color::Grey, |x, y| [noise(x, y)[0]]), Format::Png);
    let clear = drawn(Size::square(700), Color::Rgba, noise);
    let opaque = clear.clone().on_white();
    let progressive =
        libjpeg_turbo_rs::Encoder::new(&opaque.data, 700, 700, libjpeg_turbo_rs::PixelFormat::Rgb);
    let formats = [Format::Jpeg, Format::Png, Format::Webp, Format::Bmp, Format::Tiff];
    let mut files = Vec::from(formats.map(|format| file(&opaque, format)));
    files.extend([file(&clear, Format::Png), progressive.progressive(true).encode().unwrap()]);
    let full = libjpeg_turbo_rs::Subsampling::S444;
    files.push(
        libjpeg_turbo_rs::compress_12bit(&vec![2048; 480_000], 400, 400, 3, 95, full).unwrap(),
    );
    let thin = [(100_000, 1), (1, 100_000), (20_000, 3)].map(|(x, y)| grey(Size::new(x, y)));
    let small = file(&drawn(Size::square(90), Color::Rgba, noise), Format::Png);
    let hashing = Recipe { phash: true, ..Recipe::default() };
    let modes = [ResizeMode::Shortest, ResizeMode::Longest, ResizeMode::Crop, ResizeMode::Pad];
    let mut cases = Vec::from_iter(files.iter().map(|it| (it, hashing.clone(), &[][..])));
    for bytes in &thin {
        let recipes = modes.map(|mode| resizing(64, mode)).into_iter().chain([hashing.clone()]);
        cases.extend(recipes.map(|recipe| (bytes, recipe, &[][..])));
    }
    for encode in [Encode::Jpeg, Encode::Png] {
        cases.push((&files[3], encoding(encode), &[]));
        cases.push((
            &small,
            Recipe { encode: Some(encode), ..resizing(700, ResizeMode::Pad) },
            &[],
        ));
    }
    cases.push((&small, resizing(500, ResizeMode::Crop), &[Rect::WHOLE]));
    for (nth, (bytes, recipe, boxes)) in cases.into_iter().enumerate() {
        let (reserved, used) = reserved_and_used(&recipe, bytes, boxes);
        assert!(used <= reserved + FIXED, "case {nth}: {used} bytes of {reserved}, {recipe:?}");
    }
}

#[test]
fn a_frame_that_is_larger_than_its_container_says_is_reserved_for() {
    let canvas =
        [&b"WEBPVP8X\x0a\0\0\0"[..], &[0; 10], &file(&ramps(400, 400), Format::Webp)[12..]]
            .concat();
    let webp = [b"RIFF", &(canvas.len() as u32).to_le_bytes(), &canvas[..]].concat();
    let jpeg = file(&ramps(400, 400), Format::Jpeg);
    let tags = [
        (256, 1),
        (257, 1),
        (258, 8),
        (259, 7),
        (262, 1),
        (273, 110),
        (278, 1),
        (279, jpeg.len() as u32),
    ];
    let tags = tags.map(|(tag, value)| [4 << 16 | tag, 1, value].map(u32::to_le_bytes).concat());
    let tiff = [&b"II*\0\x08\0\0\0\x08\0"[..], &tags.concat(), &[0; 4], &jpeg].concat();
    for bytes in [webp, tiff] {
        assert!(reserved_and_used(&Recipe::default(), &bytes, &[]).0 >= 400 * 400 * 3 / 2);
    }
}

#[cfg(feature = "avif")]
#[test]
fn avif_keeps_its_colours_its_alpha_and_its_turn() {
    let (red, blue) = ([255, 0, 0, 128], [0, 0, 255, 128]);
    for (name, first, last) in [
        ("plain", &red[..3], &blue[..3]),
        ("deep", &red[..3], &blue[..3]),
        ("moving", &red[..3], &blue[..3]),
        ("turned", &blue[..3], &red[..3]),
        ("alpha", &red[..], &blue[..]),
    ] {
        let bytes = std::fs::read(format!("../../tests/media/avif/{name}.avif")).unwrap();
        let data = stored(&encoding(Encode::Png), &bytes, &[]).data;
        let corners = data.iter().zip(first).chain(data.iter().rev().zip(last.iter().rev()));
        assert!(
            corners.clone().all(|(found, wanted)| found.abs_diff(*wanted) < 6),
            "{name}: {:?}",
            Vec::from_iter(corners)
        );
    }
}
