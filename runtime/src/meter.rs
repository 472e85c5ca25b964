//! What each task spends its time on.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crate::{Watermark, lock};

/// One task's figures since the job last started or restarted. See [`Metrics::tasks`].
///
/// [`Metrics::tasks`]: crate::Metrics::tasks
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct TaskMetrics {
    /// The number of its stage, whose tasks all run the same steps. Records flow to higher numbers.
    pub stage: usize,
    /// Which of the stage's tasks it is, from 0.
    pub index: usize,
    /// The stages to which it sends records.
    pub feeds: Vec<usize>,
    /// Each step's name, with the time for which it worked or was full of its own work.
    pub busy: Vec<(String, Duration)>,
    /// How long it waited for a later stage to make room.
    pub held_back: Duration,
    /// How long it waited for input or for a thread.
    pub waiting: Duration,
    /// How many records have been sent to it and not yet taken.
    pub queued: u64,
    /// The size of its state in the last checkpoint.
    pub state_bytes: u64,
    /// The last watermark that it took in or made.
    pub watermark: Watermark,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Activity {
    Step(usize),
    HeldBack,
    Waiting,
}

#[derive(Debug, Default)]
pub(crate) struct Meter(Mutex<(TaskMetrics, Option<(Activity, Instant)>)>);

impl Meter {
    /// Books the time so far, and begins `next`, or with `None` stops counting.
    pub(crate) fn switch(&self, next: Option<Activity>) {
        let ((task, current), now) = (&mut *lock(&self.0), Instant::now());
        if let Some((activity, since)) = std::mem::replace(current, next.map(|it| (it, now))) {
            task.book(activity, now.saturating_duration_since(since));
        }
    }

    pub(crate) fn edit<R>(&self, edit: impl FnOnce(&mut TaskMetrics) -> R) -> R {
        edit(&mut lock(&self.0).0)
    }

    pub(crate) fn read(&self) -> TaskMetrics {
        let (mut task, current) = lock(&self.0).clone();
        current.into_iter().for_each(|(activity, since)| task.book(activity, since.elapsed()));
        task
    }

    pub(crate) fn add_step(self: &Arc<Self>, name: &str) -> StepMeter {
        let place = self.edit(|task| {
            task.busy.push((name.to_owned(), Duration::ZERO));
            task.busy.len() - 1
        });
        StepMeter { task: self.clone(), place }
    }
}

impl TaskMetrics {
    fn book(&mut self, activity: Activity, time: Duration) {
        match activity {
            Activity::Step(place) => self.busy[place].1 += time,
            Activity::HeldBack => self.held_back += time,
            Activity::Waiting => self.waiting += time,
        }
    }
}

pub(crate) struct StepMeter {
    pub task: Arc<Meter>,
    place: usize,
}

impl StepMeter {
    /// The task's time is this step's from now on.
    pub(crate) fn enter(&self) {
        self.task.switch(Some(Activity::Step(self.place)));
    }
}
