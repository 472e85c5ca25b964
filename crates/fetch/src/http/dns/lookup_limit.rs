//! Finds how many look-ups the name server can take at once.
//!
//! An overloaded name server fails queries just as a broken name does. So the limit falls when many
//! names fail together, and rises with each name that resolves or proves to be broken.

use std::sync::Mutex;
use std::time::Duration;

use blobflow_runtime::lock;
use tokio::sync::Semaphore;
use tokio::time::Instant;

/// This many failures among the last 32 names mean overload.
const OVERLOAD: u32 = 8;

pub(crate) struct LookupLimit {
    turns: Semaphore,
    most: usize,
    /// A server that has answered nothing for this long is down, and a lower limit will not help.
    patience: Duration,
    state: Mutex<LimitState>,
}

#[derive(Default)]
struct LimitState {
    limit: usize,
    /// Turns that are in use and over the limit. They are not given back.
    excess: usize,
    /// A bit for each of the latest results, set for a failure.
    recent: u32,
    answers_since_change: usize,
    lowered_at: Option<Instant>,
    answered_at: Option<Instant>,
}

impl LookupLimit {
    pub fn new(most: usize, patience: Duration) -> Self {
        let state = LimitState { limit: most, ..LimitState::default() }.into();
        Self { turns: Semaphore::new(most), most, patience, state }
    }

    /// Counts a look-up as running, until the result is dropped.
    pub async fn turn(&self) -> impl Drop {
        scopeguard::guard(self.turns.acquire().await.ok(), |mut permit| {
            let mut state = lock(&self.state);
            if let Some(permit) = permit.take_if(|_| state.excess > 0) {
                state.excess -= 1;
                permit.forget();
            }
        })
    }

    /// The server answered, with addresses or with "no such name".
    pub fn answered(&self, now: Instant) {
        let state = &mut *lock(&self.state);
        (state.recent, state.answered_at) = (state.recent << 1, Some(now));
        state.answers_since_change += 1;
        if state.answers_since_change >= state.limit {
            self.set(state, state.limit + 1);
        }
    }

    /// The query sent at `sent` failed. Returns whether our own load is the likely cause.
    pub fn failed(&self, sent: Instant, now: Instant, first_for_name: bool) -> bool {
        let state = &mut *lock(&self.state);
        // The first failures can come before the first answer, since they are quicker.
        if now - *state.answered_at.get_or_insert(sent) >= self.patience {
            self.set(state, self.most);
            return false;
        }
        if first_for_name && state.lowered_at <= Some(sent) {
            state.recent = (state.recent << 1) | 1;
        }
        if state.recent.count_ones() >= OVERLOAD {
            (state.recent, state.lowered_at) = (0, Some(now));
            self.set(state, state.limit * 3 / 4);
        }
        state.lowered_at.is_some_and(|at| now - at < self.patience)
    }

    /// A name kept failing under the lower limit, so the fault was its own.
    pub fn name_is_broken(&self) {
        let state = &mut *lock(&self.state);
        self.set(state, state.limit + state.limit.div_ceil(4));
    }

    fn set(&self, state: &mut LimitState, limit: usize) {
        let (limit, turns) = (limit.clamp(1, self.most), state.limit + state.excess);
        state.excess = turns.saturating_sub(limit);
        state.excess -= self.turns.forget_permits(state.excess);
        self.turns.add_permits(limit.saturating_sub(turns));
        (state.limit, state.answers_since_change) = (limit, 0);
    }
}
