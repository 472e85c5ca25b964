//! Finds the units that an edit changes, and writes and commits their new files.

use std::collections::HashSet;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use blobflow_runtime::{BoxError, ahead};
use futures::future::{BoxFuture, join_all};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use paimon::DataSplit;
use paimon::spec::{CommitKind, GlobalIndexMeta};

use super::plan::{Applied, EditPlan};
use super::{Addition, Edit};
use crate::base::parts::{self, row_ids, row_ids_of_part};
use crate::base::{batch_size, deletions};
use crate::metadata::snapshots::{self, despite_expiry};
use crate::upkeep::OnProgress;
use crate::upkeep::rewrite::{KeyMerge, plan_latest, size_of};
use crate::{CommittingJob, Compact, ReadError, Replacement, Rewriter, Table, TableScan};

/// Finished work is committed this often, so that a kill wastes little.
const COMMIT_EVERY: Duration = Duration::from_secs(10);
const BATCHES_AHEAD: usize = 2;

/// Applies [`Edit`]s to a table.
#[derive(Clone, Debug)]
pub struct Editor(pub(super) Table);

/// What an edit did.
#[derive(Clone, Copy, Debug, Default)]
pub struct Edited {
    /// The rows that it changed or deleted. In a primary-key table old versions count too.
    pub rows: u64,
    /// The rows of the files that it wrote for that.
    pub rows_written: u64,
    /// Their size.
    pub bytes_written: u64,
    /// Its last snapshot, if it made one.
    pub snapshot: Option<i64>,
}

/// The units that an edit has yet to look at.
#[derive(Default)]
struct Remaining {
    /// The rows of an append table that were overtaken. `None` before the first pass.
    row_ids: Option<Vec<Range<i64>>>,
    /// A primary-key table's files that need no edit.
    settled: HashSet<String>,
}

/// A unit's new files, which are not committed yet.
struct Staged<'a> {
    unit: &'a DataSplit,
    replacement: Replacement,
    changed: u64,
}

impl Editor {
    /// Edits the table at `address`.
    pub fn new(address: &Table) -> Self {
        Self(address.clone())
    }

    /// Merges a primary-key table's overlapping files if they are large, since each of a series of
    /// edits would write them all again.
    pub async fn prepare_for_many(&self) -> Result<(), ReadError> {
        let scan = TableScan::open(&self.0).await?;
        if !scan.has_primary_key() {
            return Ok(());
        }
        let parts = plan_latest(&scan).await?;
        let files = parts.iter().flat_map(DataSplit::data_files).filter(|file| file.level == 0);
        if files.map(|it| it.file_size).sum::<i64>()
            < scan.definition().core_options().target_file_size()
        {
            return Ok(());
        }
        match Compact::new(self.0.clone()).run(|_, _| {}).await {
            Ok(_) | Err(ReadError::Invalid(_)) => Ok(()),
            Err(error) => Err(error),
        }
    }

