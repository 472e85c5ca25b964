//! Records a job's number of shards in the table. Job state cannot hold it, because a new shard
//! starts without state.

use super::exclusive::SHARDS;
use super::{Table, TableError};

impl Table {
    /// Records `count` for `job`, or refuses it if another was recorded first. The file
    /// `blobflow/.shards-JOB` holds it in decimal.
    #[doc(hidden)]
    pub async fn agree_on_shards(&self, job: &str, count: usize) -> Result<(), TableError> {
        let escape = |byte: u8| match byte.is_ascii_alphanumeric() || b"-_".contains(&byte) {
            true => char::from(byte).to_string(),
            false => format!("%{byte:02X}"),
        };
        let name = format!("{SHARDS}{}", job.bytes().map(escape).collect::<String>());
        self.publish("blobflow", &name, count.to_string().into()).await?;
        let recorded = self.read_own(&name).await?.unwrap_or_default();
        match String::from_utf8_lossy(&recorded).trim() {
            was if was == count.to_string() => Ok(()),
            was => Err(TableError::ShardsChanged { job: job.into(), was: was.into(), now: count }),
        }
    }
}
