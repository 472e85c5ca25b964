//! The source that reads one snapshot as samples, and resumes at any row.

use std::sync::Arc;

use blobflow_runtime::{Source, TaskContext, TaskError, async_trait};
use blobflow_table::{Cursor, SnapshotMark};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use paimon::DataSplit;
use serde::{Deserialize, Serialize};

use super::rows::Shape;
use super::{ExportError, Sample};

#[derive(Serialize, Deserialize)]
pub(super) enum Position {
    V1 { settings: String, mark: SnapshotMark, place: Place },
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Place {
    part: usize,
    rows_in_part: usize,
    rows: u64,
}

pub(super) struct Samples {
    shape: Arc<Shape>,
    mark: SnapshotMark,
    place: Place,
    /// Keeps a read alive when the future of `next` is dropped.
    steps: BoxStream<'static, Result<(Vec<Sample>, Place), TaskError>>,
}

impl Samples {
    pub(super) fn new(shape: Shape) -> Self {
        let (mark, place) = Default::default();
        Self { shape: Arc::new(shape), mark, place, steps: stream::empty().boxed() }
    }
}

#[async_trait]
impl Source for Samples {
    type Item = Sample;
    type Position = Position;

    async fn open(&mut self, context: &TaskContext, at: Option<Position>) -> Result<(), TaskError> {
        let scan = &self.shape.scan;
        (self.mark, self.place) = match at {
            // A job that has read no row starts afresh, at the latest snapshot and with any
            // settings.
            Some(Position::V1 { settings, mark, place }) if place.rows > 0 => {
                if settings != self.shape.settings {
                    let reason = "this export began with another table or other columns; \
                                  repeat those, or export into a new folder";
                    return Err(ExportError::Refused(reason.into()).into());
                }
                scan.check_history(&mark).await?;
                (mark, place)
            }
            _ => (scan.latest().await?, Place::default()),
        };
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
        let reader = Reader { shape, context, unchecked, cursor, rows };
        let steps = stream::try_unfold(reader, |mut reader| async move {
            Ok(reader.step().await?.map(|step| (step, reader)))
        });
        self.steps = steps.boxed();
        Ok(())
    }

    async fn next(&mut self) -> Result<Option<Vec<Sample>>, TaskError> {
        let Some((samples, place)) = self.steps.try_next().await? else { return Ok(None) };
        self.place = place;
        Ok(Some(samples))
    }

    fn position(&self) -> Position {
        let (settings, mark) = (self.shape.settings.clone(), self.mark.clone());
        Position::V1 { settings, mark, place: self.place }
    }
}

struct Reader {
    shape: Arc<Shape>,
    context: TaskContext,
    /// The parts whose keys are still to be checked.
    unchecked: Option<Vec<DataSplit>>,
    cursor: Cursor,
    rows: u64,
}

impl Reader {
    async fn step(&mut self) -> Result<Option<(Vec<Sample>, Place)>, TaskError> {
        if let Some(parts) = self.unchecked.take() {
            self.shape.check_keys(&parts).await?;
        }
        let Some((rows, _)) = self.cursor.peek().await? else { return Ok(None) };
        let (samples, count) = self.shape.samples(&rows, self.rows).await?;
        self.cursor.advance(count);
        self.rows += count as u64;
        self.context.counter("bytes_read").set(self.rows);
        self.context.counter("rows").add(samples.len() as u64);
        self.context.counter("skipped").add((count - samples.len()) as u64);
        let (part, rows_in_part) = self.cursor.place();
        Ok(Some((samples, Place { part, rows_in_part, rows: self.rows })))
    }
}
