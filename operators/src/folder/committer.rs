//! Checks the folder against the job's state, publishes sealed files, and removes what killed runs
//! left.

use std::collections::HashSet;
use std::path::PathBuf;

use blobflow_runtime::{Recovery, Saved, Sink, TaskContext, TaskError, async_trait};
use blobflow_shards::{ExportError, Leftovers};
use blobflow_storage::{Folder, Storage};
use futures::{StreamExt, TryStreamExt, stream};

use super::encode::Encode;
use super::names::Names;
use super::part::Part;
use super::writer::{PartWriter, Rolling};
use crate::rows::StructError;

/// How many files one commit publishes at a time.
const PUBLISHED_AT_ONCE: usize = 4;

pub(super) struct Committer<T> {
    location: PathBuf,
    storage: Storage,
    rolling: Rolling,
    /// An error waits here for the job's start, since adding a sink cannot fail.
    encode: Result<Encode<T>, StructError>,
    run: Option<Run>,
}

impl<T> Committer<T> {
    pub(super) fn new(
        location: PathBuf,
        storage: Storage,
        rolling: Rolling,
        encode: Result<Encode<T>, StructError>,
    ) -> Self {
        Self { location, storage, rolling, encode, run: None }
    }
}

#[async_trait]
impl<T: Send + 'static> Sink for Committer<T> {
    type Writer = PartWriter<T>;

    async fn open(&mut self, recovery: &Recovery) -> Result<(), TaskError> {
        self.encode.clone()?;
        self.run = Some(Run::open(self.storage.folder(&self.location)?, recovery).await?);
        Ok(())
    }

    async fn writer(
        &mut self,
        context: &TaskContext,
        saved: &Saved,
    ) -> Result<PartWriter<T>, TaskError> {
        let run = self.run.as_mut().ok_or(TaskError::Cancelled)?;
        // The first writer opens after the recovery commit, and before any new draft exists.
        if !std::mem::replace(&mut run.has_writer, true) {
            run.survey(saved.all()?).await?;
        }
        let encode = self.encode.clone()?;
        Ok(PartWriter::new(encode, &run.folder, self.rolling, saved.share()?, context))
    }

    async fn commit(&mut self, epoch: u64, sealed: Vec<Part>) -> Result<(), TaskError> {
        self.run.as_mut().ok_or(TaskError::Cancelled)?.commit(epoch, sealed).await
    }
}

/// What the sink knows from one `open` to the next.
struct Run {
    folder: Folder,
    names: Names,
    context: TaskContext,
    /// The epochs of this sink's marks. There are several after a kill amid a commit.
    marks: Vec<u64>,
    has_writer: bool,
    leftovers: Leftovers,
}

impl Run {
    async fn open(folder: Folder, recovery: &Recovery) -> Result<Self, TaskError> {
        let (names, context) = (Names::new(recovery), recovery.context().clone());
        let folder = folder.with_draft_prefix(names.draft_prefix()).until(context.token());
        let listing = list(&folder, &context).await?;
        names.check(folder.root(), &listing)?;
        let marks = listing.iter().filter_map(|name| names.epoch_of_mark(name)).collect();
        let leftovers = Leftovers { epoch: recovery.epoch(), ..Leftovers::default() };
        Ok(Self { folder, names, context, marks, has_writer: false, leftovers })
    }

    /// Compares the folder's drafts with the checkpoint, whose unfinished files are `open`.
    async fn survey(&mut self, open: Vec<Part>) -> Result<(), TaskError> {
        let mut listing = list(&self.folder, &self.context).await?;
        let needed: HashSet<_> = open.iter().flat_map(|part| part.draft.names()).collect();
        let is_gone = |name: &&&str| listing.binary_search_by(|it| it.as_str().cmp(name)).is_err();
        if let Some(name) = needed.iter().find(is_gone) {
            return Err(ExportError::Refused(format!(
                "the job's state has rows in the unfinished file `{name}`, which {} lacks; write \
                 to the folder that has it. To change folders, start from the state of a job that \
                 was stopped or has finished",
                self.folder.root().display()
            ))
            .into());
        }
        listing.retain(|name| self.names.is_draft(name) && !needed.contains(name.as_str()));
        self.leftovers.names = listing;
        let (folder, names) = (self.folder.clone(), self.names.clone());
        let is_own = move |name: &str| names.is_draft(name) || names.epoch_of_part(name).is_some();
        match self.context.blocking(move || folder.open_uploads(is_own)).await? {
            Ok(uploads) => self.leftovers.uploads = uploads,
            Err(error) => tracing::warn!("uploads that a killed run left stay: {}", error.cause),
        }
        Ok(())
    }

    async fn commit(&mut self, epoch: u64, sealed: Vec<Part>) -> Result<(), TaskError> {
        // The mark comes first, so that older state is refused as soon as any file may be visible.
        // A job that has published nothing yet marks the folder too, which guards its drafts.
        if !sealed.is_empty() || self.marks.is_empty() {
            self.mark(if sealed.is_empty() { 0 } else { epoch }).await?;
        }
        let is_recovery = epoch == self.leftovers.epoch;
        let publish = |(nth, part): (usize, Part)| {
            let name = self.names.part(epoch, nth, part.format);
            let part = Part { is_inherited: part.is_inherited || is_recovery, ..part };
            let (folder, context) = (self.folder.clone(), self.context.clone());
            async move {
                context.fail_point("folder.publish")?;
                let rows = part.rows;
                if context.blocking(move || part.publish(&folder, &name)).await?? {
                    context.counter("committed.rows").add(rows);
                    context.counter("committed.files").add(1);
                }
                Ok::<_, TaskError>(context.fail_point("folder.published")?)
            }
        };
        let parts = stream::iter(sealed.into_iter().enumerate()).map(Ok);
        parts.try_for_each_concurrent(PUBLISHED_AT_ONCE, publish).await?;
        self.leftovers.remove_after_commit(epoch, self.folder.clone(), &self.context).await
    }

    /// Adds a mark and removes the older ones. No file is replaced, so a run that was taken over
    /// cannot lower the epoch.
    async fn mark(&mut self, epoch: u64) -> Result<(), TaskError> {
        let (folder, new) = (self.folder.clone(), self.names.mark(epoch));
        let older = std::mem::replace(&mut self.marks, vec![epoch]).into_iter();
        let older: Vec<_> = older.filter(|it| *it < epoch).map(|it| self.names.mark(it)).collect();
        let mark = move || {
            folder.create_new(&new, Default::default())?;
            older.iter().try_for_each(|name| folder.remove(name))
        };
        Ok(self.context.blocking(mark).await?.map_err(ExportError::from)?)
    }
}

/// The folder's sorted names. It makes the folder if that is missing.
async fn list(folder: &Folder, context: &TaskContext) -> Result<Vec<String>, TaskError> {
    let folder = folder.clone();
    Ok(context.blocking(move || folder.prepare()).await?.map_err(ExportError::from)?)
}
