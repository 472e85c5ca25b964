//! Tells an outage from ordinary dead links, by the share of recent fetches that failed.

use std::sync::Mutex;

use crate::lock;

const WINDOW: usize = 1000;
const RECENT: usize = 50;

pub(super) struct FailureWindow {
    ratio: f64,
    ring: Mutex<Ring>,
}

struct Ring {
    failed: [bool; WINDOW],
    next: usize,
    in_window: usize,
    in_recent: usize,
}

impl FailureWindow {
    pub fn new(ratio: f64) -> Self {
        let ring = Ring { failed: [false; WINDOW], next: 0, in_window: 0, in_recent: 0 };
        Self { ratio, ring: Mutex::new(ring) }
    }

    /// Returns the failures in the window, if they are now too many.
    pub fn record(&self, failed: bool) -> Option<usize> {
        let ring = &mut *lock(&self.ring);
        ring.in_window -= usize::from(ring.failed[ring.next]);
        ring.in_recent -= usize::from(ring.failed[(ring.next + WINDOW - RECENT) % WINDOW]);
        ring.in_window += usize::from(failed);
        ring.in_recent += usize::from(failed);
        ring.failed[ring.next] = failed;
        ring.next = (ring.next + 1) % WINDOW;
        (ring.in_window as f64 / WINDOW as f64 > self.ratio).then_some(ring.in_window)
    }

    pub fn suspects_outage(&self) -> bool {
        lock(&self.ring).in_recent as f64 / RECENT as f64 > self.ratio
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_trips_just_above_the_ratio_and_forgets_old_failures() {
        let window = FailureWindow::new(0.9);
        for n in 1..=900 {
            assert_eq!(window.record(true), None);
            assert_eq!(window.suspects_outage(), n > 45);
        }
        assert_eq!(window.record(true), Some(901));
        for n in 1..=1000 {
            window.record(false);
            assert_eq!(window.suspects_outage(), n < 5);
        }
        assert_eq!(window.record(true), None);
    }

    #[test]
    fn a_ratio_of_one_never_trips() {
        let window = FailureWindow::new(1.0);
        assert!((0..3000).all(|_| window.record(true).is_none() && !window.suspects_outage()));
    }
}
