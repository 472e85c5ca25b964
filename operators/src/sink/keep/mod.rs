//! Keeps a key's stored bytes when an upsert brings none for the same URL: its fetch failed, or the
//! job does not fill that column.
//!
//! The bytes are copied into a new pack. A reference to the old one would break if upkeep removed
//! that pack before the commit.

mod column;
mod uncommitted;

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};

use arrow_array::cast::AsArray;
use arrow_array::types::Int8Type;
use arrow_array::{BooleanArray, Int8Array, RecordBatch};
use arrow_schema::{ArrowError, Schema};
use arrow_select::filter::filter_record_batch;
use arrow_select::interleave::interleave;
use blobflow_blob::{BlobValue, SideColumn, arrays};
use blobflow_columns::batch::row_keys;
use blobflow_columns::column::{is_same, position};
use blobflow_fetch::NullPolicy;
use blobflow_runtime::{TaskError, lock};
use paimon::spec::{RowKind, VALUE_KIND_FIELD_NAME};

use self::column::{Column, Edits, Version};
use self::uncommitted::UncommittedRows;
use crate::rows::with_column;
use crate::sink::destination::earlier_rows::EarlierRows;
use crate::sink::files::copy::{Piece, append_all};
use crate::sink::files::managed_blobs::packed_columns;
use crate::sink::files::sealed::Upserts;
use crate::sink::files::segment::{ClosedSegment, ColumnFiles, FileRules};
use crate::sink::plan::definition::record_of;
use crate::sink::plan::{Fill, WritePlan, is_retract, last_write_wins};

pub(crate) struct Keeper {
    plan: Arc<WritePlan>,
    rules: Arc<FileRules>,
    earlier: Arc<EarlierRows>,
    /// The table's columns that it reads: the key, and then those of `columns`.
    read: Vec<usize>,
    columns: Vec<Column>,
    uncommitted: Arc<Mutex<UncommittedRows>>,
}

impl Keeper {
    /// `None` if no NULL can replace any bytes.
    pub(crate) fn new(
        plan: &Arc<WritePlan>,
        rules: &Arc<FileRules>,
        earlier: Arc<EarlierRows>,
    ) -> Option<Self> {
        let definition = plan.table.schema();
        let engine = definition.options().get("merge-engine");
        if !plan.has_key() || engine.is_some_and(|it| !it.eq_ignore_ascii_case("deduplicate")) {
            return None;
        }
        let table = Schema::new(plan.columns.iter().map(|it| it.0.clone()).collect::<Vec<_>>());
        let (record, packed, mut read) =
            (record_of(definition, true), packed_columns(&plan.table), Vec::new());
        let mut place = |name: &str| {
            let at = position(&table, name)?;
            read.iter().position(|known| *known == at).or_else(|| {
                read.push(at);
                Some(read.len() - 1)
            })
        };
        definition.primary_keys().iter().for_each(|name| _ = place(name));
        let mut columns = Vec::new();
        for &at in &packed {
            let name = table.field(at).name();
            let (filled, reads, beside) = match plan.columns[at].1 {
                Fill::Blob(nth) => {
                    let column = &plan.fetched.columns[nth];
                    (
                        Some(nth),
                        column.reads(),
                        column.beside().iter().map(|it| it.name().clone()).collect(),
                    )
                }
                _ => (None, record.inputs_of(name), plan.named_after(at)),
            };
            let mut reads = reads.iter().map(|name| place(name)).collect::<Vec<_>>().into_iter();
            let mut own = |side: SideColumn| {
                let field = side.field(name);
                beside.iter().find(|it| is_same(it, field.name())).and_then(|it| place(it))
            };
            let (error, size, blob) = (own(SideColumn::Error), own(SideColumn::Size), place(name)?);
            let urls = reads.next().flatten().filter(|urls| *urls != blob);
            let beside = beside.iter().filter_map(|name| place(name)).collect();
            columns.push(Column {
                blob,
                filled,
                urls,
                inputs: reads.flatten().collect(),
                beside,
                error,
                size,
            });
        }
        // Without its URLs, nothing shows that a column's old bytes are those that were asked for.
        let may_fail = plan.fetched.policy != NullPolicy::default();
        columns.retain(|column| column.filled.is_none() || (may_fail && column.urls.is_some()));
        let (plan, rules, uncommitted) = (plan.clone(), rules.clone(), Arc::default());
        (!columns.is_empty()).then_some(Self { plan, rules, earlier, read, columns, uncommitted })
    }

