//! Tells an image's format by its first bytes.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Format {
    Jpeg,
    Png,
    Webp,
    Gif,
    Bmp,
    Tiff,
    Avif,
}

impl Format {
    /// The error says what the bytes are instead.
    pub fn of(bytes: &[u8]) -> Result<Self, String> {
        Ok(match bytes {
            [0xff, 0xd8, 0xff, ..] => Self::Jpeg,
            [0x89, b'P', b'N', b'G', ..] => Self::Png,
            [b'R', b'I', b'F', b'F', _, _, _, _, b'W', b'E', b'B', b'P', ..] => Self::Webp,
            [b'G', b'I', b'F', b'8', b'7' | b'9', b'a', ..] => Self::Gif,
            [b'I', b'I', 42 | 43, 0, ..] | [b'M', b'M', 0, 42 | 43, ..] => Self::Tiff,
            _ if infer::image::is_avif(bytes) && cfg!(feature = "avif") => Self::Avif,
            _ if infer::image::is_avif(bytes) => {
                return Err("the body is AVIF, which needs the feature `avif`".into());
            }
            _ if is_bmp(bytes) => Self::Bmp,
            [] => return Err("the body is empty".into()),
            _ => {
                let kind = infer::get(bytes).map(|it| it.mime_type());
                let kind = kind.filter(|it| *it != "image/bmp").unwrap_or("of an unknown type");
                return Err(format!("the body is {kind}, not JPEG, PNG, WebP, GIF, BMP or TIFF"));
            }
        })
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Jpeg => "jpeg",
            Self::Png => "png",
            Self::Webp => "webp",
            Self::Gif => "gif",
            Self::Bmp => "bmp",
            Self::Tiff => "tiff",
            Self::Avif => "avif",
        }
    }
}

/// Text can start with `BM` too, so the length of the header must be a known one.
fn is_bmp(bytes: &[u8]) -> bool {
    let header_length = bytes.get(14..18);
    bytes.starts_with(b"BM")
        && matches!(header_length, Some([12 | 16 | 40 | 52 | 56 | 64 | 108 | 124, 0, 0, 0]))
}
