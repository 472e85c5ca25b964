//! Windows, which fold each key's records over spans of time.

pub(crate) mod session;
pub(crate) mod sliding;
pub(crate) mod tumbling;

use std::time::{Duration, SystemTime};

use blobflow_runtime::State;
use serde::{Deserialize, Serialize};

use self::session::Sessions;
use self::sliding::Sliding;
use self::tumbling::Tumbling;
use crate::time::{NANOS_PER_MILLI, clamped, system_time};
use crate::{Key, KeyedProcess};

/// What one key gathered from `start` until just before `end`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Window<K, S> {
    /// The key.
    pub key: K,
    /// When the window began, or 1970 if that is later.
    pub start: SystemTime,
    /// When it ended.
    pub end: SystemTime,
    /// The fold of the window's records.
    pub value: S,
}

impl<K, S> Window<K, S> {
    /// The start in milliseconds since 1970, as Arrow and Paimon count time.
    pub fn start_millis(&self) -> i64 {
        clamped(self.start) / NANOS_PER_MILLI
    }

    /// The end, likewise.
    pub fn end_millis(&self) -> i64 {
        clamped(self.end) / NANOS_PER_MILLI
    }

    /// Its last instant, which is its event time for a later window or join.
    pub fn time(&self) -> SystemTime {
        system_time(clamped(self.end) - 1)
    }
}

/// An open window, or a part of one.
#[derive(Serialize, Deserialize)]
pub(crate) struct Span<S> {
    start: i64,
    end: i64,
    value: S,
}

impl<S> Span<S> {
    fn close<K: Clone>(self, key: &K) -> Window<K, S> {
        let (start, end) = (system_time(self.start), system_time(self.end));
        Window { key: key.clone(), start, end, value: self.value }
    }
}

/// The value of the span that holds `time`. If there is none, one of `size` is added in its place.
#[inline]
fn value_at<S: Default>(spans: &mut Vec<Span<S>>, time: i64, size: i64) -> &mut S {
    let mut place = spans.len().saturating_sub(1);
    if spans.get(place).is_none_or(|last| time < last.start || last.end <= time) {
        place = spans.partition_point(|span| span.end <= time);
        if spans.get(place).is_none_or(|span| time < span.start) {
            let start = time - time % size;
            // Most keys have one span, and a list would start with room for four.
            spans.reserve_exact(usize::from(spans.is_empty()));
            spans.insert(
                place,
                Span { start, end: start.saturating_add(size), value: S::default() },
            );
        }
    }
    &mut spans[place].value
}

/// Removes a key's first span, and frees the key if that was its last.
fn take_first<S>(state: &mut Option<Vec<Span<S>>>) -> Option<Span<S>> {
    let first = state.as_mut().filter(|spans| !spans.is_empty())?.remove(0);
    state.take_if(|spans| spans.is_empty());
    Some(first)
}

impl<T: Send + 'static, K: Key, S: State + Default>
    KeyedProcess<T, K, (SystemTime, S), Window<K, S>>
{
    /// The operator of [`tumbling_window`](crate::KeyedTimers::tumbling_window).
    pub fn tumbling_window(
        key_of: impl Fn(&T) -> K + Send + 'static,
        size: Duration,
        fold: impl Fn(&mut S, T) + Send + Sync + 'static,
    ) -> Self {
        Self::of(Tumbling::new(size, fold).into(), key_of)
    }

    /// The operator of [`sliding_window`](crate::KeyedTimers::sliding_window).
    pub fn sliding_window(
        key_of: impl Fn(&T) -> K + Send + 'static,
        size: Duration,
        slide: Duration,
        fold: impl Fn(&mut S, T) + Send + Sync + 'static,
        merge: impl Fn(&mut S, &S) + Send + Sync + 'static,
    ) -> Self {
        Self::of(Sliding::new(size, slide, fold, merge).into(), key_of)
    }

    /// The operator of [`session_window`](crate::KeyedTimers::session_window).
    pub fn session_window(
        key_of: impl Fn(&T) -> K + Send + 'static,
        gap: Duration,
        fold: impl Fn(&mut S, T) + Send + Sync + 'static,
        merge: impl Fn(&mut S, &S) + Send + Sync + 'static,
    ) -> Self {
        Self::of(Sessions::new(gap, fold, merge).into(), key_of)
    }
}
