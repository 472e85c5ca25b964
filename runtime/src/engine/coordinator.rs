//! Recovers, then takes one checkpoint at a time and commits it.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use tokio::sync::{mpsc, oneshot};

use super::chain::Barrier;
use super::committer::Committer;
use super::messages::{Event, Notice};
use super::scope::{Attempt, TaskScope, joined};
use crate::state::Values;
use crate::store::{Checkpoint, Folder, Savepoint, Store};
use crate::{JobError, Outcome, Recovery, StateError, TaskError};

/// An attempt that lasts this long has made progress even if no record came.
const HEALTHY_RUN: Duration = Duration::from_secs(600);

pub(crate) struct Request {
    pub savepoint: Option<String>,
    pub reply: oneshot::Sender<Result<u64, JobError>>,
}

/// Requests for a checkpoint from the job's handle. They outlive an attempt, so a restart
/// loses none.
pub(crate) struct Control {
    pub requests: mpsc::UnboundedReceiver<Request>,
    /// The caller that is waiting for a checkpoint. If this attempt fails first, the next one
    /// answers it.
    pub asking: Option<Request>,
}

pub(crate) struct CommitTask {
    pub committer: Arc<dyn Committer>,
    pub scope: Arc<TaskScope>,
}

/// Returns once the attempt or any sink is cancelled, and cancels the attempt in both cases. A
/// committer has no task of its own that could pass its cancellation on.
async fn interrupted(attempt: &Attempt, sinks: &[CommitTask]) {
    let tokens = sinks.iter().map(|sink| &sink.scope.token).chain([&attempt.token]);
    futures::future::select_all(tokens.map(|token| Box::pin(token.cancelled()))).await;
    attempt.token.cancel();
}

/// Its methods return `None` once the attempt has failed or is cancelled.
pub(crate) struct Coordinator {
    pub attempt: Arc<Attempt>,
    pub store: Arc<Store>,
    pub sinks: Vec<CommitTask>,
    pub sources: Vec<mpsc::UnboundedSender<Notice>>,
    pub events: mpsc::UnboundedReceiver<Event>,
    pub tasks: usize,
    pub drained: usize,
    pub job_id: String,
    pub origin: Option<String>,
    pub epoch: u64,
    pub started_at: SystemTime,
    /// Whether it has stored a checkpoint with new records, or one after a [`HEALTHY_RUN`].
    pub has_progressed: bool,
}

impl Coordinator {
    /// Opens the sinks, and commits the last checkpoint if its run did not get that far.
    pub(crate) async fn recover(
        &mut self,
        recoveries: Vec<Recovery>,
        uncommitted: Option<Checkpoint>,
    ) -> Option<()> {
        for (sink, recovery) in self.sinks.iter().zip(recoveries) {
            let advise = |error| match (error, &self.attempt.settings.savepoint) {
                (TaskError::Failed(cause), Some(savepoint)) => {
                    let (savepoint, sink) = (savepoint.name.clone(), sink.committer.name().into());
                    StateError::SinkAtSavepoint { savepoint, sink, cause }.into()
                }
                (error, _) => error,
            };
            sink.scope.guard(async { sink.committer.open(recovery).await.map_err(advise) }).await?;
        }
        match uncommitted {
            Some(checkpoint) => self.commit(&Arc::new(checkpoint)).await,
            None => Some(()),
        }
    }

    pub(crate) async fn run(
        &mut self,
        interval: Duration,
        control: &mut Control,
    ) -> Option<Outcome> {
        let mut due = Box::pin(tokio::time::sleep(interval));
        while self.drained < self.tasks {
            tokio::select! {
                biased;
                () = interrupted(&self.attempt, &self.sinks) => return None,
                Some(Event::Drained) = self.events.recv() => {
                    self.drained += 1;
                    continue;
                }
                () = self.attempt.stopping.cancelled() => {
                    return self.checkpoint(true, false).await.map(|_| Outcome::Stopped);
                }
                () = async {}, if control.asking.is_some() => {}
                Some(request) = control.requests.recv() => control.asking = Some(request),
                () = self.attempt.checkpoint_wanted.notified() => {}
                () = &mut due => {}
            }
            let name = control.asking.as_ref().and_then(|it| it.savepoint.as_ref());
            let checkpoint = self.checkpoint(false, name.is_some()).await?;
            let mut kept = Ok(());
            if let Some(name) = name {
                let savepoint = Savepoint::new(self.attempt.settings.state_dir.clone(), name);
                kept = self.attempt.token.run_until_cancelled(savepoint.write(&checkpoint)).await?;
            }
            if let Some(request) = control.asking.take() {
                let _ = request.reply.send(kept.map(|()| self.epoch));
            }
            due.set(tokio::time::sleep(interval));
        }
        self.checkpoint(true, false).await.map(|_| Outcome::Finished)
    }

