//! A job's tasks as a table that marks the bottleneck.

use std::fmt;
use std::time::{Duration, UNIX_EPOCH};

use blobflow_runtime::{Metrics, TaskMetrics, Watermark};
use bytesize::ByteSize;

/// If no task is busy for this share of its time, the job only waits for input.
const BUSY_SHARE: f64 = 0.25;

/// A job's tasks with their figures since it last started. Print it.
///
/// ```
/// # fn show(job: &blobflow::runtime::JobHandle) {
/// println!("{}", blobflow::monitor::Graph::of(job.metrics()));
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct Graph(Vec<TaskMetrics>);

fn busy(task: &TaskMetrics) -> Duration {
    task.busy.iter().map(|(_, time)| *time).sum()
}

fn share(task: &TaskMetrics, time: Duration) -> f64 {
    let whole = busy(task) + task.held_back + task.waiting;
    time.div_duration_f64(whole.max(Duration::from_nanos(1)))
}

fn show(Watermark { nanos, is_idle }: Watermark) -> String {
    let time = u64::try_from(nanos).map(|nanos| UNIX_EPOCH + Duration::from_nanos(nanos));
    let time = time.map_or("-".to_owned(), |it| humantime::format_rfc3339_seconds(it).to_string());
    if is_idle { time + " idle" } else { time }
}

impl Graph {
    /// Reads the figures now.
    pub fn of(metrics: &Metrics) -> Self {
        Self(metrics.tasks())
    }

    /// The busiest step of the busiest task, or `None` if the job mostly waits for input.
    pub fn bottleneck(&self) -> Option<&str> {
        self.busiest().map(|(_, step)| step)
    }

    fn busiest(&self) -> Option<(usize, &str)> {
        let shares = self.0.iter().map(|task| share(task, busy(task))).enumerate();
        let (place, _) =
            shares.filter(|it| it.1 >= BUSY_SHARE).max_by(|a, b| a.1.total_cmp(&b.1))?;
        self.0[place].busy.iter().max_by_key(|(_, time)| *time).map(|(step, _)| (place, &**step))
    }

    fn row(&self, place: usize) -> [String; 8] {
        let task = &self.0[place];
        let percent = |time| format!("{:.0}%", share(task, time) * 100.0);
        let steps = task.busy.iter().map(|(step, time)| format!("{step} {}", percent(*time)));
        let mut steps = Vec::from_iter(steps).join(" > ");
        if let Some((_, step)) = self.busiest().filter(|it| it.0 == place) {
            steps += &format!("  <- bottleneck: {step}");
        }
        let feeds = Vec::from_iter(task.feeds.iter().map(usize::to_string)).join(",");
        [
            format!("{}.{}", task.stage, task.index),
            if feeds.is_empty() { "-".to_owned() } else { feeds },
            percent(busy(task)),
            percent(task.held_back),
            task.queued.to_string(),
            ByteSize(task.state_bytes).to_string(),
            show(task.watermark),
            steps,
        ]
    }
}

impl fmt::Display for Graph {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let head = ["task", "feeds", "busy", "held back", "queued", "state", "watermark", "steps"];
        let mut rows = vec![head.map(str::to_owned)];
        rows.extend((0..self.0.len()).map(|place| self.row(place)));
        let width = |column: usize| rows.iter().map(|row| row[column].len()).max().unwrap_or(0);
        for [cells @ .., steps] in &rows {
            for (column, cell) in cells.iter().enumerate() {
                write!(out, "{cell:0$}  ", width(column))?;
            }
            writeln!(out, "{steps}")?;
        }
        match self.bottleneck() {
            Some(_) => Ok(()),
            None => writeln!(out, "No task is busy. The job waits for its input."),
        }
    }
}
