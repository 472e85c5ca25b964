//! Applies a [`Logic`] to all of a task's keys. It is erased a batch at a time, so that the user's
//! functions are inlined.

use std::marker::PhantomData;
use std::sync::Arc;
use std::time::SystemTime;

use blobflow_runtime::{
    Deadline, KeyedState, Saved, Snapshot, StateError, TaskContext, TaskError, async_trait,
};
use serde::{Deserialize, Serialize};

use crate::logic::{Call, Logic};
use crate::time::{TimeOf, checked, clamped};
use crate::{Key, TimeError};

/// How many deadlines are handled in one call, so that a barrier or backpressure can come between.
const DEADLINES_AT_ONCE: usize = 4096;

#[derive(Serialize, Deserialize)]
enum Stored<K, S> {
    /// Each key with its state and its timers, in a checkpoint of version 3 or earlier.
    V1(Vec<(K, Option<S>, Vec<SystemTime>)>),
    /// The watermark is set on event time.
    V2 { spans: Vec<i64>, watermark: Option<i64> },
}

/// Where a task stands in time.
pub(crate) struct Timeline<T> {
    /// The clock's last reading, or the watermark.
    pub now: i64,
    /// Set on event time.
    pub time_of: Option<TimeOf<T>>,
    /// Whether a late record has a stream to go to. It then waits in `late`.
    pub may_be_late: fn(&T) -> bool,
    pub late: Vec<T>,
    /// Set once input has ended, if that makes every deadline due.
    pub is_ending: bool,
}

impl<T> Timeline<T> {
    pub(crate) fn horizon(&self) -> i64 {
        if self.is_ending { i64::MAX } else { self.now }
    }
}

#[async_trait]
pub(crate) trait Keys<T, U>: Send {
    async fn open(
        &mut self,
        context: &TaskContext,
        saved: &Saved,
        time: &mut Timeline<T>,
    ) -> Result<(), TaskError>;
    async fn process(
        &mut self,
        records: Vec<T>,
        time: &mut Timeline<T>,
    ) -> Result<Vec<U>, TaskError>;
    async fn fire(&mut self, time: &mut Timeline<T>) -> Result<Vec<U>, TaskError>;
    async fn flush(&mut self) -> Result<(), TaskError>;
    fn save(&mut self, snapshot: &mut Snapshot, time: &Timeline<T>) -> Result<(), TaskError>;
    fn next_deadline(&self) -> Option<i64>;
    fn output_watermark(&self, watermark: i64) -> i64;
    fn fires_at_end(&self) -> bool;
}

struct DeadlineOf<T, K, L>(PhantomData<fn(T, K, L)>);

impl<T: 'static, K: 'static, L: Logic<T, K>> Deadline<L::State> for DeadlineOf<T, K, L> {
    #[inline]
    fn of(state: &L::State) -> Option<i64> {
        L::deadline(state)
    }
}

pub(crate) struct KeysOf<T, K, L: Logic<T, K>, F> {
    logic: Arc<L>,
    key_of: F,
    state: KeyedState<K, L::State, DeadlineOf<T, K, L>>,
}

impl<T, K, L: Logic<T, K>, F> KeysOf<T, K, L, F> {
    pub(crate) fn new(logic: Arc<L>, key_of: F) -> Self {
        Self { logic, key_of, state: KeyedState::default() }
    }
}

