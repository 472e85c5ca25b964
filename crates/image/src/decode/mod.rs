//! Reads each format in two steps: the header, and then the pixels of the first frame.

#[cfg(feature = "avif")]
mod avif;
mod bmp;
mod gif;
mod jpeg;
pub(crate) mod png;
mod tiff;
mod webp;

use std::borrow::Cow;
use std::error::Error;

use crate::format::Format;
use crate::layout::Size;
use crate::orientation::Orientation;
use crate::pixels::{Color, Pixels};

/// What a codec says is wrong.
pub(crate) type Problem = Box<dyn Error>;

const CUT_SHORT: &str = "the file is cut short";

/// An image whose header has been read. Nothing that grows with its pixels is allocated yet.
pub(crate) struct Opened<'a> {
    /// As stored, before any turn.
    pub size: Size,
    pub color: Color,
    /// The ICC profile.
    pub profile: Option<Vec<u8>>,
    pub exif: Option<Cow<'a, [u8]>>,
    /// For a format that does not leave it to EXIF.
    pub orientation: Option<Orientation>,
    pub memory: Memory,
    /// Whether it can be decoded at 1/2, 1/4 or 1/8 scale.
    pub can_shrink: bool,
    /// Takes the divisor of the scale. Reduced sizes are rounded up.
    pub decode: Box<dyn FnOnce(usize) -> Result<Pixels, Problem> + 'a>,
}

/// An estimate of the bytes that decoding needs at its peak, with the pixels.
pub(crate) struct Memory {
    pub fixed: usize,
    /// The part that falls with the square of the scale.
    pub at_full_scale: usize,
}

impl<'a> Opened<'a> {
    /// An image with no metadata, which can only be decoded at full scale and then needs `bytes`.
    fn new(
        size: Size,
        color: Color,
        bytes: usize,
        decode: impl FnOnce() -> Result<Pixels, Problem> + 'a,
    ) -> Self {
        let memory = Memory { fixed: bytes, at_full_scale: 0 };
        let decode = Box::new(|_| decode());
        Self {
            size,
            color,
            profile: None,
            exif: None,
            orientation: None,
            memory,
            can_shrink: false,
            decode,
        }
    }
}

pub(crate) fn open(format: Format, bytes: &[u8]) -> Result<Opened<'_>, Problem> {
    let opened = match format {
        Format::Jpeg => jpeg::open(bytes),
        Format::Png => png::open(bytes),
        Format::Webp => webp::open(bytes),
        Format::Gif => gif::open(bytes),
        Format::Bmp => bmp::open(bytes),
        Format::Tiff => tiff::open(bytes),
        #[cfg(feature = "avif")]
        Format::Avif => avif::open(bytes),
        #[cfg(not(feature = "avif"))]
        Format::Avif => Err("this build has no decoder for it".into()),
    }?;
    if opened.size.area() == 0 { Err("it has no pixels".into()) } else { Ok(opened) }
}

/// Some writers of PNG and WebP keep the prefix that EXIF has in a JPEG.
pub(crate) fn without_prefix(exif: &[u8]) -> &[u8] {
    exif.strip_prefix(b"Exif\0\0").unwrap_or(exif)
}