    /// Forgets the rows so far. The table shows them before any more are finished.
    pub(crate) fn seal(&self) {
        *lock(&self.uncommitted) = UncommittedRows::default();
    }

    /// Fills in what `stored`, the table's columns for the segment's rows, would lose.
    pub(crate) async fn keep(
        &self,
        segment: &mut ClosedSegment,
        stored: RecordBatch,
        kinds: Option<Int8Array>,
        upserts: &mut Upserts,
    ) -> Result<RecordBatch, TaskError> {
        let kinds =
            kinds.unwrap_or_else(|| vec![RowKind::Insert.to_value(); stored.num_rows()].into());
        let lacks_bytes = |(row, kind): (usize, &i8)| {
            Some(
                !is_retract(*kind)
                    && self.columns.iter().any(|it| it.lacks_bytes(segment, row).is_some()),
            )
        };
        let lacking: BooleanArray = kinds.values().iter().enumerate().map(lacks_bytes).collect();
        let stored = match lacking.true_count() {
            0 => stored,
            _ => {
                let edits = self.edits(segment, &self.changes(&stored, &kinds)?, &lacking).await?;
                upserts.merge(edits.upserts);
                self.apply(edits, segment, stored)?
            }
        };
        let (changes, partition) = (self.changes(&stored, &kinds)?, segment.partition.clone());
        let (uncommitted, context) = (self.uncommitted.clone(), self.rules.context.clone());
        let add = move || lock(&uncommitted).add(partition, &changes, context.spill_dir());
        self.rules.context.blocking(add).await??;
        Ok(stored)
    }

    /// The columns that the keeper reads, and then each row's kind.
    fn changes(&self, stored: &RecordBatch, kinds: &Int8Array) -> Result<RecordBatch, ArrowError> {
        with_column(stored.project(&self.read)?, VALUE_KIND_FIELD_NAME, kinds.clone())
    }

    /// Finds and copies the older bytes for those `changes` that are `lacking` some.
    async fn edits(
        &self,
        segment: &mut ClosedSegment,
        changes: &RecordBatch,
        lacking: &BooleanArray,
    ) -> Result<Edits, TaskError> {
        let (context, key_length) = (&self.rules.context, self.plan.key_columns.len());
        let keys = filter_record_batch(changes, lacking)?.columns()[..key_length].to_vec();
        let (uncommitted, partition, wanted) =
            (self.uncommitted.clone(), segment.partition.clone(), row_keys(&keys)?);
        let with_these_keys = move || {
            let wanted: HashSet<_> = wanted.iter().map(|key| key.data()).collect();
            lock(&uncommitted).read(&partition, |rows| {
                let keys = row_keys(&rows.columns()[..key_length])?;
                filter_record_batch(
                    rows,
                    &keys.iter().map(|it| Some(wanted.contains(it.data()))).collect(),
                )
            })
        };
        let mut batches = context.blocking(with_these_keys).await??;
        batches.push(changes.clone());
        let names: Vec<_> =
            self.read.iter().map(|at| self.plan.columns[*at].0.name().clone()).collect();
        let mut afresh = false;
        loop {
            let committed = self.earlier.find(&names, keys.clone(), afresh, context).await?;
            let mut edits = self.choose(segment, &committed.rows, &batches)?;
            if afresh || !edits.has_doubt || last_write_wins(&self.plan.table) {
                match self.copy(segment, changes, &mut edits).await {
                    Err(TaskError::Failed(_)) if !afresh => {}
                    copied => return copied.map(|()| edits),
                }
            }
            afresh = true;
        }
    }

