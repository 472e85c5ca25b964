//! Windows that last until their key has been silent for longer than a gap.

use std::marker::PhantomData;
use std::time::Duration;

use blobflow_runtime::State;

use super::{Span, Window, take_first};
use crate::Key;
use crate::logic::{Call, Logic};
use crate::time::span;

pub(crate) struct Sessions<S, Fold, Merge> {
    gap: i64,
    fold: Fold,
    merge: Merge,
    state: PhantomData<fn(S)>,
}

impl<S, Fold, Merge> Sessions<S, Fold, Merge> {
    pub(crate) fn new(gap: Duration, fold: Fold, merge: Merge) -> Self {
        Self { gap: span(gap), fold, merge, state: PhantomData }
    }
}

impl<T, K, S, Fold, Merge> Logic<T, K> for Sessions<S, Fold, Merge>
where
    K: Key,
    S: State + Default,
    Fold: Fn(&mut S, T) + Send + Sync + 'static,
    Merge: Fn(&mut S, &S) + Send + Sync + 'static,
{
    type State = Vec<Span<S>>;
    type Whole = ();
    type Out = Window<K, S>;

    #[inline]
    fn on_record(&self, _: &K, state: &mut Option<Self::State>, record: T, call: Call<Self::Out>) {
        let (start, end) = (call.now, call.now.saturating_add(self.gap));
        let sessions = state.get_or_insert_with(|| Vec::with_capacity(1));
        let place = sessions.partition_point(|session| session.end < start);
        if sessions.get(place).is_none_or(|session| end < session.start) {
            sessions.insert(place, Span { start, end, value: S::default() });
        }
        let session = &mut sessions[place];
        (session.start, session.end) = (session.start.min(start), session.end.max(end));
        (self.fold)(&mut session.value, record);
        while sessions.get(place + 1).is_some_and(|next| next.start <= end) {
            let next = sessions.remove(place + 1);
            sessions[place].end = next.end.max(end);
            (self.merge)(&mut sessions[place].value, &next.value);
        }
    }

    /// A record at a session's very end still extends it.
    fn deadline(sessions: &Self::State) -> Option<i64> {
        Some(sessions.first()?.end.saturating_add(1))
    }

    fn on_deadline(&self, key: &K, state: &mut Option<Self::State>, call: Call<Self::Out>) {
        call.out.extend(take_first(state).map(|session| session.close(key)));
    }

    fn spans(&self, _: bool) -> Vec<i64> {
        vec![self.gap]
    }

    /// A session that ends at the watermark is still open, and its last instant is before that.
    fn output_watermark(&self, watermark: i64) -> i64 {
        watermark.saturating_sub(1)
    }
}
