//! Sets columns from a list, on the rows that have its keys.

mod list;
mod new_column;

use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use arrow_array::{BooleanArray, RecordBatch};
use arrow_schema::{Field, Schema};
use blobflow_columns::column::{self, ColumnError};
use blobflow_lists::Files;
use blobflow_lists::setting::SELECT;
use blobflow_runtime::{CancellationToken, Job, JobError, Setting, lock};
use blobflow_table::{Addition, Chosen, Edit, Editor, ErasedRows, StoredRows, Table, TableScan};
use serde::Serialize;
use tokio::task::spawn_blocking;

use self::list::{KeyedList, ListBuilder};
use self::new_column::NewColumn;
use super::compute::Recorded;
use super::types::{field_for, fitted};
use super::{DEFAULT_MEMORY, edit_error, has_value};
use crate::jobs::error::Error;
use crate::jobs::pass;
use crate::jobs::scan::Scan;

const ADD_COLUMNS: Setting = Setting { method: "Update::add_columns", flag: "add-columns" };
const ON: Setting = Setting { method: "Update::new", flag: "on" };
const MOST_NAMED: usize = 10_000;

/// What `blobflow update` does. Each row whose key is in the list gets the list's other columns, NULLs
/// included. The [module's example](super) runs one.
///
/// It reads the list whole first, and changes nothing if a value does not fit or a key is repeated with
/// different values. An erasure clears the columns that it adds, and an erased row gets no value there.
#[must_use]
pub struct Update {
    table: Table,
    list: Files,
    on: Vec<String>,
    adds_columns: bool,
    memory: u64,
    spill_dir: PathBuf,
}

/// What an [`Update`] did.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Updated {
    /// The rows that got a different value.
    pub rows: u64,
    /// The columns that it set.
    pub columns: Vec<String>,
    /// How many of the list's keys the table has.
    pub matched: u64,
    /// How many it lacks.
    pub unmatched: u64,
    /// The first 10,000 of those. A URL's password or signature is masked.
    pub unmatched_values: Vec<String>,
    /// Its last snapshot, if it changed any row.
    pub snapshot: Option<i64>,
}

impl Update {
    /// Joins `list` to the table by the columns `on`. An append table also has `_ROW_ID`.
    pub fn new(table: Table, list: Files, on: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let (on, spill_dir) = (on.into_iter().map(Into::into).collect(), std::env::temp_dir());
        Self { table, list, on, adds_columns: false, memory: DEFAULT_MEMORY, spill_dir }
    }

    /// Adds the list's columns that the table lacks. Otherwise they are refused.
    ///
    /// A column of a text format becomes numbers or booleans if all its values are such.
    /// Lists of doubles become `ARRAY<FLOAT>`, which Paimon can index, unless they have fewer than 16
    /// numbers and would lose digits.
    pub fn add_columns(self, adds_columns: bool) -> Self {
        Self { adds_columns, ..self }
    }

    /// The budget in bytes (512 MiB). A larger list is joined from disk.
    pub fn memory(self, memory: u64) -> Self {
        Self { memory, ..self }
    }

    /// Where it goes then. The default is the temp directory.
    pub fn spill_dir(self, folder: impl Into<PathBuf>) -> Self {
        Self { spill_dir: folder.into(), ..self }
    }

