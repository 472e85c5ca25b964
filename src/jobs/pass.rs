//! Passes over lists that come before a job itself.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use arrow_array::RecordBatch;
use arrow_schema::SchemaRef;
use blobflow_runtime::{
    Job, JobError, Operator, Saved, SpillDir, TaskContext, TaskError, async_trait, lock,
};

use crate::source::{Files, ListError};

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

/// Calls `visit` with all the rows of `lists`. It may block.
pub(crate) async fn read(
    lists: Files,
    visit: impl FnMut(RecordBatch) -> Result<(), TaskError> + Send + 'static,
) -> Result<(), JobError> {
    read_in(&Job::builder("").build().spill_dir()?, lists, visit).await
}

/// Like [`read`], with its temporary files in `scratch`.
pub(crate) async fn read_in(
    scratch: &SpillDir,
    lists: Files,
    visit: impl FnMut(RecordBatch) -> Result<(), TaskError> + Send + 'static,
) -> Result<(), JobError> {
    let job = Job::builder(scratch.path().join("state")).checkpoint_every(Duration::MAX);
    let (job, visit) = (job.spill_root(scratch.path()).build(), Arc::new(Mutex::new(visit)));
    // The job itself reports bad records, or sets them aside.
    let lists = lists.bad_records(scratch.path().join("bad"));
    job.source("input", lists).apply("visit", move || Visit(visit.clone(), None)).for_each(drop);
    job.start().await?.wait().await.map(drop)
}

/// The first rows of all the shards of `lists`.
pub(crate) async fn first_rows(lists: Files) -> Result<Vec<RecordBatch>, JobError> {
    let (batches, received) = std::sync::mpsc::channel();
    read(lists.unchosen().limit(1000), move |rows| Ok(batches.send(rows)?)).await?;
    Ok(received.try_iter().collect())
}

/// Reads the lists' columns on a detached thread: a pipe may never answer, and must not delay an exit.
pub(crate) async fn with_schema<E: From<JobError> + From<ListError>>(
    mut files: Files,
) -> Result<(Files, SchemaRef), E> {
    let (reply, answer) = tokio::sync::oneshot::channel();
    std::thread::spawn(move || reply.send(files.schema().map(|schema| (files, schema))).is_ok());
    Ok(answer.await.map_err(|_| JobError::Ended)??)
}
