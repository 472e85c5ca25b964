//! One snapshot's samples, from any row on.

use std::sync::Arc;

use arrow_array::RecordBatch;
use blobflow_runtime::{Source, TaskContext, TaskError, async_trait};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use paimon::DataSplit;
use serde::{Deserialize, Serialize};

use super::rows::Shape;
use super::{ExportError, Sample};
use crate::lookup::ReadError;
use crate::lookup::scan::{Chunk, Mark};

#[derive(Serialize, Deserialize)]
pub(super) enum Position {
    V1 { settings: String, mark: Mark, place: Place },
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Place {
    part: usize,
    rows_in_part: usize,
    rows: u64,
}

pub(super) struct Samples {
    shape: Arc<Shape>,
    mark: Mark,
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
            // With nothing read yet, there is nothing to be consistent with.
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
        // Progress is judged by these, whatever their unit.
        let rows = parts.iter().map(|part| part.merged_row_count().unwrap_or(part.row_count()));
        context.counter("bytes_total").set(rows.sum::<i64>().cast_unsigned());
        context.counter("bytes_skipped").set(self.place.rows);
        context.counter("earlier.rows").set(self.place.rows);
        let (shape, context, place) = (self.shape.clone(), context.clone(), self.place);
        let reader = Reader { shape, context, parts, place, chunks: None, rest: None, to_skip: 0 };
        let steps = stream::try_unfold(reader, |mut reader| async move {
            Ok(reader.step().await?.map(|samples| ((samples, reader.place), reader)))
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
    parts: Vec<DataSplit>,
    place: Place,
    chunks: Option<BoxStream<'static, Result<Chunk, ReadError>>>,
    /// Rows that are read and not yet sent.
    rest: Option<RecordBatch>,
    /// Rows of this part that an earlier run sent.
    to_skip: usize,
}

impl Reader {
    async fn step(&mut self) -> Result<Option<Vec<Sample>>, TaskError> {
        if self.place.rows == 0 {
            self.shape.check_keys(&self.parts).await?;
        }
        let Some(rows) = self.rows().await? else { return Ok(None) };
        let (samples, count) = self.shape.samples(&rows, self.place.rows).await?;
        self.rest = Some(rows.slice(count, rows.num_rows() - count));
        self.place.rows_in_part += count;
        self.place.rows += count as u64;
        self.context.counter("bytes_read").set(self.place.rows);
        self.context.counter("rows").add(samples.len() as u64);
        self.context.counter("skipped").add((count - samples.len()) as u64);
        Ok(Some(samples))
    }

    async fn rows(&mut self) -> Result<Option<RecordBatch>, ReadError> {
        loop {
            if let Some(rows) = self.rest.take().filter(|rows| rows.num_rows() > 0) {
                return Ok(Some(rows));
            }
            let Some(part) = self.parts.get(self.place.part) else { return Ok(None) };
            let chunks = match &mut self.chunks {
                Some(chunks) => chunks,
                none => {
                    self.to_skip = self.place.rows_in_part;
                    none.insert(self.shape.scan.read(part)?)
                }
            };
            if let Some((rows, _)) = chunks.try_next().await? {
                let skipped = self.to_skip.min(rows.num_rows());
                self.to_skip -= skipped;
                self.rest = Some(rows.slice(skipped, rows.num_rows() - skipped));
            } else {
                self.chunks = None;
                self.place = Place { part: self.place.part + 1, rows_in_part: 0, ..self.place };
            }
        }
    }
}
