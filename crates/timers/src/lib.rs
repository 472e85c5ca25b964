//! Keyed timers on processing time, and the tumbling windows and time to live that are built on
//! them.
//!
//! [`KeyedTimers`] adds them to a keyed stream. Timers are saved in checkpoints with their key's
//! state, and follow the key when the parallelism changes.
//!
//! ```
//! use std::time::Duration;
//! use blobflow_runtime::Stream;
//! use blobflow_timers::{KeyedTimers, Window};
//!
//! fn per_minute(hosts: Stream<String>) -> Stream<Window<String, u64>> {
//!     let minute = Duration::from_secs(60);
//!     hosts.key_by(4, String::clone).tumbling_window("count", minute, |count, _| *count += 1)
//! }
//! ```

mod key_context;
mod process;
mod stream;
mod ttl;
mod window;

pub use key_context::KeyContext;
pub use process::KeyedProcess;
pub use stream::KeyedTimers;
pub use window::Window;

/// A key that can have timers.
pub trait Key: blobflow_runtime::State + std::hash::Hash + Eq + Clone {}

impl<K: blobflow_runtime::State + std::hash::Hash + Eq + Clone> Key for K {}
