//! Copies of a checkpoint that are kept under a name.
//!
//! `savepoint-NAME.checkpoint` is written after the files of its keyed state, whose names get the
//! same prefix.

use super::{Checkpoint, Folder};
use crate::engine::graph::check_name;
use crate::{JobError, StateDir, StateError};

const PREFIX: &str = "savepoint-";
const CHECKPOINT: &str = "checkpoint";

#[derive(Clone, Debug)]
pub(crate) struct Savepoint {
    pub name: String,
    pub folder: Folder,
}

impl Savepoint {
    pub(crate) fn new(dir: StateDir, name: &str) -> Self {
        Self { name: name.to_owned(), folder: Folder { dir, prefix: format!("{PREFIX}{name}.") } }
    }

    fn refusal(&self, problem: &str) -> JobError {
        let (name, dir) = (&self.name, self.folder.dir.path().display());
        StateError::Savepoint(format!("the savepoint `{name}` in {dir} {problem}")).into()
    }

    /// `checkpoint` is the last one of the job whose folder this is.
    pub(crate) async fn write(&self, checkpoint: &Checkpoint) -> Result<(), JobError> {
        check_name(&self.name).map_err(JobError::Invalid)?;
        if self.folder.list().await?.iter().any(|name| name == CHECKPOINT) {
            return Err(self.refusal("exists; choose another name, or remove it first"));
        }
        for file in checkpoint.files() {
            self.folder
                .put(&file.name(), Folder::of(&self.folder.dir).read_file(&file).await?)
                .await?;
        }
        Ok(self.folder.put(CHECKPOINT, checkpoint.encode()?).await?)
    }

    pub(crate) async fn read(&self) -> Result<Checkpoint, JobError> {
        check_name(&self.name).map_err(JobError::Invalid)?;
        let Some(bytes) = self.folder.get(CHECKPOINT).await? else {
            let known = self.folder.dir.savepoints().await.unwrap_or_default();
            return Err(self.refusal(&format!("does not exist; that folder has {known:?}")));
        };
        let checkpoint = Checkpoint::decode(&bytes, &self.folder.path(CHECKPOINT))?;
        Ok(Checkpoint { origin: Some(self.name.clone()), ..checkpoint })
    }

    /// Two live jobs with one commit user would each take the other's epochs for its own.
    pub(crate) async fn check_alone(&self, sink: &str) -> Result<(), JobError> {
        if self.folder.dir.inspect(false).await?.is_some_and(|job| job.is_live()) {
            return Err(self.refusal(&format!(
                "belongs to a job that still runs, and both would commit as `{sink}`; stop that \
                 job, or give the sink a new name and destination and call `drop_state(\"{sink}\")`"
            )));
        }
        Ok(())
    }

    /// A job that has checkpoints goes on from those, if they descend from this savepoint.
    pub(crate) fn check_descent(&self, own: &Checkpoint) -> Result<(), JobError> {
        let problem = "cannot start a job that has other checkpoints; give `Job::builder` a new \
                       state folder, or drop `start_from` to resume from them";
        if own.origin.as_ref() == Some(&self.name) { Ok(()) } else { Err(self.refusal(problem)) }
    }
}

impl StateDir {
    /// The names of the [savepoints](crate::JobHandle::savepoint) here, sorted.
    pub async fn savepoints(&self) -> Result<Vec<String>, StateError> {
        let names = Folder { dir: self.clone(), prefix: PREFIX.to_owned() }.list().await?;
        let whole = names.iter().filter_map(|it| it.strip_suffix(CHECKPOINT)?.strip_suffix('.'));
        Ok(whole
            .map(str::to_owned)
            .collect::<std::collections::BTreeSet<_>>()
            .into_iter()
            .collect())
    }

    /// Deletes a savepoint. A job that started from it needs it only until its first checkpoint.
    pub async fn remove_savepoint(&self, name: &str) -> Result<(), StateError> {
        let folder = Savepoint::new(self.clone(), name).folder;
        let mut names = folder.list().await?;
        names.sort_by_key(|name| name != CHECKPOINT);
        for name in names {
            folder.delete(&name).await?;
        }
        Ok(())
    }
}
