//! Shows how far any work has got: as a bar on a terminal, in JSON lines to Python, or else as a log line now and then.

use std::fmt::Display;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use blobflow::runtime::lock;
use bytesize::ByteSize;
use indicatif::{HumanDuration, ProgressBar, ProgressStyle};
use serde_json::json;

use super::terminal::Terminal;

const LOG_INTERVAL: Duration = Duration::from_secs(10);
const REPORT_INTERVAL: Duration = Duration::from_millis(100);

/// Dropping it clears the bar.
pub(crate) struct Meter {
    bar: Option<ProgressBar>,
    started: Instant,
    logged_at: Mutex<Instant>,
    /// For Python, with the time at which the next report is due.
    reports: Option<(Terminal, Mutex<Instant>)>,
}

impl Meter {
    pub(crate) fn new(terminal: &Terminal) -> Self {
        let (bar, now) = (terminal.show_bar(), Instant::now());
        let reports = terminal.has_parent.then(|| (terminal.clone(), Mutex::new(now)));
        Self { bar, started: now, logged_at: Mutex::new(now), reports }
    }

    pub fn has_bar(&self) -> bool {
        self.bar.is_some()
    }

    /// `what` names the things that are counted, such as `files removed`.
    pub(crate) fn count(&self, done: u64, total: u64, what: &str) {
        self.show_amount((done, total), format_args!("{done} of {total} {what}"));
    }

    pub(crate) fn bytes(&self, done: u64, total: u64, what: &str) {
        let amount = format_args!("{} of {} {what}", ByteSize(done), ByteSize(total));
        self.show_amount((done, total), amount);
    }

    fn show_amount(&self, (done, total): (u64, u64), amount: impl Display) {
        let left = total.saturating_sub(done) as f64 / done as f64;
        let left = Duration::try_from_secs_f64(self.started.elapsed().as_secs_f64() * left);
        let eta = left.map(|left| format!("; ETA {}", HumanDuration(left))).unwrap_or_default();
        self.show(Some((done, total)), &format!("{amount}{eta}"));
    }

    /// `share` is what is done and the total, if that is known. `text` may have several lines.
    #[expect(clippy::literal_string_with_formatting_args, reason = "these are the bar's templates")]
    pub(crate) fn show(&self, share: Option<(u64, u64)>, text: &str) {
        if let (Some((terminal, due)), Some((done, total))) = (&self.reports, share)
            && let mut due = lock(due)
            && (*due <= Instant::now() || done == total)
        {
            *due = Instant::now() + REPORT_INTERVAL;
            // The write fails only if Python has died, which ends this process.
            let _ = terminal.result(json!({ "event": "progress", "done": done, "total": total }));
        }
        if let Some(bar) = &self.bar {
            let shape =
                if share.is_some() { "{wide_bar} {percent:>3}%" } else { "{spinner} {elapsed}" };
            if let Ok(style) = ProgressStyle::with_template(&format!("{shape}\n{{msg}}")) {
                bar.set_style(style);
            }
            let (done, total) = share.unwrap_or_default();
            bar.set_length(total.max(1));
            bar.set_position(done);
            bar.set_message(text.to_owned());
        } else if let mut logged_at = lock(&self.logged_at)
            && logged_at.elapsed() >= LOG_INTERVAL
        {
            *logged_at = Instant::now();
            tracing::info!("{}", text.replace('\n', "; "));
        }
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        self.bar.iter().for_each(ProgressBar::finish_and_clear);
    }
}
