//! The names of one sink's files, and what a listing of the folder says about the job's state.
//!
//! Beside its parts and drafts, a sink keeps one empty *mark*, whose name holds the last epoch that
//! published a file. So the folder knows that epoch even after its parts have been moved away.

use std::path::Path;

use blobflow_runtime::Recovery;
use blobflow_shards::ExportError;
use xxhash_rust::xxh3::xxh3_64;

use super::part::Format;

const MARK: &str = ".blobflow-commit-";
const DRAFT: &str = ".blobflow-rows-";

#[derive(Clone)]
pub(super) struct Names {
    recovery: Recovery,
    tag: String,
}

impl Names {
    pub(super) fn new(recovery: &Recovery) -> Self {
        let tag = format!("{:016x}", xxh3_64(recovery.commit_user().as_bytes()));
        Self { recovery: recovery.clone(), tag }
    }

    pub(super) fn part(&self, epoch: u64, nth: usize, format: Format) -> String {
        format!("part-{epoch:08}-{nth:03}-{}.{}", self.tag, format.extension())
    }

    pub(super) fn mark(&self, epoch: u64) -> String {
        format!("{MARK}{epoch}-{}", self.recovery.commit_user())
    }

    pub(super) fn draft_prefix(&self) -> String {
        format!("{DRAFT}{}-", self.recovery.commit_user())
    }

    /// The epoch of one of this sink's marks.
    pub(super) fn epoch_of_mark(&self, name: &str) -> Option<u64> {
        parse_mark(name).filter(|it| it.1 == self.recovery.commit_user()).map(|it| it.0)
    }

    /// The epoch of one of this sink's parts.
    pub(super) fn epoch_of_part(&self, name: &str) -> Option<u64> {
        let (stem, _) = name.strip_prefix("part-")?.split_once('.')?;
        stem.strip_suffix(&self.tag)?.split('-').next()?.parse().ok()
    }

    /// Whether it is a draft of this sink, or of a run that ended before the job's first checkpoint
    /// and so had another commit user.
    pub(super) fn is_draft(&self, name: &str) -> bool {
        let user = name.strip_prefix(DRAFT).and_then(|rest| rest.rsplit_once('-'));
        user.is_some_and(|(it, _)| {
            it == self.recovery.commit_user() || self.recovery.is_namesake(it)
        })
    }

    /// Refuses a folder in which the job would repeat rows.
    pub(super) fn check(&self, folder: &Path, listing: &[String]) -> Result<(), ExportError> {
        let (shown, stored) = (folder.display(), self.recovery.epoch());
        let epoch_of = |name: &String| self.epoch_of_mark(name).or(self.epoch_of_part(name));
        if let Some(latest) = listing.iter().filter_map(epoch_of).max().filter(|it| *it > stored) {
            return Err(ExportError::Refused(format!(
                "{shown} is ahead of the job's state: it has the files of checkpoint {latest}, and \
                 the state is that of {stored}, so rows would be repeated; restore the newer \
                 state, or write to a new folder"
            )));
        }
        let is_namesake = |name: &&String| {
            parse_mark(name).is_some_and(|(_, user)| self.recovery.is_namesake(user))
        };
        match listing.iter().find(is_namesake) {
            Some(mark) => Err(ExportError::Refused(format!(
                "a job of the same name has written to {shown}, and its state was lost, so rows \
                 would be repeated; restore that state, or write to a new folder. To add to this \
                 one anyway, give the job another name or delete `{mark}`"
            ))),
            None => Ok(()),
        }
    }
}

/// A mark's epoch and commit user.
fn parse_mark(name: &str) -> Option<(u64, &str)> {
    let (epoch, user) = name.strip_prefix(MARK)?.split_once('-')?;
    Some((epoch.parse().ok()?, user))
}
