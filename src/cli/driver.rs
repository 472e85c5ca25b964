//! The command's side of the Python package, which runs it as a child process.
//!
//! Standard output carries one JSON object a line, and an `event` key tells these lines from the
//! summary. The two sides ship in one wheel, so this is no public interface.

use std::ffi::OsString;
use std::io::{self, BufRead};
use std::os::unix::ffi::OsStringExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use blobflow::runtime::Metrics;
use blobflow::{Progress, Summary};
use rustix::process::{Pid, getppid};
use serde_json::json;
use tokio::sync::Notify;

use super::output::terminal::Terminal;

const PARENT_POLL: Duration = Duration::from_millis(100);
/// How long an orphan may take to abort its uploads and remove its spill files.
const ORPHAN_GRACE: Duration = Duration::from_secs(5);
const REPORT_INTERVAL: Duration = Duration::from_secs(1);

/// The command's arguments. A last one of `--piped-arguments=N` stands for N more on standard input,
/// each ended by a NUL. Other users cannot read them there.
pub(super) fn arguments() -> io::Result<Vec<OsString>> {
    let mut all: Vec<_> = std::env::args_os().collect();
    let Some(count) = piped_count() else { return Ok(all) };
    all.pop();
    for _ in 0..count {
        let mut argument = Vec::new();
        io::stdin().lock().read_until(0, &mut argument)?;
        if argument.pop() != Some(0) {
            return Err(io::Error::other("the arguments on standard input are cut short"));
        }
        all.push(OsString::from_vec(argument));
    }
    Ok(all)
}

/// Only Python pipes arguments.
pub(super) fn piped_count() -> Option<usize> {
    std::env::args_os().last()?.to_str()?.strip_prefix("--piped-arguments=")?.parse().ok()
}

/// Notifies once the process `parent` has died, and exits this process `ORPHAN_GRACE` later.
pub(super) fn watch_parent(parent: Option<i32>) -> Arc<Notify> {
    let orphaned = Arc::new(Notify::new());
    if let Some(parent) = parent {
        let orphaned = orphaned.clone();
        std::thread::spawn(move || {
            outlive(parent);
            orphaned.notify_one();
            std::thread::sleep(ORPHAN_GRACE);
            std::process::exit(1);
        });
    }
    orphaned
}

/// For a command that has nothing to clean up.
pub(super) fn end_with_parent(parent: i32) {
    std::thread::spawn(move || {
        outlive(parent);
        std::process::exit(1);
    });
}

fn outlive(parent: i32) {
    while Pid::as_raw(getppid()) == parent {
        std::thread::sleep(PARENT_POLL);
    }
}

/// Reports progress after each commit, and once a second in between.
#[derive(Default)]
pub(super) struct Reporter {
    last: Option<(Instant, Summary)>,
}

impl Reporter {
    pub(super) fn tick(&mut self, metrics: &Metrics, terminal: &Terminal) {
        let is_fresh = |(at, last): &(Instant, Summary)| {
            at.elapsed() < REPORT_INTERVAL && *last == Summary::of(metrics)
        };
        if !self.last.as_ref().is_some_and(is_fresh) {
            self.report(metrics, terminal);
        }
    }

    pub(super) fn report(&mut self, metrics: &Metrics, terminal: &Terminal) {
        let Progress { committed: summary, written_rows, earlier_rows, expected_rows, .. } =
            Progress::of(metrics);
        let mut line = json!(summary);
        line["event"] = "progress".into();
        line["written_rows"] = written_rows.into();
        line["earlier_rows"] = earlier_rows.into();
        line["expected_rows"] = expected_rows.into();
        // The write fails only if the driver has died, which `watch_parent` handles.
        let _ = terminal.result(line);
        self.last = Some((Instant::now(), summary));
    }
}
