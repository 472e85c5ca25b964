//! Makes a stream's watermarks from the times of its records.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use blobflow_runtime::{
    Operator, Saved, Snapshot, Split, SplitId, Stream, TaskContext, TaskError, Watermark,
    async_trait,
};
use serde::{Deserialize, Serialize};

use crate::Timestamp;
use crate::time::{TimeOf, checked, span, time_of};

/// A task that has had no split for this long is idle, so that spare tasks hold nothing back.
const WAIT_FOR_A_SPLIT: Duration = Duration::from_secs(10);

/// How long time waits for a split's first record before the log says so.
const WARN_AFTER: Duration = Duration::from_secs(30);

type SplitOf<T, K> = Arc<dyn Fn(&T) -> K + Send + Sync>;

/// How a stream's event time moves: it follows the latest record of the split that is furthest behind.
///
/// ```
/// use std::time::Duration;
/// use blobflow_runtime::Stream;
/// use blobflow_timers::{AddWatermarks, Watermarks};
///
/// struct Click { partition: i32, millis: i64 }
///
/// fn in_time(clicks: Stream<Click>) -> Stream<Click> {
///     let watermarks = Watermarks::new(|click: &Click| click.millis, Duration::from_secs(5))
///         .split_by(|click| click.partition)
///         .idle_after(Duration::from_secs(60));
///     clicks.watermarks("time", watermarks)
/// }
/// ```
#[must_use]
pub struct Watermarks<T, K = usize> {
    time_of: TimeOf<T>,
    disorder: i64,
    split_of: Option<SplitOf<T, K>>,
    idle_after: Option<Duration>,
}

impl<T> Watermarks<T> {
    /// A record may be up to `disorder` older than an earlier one of its split. Each task's records
    /// count as one split.
    pub fn new<At: Timestamp>(
        time: impl Fn(&T) -> At + Send + Sync + 'static,
        disorder: Duration,
    ) -> Self {
        Self { time_of: time_of(time), disorder: span(disorder), split_of: None, idle_after: None }
    }

    /// Names each record's split, for a source whose tasks read several at once. Time then also
    /// waits for the source's splits that have given no record yet, so add the watermarks in the
    /// source's tasks, before any route or any step that holds records, such as `map_async`.
    pub fn split_by<K: Split>(
        self,
        split: impl Fn(&T) -> K + Send + Sync + 'static,
    ) -> Watermarks<T, K> {
        let Self { time_of, disorder, idle_after, .. } = self;
        Watermarks { time_of, disorder, split_of: Some(Arc::new(split)), idle_after }
    }
}

impl<T, K> Watermarks<T, K> {
    /// Stops waiting for a split that has given no record for this long, not counting backpressure.
    /// Its next records may then be late. By default time waits for every split.
    pub fn idle_after(self, silence: Duration) -> Self {
        Self { idle_after: Some(silence), ..self }
    }
}

/// Adds event time to a [`Stream`].
pub trait AddWatermarks<T> {
    /// Makes the stream's watermarks from here on. Its records pass unchanged.
    fn watermarks<K: Split>(self, name: &str, watermarks: Watermarks<T, K>) -> Stream<T>;
}

impl<T: Send + 'static> AddWatermarks<T> for Stream<T> {
    fn watermarks<K: Split>(self, name: &str, watermarks: Watermarks<T, K>) -> Self {
        let rules = Arc::new(watermarks);
        self.apply_watermarks(name, move || Generator {
            rules: rules.clone(),
            splits: BTreeMap::new(),
            expected: (1, Duration::ZERO),
            compared: (0, 0),
            has_warned: false,
            opened: None,
            next_check: None,
        })
    }
}

/// The time of a split's latest record.
#[derive(Serialize, Deserialize)]
enum Stored<K> {
    Task { index: usize, of: usize, latest: i64 },
    Split(K, i64),
}

struct Progress {
    latest: i64,
    /// The task's age at the split's last record.
    heard_at: Duration,
}

struct Generator<T, K> {
    rules: Arc<Watermarks<T, K>>,
    /// `None` stands for all the task's records.
    splits: BTreeMap<Option<K>, Progress>,
    /// How many splits there should be, and the task's age when that last changed.
    expected: (usize, Duration),
    /// How many splits were listed and heard when the two were last compared.
    compared: (usize, usize),
    has_warned: bool,
    opened: Option<(TaskContext, SystemTime)>,
    /// When a split may next fall idle.
    next_check: Option<SystemTime>,
}

impl<T, K: Split> Generator<T, K> {
    /// The clock's time, and for how long the task has been free to read.
    fn now_and_age(&self) -> Option<(SystemTime, Duration)> {
        let (context, opened_at) = self.opened.as_ref()?;
        let now = context.clock().now();
        let age = now.duration_since(*opened_at).unwrap_or_default();
        Some((now, age.saturating_sub(context.backpressure())))
    }

    fn note(&mut self, split: Option<K>, latest: i64, heard_at: Duration) {
        let progress = self.splits.entry(split).or_insert(Progress { latest, heard_at });
        *progress = Progress { latest: progress.latest.max(latest), heard_at };
    }

