//! Applies a choice to each batch that is read.

use arrow_array::{BooleanArray, RecordBatch};
use arrow_schema::Schema;
use arrow_select::filter::filter_record_batch;
use blobflow_runtime::{BoxError, TaskContext};

use super::existing::Existing;
use super::fit::Fit;
use super::host_shard::HostShard;
use super::list_settings::ListSettings;
use super::position;
use super::saved::Tally;
use super::value_set::ValueSet;
use super::value_set::{ValueHash, hash_values};
use crate::ListError;
use crate::error::invalid;
use crate::filter::RowFilter;
use crate::formats::{BadRecord, Cursor, List, Shard};

/// The hash of a value in each row, if it has one.
type Hashes = Vec<Option<ValueHash>>;

/// What becomes of a row.
#[derive(Clone, PartialEq)]
enum Verdict {
    Taken,
    OtherShard,
    Unmatched,
    /// The filter cannot read it or the target cannot hold it, for this reason.
    Misfit(String),
    Repeated,
    Existing,
    /// It is in a list, or the start of one, that the dataset has taken.
    Earlier,
}

/// The result of one batch.
pub(crate) struct Chosen {
    pub batch: RecordBatch,
    pub bad: Vec<BadRecord>,
    /// Just after the last row that was judged. The limit may fall inside the batch.
    pub cursor: Cursor,
}

pub(crate) struct Chooser {
    pub tally: Tally,
    filter: Option<RowFilter>,
    fit: Fit,
    /// A column's index, and the values that it has had in matching rows.
    distinct: Option<(usize, ValueSet)>,
    existing: Option<(usize, Existing)>,
    /// The share of the distinct values that this process takes.
    value_shard: Shard,
    host_shard: Option<HostShard>,
    limit: Option<u64>,
    emitted: Vec<usize>,
    context: TaskContext,
}

impl Chooser {
    /// `rows` were emitted before, and `limit` is this shard's. The distinct values start empty:
    /// see [`Chooser::recall`].
    pub fn new(
        settings: &ListSettings,
        schema: &Schema,
        rows: Option<u64>,
        limit: Option<u64>,
        context: &TaskContext,
    ) -> Self {
        let distinct = settings.choice.distinct.as_ref().and_then(|name| position(schema, name));
        let emitted = settings.emitted_columns(schema);
        Self {
            tally: Tally { rows, distinct_values: 0 },
            filter: settings.choice.filter.clone(),
            fit: Fit::new(schema, &emitted, settings.target.as_deref()),
            distinct: distinct.map(|column| (column, new_set(settings, context))),
            existing: None,
            value_shard: settings.value_shard(),
            host_shard: settings.host_shard.clone(),
            limit,
            emitted,
            context: context.clone(),
        }
    }

    /// Loads the destination's values, if they are to be skipped, and returns their version.
    pub fn load_existing(
        &mut self,
        settings: &ListSettings,
        schema: &Schema,
        version: Option<i64>,
    ) -> Result<Option<i64>, ListError> {
        let column = settings.choice.skip_existing.as_ref().and_then(|name| position(schema, name));
        if let Some((column, source)) = column.zip(settings.choice.existing.as_deref()) {
            let (name, values) = (schema.field(column).name(), new_set(settings, &self.context));
            self.existing =
                Some((column, Existing::load(source, name, version, values, &settings.stop)?));
        }
        Ok(self.existing.as_ref().map(|(_, existing)| existing.version))
    }

    pub fn is_at_limit(&self) -> bool {
        self.limit.is_some() && self.tally.rows >= self.limit
    }

    /// Notes the distinct values of a batch that is not to be emitted. Returns the rows that match
    /// and are no repeats, each with its value.
    pub fn recall(
        &mut self,
        list: &List,
        batch: &RecordBatch,
    ) -> Result<Vec<(usize, Option<ValueHash>)>, ListError> {
        let ((verdicts, values), mut firsts) =
            (self.screen(batch).map_err(failed(list))?, Vec::new());
        for (row, verdict) in verdicts.into_iter().enumerate() {
            if verdict == Verdict::Taken && !self.is_repeated(values[row])? {
                firsts.push((row, values[row]));
            }
        }
        Ok(firsts)
    }

