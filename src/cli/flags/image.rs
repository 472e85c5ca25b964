//! The flags that check, filter, resize and re-encode images.

use std::sync::Arc;

use blobflow::export::OutputFormat;
use blobflow::fetch::Transform;
use clap::ValueEnum;

use super::table::DetailFlag;
use crate::cli::Exit;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum ModeFlag {
    Shortest,
    Longest,
    Crop,
    Pad,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum EncodeFlag {
    #[value(alias = "jpg")]
    Jpeg,
    Png,
    Webp,
    Same,
}

#[derive(Default, PartialEq, clap::Args)]
#[command(next_help_heading = "Images")]
pub(crate) struct ImageFlags {
    /// Each value must be an image that decodes whole. Adds its size and format as columns. The
    /// flags below imply it. Repeatable [default: the only BLOB column]
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "")]
    #[arg(value_name = "BLOB_COLUMN")]
    images: Vec<String>,
    /// Fit each image to this many pixels
    #[arg(long, value_name = "N")]
    resize: Option<u32>,
    /// Bring the shortest or longest side down to N, or crop or pad to N by N [default: shortest]
    #[arg(long, requires = "resize", value_name = "MODE")]
    resize_mode: Option<ModeFlag>,
    /// Also enlarge smaller images. crop and pad always do
    #[arg(long, requires = "resize")]
    upscale: bool,
    /// The stored format. `same` keeps the bytes unless pixels change or Pillow could not load them [default: jpeg with --resize
    /// or a box to blur, else the bytes as served]
    #[arg(long, value_name = "FORMAT", ignore_case = true)]
    encode: Option<EncodeFlag>,
    /// The quality of JPEG and WebP output [default: 95]
    #[arg(long, value_name = "1-100")]
    quality: Option<u8>,
    /// Leave out originals with a side below this
    #[arg(long, value_name = "N")]
    min_side: Option<u32>,
    /// Leave out originals whose longer side is more than this many times the shorter
    #[arg(long, value_name = "RATIO")]
    max_aspect_ratio: Option<f64>,
    /// Leave out images with more pixels than this [default: 180000000]
    #[arg(long, value_name = "N")]
    max_pixels: Option<u64>,
    /// Blur the boxes in this column. Each is xmin, ymin, xmax and ymax, from 0 to 1
    #[arg(long, value_name = "COLUMN")]
    blur_boxes: Option<String>,
}

#[derive(Default, clap::Args)]
#[command(next_help_heading = "Images")]
pub(crate) struct PixelFlags {
    /// Give each image as its RGB pixels, with its width and height as columns. It crops by default
    #[arg(long, requires = "resize", conflicts_with_all = ["encode", "quality", "details"])]
    pub pixels: bool,
    /// Resize a random part to N by N. It has at least this share of the area [default: 0.08]
    #[arg(long, requires = "pixels", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "0.08", value_name = "SHARE")]
    random_crop: Option<f64>,
    /// Mirror half of the images
    #[arg(long, requires = "pixels")]
    random_flip: bool,
}

/// Pairs of a BLOB column and its transform.
pub(crate) type Transforms = Vec<(String, Arc<dyn Transform>)>;

impl ImageFlags {
    /// The transform for each image column among the job's BLOB `columns`. There is none if no
    /// image flag is given.
    pub(crate) fn transforms(
        &self,
        columns: &[String],
        details: &[DetailFlag],
    ) -> Result<Transforms, Exit> {
        self.transforms_to(columns, details, &PixelFlags::default())
    }

    /// Like [`Self::transforms`], which may give pixels.
    pub(crate) fn transforms_to(
        &self,
        columns: &[String],
        details: &[DetailFlag],
        pixels: &PixelFlags,
    ) -> Result<Transforms, Exit> {
        if !self.are_given(details) {
            return Ok(Vec::new());
        }
        let transform = self.transform(details, pixels)?;
        let pair = |column: &String| (column.clone(), transform.clone());
        Ok(self.image_columns(columns)?.into_iter().map(pair).collect())
    }

