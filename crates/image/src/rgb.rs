//! The transform that gives pixels for a model, and no file.

use arrow_schema::{DataType, Field};
use blobflow_fetch::{Rejection, Transform, TransformInput, Transformed};

use crate::augment::Augment;
use crate::recipe::{RecipeError, ResizeMode};
use crate::setting::{RANDOM_CROP, RESIZE};
use crate::transform::Images;

/// Turns each image into its RGB pixels: three bytes for each, row by row from the top.
///
/// Beside the BLOB column `NAME` it fills `NAME_width` and `NAME_height`. It scales with a bilinear
/// filter that takes in every pixel, as torchvision does.
///
/// ```
/// use blobflow_image::{Images, ResizeMode};
///
/// let images = Images::builder().resize(224, ResizeMode::Crop).build()?;
/// let pixels = images.rgb_pixels()?.random_crop(0.08)?.random_flip(true);
/// # Ok::<(), blobflow_image::RecipeError>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct RgbPixels(Images, Augment);

impl Images {
    /// Gives pixels in place of files. It needs a size to resize to.
    pub fn rgb_pixels(mut self) -> Result<RgbPixels, RecipeError> {
        self.0.resize.ok_or(RecipeError::Setting(RESIZE, "given, to get pixels"))?;
        (self.0.exif, self.0.phash) = (false, false);
        Ok(RgbPixels(self, Augment::default()))
    }
}

impl RgbPixels {
    /// Scales a random part to the square size, as torchvision's `RandomResizedCrop` does. The part
    /// has at least this share of the area. The choice follows [`TransformInput::seed`].
    pub fn random_crop(mut self, least_area: f64) -> Result<Self, RecipeError> {
        if !(least_area > 0.0 && least_area <= 1.0) {
            return Err(RecipeError::Setting(RANDOM_CROP, "above 0 and at most 1"));
        }
        self.1.least_area = Some(least_area);
        self.0.0.resize = self.0.0.resize.map(|(side, _)| (side, ResizeMode::Crop));
        Ok(self)
    }

    /// Mirrors half of the images from left to right.
    pub fn random_flip(mut self, flips: bool) -> Self {
        self.1.flips = flips;
        self
    }
}

impl Transform for RgbPixels {
    fn recipe(&self) -> String {
        let Augment { least_area, flips, .. } = self.1;
        format!("pixels of {} crop {least_area:?} flip {flips}", self.0.recipe())
    }

    fn columns(&self) -> Vec<Field> {
        ["width", "height"].map(|name| Field::new(name, DataType::Int32, true)).into()
    }

    fn reads(&self) -> Vec<String> {
        self.0.reads()
    }

    fn usual_output(&self) -> u64 {
        self.0.0.resize.map_or(0, |(side, _)| 3 * u64::from(side).pow(2))
    }

    fn apply(&self, input: &TransformInput) -> Result<Transformed, Rejection> {
        let image = self.0.process(input, Some(Augment { seed: input.seed(), ..self.1 }))?;
        let output = Transformed::new(image.bytes.unwrap_or_default());
        Ok(output.with("width", image.size.width).with("height", image.size.height))
    }
}
