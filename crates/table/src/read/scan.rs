//! Reads a table's snapshots, whole or one change at a time, with BLOBs as descriptors.

use std::collections::HashMap;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{RecordBatch, StringArray};
use arrow_schema::{DataType, Field, FieldRef, Fields, Schema, SchemaRef};
use blobflow_runtime::BoxError;
use futures::future::BoxFuture;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use paimon::arrow::build_target_arrow_schema;
use paimon::spec::{
    BigIntType, CommitKind, DataField, DataFileMeta, ROW_ID_FIELD_ID, ROW_ID_FIELD_NAME, Snapshot,
    TableSchema,
};
use paimon::{DataSplit, IncrementalScanMode};
use serde::{Deserialize, Serialize};

use super::pack_folder::PackFolder;
use super::{check, key_merge, old_changes};
use crate::base::io::AT_ONCE;
use crate::base::names::PACK_MOVER;
use crate::base::{batch_size, deletions, parts};
use crate::metadata::{holders, snapshots};
use crate::{ReadError, Resolver, Table, find_column};

/// Identifies a snapshot, with the details needed to tell what the next one changed. The default
/// stands before the first snapshot.
///
/// It is stored in checkpoints.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SnapshotMark {
    /// The snapshot's id, or 0.
    pub id: i64,
    /// Unique, so it tells this snapshot from one with the same id after a rollback.
    manifest_list: String,
    pub(super) next_row_id: i64,
    index_manifest: Option<String>,
}

impl From<&Snapshot> for SnapshotMark {
    fn from(snapshot: &Snapshot) -> Self {
        Self {
            id: snapshot.id(),
            manifest_list: snapshot.delta_manifest_list().to_owned(),
            next_row_id: snapshot.next_row_id().unwrap_or(0),
            index_manifest: snapshot.index_manifest().map(str::to_owned),
        }
    }
}

/// What a snapshot did to the one before.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    /// It added rows, or upserts and deletes.
    Added,
    /// It touched no file, as a merge of manifests does.
    Nothing,
    /// It moved rows to other files, and left their values as they were.
    Reorganised {
        /// Whether BLOBs moved too. Descriptors into the old files stop working when those files
        /// expire.
        moved_blobs: bool,
    },
    /// It changed rows in a way that added files do not describe.
    Rewritten(&'static str),
}

/// Rows, with their kinds (`+I`, `-U`, `+U`, `-D`) if they are changes to a primary-key table.
pub type Chunk = (RecordBatch, Option<StringArray>);

/// Some columns of a table, in the schema that it had when it was opened.
#[derive(Clone, Debug)]
pub struct TableScan {
    address: Table,
    table: paimon::Table,
    fields: Vec<DataField>,
    schema: SchemaRef,
    /// A tag's name and snapshot, which may have expired.
    tag: Option<Arc<(String, Snapshot)>>,
}

impl TableScan {
    /// Opens all columns.
    pub async fn open(address: &Table) -> Result<Self, ReadError> {
        Self::of(address, address.open().await?)
    }

    pub(crate) fn of(address: &Table, table: paimon::Table) -> Result<Self, ReadError> {
        let fields = table.schema().fields().to_vec();
        let schema = build_target_arrow_schema(&fields).map_err(address.fault("read"))?;
        // The table's field ids would clash with those of a table that the rows go to.
        let plain = |field: &FieldRef| field.as_ref().clone().with_metadata(HashMap::new());
        let schema = Schema::new(schema.fields().iter().map(plain).collect::<Fields>()).into();
        Ok(Self { address: address.clone(), table, fields, schema, tag: None })
    }

    /// Adds the column `_ROW_ID` at the end, if the table has row ids.
    #[must_use]
    pub fn with_row_ids(mut self) -> Self {
        if self.definition().core_options().row_tracking_enabled() {
            let kind = paimon::spec::DataType::BigInt(BigIntType::new());
            self.fields.push(DataField::new(ROW_ID_FIELD_ID, ROW_ID_FIELD_NAME.into(), kind));
            let row_id = Arc::new(Field::new(ROW_ID_FIELD_NAME, DataType::Int64, true));
            self.schema = Schema::new([&self.schema.fields()[..], &[row_id]].concat()).into();
        }
        self
    }

