//! One task of the BLOB sink, as the runtime sees it.

use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_schema::Schema;
use blobflow_columns::backlog::{Backlog, SavedBatch};
use blobflow_runtime::{Load, Saved, SinkWriter, Snapshot, TaskContext, TaskError, async_trait};

use super::active::ActiveWriter;
use super::overlay_refresh;
use crate::sink::destination::Destination;
use crate::sink::files::sealed::SealedFiles;
use crate::sink::routing::dispatch::{Dispatcher, RoutedBatch};
use crate::sink::routing::sequence::Sequences;

/// How many unfinished rows a node of the sink has saved, or `None` if it is another node's state.
pub fn saved_rows(saved: &Saved) -> Option<usize> {
    let batches = Backlog::restore(saved.all().ok()?).ok()?;
    Some(batches.iter().map(RecordBatch::num_rows).sum())
}

pub(crate) struct BlobWriter {
    destination: Arc<Destination>,
    context: TaskContext,
    /// Made when the first rows arrive, because the table may be created from their schema.
    active: Option<ActiveWriter>,
    last_sealed_epoch: u64,
    sequences: Sequences,
}

impl BlobWriter {
    pub(crate) async fn open(
        destination: Arc<Destination>,
        context: &TaskContext,
        saved: &Saved,
    ) -> Result<Self, TaskError> {
        if context.index() == 0 && destination.settings.overlay.is_some() {
            context.spawn(overlay_refresh::follow(destination.clone(), context.clone()));
        }
        let last_sealed_epoch = *destination.committed.borrow();
        let mut writer = Self {
            destination,
            context: context.clone(),
            active: None,
            last_sealed_epoch,
            sequences: Sequences::default(),
        };
        let all = Backlog::restore(saved.all()?)?;
        let Some(first) = all.first() else { return Ok(writer) };
        let rows = all.iter().map(|batch| batch.num_rows() as u64).sum();
        context.counter("restored.rows").set(rows);
        writer.destination.judge_hosts(&all, context).await?;
        let active = writer.running(first.schema_ref()).await?;
        // Route the saved rows afresh, because the route table or the parallelism may have changed.
        let (plan, tasks) = (active.plan.clone(), context.parallelism());
        let mut router = Dispatcher::new(&active.destination, plan, tasks, Some(context.index()))?;
        for batch in if router.is_free() { Backlog::restore(saved.share()?)? } else { all } {
            let routed_batches = router.dispatch(&batch, None)?.into_iter();
            routed_batches
                .filter(|it| it.task == context.index())
                .try_for_each(|it| active.accept(it))?;
        }
        Ok(writer)
    }

    async fn running(&mut self, input: &Schema) -> Result<&mut ActiveWriter, TaskError> {
        Ok(match &mut self.active {
            Some(active) => active,
            empty => {
                let plan = self.destination.plan(input).await?;
                empty.insert(ActiveWriter::new(&self.destination, plan, &self.context)?)
            }
        })
    }
}

#[async_trait]
impl SinkWriter for BlobWriter {
    type In = RoutedBatch;
    type Sealed = SealedFiles;

    async fn write(&mut self, routed_batches: Vec<RoutedBatch>) -> Result<(), TaskError> {
        for mut routed in routed_batches {
            for slice in std::mem::take(&mut routed.slices) {
                if self.sequences.accept(routed.sender, &slice)? {
                    routed.slices.push(slice);
                }
            }
            self.running(routed.rows.schema_ref()).await?.accept(routed)?;
        }
        Ok(())
    }

    async fn seal(&mut self, unfinished: &mut Snapshot) -> Result<Vec<SealedFiles>, TaskError> {
        (self.last_sealed_epoch, self.sequences) = (unfinished.epoch(), Sequences::default());
        let Some(active) = &mut self.active else { return Ok(Vec::new()) };
        let sealed = active.seal(unfinished.epoch()).await?;
        unfinished.put(&SavedBatch::V1(active.pending.save()?))?;
        Ok(vec![sealed])
    }

    fn load(&self) -> Load {
        self.active.as_ref().map_or(Load::Idle, ActiveWriter::load)
    }

    fn end_of_input(&mut self) {
        self.active.iter_mut().for_each(ActiveWriter::end_of_input);
    }

    async fn ready(&mut self) {
        match &mut self.active {
            Some(active) => active.ready().await,
            None => std::future::pending().await,
        }
    }

    async fn advance(&mut self) -> Result<(), TaskError> {
        let Some(active) = &mut self.active else { return Ok(()) };
        active.advance(self.last_sealed_epoch).await
    }
}
