//! What keyed state costs in a checkpoint, and that it comes back whole.

use std::collections::BTreeMap;
use std::fs;
use std::hash::{Hash, Hasher};
use std::sync::Arc;
use std::time::UNIX_EPOCH;

use blobflow_disk::OnDisk;
use blobflow_runtime::{Clock, Job, JobBuilder, JobHandle, Migrate, State, Versioned};
use blobflow_timers::KeyedTimers;
use fastrand::Rng;
use serde::{Deserialize, Serialize};

use crate::support::*;

const VALUE: usize = 1000;

/// Record `n` sets each of its keys to `VALUE` bytes that name it, or removes the key. The rows are
/// what each change found.
struct Map {
    rig: Rig,
    rows: Table<(u64, u64, Option<u64>)>,
    changes: Arc<dyn Fn(u64) -> Vec<(u64, bool)> + Send + Sync>,
    sent: u64,
}

impl Map {
    fn new(changes: impl Fn(u64) -> Vec<(u64, bool)> + Send + Sync + 'static) -> Self {
        let rig = Rig::new();
        rig.allow(0);
        Self { rows: rig.table(), rig, changes: Arc::new(changes), sent: 0 }
    }

    /// Record 0 sets 4,000 keys, and each later one 1% of them.
    fn of_slow_change() -> Self {
        let keys = |n| if n == 0 { 0..4000 } else { n * 40 % 4000..n * 40 % 4000 + 40 };
        Self::new(move |n| keys(n).map(|key| (key, true)).collect())
    }

    fn in_bucket(&self, bucket: &Bucket) -> JobBuilder {
        Job::builder(bucket.dir()).spill_root(self.rig.path("spill")).checkpoint_every(NEVER)
    }

    async fn start(&self, job: JobBuilder, tasks: usize) -> JobHandle {
        self.start_with_keys(job, tasks, |key| key).await
    }

    async fn start_with_keys<K: State + Hash + Eq>(
        &self,
        job: JobBuilder,
        tasks: usize,
        wrap: fn(u64) -> K,
    ) -> JobHandle {
        let (job, changes) = (job.build(), self.changes.clone());
        job.source("numbers", self.rig.numbers(0..u64::MAX))
            .flat_map(move |n| changes(n).into_iter().map(move |(key, sets)| (n, key, sets)))
            .key_by(tasks, move |change| wrap(change.1))
            .process("map", |value: &mut Option<(u64, String)>, (n, key, sets)| {
                let found = std::mem::replace(value, sets.then(|| (n, "x".repeat(VALUE))));
                Some((n, key, found.map(|it| it.0)))
            })
            .sink("rows", self.rows.clone());
        start(job).await
    }

    /// Sends more records, takes one checkpoint after them, and checks every row so far.
    async fn send(&mut self, job: &JobHandle, records: u64) -> usize {
        let before = job.metrics().counter("numbers.records").get();
        self.sent += records;
        self.rig.allow(self.sent);
        until_count(job, "numbers.records", before + records).await;
        checkpoint(job).await;
        let (mut model, mut expected) = (BTreeMap::new(), Vec::new());
        for n in 0..self.sent {
            for (key, sets) in (self.changes)(n) {
                expected.push((
                    n,
                    key,
                    if sets { model.insert(key, n) } else { model.remove(&key) },
                ));
            }
        }
        assert!(self.rows.sorted() == sorted(expected), "a change found the wrong value");
        model.len()
    }
}

#[tokio::test]
async fn a_checkpoint_costs_what_has_changed_and_a_task_reads_only_its_own_keys() {
    let (mut map, bucket, whole) = (Map::of_slow_change(), Bucket::default(), 4000 * VALUE);
    let job = map.start(map.in_bucket(&bucket), 4).await;
    map.send(&job, 1).await;
    assert!(bucket.traffic().1 > whole);
    map.send(&job, 1).await;
    assert!(bucket.traffic().1 < whole / 50);
    map.rig.cancel(job).await;

    // Each task reads one file twice, to see that keys hash as they did.
    let job = map.start(map.in_bucket(&bucket), 4).await;
    map.send(&job, 1).await;
    let (read, written) = bucket.traffic();
    assert!(read < whole * 21 / 10 && written < whole / 20, "{read} {written}");
    map.rig.cancel(job).await;

    let job = map.start(map.in_bucket(&bucket), 3).await;
    map.send(&job, 100).await;
    assert!(bucket.size() < whole * 12 / 10, "{}", bucket.size());
    map.rig.stop(job).await;
}

#[tokio::test]
async fn a_long_run_keeps_its_keys_and_a_bounded_folder_through_kills_and_any_backend() {
    for seed in 0..4 {
        let mut map = Map::new(move |n| {
            let mut random = Rng::with_seed(seed << 32 | n);
            // The state grows and then shrinks.
            let share = if n < 60 { 9 } else { 1 };
            (0..120).map(|_| (random.u64(..1500), random.u8(..10) < share)).collect()
        });
        let (mut random, bucket, mut keys) = (Rng::with_seed(seed), Bucket::default(), 0);
        for run in 0..6 {
            let job = match (seed + run / 2) % 4 {
                0 => map.in_bucket(&bucket).keyed_state(OnDisk::new().cached_keys(100)),
                1 => map.in_bucket(&bucket).keyed_state(FewKeys(random.usize(..1000))),
                _ => map.in_bucket(&bucket),
            };
            let job = map.start(job, [1, 2][random.usize(..4) / 3]).await;
            for _ in 0..10 {
                keys = map.send(&job, 2).await;
                assert!(bucket.size() < 4 * 1500 * VALUE, "seed {seed}: {}", bucket.size());
            }
            map.rig.cancel(job).await;
        }
        assert!(bucket.size() < 4 * keys * VALUE + (1 << 20), "seed {seed}: {}", bucket.size());
    }
}

