//! Finds in the lists the secrets that a folder's index masks.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};

use arrow_array::RecordBatch;
use blobflow_columns::secrets::{map_texts, without_secrets};
use blobflow_lists::Files;
use blobflow_runtime::{JobError, lock};

use super::plan::DownloadPlan;
use crate::jobs::pass;

/// For each of the `masked` URLs, as an index holds them, the URL in `lists` with its secrets.
pub(super) async fn unmask(
    lists: Option<Files>,
    plan: Arc<DownloadPlan>,
    masked: HashSet<String>,
) -> Result<HashMap<String, String>, JobError> {
    let (found, wanted) = (Arc::new(Mutex::new(HashMap::new())), masked.len());
    if let Some(lists) = lists.filter(|_| wanted > 0) {
        let found = found.clone();
        let find = move |rows: RecordBatch| {
            for urls in plan.url_columns(&rows) {
                map_texts(urls, &|url| {
                    if let Some(masked) = masked.get(&*without_secrets(url)) {
                        let mut found = lock(&found);
                        let known =
                            found.entry(masked.clone()).or_insert_with(|| Some(url.to_owned()));
                        // Two users may be served different bytes.
                        known.take_if(|known| known != url);
                    }
                    Cow::Borrowed(url)
                })?;
            }
            Ok(())
        };
        let scratch = pass::scratch()?;
        pass::read(pass::lenient(lists, &scratch), &scratch, find).await?;
    }
    let found: HashMap<_, _> =
        lock(&found).drain().filter_map(|(masked, url)| Some((masked, url?))).collect();
    if found.len() < wanted {
        tracing::warn!(
            "{} of the dead links had a password or a signature, which the folder does not keep; to \
             retry them, name the files that list them, each with one secret",
            wanted - found.len()
        );
    }
    Ok(found)
}
