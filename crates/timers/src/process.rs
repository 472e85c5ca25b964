//! The operator that keeps state and timers for each key.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use blobflow_runtime::{
    Clock, Operator, Saved, Snapshot, State, TaskContext, TaskError, async_trait,
};
use serde::{Deserialize, Serialize};

use crate::Key;
use crate::key_context::{KeyContext, Schedule, Slot};

/// How many timers fire in one call, so that a barrier or backpressure can come between calls.
const TIMERS_AT_ONCE: usize = 4096;

type Handler<K, S, U, Event> = dyn Fn(&mut KeyContext<K, S, U>, Event) + Send + Sync;

/// Each key with its state and its timers.
#[derive(Serialize, Deserialize)]
enum Stored<K, S, Timers> {
    V1(Vec<(K, Option<S>, Timers)>),
}

/// The operator behind the methods of [`KeyedTimers`](crate::KeyedTimers), for records `T`, keys
/// `K`, state `S` and output `U`. Make one yourself to test your functions in a harness.
pub struct KeyedProcess<T, K, S, U> {
    key_of: Box<dyn Fn(&T) -> K + Send>,
    on_record: Arc<Handler<K, S, U, T>>,
    on_timer: Arc<Handler<K, S, U, SystemTime>>,
    /// Whether the end of input fires the timers that are left. Otherwise they wait for the next run.
    pub(crate) fires_at_end: bool,
    slots: HashMap<K, Slot<S>>,
    schedule: Schedule<K>,
    next_id: u64,
    clock: Clock,
    now: SystemTime,
    input_ended: bool,
}

impl<T, K: Key, S, U> KeyedProcess<T, K, S, U> {
    /// The operator of [`process_with_timers`](crate::KeyedTimers::process_with_timers).
    pub fn new(
        key_of: impl Fn(&T) -> K + Send + 'static,
        on_record: impl Fn(&mut KeyContext<K, S, U>, T) + Send + Sync + 'static,
        on_timer: impl Fn(&mut KeyContext<K, S, U>, SystemTime) + Send + Sync + 'static,
    ) -> Self {
        Self {
            key_of: Box::new(key_of),
            on_record: Arc::new(on_record),
            on_timer: Arc::new(on_timer),
            fires_at_end: true,
            slots: HashMap::new(),
            schedule: Schedule::new(),
            next_id: 0,
            clock: Clock::default(),
            now: UNIX_EPOCH,
            input_ended: false,
        }
    }

    fn read_clock(&mut self) {
        self.now = self.now.max(self.clock.now());
    }

    /// Calls `visit` with the key's context, and frees the key if that leaves it empty.
    fn with_key(
        &mut self,
        key: &K,
        out: &mut Vec<U>,
        visit: impl FnOnce(&mut KeyContext<K, S, U>),
    ) {
        let slot = match self.slots.get_mut(key) {
            Some(slot) => slot,
            None => {
                self.next_id += 1;
                let slot = Slot { id: self.next_id, state: None, timers: VecDeque::new() };
                self.slots.entry(key.clone()).or_insert(slot)
            }
        };
        let (schedule, now, input_ended) = (&mut self.schedule, self.now, self.input_ended);
        visit(&mut KeyContext { key, slot, schedule, out, now, input_ended });
        if slot.state.is_none() && slot.timers.is_empty() {
            self.slots.remove(key);
        }
    }

    /// Fires up to `limit` timers in order of time, while they are due.
    fn fire(&mut self, limit: usize) -> Vec<U> {
        let (on_timer, mut out) = (self.on_timer.clone(), Vec::new());
        for _ in 0..limit {
            let first = self.schedule.first_entry();
            let Some(timer) = first.filter(|it| self.input_ended || it.key().0 <= self.now) else {
                break;
            };
            let ((at, _), key) = timer.remove_entry();
            self.with_key(&key, &mut out, |key| {
                key.slot.timers.pop_front();
                on_timer(key, at);
            });
        }
        out
    }
}

#[async_trait]
impl<T: Send + 'static, K: Key, S: State, U: Send + 'static> Operator for KeyedProcess<T, K, S, U> {
    type In = T;
    type Out = U;

    async fn open(&mut self, context: &TaskContext, saved: &Saved) -> Result<(), TaskError> {
        self.clock = context.clock().clone();
        for Stored::V1(entries) in saved.all::<Stored<K, S, Vec<SystemTime>>>()? {
            for (key, state, timers) in entries.into_iter().filter(|it| context.owns(&it.0)) {
                self.with_key(&key, &mut Vec::new(), |key| {
                    *key.state() = state;
                    timers.into_iter().for_each(|at| key.set_timer(at));
                });
            }
        }
        Ok(())
    }

    async fn process(&mut self, records: Vec<T>) -> Result<Vec<U>, TaskError> {
        self.read_clock();
        let (on_record, on_timer) = (self.on_record.clone(), self.on_timer.clone());
        let mut out = Vec::new();
        for record in records {
            self.with_key(&(self.key_of)(&record), &mut out, |key| {
                // A record must not see state that a timer should have cleared by now. The count
                // ends the loop even if each call sets another timer that is due.
                for _ in 0..key.slot.timers.len() {
                    let Some(&at) = key.slot.timers.front().filter(|at| **at <= key.now) else {
                        break;
                    };
                    key.cancel_timer(at);
                    on_timer(key, at);
                }
                on_record(key, record);
            });
        }
        Ok(out)
    }

    fn save(&mut self, snapshot: &mut Snapshot) -> Result<(), TaskError> {
        if !self.slots.is_empty() {
            let entries = self.slots.iter().map(|(key, it)| (key, it.state.as_ref(), &it.timers));
            snapshot.put(&Stored::V1(entries.collect()))?;
        }
        Ok(())
    }

    async fn ready(&mut self) {
        let first = self.schedule.keys().next().copied();
        match first {
            Some((at, _)) if at <= self.now => {}
            Some((at, _)) => self.clock.sleep_until(at).await,
            None => std::future::pending().await,
        }
    }

    async fn advance(&mut self) -> Result<Vec<U>, TaskError> {
        self.read_clock();
        Ok(self.fire(TIMERS_AT_ONCE))
    }

    async fn finish(&mut self) -> Result<Vec<U>, TaskError> {
        self.read_clock();
        self.input_ended = self.fires_at_end;
        Ok(self.fire(usize::MAX))
    }
}
