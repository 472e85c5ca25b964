//! The methods that add timers to a keyed stream.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use blobflow_runtime::{KeyedStream, State, Stream};

use crate::{Key, KeyContext, KeyedProcess, Window};

/// Timers for a [`KeyedStream`] of records `T` with keys `K`.
pub trait KeyedTimers<T, K> {
    /// Calls `on_record` with each record, and `on_timer` with the time of each timer that is due.
    ///
    /// A key's timers fire in order of time, and those that are due fire before its next record.
    /// When input ends, all that are left fire early.
    ///
    /// ```
    /// use std::time::Duration;
    /// use blobflow_runtime::Stream;
    /// use blobflow_timers::KeyedTimers;
    ///
    /// /// Emits each host that has been silent for a minute.
    /// fn silent(hosts: Stream<String>) -> Stream<String> {
    ///     hosts.key_by(4, String::clone).process_with_timers::<(), _>(
    ///         "silent",
    ///         |host, _| {
    ///             host.cancel_timers();
    ///             host.set_timer(host.now() + Duration::from_secs(60));
    ///         },
    ///         |host, _| host.emit(host.key().clone()),
    ///     )
    /// }
    /// ```
    fn process_with_timers<S: State, U: Send + 'static>(
        self,
        name: &str,
        on_record: impl Fn(&mut KeyContext<K, S, U>, T) + Send + Sync + 'static,
        on_timer: impl Fn(&mut KeyContext<K, S, U>, SystemTime) + Send + Sync + 'static,
    ) -> Stream<U>;

    /// Folds each key's records over windows of `size`, and emits each window when it ends.
    ///
    /// Windows start at multiples of `size` since 1970. A key with no record in a window emits
    /// nothing for it. When input ends, the open windows are emitted.
    fn tumbling_window<S: State + Default>(
        self,
        name: &str,
        size: Duration,
        fold: impl Fn(&mut S, T) + Send + Sync + 'static,
    ) -> Stream<Window<K, S>>;

    /// Like [`KeyedStream::process`], but frees a key's state once the key has had no record for
    /// `ttl`.
    fn process_with_ttl<S: State, I: IntoIterator<Item: Send + 'static>>(
        self,
        name: &str,
        ttl: Duration,
        f: impl Fn(&mut Option<S>, T) -> I + Send + Sync + 'static,
    ) -> Stream<I::Item>;
}

impl<T, K, F> KeyedTimers<T, K> for KeyedStream<T, F>
where
    T: Send + 'static,
    K: Key,
    F: Fn(&T) -> K + Send + Sync + 'static,
{
    fn process_with_timers<S: State, U: Send + 'static>(
        self,
        name: &str,
        on_record: impl Fn(&mut KeyContext<K, S, U>, T) + Send + Sync + 'static,
        on_timer: impl Fn(&mut KeyContext<K, S, U>, SystemTime) + Send + Sync + 'static,
    ) -> Stream<U> {
        let (on_record, on_timer) = (Arc::new(on_record), Arc::new(on_timer));
        self.apply(name, move |key_of| {
            let (on_record, on_timer) = (on_record.clone(), on_timer.clone());
            KeyedProcess::new(
                move |record: &T| key_of(record),
                move |key, record| on_record(key, record),
                move |key, at| on_timer(key, at),
            )
        })
    }

    fn tumbling_window<S: State + Default>(
        self,
        name: &str,
        size: Duration,
        fold: impl Fn(&mut S, T) + Send + Sync + 'static,
    ) -> Stream<Window<K, S>> {
        let fold = Arc::new(fold);
        self.apply(name, move |key_of| {
            let fold = fold.clone();
            let fold = move |value: &mut S, record| fold(value, record);
            KeyedProcess::tumbling_window(move |record: &T| key_of(record), size, fold)
        })
    }

    fn process_with_ttl<S: State, I: IntoIterator<Item: Send + 'static>>(
        self,
        name: &str,
        ttl: Duration,
        f: impl Fn(&mut Option<S>, T) -> I + Send + Sync + 'static,
    ) -> Stream<I::Item> {
        let f = Arc::new(f);
        self.apply(name, move |key_of| {
            let f = f.clone();
            let f = move |state: &mut Option<S>, record| f(state, record);
            KeyedProcess::with_ttl(move |record: &T| key_of(record), ttl, f)
        })
    }
}