    /// Chooses among the rows of `batch`, which `list` has just given along with `bad`.
    pub fn choose(
        &mut self,
        list: &List,
        batch: &RecordBatch,
        mut bad: Vec<BadRecord>,
    ) -> Result<Chosen, ListError> {
        // A malformed record has no value to deal it by, and only one shard must report it.
        let shard = self.host_shard.as_ref().map_or(self.value_shard, |by_host| by_host.shard);
        let taken_records = list.rows.taken_records();
        bad.retain(|record| shard.owns(record.number) && record.number > taken_records);
        let hosts = self.host_shard.as_ref().map(|by_host| by_host.hashes(batch)).transpose()?;
        let (mut verdicts, values) = self.screen(batch).map_err(failed(list))?;
        let stored_values = self.stored_values(batch, &verdicts).map_err(ListError::Existing)?;
        let (mut cursor, mut judged) = (list.rows.cursor(), verdicts.len());
        for (row, verdict) in verdicts.iter_mut().enumerate() {
            let is_foreign = hosts.as_ref().is_some_and(|hosts| !shard.owns(hosts[row]));
            if is_foreign || taken_records > 0 && list.rows.cursor_after(row).1 <= taken_records {
                let is_own = !is_foreign && *verdict != Verdict::OtherShard;
                let instead = if is_own { Verdict::Earlier } else { Verdict::OtherShard };
                // Such a row may still be the first of its value.
                if std::mem::replace(verdict, instead) == Verdict::Taken {
                    self.is_repeated(values[row])?;
                }
            } else if let Verdict::Misfit(problem) = verdict {
                bad.push(list.rows.bad_record(batch, row, std::mem::take(problem)));
            } else if *verdict != Verdict::Taken {
                continue;
            } else if self.is_repeated(values[row])? {
                *verdict = Verdict::Repeated;
            } else if self.is_existing(stored_values[row])? {
                *verdict = Verdict::Existing;
            } else if let Some(rows) = &mut self.tally.rows {
                *rows += 1;
                if Some(*rows) == self.limit {
                    let last_record;
                    (judged, (cursor, last_record)) = (row + 1, list.rows.cursor_after(row));
                    bad.retain(|record| record.number < last_record);
                    break;
                }
            }
        }
        bad.sort_by_key(|record| record.number);
        verdicts.truncate(judged);
        for (verdict, name) in [
            (Verdict::Unmatched, "left_out.where"),
            (Verdict::Repeated, "left_out.distinct"),
            (Verdict::Existing, "left_out.existing"),
            (Verdict::Earlier, "left_out.taken"),
        ] {
            // A job that leaves nothing out gets no counter for it.
            if let count @ 1.. = verdicts.iter().filter(|it| **it == verdict).count() {
                self.context.counter(name).add(count as u64);
            }
        }
        let emitted = batch.slice(0, judged).project(&self.emitted).map_err(failed(list))?;
        Ok(Chosen { batch: taken(&emitted, &verdicts).map_err(failed(list))?.0, bad, cursor })
    }

    /// Judges the rows by all that does not depend on other rows, and hashes their distinct values.
    fn screen(&self, batch: &RecordBatch) -> Result<(Vec<Verdict>, Hashes), BoxError> {
        let values = match &self.distinct {
            Some((column, _)) => hash_values(batch.column(*column))?,
            None => vec![None; batch.num_rows()],
        };
        let judged = self.filter.as_ref().map(|filter| filter.judge(batch));
        let (matches, undecided) = judged.transpose()?.unzip();
        let mut undecided = undecided.unwrap_or_default();
        let verdict = |(row, value): (usize, &Option<ValueHash>)| {
            if !self.value_shard.owns(value.unwrap_or_default().short()) {
                Verdict::OtherShard
            } else if matches.as_ref().is_some_and(|matches| !matches.value(row)) {
                undecided.remove(&row).map_or(Verdict::Unmatched, Verdict::Misfit)
            } else {
                Verdict::Taken
            }
        };
        let mut verdicts: Vec<_> = values.iter().enumerate().map(verdict).collect();
        if !self.fit.is_empty() {
            let (candidates, rows) = taken(batch, &verdicts)?;
            for (index, problem) in self.fit.misfits(&candidates) {
                verdicts[rows[index]] = Verdict::Misfit(problem);
            }
        }
        Ok((verdicts, values))
    }

    /// The values to look for in the destination. Only rows that fit it can be converted.
    fn stored_values(&self, batch: &RecordBatch, verdicts: &[Verdict]) -> Result<Hashes, BoxError> {
        let mut values = vec![None; verdicts.len()];
        if let Some((column, existing)) = &self.existing {
            let (cells, rows) = taken(&batch.project(&[*column])?, verdicts)?;
            for (row, value) in rows.into_iter().zip(existing.hashes(cells.column(0))?) {
                values[row] = value;
            }
        }
        Ok(values)
    }

    /// Whether the value has been seen before. From now on it has.
    fn is_repeated(&mut self, value: Option<ValueHash>) -> Result<bool, ListError> {
        let (Some((_, seen)), Some(value)) = (&mut self.distinct, value) else { return Ok(false) };
        let is_new = seen.add(value).map_err(ListError::Spill)?;
        self.tally.distinct_values += u64::from(is_new);
        Ok(!is_new)
    }

    fn is_existing(&self, value: Option<ValueHash>) -> Result<bool, ListError> {
        let (Some((_, existing)), Some(value)) = (&self.existing, value) else { return Ok(false) };
        existing.values.contains(value).map_err(ListError::Spill)
    }
}

fn new_set(settings: &ListSettings, context: &TaskContext) -> ValueSet {
    let choice = &settings.choice;
    let sets = choice.distinct.iter().chain(&choice.skip_existing).count() as u64;
    ValueSet::new(choice.memory / sets, context.spill_dir().to_owned(), settings.stop.clone())
}

/// The rows that are still [`Verdict::Taken`], and their indexes in `batch`.
fn taken(batch: &RecordBatch, verdicts: &[Verdict]) -> Result<(RecordBatch, Vec<usize>), BoxError> {
    let is_taken: Vec<_> = verdicts.iter().map(|verdict| *verdict == Verdict::Taken).collect();
    let is_taken = BooleanArray::from(is_taken);
    Ok((filter_record_batch(batch, &is_taken)?, is_taken.values().set_indices().collect()))
}

fn failed<E: ToString>(list: &List) -> impl Fn(E) -> ListError {
    |cause| ListError::unreadable(&list.name)(invalid(cause))
}
