//! Finds equal BLOBs and near images, and marks them.

mod grouping;

use std::path::PathBuf;
use std::sync::Arc;

use arrow_array::{BooleanArray, Int64Array};
use arrow_schema::{DataType, Field};
use blobflow_columns::column::{self, ColumnError};
use blobflow_runtime::{CancellationToken, Job, ahead};
use blobflow_table::{Addition, Chosen, Edit, Editor, ErasedRows, Table, TableScan, rows_in};
use futures::{StreamExt, TryStreamExt, stream};
use serde::Serialize;
use tokio::task::spawn_blocking;

use self::grouping::{Columns, Grouped, Grouper, row_bytes};
use super::describe::{Describe, Described, Fact};
use super::{DEFAULT_MEMORY, despite_expiry, edit_error, has_value};
use crate::jobs::error::Error;
use crate::jobs::scan::Scan;

/// Beyond this many bits, unrelated images match.
const FARTHEST: u32 = 16;
const BATCHES_AHEAD: usize = 8;

type OnProgress<'a> = &'a (dyn Fn(u64, u64) + Send + Sync);

/// What `blobflow dedupe` does. It computes the hashes that are missing, and removes nothing.
///
/// Beside the BLOB column `NAME` it fills `NAME_group`, which a group's rows share, and `NAME_duplicate`,
/// which is false for the one with the most pixels. A row without a BLOB has NULL in both. A later run
/// splits no group and keeps their ids, unless it finds that two are one.
///
/// ```no_run
/// use blobflow::{curate::Dedupe, table::Table};
///
/// # async fn run() -> Result<(), Box<dyn std::error::Error>> {
/// let found = Dedupe::new(Table::new("lake", "images")?).near(4).run(|_done, _total| {}).await?;
/// println!("{} of {} rows are duplicates", found.duplicates, found.rows);
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Dedupe {
    table: Table,
    near: Option<u32>,
    regroups: bool,
    column: Option<String>,
    memory: u64,
    spill_dir: PathBuf,
}

/// What a [`Dedupe`] found.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Duplicates {
    /// The rows that have a BLOB.
    pub rows: u64,
    /// Their groups, those of one row included.
    pub groups: u64,
    /// The rows that their group does not keep.
    pub duplicates: u64,
    /// The rows of the largest group.
    pub largest: u64,
    /// The rows whose earlier group has been joined to another.
    pub regrouped: u64,
    /// The rows whose hashes it computed.
    pub hashed: u64,
    /// Its last snapshot, if it changed any row.
    pub snapshot: Option<i64>,
}

impl Dedupe {
    /// Finds equal bodies in the table's only BLOB column.
    pub fn new(table: Table) -> Self {
        Self {
            table,
            near: None,
            regroups: false,
            column: None,
            memory: DEFAULT_MEMORY,
            spill_dir: std::env::temp_dir(),
        }
    }

    /// Also groups images whose perceptual hashes differ in at most this many of 64 bits, up to 16. Two
    /// images that are near a third are in its group.
    pub fn near(self, bits: u32) -> Self {
        Self { near: Some(bits), ..self }
    }

    /// Forgets the earlier groups, as after a search that was too wide.
    pub fn regroup(self, regroups: bool) -> Self {
        Self { regroups, ..self }
    }

    /// Looks at this BLOB column.
    pub fn column(self, name: impl Into<String>) -> Self {
        Self { column: Some(name.into()), ..self }
    }

    /// The budget in bytes (512 MiB). A table needs 32 for each row, or 45 with [`Dedupe::near`], and
    /// is refused otherwise.
    pub fn memory(self, memory: u64) -> Self {
        Self { memory, ..self }
    }

    /// Where the indexes go that outgrow their memory. The default is the temp directory.
    pub fn spill_dir(self, folder: impl Into<PathBuf>) -> Self {
        Self { spill_dir: folder.into(), ..self }
    }

