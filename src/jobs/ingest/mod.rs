//! The main job: lists or a topic into a table.

mod dataset;

use arrow_schema::SchemaRef;
#[cfg(feature = "kafka")]
use blobflow_kafka::KafkaRows;
use blobflow_lists::Files;
use blobflow_operators::sink::BlobSink;
use blobflow_runtime::{Job, JobHandle};

use self::dataset::TableDataset;
use super::pass;
use super::recipes::built_in_transform;
use crate::jobs::error::Error;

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
    pub async fn start(self, job: Job) -> Result<JobHandle, Error> {
        let (Self { input, mut sink, parallelism }, _) = self.read_columns().await?;
        let is_topic = !matches!(input, Input::Lists(_));
        let rows = match input {
            Input::Lists(files) => {
                if let Some(lists) = files.all_shards()
                    && sink.target().0.has_public_hosts().await?.is_none()
                {
                    // This shard's own share may be only a stray row.
                    sink = sink.judge_by(pass::first_rows(lists).await?);
                }
                job.source("input", files.existing(sink.existing_values()))
            }
            #[cfg(feature = "kafka")]
            Input::Topic(rows) => {
                job.parallel_source("kafka", parallelism.div_ceil(2), || rows.batches())
            }
        };
        rows.sink("sink", sink.parallelism(parallelism));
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
    pub async fn create_table(self) -> Result<Self, Error> {
        let (this, schema) = self.read_columns().await?;
        this.sink.create_table(&schema).await.map_err(Error::Create)?;
        Ok(this)
    }

    async fn read_columns(self) -> Result<(Self, SchemaRef), Error> {
        let Self { input, sink, parallelism } = self;
        let sink = sink.rebuild_transforms(built_in_transform);
        let mut sink = sink.inherit(None).await.map_err(Error::Create)?;
        let (input, schema) = match input {
            Input::Lists(files) => {
                let files = sink.take_from(*files).await.map_err(Error::Create)?;
                let mut files = files.dataset(TableDataset::of(&sink));
                if let Some(columns) = sink.table_columns().await? {
                    files = files.fit_to(columns);
                }
                files = sink.required_columns().fold(files, Files::require);
                // Without it, deletes would become upserts.
                if let Some(row_kind) = sink.upserts().1 {
                    files = files.also_select(row_kind);
                }
                let (files, schema) =
                    pass::with_schema(files.existing(sink.existing_values())).await?;
                (Input::Lists(files.into()), schema)
            }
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
