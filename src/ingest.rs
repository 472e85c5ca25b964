//! The main job, lists or a topic into a table, and what it reports.

use std::collections::BTreeMap;
use std::fmt;

use arrow_schema::SchemaRef;
use bytesize::ByteSize;
use serde::Serialize;

#[cfg(feature = "kafka")]
use crate::kafka::{KafkaError, KafkaRows};
use crate::router::Router;
use crate::runtime::{BoxError, Job, JobError, JobHandle, Metrics};
use crate::sink::BlobSink;
use crate::source::{Files, ListError};
use crate::table::TableError;

/// The pipeline behind `blobflow ingest`. Its nodes are named `input`, or `kafka` for a topic, and
/// `sink`.
///
/// ```no_run
/// use blobflow::prelude::*;
///
/// # async fn run() -> Result<(), Box<dyn std::error::Error>> {
/// let table = Table::new("warehouse", "images")?;
/// let job = Job::builder(table.state_dir("crawl")).name("crawl").build();
/// let sink = BlobSink::new(table).fetch("url", "blob");
/// let running = Ingest::new(Files::new("urls.csv"), sink).start(job).await?;
/// let metrics = running.metrics().clone();
/// running.wait().await?;
/// println!("{}", Summary::of(&metrics));
/// # Ok(()) }
/// ```
#[must_use]
pub struct Ingest {
    input: Input,
    sink: BlobSink,
    parallelism: usize,
}

enum Input {
    Lists(Box<Files>),
    #[cfg(feature = "kafka")]
    Topic(Box<KafkaRows>),
}

impl Ingest {
    /// Reads `files` into `sink`.
    pub fn new(files: Files, sink: BlobSink) -> Self {
        Self::of(Input::Lists(files.into()), sink)
    }

    /// Reads a topic into `sink`, in half as many tasks as the sink has. If the table has a primary
    /// key, a tombstone deletes its row.
    #[cfg(feature = "kafka")]
    pub fn from_kafka(rows: KafkaRows, sink: BlobSink) -> Self {
        Self::of(Input::Topic(rows.into()), sink)
    }

    fn of(input: Input, sink: BlobSink) -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Self { input, sink, parallelism: cores.min(8) }
    }

    /// How many sink tasks write. The default is one per core, up to 8. Fetches use all cores
    /// either way.
    pub fn parallelism(mut self, tasks: usize) -> Self {
        self.parallelism = tasks;
        self
    }

    /// Reads the input's columns, adds the pipeline to `job`, and starts it.
    ///
    /// If the table exists, a row with a value that its column cannot hold is a bad record.
    /// [`Files::skip_existing`] looks for its values in that table. The sink also takes the table's
    /// primary key and image settings, unless it has its own. The table records the lists, for
    /// [`Files::skip_taken`].
    pub async fn start(self, job: Job) -> Result<JobHandle, IngestError> {
        let (Self { input, mut sink, parallelism }, _) = self.read_columns().await?;
        let is_topic = !matches!(input, Input::Lists(_));
        let rows = match input {
            Input::Lists(files) => {
                if let Some(lists) = files.all_shards() {
                    sink = sink.judge_by(lists).await.map_err(IngestError::Create)?;
                }
                job.source("input", files.existing(sink.existing_values()))
            }
            #[cfg(feature = "kafka")]
            Input::Topic(rows) => {
                job.parallel_source("kafka", parallelism.div_ceil(2), || rows.batches())
            }
        };
        rows.route("spread", Router::spread_rows(), parallelism).sink("sink", sink);
        let running = job.start().await?;
        if is_topic {
            // Save where the job begins: after a kill, "the latest offset" would be a later one.
            // If the job has ended, `wait` says why.
            let _ = running.checkpoint().await;
        }
        Ok(running)
    }

    /// Reads the input's columns and creates the table, which the job otherwise does when it starts.
    /// A table in a catalog has no [`state_dir`](crate::table::Table::state_dir) before that.
    pub async fn create_table(self) -> Result<Self, IngestError> {
        let (this, schema) = self.read_columns().await?;
        this.sink.create_table(&schema).await.map_err(IngestError::Create)?;
        Ok(this)
    }

    async fn read_columns(self) -> Result<(Self, SchemaRef), IngestError> {
        let Self { input, sink, parallelism } = self;
        #[cfg(feature = "image")]
        let sink = sink.rebuild_transforms(|recipe| crate::image::Images::from_recipe(recipe).ok());
        #[cfg_attr(not(feature = "kafka"), expect(unused_mut))]
        let mut sink = sink.inherit(None).await.map_err(IngestError::Create)?;
        let (input, schema) = match input {
            Input::Lists(files) => read_lists_columns(*files, &sink).await?,
            #[cfg(feature = "kafka")]
            Input::Topic(rows) => {
                let mut rows = sink.required_columns().fold(*rows, KafkaRows::require);
                if let Some((key, row_kind)) = sink.expect_deletes().await? {
                    rows = rows.deletes(key, row_kind);
                }
                if let Some(columns) = sink.input_columns().await? {
                    rows = rows.fit_to(columns);
                }
                let schema = rows.schema().await?;
                (Input::Topic(rows.into()), schema)
            }
        };
        Ok((Self { input, sink: sink.input_schema(schema.clone()), parallelism }, schema))
    }
}

