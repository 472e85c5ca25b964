//! A small dataflow runtime with checkpoint barriers, two-phase commit and cancellation.
//!
//! Three types make a pipeline. A [`Job`] owns the graph and its durable state, a [`Stream`] is a
//! typed edge of that graph, and a [`JobHandle`] steers the running job. Your own nodes implement
//! [`Source`], [`Operator`] or [`Sink`], and never see a barrier.
//!
//! ```
//! use blobflow_runtime::{Job, Outcome, Source, TaskContext, TaskError, async_trait};
//!
//! struct Countdown(u32);
//!
//! #[async_trait]
//! impl Source for Countdown {
//!     type Item = u32;
//!     type Position = u32;
//!
//!     async fn open(&mut self, _: &TaskContext, at: Option<u32>) -> Result<(), TaskError> {
//!         self.0 = at.unwrap_or(10);
//!         Ok(())
//!     }
//!
//!     async fn next(&mut self) -> Result<Option<Vec<u32>>, TaskError> {
//!         let Some(next) = self.0.checked_sub(1) else { return Ok(None) };
//!         self.0 = next;
//!         Ok(Some(vec![next]))
//!     }
//!
//!     fn position(&self) -> u32 {
//!         self.0
//!     }
//! }
//!
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let state_dir = tempfile::tempdir()?;
//! let job = Job::builder(state_dir.path()).build();
//! job.source("countdown", Countdown(0))
//!     .key_by(2, |n| n % 2 == 0)
//!     .fold("sum", |sum: &mut u32, n| *sum += n)
//!     .for_each(|(even, sum)| println!("even: {even}, sum: {sum}"));
//! assert_eq!(job.start().await?.wait().await?, Outcome::Finished);
//! # Ok(()) }
//! ```

mod ahead;
mod builtin;
mod clock;
mod context;
mod engine;
mod error;
mod fail_points;
mod handle;
mod job;
mod keyed_state;
mod meter;
mod metrics;
mod operator;
mod outcome;
mod recovery;
mod route;
mod setting;
mod settings;
mod sink;
mod source;
mod spill;
mod split;
mod state;
mod store;
mod stream;
#[cfg(feature = "testing")]
mod test_task;
mod watermark;

pub use async_trait::async_trait;
pub use blobflow_state::{
    Deadline, LoadedKey, Migrate, SortedStore, State, StateBackend, Versioned, task_for_key,
};
pub use tokio_util::sync::CancellationToken;

#[doc(hidden)]
pub use ahead::ahead;
pub use builtin::keyed::{KeyedStream, Side};
pub use clock::Clock;
pub use context::TaskContext;
pub use error::{BoxError, Cancelled, JobError, StateError, TaskError};
#[cfg(feature = "testing")]
pub use fail_points::FailPoints;
pub use handle::JobHandle;
pub use job::{Job, JobBuilder};
pub use keyed_state::KeyedState;
pub use meter::TaskMetrics;
pub use metrics::{Counter, Latency, LatencySummary, Metrics};
pub use operator::{Load, Operator};
pub use outcome::Outcome;
pub use recovery::Recovery;
pub use route::{Keys, Route};
#[doc(hidden)]
pub use setting::{Setting, Spelling, job as job_setting};
pub use settings::RestartPolicy;
pub use sink::{IntoSink, Sink, SinkWriter};
pub use source::Source;
#[doc(hidden)]
pub use spill::SpillDir;
pub use split::{Split, SplitId};
pub use state::{Saved, Snapshot};
pub use store::{JobState, StateDir, StateStore};
pub use stream::Stream;
#[cfg(feature = "testing")]
#[doc(hidden)]
pub use test_task::TestTask;
pub use watermark::{HeldWatermarks, Watermark};

/// Locks a mutex whose data stays valid when a holder panics.
#[doc(hidden)]
pub fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
