//! The source that reads one snapshot as samples, and resumes at any row.

use std::time::{Duration, Instant};

use arrow_array::RecordBatch;
use blobflow_fetch::Transformer;
use blobflow_lists::ValueSet;
use blobflow_runtime::{Source, TaskContext, TaskError, async_trait};
use blobflow_shards::format::withdrawal;
use blobflow_shards::sample::key::KeyColumn;
use blobflow_shards::{ExportError, Sample};
use blobflow_table::{Bookmark, Reader as Holder, SnapshotMark, place_of};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use serde::{Deserialize, Serialize};

use super::Export;
use super::rows::Shape;
use crate::jobs::error::Error;
use crate::jobs::scan::choice::Choice;
use crate::jobs::scan::chosen::{ChosenRows, Cursor, Picked};
use crate::jobs::scan::view::{Version, Wanted};

/// How often it renews its hold on the snapshot.
const RENEW_EVERY: Duration = Duration::from_secs(30);

#[derive(Serialize, Deserialize)]
pub(super) enum Position {
    V1 { settings: String, mark: SnapshotMark, place: Place },
    V2 { settings: String, mark: SnapshotMark, place: Place, course: Course },
    V3 { start: Start<SnapshotMark>, progress: ExportProgress },
    V4 { start: Start, progress: ExportProgress },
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
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Start<Mark = Version> {
    settings: String,
    mark: Mark,
    /// The table's columns. One that is added later would give a shard rows of two shapes.
    columns: Vec<String>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct ExportProgress {
    bookmark: Bookmark,
    /// How many rows it has passed: of the dataset, or of the list of a shuffle.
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
            Self::V3 { start: Start { settings, mark, columns }, progress } => {
                return (Start { settings, mark: Version::Snapshot(mark), columns }, progress);
            }
            Self::V4 { start, progress } => return (start, progress),
        };
        let bookmark = Bookmark::Place(place.part, place.rows_in_part);
        let progress = ExportProgress { bookmark, rows: place.rows, course, is_complete: false };
        (Start { settings, mark: Version::Snapshot(mark), columns: columns.to_vec() }, progress)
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
        let (place, settings, columns, progress) = Default::default();
        let start = Start { settings, mark: Version::Snapshot(SnapshotMark::default()), columns };
        Self { export, place, start, progress, steps: stream::empty().boxed() }
    }
}

#[async_trait]
impl Source for Samples {
    type Item = Sample;
    type Position = Position;

    async fn open(&mut self, context: &TaskContext, at: Option<Position>) -> Result<(), TaskError> {
        let export = &self.export;
        let mut shape = Shape::new(export, export.open(None).await?, None)?;
        let columns = shape.view.own_columns();
        // A job that has read no row starts afresh, at the latest snapshot and with any settings.
        let saved = at.map(|at| at.into_parts(&columns));
        let is_empty_part = |(start, progress): &(Start, ExportProgress)| {
            export.choice.part.is_some() && progress.is_complete && start.settings == shape.settings
        };
        let earlier = saved.clone().filter(|it| it.1.rows > 0 || is_empty_part(it));
        if earlier.as_ref().is_some_and(|it| it.0.settings != shape.settings) {
            let reason = "this export began with another table, other columns, other rows or other image \
                          settings; repeat those, or export into a new folder";
            return Err(ExportError::Refused(reason.into()).into());
        }
        let (is_resumed, wanted) = (earlier.is_some(), shape.view.version.clone());
        // But another part of its split may have read some.
        let begun = if export.choice.part.is_some() { &saved } else { &earlier };
        let first = export
            .first_version
            .get_or_init(|| begun.as_ref().map_or(&wanted, |it| &it.0.mark).clone());
        let new = || {
            (
                Start {
                    settings: shape.settings.clone(),
                    mark: first.clone(),
                    columns: columns.clone(),
                },
                ExportProgress::default(),
            )
        };
        (self.start, self.progress) = earlier.unwrap_or_else(new);
        if is_resumed && !matches!(export.version, Wanted::Latest) && self.start.mark != wanted {
            return Err(Error::OtherRows.into());
        }
        if self.start.mark != wanted || self.start.columns != columns {
            shape = Shape::new(
                export,
                export.open(Some(&self.start.mark)).await?,
                Some(&self.start.columns),
            )?;
        }
        self.place = place_of(context.state_dir());
        if export.choice.part.is_some() {
            self.place = format!("{} ({})", self.place, context.node());
        }
        let (snapshot, progress) = (self.start.mark.snapshot(), self.progress.clone());
        let latest = shape.view.table().map_or(0, |table| table.latest);
        context.counter("latest_snapshot").set(latest.cast_unsigned());
        context.counter("snapshot").set(snapshot.cast_unsigned());
        let is_first_part = export.choice.part.as_ref().is_none_or(|part| part.range.start == 0.0);
        if is_resumed && self.start.mark != wanted && is_first_part {
            match shape.view.table() {
                Some(_) => tracing::warn!(
                    "this folder holds snapshot {snapshot}, and the table has moved on to snapshot \
                     {latest}; export into a new folder for the newer rows"
                ),
                None => {
                    tracing::warn!("the source has new shards; export into a new folder for those")
                }
            }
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
            rows: None,
            transformer: Transformer::new(shape.export.memory, context),
            shape,
            context: context.clone(),
            place: self.place.clone(),
            checked: (progress.rows > 0).then_some(snapshot),
            renewed: None,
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
        Position::V4 { start: self.start.clone(), progress: self.progress.clone() }
    }

    async fn committed(&mut self, position: Position) -> Result<(), TaskError> {
        if let Some(table) =
            self.export.dataset.table().filter(|_| position.into_parts(&[]).1.is_complete)
        {
            // If this fails, the hold lapses.
            let _ = table.hold(Holder::Export, &self.place, None).await;
        }
        Ok(())
    }
}

struct Reader {
    shape: Shape,
    transformer: Transformer,
    context: TaskContext,
    place: String,
    /// They are opened at the first step, since a shuffle takes long to list.
    rows: Option<ChosenRows>,
    /// The snapshot whose keys have been checked.
    checked: Option<i64>,
    /// When it last renewed its hold.
    renewed: Option<Instant>,
    keys: Option<KeyColumn>,
    progress: ExportProgress,
}

impl Reader {
    async fn step(&mut self) -> Result<Option<Vec<Sample>>, TaskError> {
        if self.progress.is_complete {
            return Ok(None);
        }
        loop {
            let mut rows = match self.rows.take() {
                Some(rows) => rows,
                None => self.open().await?,
            };
            match (self.try_step(&mut rows).await, self.shape.view.table()) {
                (Err(_), Some(table)) if table.scan.has_expired(rows.snapshot).await => {}
                (step, _) => {
                    self.rows = Some(rows);
                    return step;
                }
            }
        }
    }

