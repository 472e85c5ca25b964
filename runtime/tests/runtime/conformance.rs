//! The conformance suites pass sound nodes, and name the flaw of each unsound one.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use blobflow_runtime::{Source, TaskContext, TaskError, async_trait};
use blobflow_testkit::{Conformance, Trial, Violation};

use crate::support::*;

#[track_caller]
fn assert_violation(result: Result<(), Violation>, trial: &str, problem: &str) {
    let message = result.expect_err(problem).to_string();
    assert!(message.contains(trial) && message.contains(problem), "{message}");
}

async fn check_database(flaw: Option<Flaw>) -> Result<(), Violation> {
    let databases = Mutex::new(HashMap::new());
    let database = |trial: &Trial| {
        databases.lock().unwrap().entry(trial.number()).or_insert(Database::with(flaw)).clone()
    };
    Conformance::new()
        .check_sink(
            async |ids, trial| ids.sink("rows", database(trial)),
            async |trial| database(trial).rows(),
        )
        .await
}

#[tokio::test]
async fn a_sound_sink_passes_and_each_flaw_is_found() {
    check_database(None).await.unwrap();
    for (flaw, trial, problem) in [
        (Flaw::RepeatsCommits, "`commit.after`", "repeated"),
        (Flaw::PublishesAtSeal, "`checkpoint.before_save`", "visible before their checkpoint"),
        (Flaw::KeepsSealedInMemory, "`checkpoint.after_save`", "lost"),
        (Flaw::IgnoresOlderState, "older than the output", "repeated"),
    ] {
        assert_violation(check_database(Some(flaw)).await, trial, problem);
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Bug {
    None,
    /// Moves its position before this one of its waits.
    MovesBeforeWait(u32),
    ResumesOneBack,
    KeepsItsPlaceOnRestart,
    Hangs,
}

/// Counts to 8, one number to a batch.
struct Count {
    next: u64,
    bug: Bug,
    context: Option<TaskContext>,
}

#[async_trait]
impl Source for Count {
    type Item = u64;
    type Position = u64;

    async fn open(&mut self, context: &TaskContext, at: Option<u64>) -> Result<(), TaskError> {
        self.context = Some(context.clone());
        self.next = match (self.bug, at) {
            (Bug::ResumesOneBack, Some(at)) => at.saturating_sub(1),
            (Bug::KeepsItsPlaceOnRestart, None) => self.next,
            _ => at.unwrap_or(0),
        };
        Ok(())
    }

    async fn next(&mut self) -> Result<Option<Vec<u64>>, TaskError> {
        let n = self.next;
        if n >= 8 {
            return if self.bug == Bug::Hangs { std::future::pending().await } else { Ok(None) };
        }
        for wait in 1..=20 {
            self.next += u64::from(self.bug == Bug::MovesBeforeWait(wait));
            tokio::task::yield_now().await;
        }
        self.context.as_ref().unwrap().fail_point("read")?;
        self.next = n + 1;
        Ok(Some(vec![n]))
    }

    fn position(&self) -> u64 {
        self.next
    }
}

async fn check_count(suite: Conformance, from: u64, bug: Bug) -> Result<(), Violation> {
    let count = || Count { next: 0, bug, context: None };
    let source = async |job: &blobflow_runtime::Job, _: &Trial| {
        job.source("count", count()).filter(move |n| *n >= from)
    };
    suite.check_source(from..8, source).await
}

#[tokio::test]
async fn a_sound_source_passes_and_each_bug_is_found() {
    check_count(Conformance::new().fail_point("read"), 0, Bug::None).await.unwrap();
    for (bug, trial, problem) in [
        (Bug::MovesBeforeWait(1), "no fault", "lost"),
        (Bug::MovesBeforeWait(2), "no fault", "lost"),
        (Bug::MovesBeforeWait(8), "no fault", "lost"),
        (Bug::MovesBeforeWait(17), "no fault", "lost"),
        (Bug::ResumesOneBack, "no fault", "when run again once done, records are repeated"),
        (Bug::KeepsItsPlaceOnRestart, "a restart in place", "lost"),
    ] {
        assert_violation(check_count(Conformance::new(), 0, bug).await, trial, problem);
    }
    let impatient = Conformance::new().timeout(Duration::from_millis(50));
    assert_violation(check_count(impatient, 0, Bug::Hangs).await, "no fault", "hangs");
}

#[tokio::test]
async fn a_suite_that_would_prove_little_fails() {
    assert_violation(check_count(Conformance::new(), 5, Bug::None).await, "", "gave 3 batches");
    let misspelt = Conformance::new().fail_point("raed");
    assert_violation(check_count(misspelt, 0, Bug::None).await, "`raed`", "never reached");
}
