//! The sink's side in the coordinator: recovery, commits, and the life of partitions.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, OnceLock};

use arrow_schema::Schema;
use blobflow_runtime::{Recovery, Saved, Sink, Snapshot, TaskContext, TaskError, async_trait};
use serde::{Deserialize, Serialize};
use tokio::sync::{OnceCell, watch};

use super::builder::Settings;
use super::plan::Plan;
use super::routing::lifecycle::{Lifecycle, RouteTable};
use super::write::routed::RoutedWriter;
use super::{BlobSink, BlobWriter, SealedFiles, SinkError, schema};
use crate::table::TableError;
use crate::table::commit::Committer;
use crate::table::key_writer::KeyWriter;

/// What a sink's router, writers and committer share. Notices travel through it, outside the data
/// channels, which may be full.
pub(super) struct Destination {
    pub settings: Settings,
    pub routes: watch::Sender<Arc<RouteTable>>,
    /// The last epoch whose commit is done.
    pub committed: watch::Sender<u64>,
    /// Part of every data file's name, which ties the file to its job.
    pub file_tag: watch::Sender<String>,
    /// Routers that can send nothing until a partition's unfinished rows are written.
    pub blocked_routers: AtomicUsize,
    plan: OnceCell<Arc<Plan>>,
    /// When the table was created, which tells it from an earlier one in the same place.
    birth: OnceLock<i64>,
}

impl Destination {
    pub(super) fn new(settings: Settings) -> Arc<Self> {
        let (routes, committed, file_tag, blocked_routers, plan, birth) = Default::default();
        Arc::new(Self { settings, routes, committed, file_tag, blocked_routers, plan, birth })
    }

    /// The first call creates or checks the table.
    pub(super) async fn plan(&self, input: &Schema) -> Result<&Arc<Plan>, TaskError> {
        let make = async || {
            let address = &self.settings.table;
            let table = match address.load().await? {
                Some(table) => table,
                None => {
                    let schema = schema::for_new_table(&self.settings, input)?;
                    // A table that the sink would then refuse must not be left behind.
                    Plan::new(&self.settings, address.draft(&schema)?, input)?;
                    address.create(&schema).await?
                }
            };
            self.note_birth(&table).await?;
            schema::warn_of_differences(&self.settings, &table);
            let mut plan = Plan::new(&self.settings, table, input)?;
            if let Some((job, count)) = &self.settings.shards {
                address.agree_on_shards(job, *count).await?;
            }
            plan.table = address.set_options(plan.table, &plan.fetcher.rules()).await?;
            Ok(Arc::new(plan))
        };
        self.plan.get_or_try_init(make).await
    }

    async fn note_birth(&self, table: &paimon::Table) -> Result<i64, TableError> {
        let first = table.schema_manager().schema(0).await;
        let first = first.map_err(self.settings.table.fault("read the first schema of"))?;
        Ok(*self.birth.get_or_init(|| first.time_millis()))
    }
}

#[derive(Serialize, Deserialize)]
enum Stored {
    V1 { table_birth: Option<i64>, lifecycle: Option<Lifecycle> },
    V2 { table_birth: Option<i64>, lifecycle: Option<Lifecycle>, sources: Sources },
}

/// For each BLOB column that the job has filled, the column that it came from, in lower case.
type Sources = BTreeMap<String, String>;

/// The committer of one attempt.
pub(super) struct Coordination {
    destination: Arc<Destination>,
    context: TaskContext,
    committer: Committer,
    lifecycle: Option<Lifecycle>,
    sources: Sources,
    key_writer: Option<KeyWriter>,
}

impl Coordination {
    async fn recover(
        destination: Arc<Destination>,
        recovery: &Recovery,
    ) -> Result<Self, TaskError> {
        let settings = &destination.settings;
        settings.check()?;
        let (known_birth, lifecycle, sources) = match recovery.saved().all()?.pop() {
            Some(Stored::V1 { table_birth, lifecycle }) => (table_birth, lifecycle, Sources::new()),
            Some(Stored::V2 { table_birth, lifecycle, sources }) => {
                (table_birth, lifecycle, sources)
            }
            None => Default::default(),
        };
        let table = settings.table.load().await?;
        let birth = match &table {
            Some(table) => Some(destination.note_birth(table).await?),
            None => None,
        };
        if known_birth.is_some() && known_birth != birth {
            return Err(TableError::Replaced(settings.table.location().to_owned()).into());
        }
        let mut key_writer = None;
        if !settings.primary_key.is_empty() {
            key_writer = Some(KeyWriter::claim(&settings.table, recovery.commit_user()).await?);
        }
        let mut committer = Committer::recover(&settings.table, table.as_ref(), recovery).await?;
        committer.repair().await?;
        let context = recovery.context().clone();
        context
            .counter("earlier.rows")
            .set(committer.rows().saturating_sub(context.counter("committed.rows").get()));
        let lifecycle = settings.retention.as_ref().map(|it| Lifecycle::resume(lifecycle, it));
        let lifecycle = lifecycle.transpose()?;
        if let Some(input) = &settings.input {
            destination.plan(input).await?;
        }
        // A writer of the last attempt may have added entries after its overlay ended.
        settings.overlay.iter().for_each(|layers| drop(layers.send_replace(Default::default())));
        destination.committed.send_replace(recovery.epoch());
        destination.file_tag.send_replace(crate::table::commit::file_tag(recovery.commit_user()));
        let this = Self { destination, context, committer, lifecycle, sources, key_writer };
        this.publish_routes();
        Ok(this)
    }

