//! The source that reads one snapshot as samples, and resumes at any row.

use std::time::{Duration, Instant};

use arrow_array::{BooleanArray, RecordBatch};
use arrow_select::filter::filter_record_batch;
use blobflow_blob::takedown::Digest;
use blobflow_fetch::Transformer;
use blobflow_lists::ValueSet;
use blobflow_runtime::{Source, TaskContext, TaskError, async_trait};
use blobflow_shards::format::withdrawal;
use blobflow_shards::sample::key::KeyColumn;
use blobflow_shards::{ExportError, Sample};
use blobflow_table::{Bookmark, ErasedRows, SnapshotMark, Walk, place_of};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use serde::{Deserialize, Serialize};

use super::Export;
use super::rows::Shape;

/// How often it renews its hold on the snapshot, and looks for new takedowns.
const LOOK_EVERY: Duration = Duration::from_secs(30);

#[derive(Serialize, Deserialize)]
pub(super) enum Position {
    V1 { settings: String, mark: SnapshotMark, place: Place },
    V2 { settings: String, mark: SnapshotMark, place: Place, course: Course },
    V3 { start: Start, progress: ExportProgress },
}

#[derive(Clone, Copy, Serialize, Deserialize)]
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

/// What an export keeps to from its first row on.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Start {
    settings: String,
    mark: SnapshotMark,
    /// The table's columns. One that is added later would give a shard rows of two shapes.
    columns: Vec<String>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct ExportProgress {
    bookmark: Bookmark,
    rows: u64,
    course: Course,
    /// Whether it has read the last row. A limit ends a run before that.
    is_complete: bool,
}

impl Position {
    /// Early versions are taken to have begun with `columns`.
    fn into_parts(self, columns: &[String]) -> (Start, ExportProgress) {
        let (settings, mark, place, course) = match self {
            Self::V1 { settings, mark, place } => {
                (settings, mark, place, Course { samples: place.rows, keeps_zero_fraction: true })
            }
            Self::V2 { settings, mark, place, course } => (settings, mark, place, course),
            Self::V3 { start, progress } => return (start, progress),
        };
        let bookmark = Bookmark::Place(place.part, place.rows_in_part);
        let progress = ExportProgress { bookmark, rows: place.rows, course, is_complete: false };
        (Start { settings, mark, columns: columns.to_vec() }, progress)
    }
}

type Step = (Vec<Sample>, ExportProgress);

pub(super) struct Samples {
    export: Export,
    /// Where the job's state is, which names its hold on the snapshot.
    place: String,
    start: Start,
    progress: ExportProgress,
    /// Keeps a read alive when the future of `next` is dropped.
    steps: BoxStream<'static, Result<Step, TaskError>>,
}

impl Samples {
    pub(super) fn new(export: Export) -> Self {
        let (place, start, progress) = Default::default();
        Self { export, place, start, progress, steps: stream::empty().boxed() }
    }
}

#[async_trait]
impl Source for Samples {
    type Item = Sample;
    type Position = Position;

    async fn open(&mut self, context: &TaskContext, at: Option<Position>) -> Result<(), TaskError> {
        let (mut shape, mut erased) = Shape::new(&self.export, None).await?;
        let latest = shape.scan.latest().await?;
        let fields = shape.scan.definition().fields();
        let columns: Vec<_> = fields.iter().map(|field| field.name().to_owned()).collect();
        (self.start, self.progress) = match at.map(|at| at.into_parts(&columns)) {
            // A job that has read no row starts afresh, at the latest snapshot and with any
            // settings.
            Some((start, progress)) if progress.rows > 0 => {
                if start.settings != shape.settings {
                    let reason = "this export began with another table, other columns or other image settings; \
                                  repeat those, or export into a new folder";
                    return Err(ExportError::Refused(reason.into()).into());
                }
                shape.scan.check_history(&start.mark).await?;
                if start.columns != columns {
                    (shape, erased) = Shape::new(&self.export, Some(&start.columns)).await?;
                }
                (start, progress)
            }
            _ => {
                let (settings, mark) = (shape.settings.clone(), latest.clone());
                (Start { settings, mark, columns }, ExportProgress::default())
            }
        };
        self.place = place_of(context.state_dir());
        let (mark, progress) = (self.start.mark.clone(), self.progress.clone());
        context.counter("latest_snapshot").set(latest.id.cast_unsigned());
        context.counter("snapshot").set(mark.id.cast_unsigned());
        if latest.id > mark.id {
            tracing::warn!(
                "this folder holds snapshot {}, and the table has moved on to snapshot {}; export \
                 into a new folder for the newer rows",
                mark.id,
                latest.id
            );
        }
        context.counter("rows_skipped").gauge().set(progress.rows);
        context.counter("earlier.rows").set(progress.rows);
        if progress.is_complete {
            self.steps = stream::empty().boxed();
            return Ok(());
        }
        let mut keys = shape.key_column();
        keys.iter_mut().for_each(|it| it.keeps_zero_fraction = progress.course.keeps_zero_fraction);
        let reader = Reader {
            walk: Walk::open(&shape.scan, &mark, progress.bookmark.clone()).await?,
            transformer: Transformer::new(shape.export.memory, context),
            shape,
            context: context.clone(),
            place: self.place.clone(),
            checked: (progress.rows > 0).then_some(mark.id),
            looked: None,
            mark,
            erased,
            keys,
            progress,
        };
        let steps = stream::try_unfold(reader, |mut reader| async move {
            Ok(reader.step().await?.map(|samples| ((samples, reader.progress.clone()), reader)))
        });
        self.steps = steps.boxed();
        Ok(())
    }

    async fn next(&mut self) -> Result<Option<Vec<Sample>>, TaskError> {
        let Some((samples, progress)) = self.steps.try_next().await? else { return Ok(None) };
        self.progress = progress;
        Ok(Some(samples))
    }

