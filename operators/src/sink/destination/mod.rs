//! What a sink's router, writers and committer share.

pub(super) mod earlier_rows;
pub(super) mod lifecycle;
pub(super) mod partition;

use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use arrow_array::RecordBatch;
use arrow_schema::Schema;
use blobflow_runtime::{TaskContext, TaskError};
use blobflow_table::{Table, TableError};
use tokio::sync::{Mutex, OnceCell, watch};
use tokio::time::timeout;

use self::earlier_rows::EarlierRows;
use self::lifecycle::RouteTable;
use crate::sink::base::settings::SinkSettings;
use crate::sink::plan::{WritePlan, definition};

/// How long the shares of one batch may take to reach their tasks. Some tasks may get none.
const OTHER_SHARES: Duration = Duration::from_millis(250);

/// Shared state, through which notices such as a new route table bypass the data channels, which
/// may be full.
pub(crate) struct Destination {
    pub table: Table,
    pub settings: SinkSettings,
    pub routes: watch::Sender<Arc<RouteTable>>,
    /// The last epoch whose commit is done.
    pub committed: watch::Sender<u64>,
    /// Part of every data file's name, which ties the file to its job.
    pub file_tag: watch::Sender<String>,
    /// Routers that can send nothing until a partition's unfinished rows are written.
    pub blocked_routers: AtomicUsize,
    pub plan: OnceCell<Arc<WritePlan>>,
    /// The committer of the attempt owns it.
    pub earlier_rows: watch::Sender<Weak<EarlierRows>>,
    /// When the table was created, which tells it from an earlier one in the same place.
    pub birth: OnceLock<i64>,
    /// The router tasks' batches whose hosts wait to be judged.
    shares: watch::Sender<Vec<Vec<RecordBatch>>>,
    judging: Mutex<()>,
}

impl Destination {
    pub(crate) fn new(table: Table, settings: SinkSettings) -> Arc<Self> {
        let (routes, committed, file_tag, blocked_routers, plan, earlier_rows, birth, shares) =
            Default::default();
        Arc::new(Self {
            table,
            settings,
            routes,
            committed,
            file_tag,
            blocked_routers,
            plan,
            earlier_rows,
            birth,
            shares,
            judging: Mutex::default(),
        })
    }

    /// The plan for writing `input`. The first call creates or checks the table.
    pub(crate) async fn plan(&self, input: &Schema) -> Result<&Arc<WritePlan>, TaskError> {
        let make = async || {
            let plan = definition::prepare(&self.table, &self.settings, input).await?;
            self.note_birth(&plan.table).await?;
            if let Some((job, count)) = &self.settings.shards {
                let split = self.settings.shard_split.as_deref();
                self.table.agree_on_shards(job, *count, split).await?;
            }
            Ok(Arc::new(plan))
        };
        self.plan.get_or_try_init(make).await
    }

    /// Judges the hosts by this router task's rows together with the other tasks'. A route may have
    /// cut a short list into shares of one stray row, which must not decide that it is private.
    pub(crate) async fn judge_shares(
        &self,
        own: &[RecordBatch],
        context: &TaskContext,
    ) -> Result<(), TaskError> {
        let tasks = context.parallelism();
        let Some(first) = own.first() else { return Ok(()) };
        if tasks == 1 {
            return self.judge_hosts(own, context).await;
        }
        if self.plan(first.schema_ref()).await?.fetched.could_judge(own).await {
            self.shares.send_modify(|all| all.push(own.to_vec()));
            let mut shares = self.shares.subscribe();
            let is_due = |all: &Vec<_>| all.is_empty() || all.len() >= tasks;
            let _ = timeout(OTHER_SHARES, shares.wait_for(is_due)).await;
            // One task judges for all, and the others wait for it here.
            let _turn = self.judging.lock().await;
            self.judge_hosts(&self.shares.send_replace(Vec::new()).concat(), context).await?;
        }
        Ok(())
    }

    /// Decides whether the table's lists are public, if it does not know yet, and records that.
    pub(crate) async fn judge_hosts(
        &self,
        batches: &[RecordBatch],
        context: &TaskContext,
    ) -> Result<(), TaskError> {
        let Some(first) = batches.first() else { return Ok(()) };
        if let Some(is_public) =
            self.plan(first.schema_ref()).await?.fetched.judge_hosts(batches, context).await?
        {
            self.table.record_hosts(is_public).await?;
        }
        Ok(())
    }

    pub(crate) async fn note_birth(&self, table: &paimon::Table) -> Result<i64, TableError> {
        let birth = self.table.first_schema(table).await?.time_millis();
        Ok(*self.birth.get_or_init(|| birth))
    }
}
