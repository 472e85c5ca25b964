//! What befalls one run, and at which of its events: a fail point, or a request to the bucket.

use std::panic::{AssertUnwindSafe, resume_unwind};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Condvar, Mutex};

use blobflow::runtime::CancellationToken;
use futures::FutureExt;

use crate::support::PATIENCE;

pub const POINTS: [&str; 14] = [
    "output.create",
    "output.write",
    "output.sync",
    "export.write",
    "export.rename",
    "export.index",
    "export.remove_draft",
    "download.record",
    "download.rewrite_index",
    "checkpoint.before_save",
    "checkpoint.before_publish",
    "checkpoint.after_save",
    "commit.after",
    "commit.after_record",
];

#[derive(Clone, Debug)]
pub enum Fate {
    /// Nothing that it does from then on has an effect.
    Kill,
    Stop,
    /// The event waits, and if `is_whole` all later ones too.
    Pause {
        is_whole: bool,
    },
    /// The event waits while that run wakes and ends.
    Wake(Arc<Script>),
}

/// A flag that both threads and tasks can wait for.
#[derive(Default)]
pub struct Flag(Mutex<bool>, Condvar, pub CancellationToken);

impl Flag {
    pub fn raise(&self) {
        *self.0.lock().unwrap() = true;
        self.1.notify_all();
        self.2.cancel();
    }

    fn wait(&self) {
        drop(self.1.wait_timeout_while(self.0.lock().unwrap(), PATIENCE, |it| !*it));
    }

    fn is_raised(&self) -> bool {
        *self.0.lock().unwrap()
    }
}

pub struct Script {
    /// The fate strikes at the `nth` event, from 0, whose name starts with `point`.
    point: &'static str,
    nth: usize,
    pub fate: Fate,
    seen: AtomicUsize,
    has_claimed: AtomicBool,
    pub struck: Flag,
    woken: Flag,
    pub ended: Flag,
}

impl Script {
    pub fn new(point: &'static str, nth: usize, fate: Fate) -> Arc<Self> {
        let (seen, has_claimed, struck, woken, ended) = Default::default();
        Arc::new(Self { point, nth, fate, seen, has_claimed, struck, woken, ended })
    }

    /// Blocks while the run is paused, and returns whether it is alive.
    pub fn meet(&self, event: &str) -> bool {
        let is_due = event.starts_with(self.point) && self.seen.fetch_add(1, SeqCst) == self.nth;
        if is_due {
            self.struck.raise();
        }
        match &self.fate {
            Fate::Pause { is_whole } if is_due || (*is_whole && self.struck.is_raised()) => {
                self.woken.wait();
            }
            Fate::Wake(other) if is_due => {
                other.wake();
                other.ended.wait();
            }
            _ => {}
        }
        self.has_claimed.fetch_or(event.contains("/run-"), SeqCst);
        !self.was_killed()
    }

    pub async fn is_struck_before_its_end(&self) -> bool {
        self.ended.2.run_until_cancelled(self.struck.2.cancelled()).await.is_some()
    }

    pub fn was_killed(&self) -> bool {
        matches!(self.fate, Fate::Kill) && self.struck.is_raised()
    }

    pub fn has_claimed(&self) -> bool {
        self.has_claimed.load(SeqCst)
    }

    pub fn wake(&self) {
        self.woken.raise();
    }

    /// Even if `work` panics, since the test would otherwise wait for the paused threads.
    pub async fn wake_after<T>(&self, work: impl Future<Output = T>) -> T {
        let ending = AssertUnwindSafe(work).catch_unwind().await;
        self.wake();
        ending.unwrap_or_else(|panic| resume_unwind(panic))
    }

    pub fn is_awake(&self) -> bool {
        self.woken.is_raised()
    }
}

impl std::fmt::Debug for Script {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "{:?} at {:?} #{}", self.fate, self.point, self.nth)
    }
}
