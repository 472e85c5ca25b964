//! The transforms that a job makes again from the recipe that its dataset records.

use std::sync::Arc;

use blobflow_fetch::Transform;

/// `None` unless the recipe is that of one of blobflow's own transforms in this build.
#[doc(hidden)]
pub fn built_in_transform(recipe: &str) -> Option<Arc<dyn Transform>> {
    match recipe {
        #[cfg(feature = "image")]
        _ if let Ok(images) = blobflow_image::Images::from_recipe(recipe) => Some(Arc::new(images)),
        #[cfg(feature = "media")]
        _ if let Ok(media) = blobflow_media::Media::from_recipe(recipe) => Some(Arc::new(media)),
        _ => None,
    }
}
