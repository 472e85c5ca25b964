//! Tells the `paimon` crate which storage serves each path, for a table in a bucket.

use std::path::Path;

use blobflow_storage::{Bucket, Storage, as_url};
use opendal::Operator;
use paimon::io::FileIOProvider;

use super::exclusive;

#[derive(Debug)]
pub(crate) struct Routes {
    pub bucket: Bucket,
    /// Serves paths in the table's own bucket.
    pub operator: Operator,
    /// Serves the other places that a descriptor may name.
    pub storage: Storage,
}

#[async_trait::async_trait]
impl FileIOProvider for Routes {
    async fn create(&self, path: &str) -> paimon::Result<(Operator, String)> {
        if let Some(key) = self.bucket.key_of(path) {
            return Ok((self.operator.clone(), key.to_owned()));
        }
        if as_url(Path::new(path)).is_none() {
            let key = path.trim_start_matches('/').to_owned();
            return Ok((exclusive::operator(None, None, None)?, key));
        }
        match self.storage.object(path) {
            Ok(object) => Ok((object.operator().clone(), object.key)),
            Err(error) => Err(paimon::Error::ConfigInvalid { message: error.to_string() }),
        }
    }
}