    /// Lets it read the snapshot of the tag `name`, also after its expiry, and gives that snapshot.
    pub async fn use_tag(&mut self, name: &str) -> Result<SnapshotMark, ReadError> {
        let tags = holders::tags(&self.table).await.map_err(self.address.fault("read"))?;
        let names: Vec<_> = tags.iter().map(|it| it.0.clone()).collect();
        let missing =
            || ReadError::Invalid(format!("the table has no tag {name:?}; choose among {names:?}"));
        let tag = tags.into_iter().find(|it| it.0 == name).ok_or_else(missing)?;
        Ok(SnapshotMark::from(&self.tag.insert(tag.into()).1))
    }

    fn tag_of(&self, id: i64) -> Option<&(String, Snapshot)> {
        self.tag.as_deref().filter(|tag| tag.1.id() == id)
    }

    /// Keeps these columns, in this order, each once.
    pub fn project<'a>(
        &self,
        names: impl IntoIterator<Item = &'a String>,
    ) -> Result<Self, ReadError> {
        let mut kept = Vec::new();
        for name in names {
            let column = find_column("table", &self.schema, name)?;
            if !kept.contains(&column) {
                kept.push(column);
            }
        }
        let fields = kept.iter().map(|&column| self.fields[column].clone()).collect();
        Ok(Self { fields, schema: self.schema.project(&kept)?.into(), ..self.clone() })
    }

    /// The open table.
    pub fn table(&self) -> &paimon::Table {
        &self.table
    }

    /// Where the table is.
    pub fn address(&self) -> &Table {
        &self.address
    }

    /// The table's schema, with all columns.
    pub fn definition(&self) -> &TableSchema {
        self.table.schema()
    }

    /// The columns that are read.
    pub fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    /// The same columns in Paimon's types.
    pub(crate) fn fields(&self) -> &[DataField] {
        &self.fields
    }

    /// Whether rows replace each other by key.
    pub fn has_primary_key(&self) -> bool {
        !self.definition().primary_keys().is_empty()
    }

    /// The resolver that turns descriptors into bytes, or `None` if they are to stay descriptors.
    /// The user's choice overrides the table's `option`.
    pub fn resolver(
        &self,
        as_descriptor: Option<bool>,
        option: &str,
        custom: Option<&Resolver>,
    ) -> Result<Option<Resolver>, ReadError> {
        let as_descriptor = as_descriptor.map_or_else(|| self.flag(option), Ok)?;
        let wanted = !as_descriptor && !self.blob_columns().is_empty();
        Ok(wanted.then(|| custom.cloned().unwrap_or_else(|| Resolver::of(&self.table))))
    }

    /// A table option that is false unless set.
    fn flag(&self, option: &str) -> Result<bool, ReadError> {
        let Some(value) = self.definition().options().get(option) else { return Ok(false) };
        value.trim().to_ascii_lowercase().parse().map_err(|_| {
            ReadError::Invalid(format!("the table's {option} is {value:?}; set true or false"))
        })
    }

    /// The positions of the BLOB, `ARRAY<BLOB>` and `MAP<K, BLOB>` columns.
    pub fn blob_columns(&self) -> Vec<usize> {
        let is_blob = |column: &usize| crate::holds_blobs(self.fields[*column].data_type());
        (0..self.fields.len()).filter(is_blob).collect()
    }

    /// The newest snapshot.
    pub async fn latest(&self) -> Result<SnapshotMark, ReadError> {
        loop {
            match snapshots::latest(&self.table).await {
                Err(paimon::Error::SnapshotNotExist { snapshot_id })
                    if self.has_expired(snapshot_id).await => {}
                latest => {
                    let latest = latest.map_err(self.address.fault("read"))?;
                    return Ok(latest.as_ref().map(SnapshotMark::from).unwrap_or_default());
                }
            }
        }
    }

    /// The snapshot with this id.
    pub async fn mark(&self, id: i64) -> Result<SnapshotMark, ReadError> {
        Ok(SnapshotMark::from(&self.snapshot(id).await?))
    }

    /// Fails with `Replaced` if `mark` is no part of the table's history, and else gives the
    /// latest snapshot's id.
    pub async fn check_history(&self, mark: &SnapshotMark) -> Result<i64, ReadError> {
        let latest = snapshots::latest_id(&self.table).await.map_err(self.fault())?;
        match self.mark(mark.id).await {
            Ok(found) if found == *mark => Ok(latest),
            Err(ReadError::Expired { .. }) if latest >= mark.id => Ok(latest),
            Ok(_) | Err(ReadError::Expired { .. }) => Err(self.replaced()),
            Err(error) => Err(error),
        }
    }

    /// Whether this snapshot has expired, which explains why a read of it failed.
    pub async fn has_expired(&self, id: i64) -> bool {
        self.tag_of(id).is_none()
            && snapshots::earliest(&self.table).await.is_ok_and(|earliest| id < earliest)
    }

    /// Reads the metadata of snapshot `id`. What goes with its expiry meanwhile is no damage.
    async fn of_snapshot<T>(
        &self,
        id: i64,
        read: impl Future<Output = paimon::Result<T>>,
    ) -> Result<T, ReadError> {
        match read.await {
            Err(_) if self.has_expired(id).await => Err(self.expired(id)),
            read => read.map_err(self.fault()),
        }
    }

    /// The snapshot after `mark`, and what it did.
    pub async fn step(&self, mark: &SnapshotMark) -> Result<(SnapshotMark, Change), ReadError> {
        let snapshot = self.snapshot(mark.id + 1).await?;
        let next = SnapshotMark::from(&snapshot);
        let (files, removes) = self.of_snapshot(next.id, self.touched_files(&snapshot)).await?;
        let change = match snapshot.commit_kind() {
            _ if files.is_empty() && next.index_manifest == mark.index_manifest => Change::Nothing,
            CommitKind::OVERWRITE => Change::Rewritten("an overwrite"),
            CommitKind::ANALYZE | CommitKind::COMPACT => {
                // No manifest lists a primary-key table's packs, so the commit user tells of them.
                let moved_blobs = files.iter().any(|file| file.file_name.ends_with(".blob"))
                    || snapshot.commit_user() == PACK_MOVER;
                Change::Reorganised { moved_blobs }
            }
            CommitKind::APPEND => {
                let is_old = |row_id| row_id < mark.next_row_id;
                let marks_deletions = !self.has_primary_key()
                    && self.definition().core_options().deletion_vectors_enabled()
                    && next.index_manifest != mark.index_manifest;
                if removes || marks_deletions {
                    Change::Rewritten("a deletion or an update of rows")
                } else if files.iter().any(|file| file.first_row_id.is_some_and(is_old)) {
                    Change::Rewritten("a column update")
                } else {
                    Change::Added
                }
            }
        };
        Ok((next, change))
    }

    /// The parts that hold all rows of a snapshot.
    pub fn plan_whole(&self, id: i64) -> BoxFuture<'_, Result<Vec<DataSplit>, ReadError>> {
        Box::pin(async move {
            if id == 0 {
                return Ok(Vec::new());
            }
            self.of_snapshot(id, snapshots::check(&self.table, &self.snapshot(id).await?)).await?;
            let number = id.to_string();
            let version = self
                .tag_of(id)
                .map_or(("scan.snapshot-id", &*number), |it| ("scan.tag-name", &it.0));
            let table = self.with_options(&[ONE_GROUP_A_SPLIT, version]);
            let plan = self.of_snapshot(id, table.new_read_builder().new_scan().plan()).await?;
            Ok(self.in_order(plan.into_splits()))
        })
    }

    /// The parts that a snapshot added, with the changes to each key in order.
    pub fn plan_added(&self, id: i64) -> BoxFuture<'_, Result<Vec<DataSplit>, ReadError>> {
        Box::pin(async move {
            // The crate would take a manifest that is cut for a shorter one.
            self.of_snapshot(id, self.touched_files(&self.snapshot(id).await?)).await?;
            let table = self.with_options(&[ONE_GROUP_A_SPLIT]);
            let builder = table.new_read_builder();
            let scan = builder.new_incremental_scan(IncrementalScanMode::Delta, id - 1, id);
            let splits = self.of_snapshot(id, scan.plan_combined_delta()).await?.into_splits();
            if !self.has_primary_key() {
                return Ok(self.in_order(splits));
            }
            let files = splits.iter().flat_map(|split| {
                split.data_files().iter().map(|file| {
                    parts::beside(split, vec![file.clone()])
                        .with_raw_convertible(true)
                        .with_streaming(true)
                        .build()
                })
            });
            Ok(self.in_order(files.collect::<Result<_, _>>().map_err(self.fault())?))
        })
    }

    /// Streams one part. The same part always gives the same rows in the same order.
    pub fn read(
        &self,
        part: &DataSplit,
    ) -> Result<BoxStream<'static, Result<Chunk, ReadError>>, ReadError> {
        if let Some(file) = part.data_files().iter().find(|it| it.file_name.ends_with(".avro")) {
            // The crate reads every cell of Java's Avro files as NULL.
            return Err(ReadError::Invalid(format!(
                "{} is an Avro data file, which blobflow cannot read; set the table's `file.format` \
                 to parquet, and rewrite its files with a full compaction",
                part.data_file_path(file)
            )));
        }
        let (scan, part) = (self.clone(), part.clone());
        let open = async move {
            if let Some(schema_id) = old_changes::other_schema(&scan, &part) {
                return old_changes::read(scan, &part, schema_id).await;
            }
            let (part, spill) = key_merge::with_few_runs(&scan, part).await?;
            let chunks = scan.read_in_batches(&part, scan.batch_rows(&part).await?)?;
            // The spill files must outlive the stream that reads them.
            Ok::<_, ReadError>(chunks.inspect(move |_| _ = &spill).boxed())
        };
        Ok(futures::stream::once(open).try_flatten().boxed())
    }

    /// How many rows of `part` to read at once.
    pub(crate) async fn batch_rows(&self, part: &DataSplit) -> Result<usize, ReadError> {
        let rows = batch_size::for_part(self.table.file_io(), part, &self.schema).await;
        Ok(rows.min(self.definition().core_options().read_batch_size().map_err(self.fault())?))
    }

    pub(crate) fn read_in_batches(
        &self,
        part: &DataSplit,
        rows: usize,
    ) -> Result<BoxStream<'static, Result<Chunk, ReadError>>, ReadError> {
        // Always read descriptors. Resolving them later lets a batch be limited by bytes and not by
        // rows.
        let table = self.with_options(&[
            ("blob-as-descriptor", "true"),
            ("read.batch-size", &rows.to_string()),
        ]);
        let packs = PackFolder::of(&self.table, &self.fields, part);
        let mut builder = table.new_read_builder();
        let read = builder.with_read_type(self.fields.clone()).new_read().map_err(self.fault())?;
        let has_kinds = self.has_primary_key() && part.is_streaming();
        let parts = std::slice::from_ref(part);
        let batches =
            if has_kinds { read.to_arrow_with_row_kind(parts) } else { read.to_arrow(parts) };
        let scan = self.clone();
        let chunks = batches.map_err(self.fault())?.map(move |batch| {
            let mut columns = batch.map_err(scan.fault())?.into_parts().1;
            let kinds = has_kinds.then(|| columns.remove(0).as_string().clone());
            packs.iter().try_for_each(|packs| packs.relocate(&mut columns))?;
            Ok((RecordBatch::try_new(scan.schema.clone(), columns)?, kinds))
        });
        let chunks = chunks.try_filter(|(rows, _)| std::future::ready(rows.num_rows() > 0));
        Ok(check::blaming(self, part, chunks))
    }

    /// Whether the table still has the schema that was opened. One that was made anew may not.
    pub async fn is_same_definition(&self) -> Result<bool, ReadError> {
        let own = self.definition();
        let is_same = |it: &TableSchema| {
            (it.id(), it.fields(), it.primary_keys(), it.partition_keys())
                == (own.id(), own.fields(), own.primary_keys(), own.partition_keys())
        };
        let Some(now) = self.address.load().await? else { return Ok(false) };
        let schemas = now.schema_manager().list_all().await.map_err(self.fault())?;
        Ok(schemas.iter().any(|schema| is_same(schema)))
    }

    /// The error for a snapshot that has expired.
    pub fn expired(&self, snapshot: i64) -> ReadError {
        ReadError::Expired { table: self.address.location().to_owned(), snapshot }
    }

    fn replaced(&self) -> ReadError {
        ReadError::Replaced(self.address.location().to_owned())
    }

    /// Every snapshot that has not expired.
    pub async fn snapshots(&self) -> Result<Vec<Snapshot>, ReadError> {
        let ids = self.table.snapshot_manager().list_all_ids().await.map_err(self.fault())?;
        let reads = futures::stream::iter(ids).map(|id| snapshots::read(&self.table, id));
        let all = reads.buffered(AT_ONCE).try_collect::<Vec<_>>().await;
        Ok(all.map_err(self.fault())?.into_iter().flatten().collect())
    }

    /// Fails with `Expired` if it has expired or is yet to come.
    pub async fn snapshot(&self, id: i64) -> Result<Snapshot, ReadError> {
        if let Some((_, tagged)) = self.tag_of(id) {
            return Ok(tagged.clone());
        }
        let manager = self.table.snapshot_manager();
        match manager.get_snapshot(id).await {
            Err(gone @ paimon::Error::SnapshotNotExist { .. }) => {
                let (earliest, latest) =
                    snapshots::span(&self.table).await.map_err(self.fault())?;
                match (earliest.max(1)..=latest).contains(&id) {
                    true => Err(self.address.fault("read")(gone).into()),
                    false => Err(self.expired(id)),
                }
            }
            found => found.map_err(self.fault()),
        }
    }

    /// The files that a snapshot added or removed, and whether it removed any.
    async fn touched_files(
        &self,
        snapshot: &Snapshot,
    ) -> paimon::Result<(Vec<DataFileMeta>, bool)> {
        let (mut files, mut removes) = (Vec::new(), false);
        for manifest in snapshots::delta_of(&self.table, snapshot).await? {
            removes |= manifest.num_deleted_files() > 0;
            let entries = snapshots::entries_of(&self.table, &manifest).await?;
            files.extend(entries.iter().map(|entry| entry.file().clone()));
        }
        Ok((files, removes))
    }

    /// Sorts parts oldest first. Saved positions count parts, so the order must not depend on the
    /// `paimon` crate.
    fn in_order(&self, mut parts: Vec<DataSplit>) -> Vec<DataSplit> {
        parts.sort_by_cached_key(|part| {
            let ages = part.data_files().iter().map(|file| {
                let written = file.creation_time.filter(|_| !self.has_primary_key());
                (file.first_row_id, written, file.min_sequence_number, file.file_name.clone())
            });
            ages.min()
        });
        parts
    }

    pub(crate) fn with_options(&self, options: &[(&str, &str)]) -> paimon::Table {
        // The crate would decode eight row groups at once.
        let all = options.iter().copied().chain([("read.parquet.row-group.parallelism", "1")]);
        // The first deletion sets this, perhaps after the table was opened.
        let has_ids = self.definition().core_options().data_evolution_enabled();
        let all = all.chain(has_ids.then_some((deletions::ENABLED, "true")));
        self.table.copy_with_options(all.map(|(name, value)| (name.into(), value.into())).collect())
    }

    /// Turns any error into "cannot ACTION the table", unless it explains itself already.
    pub(crate) fn explain(&self, action: &'static str, error: BoxError) -> ReadError {
        error.downcast().map_or_else(|other| self.address.fault(action)(other).into(), |own| *own)
    }

    pub(crate) fn fault(&self) -> impl Fn(paimon::Error) -> ReadError {
        |error| match error {
            paimon::Error::SnapshotNotExist { snapshot_id } => self.expired(snapshot_id),
            other => self.address.fault("read")(other).into(),
        }
    }
}

/// Makes each split the least set of files that must be read together.
pub(crate) const ONE_GROUP_A_SPLIT: (&str, &str) = ("source.split.target-size", "1");
