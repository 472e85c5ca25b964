//! Writes samples as plain files.

use std::fs::{self, File};
use std::path::PathBuf;

use blobflow_runtime::{
    Recovery, Saved, Sink, SinkWriter, Snapshot, TaskContext, TaskError, async_trait,
};
use blobflow_storage::Folder;

use crate::error::ExportError;
use crate::sample::Sample;
use crate::sink::leftovers::Leftovers;

/// Writes each [`Sample`]'s files into one folder, replacing any of the same name.
///
/// A file gets its name once it is whole. After a crash, those since the last checkpoint are
/// written again. It keeps the counters `written.rows`, `committed.rows`, `committed.samples` and
/// `committed.bytes`.
///
/// ```
/// # use blobflow::runtime::Stream;
/// use blobflow::export::{FileSink, Sample};
///
/// fn save(samples: Stream<Sample>) {
///     samples.sink("files", FileSink::new("photos"));
/// }
/// ```
#[must_use]
pub struct FileSink {
    folder: Folder,
    context: Option<TaskContext>,
    leftovers: Leftovers,
}

impl FileSink {
    /// Writes into `folder`, which is made if it is missing.
    pub fn new(folder: impl Into<PathBuf>) -> Self {
        Self { folder: Folder::local(folder), context: None, leftovers: Leftovers::default() }
    }
}

#[async_trait]
impl Sink for FileSink {
    type Writer = FileWriter;

    async fn open(&mut self, recovery: &Recovery) -> Result<(), TaskError> {
        // A summary shows samples, also if the run commits none.
        recovery.context().counter("committed.samples");
        let (folder, context) =
            (self.folder.clone(), self.context.insert(recovery.context().clone()));
        let mut names =
            context.blocking(move || folder.prepare()).await?.map_err(ExportError::from)?;
        names.retain(|name| self.folder.is_draft(name));
        self.leftovers = Leftovers { names, epoch: recovery.epoch(), uploads: Vec::new() };
        Ok(())
    }

    async fn writer(&mut self, context: &TaskContext, _: &Saved) -> Result<FileWriter, TaskError> {
        Ok(FileWriter { folder: self.folder.clone(), context: context.clone(), unsynced: (0, 0) })
    }

    async fn commit(&mut self, epoch: u64, sealed: Vec<(u64, u64)>) -> Result<(), TaskError> {
        let Some(context) = &self.context else { return Ok(()) };
        for (samples, bytes) in sealed {
            context.counter("committed.rows").add(samples);
            context.counter("committed.samples").add(samples);
            context.counter("committed.bytes").add(bytes);
        }
        self.leftovers.remove_after_commit(epoch, self.folder.clone(), context).await
    }
}

/// One task of a [`FileSink`]. Only the runtime uses it.
pub struct FileWriter {
    folder: Folder,
    context: TaskContext,
    /// The samples and bytes written since the last sync.
    unsynced: (u64, u64),
}

#[async_trait]
impl SinkWriter for FileWriter {
    type In = Sample;
    type Sealed = (u64, u64);

    async fn write(&mut self, mut samples: Vec<Sample>) -> Result<(), TaskError> {
        samples.retain(|sample| !sample.is_skipped());
        let members = samples.iter().flat_map(|sample| &sample.members);
        self.unsynced.0 += samples.len() as u64;
        self.unsynced.1 += members.map(|(_, content)| content.size()).sum::<u64>();
        let (folder, context) = (self.folder.clone(), self.context.clone());
        let write = move || samples.iter().try_for_each(|it| write_sample(it, &folder, &context));
        self.context.blocking(write).await?
    }

    async fn seal(&mut self, _: &mut Snapshot) -> Result<Vec<(u64, u64)>, TaskError> {
        if self.unsynced.0 == 0 {
            return Ok(Vec::new());
        }
        let folder = self.folder.clone();
        self.context.blocking(move || folder.sync_files()).await?.map_err(ExportError::from)?;
        Ok(vec![std::mem::take(&mut self.unsynced)])
    }
}

fn write_sample(sample: &Sample, folder: &Folder, context: &TaskContext) -> Result<(), TaskError> {
    for (name, content) in sample.files()? {
        let (draft, path) = (folder.root().join(folder.new_draft()), folder.root().join(name));
        let mut file = File::create_new(&draft).map_err(ExportError::output(&path))?;
        content.write_to(&mut file, &path, context)?;
        context.counter("written.bytes").add(content.size());
        fs::rename(&draft, &path).map_err(ExportError::output(&path))?;
    }
    context.counter("written.rows").add(1);
    Ok(())
}