    /// Refuses to fill a column from another source than the job's committed rows came from. It
    /// runs after the recovery commit, so that a job that stored nothing can be corrected.
    fn check_sources(&mut self) -> Result<(), SinkError> {
        for column in &self.destination.settings.columns {
            let (target, source) = (column.target.to_lowercase(), column.source.to_lowercase());
            if let Some(earlier) = self.sources.insert(target, source.clone())
                && earlier != source
                && self.committer.has_committed()
            {
                let target = &column.target;
                return Err(SinkError::refused(format!(
                    "this job has filled `{target}` from `{earlier}`, and `{source}` would mix two \
                     sources in one column; go on with --fetch {earlier}:{target}, or use a new table"
                )));
            }
        }
        Ok(())
    }

    fn publish_routes(&self) {
        let routes = self.lifecycle.as_ref().map(|lifecycle| lifecycle.routes().clone());
        self.destination.routes.send_replace(Arc::new(routes.unwrap_or_default()));
    }

    fn save(&mut self, snapshot: &mut Snapshot) -> Result<(), TaskError> {
        if let (Some(lifecycle), Some(retention)) =
            (&mut self.lifecycle, &self.destination.settings.retention)
        {
            lifecycle.freeze(retention.horizon());
            self.publish_routes();
            self.context.fail_point("lifecycle.frozen")?;
        }
        let table_birth = self.destination.birth.get().copied();
        let (lifecycle, sources) = (self.lifecycle.clone(), self.sources.clone());
        Ok(snapshot.put(&Stored::V2 { table_birth, lifecycle, sources })?)
    }

    async fn commit(&mut self, epoch: u64, sealed: Vec<SealedFiles>) -> Result<(), TaskError> {
        let address = &self.destination.settings.table;
        let mut messages = Vec::new();
        for files in &sealed {
            messages.extend(files.messages().map_err(address.fault("recover a commit to"))?);
        }
        self.committer.repair().await?;
        if !messages.is_empty() {
            if let Some(key_writer) = &self.key_writer {
                key_writer.confirm().await?;
            }
            let table = match self.destination.plan.get() {
                Some(plan) => plan.table.clone(),
                None => address.open().await?,
            };
            self.context.fail_point("table.before_commit")?;
            self.committer
                .commit(&table, epoch, messages, sealed.iter().map(SealedFiles::rows).sum())
                .await?;
            self.context.fail_point("table.after_commit")?;
            self.committer.repair().await?;
            sealed.iter().for_each(|files| files.count(&self.context));
        }
        self.destination.committed.send_replace(epoch);
        if let Some(lifecycle) = &mut self.lifecycle {
            lifecycle.retire(sealed.iter().flat_map(SealedFiles::acknowledgements));
            self.publish_routes();
            self.context.fail_point("lifecycle.retired")?;
        }
        Ok(())
    }
}

impl BlobSink {
    async fn start(&mut self, recovery: &Recovery) -> Result<(), TaskError> {
        // The last attempt's lock must go first.
        self.coordination = None;
        self.coordination =
            Some(Coordination::recover(self.destination().clone(), recovery).await?);
        Ok(())
    }

    fn coordination(&mut self) -> Result<&mut Coordination, SinkError> {
        self.coordination.as_mut().ok_or_else(|| SinkError::refused("the sink was never opened"))
    }
}

#[async_trait]
impl Sink for BlobSink {
    type Writer = BlobWriter;

    async fn open(&mut self, recovery: &Recovery) -> Result<(), TaskError> {
        if self.destination().settings.retention.is_some() {
            return Err(
                SinkError::refused("a retention needs the sink's router; use `attach`").into()
            );
        }
        self.start(recovery).await
    }

    async fn writer(
        &mut self,
        context: &TaskContext,
        saved: &Saved,
    ) -> Result<BlobWriter, TaskError> {
        if !self.destination().settings.primary_key.is_empty() && context.parallelism() > 1 {
            let reason =
                "parallel upserts need the sink's router to keep each key in order; use `attach`";
            return Err(SinkError::refused(reason).into());
        }
        self.coordination()?.check_sources()?;
        BlobWriter::open(self.destination().clone(), context, saved, false).await
    }

    fn save(&mut self, snapshot: &mut Snapshot) -> Result<(), TaskError> {
        self.coordination()?.save(snapshot)
    }

    async fn commit(&mut self, epoch: u64, sealed: Vec<SealedFiles>) -> Result<(), TaskError> {
        self.coordination()?.commit(epoch, sealed).await
    }
}

/// The sink behind its own router.
pub(super) struct Routed(pub BlobSink);

#[async_trait]
impl Sink for Routed {
    type Writer = RoutedWriter;

    async fn open(&mut self, recovery: &Recovery) -> Result<(), TaskError> {
        self.0.start(recovery).await
    }

    async fn writer(
        &mut self,
        context: &TaskContext,
        saved: &Saved,
    ) -> Result<RoutedWriter, TaskError> {
        self.0.coordination()?.check_sources()?;
        BlobWriter::open(self.0.destination().clone(), context, saved, true)
            .await
            .map(RoutedWriter::new)
    }

    fn save(&mut self, snapshot: &mut Snapshot) -> Result<(), TaskError> {
        self.0.save(snapshot)
    }

    async fn commit(&mut self, epoch: u64, sealed: Vec<SealedFiles>) -> Result<(), TaskError> {
        self.0.commit(epoch, sealed).await
    }
}
