//! Spill directories. `Rig::end` checks after every ending, in all tests, that none is left.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;

use blobflow_runtime::{Counter, Job, JobError, TaskContext};

use crate::support::*;

fn writer_dirs(table: &Table<u64>) -> BTreeSet<PathBuf> {
    table.contents().writers.iter().map(|writer| writer.spill_dir().to_owned()).collect()
}

#[tokio::test]
async fn each_writer_has_its_own_directory_and_the_roots_take_turns() {
    let rig = Rig::new();
    let (job, table) = (rig.builder().spill_root(rig.path("other/disk")).build(), rig.table());
    let numbers = job.source("numbers", rig.numbers(0..10));
    numbers.route("deal", Deal::default(), 4).sink("rows", table.clone());
    rig.allow(0);
    let handle = start(job).await;
    checkpoint(&handle).await;
    let dirs = writer_dirs(&table);
    for root in ["spill", "other/disk"].map(|root| rig.path(root)) {
        assert_eq!(dirs.iter().filter(|dir| dir.parent() == Some(&root)).count(), 2);
    }
    assert!(dirs.iter().all(|dir| names_in(dir) == ["stage"]));
    rig.stop(handle).await;
    assert_eq!(names_in(&rig.path("other/disk")), [""; 0]);
}

#[tokio::test]
async fn the_default_root_is_the_temp_directory() {
    let rig = Rig::new();
    let table = rig.table();
    rig.finish(rig.copy(Job::builder(rig.path("state")), 10, &table)).await;
    let dirs = writer_dirs(&table);
    assert_eq!(dirs.len(), 2);
    assert!(dirs.iter().all(|dir| dir.parent() == Some(&std::env::temp_dir()) && !dir.exists()));
}

#[tokio::test]
async fn a_start_sweeps_what_a_kill_left_and_spares_a_live_job() {
    let (rig, other) = (Rig::new(), Rig::new());
    let table = rig.table();
    rig.allow(0);
    let live = start(rig.copy(rig.builder(), 10, &table)).await;
    checkpoint(&live).await;
    let left = rig.path("spill/blobflow-spill-of-a-dead-process");
    fs::create_dir_all(left.join("nested")).unwrap();

    other
        .finish(other.copy(other.builder().spill_root(rig.path("spill")), 10, &other.table()))
        .await;
    assert!(!left.exists());
    assert!(writer_dirs(&table).iter().all(|dir| dir.join("stage").exists()));
    rig.cancel(live).await;
}

#[tokio::test]
async fn blocking_work_is_joined_before_its_directory_goes() {
    let rig = Rig::new();
    let (job, written) = (rig.job(), Counter::default());
    let counted = written.clone();
    let work = move |context: TaskContext| {
        let (inner, written) = (context.clone(), counted.clone());
        let write_past_the_cancel = move || {
            inner.counter("started").add(1);
            futures::executor::block_on(inner.token().cancelled());
            for chunk in 0..200 {
                let result = fs::write(inner.spill_dir().join(chunk.to_string()), "bytes");
                written.add(result.is_ok().into());
            }
        };
        async move { Ok(context.blocking(write_past_the_cancel).await?) }
    };
    job.source("numbers", rig.numbers(0..10)).apply("work", Probe::calling(work)).for_each(drop);
    let handle = start(job).await;
    until_count(&handle, "work.started", 1).await;
    rig.cancel(handle).await;
    assert_eq!(written.get(), 200);
}

#[tokio::test]
async fn a_stop_keeps_a_directory_until_later_tasks_have_read_their_input() {
    let rig = Rig::new();
    rig.allow(BATCH);
    let (job, (tell, told)) = (rig.job(), tokio::sync::watch::channel(None));
    let write = move |context: TaskContext| {
        tell.send_replace(Some(context.clone()));
        async move { Ok(fs::write(context.spill_dir().join("body"), "bytes")?) }
    };
    let read = move |context: TaskContext| {
        let writer = told.borrow().clone().unwrap();
        async move {
            context.counter("started").add(1);
            writer.token().cancelled().await;
            for _ in 0..200 {
                let body = writer.spill_dir().join("body");
                context.blocking(|| fs::read(body)).await??;
            }
            Ok(())
        }
    };
    job.source("numbers", rig.numbers(0..2 * BATCH))
        .apply("write", Probe::calling(write))
        .route("deal", Deal::default(), 2)
        .apply("read", Probe::calling(read))
        .for_each(drop);
    let handle = start(job).await;
    until_count(&handle, "read.started", 1).await;
    rig.stop(handle).await;
}

#[tokio::test]
async fn a_directory_that_cannot_be_removed_fails_the_job_and_the_others_still_go() {
    let rig = Rig::new();
    let (job, table) = (rig.job(), rig.table());
    let replace_with_a_file = |context: TaskContext| async move {
        fs::remove_dir(context.spill_dir())?;
        Ok(fs::write(context.spill_dir(), "no directory")?)
    };
    job.source("numbers", rig.numbers(0..BATCH))
        .apply("work", Probe::calling(replace_with_a_file))
        .sink("rows", table.clone());
    let (_, cause) = task_failure(within(start(job).await.wait()).await);
    assert!(cause.starts_with("cannot remove"), "{cause}");
    assert_eq!(table.sorted(), []);
    assert_eq!(names_in(&rig.path("spill")).len(), 1);
}

#[tokio::test]
async fn an_unusable_root_is_named_at_the_start() {
    let rig = Rig::new();
    fs::write(rig.path("file"), "").unwrap();
    let error =
        refusal(rig.copy(rig.builder().spill_root(rig.path("file")), 1, &rig.table())).await;
    assert!(matches!(error, JobError::Spill { root, .. } if root == rig.path("file")));
    assert_eq!(names_in(&rig.path("spill")), [""; 0]);
}
