//! The settings that decide what is stored, and the text in which a table records them.

use blobflow_runtime::Setting;
use serde::{Deserialize, Serialize};

use crate::portable;
use crate::setting::{MAX_ASPECT_RATIO, MAX_PIXELS, QUALITY, RESIZE};

const DEFAULT_MAX_PIXELS: u64 = 180_000_000;
const PREFIX: &str = "images ";
/// The longest side that every output format can hold.
const LARGEST_SIZE: u32 = 16_383;

/// How an image is fitted to a size N.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum ResizeMode {
    /// Brings the shorter side down to N.
    #[default]
    Shortest,
    /// Brings the longer side down to N.
    Longest,
    /// Gives N by N, by cutting both ends off the longer side.
    Crop,
    /// Gives N by N, by adding white borders.
    Pad,
}

/// The format in which an image is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Encode {
    /// JPEG, with transparent parts on white.
    Jpeg,
    /// PNG, with 8 bits for each channel.
    Png,
    /// Lossy WebP.
    Webp,
    /// The very bytes, if no pixel changes and strict loaders can read them. Otherwise the same format,
    /// PNG for GIF, BMP and TIFF, or JPEG for AVIF.
    Same,
}

/// Image settings that cannot be used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum RecipeError {
    /// A number is out of its range.
    #[error("invalid {0}: it must be {1}")]
    Setting(Setting, &'static str),
    /// The text is no recipe that this version writes.
    #[error("`{0}` is no image recipe that this version of blobflow knows")]
    Unknown(String),
}

/// Tables store this, so a field must keep its name and its meaning.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub(crate) struct Recipe {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resize: Option<(u32, ResizeMode)>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub upscale: bool,
    /// `None` keeps the bytes, unless a blur changes them. They then become JPEG.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub encode: Option<Encode>,
    pub quality: u8,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub min_side: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_aspect_ratio: Option<f64>,
    pub max_pixels: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub blur_boxes: Option<String>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub exif: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub phash: bool,
    /// Whether it only describes an image, even one that would otherwise be written again.
    #[serde(skip)]
    pub keeps_bytes: bool,
}

impl Default for Recipe {
    fn default() -> Self {
        Self {
            resize: None,
            upscale: false,
            encode: None,
            quality: 95,
            min_side: None,
            max_aspect_ratio: None,
            max_pixels: DEFAULT_MAX_PIXELS,
            blur_boxes: None,
            exif: false,
            phash: false,
            keeps_bytes: false,
        }
    }
}

impl Recipe {
    /// Checks the ranges, and fills in the default format so that equal recipes have equal texts.
    pub fn checked(mut self) -> Result<Self, RecipeError> {
        let size = self.resize.map_or(1, |(size, _)| size);
        let ratio = self.max_aspect_ratio.unwrap_or(1.0);
        let rules = [
            (RESIZE, (1..=LARGEST_SIZE).contains(&size), "from 1 to 16383"),
            (QUALITY, (1..=100).contains(&self.quality), "from 1 to 100"),
            (MAX_ASPECT_RATIO, ratio >= 1.0 && ratio.is_finite(), "a number of 1 or more"),
            (MAX_PIXELS, (1..1 << 31).contains(&self.max_pixels), "from 1 to 2147483647"),
        ];
        if let Some((setting, _, range)) = rules.into_iter().find(|(_, holds, _)| !holds) {
            return Err(RecipeError::Setting(setting, range));
        }
        self.encode = self.encode.or(self.resize.map(|_| Encode::Jpeg));
        Ok(self)
    }

    /// The limit for what is stored, which loaders can open unless the user has raised it.
    pub fn max_stored_pixels(&self) -> u64 {
        match self.max_pixels {
            most @ ..=DEFAULT_MAX_PIXELS => most.min(portable::MOST_PIXELS),
            most => most,
        }
    }

    /// Whether this recipe differs from `earlier` only by more details. `None` is no recipe.
    pub fn extends(&self, earlier: Option<&str>) -> bool {
        let Some(earlier) = earlier else {
            let keeps_format = matches!(self.encode, None | Some(Encode::Same));
            return keeps_format && self.resize.is_none() && self.blur_boxes.is_none();
        };
        Self::from_text(earlier).is_ok_and(|earlier| {
            let (exif, phash) = (earlier.exif || self.exif, earlier.phash || self.phash);
            Self { exif, phash, ..earlier }.to_text() == self.to_text()
        })
    }

    pub fn to_text(&self) -> String {
        format!("{PREFIX}{}", serde_json::to_string(self).unwrap_or_default())
    }

    pub fn from_text(text: &str) -> Result<Self, RecipeError> {
        let parsed = text.strip_prefix(PREFIX).and_then(|json| serde_json::from_str(json).ok());
        Self::checked(parsed.ok_or_else(|| RecipeError::Unknown(text.to_owned()))?)
    }
}