    /// Opens the rows where the last step ended.
    async fn open(&mut self) -> Result<ChosenRows, TaskError> {
        let first = self.shape.view.version.snapshot();
        if self.renewed.is_none() {
            self.renew_hold(first).await;
        }
        let cursor = Cursor {
            bookmark: self.progress.bookmark.clone(),
            passed: self.progress.rows,
            given: 0,
        };
        let rows = self.shape.chosen(&self.shape.export.choice, cursor, &self.context).await?;
        if rows.snapshot != first {
            if !matches!(self.shape.export.version, Wanted::Latest) {
                return Err(self.shape.view.explain(Error::OtherRows).await.into());
            }
            let now = rows.snapshot;
            tracing::warn!("snapshot {first} has expired, so the rest is read from snapshot {now}");
            self.renew_hold(now).await;
        }
        self.context.counter("rows_total").gauge().set(rows.total_rows);
        Ok(rows)
    }

    async fn try_step(
        &mut self,
        chosen: &mut ChosenRows,
    ) -> Result<Option<Vec<Sample>>, TaskError> {
        if self.checked != Some(chosen.snapshot) {
            self.check_keys().await?;
            self.checked = Some(chosen.snapshot);
        }
        if self.renewed.is_none_or(|then| then.elapsed() > RENEW_EVERY) {
            self.renew_hold(chosen.snapshot).await;
        }
        let most = self
            .shape
            .export
            .limit
            .unwrap_or(u64::MAX)
            .saturating_sub(self.progress.course.samples);
        let cut = |rows: &RecordBatch| self.shape.rows_in_step(rows, most);
        let Some(Picked { rows, numbers, names, .. }) = chosen.next(cut).await? else {
            self.progress.is_complete = true;
            return Ok(Some(Vec::new()));
        };
        if most == 0 {
            return Ok(None);
        }
        let mut samples =
            self.shape.samples(&rows, &numbers, &mut self.keys, &self.transformer).await?;
        if let Some(names) = names {
            withdrawal::name_rows(
                &mut samples,
                names.into_iter(),
                self.shape.view.version.snapshot(),
            )?;
        }
        let skipped = samples.iter().filter(|sample| sample.is_skipped()).count();
        (self.progress.bookmark, self.progress.rows) =
            (chosen.cursor.bookmark.clone(), chosen.cursor.passed);
        self.progress.course.samples += (samples.len() - skipped) as u64;
        self.context.counter("rows_read").gauge().set(self.progress.rows);
        self.context.counter("rows").add((samples.len() - skipped) as u64);
        self.context.counter("skipped").add(skipped as u64);
        samples.retain(|sample| self.shape.export.keeps_skipped || !sample.is_skipped());
        Ok(Some(samples))
    }

    async fn renew_hold(&mut self, snapshot: i64) {
        let table = self.shape.view.table().filter(|it| !it.is_tagged).map(|it| it.scan.address());
        // A reader may lack the right to write. It can do without the hold.
        if let Some(table) = table
            && let Err(error) = table.hold(Holder::Export, &self.place, Some(snapshot)).await
        {
            tracing::debug!(%error, "expiry will not wait for this export");
        }
        self.renewed = Some(Instant::now());
    }

    /// Refuses an empty, overlong or repeated key, before anything is written.
    async fn check_keys(&mut self) -> Result<(), TaskError> {
        let Some(keys) = self.shape.key_column() else { return Ok(()) };
        let (folder, stop) = (self.context.spill_dir().into(), self.context.token().clone());
        let mut keys =
            keys.refusing_repeats(ValueSet::new(self.shape.export.memory / 4, folder, stop));
        let choice = Choice { shuffle: None, ..self.shape.export.choice.clone() };
        let mut chosen = self.shape.chosen(&choice, Cursor::default(), &self.context).await?;
        while let Some(picked) = chosen.next(RecordBatch::num_rows).await? {
            let values = self.shape.keys_of(&picked.rows)?;
            keys = self.context.blocking(move || keys.keys(&values).map(|_| keys)).await??;
        }
        Ok(())
    }
}
