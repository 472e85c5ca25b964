//! Shows other processes whether a run is alive, in a store that has no locks.
//!
//! A run rewrites its `run-` object with the time, and at its end with `finished` or `ended`. The
//! empty object `id-ID` records each job id. Recovery uses none of this.

use std::time::{Duration, UNIX_EPOCH};

use tokio::sync::oneshot;
use tokio_util::task::AbortOnDropHandle;

use super::{COMMITTED, Checkpoint, Contents, RUN, Restored, Run, SharedStore, checkpoint_name};
use crate::{JobState, StateError, lock};

const ID: &str = "id-";
const BEAT: Duration = Duration::from_secs(15);
/// A run that has been silent for this long counts as dead.
const SILENCE: Duration = Duration::from_secs(60);

pub(super) type Heartbeat = (oneshot::Sender<&'static str>, AbortOnDropHandle<()>);

fn now() -> u64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

impl SharedStore {
    /// Starts the heartbeat, and gives the attempt's id.
    pub(in crate::store) fn note_start(&self, job_id: &str) -> u32 {
        let (objects, id, run) = (self.objects.clone(), format!("{ID}{job_id}"), self.run());
        let (end, mut ended) = oneshot::channel::<&str>();
        let beat = self.runtime.spawn(async move {
            let put =
                |text: String| async { objects.put(&format!("{RUN}{run}"), text.into()).await };
            let _ = objects.put(&id, Vec::new()).await;
            loop {
                let _ = put(now().to_string()).await;
                if let Ok(ending) = tokio::time::timeout(BEAT, &mut ended).await {
                    return drop(put(ending.unwrap_or_default().to_owned()).await);
                }
            }
        });
        *lock(&self.heartbeat) = Some((end, AbortOnDropHandle::new(beat)));
        run.random as u32
    }

    /// The wait is short, because a store that is down must not delay the job's end.
    pub(in crate::store) async fn note_end(&self, is_finished: bool) {
        let Some((end, beat)) = lock(&self.heartbeat).take() else { return };
        let _ = end.send(if is_finished { "finished" } else { "ended" });
        let _ = tokio::time::timeout(Duration::from_secs(1), beat).await;
    }

    /// Reads the state. With `fence`, a run that seems dead is first made unable to checkpoint.
    pub(in crate::store) fn view(&self, fence: bool) -> Result<Option<JobState>, StateError> {
        *lock(&self.run) = None;
        let names = self.wait(self.objects.list())?;
        let ids: Vec<_> = names.iter().filter_map(|it| Some(it.strip_prefix(ID)?.into())).collect();
        let Contents { runs, checkpoints, committed, .. } = Contents::of(&names);
        let Some(run) = runs.into_iter().max() else { return Ok(None) };
        let sign = self.wait(self.objects.get(&format!("{RUN}{run}")))?;
        // Earlier releases leave the object empty.
        let Some(job_id) = ids.first().cloned().filter(|_| !sign.is_empty()) else {
            return Ok(None);
        };
        let beat = String::from_utf8_lossy(&sign).parse::<u64>();
        let is_live = beat.is_ok_and(|then| now().saturating_sub(then) < SILENCE.as_secs());
        let (is_finished, latest) = (sign == b"finished", checkpoints.into_iter().max());
        let restored = if fence && !is_live {
            // The run's number stays, so that a run which is just starting outranks the fence.
            let step = 1 + u64::from(uuid::Uuid::new_v4().as_fields().0);
            let restored =
                self.take_over(Run { random: run.random.saturating_add(step), ..run }, sign)?;
            if restored.is_none() {
                // Without a checkpoint to outrank it, the fenced run's late one would count.
                self.publish(0, Checkpoint { job_id, ..Checkpoint::default() }.encode()?)?;
                self.wait(self.objects.put(&format!("{COMMITTED}0"), Vec::new()))?;
            }
            restored
        } else if let Some((writer, epoch)) = latest {
            let name = checkpoint_name((writer, epoch));
            let bytes = self.wait(self.objects.get(&name))?;
            let checkpoint = Checkpoint::decode(&bytes, &self.dir.join(name))?;
            Some(Restored { checkpoint, committed: committed.contains(&epoch) })
        } else {
            None
        };
        // Earlier runs can commit no more once the latest checkpoint is this run's.
        let attempt = latest.filter(|(writer, _)| *writer == run).map(|_| run.random as u32);
        Ok(Some(JobState::new(is_live, is_finished, ids, attempt, restored)))
    }
}
