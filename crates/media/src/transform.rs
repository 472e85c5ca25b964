//! The transform, its recipe and its columns.

use std::io::Read;
use std::ops::RangeInclusive;
use std::time::Duration;

use arrow_schema::{DataType, Field};
use blobflow_fetch::{Reason, Rejection, Transform, TransformInput, Transformed};
use serde::{Deserialize, Serialize};

use crate::container::Container;
use crate::{pdf, tracks};

const PREFIX: &str = "media ";
/// Enough to tell a body's type. A PDF's signature may lie anywhere in it.
const HEAD: u64 = 1024;

blobflow_runtime::settings! {
    DURATION = "Media::duration", "min-duration";
}

/// Media settings that cannot be used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum MediaError {
    /// The shortest duration is above the longest.
    #[error("invalid {DURATION}: the shortest duration is above the longest")]
    EmptyRange,
    /// The text is no recipe that this version writes.
    #[error("`{0}` is no media recipe that this version of blobflow knows")]
    Unknown(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Kind {
    Video,
    Audio,
    Pdf,
}

/// Requires each body to be of one kind and not cut short, and stores it as it was served.
///
/// | Kind | Containers | Columns beside the BLOB column `NAME`, each after `NAME_` |
/// |---|---|---|
/// | Video | MP4, QuickTime, Matroska, WebM | `format`, `duration`, `codec`, `width`, `height` |
/// | Audio | Those, and MP3, AAC, FLAC, Ogg, WAV, AIFF | `format`, `duration`, `codec`, `sample_rate`, `channels` |
/// | PDF | | `pages` |
///
/// Video and audio are read where they have spilled, so their size costs no memory. A PDF is loaded whole.
//
// Datasets store this, so a field must keep its name and its meaning.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub struct Media {
    expect: Kind,
    /// In seconds.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    min_duration: Option<f64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    max_duration: Option<f64>,
}

impl Media {
    /// Bodies with a video track.
    pub fn video() -> Self {
        Self { expect: Kind::Video, min_duration: None, max_duration: None }
    }

    /// Bodies with an audio track and no video.
    pub fn audio() -> Self {
        Self { expect: Kind::Audio, ..Self::video() }
    }

    /// PDF documents. One that needs a password is kept, with NULL for its pages.
    pub fn pdf() -> Self {
        Self { expect: Kind::Pdf, ..Self::video() }
    }

    /// Leaves out video and audio of any other duration, as a filter.
    pub fn duration(self, range: RangeInclusive<Duration>) -> Result<Self, MediaError> {
        let limit = |end: &Duration, open| (*end != open).then_some(end.as_secs_f64());
        let (min_duration, max_duration) =
            (limit(range.start(), Duration::ZERO), limit(range.end(), Duration::MAX));
        if range.is_empty() {
            Err(MediaError::EmptyRange)
        } else {
            Ok(Self { min_duration, max_duration, ..self })
        }
    }

    /// Rebuilds the transform from its [recipe](Transform::recipe), as a dataset records it.
    pub fn from_recipe(recipe: &str) -> Result<Self, MediaError> {
        let parsed = recipe.strip_prefix(PREFIX).and_then(|json| serde_json::from_str(json).ok());
        parsed.ok_or_else(|| MediaError::Unknown(recipe.to_owned()))
    }

    fn check_duration(&self, seconds: f64) -> Result<(), Rejection> {
        let limit = match (self.min_duration, self.max_duration) {
            (Some(least), _) if seconds < least => format!("less than {least}"),
            (_, Some(most)) if seconds > most => format!("more than {most}"),
            _ => return Ok(()),
        };
        Err(Rejection::because(Reason::Duration, format!("it lasts {seconds} s, {limit}")))
    }
}

impl Transform for Media {
    fn recipe(&self) -> String {
        format!("{PREFIX}{}", serde_json::to_string(self).unwrap_or_default())
    }

    fn columns(&self) -> Vec<Field> {
        let (common, numbers): (_, &[_]) = match self.expect {
            Kind::Video => (3, &["width", "height"]),
            Kind::Audio => (3, &["sample_rate", "channels"]),
            Kind::Pdf => (0, &["pages"]),
        };
        let of_tracks = [
            ("format", DataType::Utf8),
            ("duration", DataType::Float64),
            ("codec", DataType::Utf8),
        ];
        let all = of_tracks
            .into_iter()
            .take(common)
            .chain(numbers.iter().map(|it| (*it, DataType::Int32)));
        all.map(|(name, data_type)| Field::new(name, data_type, true)).collect()
    }

    fn extends(&self, earlier: Option<&str>) -> bool {
        earlier.is_none()
    }

    fn largest_input(&self) -> u64 {
        u64::MAX
    }

    fn reads_in_place(&self) -> bool {
        self.expect != Kind::Pdf
    }

    fn apply(&self, input: &TransformInput) -> Result<Transformed, Rejection> {
        let mut head = Vec::new();
        input.reader().take(HEAD).read_to_end(&mut head).map_err(Rejection::local)?;
        if self.expect == Kind::Pdf {
            let pages =
                pdf::pages(input.bytes()).unwrap_or_else(|| Err(wrong_kind(&head, "a PDF")))?;
            return Ok(pages
                .into_iter()
                .fold(Transformed::same(), |it, pages| it.with("pages", pages)));
        }
        let wanted = match self.expect {
            Kind::Video => "MP4, QuickTime, Matroska or WebM",
            _ => "MP3, AAC, FLAC, Ogg, WAV, AIFF, MP4 or Matroska",
        };
        let found = Container::find(input.reader()).map_err(Rejection::local)?;
        let found = found.filter(|it| self.expect == Kind::Audio || it.0.holds_video());
        let (container, start) = found.ok_or_else(|| wrong_kind(&head, wanted))?;
        let track = tracks::describe(input.reader(), (container, start), self.expect)?;
        let seconds = (track.seconds * 1e3).round() / 1e3;
        self.check_duration(seconds)?;
        let output = Transformed::same().with("format", container.name()).with("duration", seconds);
        let output = track.codec.into_iter().fold(output, |it, codec| it.with("codec", codec));
        Ok(track.numbers.into_iter().fold(output, |it, (name, number)| it.with(name, number)))
    }
}

fn wrong_kind(head: &[u8], wanted: &str) -> Rejection {
    let has = |part: &[u8]| memchr::memmem::find(head, part).is_some();
    let found = match infer::get(head) {
        _ if head.is_empty() => "empty",
        _ if has(b"#EXTM3U") || has(b"<MPD") => "a playlist",
        Some(kind) => kind.mime_type(),
        None => "of an unknown type",
    };
    Rejection::because(Reason::WrongKind, format!("the body is {found}, not {wanted}"))
}
