//! State is restored as it was saved, or the job says why not.

use std::marker::PhantomData;
use std::sync::{Arc, Mutex};

use blobflow_runtime::{
    JobError, Operator, Outcome, Saved, Snapshot, Source, State, TaskContext, TaskError,
    async_trait,
};
use serde::{Deserialize, Serialize};

use crate::support::*;

/// Counts up to 3, and notes each position that is committed.
#[derive(Default)]
struct Three(u64, Arc<Mutex<Vec<u64>>>);

#[async_trait]
impl Source for Three {
    type Item = u64;
    type Position = u64;

    async fn open(&mut self, _: &TaskContext, at: Option<u64>) -> Result<(), TaskError> {
        self.0 = at.unwrap_or(0);
        Ok(())
    }

    async fn next(&mut self) -> Result<Option<Vec<u64>>, TaskError> {
        let batch: Vec<_> = (std::mem::replace(&mut self.0, 3)..3).collect();
        Ok((!batch.is_empty()).then_some(batch))
    }

    fn position(&self) -> u64 {
        self.0
    }

    async fn committed(&mut self, position: u64) -> Result<(), TaskError> {
        self.1.lock().unwrap().push(position);
        Ok(())
    }
}

/// Saves an `S`, and restores an `R`.
struct Keeps<S, R>(S, PhantomData<R>);

#[async_trait]
impl<S: State, R: State> Operator for Keeps<S, R> {
    type In = u64;
    type Out = u64;

    async fn open(&mut self, _: &TaskContext, saved: &Saved) -> Result<(), TaskError> {
        Ok(saved.all::<R>().map(drop)?)
    }

    async fn process(&mut self, records: Vec<u64>) -> Result<Vec<u64>, TaskError> {
        Ok(records)
    }

    fn save(&mut self, snapshot: &mut Snapshot) -> Result<(), TaskError> {
        Ok(snapshot.put(&self.0)?)
    }
}

async fn run<R: State>(rig: &Rig, saved: impl State + Clone + Sync) -> Result<Outcome, JobError> {
    let job = rig.job();
    let keeps = move || Keeps(saved.clone(), PhantomData::<R>);
    job.source("three", Three::default()).apply("keeps", keeps).for_each(drop);
    within(start(job).await.wait()).await
}

#[tokio::test]
async fn a_number_of_another_kind_is_refused_and_a_wider_one_is_not() {
    let rig = Rig::new();
    run::<u32>(&rig, 101_u32).await.unwrap();
    run::<u64>(&rig, 101_u64).await.unwrap();
    let (_, cause) = task_failure(run::<i64>(&rig, 101_i64).await);
    assert!(cause.contains("other kinds of number than `i64`"), "{cause}");
    run::<u64>(&rig, 101_u64).await.unwrap();
}

#[tokio::test]
async fn fields_or_variants_that_change_places_are_refused() {
    #[derive(Clone, Serialize, Deserialize)]
    struct Old {
        read: u64,
        failed: u64,
    }
    #[derive(Clone, Serialize, Deserialize)]
    struct Renamed {
        #[serde(rename = "read")]
        done: u64,
        failed: u64,
    }
    #[derive(Clone, Serialize, Deserialize)]
    struct Swapped {
        failed: u64,
        read: u64,
    }
    #[derive(Clone, Serialize, Deserialize)]
    enum Flipped {
        Err(u64),
        Ok(u64),
    }

    let rig = Rig::new();
    run::<Vec<Old>>(&rig, vec![Old { read: 9, failed: 1 }]).await.unwrap();
    let swapped = vec![Swapped { failed: 0, read: 0 }];
    let (_, cause) = task_failure(run::<Vec<Swapped>>(&rig, swapped).await);
    assert!(cause.contains("another order") && cause.contains("`Versioned`"), "{cause}");
    run::<Vec<Renamed>>(&rig, vec![Renamed { done: 9, failed: 1 }]).await.unwrap();

    let rig = Rig::new();
    run::<Result<u64, u64>>(&rig, Ok::<u64, u64>(1)).await.unwrap();
    task_failure(run::<Flipped>(&rig, Flipped::Ok(1)).await);
}

#[derive(Clone, Serialize, Deserialize)]
struct Sparse {
    #[serde(skip_serializing_if = "Option::is_none")]
    note: Option<String>,
}

/// Like `serde_json::Value`, it asks the format what comes next.
#[derive(Clone, Serialize, Deserialize)]
#[serde(untagged)]
enum Loose {
    Number(u64),
}

#[tokio::test]
async fn state_that_could_never_be_restored_fails_its_checkpoint() {
    let rig = Rig::new();
    let (_, cause) = task_failure(run::<Loose>(&rig, Loose::Number(1)).await);
    assert!(cause.contains("self-describing") && cause.contains("Loose"), "{cause}");
    task_failure(run::<i64>(&rig, 101_u64).await);

    run::<Sparse>(&rig, Sparse { note: Some("whole".into()) }).await.unwrap();
    let (_, cause) = task_failure(run::<Sparse>(&rig, Sparse { note: None }).await);
    assert!(cause.contains("skip_serializing_if"), "{cause}");
    run::<Sparse>(&rig, Sparse { note: Some("still restores".into()) }).await.unwrap();
}

#[tokio::test]
async fn a_source_hears_of_a_commit_only_once_it_is_done() {
    let (rig, heard) = (Rig::new(), Arc::<Mutex<Vec<u64>>>::default());
    rig.faults.fail_nth("commit.after", 1);
    for expected in [vec![], vec![3]] {
        let job = rig.job();
        job.source("three", Three(0, heard.clone())).for_each(drop);
        let ending = within(start(job).await.wait()).await;
        assert_eq!(ending.is_ok(), !expected.is_empty());
        assert_eq!(*heard.lock().unwrap(), expected);
    }
}
