//! Shows the progress of work that is no job: as a bar, or else as a log line now and then.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};

use super::terminal::Terminal;

const LOG_INTERVAL: Duration = Duration::from_secs(10);

/// Dropping it clears the bar.
pub(super) struct Meter {
    bar: Option<ProgressBar>,
    what: &'static str,
    logged_at: Mutex<Instant>,
}

impl Meter {
    /// `what` names the things that are counted, such as `files removed`.
    pub(super) fn new(terminal: &Terminal, what: &'static str) -> Self {
        let template = format!("{{wide_bar}} {{pos}}/{{len}} {what}, ETA {{eta}}");
        let bar = terminal.show_bar();
        bar.iter()
            .zip(ProgressStyle::with_template(&template))
            .for_each(|(bar, it)| bar.set_style(it));
        Self { bar, what, logged_at: Mutex::new(Instant::now()) }
    }

    pub(super) fn show(&self, done: u64, total: u64) {
        if let Some(bar) = &self.bar {
            bar.set_length(total);
            bar.set_position(done);
        } else if let Ok(mut logged_at) = self.logged_at.lock()
            && logged_at.elapsed() >= LOG_INTERVAL
        {
            *logged_at = Instant::now();
            tracing::info!("{done} of {total} {}", self.what);
        }
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        self.bar.iter().for_each(ProgressBar::finish_and_clear);
    }
}