#[async_trait]
impl<T, K, L, F> Keys<T, L::Out> for KeysOf<T, K, L, F>
where
    T: Send + 'static,
    K: Key,
    L: Logic<T, K>,
    F: Fn(&T) -> K + Send,
{
    async fn open(
        &mut self,
        context: &TaskContext,
        saved: &Saved,
        timeline: &mut Timeline<T>,
    ) -> Result<(), TaskError> {
        self.logic.check()?;
        let is_event_time = timeline.time_of.is_some();
        for stored in self.state.open(context, saved).await?.all::<Stored<K, L::Whole>>()? {
            let entries = match stored {
                Stored::V1(entries) if !is_event_time => entries,
                Stored::V2 { spans, watermark }
                    if spans == self.logic.spans(is_event_time)
                        && watermark.is_some() == is_event_time =>
                {
                    // The greatest of all tasks, so that no window which one has closed opens again.
                    timeline.now = timeline.now.max(watermark.unwrap_or(i64::MIN));
                    continue;
                }
                _ => return Err(TimeError::Changed.into()),
            };
            let migrate = |(key, state, timers): (K, _, Vec<_>)| {
                let state = L::migrate(state, timers.into_iter().map(clamped).collect());
                let misfit = || StateError::Encoding("another kind of node saved it".to_owned());
                state.map(|state| (key, Some(state))).ok_or_else(misfit)
            };
            self.state.adopt(entries.into_iter().map(migrate).collect::<Result<_, _>>()?).await?;
        }
        Ok(())
    }

    async fn process(
        &mut self,
        records: Vec<T>,
        timeline: &mut Timeline<T>,
    ) -> Result<Vec<L::Out>, TaskError> {
        let loading = self.state.load(records.iter().map(&self.key_of));
        let keys = loading.await?;
        let (logic, passed, mut output) = (&*self.logic, timeline.now, Vec::new());
        let (out, is_event_time) = (&mut output, timeline.time_of.is_some());
        for (key, record) in keys.into_iter().zip(records) {
            let now = timeline.time_of.as_ref().map_or(Ok(passed), |it| checked(it(&record)))?;
            if now < passed && logic.is_late(now, passed) {
                if !(timeline.may_be_late)(&record) {
                    return Err(TimeError::late(now, passed).into());
                }
                timeline.late.push(record);
                continue;
            }
            self.state.update(key, |key, state| {
                // A record must not see state that a deadline should have cleared by now.
                for _ in 0..state.as_ref().map_or(0, L::deadlines) {
                    let Some(due) = state.as_ref().and_then(L::deadline).filter(|it| *it <= passed)
                    else {
                        break;
                    };
                    let now = if is_event_time { due } else { passed };
                    logic.on_deadline(key, state, Call { now, input_ended: false, out });
                }
                logic.on_record(key, state, record, Call { now, input_ended: false, out });
            });
        }
        self.state.trim().await.map(|()| output)
    }

    async fn fire(&mut self, timeline: &mut Timeline<T>) -> Result<Vec<L::Out>, TaskError> {
        let (logic, horizon, mut out) = (&*self.logic, timeline.horizon(), Vec::new());
        let (is_event_time, input_ended) = (timeline.time_of.is_some(), timeline.is_ending);
        let passed = &mut timeline.now;
        let fire = |key: &K, state: &mut Option<L::State>| {
            let due = state.as_ref().and_then(L::deadline).filter(|_| is_event_time);
            let now = due.unwrap_or(*passed);
            if L::CLOSES_AT_END {
                *passed = now.max(*passed);
            }
            logic.on_deadline(key, state, Call { now, input_ended, out: &mut out });
        };
        self.state.update_due(horizon, DEADLINES_AT_ONCE, fire).await?;
        Ok(out)
    }

    async fn flush(&mut self) -> Result<(), TaskError> {
        self.state.flush().await
    }

    fn save(&mut self, snapshot: &mut Snapshot, timeline: &Timeline<T>) -> Result<(), TaskError> {
        self.state.save(snapshot);
        let watermark = timeline.time_of.is_some().then_some(timeline.now);
        if !self.state.is_empty() || watermark.is_some_and(|it| it >= 0) {
            let spans = self.logic.spans(watermark.is_some());
            snapshot.put(&Stored::<(), ()>::V2 { spans, watermark })?;
        }
        Ok(())
    }

    fn next_deadline(&self) -> Option<i64> {
        self.state.next_deadline()
    }

    fn output_watermark(&self, watermark: i64) -> i64 {
        self.logic.output_watermark(watermark)
    }

    fn fires_at_end(&self) -> bool {
        L::FIRES_AT_END
    }
}
