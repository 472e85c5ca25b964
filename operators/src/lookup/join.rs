//! The settings of a lookup join.

use std::sync::Arc;
use std::time::Duration;

use arrow_array::RecordBatch;
use blobflow_runtime::Stream;
use blobflow_table::{ReadError, Resolver, Table, TableScan, find_column};

use super::index::{IndexSettings, TableIndex};
use super::join_task::{JoinPlan, JoinTask};
use super::keys::StreamKeys;

/// Adds a table's columns to the rows of a stream whose keys match.
///
/// Each task caches the table on disk and refreshes it from new snapshots. A row that matches
/// several is emitted once for each, and a NULL key matches nothing. The
/// [module's example](super) builds one.
///
/// Besides [`cache_memory`](Self::cache_memory), which a rebuild takes twice, a load needs 32 MiB to
/// sort and twice the cache's size on disk. A cached row is at most 3 GiB. With
/// [`route_by_key`](Self::route_by_key), each task still scans all Parquet files to find its share.
#[derive(Clone, Debug)]
#[must_use]
pub struct LookupJoin {
    table: Table,
    keeps_unmatched: bool,
    /// Pairs of a stream column and the table column that it must equal.
    keys: Vec<(String, String)>,
    columns: Option<Vec<String>>,
    prefix: String,
    as_descriptor: Option<bool>,
    resolver: Option<Resolver>,
    tasks: Option<usize>,
    refresh: Duration,
    memory: Option<usize>,
}

impl LookupJoin {
    /// A join that drops the rows that match nothing.
    pub fn inner(table: Table) -> Self {
        Self {
            table,
            keeps_unmatched: false,
            keys: Vec::new(),
            columns: None,
            prefix: String::new(),
            as_descriptor: None,
            resolver: None,
            tasks: None,
            refresh: Duration::from_secs(10),
            memory: None,
        }
    }

    /// A join that keeps the rows that match nothing, with NULL in the table's columns.
    pub fn left(table: Table) -> Self {
        Self { keeps_unmatched: true, ..Self::inner(table) }
    }

    /// Requires a column of the stream to equal one of the table. Repeat it for a compound key.
    pub fn on(mut self, stream_column: impl Into<String>, table_column: impl Into<String>) -> Self {
        self.keys.push((stream_column.into(), table_column.into()));
        self
    }

    /// The table's columns to add. The default is all but the keys.
    pub fn columns(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.columns = Some(names.into_iter().map(Into::into).collect());
        self
    }

    /// Puts `prefix` before the name of each added column.
    pub fn prefix(mut self, prefix: impl Into<String>) -> Self {
        self.prefix = prefix.into();
        self
    }

    /// Caches and emits each BLOB's descriptor and not its bytes. The default is the table's
    /// `lookup.blob-as-descriptor`, and else false.
    pub fn blob_as_descriptor(mut self, enabled: bool) -> Self {
        self.as_descriptor = Some(enabled);
        self
    }

    /// Reads bytes through `resolver`, to allow more folders or to give NULL for missing files.
    pub fn resolver(mut self, resolver: Resolver) -> Self {
        self.resolver = Some(resolver);
        self
    }

    /// Routes the stream by its key to this many new tasks, each of which caches only its share.
    ///
    /// By default the join runs in the stream's own tasks, and each caches the whole table.
    pub fn route_by_key(mut self, tasks: usize) -> Self {
        self.tasks = Some(tasks);
        self
    }

    /// How often to check for new snapshots. The default is 10 s.
    ///
    /// Every new snapshot rebuilds the cache of a primary-key table that has a merge engine other
    /// than `deduplicate`, a `sequence.field`, `ignore-delete`, deletion vectors, postponed buckets,
    /// or a key that lacks a partition column.
    pub fn refresh_every(mut self, interval: Duration) -> Self {
        self.refresh = interval;
        self
    }

    /// How many bytes of its cache each task keeps in memory. The default is 256 MiB.
    pub fn cache_memory(mut self, bytes: usize) -> Self {
        self.memory = Some(bytes);
        self
    }

    /// Checks the settings against the table, and adds the join to `rows` as the node `name`.
    pub async fn apply(
        self,
        name: &str,
        rows: Stream<RecordBatch>,
    ) -> Result<Stream<RecordBatch>, ReadError> {
        let plan = Arc::new(self.plan().await?);
        let rows = match self.tasks {
            Some(tasks) => rows.route(&format!("{name}-by-key"), plan.stream_keys.clone(), tasks),
            None => rows,
        };
        Ok(rows.apply(name, move || JoinTask::new(plan.clone())))
    }

    async fn plan(&self) -> Result<JoinPlan, ReadError> {
        let whole = TableScan::open(&self.table).await?;
        let table_keys: Vec<String> = self.keys.iter().map(|key| key.1.clone()).collect();
        TableIndex::check(&whole, &table_keys)?;
        let added = self.columns.clone().unwrap_or_else(|| {
            let names = whole.schema().fields().iter().map(|field| field.name());
            names.filter(|name| !table_keys.contains(name)).cloned().collect()
        });
        let needed = table_keys.iter().chain(whole.definition().primary_keys());
        let scan = whole.project(needed.chain(&added))?;
        let find = |name| find_column("table", scan.schema(), name);
        let stream_keys = self.keys.iter().map(|(in_stream, in_table)| {
            Ok((in_stream.clone(), scan.schema().field(find(in_table)?).data_type().clone()))
        });
        let added = added.iter().map(|name| Ok((find(name)?, format!("{}{name}", self.prefix))));
        let custom = self.resolver.as_ref();
        Ok(JoinPlan {
            stream_keys: StreamKeys(stream_keys.collect::<Result<_, ReadError>>()?),
            added: added.collect::<Result<_, ReadError>>()?,
            index: IndexSettings {
                keys: table_keys,
                resolver: scan.resolver(self.as_descriptor, "lookup.blob-as-descriptor", custom)?,
                memory: self.memory,
                ..IndexSettings::default()
            },
            keeps_unmatched: self.keeps_unmatched,
            is_routed: self.tasks.is_some(),
            refresh: self.refresh,
            scan,
        })
    }
}
