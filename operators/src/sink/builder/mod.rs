//! `BlobSink`: its builder methods, and how it joins a job.

mod existing;
mod inherit;

use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_schema::SchemaRef;
use blobflow_blob::Descriptor;
use blobflow_fetch::{ColumnTransform, Detail, Fetcher, Transform};
use blobflow_runtime::{
    BoxError, IntoSink, Recovery, Saved, Sink, Snapshot, Stream, TaskContext, TaskError,
    async_trait,
};
use blobflow_table::Table;

use crate::router::Router;
use crate::sink::base::error::SinkError;
use crate::sink::base::overlay::Overlay;
use crate::sink::base::retention::Retention;
use crate::sink::base::settings::{SinkSettings, Staging};
use crate::sink::committer::Coordination;
use crate::sink::destination::Destination;
use crate::sink::files::sealed::SealedFiles;
use crate::sink::routing::dispatch::RoutedBatch;
use crate::sink::routing::operator::RouteOperator;
use crate::sink::write::writer::BlobWriter;

/// Fetches each row's objects and commits them, with the row, to a Paimon table.
///
/// A missing table is created with the input's columns, each BLOB column, and beside each fetched
/// one a `NAME_error` column that says why a value is NULL. For an existing table, columns match by
/// name and text is parsed into the table's types. With no [`fetch`](Self::fetch) or
/// [`inline`](Self::inline), a new table is a plain one, which has no BLOB column.
///
/// Each task writes the rows that it is sent. In a table with partitions or a primary key, the sink
/// first passes each row on to the task of its partition or key. An upsert
/// [keeps the order](Stream::keep_order) of its stream.
///
/// The table records its fetched columns, their hashes and details, the NULL policies and the
/// fetcher's guards. A later sink follows that record wherever it sets nothing itself.
///
/// ```no_run
/// use blobflow::{router::Router, sink::BlobSink, source::Files, table::Table};
/// use blobflow::runtime::Job;
///
/// # async fn run() -> Result<(), Box<dyn std::error::Error>> {
/// let table = Table::new("warehouse", "images")?;
/// let job = Job::builder(table.state_dir("crawl")).name("crawl").build();
/// job.source("urls", Files::new("lists/*.parquet"))
///     .route("spread", Router::spread_rows(), 4)
///     .sink("images", BlobSink::new(table).fetch("url", "image").null_on_missing(true));
/// job.start().await?.wait().await?;
/// # Ok(()) }
/// ```
///
/// Besides the fetcher's counters it keeps `historical.rows`, `written.rows`, `committed.rows`,
/// `committed.bytes`, `committed.null.REASON`, `committed.kept`, `committed.replaced_by_null` and
/// `snapshot`.
///
/// The fail points are `output.create`, `output.write`, `output.footer`, `output.early_sync`,
/// `output.sync`, `seal.blobs_closed`, `seal.rows_written`, `seal.synced`, `table.before_commit`,
/// `table.after_commit`, `lifecycle.frozen` and `lifecycle.retired`.
#[must_use]
pub struct BlobSink {
    table: Table,
    settings: SinkSettings,
    parallelism: Option<usize>,
}

impl BlobSink {
    /// Writes to `table`, with a default [`Fetcher`].
    pub fn new(table: Table) -> Self {
        Self { table, settings: SinkSettings::default(), parallelism: None }
    }

    /// Declares this job one of `count` shards that share the name `job`. An unsharded job passes
    /// 1.
    ///
    /// The table records the first count for each name. A different count is refused, because it
    /// would split the input differently and repeat rows.
    pub fn one_of_shards(mut self, job: impl Into<String>, count: usize) -> Self {
        self.settings.shards = Some((job.into(), count));
        self
    }

    /// Declares that the [shards](Self::one_of_shards) split their input by the host of the URLs in
    /// `column`. The table records that with their number, and refuses a shard that disagrees.
    pub fn sharded_by_host(mut self, column: &str) -> Self {
        self.settings.shard_split = Some(format!("by the host in {:?}", column.to_lowercase()));
        self
    }

