//! The BLOB sink's settings.

mod table_columns;

use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_schema::SchemaRef;
use blobflow_runtime::{BoxError, Stream};
use tokio::sync::watch;

use super::committer::{Coordination, Destination, Routed};
use super::overlay::Layers;
use super::routing::dispatch::Shipment;
use super::routing::operator::RouteOperator;
use super::{Overlay, Retention, SinkError};
use crate::blob::Descriptor;
use crate::fetch::Fetcher;
use crate::router::Router;
use crate::table::Table;

/// Where a body waits until it is known to be whole.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Staging {
    /// In memory, then in a spill file. Many fetches run at once.
    #[default]
    Staged,
    /// Nowhere: each task streams one body at a time into its BLOB file. A failure in mid-body fails
    /// the job, so the fetch-failure policy must be off.
    Direct,
}

/// A fact about a BLOB that gets a column of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Detail {
    /// `NAME_size`: the bytes stored, summed over a collection's elements.
    Size,
    /// `NAME_content_type`: what the server declared. Scalar columns only.
    ContentType,
    /// `NAME_sha256`, in hex. Scalar columns only.
    Sha256,
}

#[derive(Clone)]
pub(super) struct ColumnSetting {
    pub source: String,
    pub target: String,
    pub inline: bool,
}

type Consumer = dyn Fn(&str, &Descriptor) -> Result<(), BoxError> + Send + Sync;

#[derive(Clone)]
pub(super) struct Settings {
    pub table: Table,
    pub columns: Vec<ColumnSetting>,
    pub input: Option<SchemaRef>,
    pub fetcher: Option<Fetcher>,
    pub null_on_missing: Option<bool>,
    pub null_on_fetch_failure: Option<bool>,
    pub staging: Staging,
    pub details: Vec<Detail>,
    /// Pairs of a BLOB column and the column of its expected hashes.
    pub hashes: Vec<(String, String)>,
    pub consumer: Option<Arc<Consumer>>,
    pub options: Vec<(String, String)>,
    pub partition_by: Vec<String>,
    pub primary_key: Vec<String>,
    pub row_kind: Option<String>,
    pub retention: Option<Retention>,
    pub open_writers: usize,
    pub overlay: Option<watch::Sender<Layers>>,
    /// The name that a job's shards share, and their number.
    pub shards: Option<(String, usize)>,
}

/// Fetches each row's objects and commits them, with the row, to a Paimon table.
///
/// A missing table is created with the input's columns, each BLOB column, and beside each fetched
/// one a `NAME_error` column that says why a value is NULL. For an existing table, columns match by
/// name and text is parsed into the table's types.
///
/// ```no_run
/// use blobflow_operators::{router::Router, sink::BlobSink, source::Files, table::Table};
/// use blobflow_runtime::Job;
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
/// Besides the fetcher's counters it keeps `historical.rows`, `written.rows`,
/// `committed.rows`, `committed.bytes`,
/// `committed.null.REASON` and `snapshot`.
#[must_use]
pub struct BlobSink {
    settings: Settings,
    destination: Option<Arc<Destination>>,
    pub(super) coordination: Option<Coordination>,
}

impl BlobSink {
    /// Writes to `table`, with a default [`Fetcher`].
    pub fn new(table: Table) -> Self {
        let settings = Settings {
            table,
            columns: Vec::new(),
            input: None,
            fetcher: None,
            null_on_missing: None,
            null_on_fetch_failure: None,
            staging: Staging::default(),
            details: Vec::new(),
            hashes: Vec::new(),
            consumer: None,
            options: Vec::new(),
            partition_by: Vec::new(),
            primary_key: Vec::new(),
            row_kind: None,
            retention: None,
            open_writers: 16,
            overlay: None,
            shards: None,
        };
        Self { settings, destination: None, coordination: None }
    }

    /// Declares this job one of `count` shards that share the name `job`, or with 1, the whole of it.
    ///
    /// The table records the first count for each name. Another would split the input differently
    /// and repeat rows, so it is refused.
    pub fn one_of_shards(mut self, job: impl Into<String>, count: usize) -> Self {
        self.settings.shards = Some((job.into(), count));
        self
    }

    /// Fetches what the column `source` points to into the BLOB column `target`.
    ///
    /// Text is a URL and binary is a Paimon descriptor. A list of them gives `ARRAY<BLOB>` and a map
    /// gives `MAP<K, BLOB>`. If the table lists `target` in `blob-descriptor-field`, only the
    /// descriptor is stored.
    pub fn fetch(self, source: impl Into<String>, target: impl Into<String>) -> Self {
        self.column(source.into(), target.into(), false)
    }

    /// Stores the bytes in the column `source` as the BLOB column `target`, whatever they look like.
    /// The two may have the same name.
    pub fn inline(self, source: impl Into<String>, target: impl Into<String>) -> Self {
        self.column(source.into(), target.into(), true)
    }

