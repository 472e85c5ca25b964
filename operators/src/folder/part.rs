//! One file of the output while it is a draft, and how it gets its name.

use blobflow_runtime::TaskError;
use blobflow_shards::ExportError;
use blobflow_shards::error::until_settled;
use blobflow_shards::index::{self, ParquetFile};
use blobflow_storage::{Draft, Folder};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) enum Format {
    JsonLines,
    /// Parquet cannot be appended to, so the draft holds Arrow batches until its commit.
    Parquet,
}

impl Format {
    pub(super) fn extension(self) -> &'static str {
        match self {
            Self::JsonLines => "jsonl",
            Self::Parquet => "parquet",
        }
    }
}

/// What a checkpoint stores of a file, whether that is still open or waits for its commit.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Part {
    pub draft: Draft,
    pub format: Format,
    pub rows: u64,
    /// Whether an earlier run wrote it. Such a draft is copied, not renamed: that checks it, and
    /// leaves out what the run added after its checkpoint.
    pub is_inherited: bool,
}

impl Part {
    /// Makes it the file `name` and removes the draft. Returns false if an earlier try of the
    /// commit has made that file. It blocks.
    pub(super) fn publish(&self, folder: &Folder, name: &str) -> Result<bool, TaskError> {
        let is_there = || folder.has(name).map_err(ExportError::from);
        let is_new = until_settled(|| {
            if is_there()? {
                return Ok(false);
            }
            match self.write(&folder.if_absent(), name) {
                // A run that was taken over may have woken, published the draft and removed it.
                Err(_) if is_there()? => Ok(false),
                written => written.map(|()| true),
            }
        })?;
        self.draft.remove(folder).map_err(ExportError::from)?;
        Ok(is_new)
    }

    fn write(&self, folder: &Folder, name: &str) -> Result<(), TaskError> {
        let first = self.draft.names().next().filter(|_| self.is_inherited);
        if let Some(first) = first
            && !folder.has(first).map_err(ExportError::from)?
        {
            return Err(ExportError::Refused(format!(
                "{} has neither `{name}` nor its draft `{first}`, and the job's last commit needs \
                 one of them; put it back until the job has started",
                folder.root().display()
            ))
            .into());
        }
        match self.format {
            Format::JsonLines if self.is_inherited => self.draft.copy_to(folder, name),
            Format::JsonLines => self.draft.publish(folder, name),
            Format::Parquet => {
                let mut file = ParquetFile::new(folder, name);
                index::for_each_plain_batch(self.draft.reader(folder), |it| Ok(file.write(&it)?))?;
                return Ok(file.finish()?);
            }
        }
        .map_err(|error| ExportError::from(error).into())
    }
}
