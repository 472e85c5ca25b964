//! Which part of an image is kept, and at what size.

use crate::recipe::ResizeMode;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Size {
    pub width: usize,
    pub height: usize,
}

impl Size {
    pub fn new(width: usize, height: usize) -> Self {
        Self { width, height }
    }

    pub fn square(side: usize) -> Self {
        Self::new(side, side)
    }

    pub fn area(self) -> usize {
        self.width.saturating_mul(self.height)
    }

    /// The area in whole blocks of 16 by 16, or a row more, which is how codecs hold an image.
    pub fn stored_area(self) -> usize {
        let padded = |side: usize, other: usize| side + if other < 1 << 16 { 15 } else { 1 };
        Self::new(padded(self.width, self.height), padded(self.height, self.width)).area()
    }

    pub fn shorter(self) -> usize {
        self.width.min(self.height)
    }

    pub fn longer(self) -> usize {
        self.width.max(self.height)
    }
}

/// A part of an image, in fractions of its width and height.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Rect {
    pub left: f64,
    pub top: f64,
    pub right: f64,
    pub bottom: f64,
}

impl Rect {
    pub const WHOLE: Self = Self { left: 0.0, top: 0.0, right: 1.0, bottom: 1.0 };

    pub fn width(self) -> f64 {
        self.right - self.left
    }

    pub fn height(self) -> f64 {
        self.bottom - self.top
    }

    pub fn scaled(self, x: f64, y: f64) -> Self {
        let Self { left, top, right, bottom } = self;
        Self { left: left * x, top: top * y, right: right * x, bottom: bottom * y }
    }

    /// The same place, in fractions of `frame`.
    pub fn within(self, frame: Self) -> Self {
        let (left, right) = (self.left - frame.left, self.right - frame.left);
        let (top, bottom) = (self.top - frame.top, self.bottom - frame.top);
        Self { left, top, right, bottom }.scaled(frame.width().recip(), frame.height().recip())
    }
}

/// Every mode treats width and height alike and is centred, so a layout can be applied before the
/// image is turned upright.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Layout {
    pub kept: Rect,
    /// The size to which `kept` is scaled.
    pub scaled: Size,
    /// The size with any borders.
    pub padded: Size,
}

impl Layout {
    pub fn whole(scaled: Size) -> Self {
        Self { kept: Rect::WHOLE, scaled, padded: scaled }
    }

    pub fn fit(original: Size, side: usize, mode: ResizeMode, upscale: bool) -> Self {
        let scaled_from = |old_side: usize| {
            // Halves round to even, which gives the same sizes as img2dataset.
            let scale = |length| (length as f64 * side as f64 / old_side as f64).round_ties_even();
            Size::new(scale(original.width).max(1.0) as _, scale(original.height).max(1.0) as _)
        };
        let limited = |old_side| match upscale || old_side > side {
            true => Self::whole(scaled_from(old_side)),
            false => Self::whole(original),
        };
        match mode {
            ResizeMode::Shortest => limited(original.shorter()),
            ResizeMode::Longest => limited(original.longer()),
            ResizeMode::Pad => {
                Self { padded: Size::square(side), ..Self::whole(scaled_from(original.longer())) }
            }
            ResizeMode::Crop => {
                let margin = |length| (1.0 - original.shorter() as f64 / length as f64) / 2.0;
                let (left, top) = (margin(original.width), margin(original.height));
                let kept = Rect { left, top, right: 1.0 - left, bottom: 1.0 - top };
                Self { kept, ..Self::whole(Size::square(side)) }
            }
        }
    }

    pub fn keeps_scale(&self, original: Size) -> bool {
        self.kept == Rect::WHOLE && self.scaled == original
    }

    /// How many pixels of the original go into one output pixel, along the less reduced side.
    pub fn reduction(&self, original: Size) -> f64 {
        let kept = self.kept.scaled(original.width as f64, original.height as f64);
        (kept.width() / self.scaled.width as f64).min(kept.height() / self.scaled.height as f64)
    }
}
