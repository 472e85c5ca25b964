//! The columns that a computation fills, which rows lack them, and what the table records of it.

use arrow_array::cast::AsArray;
use arrow_array::{Array, RecordBatch};
use blobflow_blob::side_column::{self, COMPUTED_OPTION, SideColumn};
use blobflow_columns::column::{self, ColumnError};
use blobflow_runtime::Setting;
use blobflow_table::{ErasedRows, TableScan};
use paimon::spec::TableSchema;
use serde::{Deserialize, Serialize};

use crate::jobs::error::Error;

const FIRST_VERSION: &str = "1";
const VERSION: Setting = Setting { method: "Compute::version", flag: "version" };

/// What a table remembers of a user's computation.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Recorded {
    /// That of its first column, after which the error and version columns are named.
    name: String,
    columns: Vec<String>,
    /// The function's name when it last ran.
    function: String,
    version: String,
    /// Set if rows may have values that it did not compute. They count as of this version.
    foreign: Option<String>,
}

impl Recorded {
    fn all(table: &TableSchema) -> impl Iterator<Item = Self> {
        let options = table.options().iter().filter(|it| it.0.starts_with(COMPUTED_OPTION));
        options.filter_map(|(_, json)| serde_json::from_str(json).ok())
    }

    fn to_option(&self) -> (String, String) {
        (format!("{COMPUTED_OPTION}{}", self.name), serde_json::json!(self).to_string())
    }

    /// The options that keep computations off the values that another job puts into `columns`.
    pub fn with_foreign_values(table: &TableSchema, columns: &[String]) -> Vec<(String, String)> {
        let all = Self::all(table)
            .filter(|it| it.foreign.is_none() && it.columns.iter().any(|it| columns.contains(it)));
        all.map(|it| Self { foreign: Some(it.version.clone()), ..it }.to_option()).collect()
    }
}

/// What a user has said of a computation.
#[derive(Clone, Debug)]
pub(crate) struct Function {
    pub name: String,
    pub version: Option<String>,
    pub retries_failed: bool,
}

#[derive(Clone, Debug)]
pub(crate) struct Outputs {
    pub columns: Vec<String>,
    kind: Kind,
}

#[derive(Clone, Debug)]
enum Kind {
    /// A row is due if one of these columns is NULL, and its other values stay.
    Facts { needed: Vec<String> },
    /// A row is due unless its version column has the version.
    Function { record: Recorded, error: String, version: String, retries_failed: bool },
}

impl Outputs {
    /// Columns that describe a BLOB.
    pub fn of_facts(columns: Vec<String>, needed: Vec<String>) -> Self {
        Self { columns, kind: Kind::Facts { needed } }
    }

    /// Those that a function of this name gave when it last ran.
    pub fn recorded(table: &TableScan, function: &Function) -> Option<Self> {
        let record = Recorded::all(table.definition()).find(|it| it.function == function.name)?;
        Some(Self::of(record, function))
    }

    fn of(mut record: Recorded, function: &Function) -> Self {
        record.version = function.version.clone().unwrap_or(record.version);
        record.function.clone_from(&function.name);
        let (error, version) = (
            SideColumn::Error.field(&record.name).name().clone(),
            side_column::name(&record.name, "version"),
        );
        let (columns, retries_failed) = (record.columns.clone(), function.retries_failed);
        Self { columns, kind: Kind::Function { record, error, version, retries_failed } }
    }

    /// Those of a function that has given the columns `names`.
    pub async fn learn(
        table: &TableScan,
        function: &Function,
        names: &[String],
    ) -> Result<Self, Error> {
        let (schema, errors) = (table.schema(), ErasedRows::of(table).await?.errors);
        let spelled = |name: &String| {
            column::position(schema, name).map_or(name, |at| schema.field(at).name()).clone()
        };
        let columns: Vec<_> = names.iter().map(spelled).collect();
        let exists = |name: &&String| schema.index_of(name).is_ok();
        let is_blob = |name: &&String| {
            table.blob_columns().iter().any(|at| schema.field(*at).name() == *name)
        };
        let only_new = "have the function give only the columns that it computes";
        let is_own = |name: &&String| {
            is_blob(name) || errors.contains(name) || name.eq_ignore_ascii_case("_ROW_ID")
        };
        if let Some(name) = columns.iter().find(is_own) {
            return Err(ColumnError::new(name, format!("blobflow fills it; {only_new}")).into());
        }
        table.check_editable(Some(&columns))?;
        let overlaps = |it: &Recorded| it.columns.iter().any(|name| columns.contains(name));
        if let Some(record) = Recorded::all(table.definition()).find(overlaps) {
            let is_new = function.version.as_ref().is_some_and(|it| *it != record.version);
            if !is_new && !is_same_set(&record.columns, &columns) {
                return Err(Error::Invalid(format!(
                    "the function gives {columns:?}, and the table has {:?} from one function; give \
                     those, or set a new {VERSION} to compute all rows again",
                    record.columns
                )));
            }
            let columns = if is_new { columns } else { record.columns.clone() };
            return Ok(Self::of(Recorded { columns, ..record }, function));
        }
        let (old, new): (Vec<_>, Vec<_>) = columns.iter().partition(exists);
        if let (Some(name), Some(_)) = (old.first(), new.first()) {
            return Err(
                ColumnError::new(name, format!("the table has it already; {only_new}")).into()
            );
        }
        let name =
            columns.first().ok_or(Error::Invalid("the function gives no column".into()))?.clone();
        let version = function.version.clone().unwrap_or(FIRST_VERSION.to_owned());
        let foreign = new.is_empty().then(|| version.clone());
        if foreign.is_some() {
            tracing::warn!(
                "the table has {columns:?} already, so only rows without a value get one; a later run \
                 with a new {VERSION} replaces all values, and another name keeps both"
            );
        }
        let outputs = Self::of(
            Recorded { name, columns, function: String::new(), version, foreign },
            function,
        );
        let is_taken = |name: &&String| {
            column::position(schema, name).is_some() || outputs.columns.contains(name)
        };
        let taken = outputs.marks().find(is_taken).cloned();
        match taken {
            Some(name) => Err(ColumnError::new(
                &name,
                "a computation adds a column of this name; give its first column another",
            )
            .into()),
            None => Ok(outputs),
        }
    }

