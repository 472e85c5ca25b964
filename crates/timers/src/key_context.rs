//! One key's state and timers, as a user's function sees them.

use std::collections::VecDeque;
use std::marker::PhantomData;
use std::time::SystemTime;

use blobflow_runtime::State;
use serde::{Deserialize, Serialize};

use crate::logic::{Call, Logic};
use crate::time::{clamped, system_time};
use crate::{Key, KeyedProcess};

#[derive(Serialize, Deserialize)]
pub(crate) struct Slot<S> {
    state: Option<S>,
    /// In ascending order.
    timers: VecDeque<i64>,
}

/// The key whose record or timer is being handled, with its state `S` and an output for `U`.
///
/// A key that has neither state nor timers takes no memory.
pub struct KeyContext<'a, K, S, U> {
    key: &'a K,
    slot: &'a mut Slot<S>,
    call: Call<'a, U>,
}

impl<K, S, U> KeyContext<'_, K, S, U> {
    /// The key.
    pub fn key(&self) -> &K {
        self.key
    }

    /// The key's state, which starts as `None`.
    pub fn state(&mut self) -> &mut Option<S> {
        &mut self.slot.state
    }

    /// On event time, the time of the record or the timer. Otherwise the clock's, which is read once
    /// for each batch and never goes back within a run.
    pub fn now(&self) -> SystemTime {
        system_time(self.call.now)
    }

    /// Sends a record downstream.
    pub fn emit(&mut self, record: U) {
        self.call.out.push(record);
    }

    /// Sets a timer for this key. Two timers for the same time are one.
    ///
    /// It does nothing once input has ended, so that a timer that repeats lets the job finish.
    pub fn set_timer(&mut self, at: SystemTime) {
        if let Err(place) = self.slot.timers.binary_search(&clamped(at))
            && !self.call.input_ended
        {
            self.slot.timers.insert(place, clamped(at));
        }
    }

    /// Cancels this key's timer for `at`, if there is one.
    pub fn cancel_timer(&mut self, at: SystemTime) {
        if let Ok(place) = self.slot.timers.binary_search(&clamped(at)) {
            self.slot.timers.remove(place);
        }
    }

    /// Cancels all of this key's timers.
    pub fn cancel_timers(&mut self) {
        self.slot.timers.clear();
    }
}

pub(crate) struct Timers<S, U, OnRecord, OnTimer> {
    on_record: OnRecord,
    on_timer: OnTimer,
    types: PhantomData<fn(S, U)>,
}

impl<S, U, OnRecord, OnTimer> Timers<S, U, OnRecord, OnTimer> {
    pub(crate) fn new(on_record: OnRecord, on_timer: OnTimer) -> Self {
        Self { on_record, on_timer, types: PhantomData }
    }
}

fn visit<K, S, U>(
    key: &K,
    state: &mut Option<Slot<S>>,
    call: Call<U>,
    handle: impl FnOnce(&mut KeyContext<K, S, U>),
) {
    let slot = state.get_or_insert_with(|| Slot { state: None, timers: VecDeque::new() });
    handle(&mut KeyContext { key, slot, call });
    state.take_if(|slot| slot.state.is_none() && slot.timers.is_empty());
}

impl<T, K, S, U, OnRecord, OnTimer> Logic<T, K> for Timers<S, U, OnRecord, OnTimer>
where
    S: State,
    U: Send + 'static,
    OnRecord: Fn(&mut KeyContext<K, S, U>, T) + Send + Sync + 'static,
    OnTimer: Fn(&mut KeyContext<K, S, U>, SystemTime) + Send + Sync + 'static,
{
    type State = Slot<S>;
    type Whole = S;
    type Out = U;

    // One key's timer for next month would make every record late until then.
    const CLOSES_AT_END: bool = false;

    fn on_record(&self, key: &K, state: &mut Option<Slot<S>>, record: T, call: Call<U>) {
        visit(key, state, call, |key| (self.on_record)(key, record));
    }

    fn deadline(slot: &Slot<S>) -> Option<i64> {
        slot.timers.front().copied()
    }

    fn on_deadline(&self, key: &K, state: &mut Option<Slot<S>>, call: Call<U>) {
        visit(key, state, call, |key| {
            if let Some(at) = key.slot.timers.pop_front() {
                (self.on_timer)(key, system_time(at));
            }
        });
    }

    fn deadlines(slot: &Slot<S>) -> usize {
        slot.timers.len()
    }

    fn migrate(state: Option<S>, timers: Vec<i64>) -> Option<Slot<S>> {
        Some(Slot { state, timers: timers.into() })
    }
}

impl<T: Send + 'static, K: Key, S: State, U: Send + 'static> KeyedProcess<T, K, S, U> {
    /// The operator of [`process_with_timers`](crate::KeyedTimers::process_with_timers).
    pub fn new(
        key_of: impl Fn(&T) -> K + Send + 'static,
        on_record: impl Fn(&mut KeyContext<K, S, U>, T) + Send + Sync + 'static,
        on_timer: impl Fn(&mut KeyContext<K, S, U>, SystemTime) + Send + Sync + 'static,
    ) -> Self {
        Self::of(Timers::new(on_record, on_timer).into(), key_of)
    }
}
