//! The names under which jobs have written to a table.

use std::collections::BTreeSet;

use super::exclusive::SHARDS;
use super::{Table, TableError};

/// The suffix of the alias file `blobflow/.shards-NAME.job`, which holds the job name that runs
/// named `NAME` use instead. It cannot clash with a shard count's file, whose name has its dots
/// escaped.
const ALIAS: &str = ".job";

impl Table {
    /// The job name to use in place of `name`, if [one was recorded](Table::agree_on_job_alias).
    pub async fn job_alias(&self, name: &str) -> Result<Option<String>, TableError> {
        self.read_record(&self.alias_record(name)?).await
    }

    /// Records `job` as the name to use in place of `name`, and returns the alias that was recorded
    /// first. So shards that start at different times all join the same job.
    pub async fn agree_on_job_alias(&self, name: &str, job: &str) -> Result<String, TableError> {
        self.publish("blobflow", &self.alias_record(name)?, job.into()).await?;
        Ok(self.job_alias(name).await?.unwrap_or_else(|| job.to_owned()))
    }

    fn alias_record(&self, name: &str) -> Result<String, TableError> {
        if !is_job_name(name) {
            let problem = format!("{name:?} is not made of ASCII letters, digits, `-` and `_`");
            return Err(self.fault("name a job of")(problem));
        }
        Ok(format!("{SHARDS}{name}{ALIAS}"))
    }

    /// The jobs that have declared their number of shards, as every job of the command does.
    #[doc(hidden)]
    pub async fn declared_jobs(&self) -> Result<BTreeSet<String>, TableError> {
        if !self.has_folder() {
            return Ok(BTreeSet::new());
        }
        let (io, folder) = (self.file_io(None)?, format!("{}/blobflow/", self.location()));
        let entries = io.list_status(&folder).await.map_err(self.fault("list the jobs of"))?;
        let names =
            entries.iter().filter_map(|it| it.path.rsplit('/').next()?.strip_prefix(SHARDS));
        Ok(names.filter(|name| is_job_name(name)).map(str::to_owned).collect())
    }

    /// The number of shards that one of the [`Table::declared_jobs`] has.
    #[doc(hidden)]
    pub async fn declared_shards(&self, job: &str) -> Result<usize, TableError> {
        let count = self.read_record(&format!("{SHARDS}{job}")).await?;
        Ok(count.and_then(|count| count.split(' ').next()?.parse().ok()).unwrap_or(1))
    }

    async fn read_record(&self, name: &str) -> Result<Option<String>, TableError> {
        let bytes = self.read_own(name).await?;
        Ok(bytes.map(|bytes| String::from_utf8_lossy(&bytes).trim().to_owned()))
    }
}

fn is_job_name(name: &str) -> bool {
    !name.is_empty()
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
}
