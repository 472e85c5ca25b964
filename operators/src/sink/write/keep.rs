//! Keeps a key's stored bytes when an upsert brings none for the same URL: its fetch failed, or the
//! job does not fill that column.
//!
//! The bytes are copied into a new pack. A reference to the old one would break if upkeep removed
//! that pack before the commit.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use arrow_array::{Array, ArrayRef, RecordBatch, UInt32Array};
use arrow_cast::display::array_value_to_string;
use arrow_schema::{ArrowError, Schema};
use arrow_select::interleave::interleave;
use arrow_select::take::take_record_batch;
use blobflow_blob::{BlobValue, Descriptor, Layout, SideColumn, arrays};
use blobflow_columns::batch::row_keys;
use blobflow_columns::column;
use blobflow_fetch::{Facts, Failure, Reason, parse_column};
use blobflow_runtime::TaskError;
use blobflow_table::descriptors;

use super::copy::{Piece, append_all};
use super::managed_blobs::packed_columns;
use super::queue::ClosedSegment;
use super::sealed::Upserts;
use super::segment::{ColumnFiles, FileRules};
use crate::sink::definition::record_of;
use crate::sink::earlier_rows::EarlierRows;
use crate::sink::plan::{Fill, Plan, last_write_wins};

/// A BLOB column. The numbers are indexes among the columns that the keeper reads.
struct Column {
    blob: usize,
    /// Its place among each row's written values, unless the job leaves it out.
    filled: Option<usize>,
    urls: Option<usize>,
    /// The other columns on which its bytes depend, such as an expected hash.
    inputs: Vec<usize>,
    beside: Vec<usize>,
    error: Option<usize>,
    size: Option<usize>,
}

pub(super) struct Keeper {
    plan: Arc<Plan>,
    rules: Arc<FileRules>,
    earlier: Arc<EarlierRows>,
    /// The table's columns that it reads: the key, and then those of `columns`.
    read: Vec<usize>,
    columns: Vec<Column>,
}

/// One version of a key: a row of the table, or of the segment that is being written.
#[derive(Clone, Copy)]
struct Version<'a> {
    rows: &'a RecordBatch,
    row: usize,
    is_committed: bool,
}

/// An element's bytes, and whether they lie in an older file.
type Element = (Descriptor, bool);

/// What is to change in a segment's rows.
#[derive(Default)]
struct Edits {
    /// By column and row, as arrays of one value.
    cells: BTreeMap<usize, BTreeMap<usize, ArrayRef>>,
    blobs: Vec<(usize, usize, BlobValue<Element>)>,
    /// The failures that are left in a row's written value.
    failures: Vec<(usize, usize, Vec<Failure>)>,
    /// Whether bytes of another URL were given up.
    has_doubt: bool,
    upserts: Upserts,
}

impl Keeper {
    /// `None` for a table in which a NULL replaces nothing.
    pub(super) fn new(
        plan: &Arc<Plan>,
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
            let at = column::position(&table, name)?;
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
                beside.iter().find(|it| column::is_same(it, field.name())).and_then(|it| place(it))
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
        columns.retain(|column| column.filled.is_none() || column.urls.is_some());
        Some(Self { plan: plan.clone(), rules: rules.clone(), earlier, read, columns })
    }

