//! Connects the image pipeline to a row and its columns.

use arrow_schema::{DataType, Field};
use blobflow_fetch::{Rejection, Transform, TransformInput, Transformed};

use crate::augment::Augment;
use crate::pipeline::Processed;
use crate::recipe::{Recipe, RecipeError};
use crate::{boxes, pipeline};

/// Requires each body to be an image that decodes whole, and can resize and re-encode it.
///
/// It reads JPEG, PNG, WebP, GIF, BMP and TIFF, and AVIF with the feature `avif`. Beside the BLOB column `NAME` it fills `NAME_width`,
/// `NAME_height`, `NAME_original_width`, `NAME_original_height` and `NAME_format`.
#[derive(Clone, Debug)]
pub struct Images(pub(crate) Recipe);

impl Images {
    /// Rebuilds the transform from its [recipe](Transform::recipe), as a table records it.
    pub fn from_recipe(recipe: &str) -> Result<Self, RecipeError> {
        Recipe::from_text(recipe).map(Self)
    }

    /// Only fills the columns of an image that is stored already.
    #[doc(hidden)]
    pub fn describing(exif: bool, phash: bool) -> Self {
        Self(Recipe { exif, phash, keeps_bytes: true, ..Recipe::default() })
    }

    /// With `as_pixels`, the bytes are RGB pixels and no file.
    pub(crate) fn process(
        &self,
        input: &TransformInput,
        as_pixels: Option<Augment>,
    ) -> Result<Processed, Rejection> {
        let boxes = match &self.0.blur_boxes {
            Some(name) => boxes::read(input.row().column(0), input.position())
                .map_err(|problem| Rejection::failed(format!("`{name}` {problem}")))?,
            None => Vec::new(),
        };
        pipeline::run(&self.0, input.bytes(), &boxes, as_pixels, |bytes| input.try_reserve(bytes))
    }
}

impl Transform for Images {
    fn recipe(&self) -> String {
        self.0.to_text()
    }

    fn columns(&self) -> Vec<Field> {
        let sizes = ["width", "height", "original_width", "original_height"];
        let texts = [("format", true), ("exif", self.0.exif), ("phash", self.0.phash)];
        let texts = texts.into_iter().filter(|(_, is_wanted)| *is_wanted);
        let sizes = sizes.into_iter().map(|name| Field::new(name, DataType::Int32, true));
        sizes.chain(texts.map(|(name, _)| Field::new(name, DataType::Utf8, true))).collect()
    }

    fn extends(&self, earlier: Option<&str>) -> bool {
        self.0.extends(earlier)
    }

    fn reads(&self) -> Vec<String> {
        self.0.blur_boxes.iter().cloned().collect()
    }

    fn apply(&self, input: &TransformInput) -> Result<Transformed, Rejection> {
        let image = self.process(input, None)?;
        let output = (image.bytes.map_or_else(Transformed::same, Transformed::new))
            .with("width", image.size.width)
            .with("height", image.size.height)
            .with("original_width", image.original_size.width)
            .with("original_height", image.original_size.height)
            .with("format", image.format.name());
        let details = [("exif", image.exif), ("phash", image.phash.map(|it| format!("{it:016x}")))];
        let details = details.into_iter().filter_map(|(name, value)| Some((name, value?)));
        Ok(details.fold(output, |output, (name, value)| output.with(name, value)))
    }
}