    pub fn has_columns(&self, names: &[String]) -> bool {
        is_same_set(&self.columns, names)
    }

    /// Whether the table had the columns before, or another job has put values into them.
    pub fn has_foreign_values(&self) -> bool {
        matches!(&self.kind, Kind::Function { record, .. } if record.foreign.is_some())
    }

    /// The error column and the version column, if it has them.
    pub fn marks(&self) -> impl Iterator<Item = &String> {
        match &self.kind {
            Kind::Function { error, version, .. } => vec![error, version].into_iter(),
            Kind::Facts { .. } => Vec::new().into_iter(),
        }
    }

    pub fn version(&self) -> Option<&str> {
        match &self.kind {
            Kind::Function { record, .. } => Some(&record.version),
            Kind::Facts { .. } => None,
        }
    }

    /// The table option that records it.
    pub fn options(&self, table: &TableSchema) -> Vec<(String, String)> {
        let Kind::Function { record, .. } = &self.kind else { return Vec::new() };
        let mut others: Vec<_> = Recorded::all(table).collect();
        let earlier = others.extract_if(.., |it| it.name == record.name).next();
        let foreign = record.foreign.clone().or(earlier.and_then(|it| it.foreign));
        // A function that now gives other columns is no longer theirs.
        let left = others.into_iter().filter(|it| it.function == record.function);
        let left = left.map(|it| Recorded { function: String::new(), ..it });
        left.chain([Recorded { foreign, ..record.clone() }]).map(|it| it.to_option()).collect()
    }

    /// The columns that [`Outputs::are_due`] looks at. Values may be large, so it spares them if it can.
    pub fn tested(&self) -> Vec<String> {
        match &self.kind {
            Kind::Facts { needed } => needed.clone(),
            Kind::Function { .. } => self
                .marks()
                .chain(self.columns.iter().filter(|_| self.has_foreign_values()))
                .cloned()
                .collect(),
        }
    }

    /// For each row, whether it is to be computed. A column that `rows` lack is NULL.
    pub fn are_due(&self, rows: &RecordBatch) -> Vec<bool> {
        let columns = |names: &[String]| -> Vec<_> {
            names.iter().map(|name| rows.column_by_name(name)).collect()
        };
        let has = |column: &Option<&arrow_array::ArrayRef>, row| {
            column.is_some_and(|it| it.is_valid(row))
        };
        let all = 0..rows.num_rows();
        match &self.kind {
            Kind::Facts { needed } => {
                let needed = columns(needed);
                all.map(|row| !needed.iter().all(|it| has(it, row))).collect()
            }
            Kind::Function { record, error, version, retries_failed } => {
                let (values, errors) = (columns(&self.columns), rows.column_by_name(error));
                let versions =
                    rows.column_by_name(version).and_then(|it| it.as_string_opt::<i32>());
                let version_of = |row| match versions.filter(|it| it.is_valid(row)) {
                    Some(versions) => Some(versions.value(row)),
                    None => {
                        record.foreign.as_deref().filter(|_| values.iter().any(|it| has(it, row)))
                    }
                };
                all.map(|row| {
                    version_of(row) != Some(&record.version)
                        || (*retries_failed && has(&errors, row))
                })
                .collect()
            }
        }
    }
}

fn is_same_set(one: &[String], other: &[String]) -> bool {
    one.len() == other.len()
        && one.iter().all(|name| other.iter().any(|it| column::is_same(it, name)))
}