    /// Updates the rows. `progress` gets the rows done and their total, which is 0 while the list is read.
    pub async fn run(self, progress: impl Fn(u64, u64) + Send + Sync) -> Result<Updated, Error> {
        let Self { table, list, on, adds_columns, memory, spill_dir } = self;
        let scan = TableScan::open(&table).await?.with_row_ids();
        let list =
            on.iter().fold(list.storage(table.storage()), |list, name| list.require(name.trim()));
        let (list, input) = pass::with_schema(list.fit_to(scan.schema().clone())).await?;
        let fields = fields_of(&scan, &input, &on, adds_columns).await?;
        let names: Vec<_> = fields.iter().map(|field| field.name().clone()).collect();
        let (keys, sets) = names.split_at(on.len());

        let (scratch, stop) =
            (Job::builder("").spill_root(spill_dir).build().spill_dir()?, CancellationToken::new());
        let _stops_when_dropped = stop.clone().drop_guard();
        let is_new = |name: &String| scan.schema().index_of(name).is_err();
        let new = names.iter().map(|it| is_new(it).then(|| NewColumn::new(!list.has_types())));
        let builder =
            ListBuilder::new(fields, new.collect(), keys.len(), memory, scratch.path(), stop);
        let (list, added) = read(list, builder, &scratch, &progress).await?;
        let erasable = not_from_lists(&scan, sets).await?;
        let options = &|table: &_| Recorded::with_foreign_values(table, sets);
        let scan =
            table.add_to_schema(Addition { fields: &added, erasable: &erasable, options }).await?;

        let (edit, editor) = (edit_of(&scan, list.clone(), keys, sets).await?, Editor::new(&table));
        // Only a merge of a primary-key table's files tells its rows from their old versions.
        let counted = match scan.has_primary_key() {
            true => Some(editor.count(&edit, &progress).await.map_err(edit_error)?),
            false => None,
        };
        let edited = match counted {
            Some(0) => Default::default(),
            _ => editor.run(&edit, &progress).await.map_err(edit_error)?,
        };
        editor.make_indexable(sets).await?;
        let (matched, unmatched, unmatched_values) =
            spawn_blocking(move || list.tally(MOST_NAMED)).await??;
        let (rows, snapshot) = (counted.unwrap_or(edited.rows), edited.snapshot);
        Ok(Updated { rows, columns: sets.to_vec(), matched, unmatched, unmatched_values, snapshot })
    }
}

/// The columns of the key, and then the list's others, as the table has them or could.
async fn fields_of(
    scan: &TableScan,
    input: &Schema,
    on: &[String],
    adds_columns: bool,
) -> Result<Vec<Field>, Error> {
    let (table, errors) = (scan.schema(), ErasedRows::of(scan).await?.errors);
    let lacking = |name: &str, remedy: &str| {
        ColumnError::new(
            name,
            format!("the table lacks it, and has {}{remedy}", column::names(table)),
        )
    };
    let mut fields = Vec::<Field>::new();
    for name in on {
        let at = column::position(table, name.trim()).ok_or_else(|| lacking(name, ""))?;
        fields.push(table.field(at).clone().with_nullable(true));
    }
    for field in input
        .fields()
        .iter()
        .filter(|it| !on.iter().any(|name| column::is_same(name.trim(), it.name())))
        .filter(|it| !blobflow_fetch::attachment::is_column(it.name()))
    {
        fields.push(match column::position(table, field.name()) {
            Some(at) => table.field(at).clone(),
            None if adds_columns => field_for(field.name(), field.data_type()),
            None => {
                return Err(lacking(
                    field.name(),
                    &format!("; add it with {ADD_COLUMNS}, or leave it out with {SELECT}"),
                )
                .into());
            }
        });
    }
    for (nth, name) in fields.iter().map(Field::name).enumerate() {
        let is_blob = scan.blob_columns().iter().any(|at| table.field(*at).name() == name);
        let is_key = name.eq_ignore_ascii_case("_ROW_ID")
            || scan.check_editable(Some(std::slice::from_ref(name))).is_err();
        let problem = if is_blob || (nth >= on.len() && errors.contains(name)) {
            format!("only a fetch fills it; leave it out with {SELECT}")
        } else if nth >= on.len() && is_key {
            scan.check_editable(Some(&[]))?;
            format!(
                "it tells where a row lies, so it cannot change; add it to {ON}, or leave it out with {SELECT}"
            )
        } else {
            continue;
        };
        return Err(ColumnError::new(name, problem).into());
    }
    if on.is_empty() || fields.len() == on.len() {
        return Err(Error::Invalid(format!(
            "the list needs a column to join {ON} and another to set; it has {}",
            column::names(input)
        )));
    }
    Ok(fields)
}

