//! `Iter`, `map_async`, keyed state, a user's own operator, and `Fetch`.

use std::collections::BTreeMap;
use std::future::pending;

use blobflow::prelude::*;

use super::origin::{Answer, bodies, url};
use super::pause::{Output, Pause};
use super::site::{Site, column, rows, run_to_end, stop};
use crate::support::{Row, batch, text, until};

/// The size of `Iter`'s first batch.
pub const SENT: u64 = 4096;
const END: u64 = 4100;
/// While the fixture is written, calls for the numbers from here on never return.
const STUCK: u64 = 4090;

/// Emits how many records it has seen in all runs.
#[derive(Default)]
struct Count(u64);

#[async_trait]
impl Operator for Count {
    type In = u64;
    type Out = u64;

    async fn open(&mut self, _: &TaskContext, saved: &Saved) -> Result<(), TaskError> {
        self.0 = saved.share::<u64>()?.into_iter().sum();
        Ok(())
    }

    async fn process(&mut self, records: Vec<u64>) -> Result<Vec<u64>, TaskError> {
        self.0 += records.len() as u64;
        Ok(vec![self.0])
    }

    fn save(&mut self, snapshot: &mut Snapshot) -> Result<(), TaskError> {
        Ok(snapshot.put(&self.0)?)
    }
}

struct Outputs {
    ordered: Output<u64>,
    unordered: Output<u64>,
    sums: Output<(String, (u64, i64))>,
    firsts: Output<u64>,
    counts: Output<u64>,
    fetched: Output<Row>,
}

fn key(number: &u64) -> String {
    format!("key {}", number % 7)
}

/// The numbers below `END`. The first run gets only those below `SENT`.
pub fn numbers(job: &Job, name: &str, is_first_run: bool) -> Stream<u64> {
    match is_first_run {
        true => job.source(name, Pause::default().after(1, Iter::new(0..END))),
        false => job.source(name, Iter::new(0..END)),
    }
}

fn pipeline(site: &Site, job: &Job, is_first_run: bool) -> Outputs {
    let numbers = |name| numbers(job, name, is_first_run);
    let call = move |number| async move {
        if is_first_run && number >= STUCK { pending().await } else { Ok(number) }
    };
    let tasks = if is_first_run { 2 } else { 3 };
    let sums = numbers("to-sum").key_by(tasks, key).fold("sums", |(count, sum), number| {
        (*count, *sum) = (*count + 1, *sum - number as i64);
    });
    let firsts = numbers("to-see").key_by(tasks, |number| number / 1025);
    let firsts = firsts.process("seen", |seen: &mut Option<()>, number| {
        seen.replace(()).is_none().then_some(number / 1025)
    });
    let urls = batch([("id", text(0..5)), ("url", text((0..5).map(url)))]);
    let fetch = Fetch::new(site.fetcher()).column("url", "blob");
    let fetched = job.source("urls", Iter::new([urls])).apply("fetch", move || fetch.operator());
    Outputs {
        ordered: Output::of(numbers("to-order").map_async("ordered", 4, call)),
        unordered: Output::of(numbers("to-mix").map_async_unordered("unordered", 4, call)),
        sums: Output::of(sums),
        firsts: Output::of(firsts),
        counts: Output::of(numbers("to-count").apply("count", Count::default)),
        fetched: Output::of(rows(fetched)),
    }
}

pub async fn write(site: &Site) {
    site.origin.answer([1, 3], Answer::Never);
    let job = site.job(site.path("state")).build();
    let outputs = pipeline(site, &job, true);
    let job = job.start().await.unwrap();
    outputs.ordered.reaches(STUCK as usize).await;
    outputs.unordered.reaches(STUCK as usize).await;
    outputs.firsts.reaches(4).await;
    outputs.counts.reaches(1).await;
    outputs.fetched.reaches(3).await;
    until(&job, "sums.records", SENT).await;
    stop(job).await;
}

pub async fn resume(site: &Site) {
    let job = site.job(site.path("state")).build();
    let outputs = pipeline(site, &job, false);
    run_to_end(job).await;

    assert_eq!(outputs.ordered.records(), Vec::from_iter(STUCK..END));
    assert_eq!(outputs.unordered.sorted(), Vec::from_iter(STUCK..END));
    let mut sums = BTreeMap::<_, (u64, i64)>::new();
    for number in 0..END {
        let (count, sum) = sums.entry(key(&number)).or_default();
        (*count, *sum) = (*count + 1, *sum - number as i64);
    }
    assert_eq!(outputs.sums.sorted(), Vec::from_iter(sums));
    assert_eq!(outputs.firsts.records(), [0; 0], "the first run saw every key");
    assert_eq!(outputs.counts.records(), [END]);
    assert_eq!(column(&outputs.fetched.by_id(), "blob"), bodies([1, 3]));
}
