//! Counters and latency histograms that can be read while a job runs.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use hdrhistogram::Histogram;

use crate::meter::Meter;
use crate::{TaskMetrics, lock};

/// All of a job's measurements, by name. Clones share them.
///
/// A node's own are named `NODE.NAME` and summed over its tasks. The runtime adds
/// `NODE.records` (taken in, or produced by a source), `job.checkpoints`, `job.restarts`, and the
/// latencies `job.checkpoint` and `job.commit`. They count from the start of this run.
#[derive(Clone, Debug, Default)]
pub struct Metrics {
    counters: Arc<Mutex<BTreeMap<String, Counter>>>,
    latencies: Arc<Mutex<BTreeMap<String, Latency>>>,
    pub(crate) meters: Arc<Mutex<Vec<Arc<Meter>>>>,
}

impl Metrics {
    /// The counter of this name, which starts at 0.
    pub fn counter(&self, name: &str) -> Counter {
        lock(&self.counters).entry(name.to_owned()).or_default().clone()
    }

    /// The histogram of this name, which starts empty.
    pub fn latency(&self, name: &str) -> Latency {
        lock(&self.latencies).entry(name.to_owned()).or_default().clone()
    }

    /// The current value of every counter.
    pub fn counters(&self) -> BTreeMap<String, u64> {
        lock(&self.counters).iter().map(|(name, counter)| (name.clone(), counter.get())).collect()
    }

    /// The current figures of every task, by stage and then by index.
    pub fn tasks(&self) -> Vec<TaskMetrics> {
        let mut tasks: Vec<_> = lock(&self.meters).iter().map(|meter| meter.read()).collect();
        tasks.sort_by_key(|task| (task.stage, task.index));
        tasks
    }

    /// The current summary of every histogram.
    pub fn latencies(&self) -> BTreeMap<String, LatencySummary> {
        lock(&self.latencies).iter().map(|(name, all)| (name.clone(), all.summary())).collect()
    }
}

/// A number that tasks update and anyone reads.
#[derive(Clone, Debug, Default)]
pub struct Counter(Arc<Value>);

#[derive(Debug, Default)]
struct Value {
    number: AtomicU64,
    is_gauge: AtomicBool,
}

impl Counter {
    /// Adds to the value.
    pub fn add(&self, amount: u64) {
        self.0.number.fetch_add(amount, Ordering::Relaxed);
    }

    /// Subtracts from the value, for a gauge such as "rows waiting".
    pub fn subtract(&self, amount: u64) {
        self.0.is_gauge.store(true, Ordering::Relaxed);
        self.0.number.fetch_sub(amount, Ordering::Relaxed);
    }

    /// Replaces the value, for a gauge such as "the last snapshot".
    pub fn set(&self, value: u64) {
        self.0.is_gauge.store(true, Ordering::Relaxed);
        self.0.number.store(value, Ordering::Relaxed);
    }

    /// Declares that the value can fall, as its first `set` or `subtract` does too.
    #[doc(hidden)]
    #[must_use]
    pub fn gauge(self) -> Self {
        self.subtract(0);
        self
    }

    /// Whether the value can fall.
    #[doc(hidden)]
    pub fn is_gauge(&self) -> bool {
        self.0.is_gauge.load(Ordering::Relaxed)
    }

    /// The current value.
    pub fn get(&self) -> u64 {
        self.0.number.load(Ordering::Relaxed)
    }
}

/// A histogram of durations from a microsecond to a day, precise to 1%.
#[derive(Clone, Debug)]
pub struct Latency(Arc<Mutex<Histogram<u64>>>);

impl Default for Latency {
    fn default() -> Self {
        const DAY_IN_MICROS: u64 = 86_400_000_000;
        let histogram = Histogram::new_with_max(DAY_IN_MICROS, 2).expect("the bounds are valid");
        Self(Arc::new(Mutex::new(histogram)))
    }
}

impl Latency {
    /// Adds a measurement.
    pub fn record(&self, duration: Duration) {
        lock(&self.0).saturating_record(duration.as_micros().try_into().unwrap_or(u64::MAX));
    }

    /// The count and the usual percentiles.
    pub fn summary(&self) -> LatencySummary {
        let histogram = lock(&self.0);
        let at = |quantile| Duration::from_micros(histogram.value_at_quantile(quantile));
        let (p50, p90, p99, max) = (at(0.5), at(0.9), at(0.99), at(1.0));
        LatencySummary { count: histogram.len(), p50, p90, p99, max }
    }
}

/// A reading of a [`Latency`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LatencySummary {
    /// How many measurements there are.
    pub count: u64,
    /// The median.
    pub p50: Duration,
    /// The 90th percentile.
    pub p90: Duration,
    /// The 99th percentile.
    pub p99: Duration,
    /// The longest.
    pub max: Duration,
}
