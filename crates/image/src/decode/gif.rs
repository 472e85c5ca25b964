//! The first frame of a GIF.

use gif::{ColorOutput, DecodeOptions};

use super::{Opened, Problem};
use crate::layout::Size;
use crate::pixels::{Color, Pixels};

pub(super) fn open(bytes: &[u8]) -> Result<Opened<'_>, Problem> {
    let mut options = DecodeOptions::new();
    options.set_color_output(ColorOutput::RGBA);
    options.allow_unknown_blocks(true);
    let mut decoder = options.read_info(bytes)?;
    let screen = Size::new(decoder.width().into(), decoder.height().into());
    let frame = decoder.next_frame_info()?.ok_or("it has no frame")?;
    let (left, top) = (usize::from(frame.left), usize::from(frame.top));
    let part = Size::new(frame.width.into(), frame.height.into());
    if part.area() == 0 {
        return Err("its first frame has no pixels".into());
    }
    // As in a browser, a first frame that does not fit enlarges the image.
    let size = Size::new(screen.width.max(left + part.width), screen.height.max(top + part.height));
    let is_opaque = part == size && frame.transparent.is_none();
    let color = if is_opaque { Color::Rgb } else { Color::Rgba };
    Ok(Opened::new(size, color, 9 * size.area(), move || {
        let mut frame = Pixels::filled(part, Color::Rgba, 0);
        decoder.read_into_buffer(&mut frame.data)?;
        if is_opaque {
            return Ok(frame.map_to_rgb(|color, _| color));
        }
        let mut screen = Pixels::filled(size, Color::Rgba, 0);
        screen.paste(&frame, left, top);
        Ok(screen)
    }))
}
