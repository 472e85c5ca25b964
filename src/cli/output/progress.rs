//! Puts a running job's progress into words, for the meter.

use std::collections::VecDeque;
use std::time::{Duration, Instant, SystemTime};

use blobflow::Progress;
use blobflow::runtime::Metrics;
use bytesize::ByteSize;
use indicatif::{HumanCount, HumanDuration};
use tokio::time::{Interval, MissedTickBehavior};

use super::meter::Meter;
use super::terminal::{NoControlEcho, Terminal};

const BAR_INTERVAL: Duration = Duration::from_millis(200);
/// Rates are averaged over about this long.
const RATE_WINDOW: Duration = Duration::from_secs(10);

pub(crate) struct JobMeter {
    metrics: Metrics,
    meter: Meter,
    _no_echo: Option<NoControlEcho>,
    ticks: Interval,
    history: VecDeque<(Instant, Progress)>,
    last_commit: (u64, Instant),
}

impl JobMeter {
    pub(crate) fn new(metrics: Metrics, terminal: &Terminal) -> Self {
        let (meter, now) = (Meter::new(terminal), Instant::now());
        let mut ticks = tokio::time::interval(BAR_INTERVAL);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let history = [(now, Progress::default())].into();
        let _no_echo = meter.has_bar().then(NoControlEcho::start).flatten();
        Self { metrics, meter, _no_echo, ticks, history, last_commit: (0, now) }
    }

    pub(crate) async fn tick(&mut self) {
        self.ticks.tick().await;
        let (now, progress) = (Instant::now(), Progress::of(&self.metrics));
        self.history.push_back((now, progress.clone()));
        while self.history.len() > 2 && now - self.history[0].0 > RATE_WINDOW {
            self.history.pop_front();
        }
        if progress.committed.rows != self.last_commit.0 {
            self.last_commit = (progress.committed.rows, now);
        }
        let ((since, earlier), ago) = (&self.history[0], (now - self.last_commit.1).as_secs());
        let speed = speed(earlier, &progress, now - *since, SystemTime::now());
        let commit = match (progress.committed.rows, progress.committed.snapshot) {
            (0, _) => "no commit yet".to_owned(),
            (rows, None) => format!("{} rows committed, {ago} s ago", HumanCount(rows)),
            (_, Some(id)) => format!("snapshot {id}, {ago} s ago"),
        };
        let before = progress.earlier_rows.unwrap_or(0);
        let share =
            progress.expected_rows.map(|all| (before + progress.written_rows, before + all));
        self.meter.show(share, &format!("{speed}\n{}; {commit}", nulls(&progress)));
    }
}

fn nulls(progress: &Progress) -> String {
    let mut reasons: Vec<_> = progress.failures.iter().map(|(why, count)| (*count, why)).collect();
    reasons.sort_by(|one, other| other.cmp(one));
    let top = reasons.iter().take(3).map(|(count, why)| format!("{} {why}", HumanCount(*count)));
    let nulls = match progress.failures.values().sum() {
        0 => "no NULLs".to_owned(),
        all => format!("{} NULL ({})", HumanCount(all), top.collect::<Vec<_>>().join(", ")),
    };
    match progress.held_failures {
        0 => nulls,
        held => format!("{nulls}; {} failures held back in case of an outage", HumanCount(held)),
    }
}

fn speed(earlier: &Progress, now: &Progress, elapsed: Duration, clock: SystemTime) -> String {
    let rate = |now: u64, then| now.saturating_sub(then) as f64 / elapsed.as_secs_f64().max(0.1);
    let (rows, bytes) =
        (rate(now.written_rows, earlier.written_rows), rate(now.bytes, earlier.bytes));
    let left = now.expected_rows.map(|all| (all - now.written_rows) as f64 / rows);
    let outlook = match (now.waiting, left.map(Duration::try_from_secs_f64)) {
        // A job that has nearly stopped moving says what it waits for.
        (Some((fetches, until)), _) if rows < fetches as f64 => {
            let seconds = until.duration_since(clock).unwrap_or_default().as_secs().max(1);
            let (count, noun) =
                (HumanCount(fetches), if fetches == 1 { "fetch waits" } else { "fetches wait" });
            format!("; {count} {noun} for silent, down or busy hosts, for up to {seconds} s")
        }
        (_, Some(Ok(left))) => format!("; ETA {}", HumanDuration(left)),
        _ => String::new(),
    };
    format!(
        "{} rows, {} at {} rows/s, {}/s{outlook}",
        HumanCount(now.written_rows),
        ByteSize(now.bytes),
        HumanCount(rows as u64),
        ByteSize(bytes as u64),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    const WINDOW: Duration = Duration::from_secs(2);

    #[test]
    fn a_moving_job_shows_its_rates_its_end_and_its_commonest_failures() {
        let mut now = Progress::default();
        (now.written_rows, now.expected_rows, now.bytes) = (200, Some(2000), 2048);
        now.failures = [("dns".to_owned(), 1), ("not_found".to_owned(), 4)].into();
        assert_eq!(
            speed(&Progress::default(), &now, WINDOW, SystemTime::UNIX_EPOCH),
            "200 rows, 2.0 KiB at 100 rows/s, 1.0 KiB/s; ETA 18 seconds"
        );
        assert_eq!(nulls(&now), "5 NULL (4 not_found, 1 dns)");
    }

    #[test]
    fn the_tail_says_what_it_waits_for() {
        let (mut now, clock) = (Progress::default(), SystemTime::UNIX_EPOCH);
        now.waiting = Some((12, clock + Duration::from_secs(31)));
        let line = speed(&now, &now, WINDOW, clock);
        let end = "; 12 fetches wait for silent, down or busy hosts, for up to 31 s";
        assert!(line.ends_with(end), "{line}");
    }
}
