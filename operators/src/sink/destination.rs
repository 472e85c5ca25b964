//! What a sink's router, writers and committer share.

use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, OnceLock};

use arrow_schema::Schema;
use blobflow_runtime::TaskError;
use blobflow_table::TableError;
use tokio::sync::{OnceCell, watch};

use super::plan::Plan;
use super::routing::lifecycle::RouteTable;
use super::settings::Settings;
use super::{new_columns, schema};

/// Shared state, through which notices such as a new route table bypass the data channels, which
/// may be full.
pub(super) struct Destination {
    pub settings: Settings,
    pub routes: watch::Sender<Arc<RouteTable>>,
    /// The last epoch whose commit is done.
    pub committed: watch::Sender<u64>,
    /// Part of every data file's name, which ties the file to its job.
    pub file_tag: watch::Sender<String>,
    /// Routers that can send nothing until a partition's unfinished rows are written.
    pub blocked_routers: AtomicUsize,
    pub plan: OnceCell<Arc<Plan>>,
    /// When the table was created, which tells it from an earlier one in the same place.
    pub birth: OnceLock<i64>,
}

impl Destination {
    pub(super) fn new(settings: Settings) -> Arc<Self> {
        let (routes, committed, file_tag, blocked_routers, plan, birth) = Default::default();
        Arc::new(Self { settings, routes, committed, file_tag, blocked_routers, plan, birth })
    }

    /// The plan for writing `input`. The first call creates or checks the table.
    pub(super) async fn plan(&self, input: &Schema) -> Result<&Arc<Plan>, TaskError> {
        let make = async || {
            let address = &self.settings.table;
            let mut table = match address.load().await? {
                Some(table) => table,
                None => {
                    let schema = schema::for_new_table(&self.settings, input)?;
                    // A table that the sink would then refuse must not be left behind.
                    Plan::new(&self.settings, address.draft(&schema)?, input)?;
                    address.create(&schema).await?
                }
            };
            self.note_birth(&table).await?;
            if self.settings.add_columns {
                table = new_columns::add(&self.settings, table, input).await?;
            }
            schema::warn_of_differences(&self.settings, &table);
            let mut plan = Plan::new(&self.settings, table, input)?;
            if let Some((job, count)) = &self.settings.shards {
                address.agree_on_shards(job, *count, self.settings.shard_split.as_deref()).await?;
            }
            plan.table = address.set_options(plan.table, &plan.fetcher.rules()).await?;
            Ok(Arc::new(plan))
        };
        self.plan.get_or_try_init(make).await
    }

    pub(super) async fn note_birth(&self, table: &paimon::Table) -> Result<i64, TableError> {
        let birth = self.settings.table.birth(table).await?;
        Ok(*self.birth.get_or_init(|| birth))
    }
}
