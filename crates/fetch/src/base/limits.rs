//! Shares out the process's file descriptors, and waits when they or the ports run out.

use std::io;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use super::error::{BoxError, LocalFault};
use crate::setting::CONCURRENCY;

pub(crate) const MOST_SPILL_WRITES: usize = 16;

/// The most of each kind of open file or socket, chosen so that together they fit `ulimit -n`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Limits {
    pub fetches: usize,
    /// Busy and idle ones together.
    pub connections: usize,
    /// A spill file is open only while a batch is written to it.
    pub spill_writes: usize,
    pub lookups: usize,
}

impl Limits {
    pub fn of_process(concurrency: usize) -> Self {
        let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        Self::within(descriptors.min(1 << 24) as usize, concurrency)
    }

    /// Requests that may wait for a host's first answer outside `fetches`. They take the place of
    /// idle connections.
    pub fn waiting(&self) -> usize {
        (self.connections - self.fetches) * 3 / 4
    }

    pub fn within(descriptors: usize, concurrency: usize) -> Self {
        let left_to_the_job = (descriptors / 2).min(256);
        let ours = descriptors - left_to_the_job;
        let fetches = concurrency.min(ours / 2).max(1);
        Self {
            fetches,
            connections: fetches + (ours / 4).min((fetches / 2).max(64)),
            spill_writes: (ours / 16).clamp(1, MOST_SPILL_WRITES),
            lookups: (ours / 16).clamp(1, 128),
        }
    }
}

/// A busy connection holds buffers that cannot be spilled, so less memory means fewer fetches at once.
pub(crate) fn default_concurrency(memory: u64) -> usize {
    (memory / (128 << 10)).clamp(512, 2048) as usize
}

pub(crate) fn is_out_of_descriptors(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::MFILE | Errno::NFILE))
}

/// Backs off while the process is out of file descriptors or ports, and gives up after two minutes.
#[derive(Default)]
pub(crate) struct Shortage {
    since: Option<Instant>,
}

impl Shortage {
    /// Longer than TIME_WAIT, during which a closed connection keeps its port.
    const PATIENCE: Duration = Duration::from_secs(120);

    /// How long to pause before the next try.
    pub fn pause(&mut self, cause: impl Into<BoxError>) -> Result<Duration, LocalFault> {
        let waited = self.since.get_or_insert_with(Instant::now).elapsed();
        if waited > Self::PATIENCE {
            let remedy = format!("Raise `ulimit -n` or lower {CONCURRENCY}");
            return Err(LocalFault::new("get a descriptor or port in two minutes", cause, remedy));
        }
        Ok((waited / 2).clamp(Duration::from_millis(10), Duration::from_secs(1)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_concurrency_follows_the_memory() {
        let fetches = [0, 64, 128, 256, 4096].map(|mib| default_concurrency(mib << 20));
        assert_eq!(fetches, [512, 512, 1024, 2048, 2048]);
    }

    #[test]
    fn the_shares_leave_the_job_its_reserve() {
        for descriptors in [64, 128, 256, 1024, 4096, 1 << 20] {
            let limits = Limits::within(descriptors, 1024);
            let used = limits.connections + limits.spill_writes + 3 * limits.lookups;
            assert!(used + (descriptors / 2).min(256) <= descriptors, "{limits:?}");
        }
        assert_eq!(Limits::within(128, 500).fetches, 32);
        assert_eq!(Limits::within(4096, 1024).fetches, 1024);
        assert_eq!(Limits::within(1, 1024).fetches, 1);
    }
}
