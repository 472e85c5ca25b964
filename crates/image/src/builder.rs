//! Sets the transform up.

use crate::recipe::{Encode, Recipe, RecipeError, ResizeMode};
use crate::transform::Images;

/// Sets up [`Images`]. With no setting, each body is checked, and keeps its bytes if strict loaders
/// can read them.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ImagesBuilder(Recipe);

impl Images {
    /// Starts from the defaults.
    pub fn builder() -> ImagesBuilder {
        ImagesBuilder::default()
    }
}

impl ImagesBuilder {
    /// Fits each image to `size` pixels.
    pub fn resize(mut self, size: u32, mode: ResizeMode) -> Self {
        self.0.resize = Some((size, mode));
        self
    }

    /// Lets [`ResizeMode::Shortest`] and [`ResizeMode::Longest`] enlarge small images.
    pub fn upscale(mut self, upscale: bool) -> Self {
        self.0.upscale = upscale;
        self
    }

    /// The stored format. The default is JPEG if there is a [resize](Self::resize) or a box to
    /// blur, and otherwise the bytes as served.
    pub fn encode(mut self, encode: Encode) -> Self {
        self.0.encode = Some(encode);
        self
    }

    /// The quality of JPEG and WebP output, from 1 to 100 (95).
    pub fn quality(mut self, quality: u8) -> Self {
        self.0.quality = quality;
        self
    }

    /// Filters out originals with a side below this, as `too_small`.
    pub fn min_side(mut self, pixels: u32) -> Self {
        self.0.min_side = Some(pixels);
        self
    }

    /// Filters out originals whose longer side is more than `ratio` times the shorter, as
    /// `aspect_ratio`.
    pub fn max_aspect_ratio(mut self, ratio: f64) -> Self {
        self.0.max_aspect_ratio = Some(ratio);
        self
    }

    /// Filters out images with more pixels than this, as `too_many_pixels` (180 million). Unless it
    /// is raised, no image is stored with more than 178,956,970, which is the most that Pillow opens.
    pub fn max_pixels(mut self, pixels: u64) -> Self {
        self.0.max_pixels = pixels;
        self
    }

    /// Blurs the boxes in this column: a list of `[xmin, ymin, xmax, ymax]`, each from 0 to 1, or
    /// that list as JSON text.
    pub fn blur_boxes(mut self, column: impl Into<String>) -> Self {
        self.0.blur_boxes = Some(column.into());
        self
    }

    /// Adds the column `NAME_exif`, with the original's EXIF as a JSON object.
    pub fn exif(mut self, exif: bool) -> Self {
        self.0.exif = exif;
        self
    }

    /// Adds the column `NAME_phash`, with the original's 64-bit perceptual hash in hex.
    pub fn phash(mut self, phash: bool) -> Self {
        self.0.phash = phash;
        self
    }

    /// Checks the settings.
    pub fn build(self) -> Result<Images, RecipeError> {
        self.0.checked().map(Images)
    }
}
