//! Decides from samples what limited a run. It measures nothing itself.

use std::collections::BTreeMap;
use std::time::Duration;

use super::threads::ThreadLoad;

/// A shorter run is mostly its start and its last commit.
const SHORTEST_RUN: Duration = Duration::from_secs(5);
/// Cores that are this busy have nothing more to give.
const SATURATED: f64 = 0.85;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Limit {
    Hosts,
    Dns,
    Processor,
    Disk,
}

impl Limit {
    pub(crate) fn in_words(self) -> &'static str {
        match self {
            Self::Hosts => "hosts",
            Self::Dns => "DNS",
            Self::Processor => "the processor",
            Self::Disk => "the disk",
        }
    }
}

/// The gauges `fetch.NAME`.
#[derive(Clone, Copy, Default)]
pub(super) struct Fetches {
    pub queued: u64,
    pub active: u64,
    pub resolving: u64,
    pub backed_up: u64,
}

#[derive(Clone, Copy)]
pub(super) struct Sample {
    /// The time since the one before.
    pub span: Duration,
    pub threads: ThreadLoad,
    pub fetches: Fetches,
}

/// For how long each thing was the limit. `None` stands for a job that waits for its input.
pub(super) struct Tally {
    cores: u64,
    spans: BTreeMap<Option<Limit>, Duration>,
    most_active: u64,
    had_no_free_core: bool,
}

impl Tally {
    pub(super) fn new(cores: usize) -> Self {
        Self {
            cores: cores as u64,
            spans: BTreeMap::new(),
            most_active: 0,
            had_no_free_core: false,
        }
    }

    pub(super) fn add(&mut self, sample: &Sample) {
        let limit = self.limit_at(sample);
        *self.spans.entry(limit).or_default() += sample.span;
        self.most_active = self.most_active.max(sample.fetches.active);
        self.had_no_free_core = sample.threads.runnable >= self.cores;
    }

    /// What was the limit for longest.
    pub(super) fn verdict(&self) -> Option<Limit> {
        let is_long_enough = self.spans.values().sum::<Duration>() >= SHORTEST_RUN;
        *self.spans.iter().max_by_key(|it| it.1).filter(|_| is_long_enough)?.0
    }

    /// Some fetches are under way whatever the limit is, so this machine is ruled out first.
    fn limit_at(&self, &Sample { span, threads, fetches }: &Sample) -> Option<Limit> {
        let Fetches { queued, active, resolving, backed_up } = fetches;
        let one_core = span.mul_f64(SATURATED);
        // Where other programs take the cores, our threads wait for them and use little time.
        let lacks_cores = threads.runnable >= self.cores && self.had_no_free_core;
        // Files are synced in the background too, which matters only if it thins the fetches out.
        let has_slowed = backed_up > 0 || 2 * active < self.most_active;
        Some(match () {
            _ if threads.cpu >= one_core * self.cores as u32 || lacks_cores => Limit::Processor,
            _ if threads.most_cpu >= one_core => Limit::Processor,
            _ if threads.on_disk > 0 && (has_slowed || 2 * threads.on_disk > active) => Limit::Disk,
            _ if backed_up > 0 && threads.runnable > 0 => Limit::Processor,
            // A writer that is behind, and uses neither a core nor a disk, waits for its bucket.
            _ if backed_up > 0 => Limit::Disk,
            _ if 2 * resolving > active => Limit::Dns,
            _ if active + queued > 0 => Limit::Hosts,
            _ if threads.runnable > 0 => Limit::Processor,
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::Limit::*;
    use super::*;

    /// One second on four cores. `cpu` holds the milliseconds of all threads and of the busiest.
    fn second(runnable: u64, on_disk: u64, cpu: [u64; 2], fetches: Fetches) -> Sample {
        let [cpu, most_cpu] = cpu.map(Duration::from_millis);
        let threads = ThreadLoad { runnable, on_disk, cpu, most_cpu };
        Sample { span: Duration::from_secs(1), threads, fetches }
    }

    fn active(active: u64) -> Fetches {
        Fetches { active, queued: 9000, ..Fetches::default() }
    }

    fn verdict(phases: &[(usize, Sample)]) -> Option<Limit> {
        let mut tally = Tally::new(4);
        phases.iter().for_each(|(count, sample)| (0..*count).for_each(|_| tally.add(sample)));
        tally.verdict()
    }

    #[test]
    fn each_limit_is_told_from_the_others() {
        let (idle, backed_up) = ([200, 100], Fetches { backed_up: 900, ..active(600) });
        let cases = [
            ("slow answers", second(1, 0, idle, active(1000)), Hosts),
            ("a rate limit", second(0, 0, idle, active(0)), Hosts),
            ("a sync beside full fetching", second(0, 1, idle, active(1000)), Hosts),
            (
                "some look-ups",
                second(0, 0, idle, Fetches { resolving: 400, ..active(1000) }),
                Hosts,
            ),
            (
                "most in look-ups",
                second(0, 0, idle, Fetches { resolving: 600, ..active(1000) }),
                Dns,
            ),
            ("all cores busy", second(3, 1, [3600, 500], active(1000)), Processor),
            ("one thread busy", second(1, 0, [1200, 950], active(1000)), Processor),
            ("cores taken by others", second(5, 0, [1000, 300], active(1000)), Processor),
            ("a writer that computes", second(1, 0, [900, 700], backed_up), Processor),
            ("a writer on its disk", second(1, 1, idle, backed_up), Disk),
            ("a writer on its bucket", second(0, 0, idle, backed_up), Disk),
            ("only stragglers left", second(0, 1, idle, active(30)), Disk),
            ("local files", second(0, 8, idle, Fetches::default()), Disk),
        ];
        for (name, sample, limit) in cases {
            let start = second(0, 0, idle, active(1000));
            assert_eq!(verdict(&[(1, start), (9, sample)]), Some(limit), "{name}");
        }
    }

    #[test]
    fn the_longest_phase_decides() {
        let (busy, slow) = (second(4, 0, [4000, 1000], active(9)), second(0, 0, [0, 0], active(9)));
        assert_eq!(verdict(&[(6, busy), (4, slow)]), Some(Processor));
        assert_eq!(verdict(&[(4, busy), (6, slow)]), Some(Hosts));
    }

    #[test]
    fn a_short_run_and_one_that_waits_for_input_have_no_verdict() {
        let (slow, idle) =
            (second(0, 0, [0, 0], active(9)), second(0, 0, [0, 0], Fetches::default()));
        assert_eq!(verdict(&[]), None);
        assert_eq!(verdict(&[(4, slow)]), None);
        assert_eq!(verdict(&[(5, slow)]), Some(Hosts));
        assert_eq!(verdict(&[(5, slow), (60, idle)]), None);
    }
}