    /// Counts the current rows that `edit` would change, and changes nothing.
    pub fn count<'a>(
        &'a self,
        edit: &'a Edit,
        progress: OnProgress<'a>,
    ) -> BoxFuture<'a, Result<u64, ReadError>> {
        Box::pin(async move {
            let scan = TableScan::open(&self.0).await?;
            let plan = Arc::new(EditPlan::new(&scan, edit.clone())?);
            let count = || async {
                let (parts, mut done, mut changed) = (plan_latest(&scan).await?, 0, 0);
                let total = parts::rows_in(&parts);
                for part in &parts {
                    let mut batches = applied(&plan, part, true);
                    while let Some(batch) = batches.try_next().await? {
                        done += batch.rows.num_rows() as u64;
                        changed += batch.changed.len() as u64;
                        progress(done.min(total), total);
                    }
                }
                Ok(changed)
            };
            despite_expiry(scan.table(), count).await
        })
    }

    /// Applies `edit` to every row that the table has now. `progress` gets the rows done and their
    /// total. It starts again without limit, since each time another writer has committed.
    pub fn run<'a>(
        &'a self,
        edit: &'a Edit,
        progress: OnProgress<'a>,
    ) -> BoxFuture<'a, Result<Edited, ReadError>> {
        Box::pin(async move {
            let (mut remaining, mut done) = (Remaining::default(), Edited::default());
            loop {
                let started = Instant::now();
                let mut pass = Pass::open(&self.0, edit).await?;
                let is_complete = pass.run(&mut remaining, &mut done, progress).await;
                pass.rewriter.close().await;
                if is_complete? {
                    return Ok(done);
                }
                let longest = started.elapsed().min(COMMIT_EVERY);
                tokio::time::sleep(longest.mul_f64(fastrand::f64())).await;
            }
        })
    }

    /// Applies `edit` in one commit of a `job`, which `review` may refuse once the edit has seen its
    /// rows. Gives `None`, and changes nothing, if another writer came between.
    pub fn try_at_once<'a>(
        &'a self,
        edit: &'a Edit,
        job: CommittingJob,
        review: &'a (dyn Fn() -> Result<(), BoxError> + Send + Sync),
    ) -> BoxFuture<'a, Result<Option<Edited>, ReadError>> {
        Box::pin(async move {
            let (mut pass, mut done) = (Pass::open(&self.0, edit).await?, Edited::default());
            pass.rewriter.job = Some(job);
            let work = async {
                let (units, mut staged) = (pass.units(&Remaining::default()).await?, Vec::new());
                for some in batch_size::handfuls(pass.plan.scan.schema(), &units, |unit| [unit]) {
                    if !pass.stage_all(some, &mut staged).await?.is_empty() {
                        return Ok(false);
                    }
                }
                review().map_err(ReadError::Edit)?;
                let overtaken = pass.commit(staged, &mut Remaining::default(), &mut done).await?;
                Ok(overtaken.is_empty() && !pass.rewriter.has_lost_a_commit().await?)
            };
            let went_in: Result<_, ReadError> = work.await;
            pass.rewriter.close().await;
            Ok(went_in?.then_some(done))
        })
    }
}

/// A part's batches after the edit, which runs on all cores. With `is_merged` it is no single file of
/// a primary-key table.
fn applied(
    plan: &Arc<EditPlan>,
    part: &DataSplit,
    is_merged: bool,
) -> BoxStream<'static, Result<Applied, ReadError>> {
    let (batches, plan) = (ahead(plan.scan.read_stored(part), BATCHES_AHEAD), plan.clone());
    let apply = move |mut stored: crate::StoredRows| {
        stored.are_current.iter_mut().for_each(|it| *it &= is_merged);
        let plan = plan.clone();
        let applying = tokio::task::spawn_blocking(move || plan.apply(&stored));
        async { applying.await.map_err(|panic| ReadError::Edit(panic.into()))? }
    };
    let cores = std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
    batches.map_ok(apply).try_buffered(cores.min(8)).boxed()
}

/// One look at the latest snapshot.
struct Pass {
    rewriter: Rewriter,
    plan: Arc<EditPlan>,
    /// The global indexes on the columns that the edit sets, each with that column's name.
    indexes: Vec<(GlobalIndexMeta, String)>,
}

impl Pass {
    async fn open(table: &Table, edit: &Edit) -> Result<Self, ReadError> {
        let rewriter = Rewriter::open(table).await?;
        match EditPlan::new(rewriter.scan(), edit.clone()) {
            Ok(plan) => Ok(Self { rewriter, plan: plan.into(), indexes: Vec::new() }),
            Err(refusal) => {
                rewriter.close().await;
                Err(refusal)
            }
        }
    }

    /// Returns whether nothing remains.
    async fn run(
        &mut self,
        remaining: &mut Remaining,
        done: &mut Edited,
        progress: OnProgress<'_>,
    ) -> Result<bool, ReadError> {
        let units = self.units(remaining).await?;
        let (mut staged, mut overtaken, mut committed) = (Vec::new(), Vec::new(), Instant::now());
        let (mut passed, total) = (0, parts::rows_in(&units));
        for some in batch_size::handfuls(self.plan.scan.schema(), &units, |unit| [unit]) {
            overtaken.extend(self.stage_all(some, &mut staged).await?);
            passed += parts::rows_in(some);
            progress(passed, total);
            if committed.elapsed() >= COMMIT_EVERY {
                overtaken.extend(self.commit(std::mem::take(&mut staged), remaining, done).await?);
                committed = Instant::now();
            }
        }
        overtaken.extend(self.commit(staged, remaining, done).await?);
        if self.rewriter.has_lost_a_commit().await? {
            *remaining = Remaining::default();
            return Ok(false);
        }
        // An overtaken file of a primary-key table may be live still, as after a revocation.
        let name = |unit: &DataSplit| unit.data_files()[0].file_name.clone();
        remaining
            .settled
            .extend(units.iter().filter(|_| self.plan.scan.has_primary_key()).map(name));
        overtaken.iter().for_each(|unit| _ = remaining.settled.remove(&name(unit)));
        remaining.row_ids =
            Some(overtaken.iter().filter_map(|unit| row_ids_of_part(unit)).collect());
        Ok(overtaken.is_empty())
    }

