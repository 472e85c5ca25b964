//! BMP.

use zune_bmp::BmpDecoder;
use zune_bmp::zune_core::bytestream::ZCursor;
use zune_bmp::zune_core::options::DecoderOptions;

use super::{CUT_SHORT, Opened, Problem};
use crate::layout::Size;
use crate::pixels::{Color, Pixels};

pub(super) fn open(bytes: &[u8]) -> Result<Opened<'_>, Problem> {
    let options = DecoderOptions::default().set_max_width(usize::MAX).set_max_height(usize::MAX);
    let mut decoder = BmpDecoder::new_with_options(ZCursor::new(bytes), options);
    let describe = |error| format!("{error:?}").trim_end().to_owned();
    decoder.decode_headers().map_err(describe)?;
    let (width, height) = decoder.dimensions().ok_or("it has no size")?;
    let size = Size::new(width, height);
    let color = match decoder.colorspace().map(|it| it.num_components()) {
        Some(1) => Color::Grey,
        Some(3) => Color::Rgb,
        Some(4) => Color::Rgba,
        _ => return Err("its colour type is not supported".into()),
    };
    let profile = decoder.icc_profile().cloned();
    let decode = move || {
        // The decoder would fill what is missing with black.
        if least_length(bytes, size).is_none_or(|least| bytes.len() < least) {
            return Err(CUT_SHORT.into());
        }
        Ok(Pixels { size, color, data: decoder.decode().map_err(describe)? })
    };
    Ok(Opened { profile, ..Opened::new(size, 2 * color.channels(), decode) })
}

/// The shortest file that can hold the pixels which the header describes.
fn least_length(file: &[u8], size: Size) -> Option<usize> {
    const OS2_HEADER: usize = 12;
    const RUN_LENGTH_CODINGS: [usize; 2] = [1, 2];
    let number = |at: usize| Some(u32::from_le_bytes(*file.get(at..)?.first_chunk()?) as usize);
    let (start, header) = (number(10)?, number(14)?);
    if header >= 40 && RUN_LENGTH_CODINGS.contains(&number(30)?) {
        return Some(start + number(34)?);
    }
    let bits = size.width * usize::from(*file.get(if header == OS2_HEADER { 24 } else { 28 })?);
    // Rows are padded to four bytes, but the last need not be.
    Some(start + bits.div_ceil(32) * 4 * (size.height - 1) + bits.div_ceil(8))
}
