//! The columns that an erasure reads and changes.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, BooleanArray, RecordBatch, StringArray};
use arrow_schema::{DataType, Field};
use blobflow_blob::takedown::{Digest, ERASED, ValueColumn, ValueKind};
use blobflow_blob::{
    HASH_OPTION, SOURCE_OPTION, SideColumn, TRANSFORM_OPTION, arrays, side_column,
};
use blobflow_columns::batch::cast_strictly;
use blobflow_columns::column;
use paimon::spec::TableSchema;

use crate::base::blob_cells::has_blob_files;
use crate::base::read_error::named;
use crate::{ReadError, TableScan};

/// The prefix of the table option that names the columns that jobs fill beside a BLOB column, one
/// on each line.
pub const DERIVED_OPTION: &str = "blobflow.derived.";

/// The columns that jobs have filled beside the BLOB column `blob`. A list's own may have similar names.
pub fn derived_columns(table: &TableSchema, blob: &str) -> Vec<String> {
    let option = |prefix| table.options().get(&format!("{prefix}{blob}"));
    if let Some(names) = option(DERIVED_OPTION) {
        return names.lines().map(str::to_owned).collect();
    }
    let facts = side_column::FACTS.into_iter().take(option(TRANSFORM_OPTION).map_or(3, |_| 10));
    let later = || table.fields().iter().skip_while(|field| field.name() != blob);
    let names = facts.map(|fact| side_column::name(blob, fact));
    names.filter(|name| later().any(|field| column::is_same(field.name(), name))).collect()
}

/// All names are as the table spells them.
pub(crate) struct Columns {
    pub blobs: Vec<BlobColumn>,
    /// Their error columns.
    pub errors: Vec<String>,
    /// The error columns that the table lacks.
    pub missing: Vec<String>,
    /// The columns that describe the BLOBs: details, and those that a transform or an edit fills.
    pub details: Vec<String>,
}

#[derive(Clone)]
pub(crate) struct BlobColumn {
    pub name: String,
    pub urls: Option<ValueColumn>,
    /// `NAME_sha256`
    pub hashes: Option<String>,
    /// Whether its stored bytes may differ from the served ones.
    pub is_transformed: bool,
}

impl BlobColumn {
    /// The hash of a row's bytes as they were served, in hex.
    pub fn served_hash<'a>(&self, rows: &'a RecordBatch, row: usize) -> Option<&'a str> {
        text_at(rows, self.hashes.as_ref()?, row)
    }

    /// Each row's URLs.
    pub fn urls_in(&self, rows: &RecordBatch) -> Result<Vec<Vec<Digest>>, ReadError> {
        let mut all = vec![Vec::new(); rows.num_rows()];
        if let Some(urls) = &self.urls {
            urls.visit(named(rows, &urls.name)?, |row, url, _| all[row].push(url))?;
        }
        Ok(all)
    }

    /// The columns that tell where its bytes came from.
    pub fn sources(&self) -> impl Iterator<Item = &String> {
        self.urls.iter().map(|urls| &urls.name).chain(&self.hashes)
    }
}

impl Columns {
    /// `scan` must have all columns.
    pub fn of(scan: &TableScan) -> Self {
        let (table, schema) = (scan.definition(), scan.schema());
        let text = |name: &str| {
            let field = schema.field(column::position(schema, name)?);
            arrays::shape(field).2.data_type().is_string().then_some(field)
        };
        let (mut blobs, mut errors, mut missing) = (Vec::new(), Vec::new(), Vec::new());
        let mut described = Vec::new();
        for blob in table.fields().iter().filter(|field| has_blob_files(table, field)) {
            let name = blob.name();
            let option = |prefix| table.options().get(&format!("{prefix}{name}"));
            let side = |side: SideColumn| {
                let field = text(side.field(name).name()).filter(|it| it.data_type().is_string());
                field.map(|field| field.name().clone())
            };
            match side(SideColumn::Error) {
                Some(error) => errors.push(error),
                None => missing.push(SideColumn::Error.field(name).name().clone()),
            }
            let derived = derived_columns(table, name);
            described.extend(derived.iter().filter_map(|name| column::position(schema, name)));
            let urls = option(SOURCE_OPTION).and_then(|source| text(source));
            blobs.push(BlobColumn {
                name: name.to_owned(),
                urls: urls.map(|field| ValueColumn::new(field, ValueKind::Url)),
                hashes: side(SideColumn::Sha256),
                is_transformed: option(TRANSFORM_OPTION).is_some(),
            });
        }
        let inputs = table.options().iter().filter(|(key, _)| {
            key.starts_with(SOURCE_OPTION)
                || key.starts_with(HASH_OPTION)
                || *key == "sequence.field"
        });
        let kept = table.primary_keys().iter().chain(table.partition_keys()).chain(&errors);
        let kept: Vec<_> = (kept.chain(blobs.iter().map(|blob| &blob.name)).map(String::as_str))
            .chain(inputs.flat_map(|(_, names)| names.split(',')))
            .collect();
        let is_detail = |it: &&Field| it.is_nullable() && !kept.contains(&it.name().as_str());
        let details = described.into_iter().map(|at| schema.field(at)).filter(is_detail);
        let details = details.map(|field| field.name().clone()).collect();
        Self { blobs, errors, missing, details }
    }

    /// The columns in which an erasure changes values.
    pub fn changed(&self) -> impl Iterator<Item = &String> {
        self.blobs.iter().map(|blob| &blob.name).chain(&self.errors).chain(&self.details)
    }

    /// Whether every error column of a row says that it is erased.
    pub fn says_erased(&self, rows: &RecordBatch, row: usize) -> bool {
        self.missing.is_empty()
            && self.errors.iter().all(|it| text_at(rows, it, row) == Some(ERASED))
    }

    /// Whether a row holds a BLOB, or anything that describes one.
    pub fn has_remains(&self, rows: &RecordBatch, row: usize) -> bool {
        let mut names = self.blobs.iter().map(|blob| &blob.name).chain(&self.details);
        names.any(|name| rows.column_by_name(name).is_some_and(|it| it.is_valid(row)))
    }

    /// Gives the `chosen` rows their reason, and NULL in their BLOBs and details.
    pub fn erase(&self, rows: RecordBatch, chosen: Vec<bool>) -> Result<RecordBatch, ReadError> {
        let ((schema, mut arrays, _), chosen) = (rows.into_parts(), BooleanArray::from(chosen));
        for (field, array) in schema.fields().iter().zip(&mut arrays) {
            if self.errors.contains(field.name()) {
                let old = cast_strictly(array, &DataType::Utf8)?;
                let pairs = old.as_string::<i32>().iter().zip(chosen.values());
                let new: StringArray =
                    pairs.map(|(old, hit)| hit.then_some(ERASED).or(old)).collect();
                *array = cast_strictly(&(Arc::new(new) as ArrayRef), field.data_type())?;
            } else if self.changed().any(|name| name == field.name()) {
                *array = arrow_select::nullif::nullif(array, &chosen)?;
            }
        }
        Ok(RecordBatch::try_new(schema, arrays)?)
    }
}

pub(crate) fn text_at<'a>(rows: &'a RecordBatch, name: &str, row: usize) -> Option<&'a str> {
    let texts = rows.column_by_name(name)?.as_string_opt::<i32>()?;
    texts.is_valid(row).then(|| texts.value(row))
}
