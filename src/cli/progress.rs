//! Progress: a bar on a terminal, and otherwise a log line now and then.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant, UNIX_EPOCH};

use blobflow::runtime::Metrics;
use bytesize::ByteSize;
use indicatif::{HumanCount, HumanDuration, ProgressBar, ProgressStyle};
use tokio::time::{Interval, MissedTickBehavior};

use super::terminal::{NoControlEcho, Terminal};

const BAR_INTERVAL: Duration = Duration::from_millis(200);
const LOG_INTERVAL: Duration = Duration::from_secs(10);
/// Rates are averaged over about this long.
const RATE_WINDOW: Duration = Duration::from_secs(10);

#[derive(Clone, Default)]
struct Reading(BTreeMap<String, u64>);

impl Reading {
    /// A download fetches in a node of its own, whose counters are shown as the sink's.
    fn of(metrics: &Metrics) -> Self {
        let counters = metrics.counters().into_iter();
        Self(
            counters.map(|(name, count)| (name.replacen("download.", "sink.", 1), count)).collect(),
        )
    }

    fn get(&self, name: &str) -> u64 {
        self.0.get(name).copied().unwrap_or(0)
    }

    fn rows(&self) -> u64 {
        self.get("sink.written.rows")
    }

    /// How many rows this run will write, judged by the share of the input that is read.
    fn expected_rows(&self) -> Option<u64> {
        let (read, total) = (self.get("input.bytes_read"), self.get("input.bytes_total"));
        let read_before = self.get("input.bytes_skipped");
        let share = match (read.checked_sub(read_before)?, total.checked_sub(read_before)?) {
            (_, 0) if total > 0 => 1.0,
            (0, _) | (_, 0) => return None,
            (read, total) => (read as f64 / total as f64).min(1.0),
        };
        let rows = self.get("sink.restored.rows") + (self.get("input.rows") as f64 / share) as u64;
        Some(rows.max(self.rows()))
    }

    /// The job's rows that are done and all its rows, with those of its earlier runs.
    fn done_of_all(&self) -> Option<(u64, u64)> {
        let earlier = self.get("sink.earlier.rows") + self.get("input.earlier.rows");
        Some((earlier + self.rows(), earlier + self.expected_rows()?))
    }

    /// What a job that has nearly stopped moving is waiting for. `now` is the time since 1970.
    fn waiting(&self, now: Duration) -> Option<String> {
        let fetches = Some(self.get("sink.fetch.waiting")).filter(|&count| count > 0)?;
        let seconds = self.get("sink.fetch.waiting_until").saturating_sub(now.as_secs()).max(1);
        let (count, noun) =
            (HumanCount(fetches), if fetches == 1 { "fetch waits" } else { "fetches wait" });
        Some(format!("{count} {noun} for silent, down or busy hosts, for up to {seconds} s"))
    }

    fn nulls(&self) -> String {
        let reason = |(name, count): (&String, &u64)| {
            Some((*count, name.strip_prefix("sink.fetch.failed.")?.to_owned()))
        };
        let mut reasons: Vec<_> = self.0.iter().filter_map(reason).collect();
        reasons.sort_by(|one, other| other.cmp(one));
        let total: u64 = reasons.iter().map(|(count, _)| count).sum();
        let top =
            reasons.iter().take(3).map(|(count, why)| format!("{} {why}", HumanCount(*count)));
        let nulls = match total {
            0 => "no NULLs".to_owned(),
            _ => format!("{} NULL ({})", HumanCount(total), top.collect::<Vec<_>>().join(", ")),
        };
        match self.get("sink.fetch.held") {
            0 => nulls,
            held => {
                format!("{nulls}; {} failures held back in case of an outage", HumanCount(held))
            }
        }
    }
}

pub(super) fn expected_rows(metrics: &Metrics) -> Option<u64> {
    Reading::of(metrics).expected_rows()
}

pub(super) struct Progress {
    metrics: Metrics,
    bar: Option<ProgressBar>,
    _no_echo: Option<NoControlEcho>,
    ticks: Interval,
    history: VecDeque<(Instant, Reading)>,
    last_line: Instant,
    last_commit: (u64, Instant),
}

impl Progress {
    pub(super) fn new(metrics: Metrics, terminal: &Terminal) -> Self {
        let (bar, now) = (terminal.show_bar(), Instant::now());
        let mut ticks = tokio::time::interval(BAR_INTERVAL);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let history = [(now, Reading::default())].into();
        let _no_echo = bar.as_ref().and_then(|_| NoControlEcho::start());
        Self { metrics, bar, _no_echo, ticks, history, last_line: now, last_commit: (0, now) }
    }

