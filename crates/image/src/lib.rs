//! Turns fetched bytes into images of a known size and format.
//!
//! [`Images`] is a [`Transform`](blobflow_fetch::Transform) that checks, filters, resizes and
//! re-encodes each body. [`ResizeMode`] says how an image is fitted to a size, and [`Encode`] how it
//! is stored.
//!
//! ```
//! use blobflow_image::{Images, ResizeMode};
//!
//! // Pass it to a sink's `transform`.
//! let images = Images::builder().resize(256, ResizeMode::Pad).min_side(64).build()?;
//! # Ok::<(), blobflow_image::RecipeError>(())
//! ```
//!
//! This is a part of `blobflow`. Only what that crate re-exports is stable.

mod augment;
mod blur;
mod boxes;
mod builder;
mod color;
mod decode;
mod encode;
mod exif_json;
mod format;
mod layout;
mod orientation;
mod phash;
mod pipeline;
mod pixels;
mod portable;
mod recipe;
mod resize;
mod rgb;
#[doc(hidden)]
pub mod setting;
mod transform;

#[cfg(test)]
mod tests;

pub use builder::ImagesBuilder;
pub use recipe::{Encode, RecipeError, ResizeMode};
pub use rgb::RgbPixels;
pub use transform::Images;
