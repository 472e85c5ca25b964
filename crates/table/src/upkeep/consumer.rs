//! Paimon consumers: a reader records its next snapshot, and expiry keeps that one and all later
//! ones.

use std::collections::HashSet;

use blobflow_runtime::BoxError;

use crate::base::fault::damaged;
use crate::base::io::age_of;
use crate::base::names::name_of;
use crate::base::options::parse_time;
use crate::{Table, TableError};

/// Each consumer's id and next snapshot, apart from those idle for `consumer.expiration-time`.
pub(crate) async fn active(table: &paimon::Table) -> Result<Vec<(String, i64)>, BoxError> {
    let mut all = table.consumer_manager().list_all().await.map_err(|error| match &error {
        // The crate quotes the id, and gives no path.
        paimon::Error::DataInvalid { message, .. } if let Some(id) = message.split('\'').nth(1) => {
            damaged(&format!("consumer/consumer-{id}"))
        }
        _ => error.into(),
    })?;
    let limit = table.schema().options().get("consumer.expiration-time");
    if let Some(limit) = limit.and_then(|text| parse_time(text)) {
        let mut idle = HashSet::new();
        for file in table.file_io().list_status(&format!("{}/consumer", table.location())).await? {
            idle.extend((age_of(&file) > Some(limit)).then(|| name_of(&file.path).to_owned()));
        }
        all.retain(|(id, _)| !idle.contains(&format!("consumer-{id}")));
    }
    Ok(all)
}

impl Table {
    /// Keeps the snapshots from `next_snapshot` on from expiring, or with `None` lets them go.
    #[doc(hidden)]
    pub async fn set_consumer(
        &self,
        id: &str,
        next_snapshot: Option<i64>,
    ) -> Result<(), TableError> {
        let path = format!("{}/consumer/consumer-{id}", self.location());
        match next_snapshot {
            Some(next) => {
                self.write_whole(&path, format!(r#"{{"nextSnapshot":{next}}}"#).into()).await
            }
            None => {
                let io = self.file_io(None)?;
                io.delete_file(&path).await.map_err(self.fault("remove a consumer of"))
            }
        }
    }
}