    /// Fetches what the column `source` points to into the BLOB column `target`.
    ///
    /// Text is a URL and binary is a Paimon descriptor. A list of them gives `ARRAY<BLOB>` and a map
    /// gives `MAP<K, BLOB>`. If the table lists `target` in `blob-descriptor-field`, only the
    /// descriptor is stored.
    ///
    /// To copy BLOBs from another table, give it their descriptors and a fetcher that allows their
    /// folder. The elements of an append table's ARRAY or MAP share one CRC, which only a
    /// [`Resolver`](crate::lookup::Resolver) checks, so resolve those and use [`inline`](Self::inline).
    pub fn fetch(mut self, source: impl Into<String>, target: impl Into<String>) -> Self {
        self.settings.fetch.add_column(&source.into(), &target.into(), false);
        self
    }

    /// Stores the bytes in the column `source` as the BLOB column `target`, whatever they look like.
    /// The two may have the same name.
    pub fn inline(mut self, source: impl Into<String>, target: impl Into<String>) -> Self {
        self.settings.fetch.add_column(&source.into(), &target.into(), true);
        self
    }

    /// Declares the input's columns, so that the table is created or checked at the start, even if
    /// no row comes. Otherwise that happens at the first batch.
    pub fn input_schema(mut self, schema: SchemaRef) -> Self {
        self.settings.input = Some(schema);
        self
    }

    /// Sets the fetcher, which holds the limits on concurrency, time and memory.
    pub fn fetcher(mut self, fetcher: Fetcher) -> Self {
        self.settings.fetch.fetcher = Some(fetcher);
        self
    }

    /// Stores NULL for an object that does not exist. The default is as in the table's last job,
    /// else its `blob-write-null-on-missing-file`, else off.
    pub fn null_on_missing(mut self, allow: bool) -> Self {
        self.settings.fetch.null_on_missing = Some(allow);
        self
    }

    /// Stores NULL for any other dead link. The default is as in the table's last job, else its
    /// `blob-write-null-on-fetch-failure`, else off.
    pub fn null_on_fetch_failure(mut self, allow: bool) -> Self {
        self.settings.fetch.null_on_fetch_failure = Some(allow);
        self
    }

    /// Chooses how bodies reach the BLOB file.
    pub fn staging(mut self, staging: Staging) -> Self {
        self.settings.staging = staging;
        self
    }

    /// Fills a column with this detail of each BLOB column.
    pub fn detail(mut self, detail: Detail) -> Self {
        self.settings.fetch.details.push(detail);
        self
    }

    /// Makes it a fetch failure if a body of the scalar BLOB column `target` lacks the MD5, SHA-256
    /// or SHA-512 that the column `hashes` gives in hex or base64. A NULL or blank hash is not
    /// checked. An empty `hashes` turns off, for this job, the check that the table records.
    pub fn verify_hash(mut self, target: impl Into<String>, hashes: impl Into<String>) -> Self {
        self.settings.fetch.hashes.push((target.into(), hashes.into()));
        self
    }

    /// Passes each body of the BLOB column `target` through `transform`, and adds its columns.
    pub fn transform(mut self, target: impl Into<String>, transform: impl Transform) -> Self {
        self.settings.fetch.transforms.push((target.into(), ColumnTransform::new(transform)));
        self
    }

    /// Calls `consumer` with the column and the descriptor of each element, once it is in its file.
    ///
    /// It runs on the thread that writes, before the commit, so after a crash a descriptor may name
    /// a file that was never committed. Its error fails the job.
    ///
    /// In a bucket, a descriptor can be read only once its file is closed.
    pub fn on_written(
        mut self,
        consumer: impl Fn(&str, &Descriptor) -> Result<(), BoxError> + Send + Sync + 'static,
    ) -> Self {
        self.settings.consumer = Some(Arc::new(consumer));
        self
    }

    /// Adds the columns that an existing table lacks, in place of refusing them: those of the input,
    /// of [details](Self::detail), and of a transform that [extends](Transform::extends) the
    /// table's. Old rows read NULL there. A BLOB column can be added only with a primary key.
    pub fn add_columns(mut self, allow: bool) -> Self {
        self.settings.add_columns = allow;
        self
    }

    /// Runs [`tidy`](blobflow_table::tidy) in the background, at the first checkpoint and then every ten commits.
    /// It deletes history. A failure is a warning, and is counted in `upkeep.failures`.
    pub fn upkeep(mut self, yes: bool) -> Self {
        self.settings.upkeep = yes;
        self
    }

