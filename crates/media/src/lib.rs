//! Checks that fetched bytes are a whole video, recording or PDF, and describes them.
//!
//! [`Media`] is the [`Transform`](blobflow_fetch::Transform). It reads containers, and decodes no frame.
//!
//! ```
//! use std::time::Duration;
//! use blobflow_media::Media;
//!
//! // Pass it to a sink's `transform`.
//! let clips = Media::video().duration(Duration::from_secs(2)..=Duration::from_secs(600))?;
//! # Ok::<(), blobflow_media::MediaError>(())
//! ```
//!
//! This is a part of `blobflow`. Only what that crate re-exports is stable.

mod codecs;
mod container;
mod length;
mod mp4;
mod pdf;
mod tracks;
mod transform;

pub use transform::{Media, MediaError};
