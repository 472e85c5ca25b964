//! The shapes that a graph can take, and those that it cannot.

use std::sync::{Mutex, mpsc};
use std::time::Duration;

use blobflow_runtime::{Job, JobError, Keys, Route, TaskError};

use crate::support::*;

#[tokio::test]
async fn chained_functions_keep_the_order() {
    let rig = Rig::new();
    let (job, table) = (rig.job(), rig.table());
    job.source("numbers", rig.numbers(0..25))
        .filter(|n| n % 12 == 0)
        .flat_map(|n| [n, n + 1])
        .map(|n| n.to_string())
        .sink("rows", table.clone());
    rig.finish(job).await;
    assert_eq!(table.contents().rows, ["0", "1", "12", "13", "24", "25"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_fork_can_rejoin_at_the_wider_parallelism() {
    let rig = Rig::new();
    let (job, table) = (rig.builder().channel_capacity(1).build(), rig.table());
    let (left, right) = job.source("numbers", rig.numbers(0..300)).fork();
    let both = left.union(right.route("deal", Deal::default(), 3).map(|n| n + 300));
    assert_eq!(both.parallelism(), 3);
    both.sink("rows", table.clone());
    rig.finish(job).await;
    assert_eq!(table.sorted(), all(0..600));
    let contents = table.contents();
    assert_eq!(contents.writers.len(), 3);
    assert!(contents.rows.iter().filter(|n| **n < 300).is_sorted());
}

#[tokio::test(flavor = "multi_thread")]
async fn keyed_state_follows_its_key_to_any_parallelism() {
    let rig = Rig::new();
    let (totals, thirds) = (rig.table(), rig.table());
    let job = |tasks| {
        let job = rig.job();
        let (left, right) = job.source("numbers", rig.numbers(0..600)).fork();
        let count = |count: &mut u64, _| *count += 1;
        left.key_by(tasks, |n| n % 50).fold("count", count).sink("totals", totals.clone());
        // Emits every third record of a key, and frees the key then.
        let third = |seen: &mut Option<u8>, n| {
            *seen = Some(seen.unwrap_or(0) + 1).filter(|seen| *seen < 3);
            seen.is_none().then_some(n)
        };
        right.key_by(tasks, |n| n % 50).process("third", third).sink("thirds", thirds.clone());
        job
    };
    for (tasks, records) in [(3, 110), (1, 220), (5, 330)] {
        rig.allow(records);
        let handle = start(job(tasks)).await;
        until_count(&handle, "numbers.records", 110).await;
        rig.stop(handle).await;
        assert_eq!(totals.sorted(), []);
    }
    rig.allow_all();
    for tasks in [2, 4] {
        rig.finish(job(tasks)).await;
        assert_eq!(totals.sorted(), (0..50).map(|key| (key, 12)).collect::<Vec<_>>());
        assert_eq!(thirds.sorted(), (0..600).filter(|n| n / 50 % 3 == 2).collect::<Vec<_>>());
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_sender_works_on_while_its_receiver_computes() {
    let rig = Rig::new();
    let job = rig.builder().channel_capacity(100).build();
    let (sent, seen) = mpsc::channel();
    let seen = Mutex::new(seen);
    job.source("numbers", rig.numbers(0..3 * BATCH))
        .map(move |n| sent.send(n).map(|()| n).unwrap())
        .route("deal", Deal::default(), 1)
        // Holds its thread at the first record, until the sender has read the last.
        .filter(|n| *n == 0)
        .for_each(move |_| {
            let seen = seen.lock().unwrap();
            while seen.recv_timeout(Duration::from_secs(20)).unwrap() < 3 * BATCH - 1 {}
        });
    rig.allow(0);
    let handle = start(job).await;
    checkpoint(&handle).await;
    rig.allow_all();
    rig.end(handle).await.unwrap();
}

async fn assert_invalid(rig: &Rig, job: Job, part: &str) {
    let error = refusal(job).await;
    assert!(matches!(&error, JobError::Invalid(why) if why.contains(part)), "{error}");
    assert_eq!(names_in(&rig.path("spill")), [""; 0]);
}

#[tokio::test]
async fn a_mistake_in_the_graph_is_refused_with_its_cause() {
    let rig = Rig::new();
    assert_invalid(&rig, rig.job(), "no source").await;

    for name in ["", "a b", "../up", "a.b", "é"] {
        let job = rig.job();
        job.source(name, rig.numbers(0..1)).for_each(drop);
        assert_invalid(&rig, job, &format!("{name:?}")).await;
        let job = rig.copy(rig.builder().name(name), 1, &rig.table());
        assert_invalid(&rig, job, &format!("{name:?}")).await;
    }

    let job = rig.job();
    job.source("twin", rig.numbers(0..1)).sink("twin", rig.table());
    assert_invalid(&rig, job, "two nodes are named `twin`").await;

    let job = rig.job();
    job.source("numbers", rig.numbers(0..1)).route("deal", Deal::default(), 0).for_each(drop);
    assert_invalid(&rig, job, "at least 1").await;

    let job = rig.job();
    job.source("numbers", rig.numbers(0..1)).fork().0.for_each(drop);
    assert_invalid(&rig, job, "after `numbers` needs a sink").await;

    let (one, other) = (rig.job(), rig.job());
    one.source("a", rig.numbers(0..1)).union(other.source("b", rig.numbers(0..1))).for_each(drop);
    assert_invalid(&rig, one, "two jobs").await;
    assert_invalid(&rig, other, "another job").await;
}

/// Deals in turn, whatever the record.
#[derive(Clone, Default)]
struct InTurn(usize);

impl Route<u64> for InTurn {
    fn route(&mut self, _: usize, records: Vec<u64>, to: &mut [Vec<u64>]) -> Result<(), TaskError> {
        for record in records {
            self.0 += 1;
            to[self.0 % to.len()].push(record);
        }
        Ok(())
    }

    fn keys(&self) -> Keys {
        Keys::None
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn keeping_the_order_narrows_every_earlier_route_that_uses_no_key() {
    let rig = Rig::new();
    let (job, table) = (rig.job(), rig.table());
    job.source("numbers", rig.numbers(0..300))
        .route("first", InTurn::default(), 3)
        .map(|n| n)
        .route("second", InTurn::default(), 2)
        .keep_order()
        .sink("rows", table.clone());
    rig.finish(job).await;
    assert_eq!(table.contents().rows, Vec::from_iter(0..300));
}
