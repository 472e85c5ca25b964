//! Starts a job, and restarts it after failures as its restart policy allows.

use std::sync::Arc;

use futures::future::BoxFuture;
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;
use tokio_util::sync::CancellationToken;

use super::coordinator::{CommitTask, Control, Coordinator};
use super::graph::{Graph, Topology, Wiring, check_name};
use super::scope::{Attempt, TaskScope, joined};
use crate::settings::JobSettings;
use crate::store::{Checkpoint, Restored, Store};
use crate::{JobError, JobHandle, Metrics, Outcome, Recovery, Saved, TaskContext, lock};

pub(crate) async fn start(settings: JobSettings, graph: Arc<Graph>) -> Result<JobHandle, JobError> {
    settings.name.as_deref().map_or(Ok(()), check_name).map_err(JobError::Invalid)?;
    let topology = graph.finish()?;
    let (token, metrics) = (settings.parent_token.child_token(), Metrics::default());
    let (job_token, job_metrics) = (token.clone(), metrics.clone());
    let (job, first) = joined(spawn_blocking(move || {
        let store = Arc::new(Store::open(&settings.state_dir, &job_token)?);
        settings.io.sweep();
        let (token, metrics, stopping) = (job_token, job_metrics, CancellationToken::new());
        let job = Supervisor { settings, topology, store, token, stopping, metrics };
        job.prepare().map(|first| (Arc::new(job), first))
    }))
    .await??;

    let (requests, received) = mpsc::unbounded_channel();
    let (control, stopping) = (Control { requests: received, asking: None }, job.stopping.clone());
    let supervisor = tokio::spawn(job.supervise(first, control));
    let _cancel_on_drop = token.clone().drop_guard();
    Ok(JobHandle { requests, stopping, token, metrics, supervisor, _cancel_on_drop })
}

struct Supervisor {
    settings: JobSettings,
    topology: Topology,
    store: Arc<Store>,
    token: CancellationToken,
    stopping: CancellationToken,
    metrics: Metrics,
}

/// An attempt that is wired and has not run.
struct Prepared {
    coordinator: Coordinator,
    recoveries: Vec<Recovery>,
    uncommitted: Option<Checkpoint>,
    tasks: Vec<BoxFuture<'static, ()>>,
}

impl Supervisor {
    async fn supervise(
        self: Arc<Self>,
        first: Prepared,
        mut control: Control,
    ) -> Result<Outcome, JobError> {
        let ending = self.attempt_until_ended(first, &mut control).await;
        self.store.note_end(matches!(ending, Ok(Outcome::Finished))).await;
        // Unlock the job's state first: the handle reports the end as soon as `control` is dropped.
        drop(self);
        ending
    }

    async fn attempt_until_ended(
        self: &Arc<Self>,
        mut prepared: Prepared,
        control: &mut Control,
    ) -> Result<Outcome, JobError> {
        let mut restarts = 0;
        loop {
            let error = match self.attempt(prepared, control, &mut restarts).await {
                Ok(outcome) => return Ok(outcome),
                Err(error) => error,
            };
            let policy = self.settings.restart.filter(|_| !self.stopping.is_cancelled());
            let Some(delay) = policy.and_then(|policy| policy.delay_after(restarts)) else {
                return Err(error);
            };
            tracing::warn!(%error, ?delay, "the job will restart from its last checkpoint");
            tokio::select! {
                biased;
                () = self.token.cancelled() => return Ok(Outcome::Cancelled),
                () = self.stopping.cancelled() => return Err(error),
                () = tokio::time::sleep(delay) => {}
            }
            restarts += 1;
            self.metrics.counter("job.restarts").add(1);
            let job = self.clone();
            prepared = joined(spawn_blocking(move || job.prepare())).await??;
        }
    }

    /// Progress sets `restarts` back to 0.
    async fn attempt(
        &self,
        prepared: Prepared,
        control: &mut Control,
        restarts: &mut u32,
    ) -> Result<Outcome, JobError> {
        let Prepared { mut coordinator, recoveries, uncommitted, tasks } = prepared;
        let (mut outcome, mut running) = (None, Vec::new());
        if coordinator.recover(recoveries, uncommitted).await.is_some() {
            running.extend(tasks.into_iter().map(tokio::spawn));
            outcome = coordinator.run(self.settings.checkpoint_interval, control).await;
        }
        if coordinator.has_progressed {
            *restarts = 0;
        }
        for task in running {
            joined(task).await.unwrap_or_else(|error| coordinator.attempt.fail(error));
        }
        for head in self.topology.heads.iter().filter(|_| outcome.is_some()) {
            TaskScope::new(coordinator.attempt.clone(), 0, 1).guard(head.committed()).await;
        }
        for sink in &coordinator.sinks {
            sink.scope.clean_up().await;
        }
        coordinator.attempt.take_failure().map_or(Ok(outcome.unwrap_or(Outcome::Cancelled)), Err)
    }

