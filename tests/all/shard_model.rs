//! Random mixes of downloads, retries and exports that are killed, stopped, or paused and taken
//! over, at any fail point and any request to their bucket.

mod cases;
mod damage;
mod script;
mod world;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use blobflow::export::OutputFormat;
use blobflow::prelude::*;
use fastrand::Rng;

use self::script::{Fate, POINTS, Script};
use self::world::{FORMATS, Place, Rig, Task, World};
use crate::download::names_in;
use crate::recovery::seeds;

/// Runs `test` for each seed, a few at a time. `BLOBFLOW_SEED` picks one.
async fn for_each_seed<F: Future<Output = ()> + Send + 'static>(test: fn(Arc<Rig>, u64) -> F) {
    let only = std::env::var("BLOBFLOW_SEED").map(|seed| seed.parse::<u64>().unwrap());
    let all = only.map_or(seeds(), |seed| seed..seed + 1);
    let next = AtomicU64::new(all.start);
    let worker = async |()| {
        let rig = Rig::new().await;
        while let seed = next.fetch_add(1, SeqCst)
            && seed < all.end
        {
            let ending = tokio::spawn(test(rig.clone(), seed)).await;
            assert!(ending.is_ok(), "BLOBFLOW_SEED={seed} failed");
        }
    };
    futures::future::join_all([(); 4].map(worker)).await;
}

struct Model {
    world: World,
    random: Rng,
    rows: usize,
    /// Whether a retry was cut short. The next one may then only finish it.
    may_be_retrying: bool,
    /// The shards that have been seen.
    shards: BTreeMap<String, Vec<u8>>,
}

impl Model {
    /// The next run may find more rows, and links that have begun to work.
    fn task(&mut self) -> Task {
        self.rows = self.world.offer(self.rows + self.random.usize(..4));
        if self.random.u8(..4) == 0 {
            self.world.revive();
        }
        let (retries, tasks) = (self.random.bool(), 1 + usize::from(self.random.u8(..4) == 0));
        Task { retries, tasks, ..Task::default() }
    }

    fn script(&mut self, fate: Fate) -> Arc<Script> {
        let (point, nth) = match self.random.bool() || self.world.place == Place::Folder {
            true => (POINTS[self.random.usize(..POINTS.len())], self.random.usize(..3)),
            false if self.random.bool() => ("", self.random.usize(..90)),
            false => (
                ["PUT out", "GET out", "HEAD out", "DELETE out"][self.random.usize(..4)],
                self.random.usize(..8),
            ),
        };
        Script::new(point, nth, fate)
    }

    async fn step(&mut self) {
        let (is_whole, task) = (self.random.bool(), self.task());
        let fates = [Fate::Kill, Fate::Stop, Fate::Pause { is_whole }, Fate::Pause { is_whole }];
        let fate = fates[self.random.usize(..4)].clone();
        let (is_paused, old) = (matches!(fate, Fate::Pause { .. }), self.script(fate));
        let (run, rows) = (self.world.spawn(task, &old), self.rows);
        let is_taken_over = is_paused
            && old.is_struck_before_its_end().await
            && old.wake_after(self.take_over(&old)).await;
        old.wake();
        let ending = run.await.unwrap();
        let lost_its_list =
            rows < self.rows && ending.as_ref().is_err_and(|it| it.contains("has changed since"));
        let may_fail = is_taken_over || lost_its_list || old.was_killed();
        assert!(ending.is_ok() || may_fail, "{old:?}: {ending:?}");
        println!("{old:?}, {task:?}: {ending:?}");
        // A run that was taken over may finish, and that ends no retry of a newer one.
        let newer_is_retrying = is_taken_over && self.may_be_retrying;
        self.note(task, &ending);
        self.may_be_retrying |= newer_is_retrying;
    }

    /// Whatever the `old` run does when it wakes, the newer ones must not notice.
    async fn take_over(&mut self, old: &Arc<Script>) -> bool {
        let is_older = old.has_claimed();
        for _ in 0..self.random.usize(1..3) {
            let fate = if self.random.bool() { Fate::Stop } else { Fate::Wake(old.clone()) };
            let (task, new) = (self.task(), self.script(fate));
            let ending = self.world.spawn(task, &new).await.unwrap();
            println!("beside {old:?}: {new:?}, {task:?}: {ending:?}");
            match self.world.place {
                Place::Folder => {
                    assert!(ending.clone().unwrap_err().contains("another run of this job"))
                }
                // A run that had not claimed the job yet is the newer one when it wakes.
                _ if !is_older && old.is_awake() => {}
                _ => assert!(ending.is_ok(), "{old:?}, {new:?}: {ending:?}"),
            }
            self.note(task, &ending);
        }
        self.world.place != Place::Folder
    }

    fn note(&mut self, task: Task, ending: &Result<Outcome, String>) {
        self.may_be_retrying =
            (self.may_be_retrying || task.retries) && *ending != Ok(Outcome::Finished);
        if self.world.format != OutputFormat::WebDataset {
            return;
        }
        let out = self.world.output();
        for name in names_in(&out, ".tar") {
            let bytes = std::fs::read(out.join(&name)).unwrap();
            assert!(*self.shards.entry(name).or_insert(bytes.clone()) == bytes, "a shard changed");
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn seeded_kills_stops_and_takeovers_leave_each_row_once() {
    for_each_seed(|rig, seed| async move {
        let mut random = Rng::with_seed(seed);
        let place = [Place::Folder, Place::Bucket, Place::Bucket, Place::FolderWithStateInBucket];
        let mut world = World::new(rig, place[seed as usize % 4], FORMATS[random.usize(..4)]);
        (world.is_export, world.has_key) = (random.u8(..5) == 0, random.u8(..4) == 0);
        let shards = BTreeMap::new();
        let mut model = Model { world, random, rows: 4, may_be_retrying: false, shards };
        for _ in 0..model.random.usize(1..3) {
            model.step().await;
        }
        model.world.revive();
        for _ in 0..1 + usize::from(model.may_be_retrying && !model.world.is_export) {
            let last = Task { retries: true, is_hurried: true, ..Task::default() };
            let ending = model.world.run(last).await;
            assert_eq!(ending, Ok(Outcome::Finished));
            model.note(last, &ending);
        }
        model.world.assert_complete(model.rows, true);
    })
    .await;
}
