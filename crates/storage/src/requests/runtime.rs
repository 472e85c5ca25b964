//! The threads on which every bucket's requests run.

use std::io;
use std::sync::{Mutex, OnceLock};

use blobflow_runtime::{CancellationToken, Cancelled, lock};
use tokio::runtime::{Builder, Handle, Runtime};

/// Returns the process-wide Tokio runtime that owns all connections to stores. With it, a bucket
/// works from plain threads too, and outlives the runtime of any one job.
pub fn runtime() -> io::Result<&'static Handle> {
    static RUNTIME: OnceLock<Runtime> = OnceLock::new();
    static STARTING: Mutex<()> = Mutex::new(());
    let _alone = lock(&STARTING);
    if let Some(runtime) = RUNTIME.get() {
        return Ok(runtime.handle());
    }
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(8);
    let mut builder = Builder::new_multi_thread();
    let started = builder.worker_threads(threads).thread_name("storage").enable_all().build()?;
    Ok(RUNTIME.get_or_init(|| started).handle())
}

/// Blocks this thread until `work` ends or `stop` fires.
pub fn wait<F: Future>(stop: &CancellationToken, work: F) -> io::Result<F::Output> {
    let _entered = runtime()?.enter();
    let work = tokio::task::unconstrained(stop.run_until_cancelled(work));
    futures::executor::block_on(work).ok_or_else(|| io::Error::other(Cancelled))
}
