//! Decides which job a run of `blobflow ingest` belongs to.

use std::time::SystemTime;

use blobflow::inspect::{Inspector, Phase};
use blobflow::source::Files;
use blobflow::table::Table;

use super::Flags;
use crate::cli::Exit;

impl Flags {
    /// The job's name, without the suffix of a shard.
    pub(super) async fn job_name(&self, table: &Table, files: &Files) -> Result<String, Exit> {
        if let Some(name) = &self.job {
            return Ok(name.clone());
        }
        if !files.can_resume() {
            let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
            return Ok(format!("pipe-{}-{}", now.as_millis(), std::process::id()));
        }
        let derived = self.input.job_name();
        let name = match table.job_alias(&derived).await.map_err(Exit::failed)? {
            Some(name) => name,
            None => self.name_by_content(&derived, table, files).await?,
        };
        if name != derived {
            tracing::info!(
                "job {name} began these lists at another path, so this run goes on with it; to \
                 write their rows again, pass a new --job"
            );
        }
        Ok(name)
    }

    /// Looks for a job that began the same lists at another path. Moved lists get a new derived
    /// name, under which every row would be written again.
    async fn name_by_content(
        &self,
        derived: &str,
        table: &Table,
        files: &Files,
    ) -> Result<String, Exit> {
        let jobs = self.state_dir.iter().fold(Inspector::new(table.clone()), Inspector::state_dir);
        let earlier = jobs.job_with_same_lists(derived, files, &self.table.storage()?).await;
        let Some(earlier) = earlier.map_err(Exit::failed)? else { return Ok(derived.to_owned()) };
        let is_over = earlier.phase == Phase::Finished && !self.resubmit;
        let proposal = if is_over { derived } else { &earlier.name };
        // The choice is recorded, because the earlier job may have finished when the next shard,
        // or the next run of this command, looks at it.
        let name = table.agree_on_job_alias(derived, proposal).await.map_err(Exit::failed)?;
        if name == derived {
            tracing::warn!(
                "job {0} has already written lists with this content to {1}, and this run appends \
                 their rows again; to go on with that job instead, pass --job {0}",
                earlier.name,
                table.name()
            );
        }
        Ok(name)
    }
}
