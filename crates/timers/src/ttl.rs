//! A time to live: each record moves a timer that clears its key's state.

use std::time::Duration;

use crate::{Key, KeyContext, KeyedProcess};

impl<T, K: Key, S, U> KeyedProcess<T, K, S, U> {
    /// The operator of [`process_with_ttl`](crate::KeyedTimers::process_with_ttl).
    pub fn with_ttl<I: IntoIterator<Item = U>>(
        key_of: impl Fn(&T) -> K + Send + 'static,
        ttl: Duration,
        f: impl Fn(&mut Option<S>, T) -> I + Send + Sync + 'static,
    ) -> Self {
        let update = move |key: &mut KeyContext<K, S, U>, record| {
            f(key.state(), record).into_iter().for_each(|output| key.emit(output));
            key.cancel_timers();
            if let Some(expiry) = key.now().checked_add(ttl).filter(|_| key.state().is_some()) {
                key.set_timer(expiry);
            }
        };
        let mut operator = Self::new(key_of, update, |key, _| *key.state() = None);
        // A finished job can be run again on more input, and needs its state then.
        operator.fires_at_end = false;
        operator
    }
}