    pub(crate) fn are_given(&self, details: &[DetailFlag]) -> bool {
        *self != Self::default() || details.iter().any(|it| it.of_blob().is_none())
    }

    /// The one extension for all images in `format`, if it needs one. In a WebDataset the extension
    /// is the field's name, which must be the same in every sample.
    pub(crate) fn extension(&self, format: OutputFormat) -> Option<&'static str> {
        (format == OutputFormat::WebDataset).then_some(match self.encode {
            Some(EncodeFlag::Png) => "png",
            Some(EncodeFlag::Webp) => "webp",
            Some(EncodeFlag::Jpeg | EncodeFlag::Same) | None => "jpg",
        })
    }

    fn image_columns<'a>(&self, columns: &'a [String]) -> Result<Vec<&'a String>, Exit> {
        let names: Vec<_> =
            self.images.iter().map(|it| it.trim()).filter(|it| !it.is_empty()).collect();
        let refuse = |problem: &str| {
            Exit::usage(format!("{problem}; the BLOB columns are {}", columns.join(", ")))
        };
        let find = |name: &str| {
            let found = columns.iter().find(|it| it.to_lowercase() == name.to_lowercase());
            found.ok_or_else(|| refuse(&format!("--images={name} names no BLOB column")))
        };
        match columns {
            _ if !names.is_empty() => names.into_iter().map(find).collect(),
            [only] => Ok(vec![only]),
            _ => Err(refuse("name each column of images with --images=COLUMN")),
        }
    }

    #[cfg(feature = "image")]
    fn transform(
        &self,
        details: &[DetailFlag],
        pixels: &PixelFlags,
    ) -> Result<Arc<dyn Transform>, Exit> {
        use blobflow::image::{Encode, Images, ImagesBuilder, ResizeMode};

        use crate::cli::Given;

        let mode = match self.resize_mode {
            None if pixels.pixels => ResizeMode::Crop,
            Some(ModeFlag::Shortest) | None => ResizeMode::Shortest,
            Some(ModeFlag::Longest) => ResizeMode::Longest,
            Some(ModeFlag::Crop) => ResizeMode::Crop,
            Some(ModeFlag::Pad) => ResizeMode::Pad,
        };
        let encode = self.encode.map(|flag| match flag {
            EncodeFlag::Jpeg => Encode::Jpeg,
            EncodeFlag::Png => Encode::Png,
            EncodeFlag::Webp => Encode::Webp,
            EncodeFlag::Same => Encode::Same,
        });
        let images = Images::builder()
            .upscale(self.upscale)
            .exif(details.contains(&DetailFlag::Exif))
            .phash(details.contains(&DetailFlag::Phash))
            .given(self.resize, |images, size| images.resize(size, mode))
            .given(encode, ImagesBuilder::encode)
            .given(self.quality, ImagesBuilder::quality)
            .given(self.min_side, ImagesBuilder::min_side)
            .given(self.max_aspect_ratio, ImagesBuilder::max_aspect_ratio)
            .given(self.max_pixels, ImagesBuilder::max_pixels)
            .given(self.blur_boxes.iter().map(|it| it.trim()), ImagesBuilder::blur_boxes);
        let images = images.build().map_err(Exit::usage)?;
        if !pixels.pixels {
            return Ok(Arc::new(images));
        }
        let mut rgb = images.rgb_pixels().map_err(Exit::usage)?.random_flip(pixels.random_flip);
        if let Some(least_area) = pixels.random_crop {
            rgb = rgb.random_crop(least_area).map_err(Exit::usage)?;
        }
        Ok(Arc::new(rgb))
    }

    #[cfg(not(feature = "image"))]
    fn transform(&self, _: &[DetailFlag], _: &PixelFlags) -> Result<Arc<dyn Transform>, Exit> {
        Err(Exit::usage("this build has no image support; build it with the feature `image`"))
    }
}