    fn resumes_when_dropped(&self) -> bool {
        true
    }

    fn position(&self) -> Position {
        Position::V3 { start: self.start.clone(), progress: self.progress.clone() }
    }

    async fn committed(&mut self, position: Position) -> Result<(), TaskError> {
        if position.into_parts(&[]).1.is_complete {
            // If this fails, the hold lapses.
            let _ = self.export.table.hold_for_export(&self.place, None).await;
        }
        Ok(())
    }
}

struct Reader {
    shape: Shape,
    transformer: Transformer,
    context: TaskContext,
    place: String,
    mark: SnapshotMark,
    walk: Walk,
    erased: ErasedRows,
    /// The snapshot whose keys have been checked.
    checked: Option<i64>,
    /// When it last renewed its hold.
    looked: Option<Instant>,
    keys: Option<KeyColumn>,
    progress: ExportProgress,
}

impl Reader {
    async fn step(&mut self) -> Result<Option<Vec<Sample>>, TaskError> {
        loop {
            let error = match self.try_step().await {
                Err(error) => error,
                step => return step,
            };
            if !self.shape.scan.has_expired(self.walk.snapshot).await {
                return Err(error);
            }
            let bookmark = self.walk.bookmark().clone();
            self.walk = Walk::open(&self.shape.scan, &self.mark, bookmark).await?;
        }
    }

    async fn try_step(&mut self) -> Result<Option<Vec<Sample>>, TaskError> {
        if self.progress.is_complete {
            return Ok(None);
        }
        if self.checked != Some(self.walk.snapshot) {
            self.check_keys().await?;
            (self.checked, self.looked) = (Some(self.walk.snapshot), None);
            if self.walk.snapshot != self.mark.id {
                let (first, now) = (self.mark.id, self.walk.snapshot);
                tracing::warn!(
                    "snapshot {first} has expired, so the rest is read from snapshot {now}"
                );
            }
        }
        if self.looked.is_none_or(|then| then.elapsed() > LOOK_EVERY) {
            self.look_at_table().await?;
        }
        let Some(rows) = self.walk.peek().await? else {
            self.progress.is_complete = true;
            return Ok(Some(Vec::new()));
        };
        let ExportProgress { rows: number, course, .. } = self.progress;
        let most = self.shape.export.limit.unwrap_or(u64::MAX).saturating_sub(course.samples);
        if most == 0 {
            return Ok(None);
        }
        let (chosen, names) = self.choose(&self.walk, &rows)?;
        let (mut samples, count) = self
            .shape
            .samples(&rows, &chosen, number, most, &mut self.keys, &self.transformer)
            .await?;
        if let Some(names) = names {
            let names = (0..count).filter(|row| chosen.value(*row)).map(|row| names[row]);
            withdrawal::name_rows(&mut samples, names, self.mark.id)?;
        }
        self.walk.advance(&rows.slice(0, count))?;
        let skipped = samples.iter().filter(|sample| sample.is_skipped()).count();
        self.progress.bookmark = self.walk.bookmark().clone();
        self.progress.rows += count as u64;
        self.progress.course.samples += (samples.len() - skipped) as u64;
        self.context.counter("rows_read").gauge().set(self.progress.rows);
        self.context.counter("rows").add((samples.len() - skipped) as u64);
        self.context.counter("skipped").add(skipped as u64);
        samples.retain(|sample| self.shape.export.keeps_skipped || !sample.is_skipped());
        Ok(Some(samples))
    }

    async fn look_at_table(&mut self) -> Result<(), TaskError> {
        let table = self.shape.scan.address();
        // A reader may lack the right to write. It can do without the hold.
        if let Err(error) = table.hold_for_export(&self.place, Some(self.walk.snapshot)).await {
            tracing::debug!(%error, "expiry will not wait for this export");
        }
        if let Some(newer) = table.newer_takedowns(&self.erased.takedowns).await? {
            self.erased.takedowns = newer;
        }
        self.context.counter("rows_total").gauge().set(self.walk.total_rows);
        self.looked = Some(Instant::now());
        Ok(())
    }

    /// Which of the rows that `walk` gave are exported, and what takedowns call each row.
    fn choose(
        &self,
        walk: &Walk,
        rows: &RecordBatch,
    ) -> Result<(BooleanArray, Option<Vec<Digest>>), TaskError> {
        let (names, mut erased) = (walk.identify(rows)?, self.erased.among(rows)?);
        for (erased, name) in erased.iter_mut().zip(names.iter().flatten()) {
            *erased |= self.erased.takedowns.has_row(*name, self.mark.id);
        }
        let matches = self.shape.matches(rows)?;
        let chosen = erased.iter().enumerate().map(|(row, erased)| !erased && matches.value(row));
        Ok((chosen.collect::<Vec<_>>().into(), names))
    }

    /// Refuses an empty, overlong or repeated key, before anything is written.
    async fn check_keys(&mut self) -> Result<(), TaskError> {
        let Some(keys) = self.shape.key_column() else { return Ok(()) };
        let (folder, stop) = (self.context.spill_dir().into(), self.context.token().clone());
        let mut keys =
            keys.refusing_repeats(ValueSet::new(self.shape.export.memory / 4, folder, stop));
        let mut walk = Walk::open(&self.shape.scan, &self.mark, Bookmark::Start).await?;
        while let Some(rows) = walk.peek().await? {
            let chosen = filter_record_batch(&rows, &self.choose(&walk, &rows)?.0)?;
            let values = self.shape.keys_of(&chosen)?;
            keys = self.context.blocking(move || keys.keys(&values).map(|_| keys)).await??;
            walk.advance(&rows)?;
        }
        Ok(())
    }
}
