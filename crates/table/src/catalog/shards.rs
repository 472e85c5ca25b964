//! Records a job's number of shards in the table. Job state cannot hold it, because a new shard
//! starts without state.

use std::collections::HashSet;

use crate::store::exclusive::SHARDS;
use crate::{Table, TableError};

impl Table {
    /// The jobs that have recorded their number of shards, as every job of the command does.
    #[doc(hidden)]
    pub async fn declared_jobs(&self) -> Result<HashSet<String>, TableError> {
        let names = self.list_own("").await?;
        Ok(names.iter().filter_map(|name| name.strip_prefix(SHARDS)).map(str::to_owned).collect())
    }

    /// Records `count` for `job`, or refuses it if another was recorded first. The file
    /// `blobflow/.shards-JOB` holds it in decimal, followed by `split` if there is one.
    #[doc(hidden)]
    pub async fn agree_on_shards(
        &self,
        job: &str,
        count: usize,
        split: Option<&str>,
    ) -> Result<(), TableError> {
        let escape = |byte: u8| match byte.is_ascii_alphanumeric() || b"-_".contains(&byte) {
            true => char::from(byte).to_string(),
            false => format!("%{byte:02X}"),
        };
        let name = format!("{SHARDS}{}", job.bytes().map(escape).collect::<String>());
        let now = format!("{count} {}", split.unwrap_or_default()).trim().to_owned();
        self.publish("blobflow", &name, now.clone().into()).await?;
        let recorded = self.read_own(&name).await?.unwrap_or_default();
        match String::from_utf8_lossy(&recorded).trim() {
            was if was == now => Ok(()),
            was if split.is_some() || was.contains(' ') => {
                Err(TableError::SplitChanged { job: job.into(), was: was.into(), now })
            }
            was => Err(TableError::ShardsChanged { job: job.into(), was: was.into(), now: count }),
        }
    }
}
