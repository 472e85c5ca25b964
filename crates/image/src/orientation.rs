//! The EXIF orientation, which says how to turn the stored pixels for display.

use crate::layout::{Rect, Size};
use crate::pixels::Pixels;

/// Flips of the stored image, and then a swap of its axes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Orientation {
    flips_x: bool,
    flips_y: bool,
    transposes: bool,
}

impl Orientation {
    /// Broken EXIF counts as upright. A TIFF file has the same structure, and can be passed whole.
    pub fn in_exif(exif: &[u8]) -> Self {
        Self::of_tag(libjpeg_turbo_rs::common::exif::parse_orientation(exif).unwrap_or(1))
    }

    /// `tag` is from 1 to 8, as in EXIF.
    pub fn of_tag(tag: u8) -> Self {
        Self {
            flips_x: matches!(tag, 2 | 3 | 7 | 8),
            flips_y: matches!(tag, 3 | 4 | 6 | 7),
            transposes: tag >= 5,
        }
    }

    pub fn is_upright(self) -> bool {
        self == Self::default()
    }

    /// The size at which a viewer shows an image that is stored at `size`.
    pub fn shown(self, size: Size) -> Size {
        if self.transposes { Size::new(size.height, size.width) } else { size }
    }

    /// Where a part of the image as shown lies in the stored pixels.
    pub fn stored(self, shown: Rect) -> Rect {
        let (x, y) = ((shown.left, shown.right), (shown.top, shown.bottom));
        let (x, y) = if self.transposes { (y, x) } else { (x, y) };
        let flip = |(from, to), flips| if flips { (1.0 - to, 1.0 - from) } else { (from, to) };
        let ((left, right), (top, bottom)) = (flip(x, self.flips_x), flip(y, self.flips_y));
        Rect { left, top, right, bottom }
    }

    pub fn turn_upright(self, stored: Pixels) -> Pixels {
        let data = match stored.color.channels() {
            _ if self.is_upright() => return stored,
            1 => self.rearrange::<1>(&stored),
            3 => self.rearrange::<3>(&stored),
            _ => self.rearrange::<4>(&stored),
        };
        Pixels { size: self.shown(stored.size), color: stored.color, data }
    }

    fn rearrange<const CHANNELS: usize>(self, stored: &Pixels) -> Vec<u8> {
        let (pixels, Size { width, height }) = (stored.data.as_chunks::<CHANNELS>().0, stored.size);
        let (shown, mut turned) = (self.shown(stored.size), Vec::with_capacity(pixels.len()));
        for row in 0..shown.height {
            turned.extend((0..shown.width).map(|column| {
                let (x, y) = if self.transposes { (row, column) } else { (column, row) };
                let x = if self.flips_x { width - 1 - x } else { x };
                let y = if self.flips_y { height - 1 - y } else { y };
                pixels[y * width + x]
            }));
        }
        turned.into_flattened()
    }
}