    /// The last checkpoint, or else the savepoint, which only then stays in `settings`. It blocks.
    fn load(&self, settings: &mut JobSettings) -> Result<Option<Restored>, JobError> {
        // A fence writes an empty checkpoint of epoch 0.
        let own =
            self.store.load()?.filter(|it| it.checkpoint.epoch > 0 || settings.savepoint.is_none());
        if let Some(own) = own {
            settings.savepoint.take().map_or(Ok(()), |it| it.check_descent(&own.checkpoint))?;
            return Ok(Some(own));
        }
        let Some(savepoint) = &settings.savepoint else { return Ok(None) };
        let read = async {
            let checkpoint = savepoint.read().await?;
            let mut sinks = self.topology.committers.iter().map(|sink| sink.name());
            if let Some(sink) = sinks.find(|name| checkpoint.nodes.contains_key(*name)) {
                savepoint.check_alone(sink).await?;
            }
            Ok::<_, JobError>(checkpoint)
        };
        let read = Handle::current().block_on(self.token.run_until_cancelled(read));
        Ok(Some(Restored { checkpoint: read.ok_or(JobError::Ended)??, committed: true }))
    }

    /// Loads the last checkpoint and wires the tasks for one attempt. It blocks.
    fn prepare(&self) -> Result<Prepared, JobError> {
        let mut settings = self.settings.clone();
        let restored = self.load(&mut settings)?.unwrap_or_else(|| {
            let name =
                self.settings.name.clone().unwrap_or_else(|| self.settings.state_dir.job_name());
            let job_id = format!("{name}.{}", uuid::Uuid::new_v4().simple());
            Restored { checkpoint: Checkpoint { job_id, ..Checkpoint::default() }, committed: true }
        });
        self.topology.check_removed_nodes(&restored, &self.settings.dropped_nodes)?;
        let Restored { checkpoint, committed } = restored;
        let id = self.store.note_start(&checkpoint.job_id)?;
        let (token, stopping) = (self.token.child_token(), self.stopping.clone());
        let attempt = Attempt::new(&settings, token, stopping, self.metrics.clone());
        let (events, received) = mpsc::unbounded_channel();
        let mut wiring = Wiring {
            attempt: &attempt,
            checkpoint: &checkpoint,
            events,
            stage: 0,
            meters: Vec::new(),
            sources: Vec::new(),
            tasks: Vec::new(),
        };
        self.topology.wire(&mut wiring)?;
        let Wiring { sources, tasks, meters, .. } = wiring;
        *lock(&self.metrics.meters) = meters;

        let (mut sinks, mut recoveries) = (Vec::new(), Vec::new());
        for committer in &self.topology.committers {
            let scope = TaskScope::new(attempt.clone(), 0, 1);
            recoveries.push(self.recovery(committer.name(), &scope, &checkpoint, id)?);
            sinks.push(CommitTask { committer: committer.clone(), scope });
        }
        let coordinator = Coordinator {
            attempt,
            store: self.store.clone(),
            sinks,
            sources,
            events: received,
            tasks: tasks.len(),
            drained: 0,
            job_id: checkpoint.job_id.clone(),
            origin: checkpoint.origin.clone(),
            epoch: checkpoint.epoch,
            started_at: self.settings.clock.now(),
            has_progressed: false,
        };
        let uncommitted = (!committed).then_some(checkpoint);
        Ok(Prepared { coordinator, recoveries, uncommitted, tasks })
    }

    fn recovery(
        &self,
        sink: &str,
        scope: &Arc<TaskScope>,
        checkpoint: &Checkpoint,
        attempt: u32,
    ) -> Result<Recovery, JobError> {
        let context = TaskContext::new(sink, scope)?;
        scope.label("commit");
        let first_name = checkpoint.job_id.split('.').next().filter(|name| !name.is_empty());
        let name = self.settings.name.as_deref().or(first_name);
        let lineage = name.map(|job| format!("blobflow.{sink}.{job}."));
        let state = checkpoint.nodes.get(sink).map(|node| node.committer.clone());
        Ok(Recovery {
            context,
            commit_user: format!("blobflow.{sink}.{}", checkpoint.job_id),
            lineage,
            attempt,
            epoch: checkpoint.epoch,
            saved: Saved::new(Arc::new(state.into_iter().collect()), 0, 1),
        })
    }
}
