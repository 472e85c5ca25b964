//! EXIF, which loaders read for the orientation, and write again once they have turned the image.

use exif::{Context, Field, In, Reader, Value};

use crate::orientation::Orientation;

pub(super) fn is_sound(raw: &[u8]) -> bool {
    let has_header = raw.len() >= 8 && (raw.starts_with(b"II*\0") || raw.starts_with(b"MM\0*"));
    if !has_header || Orientation::in_exif(raw).is_upright() {
        return has_header || raw.is_empty();
    }
    let read = Reader::new().continue_on_error(true).read_raw(raw.to_vec());
    let exif = read.or_else(|error| error.distill_partial_result(drop));
    exif.is_ok_and(|exif| exif.fields().filter(|it| it.ifd_num == In::PRIMARY).all(fits_its_tag))
}

/// Whether the value can be written with the type that TIFF or EXIF gives its tag.
fn fits_its_tag(Field { tag, value, .. }: &Field) -> bool {
    let is_text = matches!(value, Value::Ascii(_));
    let is_bytes = matches!(value, Value::Byte(_) | Value::Undefined(..));
    let is_whole_up_to =
        |most| !is_bytes && value.iter_uint().is_some_and(|mut all| all.all(|it| it <= most));
    match (tag.context(), tag.number()) {
        (Context::Tiff, 269..=272 | 285 | 305 | 306 | 315 | 316 | 333 | 337 | 33432)
        | (Context::Gps, 1 | 3 | 8..=10 | 12 | 14 | 16 | 18 | 19 | 21 | 23 | 25 | 29)
        | (Context::Interop, 1) => is_text || is_bytes || is_whole_up_to(u32::MAX),
        (Context::Tiff, 282 | 283 | 286 | 287 | 318 | 319 | 529 | 532)
        | (Context::Gps, 2 | 4 | 6 | 7 | 11 | 13 | 15 | 17 | 20 | 22 | 24 | 26 | 31) => match value
        {
            Value::Rational(_) => true,
            Value::SRational(all) => all.iter().all(|it| it.num >= 0 && it.denom >= 0),
            _ => is_whole_up_to(u32::MAX),
        },
        (Context::Tiff, 700 | 34377) | (Context::Gps, 0 | 5) => is_bytes || is_whole_up_to(255),
        (Context::Tiff, 256 | 257 | 273 | 278 | 279 | 513 | 514) => is_whole_up_to(u32::MAX),
        (Context::Tiff, 254..=339 | 512..=531) | (Context::Gps, 30) => {
            is_whole_up_to(u16::MAX.into())
        }
        _ => true,
    }
}
