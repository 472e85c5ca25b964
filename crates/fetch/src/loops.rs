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
use xxhash_rust::xxh3::xxh3_64;

use super::error::LocalFault;
use super::limits::MOST_SPILL_WRITES;
use super::target::{Location, authority};

/// The default number of slots for a host, which local files count as.
pub(super) const MOST_FILE_READS: usize = 64;

/// The two event loops, which the first call starts.
pub(super) fn shared() -> Result<[Handle; 2], LocalFault> {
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
pub(super) enum Threads {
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

/// The index of the loop that fetches a row, chosen by its first host. `None` unless all its elements are parsed HTTP
/// URLs.
pub(super) fn of<'a>(row: impl Iterator<Item = &'a Location>) -> Option<usize> {
    row.map(of_host).reduce(|first, other| other.and(first))?
}

fn of_host(location: &Location) -> Option<usize> {
    let Location::Http(url, _) = location else { return None };
    Some(xxh3_64(authority(url).as_bytes()) as usize % 2)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn loop_of(urls: &[&str]) -> Option<usize> {
        let parsed = |url: &&str| {
            let mut location = Location::Url((*url).into());
            location.parse_http();
            location
        };
        of(urls.iter().map(parsed).collect::<Vec<_>>().iter())
    }

    #[test]
    fn a_host_has_one_loop_and_the_hosts_share_both() {
        let on_second = (0..1000).filter(|n| {
            let first = loop_of(&[&format!("https://h{n}.example")]).unwrap();
            assert_eq!(
                loop_of(&[&format!("HTTPS://me@H{n}.example:443?a"), "http://b"]),
                Some(first)
            );
            first == 1
        });
        assert!((400..600).contains(&on_second.count()));
    }

    #[test]
    fn a_row_with_anything_but_http_has_no_loop() {
        for row in [&[][..], &["/a.jpg"], &["http://a", "mine://a"], &["s3://b/a", "http://a"]] {
            assert_eq!(loop_of(row), None, "{row:?}");
        }
    }
}
