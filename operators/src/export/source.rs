//! The source that reads one snapshot as samples, and resumes at any row.

use std::sync::Arc;

use blobflow_runtime::{Source, TaskContext, TaskError, async_trait};
use blobflow_table::{Cursor, SnapshotMark};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use paimon::DataSplit;
use serde::{Deserialize, Serialize};

use super::key::KeyColumn;
use super::rows::Shape;
use super::{ExportError, Sample};

#[derive(Serialize, Deserialize)]
pub(super) enum Position {
    V1 { settings: String, mark: SnapshotMark, place: Place },
    V2 { settings: String, mark: SnapshotMark, place: Place, course: Course },
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Place {
    part: usize,
    rows_in_part: usize,
    rows: u64,
}

/// What a position has held since version 2.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Course {
    /// The samples so far, for the limit.
    samples: u64,
    /// Whether the export began under version 1, whose rule for keys it must keep to.
    keeps_zero_fraction: bool,
}

impl Position {
    fn into_parts(self) -> (String, SnapshotMark, Place, Course) {
        match self {
            Self::V1 { settings, mark, place } => {
                (settings, mark, place, Course { samples: place.rows, keeps_zero_fraction: true })
            }
            Self::V2 { settings, mark, place, course } => (settings, mark, place, course),
        }
    }
}

type Step = (Vec<Sample>, Place, Course);

pub(super) struct Samples {
    shape: Arc<Shape>,
    mark: SnapshotMark,
    place: Place,
    course: Course,
    /// Keeps a read alive when the future of `next` is dropped.
    steps: BoxStream<'static, Result<Step, TaskError>>,
}

impl Samples {
    pub(super) fn new(shape: Shape) -> Self {
        let (mark, place, course) = Default::default();
        Self { shape: Arc::new(shape), mark, place, course, steps: stream::empty().boxed() }
    }
}

#[async_trait]
impl Source for Samples {
    type Item = Sample;
    type Position = Position;

    async fn open(&mut self, context: &TaskContext, at: Option<Position>) -> Result<(), TaskError> {
        let scan = &self.shape.scan;
        let latest = scan.latest().await?;
        (self.mark, self.place, self.course) = match at.map(Position::into_parts) {
            // A job that has read no row starts afresh, at the latest snapshot and with any
            // settings.
            Some((settings, mark, place, course)) if place.rows > 0 => {
                if settings != self.shape.settings {
                    let reason = "this export began with another table or other columns; \
                                  repeat those, or export into a new folder";
                    return Err(ExportError::Refused(reason.into()).into());
                }
                scan.check_history(&mark).await?;
                (mark, place, course)
            }
            _ => (latest.clone(), Place::default(), Course::default()),
        };
        context.counter("latest_snapshot").set(latest.id.cast_unsigned());
        if latest.id > self.mark.id {
            tracing::warn!(
                "this folder holds snapshot {}, and the table has moved on to snapshot {}; export \
                 into a new folder for the newer rows",
                self.mark.id,
                latest.id
            );
        }
        let parts = scan.plan_whole(self.mark.id).await?;
        context.counter("snapshot").set(self.mark.id.cast_unsigned());
        // The progress bar needs only the ratio of the `bytes_` counters, so here they count rows.
        let rows = parts.iter().map(|part| part.merged_row_count().unwrap_or(part.row_count()));
        context.counter("bytes_total").set(rows.sum::<i64>().cast_unsigned());
        context.counter("bytes_skipped").set(self.place.rows);
        context.counter("earlier.rows").set(self.place.rows);
        let (shape, context, rows) = (self.shape.clone(), context.clone(), self.place.rows);
        let unchecked = (rows == 0).then(|| parts.clone());
        let cursor = Cursor::new(scan, parts, (self.place.part, self.place.rows_in_part));
        let (course, mut keys) = (self.course, shape.key_column());
        keys.iter_mut().for_each(|keys| keys.keeps_zero_fraction = course.keeps_zero_fraction);
        let reader = Reader { shape, context, unchecked, keys, cursor, rows, course };
        let steps = stream::try_unfold(reader, |mut reader| async move {
            Ok(reader.step().await?.map(|step| (step, reader)))
        });
        self.steps = steps.boxed();
        Ok(())
    }

    async fn next(&mut self) -> Result<Option<Vec<Sample>>, TaskError> {
        let Some((samples, place, course)) = self.steps.try_next().await? else { return Ok(None) };
        (self.place, self.course) = (place, course);
        Ok(Some(samples))
    }

    fn position(&self) -> Position {
        let (settings, mark) = (self.shape.settings.clone(), self.mark.clone());
        Position::V2 { settings, mark, place: self.place, course: self.course }
    }
}

struct Reader {
    shape: Arc<Shape>,
    context: TaskContext,
    /// The parts whose keys are still to be checked.
    unchecked: Option<Vec<DataSplit>>,
    keys: Option<KeyColumn>,
    cursor: Cursor,
    rows: u64,
    course: Course,
}

impl Reader {
    async fn step(&mut self) -> Result<Option<Step>, TaskError> {
        if let Some(parts) = self.unchecked.take() {
            self.shape.check_keys(&parts).await?;
        }
        let most = self.shape.limit.unwrap_or(u64::MAX).saturating_sub(self.course.samples);
        let Some((rows, _)) = self.cursor.peek().await?.filter(|_| most > 0) else {
            return Ok(None);
        };
        let (mut samples, count) =
            self.shape.samples(&rows, self.rows, most, &mut self.keys).await?;
        self.cursor.advance(count);
        self.rows += count as u64;
        self.context.counter("bytes_read").set(self.rows);
        let skipped = samples.iter().filter(|sample| sample.is_skipped()).count();
        self.course.samples += (samples.len() - skipped) as u64;
        self.context.counter("rows").add((samples.len() - skipped) as u64);
        self.context.counter("skipped").add(skipped as u64);
        samples.retain(|sample| self.shape.keeps_skipped || !sample.is_skipped());
        let (part, rows_in_part) = self.cursor.place();
        Ok(Some((samples, Place { part, rows_in_part, rows: self.rows }, self.course)))
    }
}