async fn read_lists_columns(
    mut files: Files,
    sink: &BlobSink,
) -> Result<(Input, SchemaRef), IngestError> {
    files = files.dataset(sink.dataset());
    if let Some(columns) = sink.table_columns().await? {
        files = files.fit_to(columns);
    }
    files = sink.required_columns().fold(files, Files::require);
    // Without it, deletes would become upserts.
    files = sink.upserts().1.into_iter().fold(files, Files::also_select);
    files = files.existing(sink.existing_values());
    // Read the schema on a detached thread: a pipe may never answer, and must not delay an exit.
    let (reply, answer) = tokio::sync::oneshot::channel();
    std::thread::spawn(move || reply.send(files.schema().map(|schema| (files, schema))).is_ok());
    let (files, schema) = answer.await.map_err(|_| JobError::Ended)??;
    Ok((Input::Lists(files.into()), schema))
}

/// Why an [`Ingest`] did not start.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum IngestError {
    /// The lists cannot be read.
    #[error(transparent)]
    List(#[from] ListError),
    /// The job's state or settings cannot be used.
    #[error(transparent)]
    Job(#[from] JobError),
    /// The table's schema cannot be read.
    #[error(transparent)]
    Table(#[from] TableError),
    /// The sink refuses its table, or cannot create it. The cause is one that the sink gives in a job.
    #[error(transparent)]
    Create(BoxError),
    /// The topic cannot be read.
    #[cfg(feature = "kafka")]
    #[error(transparent)]
    Kafka(#[from] KafkaError),
}

/// What one run of a job has committed, over all its sinks.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Summary {
    /// Rows.
    pub rows: u64,
    /// The bytes of their BLOBs.
    pub bytes: u64,
    /// Elements that are NULL for a dead link, by [reason](crate::fetch::Reason::as_str).
    pub nulls: BTreeMap<String, u64>,
    /// The job's last snapshot, from this run or an earlier one.
    pub snapshot: Option<u64>,
    /// Records of the lists that were set aside.
    pub bad_records: u64,
    /// Rows of the lists that were not chosen, by reason: `where`, `distinct`, `existing`, or `taken`
    /// for the start of a list that was taken before.
    pub left_out: BTreeMap<String, u64>,
    /// Lists that were left out whole, because they had been taken before.
    pub skipped_lists: u64,
    /// BLOBs of a primary-key table that stayed, although their upsert did not fetch them.
    pub kept: u64,
    /// BLOBs of a primary-key table that became NULL, because their key got a new URL that failed.
    pub replaced_by_null: u64,
}

impl Summary {
    /// Reads the summary from a job's metrics, while it runs or after.
    pub fn of(metrics: &Metrics) -> Self {
        let counters = metrics.counters();
        // Counters are named `NODE.NAME`.
        let all =
            || counters.iter().filter_map(|(name, count)| Some((name.split_once('.')?, *count)));
        let sum =
            |wanted: &str| all().filter(|((_, name), _)| *name == wanted).map(|it| it.1).sum();
        let by_reason = |prefix: &str| {
            let mut counts = BTreeMap::new();
            for ((_, name), count) in all() {
                if let Some(reason) = name.strip_prefix(prefix) {
                    *counts.entry(reason.to_owned()).or_default() += count;
                }
            }
            counts
        };
        // Nodes that read a table have a `snapshot` counter too, so take only those that commit.
        let commits = |node: &str| counters.contains_key(&format!("{node}.commit.conflicts"));
        let snapshots =
            all().filter(|((node, name), id)| *name == "snapshot" && *id > 0 && commits(node));
        Self {
            rows: sum("committed.rows"),
            bytes: sum("committed.bytes"),
            nulls: by_reason("committed.null."),
            snapshot: snapshots.map(|it| it.1).max(),
            bad_records: sum("bad_records"),
            left_out: by_reason("left_out."),
            kept: sum("committed.kept"),
            skipped_lists: sum("skipped_lists"),
            replaced_by_null: sum("committed.replaced_by_null"),
        }
    }
}

/// Writes the total, and below it a line for each reason, largest first.
fn write_by_reason(
    out: &mut fmt::Formatter,
    title: &str,
    counts: &BTreeMap<String, u64>,
) -> fmt::Result {
    writeln!(out, "{title:10}{}", counts.values().sum::<u64>())?;
    let mut reasons: Vec<_> = counts.iter().collect();
    reasons.sort_by_key(|(_, count)| std::cmp::Reverse(**count));
    reasons.into_iter().try_for_each(|(reason, count)| writeln!(out, "{:10}{count} {reason}", ""))
}

impl fmt::Display for Summary {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        writeln!(out, "rows      {}", self.rows)?;
        writeln!(out, "bytes     {}", ByteSize(self.bytes))?;
        write_by_reason(out, "NULLs", &self.nulls)?;
        if self.kept > 0 {
            writeln!(out, "kept      {} BLOBs that were not fetched again", self.kept)?;
        }
        if self.replaced_by_null > 0 {
            writeln!(out, "replaced  {} BLOBs with NULL", self.replaced_by_null)?;
        }
        if !self.left_out.is_empty() {
            write_by_reason(out, "left out", &self.left_out)?;
        }
        if self.skipped_lists > 0 {
            writeln!(out, "lists     {} skipped as already taken", self.skipped_lists)?;
        }
        if self.bad_records > 0 {
            writeln!(out, "set aside {} bad records", self.bad_records)?;
        }
        match self.snapshot {
            Some(id) => write!(out, "snapshot  {id}"),
            None => write!(out, "snapshot  none"),
        }
    }
}
