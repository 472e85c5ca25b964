//! Event time, keyed timers, windows and joins.
//!
//! [`KeyedTimers`] adds them to a keyed stream. They follow the machine's clock, or after
//! [`event_time`](KeyedTimers::event_time) the stream's [`Watermarks`]. All that they hold is saved
//! in checkpoints, and follows its key when the parallelism changes.
//!
//! ```
//! use std::time::Duration;
//! use blobflow_runtime::Stream;
//! use blobflow_timers::{AddWatermarks, KeyedTimers, Watermarks, Window};
//!
//! /// A host, and when it was visited in milliseconds since 1970.
//! type Visit = (String, u64);
//!
//! fn per_minute(visits: Stream<Visit>) -> Stream<Window<String, u64>> {
//!     visits
//!         .watermarks("time", Watermarks::new(|visit: &Visit| visit.1, Duration::from_secs(5)))
//!         .key_by(4, |visit| visit.0.clone())
//!         .event_time(|visit| visit.1)
//!         .tumbling_window("count", Duration::from_secs(60), |count, _| *count += 1)
//! }
//! ```

mod join;
mod key_context;
mod keys;
mod logic;
mod process;
mod stream;
mod time;
mod timed;
mod ttl;
mod watermarks;
mod window;

pub use join::Within;
pub use key_context::KeyContext;
pub use process::KeyedProcess;
pub use stream::KeyedTimers;
pub use time::{TimeError, Timestamp};
pub use timed::TimedStream;
pub use watermarks::{AddWatermarks, Watermarks};
pub use window::Window;

/// A key that can have timers.
pub trait Key: blobflow_runtime::State + std::hash::Hash + Eq + Clone {}

impl<K: blobflow_runtime::State + std::hash::Hash + Eq + Clone> Key for K {}