    /// A split that the source no longer reads would hold time back for ever. If it lists none of
    /// them, they are named in another way.
    fn forget_unlisted(&mut self, listed: &[SplitId]) {
        let is_listed =
            |split: &Option<K>| split.iter().any(|it| listed.contains(&SplitId::of(it)));
        if self.splits.keys().any(is_listed) {
            self.splits.retain(|split, _| is_listed(split));
        }
        self.compared = (listed.len(), self.splits.len());
    }

    fn current(&mut self) -> Option<Watermark> {
        let ((now, age), listed) = (self.now_and_age()?, self.opened.as_ref()?.0.splits());
        let expected = listed
            .as_ref()
            .map_or(1, |it| if self.rules.split_of.is_some() { it.len() } else { it.len().min(1) });
        if let Some(listed) = listed.filter(|it| (it.len(), self.splits.len()) != self.compared) {
            self.forget_unlisted(&listed);
        }
        if expected != self.expected.0 {
            self.expected = (expected, age);
        }
        let (disorder, idle_after, mut wait) = (self.rules.disorder, self.rules.idle_after, None);
        let mut watermark = |nanos, heard_at: Duration, limit: Option<Duration>| {
            let left = limit.map(|limit| heard_at.saturating_add(limit).saturating_sub(age));
            wait = wait.into_iter().chain(left.filter(|it| !it.is_zero())).min();
            Watermark { nanos, is_idle: left == Some(Duration::ZERO) }
        };
        let unheard = match (self.splits.len(), expected) {
            (0, 0) => Some(idle_after.into_iter().chain([WAIT_FOR_A_SPLIT]).min()),
            (heard, _) => (heard < expected).then_some(idle_after),
        };
        let unheard = unheard.map(|limit| watermark(i64::MIN, self.expected.1, limit));
        let heard =
            self.splits.values().map(|it| watermark(it.latest - disorder, it.heard_at, idle_after));
        let least = Watermark::least(heard.chain(unheard));
        let silent = expected.saturating_sub(self.splits.len());
        if silent > 0 && idle_after.is_none() && !self.has_warned {
            match (self.expected.1 + WARN_AFTER).checked_sub(age).filter(|left| !left.is_zero()) {
                Some(left) => wait = Some(left),
                None => {
                    self.has_warned = true;
                    tracing::warn!(
                        "event time waits for {silent} of this task's {expected} splits, which have \
                         given no record; see that `split_by` names the source's splits, or call \
                         `idle_after`"
                    );
                }
            }
        }
        self.next_check = wait.and_then(|wait| now.checked_add(wait));
        least
    }
}

#[async_trait]
impl<T: Send + 'static, K: Split> Operator for Generator<T, K> {
    type In = T;
    type Out = T;

    async fn open(&mut self, context: &TaskContext, saved: &Saved) -> Result<(), TaskError> {
        let (task, is_split) =
            ((context.index(), context.parallelism()), self.rules.split_of.is_some());
        // Behind a route, nothing says which task a split's records will reach.
        let listed = context.splits();
        let is_own = |split: &K| {
            context.parallelism() == 1 || listed.iter().any(|it| it.contains(&SplitId::of(split)))
        };
        for stored in saved.all()? {
            match stored {
                Stored::Task { index, of, latest } if !is_split && (index, of) == task => {
                    self.note(None, latest, Duration::ZERO);
                }
                Stored::Split(split, latest) if is_split && is_own(&split) => {
                    self.note(Some(split), latest, Duration::ZERO);
                }
                _ => {}
            }
        }
        let now = context.clock().now();
        self.opened = Some((context.clone(), now));
        self.current();
        // The restored watermark must pass even if no record comes.
        self.next_check = Some(now);
        Ok(())
    }

    async fn process(&mut self, records: Vec<T>) -> Result<Vec<T>, TaskError> {
        let (rules, age) = (self.rules.clone(), self.now_and_age().unzip().1.unwrap_or_default());
        // Neighbours mostly share their split.
        let mut run: Option<(Option<K>, i64)> = None;
        for record in &records {
            let time = checked((rules.time_of)(record))?;
            let split = rules.split_of.as_ref().map(|split_of| split_of(record));
            match &mut run {
                Some((same, latest)) if *same == split => *latest = time.max(*latest),
                _ => {
                    run.replace((split, time)).into_iter().for_each(|it| self.note(it.0, it.1, age))
                }
            }
        }
        run.into_iter().for_each(|(split, latest)| self.note(split, latest, age));
        Ok(records)
    }

    fn watermark(&mut self, _: Watermark) -> Option<Watermark> {
        self.current()
    }

    fn save(&mut self, snapshot: &mut Snapshot) -> Result<(), TaskError> {
        let Some((context, _)) = &self.opened else { return Ok(()) };
        let (index, of) = (context.index(), context.parallelism());
        for (split, &Progress { latest, .. }) in &self.splits {
            let task = Stored::Task { index, of, latest };
            snapshot.put(&split.as_ref().map_or(task, |split| Stored::Split(split, latest)))?;
        }
        Ok(())
    }

    async fn ready(&mut self) {
        match (&self.opened, self.next_check) {
            (Some((context, _)), Some(time)) => context.clock().sleep_until(time).await,
            _ => std::future::pending().await,
        }
    }
}
