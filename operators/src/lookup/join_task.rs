//! One task of a lookup join.

use std::sync::Arc;
use std::time::Duration;

use arrow_array::{RecordBatch, UInt32Array};
use arrow_schema::{Field, Schema};
use arrow_select::take::{take_arrays, take_record_batch};
use blobflow_columns::backlog::Backlog;
use blobflow_runtime::{
    Cancelled, Load, Operator, Route, Saved, Snapshot, TaskContext, TaskError, async_trait,
};
use blobflow_table::{BATCH_BYTES, ReadError, TableScan};
use tokio::sync::watch;

use super::index::{IndexSettings, LoadCounters, Matches, Share, TableIndex, View};
use super::keys::StreamKeys;

/// The most rows in one probe, so that a huge batch neither delays a barrier nor is converted
/// again for each piece of output.
const PROBE_ROWS: usize = 8192;

/// A join's settings, checked against the table.
pub(super) struct JoinPlan {
    pub scan: TableScan,
    /// Each task adds its own folder, share and counters.
    pub index: IndexSettings,
    pub stream_keys: StreamKeys,
    /// Each added column's position in `scan`, and its name in the output.
    pub added: Vec<(usize, String)>,
    pub keeps_unmatched: bool,
    pub is_routed: bool,
    pub refresh: Duration,
}

/// The join's operator. Rows wait in the backlog while the cache loads in the background, so a load
/// never delays a barrier.
pub(super) struct JoinTask {
    plan: Arc<JoinPlan>,
    backlog: Backlog,
    context: Option<TaskContext>,
    cache: watch::Sender<Option<Arc<View>>>,
}

impl JoinTask {
    pub fn new(plan: Arc<JoinPlan>) -> Self {
        Self { plan, backlog: Backlog::default(), context: None, cache: watch::Sender::new(None) }
    }
}

#[async_trait]
impl Operator for JoinTask {
    type In = RecordBatch;
    type Out = RecordBatch;

    async fn open(&mut self, context: &TaskContext, saved: &Saved) -> Result<(), TaskError> {
        let plan = &self.plan;
        let share = if plan.is_routed {
            let (task, tasks) = (context.index(), context.parallelism());
            let mut shares = vec![Vec::new(); tasks];
            plan.stream_keys.clone().route(task, Backlog::restore(saved.all()?)?, &mut shares)?;
            self.backlog.extend(shares.swap_remove(task));
            Share { task, tasks }
        } else {
            self.backlog.extend(Backlog::restore(saved.share()?)?);
            Share { task: 0, tasks: 1 }
        };
        let settings = IndexSettings {
            dir: context.spill_dir().to_owned(),
            share: Some(share),
            counters: LoadCounters {
                files_planned: context.counter("files_planned"),
                files_read: context.counter("files_read"),
                rows_cached: context.counter("rows_cached"),
                builds: context.counter("builds"),
            },
            ..plan.index.clone()
        };
        let index = TableIndex::new(plan.scan.clone(), settings)?;
        context.spawn(keep_fresh(index, plan.refresh, context.clone(), self.cache.clone()));
        self.context = Some(context.clone());
        Ok(())
    }

    async fn process(&mut self, batches: Vec<RecordBatch>) -> Result<Vec<RecordBatch>, TaskError> {
        for batch in &batches {
            // A wrong column is reported now, and not after a load that may take hours.
            self.plan.stream_keys.of(&batch.slice(0, 0))?;
            self.plan.check_names(batch.schema_ref())?;
        }
        self.backlog.extend(batches);
        Ok(Vec::new())
    }

    fn save(&mut self, snapshot: &mut Snapshot) -> Result<(), TaskError> {
        self.backlog.save(snapshot)
    }

    fn load(&self) -> Load {
        self.backlog.load()
    }

    async fn ready(&mut self) {
        if self.backlog.oldest().is_none() {
            std::future::pending().await
        }
        // The wait cannot fail, because this task holds a sender.
        let _ = self.cache.subscribe().wait_for(Option::is_some).await;
    }

