//! Windows of one size that follow each other with no gap.

use std::marker::PhantomData;
use std::time::{Duration, SystemTime};

use blobflow_runtime::State;

use super::{Span, Window, take_first, value_at};
use crate::Key;
use crate::logic::{Call, Logic};
use crate::time::{clamped, span};

pub(crate) struct Tumbling<S, Fold> {
    size: i64,
    fold: Fold,
    state: PhantomData<fn(S)>,
}

impl<S, Fold> Tumbling<S, Fold> {
    pub(crate) fn new(size: Duration, fold: Fold) -> Self {
        Self { size: span(size).max(1), fold, state: PhantomData }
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

    fn migrate(state: Option<Self::Whole>, timers: Vec<i64>) -> Option<Self::State> {
        let (start, value) = state?;
        Some(vec![Span { start: clamped(start), end: *timers.first()?, value }])
    }
}
