//! Tumbling windows: a timer at the window's end emits what its key has gathered.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

use crate::{Key, KeyContext, KeyedProcess};

/// What one key gathered from `start` until just before `end`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Window<K, S> {
    /// The key.
    pub key: K,
    /// When the window began.
    pub start: SystemTime,
    /// When the next one begins.
    pub end: SystemTime,
    /// The fold of the window's records.
    pub value: S,
}

impl<K, S> Window<K, S> {
    /// The start in milliseconds since 1970, as Arrow and Paimon count time.
    pub fn start_millis(&self) -> i64 {
        since_1970(self.start).as_millis() as i64
    }
}

fn since_1970(time: SystemTime) -> Duration {
    time.duration_since(UNIX_EPOCH).unwrap_or_default()
}

/// The state of an open window is its start and its value. Its end is its timer, so a window that
/// a run with another size has opened keeps its bounds.
impl<T, K: Key, S: Default> KeyedProcess<T, K, (SystemTime, S), Window<K, S>> {
    /// The operator of [`tumbling_window`](crate::KeyedTimers::tumbling_window).
    pub fn tumbling_window(
        key_of: impl Fn(&T) -> K + Send + 'static,
        size: Duration,
        fold: impl Fn(&mut S, T) + Send + Sync + 'static,
    ) -> Self {
        // The upper bound, of 584 years, keeps the sums below in range.
        let size = size.clamp(Duration::from_nanos(1), Duration::from_nanos(u64::MAX));
        let add = move |key: &mut KeyContext<K, (SystemTime, S), Window<K, S>>, record| {
            if key.state().is_none() {
                let elapsed = since_1970(key.now()).as_nanos() % size.as_nanos();
                let start = key.now() - Duration::from_nanos(elapsed as u64);
                key.set_timer(start + size);
                *key.state() = Some((start, S::default()));
            }
            if let Some((_, value)) = key.state() {
                fold(value, record);
            }
        };
        Self::new(key_of, add, |key, end| {
            if let Some((start, value)) = key.state().take() {
                key.emit(Window { key: key.key().clone(), start, end, value });
            }
        })
    }
}
