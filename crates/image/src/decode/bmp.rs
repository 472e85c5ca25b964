//! BMP.

use std::io::{Cursor, ErrorKind};

use image::codecs::bmp::BmpDecoder;
use image::{ImageDecoder, ImageError};

use super::{CUT_SHORT, Opened, Problem};
use crate::layout::Size;
use crate::pixels::{Color, Pixels};

pub(super) fn open(bytes: &[u8]) -> Result<Opened<'_>, Problem> {
    let decoder = BmpDecoder::new(Cursor::new(bytes)).map_err(describe)?;
    if decoder.get_palette().is_some() && has_no_room_for_a_palette(bytes) {
        return Err("its pixels start inside its palette".into());
    }
    let (width, height) = decoder.dimensions();
    let size = Size::new(width as usize, height as usize);
    let color = if decoder.color_type().has_alpha() { Color::Rgba } else { Color::Rgb };
    let memory = size.stored_area().saturating_mul(color.channels() + 1);
    Ok(Opened::new(size, color, memory, move || {
        let mut pixels = Pixels::filled(size, color, 0);
        decoder.read_image(&mut pixels.data).map_err(describe)?;
        Ok(pixels)
    }))
}

/// The decoder would show such a file's palette as its first pixels.
fn has_no_room_for_a_palette(file: &[u8]) -> bool {
    const FILE_HEADER: u64 = 14;
    let number = |at: usize| Some(u64::from(u32::from_le_bytes(*file.get(at..)?.first_chunk()?)));
    number(10).zip(number(14)).is_some_and(|(start, header)| start <= FILE_HEADER + header)
}

fn describe(error: ImageError) -> Problem {
    match error {
        ImageError::IoError(error) if error.kind() == ErrorKind::UnexpectedEof => CUT_SHORT.into(),
        error => error.into(),
    }
}