    pub(super) async fn tick(&mut self) {
        self.ticks.tick().await;
        let (now, reading) = (Instant::now(), Reading::of(&self.metrics));
        self.history.push_back((now, reading.clone()));
        while self.history.len() > 2 && now - self.history[0].0 > RATE_WINDOW {
            self.history.pop_front();
        }
        if reading.get("sink.committed.rows") != self.last_commit.0 {
            self.last_commit = (reading.get("sink.committed.rows"), now);
        }
        let (since, earlier) = &self.history[0];
        let speed =
            speed(earlier, &reading, now - *since, UNIX_EPOCH.elapsed().unwrap_or_default());
        let commit = match self.last_commit {
            (0, _) => "no commit yet".to_owned(),
            (rows, at) if reading.get("sink.snapshot") == 0 => {
                format!("{} rows committed, {} s ago", HumanCount(rows), (now - at).as_secs())
            }
            (_, at) => {
                format!("snapshot {}, {} s ago", reading.get("sink.snapshot"), (now - at).as_secs())
            }
        };
        if let Some(bar) = &self.bar {
            let share = reading.done_of_all();
            let shape =
                if share.is_some() { "{wide_bar} {percent:>3}%" } else { "{spinner} {elapsed}" };
            let style = ProgressStyle::with_template(&format!("{shape}\n{{msg}}"));
            style.into_iter().for_each(|style| bar.set_style(style));
            let (done, all) = share.unwrap_or_default();
            bar.set_length(all.max(1));
            bar.set_position(done);
            bar.set_message(format!("{speed}\n{}; {commit}", reading.nulls()));
        } else if now - self.last_line >= LOG_INTERVAL {
            self.last_line = now;
            tracing::info!("{speed}; {}; {commit}", reading.nulls());
        }
    }
}

fn speed(earlier: &Reading, now: &Reading, elapsed: Duration, clock: Duration) -> String {
    let rate = |name| {
        now.get(name).saturating_sub(earlier.get(name)) as f64 / elapsed.as_secs_f64().max(0.1)
    };
    // A job that fetches nothing counts what it writes.
    let moved = if now.0.contains_key("sink.fetch.bytes") {
        "sink.fetch.bytes"
    } else {
        "sink.written.bytes"
    };
    let (rows, bytes) = (rate("sink.written.rows"), rate(moved));
    let left = now.expected_rows().map(|all| (all - now.rows()) as f64 / rows);
    let left = left.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let is_tail = rows < now.get("sink.fetch.waiting") as f64;
    let outlook = now.waiting(clock).filter(|_| is_tail);
    let outlook = outlook.or(left.map(|left| format!("ETA {}", HumanDuration(left))));
    format!(
        "{} rows, {} at {} rows/s, {}/s{}",
        HumanCount(now.rows()),
        ByteSize(now.get(moved)),
        HumanCount(rows as u64),
        ByteSize(bytes as u64),
        outlook.map(|it| format!("; {it}")).unwrap_or_default(),
    )
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.iter().for_each(ProgressBar::finish_and_clear);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_estimate_counts_only_the_input_that_this_run_reads() {
        let counters = [
            ("input.bytes_total", 1000),
            ("input.bytes_skipped", 600),
            ("input.bytes_read", 700),
            ("input.rows", 450),
            ("sink.restored.rows", 200),
            ("sink.earlier.rows", 2500),
            ("sink.written.rows", 200),
            ("sink.fetch.bytes", 2048),
            ("sink.fetch.failed.dns", 1),
            ("sink.fetch.failed.not_found", 4),
        ];
        let now = Reading(counters.map(|(name, value)| (name.to_owned(), value)).into());
        assert_eq!(now.expected_rows(), Some(2000));
        assert_eq!(now.done_of_all(), Some((2700, 4500)));
        assert_eq!(
            speed(&Reading::default(), &now, Duration::from_secs(2), Duration::ZERO),
            "200 rows, 2.0 KiB at 100 rows/s, 1.0 KiB/s; ETA 18 seconds"
        );
        assert_eq!(now.nulls(), "5 NULL (4 not_found, 1 dns)");
        assert_eq!(Reading::default().expected_rows(), None);
    }

    #[test]
    fn the_tail_says_what_it_waits_for() {
        let counters = [("sink.fetch.waiting", 12), ("sink.fetch.waiting_until", 1031)];
        let now = Reading(counters.map(|(name, value)| (name.to_owned(), value)).into());
        let line = speed(&now, &now, Duration::from_secs(2), Duration::from_secs(1000));
        assert!(
            line.ends_with("; 12 fetches wait for silent, down or busy hosts, for up to 31 s"),
            "{line}"
        );
    }
}