#[tokio::test]
async fn many_short_runs_keep_a_bounded_folder() {
    let (mut map, bucket) = (Map::of_slow_change(), Bucket::default());
    for _ in 0..20 {
        let job = map.start(map.in_bucket(&bucket), 1).await;
        map.send(&job, 20).await;
        map.rig.cancel(job).await;
        assert!(bucket.size() < 3 * 4000 * VALUE, "{}", bucket.size());
    }
}

#[tokio::test]
async fn a_damaged_or_missing_file_of_keys_is_an_error() {
    let mut map = Map::of_slow_change();
    let job = map.start(map.rig.builder(), 1).await;
    map.send(&job, 1).await;
    map.rig.stop(job).await;
    let name =
        names_in(&map.rig.path("state")).into_iter().find(|it| it.starts_with("keys-")).unwrap();
    let path = map.rig.path("state").join(&name);
    let mut bytes = fs::read(&path).unwrap();
    bytes[500] ^= 1;
    fs::write(&path, bytes).unwrap();
    for reason in ["its CRC is wrong", "it is gone"] {
        let (_, cause) = task_failure(map.rig.end(map.start(map.rig.builder(), 1).await).await);
        assert!(cause.contains(&name) && cause.contains(reason), "{cause}");
        let _ = fs::remove_file(&path);
    }
}

#[tokio::test]
async fn keys_are_found_by_a_build_that_hashes_them_in_another_way() {
    #[derive(PartialEq, Eq, Serialize, Deserialize)]
    struct Rehashed(u64);
    impl Hash for Rehashed {
        fn hash<H: Hasher>(&self, hasher: &mut H) {
            (self.0, "salt").hash(hasher);
        }
    }

    let mut map = Map::of_slow_change();
    let job = map.start(map.rig.builder(), 4).await;
    map.send(&job, 1).await;
    map.rig.stop(job).await;
    for _ in 0..2 {
        let job = map.start_with_keys(map.rig.builder(), 4, Rehashed).await;
        map.send(&job, 50).await;
        map.rig.stop(job).await;
    }
}

#[tokio::test]
async fn a_migration_runs_once_for_each_key() {
    #[derive(Default, Serialize, Deserialize)]
    struct Text<const MIGRATES: bool>(String);
    impl<const MIGRATES: bool> Migrate for Text<MIGRATES> {
        const VERSION: u32 = 1;
        type Previous = String;

        fn migrate(text: String) -> Self {
            assert!(MIGRATES, "a value was migrated again");
            Self(text)
        }
    }

    async fn run<S: State>(rig: &Rig, new: fn() -> S) {
        let job = rig.job();
        let keep = move |state: &mut Option<S>, _| state.replace(new()).map(drop);
        job.source("numbers", rig.numbers(0..400))
            .key_by(1, |n| *n)
            .process("text", keep)
            .for_each(drop);
        rig.finish(job).await;
    }

    let rig = Rig::new();
    run(&rig, || "x".repeat(VALUE)).await;
    run(&rig, Versioned::<Text<true>>::default).await;
    run(&rig, Versioned::<Text<false>>::default).await;
}

#[tokio::test]
async fn folds_and_deadlines_on_disk_reach_every_key() {
    const KEYS: u64 = 20_000;
    let (rig, clock) = (Rig::new(), Clock::manual(UNIX_EPOCH));
    let (sums, windows) = (rig.table(), rig.table());
    let job =
        rig.builder().clock(clock.clone()).keyed_state(OnDisk::new().cached_keys(17_000)).build();
    let keys = job.source("numbers", rig.numbers(0..3)).flat_map(|_| 0..KEYS);
    let (one, other) = keys.fork();
    one.key_by(1, |n| *n).fold("sum", |sum: &mut u64, n| *sum += n).sink("sums", sums.clone());
    (other.key_by(1, |n| *n).tumbling_window("count", secs(1), |count: &mut u64, _| *count += 1))
        .map(|window| (window.key, window.value))
        .sink("windows", windows.clone());
    rig.allow(1);
    let handle = start(job).await;
    until_count(&handle, "count.records", KEYS).await;
    rig.allow(2);
    until_count(&handle, "count.records", 2 * KEYS).await;
    checkpoint(&handle).await;
    clock.advance(secs(1));
    until_rows(&handle, &windows, KEYS as usize).await;
    assert!(windows.sorted() == Vec::from_iter((0..KEYS).map(|key| (key, 2))));
    rig.allow_all();
    rig.end(handle).await.unwrap();
    assert!(sums.sorted() == Vec::from_iter((0..KEYS).map(|key| (key, 3 * key))));
}

#[tokio::test]
async fn a_key_too_long_for_the_disk_fails_the_job_with_a_remedy() {
    let rig = Rig::new();
    let job = rig.builder().keyed_state(OnDisk::new().cached_keys(0)).build();
    let keyed = job.source("numbers", rig.numbers(0..20)).key_by(1, |_| "k".repeat(70_000));
    keyed.fold("sum", |sum: &mut u64, n| *sum += n).for_each(drop);
    assert!(task_failure(rig.run(job).await).1.contains("too long for the disk; use its hash"));
}
