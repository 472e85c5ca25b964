//! A decoded image.

use crate::layout::Size;

/// What the bytes of one pixel mean.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Color {
    Grey,
    Rgb,
    /// The colours are not multiplied by the alpha.
    Rgba,
    /// 0 is no ink.
    Cmyk,
}

impl Color {
    pub fn channels(self) -> usize {
        match self {
            Self::Grey => 1,
            Self::Rgb => 3,
            Self::Rgba | Self::Cmyk => 4,
        }
    }
}

/// Rows from the top, with 8 bits for each channel and no gaps.
#[derive(Clone)]
pub(crate) struct Pixels {
    pub size: Size,
    pub color: Color,
    pub data: Vec<u8>,
}

impl Pixels {
    pub fn filled(size: Size, color: Color, value: u8) -> Self {
        Self { size, color, data: vec![value; size.area() * color.channels()] }
    }

    pub fn row_bytes(&self) -> usize {
        self.size.width * self.color.channels()
    }

    /// Copies `part`, which must fit and have the same colour type, to a position in this image.
    pub fn paste(&mut self, part: &Self, left: usize, top: usize) {
        let (row_bytes, start) = (self.row_bytes(), left * self.color.channels());
        let rows = self.data.chunks_exact_mut(row_bytes).skip(top);
        for (row, from) in rows.zip(part.data.chunks_exact(part.row_bytes())) {
            row[start..][..from.len()].copy_from_slice(from);
        }
    }

    /// Centres the image on a white one of this size. It must not be CMYK.
    pub fn padded(self, size: Size) -> Self {
        if size == self.size {
            return self;
        }
        let mut canvas = Self::filled(size, self.color, u8::MAX);
        let (spare_x, spare_y) = (size.width - self.size.width, size.height - self.size.height);
        canvas.paste(&self, spare_x / 2, spare_y / 2);
        canvas
    }

    /// Replaces transparency with a white background.
    pub fn on_white(self) -> Self {
        match self.color {
            Color::Rgba => self.map_to_rgb(|color, alpha| u8::MAX - multiply(!color, alpha)),
            _ => self,
        }
    }

    /// Three bytes for each pixel, on white. It must not be CMYK.
    pub fn into_rgb(self, is_mirrored: bool) -> Vec<u8> {
        let width = self.size.width;
        let mut data = match self.color {
            Color::Grey => self.data.iter().map(|it| [*it; 3]).collect::<Vec<_>>().into_flattened(),
            _ => self.on_white().data,
        };
        if is_mirrored {
            data.as_chunks_mut::<3>().0.chunks_exact_mut(width).for_each(<[_]>::reverse);
        }
        data
    }

    /// Makes RGB from four channels. `mix` gets each of the first three, and the fourth.
    pub fn map_to_rgb(self, mix: impl Fn(u8, u8) -> u8) -> Self {
        let pixels = self.data.as_chunks().0.iter();
        let rgb: Vec<_> =
            pixels.map(|&[a, b, c, last]| [a, b, c].map(|it| mix(it, last))).collect();
        Self { size: self.size, color: Color::Rgb, data: rgb.into_flattened() }
    }
}

/// The product of two fractions of 255.
pub(crate) fn multiply(a: u8, b: u8) -> u8 {
    ((u16::from(a) * u16::from(b) + 127) / 255) as u8
}
