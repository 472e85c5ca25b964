//! Paimon consumers: a reader records its next snapshot, and expiry keeps that one and all later
//! ones.

use super::{Table, TableError};

impl Table {
    /// Keeps the snapshots from `next_snapshot` on from expiring, or with `None` lets them go.
    #[doc(hidden)]
    pub async fn set_consumer(
        &self,
        id: &str,
        next_snapshot: Option<i64>,
    ) -> Result<(), TableError> {
        let (io, folder) = (self.file_io(None)?, format!("{}/consumer", self.location()));
        let path = format!("{folder}/consumer-{id}");
        let write = async {
            let Some(next) = next_snapshot else { return io.delete_file(&path).await };
            let json = format!(r#"{{"nextSnapshot":{next}}}"#).into();
            if self.object().is_some() {
                return io.new_output(&path)?.write(json).await;
            }
            // Write under a temporary name first, so that expiry never reads half a file.
            let draft = format!("{folder}/{}{id}", super::exclusive::DRAFT);
            io.new_output(&draft)?.write(json).await?;
            io.rename(&draft, &path).await
        };
        write.await.map_err(self.fault("register a consumer of"))
    }
}
