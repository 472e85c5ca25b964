//! Random faults, stops and rescaling of a job with splits and timers. `BLOBFLOW_SEEDS` says how
//! many jobs.

use std::time::{Duration, UNIX_EPOCH};

use blobflow_runtime::{Clock, JobHandle, Outcome};
use blobflow_timers::KeyedTimers;
use fastrand::Rng;
use futures::{FutureExt, StreamExt, stream};
use tokio::sync::watch;

use crate::support::*;

pub const POINTS: [&str; 12] = [
    "sink.open",
    "writer.open",
    "writer.write",
    "sink.save",
    "writer.seal",
    "checkpoint.before_save",
    "checkpoint.before_publish",
    "checkpoint.after_save",
    "sink.commit",
    "sink.applied",
    "commit.after",
    "commit.after_record",
];
const KEYS: u64 = 5;
/// How long a key holds its records before its timer releases them.
const HOLD: Duration = Duration::from_secs(10);

type Record = (u32, u64);

struct World {
    rig: Rig,
    random: Rng,
    clock: Clock,
    log: watch::Sender<Log>,
    reader: Reader,
    table: Table<Record>,
}

impl World {
    fn new(seed: u64) -> Self {
        let (rig, (log, receiver)) = (Rig::new(), watch::channel(Log::default()));
        let (random, clock) = (Rng::with_seed(seed), Clock::manual(UNIX_EPOCH));
        Self { table: rig.table(), reader: Reader::new(receiver), rig, random, clock, log }
    }

    /// A key sets a timer only for its first record, so a lost timer loses records.
    async fn start(&mut self) -> JobHandle {
        let interval = *self.random.choice(&[Duration::from_millis(1), NEVER, NEVER]).unwrap();
        let job = (self.rig.builder().clock(self.clock.clone()).checkpoint_every(interval))
            .channel_capacity(self.random.usize(1..4))
            .restart(restarts(self.random.u32(..2)))
            .build();
        job.parallel_source("log", self.random.usize(1..4), || self.reader.clone())
            .key_by(self.random.usize(1..4), |record| (u64::from(record.0) + record.1) % KEYS)
            .process_with_timers::<Vec<Record>, _>(
                "hold",
                |key, record| {
                    if key.state().is_none() {
                        key.set_timer(key.now() + HOLD);
                    }
                    key.state().get_or_insert_default().push(record);
                },
                |key, at| {
                    assert!(at <= key.now(), "a timer fired early");
                    let held = key.state().take().expect("a timer fires once");
                    held.into_iter().for_each(|record| key.emit(record));
                },
            )
            .sink("rows", self.table.clone());
        start(job).await
    }

    async fn disturbed_run(&mut self) {
        let point = self.random.choice(POINTS).unwrap();
        self.rig.faults.fail_nth(point, self.random.u64(1..5));
        let job = self.start().await;
        for _ in 0..self.random.u8(2..8) {
            match self.random.u8(..4) {
                0 => drop(within(job.checkpoint()).await),
                1 => self.clock.advance(Duration::from_secs(self.random.u64(1..15))),
                _ => {
                    let (split, more) = (self.random.u32(..5), self.random.u64(1..5));
                    self.log.send_modify(|log| *log.lengths.entry(split).or_default() += more);
                }
            }
            for _ in 0..self.random.u8(..8) {
                tokio::task::yield_now().await;
            }
        }
        match self.random.bool() {
            true => job.stop(),
            false => job.cancel(),
        }
        if let Err(error) = self.rig.end(job).await {
            assert!(error.to_string().contains("injected fault"), "{error}");
        }
        self.rig.repair(point);
        let rows = self.table.sorted();
        assert!(rows.is_sorted_by(|one, next| one < next), "a record is repeated: {rows:?}");
    }

    async fn run(mut self) {
        for _ in 0..3 {
            self.disturbed_run().await;
        }
        // Only the clock releases records here. The end of input would fire every timer.
        let (job, expected) = (self.start().await, self.log.borrow().records());
        within(async {
            while self.table.sorted().len() < expected.len() {
                self.clock.advance(HOLD);
                checkpoint(&job).await;
            }
        })
        .await;
        self.log.send_modify(|log| log.is_closed = true);
        assert_eq!(self.rig.end(job).await.unwrap(), Outcome::Finished);
        assert_eq!(self.table.sorted(), expected);
        assert_eq!(*self.reader.acknowledged.lock().unwrap(), self.log.borrow().lengths);
    }
}

pub async fn for_each_seed<Run: Future<Output = ()> + Send + 'static>(run: impl Fn(u64) -> Run) {
    let seeds = std::env::var("BLOBFLOW_SEEDS").map_or(24, |count| count.parse().unwrap());
    let run = |seed| {
        let ended = tokio::spawn(run(seed));
        ended.map(move |ended| ended.unwrap_or_else(|_| panic!("seed {seed} failed")))
    };
    assert_eq!(stream::iter(0..seeds).map(run).buffer_unordered(4).count().await as u64, seeds);
}

#[tokio::test(flavor = "multi_thread")]
async fn each_record_passes_splits_and_timers_once_through_any_faults() {
    for_each_seed(|seed| World::new(seed).run()).await;
}