    /// Fills in what `stored`, the table's columns for the segment's rows, would lose.
    pub(super) async fn keep(
        &self,
        segment: &mut ClosedSegment,
        stored: RecordBatch,
        deletes: &[bool],
        upserts: &mut Upserts,
    ) -> Result<RecordBatch, TaskError> {
        let lacks_bytes = |row: &u32| {
            let row = *row as usize;
            !deletes[row] && self.columns.iter().any(|it| it.lacks_bytes(segment, row).is_some())
        };
        let lacking = UInt32Array::from_iter_values((0..deletes.len() as u32).filter(lacks_bytes));
        if lacking.is_empty() {
            return Ok(stored);
        }
        let rows = stored.project(&self.read)?;
        let key: Vec<_> = (0..self.plan.key_columns.len()).collect();
        let keys = take_record_batch(&rows.project(&key)?, &lacking)?;
        let names: Vec<_> = rows.schema_ref().fields().iter().map(|it| it.name().clone()).collect();
        let mut afresh = false;
        let edits = loop {
            let found =
                self.earlier.find(&names, keys.columns().to_vec(), afresh, &self.rules.context);
            let mut edits = self.choose(segment, &found.await?.rows, &rows, deletes)?;
            if afresh || !edits.has_doubt || last_write_wins(&self.plan.table) {
                match self.copy(segment, &rows, &mut edits).await {
                    Err(TaskError::Failed(_)) if !afresh => {}
                    copied => break copied.map(|()| edits)?,
                }
            }
            afresh = true;
        };
        for (row, nth, failures) in edits.failures {
            segment.rows[row].values[nth].facts.failures = failures;
        }
        upserts.merge(edits.upserts);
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

    /// Goes through the segment's `rows`, each with its key's earlier versions.
    fn choose(
        &self,
        segment: &ClosedSegment,
        committed: &RecordBatch,
        rows: &RecordBatch,
        deletes: &[bool],
    ) -> Result<Edits, TaskError> {
        let keys_of = |rows: &RecordBatch| row_keys(&rows.columns()[..self.plan.key_columns.len()]);
        let (old_keys, new_keys, mut edits) =
            (keys_of(committed)?, keys_of(rows)?, Edits::default());
        let first = |row| vec![Version { rows: committed, row, is_committed: true }];
        let mut history: HashMap<_, _> =
            old_keys.iter().zip(0..).map(|(key, row)| (key.data(), first(row))).collect();
        for (row, key) in new_keys.iter().enumerate() {
            let versions = history.entry(key.data()).or_default();
            if deletes[row] {
                versions.retain(|_| !last_write_wins(&self.plan.table));
                continue;
            }
            let new = Version { rows, row, is_committed: false };
            for column in self.columns.iter().filter(|_| !versions.is_empty()) {
                if let Some(failures) = column.lacks_bytes(segment, row) {
                    column.keep(new, failures, versions, &mut edits)?;
                }
            }
            versions.push(new);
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
        let (files, written) =
            append_all(&self.rules, &self.plan.table, files, pieces.into_iter()).await?;
        let new = written.iter().flat_map(|it| it.descriptors.iter().flat_map(|it| it.elements()));
        old.into_iter().zip(new).for_each(|(old, new)| old.clone_from(new));
        segment.files.push(files);
        for (at, row, value) in std::mem::take(&mut edits.blobs) {
            let value = value.map(|(descriptor, _)| descriptor.to_bytes());
            edits.set(at, row, arrays::build(&[value], rows.column(at).data_type())?);
        }
        Ok(())
    }
}

impl Edits {
    fn set(&mut self, column: usize, row: usize, value: ArrayRef) {
        self.cells.entry(column).or_default().insert(row, value);
    }
}

impl Version<'_> {
    fn cell(&self, column: usize) -> ArrayRef {
        self.rows.column(column).slice(self.row, 1)
    }

    fn is_null(&self, column: usize) -> bool {
        self.rows.column(column).is_null(self.row)
    }

    fn texts(&self, column: usize) -> Result<BlobValue<String>, ArrowError> {
        let column = self.rows.column(column);
        let text = |_, at| array_value_to_string(arrays::elements(column), at).ok();
        Ok(arrays::positions(column, self.row)?.filter_map(text))
    }

    fn elements(&self, blob: usize) -> Result<BlobValue<Element>, TaskError> {
        Ok(descriptors(self.rows.column(blob), self.row)?.map(|it| (it, self.is_committed)))
    }

    /// Whether this version says nothing else in `column` than `old` does.
    fn agrees(&self, old: &Version, column: usize) -> bool {
        self.is_null(column) || self.cell(column) == old.cell(column)
    }
}

/// A value's elements by their positions.
fn by_position<T>(value: BlobValue<T>) -> BTreeMap<usize, T> {
    let mut all = BTreeMap::new();
    value.filter_map(|position, element| all.insert(position, element));
    all
}

impl Column {
    /// The failures of a row that needs older bytes. There are none if the job leaves the column out.
    fn lacks_bytes<'a>(&self, segment: &'a ClosedSegment, row: usize) -> Option<&'a [Failure]> {
        let Some(nth) = self.filled else { return Some(&[]) };
        let Facts { failures, .. } = &segment.rows[row].values[nth].facts;
        failures.iter().any(|failure| failure.reason != Reason::Erased).then_some(failures)
    }

    fn keep(
        &self,
        new: Version,
        failures: &[Failure],
        versions: &[Version],
        edits: &mut Edits,
    ) -> Result<(), TaskError> {
        let fits = |old: &&Version| self.inputs.iter().all(|input| new.agrees(old, *input));
        let donors = versions.iter().rev().filter(fits);
        let is_scalar = arrays::shape(new.rows.schema_ref().field(self.blob)).0 == Layout::Scalar;
        let kept = match self.filled {
            Some(nth) if !is_scalar => self.keep_elements(new, nth, failures, donors, edits)?,
            _ => self.keep_value(new, donors, edits)?,
        };
        edits.upserts.kept += kept;
        let mut had_bytes = false;
        for old in versions.last().into_iter().filter(|_| kept == 0) {
            had_bytes = old.elements(self.blob)?.elements().next().is_some();
            edits.has_doubt |= had_bytes || self.urls.is_some_and(|urls| !new.agrees(old, urls));
        }
        edits.upserts.replaced +=
            u64::from(had_bytes && new.elements(self.blob)?.elements().next().is_none());
        Ok(())
    }

    /// Takes the whole value, with its columns, from the latest version with the same URLs.
    fn keep_value<'a>(
        &self,
        new: Version,
        donors: impl Iterator<Item = &'a Version<'a>>,
        edits: &mut Edits,
    ) -> Result<u64, TaskError> {
        let has_same_urls = |old: &&Version| self.urls.is_none_or(|urls| new.agrees(old, urls));
        let mut donors = donors.filter(has_same_urls);
        // A dead link's URL and reason are worth keeping too, but only in a column that is left out.
        let with_bytes = donors.by_ref().find(|old| {
            let is_dead =
                self.filled.is_none() && self.error.is_some_and(|error| !old.is_null(error));
            is_dead || !old.is_null(self.blob)
        });
        let Some(old) = with_bytes else { return Ok(0) };
        for &at in self.urls.iter().chain(&self.inputs).chain(&self.beside) {
            if new.is_null(at) || Some(at) == self.error {
                edits.set(at, new.row, old.cell(at));
            }
        }
        let value = old.elements(self.blob)?;
        let kept = value.elements().count() as u64;
        edits.blobs.push((self.blob, new.row, value));
        edits.failures.extend(self.filled.map(|nth| (new.row, nth, Vec::new())));
        Ok(kept)
    }

    /// Takes each failed element of a collection from the latest version that has bytes for its URL.
    fn keep_elements<'a>(
        &self,
        new: Version,
        nth: usize,
        failures: &[Failure],
        donors: impl Iterator<Item = &'a Version<'a>>,
        edits: &mut Edits,
    ) -> Result<u64, TaskError> {
        let Some(urls_at) = self.urls else { return Ok(0) };
        let mut stored = HashMap::new();
        for old in donors {
            let mut urls = by_position(old.texts(urls_at)?);
            for (position, element) in by_position(old.elements(self.blob)?) {
                if let Some(url) = urls.remove(&position) {
                    stored.entry(url).or_insert((old, position, element));
                }
            }
        }
        let (urls, mut elements) = (new.texts(urls_at)?, by_position(new.elements(self.blob)?));
        let (mut origins, mut failures, mut left) = (BTreeMap::new(), failures.iter(), Vec::new());
        for (position, url) in by_position(urls.as_ref()) {
            if elements.contains_key(&position)
                || blobflow_blob::takedown::trim_invisible(url).is_empty()
            {
                continue;
            }
            match (failures.next(), stored.get(url)) {
                (Some(failure), Some((old, at, element))) if failure.reason != Reason::Erased => {
                    elements.insert(position, element.clone());
                    origins.insert(position, (*old, *at));
                }
                (failure, _) => left.extend(failure.cloned()),
            }
        }
        let size: u64 = elements.values().filter_map(|(descriptor, _)| descriptor.length()).sum();
        for &at in self.beside.iter().filter(|_| !origins.is_empty()) {
            let texts = if Some(at) == self.error {
                Failure::describe(&left).map_or(BlobValue::Null, BlobValue::Scalar)
            } else if Some(at) == self.size {
                BlobValue::Scalar(size.to_string())
            } else {
                let mut texts = by_position(new.texts(at)?);
                for (position, (old, from)) in &origins {
                    texts
                        .extend(by_position(old.texts(at)?).remove(from).map(|it| (*position, it)));
                }
                urls.as_ref().filter_map(|position, _| texts.remove(&position))
            };
            edits.set(at, new.row, parse_column(&[texts], new.rows.schema_ref().field(at))?);
        }
        let value = urls.filter_map(|position, _| elements.remove(&position));
        edits.blobs.push((self.blob, new.row, value));
        edits.failures.push((new.row, nth, left));
        Ok(origins.len() as u64)
    }
}
