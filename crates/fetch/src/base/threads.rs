//! The two event loops on which HTTP fetches run, and the threads that work on files.
//!
//! In one runtime over all cores, whichever thread is idle polls the sockets and wakes the others,
//! which costs more than a small object's fetch. So each loop has half of the cores and a poller of
//! its own, and a host's connections stay in one. They live as long as the process, since a kept
//! connection must outlive the job that opened it.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::{LazyLock, Mutex};

use blobflow_runtime::{Cancelled, TaskContext};
use tokio::runtime::{Builder, Handle, Runtime};

use super::error::LocalFault;
use super::limits::MOST_SPILL_WRITES;

/// The default number of slots for a host, which local files count as.
pub(crate) const MOST_FILE_READS: usize = 64;

/// The two event loops, which the first call starts.
pub(crate) fn event_loops() -> Result<[Handle; 2], LocalFault> {
    static LOOPS: Mutex<Vec<Runtime>> = Mutex::new(Vec::new());
    let mut loops = blobflow_runtime::lock(&LOOPS);
    while loops.len() < 2 {
        let threads = std::thread::available_parallelism().map_or(1, usize::from).div_ceil(2);
        let mut builder = Builder::new_multi_thread();
        // They only work on spill files.
        builder.max_blocking_threads(MOST_SPILL_WRITES);
        let started = builder.worker_threads(threads).thread_name("fetch").enable_all().build();
        let fault = |error| LocalFault::new("start an event loop", error, "Raise `ulimit -n`");
        loops.push(started.map_err(fault)?);
    }
    Ok([0, 1].map(|index| loops[index].handle().clone()))
}

/// Pools of a fixed size, for work that comes in bursts. On busy cores it would grow the job's own
/// pool to hundreds of threads. The job's other work then visits each in turn, and leaves a heap there.
#[derive(Clone, Copy)]
pub(crate) enum Threads {
    /// Apart from `Spilling`, because a network file system may hang.
    Reading,
    Spilling,
}

impl Threads {
    /// Like [`TaskContext::blocking`].
    pub async fn run<R: Send + 'static>(
        self,
        context: &TaskContext,
        work: impl FnOnce() -> R + Send + 'static,
    ) -> Result<R, Cancelled> {
        static POOLS: LazyLock<[Option<Runtime>; 2]> = LazyLock::new(|| {
            [MOST_FILE_READS, MOST_SPILL_WRITES].map(|threads| {
                Builder::new_current_thread()
                    .max_blocking_threads(threads)
                    .thread_name("files")
                    .build()
                    .ok()
            })
        });
        let mut work = pin!(context.blocking(work));
        poll_fn(|waker| {
            let _there = POOLS[self as usize].as_ref().map(Runtime::enter);
            work.as_mut().poll(waker)
        })
        .await
    }
}
