//! A time to live: each record moves the time at which its key's state is cleared.

use std::marker::PhantomData;
use std::time::Duration;

use blobflow_runtime::State;

use crate::logic::{Call, Logic};
use crate::time::span;
use crate::{Key, KeyedProcess};

pub(crate) struct Ttl<S, F> {
    ttl: i64,
    f: F,
    state: PhantomData<fn(S)>,
}

impl<S, F> Ttl<S, F> {
    pub(crate) fn new(ttl: Duration, f: F) -> Self {
        Self { ttl: span(ttl), f, state: PhantomData }
    }
}

impl<T, K, S, F, I> Logic<T, K> for Ttl<S, F>
where
    S: State,
    F: Fn(&mut Option<S>, T) -> I + Send + Sync + 'static,
    I: IntoIterator<Item: Send + 'static>,
{
    /// The user's state and its expiry.
    type State = (S, i64);
    type Whole = S;
    type Out = I::Item;

    // A finished job can be run again on more input, and needs its state then.
    const FIRES_AT_END: bool = false;

    fn on_record(&self, _: &K, state: &mut Option<(S, i64)>, record: T, call: Call<I::Item>) {
        let (mut value, expiry) = state.take().unzip();
        call.out.extend((self.f)(&mut value, record));
        *state = value.zip(expiry.max(Some(call.now.saturating_add(self.ttl))));
    }

    fn deadline((_, expiry): &(S, i64)) -> Option<i64> {
        Some(*expiry)
    }

    fn on_deadline(&self, _: &K, state: &mut Option<(S, i64)>, _: Call<I::Item>) {
        *state = None;
    }

    fn migrate(state: Option<S>, timers: Vec<i64>) -> Option<(S, i64)> {
        Some((state?, timers.first().copied().unwrap_or(i64::MAX)))
    }
}

impl<T: Send + 'static, K: Key, S: State, U: Send + 'static> KeyedProcess<T, K, S, U> {
    /// The operator of [`process_with_ttl`](crate::KeyedTimers::process_with_ttl).
    pub fn with_ttl<I: IntoIterator<Item = U>>(
        key_of: impl Fn(&T) -> K + Send + 'static,
        ttl: Duration,
        f: impl Fn(&mut Option<S>, T) -> I + Send + Sync + 'static,
    ) -> Self {
        Self::of(Ttl::new(ttl, f).into(), key_of)
    }
}
