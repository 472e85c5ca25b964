//! A Paimon table as a stream of Arrow batches.

mod consumer;
mod reader;

use std::time::Duration;

use arrow_array::RecordBatch;
use blobflow_runtime::{Source, TaskContext, TaskError, async_trait};
use blobflow_table::{ReadError, Resolver, Table};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use serde::{Deserialize, Serialize};

use consumer::Consumer;
use reader::{Position, Reader};

/// Streams one snapshot of a table and, if asked, the snapshots that follow it.
///
/// ```no_run
/// use std::time::Duration;
/// use blobflow::source::TableSource;
/// use blobflow::table::Table;
/// use blobflow::runtime::Job;
///
/// let images = TableSource::new(Table::new("/data/warehouse", "images")?)
///     .columns(["id", "image"])
///     .blob_as_descriptor(true)
///     .follow(Duration::from_secs(10));
/// let job = Job::builder("state").build();
/// job.source("images", images).for_each(|batch| println!("{} rows", batch.num_rows()));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[must_use]
pub struct TableSource {
    settings: SourceSettings,
    /// Keeps a read alive when the future of `next` is dropped.
    steps: BoxStream<'static, Result<(Option<RecordBatch>, Position), ReadError>>,
    position: Position,
    consumer: Option<Consumer>,
}

#[derive(Clone, Debug)]
struct SourceSettings {
    table: Table,
    columns: Option<Vec<String>>,
    as_descriptor: Option<bool>,
    resolver: Option<Resolver>,
    snapshot: Option<i64>,
    follow: Option<Duration>,
    changes_only: bool,
    skip_rewrites: bool,
    holds_back_expiry: bool,
}

/// How far a [`TableSource`] has read.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TablePosition(Versioned);

#[derive(Clone, Debug, Serialize, Deserialize)]
enum Versioned {
    V1(Position),
}

impl TableSource {
    /// The last column when a primary-key table is followed. It holds `+I` or `+U` for a key's new
    /// row, and `-D` or `-U` for a row that is taken back.
    pub const ROW_KIND: &str = "_ROW_KIND";

    /// Reads every column of the snapshot that is the latest when the job first starts.
    pub fn new(table: Table) -> Self {
        let settings = SourceSettings {
            table,
            columns: None,
            as_descriptor: None,
            resolver: None,
            snapshot: None,
            follow: None,
            changes_only: false,
            skip_rewrites: false,
            holds_back_expiry: true,
        };
        Self { settings, steps: stream::empty().boxed(), position: Position::New, consumer: None }
    }

    /// Reads only these columns, in this order.
    pub fn columns(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.settings.columns = Some(names.into_iter().map(Into::into).collect());
        self
    }

    /// Gives each BLOB's descriptor and not its bytes. The default is the table's
    /// `blob-as-descriptor`, and else false.
    pub fn blob_as_descriptor(mut self, enabled: bool) -> Self {
        self.settings.as_descriptor = Some(enabled);
        self
    }

    /// Reads bytes through `resolver`, to allow more folders or to give NULL for missing files.
    pub fn resolver(mut self, resolver: Resolver) -> Self {
        self.settings.resolver = Some(resolver);
        self
    }

    /// Starts a new job at this snapshot. A job that resumes keeps its position.
    pub fn snapshot(mut self, id: i64) -> Self {
        self.settings.snapshot = Some(id);
        self
    }

    /// Never ends: it looks for new snapshots at this interval and emits what they add.
    pub fn follow(mut self, interval: Duration) -> Self {
        self.settings.follow = Some(interval);
        self
    }

    /// When following, leaves out the rows of the snapshot at which a new job starts.
    pub fn changes_only(mut self, enabled: bool) -> Self {
        self.settings.changes_only = enabled;
        self
    }

    /// When following, logs and counts an overwrite or an update of old rows, and emits nothing
    /// for it. By default the job fails with [`ReadError::Rewritten`].
    pub fn skip_rewrites(mut self, enabled: bool) -> Self {
        self.settings.skip_rewrites = enabled;
        self
    }

    /// Registers a Paimon consumer, so that expiry keeps the snapshots that the job has yet to
    /// read, even while it is down. On by default.
    pub fn hold_back_expiry(mut self, enabled: bool) -> Self {
        self.settings.holds_back_expiry = enabled;
        self
    }
}

#[async_trait]
impl Source for TableSource {
    type Item = RecordBatch;
    type Position = TablePosition;

    async fn open(
        &mut self,
        context: &TaskContext,
        position: Option<TablePosition>,
    ) -> Result<(), TaskError> {
        let saved = position.map_or(Position::New, |TablePosition(Versioned::V1(it))| it);
        let reader = Reader::open(self.settings.clone(), context, saved).await?;
        self.position = reader.position().clone();
        self.consumer.insert(Consumer::new(&self.settings, context)).move_to(&self.position).await;
        let steps = stream::try_unfold(reader, |mut reader| async move {
            if reader.has_ended() {
                return Ok(None);
            }
            let batch = reader.step().await?;
            Ok(Some(((batch, reader.position().clone()), reader)))
        });
        self.steps = steps.boxed();
        Ok(())
    }

    async fn next(&mut self) -> Result<Option<Vec<RecordBatch>>, TaskError> {
        let Some((batch, position)) = self.steps.try_next().await? else { return Ok(None) };
        self.position = position;
        Ok(Some(batch.into_iter().collect()))
    }

    async fn committed(
        &mut self,
        TablePosition(Versioned::V1(position)): TablePosition,
    ) -> Result<(), TaskError> {
        if let Some(consumer) = &mut self.consumer {
            consumer.move_to(&position).await;
        }
        Ok(())
    }

    fn resumes_when_dropped(&self) -> bool {
        true
    }

    fn position(&self) -> TablePosition {
        TablePosition(Versioned::V1(self.position.clone()))
    }
}
