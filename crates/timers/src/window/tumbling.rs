//! Windows of one size that follow each other with no gap.

use std::marker::PhantomData;
use std::time::{Duration, SystemTime};

use blobflow_runtime::State;

use super::{Span, Window, take_first, value_at};
use crate::logic::{Call, Logic};
use crate::time::{clamped, span};
use crate::{Key, TimeError};

pub(crate) struct Tumbling<S, Fold> {
    size: i64,
    fold: Fold,
    state: PhantomData<fn(S)>,
}

impl<S, Fold> Tumbling<S, Fold> {
    pub(crate) fn new(size: Duration, fold: Fold) -> Self {
        Self { size: span(size), fold, state: PhantomData }
    }
}

impl<T, K, S, Fold> Logic<T, K> for Tumbling<S, Fold>
where
    K: Key,
    S: State + Default,
    Fold: Fn(&mut S, T) + Send + Sync + 'static,
{
    type State = Vec<Span<S>>;
    type Whole = (SystemTime, S);
    type Out = Window<K, S>;

    #[inline]
    fn on_record(&self, _: &K, state: &mut Option<Self::State>, record: T, call: Call<Self::Out>) {
        (self.fold)(value_at(state.get_or_insert_default(), call.now, self.size), record);
    }

    fn deadline(spans: &Self::State) -> Option<i64> {
        Some(spans.first()?.end)
    }

    fn on_deadline(&self, key: &K, state: &mut Option<Self::State>, call: Call<Self::Out>) {
        call.out.extend(take_first(state).map(|span| span.close(key)));
    }

    fn is_late(&self, time: i64, watermark: i64) -> bool {
        time / self.size < watermark / self.size
    }

    /// On the clock, an open window simply ends as it began.
    fn spans(&self, is_event_time: bool) -> Vec<i64> {
        Vec::from_iter(is_event_time.then_some(self.size))
    }

    fn check(&self) -> Result<(), TimeError> {
        (self.size > 0).then_some(()).ok_or(TimeError::EMPTY_WINDOW)
    }

    fn migrate(state: Option<Self::Whole>, timers: Vec<i64>) -> Option<Self::State> {
        let (start, value) = state?;
        Some(vec![Span { start: clamped(start), end: *timers.first()?, value }])
    }
}
