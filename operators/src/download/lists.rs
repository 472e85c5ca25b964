//! Passes over the lists that come before the download itself.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use arrow_array::RecordBatch;
use blobflow_columns::secrets::{map_texts, without_secrets};
use blobflow_runtime::{Job, Operator, TaskError, async_trait, lock};

use super::DownloadError;
use super::plan::Plan;
use crate::export::ExportError;
use crate::source::Files;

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
pub(super) async fn read(
    lists: Files,
    visit: impl FnMut(RecordBatch) -> Result<(), TaskError> + Send + 'static,
) -> Result<(), DownloadError> {
    let spill = |cause| ExportError::Output { path: std::env::temp_dir(), cause };
    let (scratch, visit) = (tempfile::tempdir().map_err(spill)?, Arc::new(Mutex::new(visit)));
    let job = Job::builder(scratch.path().join("state")).checkpoint_every(Duration::MAX).build();
    // The download itself reports bad records, or sets them aside.
    let lists = lists.bad_records(scratch.path().join("bad"));
    job.source("input", lists).apply("visit", move || Visit(visit.clone())).for_each(drop);
    Ok(job.start().await?.wait().await.map(drop)?)
}

/// For each of the `masked` URLs, as an index holds them, the URL in `lists` with its secrets.
pub(super) async fn unmask(
    lists: Option<Files>,
    plan: Arc<Plan>,
    masked: HashSet<String>,
) -> Result<HashMap<String, String>, DownloadError> {
    let (found, wanted) = (Arc::new(Mutex::new(HashMap::new())), masked.len());
    if let Some(lists) = lists.filter(|_| wanted > 0) {
        let found = found.clone();
        let find = move |rows: RecordBatch| {
            for urls in plan.url_columns(&rows) {
                map_texts(urls, &|url| {
                    if let Some(masked) = masked.get(&*without_secrets(url)) {
                        lock(&found).insert(masked.clone(), url.to_owned());
                    }
                    Cow::Borrowed(url)
                })?;
            }
            Ok(())
        };
        read(lists, find).await?;
    }
    let found = std::mem::take(&mut *lock(&found));
    if found.len() < wanted {
        tracing::warn!(
            "{} of the dead links had a password or a signature, which the folder does not keep; to \
             retry them with it, name the files that list them",
            wanted - found.len()
        );
    }
    Ok(found)
}