/// Those of `names` that no list has filled: the table lacks them, an erasure clears them already, or
/// they have no value.
async fn not_from_lists(table: &TableScan, names: &[String]) -> Result<Vec<String>, Error> {
    let (cleared, mut found) = (ErasedRows::of(table).await?.cleared, Vec::new());
    for name in names {
        let may_be_own = table.schema().index_of(name).is_ok() && !cleared.contains(name);
        if !may_be_own || !has_value(Scan::new(table.address().clone()).select([name])).await? {
            found.push(name.clone());
        }
    }
    Ok(found)
}

/// Also gives the columns to add to the table.
async fn read(
    list: Files,
    builder: ListBuilder,
    scratch: &blobflow_runtime::SpillDir,
    progress: &(dyn Fn(u64, u64) + Send + Sync),
) -> Result<(Arc<KeyedList>, Vec<Field>), Error> {
    let (shared, (counts, mut count)) =
        (Arc::new(Mutex::new(Some(builder))), tokio::sync::watch::channel(0));
    let builder = shared.clone();
    let reading = pass::read(list, scratch, move |rows| {
        counts.send_modify(|count| *count += rows.num_rows() as u64);
        Ok(lock(&builder).iter_mut().try_for_each(|builder| builder.push(&rows))?)
    });
    let showing = async {
        while count.changed().await.is_ok() {
            let rows = *count.borrow_and_update();
            progress(rows, 0);
        }
        std::future::pending().await
    };
    let read = tokio::select! { read = reading => read, never = showing => never };
    read.map_err(|error| match error {
        JobError::Task { cause, .. } if cause.is::<Error>() => {
            cause.downcast().map_or_else(Error::Values, |own| *own)
        }
        other => other.into(),
    })?;
    let builder = lock(&shared).take().ok_or(JobError::Ended)?;
    let added = builder.new_fields();
    Ok((spawn_blocking(move || builder.finish()).await??.into(), added))
}

async fn edit_of(
    scan: &TableScan,
    list: Arc<KeyedList>,
    keys: &[String],
    sets: &[String],
) -> Result<Edit, Error> {
    let erased = ErasedRows::of(scan).await?;
    let fields = sets.iter().map(|name| column::find(scan.schema(), name).map(|it| it.1.clone()));
    let (fields, keys) = (fields.collect::<Result<Vec<_>, _>>()?, keys.to_vec());
    let (reads, sets) =
        ([&keys[..], &erased.errors].concat(), fields.iter().map(|it| it.name().clone()).collect());
    Ok(Edit::set(reads, sets, move |StoredRows { rows, are_current, .. }| {
        let key = keys.iter().map(|name| rows.schema_ref().index_of(name));
        let key: RecordBatch = rows.project(&key.collect::<Result<Vec<_>, _>>()?)?;
        let found = list.find(key.columns())?.into_iter().enumerate();
        let (chosen, numbers): (Vec<_>, Vec<_>) =
            found.filter_map(|(row, it)| Some((row, it?))).unzip();
        let current = chosen.iter().zip(&numbers).filter(|it| are_current[*it.0]);
        current.for_each(|(_, number)| list.account_for(*number));
        let (listed, marked) = (list.take(&numbers)?, erased.marked(rows));
        let is_erased = BooleanArray::from_iter(chosen.iter().map(|row| Some(marked[*row])));
        let mut values = Vec::new();
        for (field, column) in fields.iter().zip(&listed.columns()[keys.len()..]) {
            let (column, is_cleared) =
                (fitted(column, field)?, erased.cleared.contains(field.name()));
            values.push(if is_cleared {
                arrow_select::nullif::nullif(&column, &is_erased)?
            } else {
                column
            });
        }
        Ok(Chosen { rows: chosen, values })
    }))
}
