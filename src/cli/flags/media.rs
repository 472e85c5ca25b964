//! The flags that check and describe video, audio and PDF.

use std::sync::Arc;
use std::time::Duration;

use blobflow::fetch::Transform;
use clap::ValueEnum;

use super::image::Transforms;
use crate::cli::Exit;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum KindFlag {
    Video,
    Audio,
    Pdf,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Video, audio and PDF")]
pub(crate) struct MediaFlags {
    /// Each value must be a whole video, audio or pdf. Adds its duration, size in pixels, codec, sample
    /// rate or pages as columns. Repeatable [default: as before in this dataset]
    #[arg(long, value_name = "KIND[:BLOB_COLUMN]", value_parser = parse_kind)]
    expect: Vec<(KindFlag, Option<String>)>,
    /// Leave out video and audio that is shorter than this, such as 2s
    #[arg(long, requires = "expect", value_name = "TIME", value_parser = parse_length)]
    min_duration: Option<Duration>,
    /// Leave out video and audio that is longer than this, such as 10m
    #[arg(long, requires = "expect", value_name = "TIME", value_parser = parse_length)]
    max_duration: Option<Duration>,
}

impl MediaFlags {
    /// The transforms for some of the job's BLOB `columns`. Others are taken by `images`.
    pub(crate) fn transforms(
        &self,
        columns: &[String],
        images: &Transforms,
    ) -> Result<Transforms, Exit> {
        let has_limits = self.min_duration.or(self.max_duration).is_some();
        if has_limits && self.expect.iter().all(|(kind, _)| *kind == KindFlag::Pdf) {
            return Err(Exit::usage(
                "a PDF has no duration; drop --min-duration and --max-duration",
            ));
        }
        let mut all = Transforms::new();
        for (kind, name) in &self.expect {
            let column = match (name, columns) {
                (Some(name), _) => {
                    columns.iter().find(|it| it.to_lowercase() == name.to_lowercase())
                }
                (None, [only]) => Some(only),
                (None, _) => None,
            };
            let column = column.ok_or_else(|| {
                let columns = columns.join(", ");
                Exit::usage(format!(
                    "give --expect KIND:COLUMN with one of the BLOB columns: {columns}"
                ))
            })?;
            if images.iter().chain(&all).any(|(taken, _)| taken == column) {
                return Err(Exit::usage(format!(
                    "`{column}` can hold only one kind of media; drop an --expect or the image flags"
                )));
            }
            all.push((column.clone(), self.transform(*kind)?));
        }
        Ok(all)
    }

    #[cfg(feature = "media")]
    fn transform(&self, kind: KindFlag) -> Result<Arc<dyn Transform>, Exit> {
        use blobflow::media::Media;

        let (least, most) =
            (self.min_duration.unwrap_or_default(), self.max_duration.unwrap_or(Duration::MAX));
        let media = match kind {
            KindFlag::Video => Media::video().duration(least..=most),
            KindFlag::Audio => Media::audio().duration(least..=most),
            KindFlag::Pdf => Ok(Media::pdf()),
        };
        Ok(Arc::new(media.map_err(Exit::usage)?))
    }

    #[cfg(not(feature = "media"))]
    fn transform(&self, _: KindFlag) -> Result<Arc<dyn Transform>, Exit> {
        Err(Exit::usage("this build cannot check media; build it with the feature `media`"))
    }
}

fn parse_kind(text: &str) -> Result<(KindFlag, Option<String>), &'static str> {
    let (kind, column) =
        text.split_once(':').map_or((text, None), |it| (it.0, Some(it.1.trim().into())));
    Ok((KindFlag::from_str(kind.trim(), true).map_err(|_| "use video, audio or pdf")?, column))
}

/// A bare number is seconds, as in the column of durations.
fn parse_length(text: &str) -> Result<Duration, humantime::DurationError> {
    let seconds = text.trim().parse().ok().and_then(|it| Duration::try_from_secs_f64(it).ok());
    seconds.map_or_else(|| humantime::parse_duration(text), Ok)
}