    fn column(mut self, source: String, target: String, inline: bool) -> Self {
        self.settings.columns.push(ColumnSetting { source, target, inline });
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
        self.settings.fetcher = Some(fetcher);
        self
    }

    /// Stores NULL for an object that does not exist. The default is the table's
    /// `blob-write-null-on-missing-file`, else off.
    pub fn null_on_missing(mut self, allow: bool) -> Self {
        self.settings.null_on_missing = Some(allow);
        self
    }

    /// Stores NULL for any other dead link. The default is the table's
    /// `blob-write-null-on-fetch-failure`, else off.
    pub fn null_on_fetch_failure(mut self, allow: bool) -> Self {
        self.settings.null_on_fetch_failure = Some(allow);
        self
    }

    /// Chooses how bodies reach the BLOB file.
    pub fn staging(mut self, staging: Staging) -> Self {
        self.settings.staging = staging;
        self
    }

    /// Fills a column with this detail of each BLOB column.
    pub fn detail(mut self, detail: Detail) -> Self {
        if !self.settings.details.contains(&detail) {
            self.settings.details.push(detail);
        }
        self
    }

    /// Makes it a fetch failure if a body of the scalar BLOB column `target` lacks the MD5, SHA-256
    /// or SHA-512 that the column `hashes` gives in hex. A NULL or blank hash is not checked.
    pub fn verify_hash(mut self, target: impl Into<String>, hashes: impl Into<String>) -> Self {
        self.settings.hashes.push((target.into(), hashes.into()));
        self
    }

    /// Calls `consumer` with the column and the descriptor of each element, once it is in its file.
    ///
    /// It runs on the thread that writes, before the commit, so after a crash a descriptor may name
    /// a file that was never committed. Its error fails the job.
    pub fn on_written(
        mut self,
        consumer: impl Fn(&str, &Descriptor) -> Result<(), BoxError> + Send + Sync + 'static,
    ) -> Self {
        self.settings.consumer = Some(Arc::new(consumer));
        self
    }

    /// Sets a Paimon option, such as `blob.target-file-size` or `bucket`, if the table is created.
    pub fn table_option(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.settings.options.push((key.into(), value.into()));
        self
    }

    /// Partitions a new table by these columns. An existing table must agree.
    pub fn partition_by(mut self, columns: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.settings.partition_by = columns.into_iter().map(Into::into).collect();
        self
    }

    /// Upserts by this key, to which the partition columns are added. An existing table must agree.
    /// With more than one task, use [`BlobSink::attach`].
    pub fn primary_key(mut self, columns: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.settings.primary_key = columns.into_iter().map(Into::into).collect();
        self
    }

    /// Reads each row's kind from this column: `+I` or `+U` (or NULL) writes the row, and `-D` or
    /// `-U` deletes its key. The default is the table's `rowkind.field`.
    pub fn row_kind(mut self, column: impl Into<String>) -> Self {
        self.settings.row_kind = Some(column.into());
        self
    }

    /// Retires old partitions, whose rows then share the historical target. It needs
    /// [`BlobSink::attach`].
    pub fn retention(mut self, retention: Retention) -> Self {
        self.settings.retention = Some(retention);
        self
    }

    /// How many partitions may have files open at once, over all tasks. The historical target has
    /// as many again. The default is 16.
    pub fn open_writers(mut self, partitions: usize) -> Self {
        self.settings.open_writers = partitions;
        self
    }

    /// Turns on read-your-writes lookups, for a primary-key table. The job then keeps a cache of the
    /// table's rows, without their BLOBs, in a spill directory.
    pub fn overlay(&mut self) -> Overlay {
        Overlay(self.settings.overlay.get_or_insert_default().subscribe())
    }

    /// Ends `stream` in this sink, behind a router that deals the rows to `parallelism` tasks as the
    /// table needs: by partition, by primary key, or else evenly.
    ///
    /// It adds the nodes `NAME`, `NAME-router` and `NAME-exchange`.
    pub fn attach(mut self, name: &str, stream: Stream<RecordBatch>, parallelism: usize) {
        let destination = self.destination().clone();
        stream
            .apply(&format!("{name}-router"), move || RouteOperator::new(&destination, parallelism))
            .route(&format!("{name}-exchange"), Router::by(Shipment::task), parallelism)
            .sink(name, Routed(self));
    }

    pub(super) fn destination(&mut self) -> &Arc<Destination> {
        self.destination.get_or_insert_with(|| Destination::new(self.settings.clone()))
    }
}

impl Settings {
    /// Refuses what no table could make right.
    pub(super) fn check(&self) -> Result<(), SinkError> {
        if self.columns.is_empty() {
            return Err(SinkError::refused(
                "the sink has no BLOB column; call `fetch` or `inline`",
            ));
        }
        if self.staging == Staging::Direct && !self.details.is_empty() {
            return Err(SinkError::refused(
                "direct staging cannot fill detail columns; drop either",
            ));
        }
        Ok(())
    }
}