    async fn checkpoint(&mut self, last: bool, is_savepoint: bool) -> Option<Arc<Checkpoint>> {
        let started = Instant::now();
        self.epoch += 1;
        let (checkpoint, has_new_records) =
            self.collect(Barrier { epoch: self.epoch, last, is_savepoint }).await?;
        let folder = Folder::of(&self.attempt.settings.state_dir);
        let stored = folder.store_files(checkpoint.files());
        let stored = self.attempt.token.run_until_cancelled(stored).await?;
        stored.map_err(|error| self.attempt.fail(error.into())).ok()?;
        let checkpoint = self
            .with_store(move |store, attempt| {
                attempt.fail_point("checkpoint.before_save").map_err(store.fault())?;
                store.save(&checkpoint, || attempt.fail_point("checkpoint.before_publish"))?;
                attempt.fail_point("checkpoint.after_save").map_err(store.fault())?;
                Ok(Arc::new(checkpoint))
            })
            .await?;
        let age =
            self.attempt.settings.clock.now().duration_since(self.started_at).unwrap_or_default();
        self.has_progressed |= has_new_records || age >= HEALTHY_RUN;
        self.commit(&checkpoint).await?;
        self.sources.iter().for_each(|source| drop(source.send(Notice::Committed)));
        self.attempt.metrics.counter("job.checkpoints").add(1);
        self.attempt.metrics.latency("job.checkpoint").record(started.elapsed());
        tracing::debug!(epoch = self.epoch, elapsed = ?started.elapsed(), "checkpoint committed");
        Some(checkpoint)
    }

    async fn collect(&mut self, barrier: Barrier) -> Option<(Checkpoint, bool)> {
        let (job_id, origin, epoch) = (self.job_id.clone(), self.origin.clone(), barrier.epoch);
        let mut checkpoint = Checkpoint { job_id, origin, epoch, ..Checkpoint::default() };
        for CommitTask { committer, scope } in &self.sinks {
            // A sink may restore a part of its own state from what its writers saved.
            tokio::select! {
                biased;
                () = interrupted(&self.attempt, &self.sinks) => return None,
                () = committer.writer_opened() => {}
            }
            let state = scope.guard(committer.save(epoch)).await?;
            checkpoint.nodes.entry(committer.name().to_owned()).or_default().committer = state;
        }
        for source in &self.sources {
            // A source that is gone has failed the attempt.
            let _ = source.send(Notice::Barrier(barrier));
        }
        let (mut acks, mut waiting) = (Vec::new(), self.tasks);
        while waiting > 0 {
            let event = tokio::select! {
                biased;
                () = interrupted(&self.attempt, &self.sinks) => return None,
                event = self.events.recv() => event?,
            };
            match event {
                Event::Drained => self.drained += 1,
                Event::Ack(ack) => {
                    acks.extend(ack);
                    waiting -= 1;
                }
            }
        }
        acks.sort_by_key(|ack| ack.index);
        let has_new_records = acks.iter().any(|ack| ack.has_new_records);
        for ack in acks {
            let node = checkpoint.nodes.entry(ack.node).or_default();
            Arc::make_mut(&mut node.tasks).push(ack.state);
            node.sealed.extend(ack.sealed);
        }
        Some((checkpoint, has_new_records))
    }

    async fn commit(&mut self, checkpoint: &Arc<Checkpoint>) -> Option<()> {
        let (started, epoch, nothing) = (Instant::now(), checkpoint.epoch, Values::default());
        for CommitTask { committer, scope } in &self.sinks {
            let sealed = checkpoint.nodes.get(committer.name()).map_or(&nothing, |it| &it.sealed);
            scope.guard(committer.commit(epoch, sealed)).await?;
        }
        self.attempt.metrics.latency("job.commit").record(started.elapsed());
        let checkpoint = checkpoint.clone();
        self.with_store(move |store, attempt| {
            attempt.fail_point("commit.after").map_err(store.fault())?;
            store.record_committed(&checkpoint)?;
            attempt.fail_point("commit.after_record").map_err(store.fault())
        })
        .await
    }

    /// Runs a blocking store call and always waits for it, so that no call outlives the attempt.
    /// The calls are short.
    async fn with_store<T: Send + 'static>(
        &mut self,
        call: impl FnOnce(&Store, &Attempt) -> Result<T, StateError> + Send + 'static,
    ) -> Option<T> {
        let (store, attempt) = (self.store.clone(), self.attempt.clone());
        let call = tokio::task::spawn_blocking(move || {
            let live = !attempt.token.is_cancelled();
            live.then(|| call(&store, &attempt))?.map_err(|error| attempt.fail(error.into())).ok()
        });
        joined(call).await.map_err(|error| self.attempt.fail(error)).ok()?
    }
}