    /// Sets a Paimon option, such as `blob.target-file-size` or `bucket`. An existing table takes
    /// those that no stored row depends on, and refuses the others unless they are its own.
    pub fn table_option(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.settings.options.push((key.into(), value.into()));
        self
    }

    /// Partitions a new table by these columns. An existing table must agree.
    pub fn partition_by(mut self, columns: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.settings.partition_by = columns.into_iter().map(Into::into).collect();
        self
    }

    /// Upserts by this key, which must include the partition columns. An existing table must agree.
    ///
    /// If a fetch fails and the key holds bytes of the same URL, it keeps them. So it does in a BLOB
    /// column that the sink does not fill.
    pub fn primary_key(mut self, columns: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.settings.primary_key = columns.into_iter().map(Into::into).collect();
        self
    }

    /// Reads each row's kind from this column: `+I` or `+U` (or NULL) writes the row, and `-D` or
    /// `-U` deletes its key. If the table has a `rowkind.field`, that column is used instead.
    pub fn row_kind(mut self, column: impl Into<String>) -> Self {
        self.settings.row_kind = Some(column.into());
        self
    }

    /// Retires old partitions, whose late rows then share one writer. See [`Retention`].
    pub fn retention(mut self, retention: Retention) -> Self {
        self.settings.retention = Some(retention);
        self
    }

    /// How many partitions may have files open at once, over all tasks. Retired partitions get as
    /// many again. The default is 16.
    ///
    /// Past 16,384 partitions in one task and checkpoint, the least recently used is finished early.
    pub fn open_writers(mut self, partitions: usize) -> Self {
        self.settings.open_writers = Some(partitions);
        self
    }

    /// Turns on read-your-writes lookups, for a primary-key table. The job then keeps a cache of the
    /// table's rows, without their BLOBs, in a spill directory.
    pub fn overlay(&mut self) -> Overlay {
        Overlay(self.settings.overlay.get_or_insert_default().subscribe())
    }

    /// Writes in this many tasks. The default is the parallelism of its stream.
    pub fn parallelism(mut self, tasks: usize) -> Self {
        self.parallelism = Some(tasks);
        self
    }
}

impl IntoSink<RecordBatch> for BlobSink {
    /// Adds the nodes `NAME-router`, `NAME-exchange` and `NAME`.
    fn connect(self, name: &str, rows: Stream<RecordBatch>) {
        let tasks = self.parallelism.unwrap_or(rows.parallelism());
        let rows = if self.settings.primary_key.is_empty() { rows } else { rows.keep_order() };
        let destination = Destination::new(self.table, self.settings);
        let sink = TableSink { destination: destination.clone(), coordination: None };
        rows.apply(&format!("{name}-router"), move || RouteOperator::new(&destination, tasks))
            .route(&format!("{name}-exchange"), Router::by(|it: &RoutedBatch| it.task), tasks)
            .sink(name, sink);
    }
}

/// The last of a [`BlobSink`]'s nodes.
struct TableSink {
    destination: Arc<Destination>,
    coordination: Option<Coordination>,
}

impl TableSink {
    fn coordination(&mut self) -> Result<&mut Coordination, SinkError> {
        self.coordination.as_mut().ok_or_else(|| SinkError::new("the sink was never opened"))
    }
}

#[async_trait]
impl Sink for TableSink {
    type Writer = BlobWriter;

    async fn open(&mut self, recovery: &Recovery) -> Result<(), TaskError> {
        // Release the last attempt's lock before taking it again.
        self.coordination = None;
        self.coordination = Some(Coordination::recover(self.destination.clone(), recovery).await?);
        Ok(())
    }

    async fn writer(&mut self, task: &TaskContext, saved: &Saved) -> Result<BlobWriter, TaskError> {
        BlobWriter::open(self.destination.clone(), task, saved).await
    }

    fn save(&mut self, snapshot: &mut Snapshot) -> Result<(), TaskError> {
        self.coordination()?.save(snapshot)
    }

    async fn commit(&mut self, epoch: u64, sealed: Vec<SealedFiles>) -> Result<(), TaskError> {
        self.coordination()?.commit(epoch, sealed).await
    }
}