    fn apply(
        &self,
        edits: Edits,
        segment: &mut ClosedSegment,
        stored: RecordBatch,
    ) -> Result<RecordBatch, TaskError> {
        for (row, nth, failures) in edits.failures {
            segment.rows[row].values[nth].facts.failures = failures;
        }
        let (schema, mut columns, count) = stored.into_parts();
        for (at, cells) in edits.cells {
            let column = &mut columns[self.read[at]];
            let mut picks: Vec<_> = (0..count).map(|row| (0, row)).collect();
            cells.keys().zip(1..).for_each(|(row, cell)| picks[*row] = (cell, 0));
            let arrays: Vec<_> =
                [&*column].into_iter().chain(cells.values()).map(|it| &**it).collect();
            *column = interleave(&arrays, &picks)?;
        }
        Ok(RecordBatch::try_new(schema, columns)?)
    }

    /// Goes through the `changes`, of which the last batch is the segment's, each row with its key's
    /// earlier versions.
    fn choose(
        &self,
        segment: &ClosedSegment,
        committed: &RecordBatch,
        changes: &[RecordBatch],
    ) -> Result<Edits, TaskError> {
        let keys_of = |rows: &RecordBatch| row_keys(&rows.columns()[..self.plan.key_columns.len()]);
        let (old_keys, new_keys) =
            (keys_of(committed)?, changes.iter().map(keys_of).collect::<Result<Vec<_>, _>>()?);
        let first = |row| vec![Version { rows: committed, row, is_committed: true }];
        let mut history: HashMap<_, _> =
            old_keys.iter().zip(0..).map(|(key, row)| (key.data(), first(row))).collect();
        let (mut edits, deletes_hold) = (Edits::default(), last_write_wins(&self.plan.table));
        for (nth, (rows, keys)) in changes.iter().zip(&new_keys).enumerate() {
            let kinds = rows.column(self.read.len()).as_primitive::<Int8Type>().values();
            for (row, (key, kind)) in keys.iter().zip(kinds).enumerate() {
                let versions = history.entry(key.data()).or_default();
                // The `+U` that follows a `-U` is the same row.
                if *kind == RowKind::Delete.to_value() && deletes_hold {
                    versions.clear();
                } else if !is_retract(*kind) {
                    let new = Version { rows, row, is_committed: false };
                    for column in self
                        .columns
                        .iter()
                        .filter(|_| nth + 1 == changes.len() && !versions.is_empty())
                    {
                        if let Some(failures) = column.lacks_bytes(segment, row) {
                            column.keep(new, failures, versions, &mut edits)?;
                        }
                    }
                    versions.push(new);
                }
            }
        }
        Ok(edits)
    }

    /// Copies the elements that lie in older files, and makes cells of the new BLOB values.
    async fn copy(
        &self,
        segment: &mut ClosedSegment,
        rows: &RecordBatch,
        edits: &mut Edits,
    ) -> Result<(), TaskError> {
        let elements = edits.blobs.iter_mut().flat_map(|(.., value)| value.elements_mut());
        let old: Vec<_> = elements.filter(|(_, is_old)| *is_old).map(|it| &mut it.0).collect();
        let pieces: Vec<_> =
            old.iter().map(|it| BlobValue::Scalar(Piece::Kept((**it).clone()))).collect();
        let files = ColumnFiles::new(&self.rules, &segment.partition.path);
        let (files, written) = append_all(&self.rules, files, pieces.into_iter()).await?;
        let new = written.iter().flat_map(|it| it.descriptors.iter().flat_map(|it| it.elements()));
        old.into_iter().zip(new).for_each(|(old, new)| old.clone_from(new));
        segment.files.push(files);
        for (at, row, value) in std::mem::take(&mut edits.blobs) {
            let uncommitted = value.elements().filter(|(_, is_old)| !is_old);
            segment.other_packs.extend(uncommitted.map(|(descriptor, _)| descriptor.uri().into()));
            let value = value.map(|(descriptor, _)| descriptor.to_bytes());
            edits.set(at, row, arrays::build(&[value], rows.column(at).data_type())?);
        }
        Ok(())
    }
}
