//! Passes over lists that come before a job itself.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use arrow_array::RecordBatch;
use arrow_schema::SchemaRef;
use blobflow_lists::Files;
use blobflow_runtime::{
    Job, JobError, Operator, Saved, SpillDir, TaskContext, TaskError, async_trait, lock,
};

use super::error::Error;

struct Visit<F>(Arc<Mutex<F>>, Option<TaskContext>);

#[async_trait]
impl<F: FnMut(RecordBatch) -> Result<(), TaskError> + Send + 'static> Operator for Visit<F> {
    type In = RecordBatch;
    type Out = ();

    async fn open(&mut self, context: &TaskContext, _: &Saved) -> Result<(), TaskError> {
        self.1 = Some(context.clone());
        Ok(())
    }

    async fn process(&mut self, batches: Vec<RecordBatch>) -> Result<Vec<()>, TaskError> {
        let (visit, context) = (self.0.clone(), self.1.as_ref().ok_or(TaskError::Cancelled)?);
        let visit = move || batches.into_iter().try_for_each(&mut *lock(&visit));
        context.blocking(visit).await?.map(|()| Vec::new())
    }
}

/// A folder for a pass's temporary files, in the default place.
pub(crate) fn scratch() -> Result<SpillDir, JobError> {
    Job::builder("").build().spill_dir()
}

/// Keeps a pass from failing at a bad record. The job itself reports those, or sets them aside.
pub(crate) fn lenient(lists: Files, scratch: &SpillDir) -> Files {
    lists.bad_records(scratch.path().join("bad"))
}

/// Calls `visit`, which may block, with all the rows of `lists`.
pub(crate) async fn read(
    lists: Files,
    scratch: &SpillDir,
    visit: impl FnMut(RecordBatch) -> Result<(), TaskError> + Send + 'static,
) -> Result<(), JobError> {
    // The readers run as a source, which needs a job. Nothing resumes it.
    let job = Job::builder(scratch.path().join("state")).checkpoint_every(Duration::MAX);
    let (job, visit) = (job.spill_root(scratch.path()).build(), Arc::new(Mutex::new(visit)));
    job.source("input", lists).apply("visit", move || Visit(visit.clone(), None)).for_each(drop);
    job.start().await?.wait().await.map(drop)
}

pub(crate) async fn all_rows(
    lists: Files,
    scratch: &SpillDir,
) -> Result<Vec<RecordBatch>, JobError> {
    let (batches, received) = std::sync::mpsc::channel();
    read(lists, scratch, move |rows| Ok(batches.send(rows)?)).await?;
    Ok(received.try_iter().collect())
}

/// The first rows of all the shards of `lists`.
pub(crate) async fn first_rows(lists: Files) -> Result<Vec<RecordBatch>, JobError> {
    let scratch = scratch()?;
    all_rows(lenient(lists.unchosen().limit(1000), &scratch), &scratch).await
}

/// Reads the lists' columns on a detached thread: a pipe may never answer, and must not delay an exit.
pub(crate) async fn with_schema(mut files: Files) -> Result<(Files, SchemaRef), Error> {
    let (reply, answer) = tokio::sync::oneshot::channel();
    std::thread::spawn(move || reply.send(files.schema().map(|schema| (files, schema))).is_ok());
    Ok(answer.await.map_err(|_| JobError::Ended)??)
}
