//! The methods that add timers, windows and joins to a keyed stream.

use std::time::{Duration, SystemTime};

use blobflow_runtime::{KeyedStream, State, Stream};

use crate::key_context::Timers;
use crate::time::time_of;
use crate::ttl::Ttl;
use crate::window::session::Sessions;
use crate::window::sliding::Sliding;
use crate::window::tumbling::Tumbling;
use crate::{Key, KeyContext, TimedStream, Timestamp, Window, Within};

/// Timers, windows and joins for a [`KeyedStream`] of records `T` with keys `K`.
///
/// A record's time is the clock's when it arrives, unless [`event_time`](Self::event_time) comes
/// first. When input ends, open windows are emitted and the remaining timers fire early.
pub trait KeyedTimers<T: Send + 'static, K: Key>: Sized {
    #[doc(hidden)]
    type KeyOf: Fn(&T) -> K + Send + Sync + 'static;

    #[doc(hidden)]
    fn timed(self) -> TimedStream<T, Self::KeyOf>;

    /// Makes the next method take each record's time from `time`, and follow the stream's
    /// [`Watermarks`](crate::Watermarks). A [late](TimedStream::late) record fails the job.
    fn event_time<At: Timestamp>(
        self,
        time: impl Fn(&T) -> At + Send + Sync + 'static,
    ) -> TimedStream<T, Self::KeyOf> {
        TimedStream { time_of: Some(time_of(time)), ..self.timed() }
    }

    /// Calls `on_record` with each record, and `on_timer` with the time of each timer that is due.
    ///
    /// A key's timers fire in order of time, and those that are due fire before its next record.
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
    ) -> Stream<U> {
        self.timed().apply(name, Timers::new(on_record, on_timer))
    }

    /// Folds each key's records over windows of `size`, and emits each window when it ends.
    ///
    /// Windows start at multiples of `size` since 1970. A key with no record in a window emits
    /// nothing for it.
    fn tumbling_window<S: State + Default>(
        self,
        name: &str,
        size: Duration,
        fold: impl Fn(&mut S, T) + Send + Sync + 'static,
    ) -> Stream<Window<K, S>> {
        self.timed().apply(name, Tumbling::new(size, fold))
    }

    /// Like [`tumbling_window`](Self::tumbling_window), but a window starts at each multiple of
    /// `slide`. A record is folded once, and `merge` adds a later part of a window to an earlier one.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use blobflow_runtime::Stream;
    /// # use blobflow_timers::{KeyedTimers, Window};
    /// fn in_the_last_hour(hosts: Stream<String>) -> Stream<Window<String, u64>> {
    ///     let (hour, minute) = (Duration::from_secs(3600), Duration::from_secs(60));
    ///     let hosts = hosts.key_by(4, String::clone);
    ///     hosts.sliding_window("count", hour, minute, |n, _| *n += 1, |n, more| *n += more)
    /// }
    /// ```
    fn sliding_window<S: State + Default>(
        self,
        name: &str,
        size: Duration,
        slide: Duration,
        fold: impl Fn(&mut S, T) + Send + Sync + 'static,
        merge: impl Fn(&mut S, &S) + Send + Sync + 'static,
    ) -> Stream<Window<K, S>> {
        self.timed().apply(name, Sliding::new(size, slide, fold, merge))
    }

    /// Folds each run of a key's records that are at most `gap` apart. Its window ends `gap` after the
    /// last. If a record bridges two sessions, `merge` adds the later one to the earlier.
    fn session_window<S: State + Default>(
        self,
        name: &str,
        gap: Duration,
        fold: impl Fn(&mut S, T) + Send + Sync + 'static,
        merge: impl Fn(&mut S, &S) + Send + Sync + 'static,
    ) -> Stream<Window<K, S>> {
        self.timed().apply(name, Sessions::new(gap, fold, merge))
    }

    /// Like [`KeyedStream::process`], but frees a key's state once the key has had no record for
    /// `ttl`.
    fn process_with_ttl<S: State, I: IntoIterator<Item: Send + 'static>>(
        self,
        name: &str,
        ttl: Duration,
        f: impl Fn(&mut Option<S>, T) -> I + Send + Sync + 'static,
    ) -> Stream<I::Item> {
        self.timed().apply(name, Ttl::new(ttl, f))
    }

    /// Calls `pair` with each record of this stream and each of `other` that has an equal key and is
    /// close enough in time. A record is held until no partner can come any more.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use blobflow_runtime::Stream;
    /// # use blobflow_timers::{KeyedTimers, Within};
    /// /// An advert's id and a time.
    /// type Event = (u64, i64);
    ///
    /// fn delays(views: Stream<Event>, clicks: Stream<Event>) -> Stream<i64> {
    ///     let views = views.key_by(4, |view| view.0).event_time(|view| view.1);
    ///     let clicks = clicks.key_by(4, |click| click.0).event_time(|click| click.1);
    ///     let within = Within::interval(Duration::ZERO, Duration::from_secs(60));
    ///     views.join("delay", clicks, within, |view, click| click.1 - view.1)
    /// }
    /// ```
    fn join<R: State, U: Send + 'static>(
        self,
        name: &str,
        other: impl KeyedTimers<R, K>,
        within: Within,
        pair: impl Fn(&T, &R) -> U + Send + Sync + 'static,
    ) -> Stream<U>
    where
        T: State,
    {
        self.timed().join(name, other.timed(), within, move |left, right| Some(pair(left, right?)))
    }

    /// Like [`join`](Self::join), but also calls `pair` with `None` for each record of this stream
    /// that has found no partner, once none can come.
    fn left_join<R: State, U: Send + 'static>(
        self,
        name: &str,
        other: impl KeyedTimers<R, K>,
        within: Within,
        pair: impl Fn(&T, Option<&R>) -> U + Send + Sync + 'static,
    ) -> Stream<U>
    where
        T: State,
    {
        self.timed().join(name, other.timed(), within, move |left, right| Some(pair(left, right)))
    }
}

impl<T: Send + 'static, K: Key, F> KeyedTimers<T, K> for KeyedStream<T, F>
where
    F: Fn(&T) -> K + Send + Sync + 'static,
{
    type KeyOf = F;

    fn timed(self) -> TimedStream<T, F> {
        TimedStream { keyed: self, time_of: None, late: None }
    }
}

impl<T: Send + 'static, K: Key, F> KeyedTimers<T, K> for TimedStream<T, F>
where
    F: Fn(&T) -> K + Send + Sync + 'static,
{
    type KeyOf = F;

    fn timed(self) -> Self {
        self
    }
}
