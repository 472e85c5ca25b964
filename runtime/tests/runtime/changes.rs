//! A job's nodes and their state types change between runs.

use blobflow_runtime::{Job, JobError, Migrate, State, StateError, Stream, Versioned};
use blobflow_timers::KeyedTimers;
use serde::{Deserialize, Serialize};

use crate::support::*;

fn copy_through(
    rig: &Rig,
    job: Job,
    records: u64,
    nodes: impl FnOnce(Stream<u64>) -> Stream<u64>,
) -> Job {
    nodes(job.source("numbers", rig.numbers(0..records))).for_each(drop);
    job
}

#[track_caller]
fn assert_unknown(error: JobError, node: &str) {
    assert!(error.to_string().contains("`JobBuilder::drop_state`"), "{error}");
    assert!(matches!(error, JobError::State(StateError::UnknownNode(name)) if name == node));
}

#[tokio::test]
async fn nodes_that_hold_nothing_can_be_removed() {
    let rig = Rig::new();
    let job = copy_through(&rig, rig.job(), 20, |numbers| {
        numbers
            .map_async("async", 2, async |n| Ok(n))
            .map_blocking("blocking", 2, Ok)
            .key_by(2, |n| n % 2)
            .process("keyed", |_: &mut Option<u64>, n| Some(n))
            .key_by(2, |n| n % 2)
            .tumbling_window("window", NEVER, |sum: &mut u64, n| *sum += n)
            .map(|window| window.value)
    });
    rig.finish(job).await;
    rig.finish(copy_through(&rig, rig.job(), 30, |numbers| numbers)).await;
}

#[tokio::test]
async fn a_node_with_state_goes_only_when_its_state_is_dropped() {
    let rig = Rig::new();
    let remember = |numbers: Stream<u64>| {
        numbers.key_by(2, |n| n % 2).process("last", |last: &mut Option<u64>, n| last.replace(n))
    };
    rig.finish(copy_through(&rig, rig.job(), 20, remember)).await;
    assert_unknown(refusal(copy_through(&rig, rig.job(), 30, |it| it)).await, "last");
    let dropping = |node| rig.builder().drop_state(node).build();
    assert_unknown(refusal(copy_through(&rig, dropping("other"), 30, |it| it)).await, "last");
    let still_there = refusal(copy_through(&rig, dropping("last"), 30, remember)).await;
    assert!(still_there.to_string().contains("still has"), "{still_there}");

    rig.finish(copy_through(&rig, dropping("last"), 30, |it| it)).await;
    rig.finish(copy_through(&rig, rig.job(), 40, |it| it)).await;
}

#[tokio::test]
async fn a_sink_cannot_be_removed_until_its_output_is_committed() {
    let (rig, database) = (Rig::new(), Database::default());
    let with_sink = || {
        let job = rig.job();
        job.source("numbers", rig.numbers(0..20)).sink("rows", database.clone());
        job
    };
    rig.faults.fail_nth("checkpoint.after_save", 1);
    rig.run(with_sink()).await.unwrap_err();
    assert_unknown(refusal(copy_through(&rig, rig.job(), 20, |it| it)).await, "rows");

    // The run commits what was sealed, and fails before it stores another checkpoint.
    rig.faults.fail_nth("checkpoint.before_save", 1);
    rig.run(with_sink()).await.unwrap_err();
    assert_eq!(database.rows(), all(0..20));
    rig.finish(copy_through(&rig, rig.job(), 20, |it| it)).await;
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct First {
    count: u64,
    sum: i64,
}

impl Migrate for First {
    const VERSION: u32 = 1;
    type Previous = u64;

    fn migrate(count: u64) -> Self {
        Self { count, sum: -1 }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Second(String);

impl Migrate for Second {
    const VERSION: u32 = 2;
    type Previous = Versioned<First>;

    fn migrate(first: Versioned<First>) -> Self {
        Self(format!("{} {}", first.count, first.sum))
    }
}

/// Runs the job over ten more records, and gives the state of key 0 after its last record.
async fn run_with<S: State + Clone + Default>(
    rig: &Rig,
    run: u64,
    update: fn(&mut S),
) -> Result<S, String> {
    let (job, (report, reports)) = (rig.job(), std::sync::mpsc::channel());
    job.source("numbers", rig.numbers(0..10 * run))
        .key_by(run as usize, |n| n % 2)
        .process("state", move |state: &mut Option<S>, n| {
            update(state.get_or_insert_default());
            state.clone().filter(|_| n % 2 == 0)
        })
        .for_each(move |state| report.send(state).unwrap());
    rig.run(job).await.map_err(|error| error.to_string())?;
    Ok(reports.try_iter().last().unwrap())
}

#[tokio::test]
async fn state_with_no_version_is_migrated_through_each_later_one() {
    let rig = Rig::new();
    assert_eq!(run_with::<u64>(&rig, 1, |count| *count += 1).await, Ok(5));
    let first = async |run| run_with::<Versioned<First>>(&rig, run, |it| it.count += 1).await;
    assert_eq!(first(2).await.unwrap().0, First { count: 10, sum: -1 });
    assert_eq!(first(3).await.unwrap().0, First { count: 15, sum: -1 });
    let second = async |run| run_with::<Versioned<Second>>(&rig, run, |it| it.0.0.push('.')).await;
    assert_eq!(second(4).await.unwrap().0.0, "15 -1.....");

    let refusal = first(5).await.unwrap_err();
    assert!(refusal.contains("First`: it is saved in the later version 2"), "{refusal}");
    assert_eq!(second(5).await.unwrap().0.0, "15 -1..........");
}

#[tokio::test]
async fn versions_can_be_skipped_and_a_wrong_previous_type_is_refused() {
    let rig = Rig::new();
    run_with::<u64>(&rig, 1, |count| *count += 1).await.unwrap();
    assert_eq!(run_with::<Versioned<Second>>(&rig, 2, |_| {}).await.unwrap().0.0, "5 -1");

    let rig = Rig::new();
    run_with::<String>(&rig, 1, |text| text.push('x')).await.unwrap();
    let refusal = run_with::<Versioned<First>>(&rig, 2, |_| {}).await.unwrap_err();
    assert!(refusal.contains("does not fit its type"), "{refusal}");
}
