//! Passes over lists that come before a job itself.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use arrow_array::RecordBatch;
use blobflow_runtime::{Job, JobError, Operator, TaskError, async_trait, lock};

use super::Files;

struct Visit<F>(Arc<Mutex<F>>);

#[async_trait]
impl<F: FnMut(RecordBatch) -> Result<(), TaskError> + Send + 'static> Operator for Visit<F> {
    type In = RecordBatch;
    type Out = ();

    async fn process(&mut self, batches: Vec<RecordBatch>) -> Result<Vec<()>, TaskError> {
        batches.into_iter().try_for_each(&mut *lock(&self.0)).map(|()| Vec::new())
    }
}

/// Calls `visit` with all the rows of `lists`.
pub(crate) async fn read(
    lists: Files,
    visit: impl FnMut(RecordBatch) -> Result<(), TaskError> + Send + 'static,
) -> Result<(), JobError> {
    let no_folder = |error| JobError::Invalid(format!("cannot make a temporary folder: {error}"));
    let (scratch, visit) = (tempfile::tempdir().map_err(no_folder)?, Arc::new(Mutex::new(visit)));
    let job = Job::builder(scratch.path().join("state")).checkpoint_every(Duration::MAX).build();
    // The job itself reports bad records, or sets them aside.
    let lists = lists.bad_records(scratch.path().join("bad"));
    job.source("input", lists).apply("visit", move || Visit(visit.clone())).for_each(drop);
    job.start().await?.wait().await.map(drop)
}

/// The first rows of all the shards of `lists`.
pub(crate) async fn first_rows(lists: Files) -> Result<Vec<RecordBatch>, JobError> {
    let (batches, received) = std::sync::mpsc::channel();
    read(lists.unchosen().limit(1000), move |rows| Ok(batches.send(rows)?)).await?;
    Ok(received.try_iter().collect())
}
