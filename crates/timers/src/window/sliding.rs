//! Windows that overlap. A record is folded once, into a pane, and a window merges its panes.

use std::marker::PhantomData;
use std::time::Duration;

use blobflow_runtime::State;
use serde::{Deserialize, Serialize};

use super::{Span, Window, value_at};
use crate::logic::{Call, Logic};
use crate::time::span;
use crate::{Key, TimeError};

pub(crate) struct Sliding<S, Fold, Merge> {
    size: i64,
    slide: i64,
    /// The longest span that no window's start or end can cut.
    pane: i64,
    fold: Fold,
    merge: Merge,
    state: PhantomData<fn(S)>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Panes<S> {
    /// The end of the first window that has a record and is not emitted.
    next_end: i64,
    panes: Vec<Span<S>>,
}

fn greatest_common_divisor(one: i64, other: i64) -> i64 {
    if other == 0 { one } else { greatest_common_divisor(other, one % other) }
}

impl<S, Fold, Merge> Sliding<S, Fold, Merge> {
    pub(crate) fn new(size: Duration, slide: Duration, fold: Fold, merge: Merge) -> Self {
        let (size, slide) = (span(size), span(slide));
        let pane = greatest_common_divisor(size, slide);
        Self { size, slide, pane, fold, merge, state: PhantomData }
    }

    /// The end of the first window that holds `time`.
    fn first_end(&self, time: i64) -> i64 {
        time.saturating_add(self.slide - (time - self.size).rem_euclid(self.slide))
    }
}

impl<T, K, S, Fold, Merge> Logic<T, K> for Sliding<S, Fold, Merge>
where
    K: Key,
    S: State + Default,
    Fold: Fn(&mut S, T) + Send + Sync + 'static,
    Merge: Fn(&mut S, &S) + Send + Sync + 'static,
{
    type State = Panes<S>;
    type Whole = ();
    type Out = Window<K, S>;

    #[inline]
    fn on_record(&self, _: &K, state: &mut Option<Panes<S>>, record: T, call: Call<Self::Out>) {
        let state = state.get_or_insert_with(|| Panes { next_end: i64::MAX, panes: Vec::new() });
        if call.now < state.next_end - self.slide {
            state.next_end = self.first_end(call.now);
        }
        (self.fold)(value_at(&mut state.panes, call.now, self.pane), record);
    }

    fn deadline(state: &Panes<S>) -> Option<i64> {
        Some(state.next_end)
    }

    fn on_deadline(&self, key: &K, state: &mut Option<Panes<S>>, call: Call<Self::Out>) {
        let Some(Panes { next_end, panes }) = state else { return };
        let mut window = Span { start: *next_end - self.size, end: *next_end, value: S::default() };
        for pane in panes.iter().take_while(|pane| pane.start < window.end) {
            (self.merge)(&mut window.value, &pane.value);
        }
        panes.retain(|pane| pane.start >= window.start + self.slide && window.end < i64::MAX);
        match panes.first() {
            Some(first) => *next_end = self.first_end(first.start.max(window.end)),
            None => *state = None,
        }
        call.out.push(window.close(key));
    }

    fn is_late(&self, time: i64, watermark: i64) -> bool {
        self.first_end(time) <= watermark
    }

    fn spans(&self, _: bool) -> Vec<i64> {
        vec![self.size, self.slide]
    }

    fn check(&self) -> Result<(), TimeError> {
        let problem = "a window's slide must be above 0 and at most its size, or records would fall \
                       into no window";
        (1..=self.size).contains(&self.slide).then_some(()).ok_or(TimeError::Setting(problem))
    }
}
