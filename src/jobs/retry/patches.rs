//! Turns the fetch results for a group into a patch over its rows.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_array::cast::AsArray;
use arrow_schema::DataType;
use blobflow_blob::{BlobValue, arrays};
use blobflow_columns::batch::cast_strictly;
use blobflow_fetch::{Body, Failure, Reason, parse_column};
use blobflow_operators::sink::{Patch, Patcher, Piece};
use blobflow_runtime::TaskError;
use blobflow_table::RowWriter;
use blobflow_table::files::is_blob_file;

use super::columns::{RetryPlan, TargetColumns};
use super::groups::{Group, Slot};
use super::keyed;

/// A cell after its fetches.
pub(super) struct Answer {
    row: usize,
    target: usize,
    /// `None` if no fetch succeeded, so that the old value stays.
    pub value: Option<BlobValue<Piece>>,
    error: Option<String>,
    pub failed: Vec<Reason>,
}

impl Answer {
    /// `bodies` fill the slots that are `None`, in order.
    pub fn new(
        row: usize,
        target: usize,
        slots: BlobValue<Option<Slot>>,
        bodies: Vec<Body>,
    ) -> Self {
        let is_better = bodies.iter().any(|body| !matches!(body, Body::Null(_)));
        let (mut bodies, mut lines, mut failed) = (bodies.into_iter(), Vec::new(), Vec::new());
        let value = slots.filter_map(|_, slot| match slot {
            Some(Slot::Good(descriptor)) => Some(Piece::Kept(descriptor)),
            Some(Slot::Skipped(line)) => {
                lines.extend(line);
                None
            }
            _ => match bodies.next()? {
                Body::Null(failure) => {
                    failed.push(failure.reason);
                    lines.extend(Failure::describe(&[failure]));
                    None
                }
                body => Some(Piece::Fetched(body)),
            },
        });
        let error = (!lines.is_empty()).then(|| lines.join("\n"));
        Self { row, target, value: is_better.then_some(value), error, failed }
    }
}

/// A group with cells that are not written yet.
pub(super) struct OpenGroup {
    group: Arc<Group>,
    /// The group's rewritten columns, with all patches so far.
    pub columns: RecordBatch,
    /// The BLOB columns that have a file over these rows.
    covered: HashSet<String>,
    /// For a primary-key table. One row may be patched several times, and the last must win.
    writer: Option<RowWriter>,
    pub unanswered: usize,
    pub answers: Vec<Answer>,
}

/// New values as text, by column and then by row.
type Edits = BTreeMap<usize, Vec<(usize, BlobValue<String>)>>;

impl OpenGroup {
    pub fn new(group: Arc<Group>, unanswered: usize) -> Self {
        let blob_files = group.part.data_files().iter().filter(|file| is_blob_file(file));
        let covered =
            blob_files.flat_map(|file| file.write_cols.iter().flatten().cloned()).collect();
        let columns = group.columns.clone();
        Self { columns, group, covered, writer: None, unanswered, answers: Vec::new() }
    }

    /// Writes the answers so far into durable files.
    pub async fn patch(
        &mut self,
        plan: &RetryPlan,
        patcher: &Arc<Patcher>,
    ) -> Result<Patch, TaskError> {
        let (mut patch, mut edits) =
            (patcher.over(&self.group.part, &self.group.base), Edits::new());
        let mut edit = |at, row, text| edits.entry(at).or_default().push((row, text));
        let scalar = |text: Option<String>| text.map_or(BlobValue::Null, BlobValue::Scalar);
        let mut values = BTreeMap::<usize, BTreeMap<_, _>>::new();
        let answered = self.answers.iter().map(|answer| answer.row).collect();
        let mut columns = self.columns.clone();
        for Answer { row, target, value, error, .. } in std::mem::take(&mut self.answers) {
            if let Some(at) = plan.targets[target].error() {
                edit(at, row, scalar(error));
            }
            values.entry(target).or_default().extend(value.map(|value| (row, value)));
        }
        for (target, values) in values.into_iter().filter(|it| !it.1.is_empty()) {
            let (column, TargetColumns { blob, beside }) =
                (&plan.fetched.columns[target], &plan.targets[target]);
            let name = column.name();
            let written =
                patch.put_blobs(name, values, !self.covered.insert(name.to_owned())).await?;
            if plan.scan.has_primary_key() {
                columns = keyed::with_descriptors(&columns, *blob, &written)?;
            }
            // The error column, which comes first, also tells of elements that were not fetched again.
            for (nth, at) in
                beside.iter().enumerate().skip(1).filter_map(|(nth, at)| Some((nth, (*at)?)))
            {
                let texts = column.texts(nth, written.iter().map(|(_, value)| &value.facts));
                written.iter().zip(texts).for_each(|((row, _), text)| edit(at, *row, text));
            }
        }
        let columns = edited(&columns, edits)?;
        if columns.columns() != self.columns.columns() {
            if plan.scan.has_primary_key() {
                let rows = keyed::changed_rows(&self.columns, &columns, answered)?;
                patch.upsert(&rows, &mut self.writer).await?;
            } else {
                patch.put_columns(&columns).await?;
            }
            self.columns = columns;
        }
        if !patch.is_empty() {
            patch.sync().await?;
        }
        Ok(patch)
    }
}

fn edited(rows: &RecordBatch, edits: Edits) -> Result<RecordBatch, TaskError> {
    if edits.is_empty() {
        return Ok(rows.clone());
    }
    let mut columns = rows.columns().to_vec();
    for (at, edits) in edits {
        let field = rows.schema_ref().field(at);
        let old = cast_strictly(&columns[at], &arrays::with_elements(field, DataType::Utf8))?;
        let text = |at| arrays::elements(&old).as_string::<i32>().value(at).to_owned();
        let texts = (0..old.len()).map(|row| arrays::positions(&old, row).map(|it| it.map(text)));
        let mut texts = texts.collect::<Result<Vec<_>, _>>()?;
        for (row, new) in edits {
            texts[row] = merged(std::mem::replace(&mut texts[row], BlobValue::Null), new);
        }
        columns[at] = parse_column(&texts, field)?;
    }
    Ok(RecordBatch::try_new(rows.schema(), columns)?)
}

/// Merges two values of a collection. Elements that were not fetched again keep their old values.
fn merged(old: BlobValue<String>, mut new: BlobValue<String>) -> BlobValue<String> {
    let keep = |new: &mut Option<String>, old| *new = new.take().or(old);
    match (&mut new, old) {
        (BlobValue::Array(new), BlobValue::Array(old)) => {
            new.iter_mut().zip(old).for_each(|(new, old)| keep(new, old))
        }
        (BlobValue::Map(new), BlobValue::Map(old)) => {
            new.iter_mut().zip(old).for_each(|(new, old)| keep(&mut new.1, old.1))
        }
        _ => {}
    }
    new
}