    async fn advance(&mut self) -> Result<Vec<RecordBatch>, TaskError> {
        let (view, plan) = (self.cache.borrow().clone(), self.plan.clone());
        let (Some(view), Some(batch)) = (view, self.backlog.oldest()) else {
            return Ok(Vec::new());
        };
        let batch = batch.slice(0, batch.num_rows().min(PROBE_ROWS));
        let context = self.context.as_ref().ok_or(Cancelled)?;
        let join = move || {
            let matches = view.probe(&plan.stream_keys.of(&batch)?, BATCH_BYTES)?;
            Ok::<_, ReadError>((matches.probed, plan.combine(&batch, matches)?))
        };
        let (probed, joined) = context.blocking(join).await??;
        self.backlog.consume(probed);
        Ok(if joined.num_rows() == 0 { Vec::new() } else { vec![joined] })
    }
}

async fn keep_fresh(
    mut index: TableIndex,
    interval: Duration,
    context: TaskContext,
    cache: watch::Sender<Option<Arc<View>>>,
) -> Result<(), TaskError> {
    let reading = |name| context.counter(&format!("{name}.{}", context.index()));
    loop {
        let snapshot = index.refresh().await?;
        reading("cache_bytes").set(index.disk_bytes()?);
        let stale = cache.send_replace(index.view());
        reading("snapshot").set(snapshot.unwrap_or(0).cast_unsigned());
        // Dropping the last view of a replaced store deletes its file, which can be slow.
        context.blocking(move || drop(stale)).await?;
        tokio::time::sleep(interval).await;
    }
}

impl JoinPlan {
    fn check_names(&self, stream: &Schema) -> Result<(), ReadError> {
        match self.added.iter().find(|(_, name)| stream.index_of(name).is_ok()) {
            None => Ok(()),
            Some((_, name)) => Err(ReadError::Invalid(format!(
                "the stream and the table both have a column {name:?}; \
                 set the join's `prefix`, or leave it out of `columns`"
            ))),
        }
    }

    /// The output for the rows of `batch` that were probed.
    fn combine(&self, batch: &RecordBatch, matches: Matches) -> Result<RecordBatch, ReadError> {
        let Matches { rows: found, keys: mut sources, probed } = matches;
        let mut added: Vec<_> = self.added.iter().map(|it| found.column(it.0).clone()).collect();
        let one_each = sources.values().iter().copied().eq(0..probed as u32);
        if self.keeps_unmatched && !one_each {
            let picks;
            (sources, picks) = with_unmatched(sources.values(), probed as u32);
            added = take_arrays(&added, &picks, None)?;
        }
        let own =
            if one_each { batch.slice(0, probed) } else { take_record_batch(batch, &sources)? };
        let (schema, mut columns, _) = own.into_parts();
        let mut fields = schema.fields().to_vec();
        for (column, name) in &self.added {
            let field = found.schema_ref().field(*column);
            let nullable = field.is_nullable() || self.keeps_unmatched;
            fields.push(Field::new(name, field.data_type().clone(), nullable).into());
        }
        columns.extend(added);
        let schema = Schema::new_with_metadata(fields, schema.metadata().clone());
        Ok(RecordBatch::try_new(schema.into(), columns)?)
    }
}

/// For each output row of a left join, the stream's row and its match, if any.
fn with_unmatched(sources: &[u32], rows: u32) -> (UInt32Array, UInt32Array) {
    let (mut own, mut picks) = (Vec::new(), Vec::new());
    let mut matches = (0..).zip(sources).peekable();
    for row in 0..rows {
        let before = picks.len();
        while let Some((pick, _)) = matches.next_if(|(_, source)| **source == row) {
            picks.push(Some(pick));
        }
        if picks.len() == before {
            picks.push(None);
        }
        own.resize(picks.len(), row);
    }
    (own.into(), picks.into())
}
