//! How a table's rows become the entries of a store.

use arrow_array::{Array, ArrayRef, BooleanArray, RecordBatch, StringArray};
use arrow_schema::{ArrowError, SchemaRef};
use blobflow_columns::codec::Codec;
use blobflow_runtime::task_for_key;
use blobflow_table::{ReadError, Resolver, TableScan, find_column};

use super::store::{DELETE, MOVE, POINTER, PUT, ROW};
use blobflow_columns::sorter::Sorter;

/// What tells apart the rows that share a lookup key.
#[derive(Debug)]
pub(super) enum Identity {
    /// Nothing: the lookup key is the primary key.
    Key,
    /// The order of arrival, in an append table.
    Ordinal,
    /// The primary key. A pointer from it finds the row when its lookup key changes.
    PrimaryKey(Codec),
}

/// The keys that one task of a join holds: those that routing sends to it, and no NULL.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Share {
    pub task: usize,
    pub tasks: usize,
}

#[derive(Debug)]
pub(super) struct Layout {
    pub schema: SchemaRef,
    pub keys: Codec,
    /// The columns other than the key. A match takes its key from the probe.
    pub values: Codec,
    pub identity: Identity,
}

impl Layout {
    /// `scan` must include the primary key.
    pub fn new(
        scan: &TableScan,
        key_names: &[String],
        resolver: Option<&Resolver>,
    ) -> Result<Self, ReadError> {
        let blobs = scan.blob_columns();
        let schema = match resolver {
            Some(resolver) => resolver.resolved_schema(scan.schema(), &blobs),
            None => scan.schema().clone(),
        };
        let find = |names: &[String]| -> Result<Vec<_>, _> {
            names.iter().map(|name| find_column("table", &schema, name)).collect()
        };
        let (keys, primary) = (find(key_names)?, find(scan.definition().primary_keys())?);
        let unfit = |key: &usize| blobs.contains(key) || schema.field(*key).data_type().is_nested();
        if keys.is_empty() || keys.iter().any(unfit) {
            return Err(ReadError::Invalid(format!(
                "cannot look rows up by {key_names:?}; name one or more columns, none of them \
                 a BLOB, ARRAY, MAP or ROW"
            )));
        }
        let within = |some: &[usize], all: &[usize]| some.iter().all(|it| all.contains(it));
        let identity = if primary.is_empty() {
            Identity::Ordinal
        } else if within(&primary, &keys) && within(&keys, &primary) {
            Identity::Key
        } else {
            Identity::PrimaryKey(Codec::new(&schema, primary)?)
        };
        let others = (0..schema.fields().len()).filter(|column| !keys.contains(column)).collect();
        let (keys, values) = (Codec::new(&schema, keys)?, Codec::new(&schema, others)?);
        Ok(Self { schema, keys, values, identity })
    }

    /// Marks the rows that the index holds: not deletes, and not other tasks' rows.
    pub fn held(
        &self,
        rows: &RecordBatch,
        kinds: Option<&StringArray>,
        share: Option<Share>,
    ) -> Result<BooleanArray, ArrowError> {
        let live = |row| kinds.is_none_or(|kinds| kinds.value(row).starts_with('+'));
        let mut held: Vec<bool> = (0..rows.num_rows()).map(live).collect();
        if let Some(Share { task, tasks }) = share {
            for nulls in self.keys.columns.iter().filter_map(|&key| rows.column(key).nulls()) {
                held.iter_mut().zip(nulls).for_each(|(held, valid)| *held &= valid);
            }
            if tasks > 1 {
                for (held, key) in held.iter_mut().zip(&self.keys.pick(rows.columns())?) {
                    *held &= task_for_key(&key.data(), tasks) == task;
                }
            }
        }
        Ok(held.into())
    }

    /// Adds the store edits for some rows, which are numbered from `first_ordinal`. `are_changes`
    /// says that they may replace earlier rows.
    pub fn edit(
        &self,
        edits: &mut Sorter,
        columns: &[ArrayRef],
        held: &BooleanArray,
        first_ordinal: u64,
        are_changes: bool,
    ) -> Result<(), ArrowError> {
        let (keys, values) = (self.keys.pick(columns)?, self.values.pick(columns)?);
        let primary = match &self.identity {
            Identity::PrimaryKey(codec) => Some(codec.pick(columns)?),
            _ => None,
        };
        for (row, held) in held.values().iter().enumerate() {
            let key = keys.row(row).data();
            let value = if self.values.columns.is_empty() { &[] } else { values.row(row).data() };
            match (primary.as_ref().map(|primary| primary.row(row).data()), held) {
                (None, true) if matches!(self.identity, Identity::Ordinal) => {
                    let ordinal = (first_ordinal + row as u64).to_be_bytes();
                    edits.push(&[ROW, key, &ordinal], &[PUT, value]);
                }
                (None, true) => edits.push(&[ROW, key], &[PUT, value]),
                (None, false) => edits.push(&[ROW, key], &[DELETE]),
                (Some(primary), true) if are_changes => {
                    let size = ((ROW.len() + key.len() + primary.len()) as u64).to_le_bytes();
                    edits.push(&[POINTER, primary], &[MOVE, &size, ROW, key, primary, value]);
                }
                (Some(primary), true) => {
                    edits.push(&[ROW, key, primary], &[PUT, value]);
                    edits.push(&[POINTER, primary], &[PUT, ROW, key, primary]);
                }
                (Some(primary), false) => edits.push(&[POINTER, primary], &[DELETE]),
            }
        }
        Ok(())
    }
}
