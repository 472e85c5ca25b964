//! The settings that this crate's messages name.

blobflow_runtime::settings! {
    MAX_ASPECT_RATIO = "ImagesBuilder::max_aspect_ratio", "max-aspect-ratio";
    MAX_PIXELS = "ImagesBuilder::max_pixels", "max-pixels";
    QUALITY = "ImagesBuilder::quality", "quality";
    RANDOM_CROP = "RgbPixels::random_crop", "random-crop";
    RESIZE = "ImagesBuilder::resize", "resize";
}
