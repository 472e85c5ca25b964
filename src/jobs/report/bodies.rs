//! What a report keeps of each body that it reads.

use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_schema::Schema;
use bytes::Bytes;

use super::ReportSettings;
use super::columns::Label;
use crate::jobs::error::Error;

pub(super) struct Body {
    pub label: Label,
    pub hash: u128,
    pub size: u64,
    /// The media type that its first bytes show.
    pub kind: &'static str,
    /// The width and height as served, if it is an image.
    pub shape: Option<(u32, u32)>,
    /// A JPEG.
    pub thumbnail: Option<Bytes>,
}

impl Body {
    /// It blocks, to decode the image.
    pub(super) fn examine(
        bytes: Bytes,
        label: Label,
        settings: &ReportSettings,
    ) -> Result<Self, Error> {
        let unknown = if bytes.is_empty() { "empty" } else { "unknown" };
        let mut body = Self {
            hash: xxhash_rust::xxh3::xxh3_128(&bytes),
            size: bytes.len() as u64,
            kind: infer::get(&bytes).map_or(unknown, |kind| kind.mime_type()),
            shape: label.served_shape,
            thumbnail: None,
            label,
        };
        let Some(thumbnails) = &settings.thumbnails else { return Ok(body) };
        let call = thumbnails.calls(&RecordBatch::new_empty(Arc::new(Schema::empty())))?(0, 0);
        // The transform rejects a body that is no image, which then has no thumbnail.
        if let Ok((thumbnail, values)) = call.run(bytes, &settings.memory)? {
            let side = |name| values.iter().find(|it| it.0 == name)?.1.parse().ok();
            body.shape = body.shape.or(side("original_width").zip(side("original_height")));
            body.thumbnail = Some(thumbnail);
        }
        Ok(body)
    }
}