    async fn units(&mut self, remaining: &Remaining) -> Result<Vec<DataSplit>, ReadError> {
        let (scan, mut units) = (&self.plan.scan, self.rewriter.plan().await?);
        if scan.has_primary_key() {
            let files = units
                .iter()
                .flat_map(|bucket| bucket.data_files().iter().map(move |file| (bucket, file)));
            let files = files.filter(|(_, file)| !remaining.settled.contains(&file.file_name));
            let alone =
                files.map(|(bucket, file)| parts::beside(bucket, vec![file.clone()]).build());
            units = alone.collect::<Result<_, _>>().map_err(scan.fault())?;
        }
        units.retain(|unit| {
            let is_left = remaining.row_ids.as_ref().zip(row_ids_of_part(unit));
            is_left.is_none_or(|(all, own)| all.iter().any(|ids| overlap(ids, &own)))
                && self.plan.edit.scope.touches(unit)
        });
        let indexes = || async {
            let Some(latest) = snapshots::latest(scan.table()).await? else {
                return Ok(Vec::new());
            };
            snapshots::indexes_of(scan.table(), &latest).await
        };
        for entry in despite_expiry(scan.table(), indexes).await.map_err(scan.fault())? {
            let Some(index) = entry.index_file.global_index_meta else { continue };
            let is_on = |id| {
                index.index_field_id == id
                    || index.extra_field_ids.iter().flatten().any(|it| *it == id)
            };
            let column = self.plan.field_ids().find(|it| is_on(it.0)).map(|it| it.1.to_owned());
            self.indexes.extend(column.map(|column| (index, column)));
        }
        Ok(units)
    }

