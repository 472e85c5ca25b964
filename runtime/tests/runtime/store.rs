//! The job's state on disk.

use std::fs;

use blobflow_runtime::{JobError, StateError};

use crate::support::*;

async fn finished() -> (Rig, Table<u64>) {
    let rig = Rig::new();
    let table = rig.table();
    rig.finish(rig.copy(rig.builder().name("copy"), 20, &table)).await;
    (rig, table)
}

#[tokio::test]
async fn only_the_last_checkpoint_is_kept_and_epochs_rise_across_runs() {
    let rig = Rig::new();
    let table = rig.table();
    rig.allow(0);
    for first in [1, 7] {
        let handle = start(rig.copy(rig.builder(), 20, &table)).await;
        for epoch in first..first + 5 {
            assert_eq!(checkpoint(&handle).await, epoch);
        }
        rig.stop(handle).await;
    }
    let state = blobflow_runtime::JobState::read(rig.path("state")).unwrap().unwrap();
    assert_eq!((state.epoch(), state.is_live(), state.is_finished()), (12, false, false));
    let run = format!("run-{}", state.ids()[0]);
    assert_eq!(
        names_in(&rig.path("state")),
        ["attempt", "checkpoint-12", "committed-12", "lock", &run]
    );
}

#[tokio::test]
async fn a_damaged_or_missing_checkpoint_is_an_error_even_beside_an_older_one() {
    let (rig, table) = finished().await;
    let older = fs::read(rig.path("state/checkpoint-1")).unwrap();
    rig.finish(rig.copy(rig.builder(), 20, &table)).await;
    fs::write(rig.path("state/checkpoint-1"), &older).unwrap();

    let latest = rig.path("state/checkpoint-2");
    let whole = fs::read(&latest).unwrap();
    let mut flipped = whole.clone();
    flipped[20] ^= 1;
    for damaged in [Some(&flipped[..]), Some(&whole[..20]), Some(&[]), Some(&older), None] {
        damaged.map_or_else(|| fs::remove_file(&latest), |it| fs::write(&latest, it)).unwrap();
        let error = refusal(rig.copy(rig.builder(), 20, &table)).await;
        let names_it =
            matches!(&error, JobError::State(StateError::Corrupt { path, .. }) if *path == latest);
        assert!(names_it, "{error}");
    }
    fs::write(&latest, whole).unwrap();
    rig.finish(rig.copy(rig.builder(), 20, &table)).await;
    assert_eq!(table.sorted(), all(0..20));
}

#[tokio::test]
async fn a_sink_can_tell_that_the_state_was_rolled_back_or_lost() {
    let (rig, table) = finished().await;
    let job = |name| rig.copy(rig.builder().name(name), 20, &table);
    let backup = fs::read(rig.path("state/checkpoint-1")).unwrap();
    rig.finish(job("copy")).await;

    fs::remove_dir_all(rig.path("state")).unwrap();
    assert_eq!(task_failure(rig.run(job("copy")).await).1, "the state was lost");
    fs::write(rig.path("state/checkpoint-1"), backup).unwrap();
    assert_eq!(task_failure(rig.run(job("copy")).await).1, "the table is ahead");
    assert_eq!(table.sorted(), all(0..20));

    fs::remove_dir_all(rig.path("state")).unwrap();
    rig.finish(job("cop")).await;
    assert_eq!(table.sorted().len(), 40);
}

#[tokio::test]
async fn state_of_an_unknown_node_is_refused_but_stateless_nodes_may_change() {
    let (rig, table) = finished().await;
    let job = rig.job();
    job.source("renamed", rig.numbers(0..20)).sink("rows", table.clone());
    let error = refusal(job).await;
    assert!(matches!(error, JobError::State(StateError::UnknownNode(name)) if name == "numbers"));

    let job = rig.job();
    job.source("numbers", rig.numbers(0..30)).map(|n| n).sink("rows", table.clone());
    rig.finish(job).await;
    assert_eq!(table.sorted(), all(0..30));
}

#[tokio::test]
async fn state_of_another_type_fails_its_task() {
    let rig = Rig::new();
    rig.allow(10);
    let job = rig.job();
    let keyed = job.source("numbers", rig.numbers(0..20)).key_by(1, |_| 0);
    keyed.fold("sum", |_: &mut (u64, u64), _| {}).for_each(drop);
    let handle = start(job).await;
    until_count(&handle, "sum.records", 10).await;
    rig.stop(handle).await;

    let job = rig.job();
    let keyed = job.source("numbers", rig.numbers(0..20)).key_by(1, |_| 0);
    keyed.fold("sum", |_: &mut u64, _| {}).for_each(drop);
    let (task, cause) = task_failure(rig.run(job).await);
    assert!(task == "sum" && cause.contains("does not fit its type"), "{task}: {cause}");
}

#[tokio::test]
async fn a_second_run_is_refused_while_the_first_is_alive() {
    let rig = Rig::new();
    let table = rig.table();
    rig.allow(10);
    let first = start(rig.copy(rig.builder(), 20, &table)).await;
    for _ in 0..2 {
        let error = refusal(rig.copy(rig.builder(), 20, &table)).await;
        assert!(
            matches!(error, JobError::State(StateError::Busy(dir)) if dir == rig.path("state"))
        );
    }
    rig.stop(first).await;
    rig.allow_all();
    rig.finish(rig.copy(rig.builder(), 20, &table)).await;
    assert_eq!(table.sorted(), all(0..20));
}

#[tokio::test]
async fn an_unusable_state_directory_is_named() {
    let rig = Rig::new();
    fs::write(rig.path("state"), "a file").unwrap();
    let error = refusal(rig.copy(rig.builder(), 1, &rig.table())).await;
    assert!(
        matches!(error, JobError::State(StateError::Io { path, .. }) if path == rig.path("state"))
    );
}