    /// Marks the rows. `progress` gets the rows done and their total, for each phase in turn.
    pub async fn run(
        &self,
        progress: impl Fn(u64, u64) + Send + Sync,
    ) -> Result<Duplicates, Error> {
        if self.near > Some(FARTHEST) {
            return Err(Error::Invalid(format!(
                "unrelated images differ in about 32 bits; search within {FARTHEST}, such as 4"
            )));
        }
        let table = TableScan::open(&self.table).await?;
        let blob = Described::of(&table, self.column.as_deref())?;
        let fields = [("group", DataType::Int64), ("duplicate", DataType::Boolean)];
        let fields = fields.map(|(fact, kind)| Field::new(blob.column(fact), kind, true));
        let names = fields.each_ref().map(|field| field.name().clone());
        let own = ErasedRows::of(&table).await?.cleared;
        if let Some(name) = names
            .iter()
            .find(|it| column::position(table.schema(), it).is_some() && !own.contains(it))
        {
            return Err(ColumnError::new(
                name,
                "the table has it from a list, and it would be overwritten; rename it",
            )
            .into());
        }
        table.check_editable(Some(&names))?;
        let parts = || async { Ok(table.plan_whole(table.latest().await?.id).await?) };
        self.check_memory(rows_in(&despite_expiry(parts).await?))?;

        let (sha256, hashed) = self.hash(&table, &blob, &progress).await?;
        let addition = Addition { fields: &fields, erasable: &names, options: &|_| Vec::new() };
        let (table, [group, duplicate]) =
            (self.table.add_to_schema(addition).await?, names.clone());
        let sides = [["original_width", "original_height"], ["width", "height"]];
        let sides = sides.map(|pair| pair.map(|fact| blob.column(fact))).into();
        let columns = Columns {
            sha256,
            phash: self.near.map(|_| blob.column("phash")),
            sides,
            group,
            duplicate,
        };
        let (grouped, found) = despite_expiry(|| self.group(&table, &columns, &progress)).await?;
        let edit = Edit::set(columns.hashes(), names.into(), move |stored| {
            let (mut rows, mut groups, mut duplicates) = (Vec::new(), Vec::new(), Vec::new());
            for (row, likeness) in columns.likenesses(&stored.rows)?.into_iter().enumerate() {
                let found =
                    likeness.map(|it| grouped.get(it.in_row(stored.names[row]))).transpose();
                if let Some((group, is_duplicate)) = found.map_err(Error::Spill)?.flatten() {
                    rows.push(row);
                    groups.push(group);
                    duplicates.push(is_duplicate);
                }
            }
            Ok(Chosen {
                rows,
                values: vec![
                    Arc::new(Int64Array::from(groups)),
                    Arc::new(BooleanArray::from(duplicates)),
                ],
            })
        });
        let edited = Editor::new(&self.table).run(&edit, &progress).await.map_err(edit_error)?;
        Ok(Duplicates { hashed, snapshot: edited.snapshot, ..found })
    }

    fn check_memory(&self, rows: u64) -> Result<(), Error> {
        let needed = rows * row_bytes(self.near.is_some()) / 5 * 8;
        match rows <= u32::MAX.into() {
            true if needed <= self.memory => Ok(()),
            true => Err(Error::TooManyRows {
                rows,
                needed: needed.next_multiple_of(if needed > 1 << 30 { 1 << 30 } else { 1 << 20 }),
            }),
            false => Err(Error::Invalid(format!(
                "the table has {rows} rows, and at most {} can be grouped",
                u32::MAX
            ))),
        }
    }

    /// Computes the hashes that are missing. Gives the column of the bodies' hashes, and how many rows it read.
    async fn hash(
        &self,
        table: &TableScan,
        blob: &Described,
        progress: OnProgress<'_>,
    ) -> Result<(String, u64), Error> {
        let (served, stored) = (blob.column("sha256"), blob.column(blob.stored_hash()));
        let has = |name: &String| table.schema().index_of(name).is_ok();
        // The two kinds cannot be compared, but those of the fetch spare reading the bytes.
        if self.near.is_none() && has(&served) && !has(&stored) {
            let quoted = |name: &str| format!("\"{}\"", name.replace('"', "\"\""));
            let lacking =
                format!("{} IS NOT NULL AND {} IS NULL", quoted(&blob.name), quoted(&served));
            let lacking =
                Scan::new(self.table.clone()).select([&blob.name]).filter(lacking.parse()?);
            if !has_value(lacking.blob_sizes(true)).await? {
                return Ok((served, 0));
            }
        }
        let fact = if self.near.is_some() { Fact::Phash } else { Fact::Sha256 };
        let mut describe =
            Describe::new(self.table.clone(), [fact]).column(&blob.name).memory(self.memory);
        // A BLOB that is no image can still have copies.
        describe.in_passing.push(Fact::Sha256);
        Ok((stored, describe.run(progress).await?.rows))
    }

    async fn group(
        &self,
        table: &TableScan,
        columns: &Columns,
        progress: OnProgress<'_>,
    ) -> Result<(Grouped, Duplicates), Error> {
        let names = [
            columns.hashes(),
            columns.sides.concat(),
            vec![columns.group.clone(), columns.duplicate.clone()],
        ]
        .concat();
        let is_forgotten = |name: &String| self.regroups && *name == columns.group;
        let names =
            names.iter().filter(|it| table.schema().index_of(it).is_ok() && !is_forgotten(it));
        let scan = table.project(names.chain(table.definition().primary_keys()))?;
        let parts = scan.plan_whole(scan.latest().await?.id).await?;
        let (total, mut done) = (rows_in(&parts), 0);
        self.check_memory(total)?;
        let (scratch, stop) = (
            Job::builder("").spill_root(&self.spill_dir).build().spill_dir()?,
            CancellationToken::new(),
        );
        let _stops_when_dropped = stop.clone().drop_guard();
        let room = (self.memory, scratch.path());
        let mut grouper =
            Grouper::new(columns.clone(), table.has_primary_key(), total as usize, room, &stop);
        let mut batches =
            ahead(stream::iter(parts).flat_map(move |part| scan.read_stored(&part)), BATCHES_AHEAD);
        while let Some(stored) = batches.try_next().await? {
            done += stored.names.len() as u64;
            grouper = spawn_blocking(move || grouper.push(&stored).map(|()| grouper)).await??;
            progress(done.min(total), total);
        }
        let distance = self.near.unwrap_or(0);
        spawn_blocking(move || grouper.finish(distance)).await?.map_err(Error::Spill)
    }
}