    /// Gives the units that another writer has changed meanwhile.
    async fn stage_all<'a>(
        &mut self,
        units: &'a [DataSplit],
        staged: &mut Vec<Staged<'a>>,
    ) -> Result<Vec<&'a DataSplit>, ReadError> {
        let mut all: Vec<_> = units
            .iter()
            .map(|unit| Staged {
                unit,
                replacement: self.rewriter.start_over(vec![unit.clone()]),
                changed: 0,
            })
            .collect();
        let outcomes = join_all(all.iter_mut().map(|it| self.stage(it)).collect::<Vec<_>>()).await;
        let mut overtaken = Vec::new();
        for (one, outcome) in all.into_iter().zip(outcomes) {
            match outcome {
                Ok(false) => overtaken.push(one.unit),
                Ok(true) if one.changed == 0 && one.replacement.added.is_empty() => {}
                Ok(true) => staged.push(one),
                Err(error @ (ReadError::Edit(_) | ReadError::Invalid(_))) => return Err(error),
                Err(ReadError::Expired { .. }) => overtaken.push(one.unit),
                Err(_) if self.rewriter.is_outdated(&one.replacement).await => {
                    overtaken.push(one.unit)
                }
                Err(error) => return Err(error),
            }
        }
        Ok(overtaken)
    }

    /// Returns false if the unit has a newer schema than the pass.
    async fn stage(&self, staged: &mut Staged<'_>) -> Result<bool, ReadError> {
        let (Staged { unit, replacement, changed }, plan) = (staged, &self.plan);
        let has_key = plan.scan.has_primary_key();
        if unit.data_files().iter().any(|file| file.schema_id > plan.scan.definition().id()) {
            return Ok(false);
        }
        let mut batches = applied(plan, unit, !has_key);
        // Most units of a sparse edit need no new file, so writing starts only at a second reading.
        let mut first = 0;
        while let Some(batch) = batches.try_next().await? {
            *changed += batch.changed.len() as u64;
            if plan.deletes() && !has_key {
                replacement.deleted.extend(batch.changed.iter().map(|row| (first + row) as u32));
            } else if *changed > 0 && !has_key {
                break;
            }
            first += batch.rows.num_rows();
        }
        drop(batches);
        if *changed > 0 {
            self.check_indexes(unit)?;
            let written = match (has_key, plan.deletes()) {
                (true, _) => self.rewrite_file(unit, replacement).await,
                (false, false) => self.add_layer(unit, replacement).await.map(|all| *changed = all),
                (false, true) => Ok(()),
            };
            written.map_err(|error| self.rewriter.failed(error))?;
        }
        let Some(own) = row_ids_of_part(unit) else { return Ok(true) };
        for file in &plan.edit.blob_layers {
            match row_ids(file).filter(|ids| overlap(ids, &own)) {
                Some(ids) if own.start <= ids.start && ids.end <= own.end => {
                    replacement.lay(file.clone())
                }
                Some(_) => {
                    return Err(ReadError::Invalid(
                        "another engine has split the rows' files; run it again".into(),
                    ));
                }
                None => {}
            }
        }
        Ok(true)
    }

    async fn rewrite_file(&self, unit: &DataSplit, into: &mut Replacement) -> Result<(), BoxError> {
        let (files, vacate) = (unit.data_files().to_vec(), HashSet::new());
        let merge = KeyMerge { level: files[0].level, files, keeps_tombstones: true, vacate };
        self.rewriter.merge_keyed(into, &merge, &mut |rows| self.plan.apply_to_versions(rows)).await
    }

    /// Gives the number of rows that have changed.
    async fn add_layer(&self, unit: &DataSplit, into: &mut Replacement) -> Result<u64, BoxError> {
        let changed = AtomicU64::new(0);
        let columns = applied(&self.plan, unit, true).map(|batch| {
            let batch = batch?;
            changed.fetch_add(batch.changed.len() as u64, Relaxed);
            self.plan.layer_of(&batch.rows)
        });
        self.rewriter.add_layer(into, columns.boxed()).await?;
        Ok(changed.into_inner())
    }

    fn check_indexes(&self, unit: &DataSplit) -> Result<(), ReadError> {
        let covers = |it: &GlobalIndexMeta| {
            row_ids_of_part(unit)
                .is_none_or(|own| overlap(&own, &(it.row_range_start..it.row_range_end + 1)))
        };
        let Some((_, column)) = self.indexes.iter().find(|it| covers(&it.0)) else { return Ok(()) };
        Err(ReadError::Invalid(format!(
            "new values would leave the global index on {column:?} stale; drop that index with \
             Paimon's `drop_global_index`, run this again, and build the index anew"
        )))
    }

    /// Gives the units that stayed out.
    async fn commit<'a>(
        &mut self,
        staged: Vec<Staged<'a>>,
        remaining: &mut Remaining,
        done: &mut Edited,
    ) -> Result<Vec<&'a DataSplit>, ReadError> {
        if staged.iter().any(|it| !it.replacement.deleted.is_empty()) {
            let options = &|_: &_| vec![(deletions::ENABLED.to_owned(), "true".to_owned())];
            let addition = Addition { fields: &[], erasable: &[], options };
            self.rewriter.adopt_schema(self.plan.scan.address().add_to_schema(addition).await?);
        }
        let (facts, replacements): (Vec<_>, Vec<_>) = staged
            .into_iter()
            .map(|it| ((it.unit, it.changed, it.replacement.added.clone()), it.replacement))
            .unzip();
        if replacements.is_empty() {
            return Ok(Vec::new());
        }
        let (went_in, mut overtaken) =
            (self.rewriter.commit(replacements, CommitKind::OVERWRITE).await?, Vec::new());
        for ((unit, changed, added), went_in) in facts.into_iter().zip(went_in) {
            if !went_in {
                overtaken.push(unit);
                continue;
            }
            done.rows += changed;
            done.rows_written +=
                added.iter().map(|file| file.row_count.cast_unsigned()).sum::<u64>();
            done.bytes_written += added.iter().map(size_of).sum::<u64>();
            remaining.settled.extend(added.into_iter().map(|file| file.file_name));
        }
        done.snapshot = self.rewriter.published.last().copied().or(done.snapshot);
        Ok(overtaken)
    }
}

fn overlap(one: &Range<i64>, other: &Range<i64>) -> bool {
    one.start < other.end && other.start < one.end
}
