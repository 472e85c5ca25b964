//! A local folder or a folder in a bucket, with the same few operations on both.

use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use blobflow_runtime::{CancellationToken, TaskContext};
use bytes::{Buf, Bytes};
use futures::{StreamExt, TryStreamExt, stream};
use tempfile::TempPath;
use tokio_util::task::AbortOnDropHandle;

use crate::buckets::condition::Condition;
use crate::requests::runtime::runtime;
use crate::{
    Object, OpenUpload, OutputError, Outputs, RangeReader, Storage, StorageError, as_url, io_error,
    wait,
};

/// The size of one ranged request while an object is read.
const READ_SIZE: u64 = 8 << 20;
const BUFFER: usize = 256 << 10;
const PUTS_AT_ONCE: usize = 32;
/// How long a failed upload waits for the store to discard its parts.
const ABORT_GRACE: Duration = Duration::from_secs(1);

/// A folder whose files appear whole or not at all. Every method that returns a `Result` blocks.
///
/// Unfinished files are *drafts*: hidden files at the top of the folder, whose names share a prefix.
#[derive(Clone, Debug)]
pub struct Folder {
    root: PathBuf,
    object: Option<Object>,
    draft_prefix: String,
    pub(crate) stop: CancellationToken,
    condition: Condition,
}

impl Folder {
    /// A local folder, which need not exist.
    pub fn local(root: impl Into<PathBuf>) -> Self {
        let (draft_prefix, stop) = (".blobflow-draft-".to_owned(), CancellationToken::new());
        Self { root: root.into(), object: None, draft_prefix, stop, condition: Condition::Any }
    }

    /// The folder that `object` names.
    pub fn in_bucket(object: Object) -> Self {
        let folder = Self::local(object.url());
        Self { object: Some(object), ..folder }
    }

    /// The folder `name` in this one.
    #[must_use]
    pub fn subfolder(&self, name: &str) -> Self {
        let object = self.object.as_ref().map(|it| it.join(name));
        Self { root: self.root.join(name), object, ..self.clone() }
    }

    /// Gives drafts another prefix, so that several writers can share the folder.
    #[must_use]
    pub fn with_draft_prefix(&self, prefix: String) -> Self {
        Self { draft_prefix: prefix, ..self.clone() }
    }

    /// Makes every wait for the store end when `stop` is cancelled.
    #[must_use]
    pub fn until(&self, stop: &CancellationToken) -> Self {
        Self { stop: stop.clone(), ..self.clone() }
    }

    /// Makes a file that is [created](Self::create) or published fail with `AlreadyExists` rather
    /// than replace another. The caller then looks again.
    #[must_use]
    pub fn if_absent(&self) -> Self {
        Self { condition: Condition::Absent, ..self.clone() }
    }

    /// Like [`Folder::if_absent`], but it may replace the file `name` as that is now.
    pub fn if_unchanged(&self, name: &str) -> Result<Self, OutputError> {
        let remote = async |it| Condition::of_object(&it).await;
        Ok(Self { condition: self.on(name, Condition::of_file, remote)?, ..self.clone() })
    }

    /// The folder's path, or its URL in a bucket.
    pub fn root(&self) -> &Path {
        &self.root
    }

    /// Whether it is in a bucket.
    pub fn is_remote(&self) -> bool {
        self.object.is_some()
    }

    /// Prepares one task to write [`OutputFile`](crate::OutputFile)s here.
    pub fn outputs(&self, context: &TaskContext) -> Arc<Outputs> {
        Outputs::new(&self.root, self.object.as_ref().map(|it| it.bucket.clone()), context)
    }

    /// Returns a name for a draft that no other file has.
    pub fn new_draft(&self) -> String {
        format!("{}{}", self.draft_prefix, uuid::Uuid::new_v4().simple())
    }

    /// Whether `name` is that of one of its drafts.
    pub fn is_draft(&self, name: &str) -> bool {
        name.starts_with(&self.draft_prefix)
    }

    /// Creates the folder if it is missing, and lists it.
    pub fn prepare(&self) -> Result<Vec<String>, OutputError> {
        self.on("", |path| fs::create_dir_all(path), async |_| Ok(()))?;
        self.list("")
    }

    /// The sorted names of the files and folders in `subfolder`, which may be empty or missing.
    pub fn list(&self, subfolder: &str) -> Result<Vec<String>, OutputError> {
        let local = |path: &Path| match fs::read_dir(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
            entries => entries?.map(|it| Ok(it?.file_name().to_string_lossy().into())).collect(),
        };
        let mut names: Vec<String> = self.on(subfolder, local, async |object| {
            let prefix = object.join("").key;
            let entries = object.operator().list(&prefix).await?;
            let names = entries.iter().filter_map(|entry| entry.path().strip_prefix(&prefix));
            let names = names.map(|name| name.trim_end_matches('/').to_owned());
            Ok(names.filter(|name| !name.is_empty()).collect())
        })?;
        names.sort_unstable();
        Ok(names)
    }

    /// The names and sizes of the files in `subfolder`, in no order.
    pub fn sizes_in(&self, subfolder: &str) -> Result<Vec<(String, u64)>, OutputError> {
        let local = |path: &Path| {
            let mut files = Vec::new();
            for entry in fs::read_dir(path)? {
                let entry = entry?;
                let file = entry.path().metadata().ok().filter(fs::Metadata::is_file);
                files.extend(file.map(|it| (entry.file_name().to_string_lossy().into(), it.len())));
            }
            Ok(files)
        };
        self.on(subfolder, local, async |object| {
            let entries = object.operator().list(&object.join("").key).await?.into_iter();
            let files = entries.filter(|entry| entry.metadata().is_file());
            Ok(files.map(|it| (it.name().to_owned(), it.metadata().content_length())).collect())
        })
    }

    /// The unfinished uploads to those files of the folder for whose names `is_wanted` is true.
    pub fn open_uploads(
        &self,
        is_wanted: impl Fn(&str) -> bool,
    ) -> Result<Vec<OpenUpload>, OutputError> {
        let Some(folder) = &self.object else { return Ok(Vec::new()) };
        let found = wait(&self.stop, folder.open_uploads()).flatten();
        let (mut found, prefix) =
            (found.map_err(OutputError::at(&self.root))?, folder.join("").key);
        let is_wanted = |name: &str| !name.contains('/') && is_wanted(name);
        found.retain(|it| it.object.key.strip_prefix(&prefix).is_some_and(is_wanted));
        Ok(found)
    }

    /// A reader for the file `name`. It makes no request.
    pub fn range_reader(&self, name: &str) -> RangeReader {
        RangeReader::new(self.root.join(name), self.object.as_ref().map(|it| it.join(name)))
    }

    /// The size of the file `name`, or `None` if there is no such file.
    pub fn size_of(&self, name: &str) -> Result<Option<u64>, OutputError> {
        let size = self.on(
            name,
            |path| Ok(path.metadata()?.len()),
            async |it| Ok(it.operator().stat(&it.key).await?.content_length()),
        );
        unless_missing(size)
    }

    /// Whether the file `name` exists.
    pub fn has(&self, name: &str) -> Result<bool, OutputError> {
        Ok(self.size_of(name)?.is_some())
    }

    /// Removes a file, if it exists.
    pub fn remove(&self, name: &str) -> Result<(), OutputError> {
        let remote = async |it: Object| it.operator().delete(&it.key).await;
        unless_missing(self.on(name, |path| fs::remove_file(path), remote)).map(drop)
    }

    /// Reads the first `size` bytes of a file.
    pub fn open(&self, name: &str, size: u64) -> Result<Box<dyn Read + Send>, OutputError> {
        if let Some(folder) = &self.object {
            let (object, stop, unread) = (folder.join(name), self.stop.clone(), Bytes::new());
            return Ok(Box::new(ObjectReader { object, stop, size, asked: 0, next: None, unread }));
        }
        let path = self.root.join(name);
        let file = File::open(&path).map_err(OutputError::at(&path))?;
        Ok(Box::new(BufReader::with_capacity(BUFFER, file.take(size))))
    }

    /// Reads a range that lies within the file.
    pub fn read_range(&self, name: &str, range: Range<u64>) -> Result<Bytes, OutputError> {
        let Range { start, end } = range;
        let local = |path: &Path| {
            let mut bytes = vec![0; (end - start) as usize];
            File::open(path)?.read_exact_at(&mut bytes, start).map(|()| bytes.into())
        };
        self.on(name, local, async |it| {
            Ok(it.operator().read_with(&it.key).range(start..end).await?.to_bytes())
        })
    }

    /// Starts a file that replaces any other of this name once it is finished.
    pub fn create(&self, name: &str) -> Result<WholeFile, OutputError> {
        let local = |_: &Path| {
            fs::create_dir_all(&self.root)?;
            let draft = self.root.join(self.new_draft());
            let file = BufWriter::with_capacity(BUFFER, File::create_new(&draft)?);
            Ok(Unfinished::Local(file, TempPath::try_from_path(draft)?))
        };
        let target = self.on(name, local, async |object| {
            let condition = self.condition.within_reach_of(&object);
            let (writer, part) = (Some(condition.writer(&object).await?), Vec::new());
            Ok(Unfinished::Remote(Multipart { object, condition, writer, part, parts_sent: 0 }))
        })?;
        Ok(WholeFile { folder: self.clone(), name: name.to_owned(), target })
    }

    /// Reads a whole file, or gives `None` if there is no such file.
    pub fn read_if_present(&self, name: &str) -> Result<Option<Bytes>, OutputError> {
        let remote = async |it: Object| Ok(it.operator().read(&it.key).await?.to_bytes());
        unless_missing(self.on(name, |path| fs::read(path).map(Bytes::from), remote))
    }

    /// Creates a durable file, and the folder if it is missing. Returns false if the name is taken,
    /// which in a bucket may be by an earlier try of the same request.
    pub fn create_new(&self, name: &str, bytes: Bytes) -> Result<bool, OutputError> {
        let local = |path: &Path| {
            let missing = self.root.ancestors().take_while(|it| !it.exists()).count();
            fs::create_dir_all(&self.root)?;
            let draft = self.root.join(self.new_draft());
            let (mut file, draft) = (File::create_new(&draft)?, TempPath::try_from_path(draft)?);
            file.write_all(&bytes).and_then(|()| file.sync_all())?;
            match draft.persist_noclobber(path) {
                Err(taken) if taken.error.kind() == io::ErrorKind::AlreadyExists => {
                    return Ok(false);
                }
                published => published?,
            }
            let mut changed = self.root.ancestors().take(missing + 1).filter(|it| it.exists());
            changed.try_for_each(|folder| File::open(folder)?.sync_all()).map(|()| true)
        };
        self.on(name, local, async |it| match it.create(bytes.clone().into()).await {
            Err(error) if error.kind() == opendal::ErrorKind::ConditionNotMatch => Ok(false),
            // A table refuses such a store, and the processes of a download write the same.
            Err(error) if error.to_string().contains("NotImplemented") => {
                it.operator().write(&it.key, bytes.clone()).await.map(|_| true)
            }
            created => created.map(|()| true),
        })
    }

    /// Writes many small files. Local ones are durable only after [`Folder::sync_files`].
    pub fn write_all(&self, files: Vec<(String, Bytes)>) -> Result<(), OutputError> {
        if let Some(folder) = &self.object {
            let puts = stream::iter(files).map(Ok).try_for_each_concurrent(PUTS_AT_ONCE, |file| {
                let object = folder.join(&file.0);
                async move { object.operator().write(&object.key, file.1).await.map(drop) }
            });
            return self.wait(puts).map_err(OutputError::at(&self.root));
        }
        for (name, bytes) in files {
            let (draft, path) = (self.root.join(self.new_draft()), self.root.join(name));
            let written =
                fs::write(&draft, bytes).and_then(|()| self.move_into_place(&draft, &path));
            written.map_err(OutputError::at(&path))?;
        }
        Ok(())
    }

    /// Makes all local files durable. One `syncfs` costs far less than an fsync for each small file.
    pub fn sync_files(&self) -> Result<(), OutputError> {
        self.on("", |path| Ok(rustix::fs::syncfs(File::open(path)?)?), async |_| Ok(()))
    }

    /// Gives a local draft, which is already synced, its final name.
    pub(crate) fn rename(&self, draft: &Path, name: &str) -> Result<(), OutputError> {
        let path = self.root.join(name);
        let mut folders = path.ancestors().skip(1).take_while(|it| it.starts_with(&self.root));
        self.move_into_place(draft, &path)
            .and_then(|()| folders.try_for_each(|folder| File::open(folder)?.sync_all()))
            .map_err(OutputError::at(&path))
    }

    /// Renames a file, and creates its new folder if that is missing.
    fn move_into_place(&self, from: &Path, to: &Path) -> io::Result<()> {
        match (self.condition.rename(from, to), to.parent()) {
            (Err(error), Some(parent)) if error.kind() == io::ErrorKind::NotFound => {
                fs::create_dir_all(parent).and_then(|()| self.condition.rename(from, to))
            }
            (result, _) => result,
        }
    }

    /// Runs `local` on the path of `name`, or `remote` on its object.
    fn on<T>(
        &self,
        name: &str,
        local: impl FnOnce(&Path) -> io::Result<T>,
        remote: impl AsyncFnOnce(Object) -> opendal::Result<T>,
    ) -> Result<T, OutputError> {
        let path = self.root.join(name);
        match &self.object {
            None => local(&path),
            Some(folder) => self.wait(remote(folder.join(name))),
        }
        .map_err(OutputError::at(&path))
    }

    fn wait<T>(&self, request: impl Future<Output = opendal::Result<T>>) -> io::Result<T> {
        wait(&self.stop, request)?.map_err(io_error)
    }
}

impl Storage {
    /// The local folder or the folder in a bucket at `location`. It makes no request.
    #[doc(hidden)]
    pub fn folder(&self, location: impl AsRef<Path>) -> Result<Folder, StorageError> {
        Ok(match as_url(location.as_ref()) {
            Some(url) => Folder::in_bucket(self.object(url.trim_end_matches('/'))?),
            None => Folder::local(location.as_ref()),
        })
    }
}

fn unless_missing<T>(result: Result<T, OutputError>) -> Result<Option<T>, OutputError> {
    match result {
        Err(error) if error.cause.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

/// A file that gets its name when it is finished. Dropping it leaves nothing behind.
pub struct WholeFile {
    folder: Folder,
    name: String,
    target: Unfinished,
}

enum Unfinished {
    Local(BufWriter<File>, TempPath),
    Remote(Multipart),
}

impl WholeFile {
    /// Makes the file durable, and then visible.
    pub fn finish(self) -> Result<(), OutputError> {
        let Self { folder, name, target } = self;
        let path = folder.root.join(&name);
        match target {
            Unfinished::Local(mut file, draft) => {
                let synced = file.flush().and_then(|()| file.get_ref().sync_all());
                synced.map_err(OutputError::at(&path))?;
                folder.rename(&draft, &name)
            }
            Unfinished::Remote(upload) => upload.complete(&folder).map_err(OutputError::at(&path)),
        }
    }
}

impl Write for WholeFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.folder.stop.is_cancelled() {
            return Err(io::Error::other(blobflow_runtime::Cancelled));
        }
        match &mut self.target {
            Unfinished::Local(file, _) => file.write(bytes),
            Unfinished::Remote(upload) => upload.write(bytes, &self.folder),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// An upload under its final key. Unlike an `OutputFile`, it never deletes that key on failure,
/// because another run of the job may have published it meanwhile.
struct Multipart {
    object: Object,
    condition: Condition,
    /// `None` once the upload is complete.
    writer: Option<opendal::Writer>,
    part: Vec<u8>,
    parts_sent: u32,
}

impl Multipart {
    fn write(&mut self, bytes: &[u8], folder: &Folder) -> io::Result<usize> {
        let size = self.object.bucket.part_sizes().of(self.parts_sent)? as usize;
        let count = bytes.len().min(size - self.part.len());
        self.part.extend_from_slice(&bytes[..count]);
        if self.part.len() == size {
            self.send_part(folder)?;
        }
        Ok(count)
    }

    fn send_part(&mut self, folder: &Folder) -> io::Result<()> {
        self.parts_sent += 1;
        let part = std::mem::take(&mut self.part);
        self.writer.as_mut().map_or(Ok(()), |writer| folder.wait(writer.write(part)))
    }

    fn complete(mut self, folder: &Folder) -> io::Result<()> {
        self.send_part(folder)?;
        if let Some(writer) = &mut self.writer
            && let Err(error) = wait(&folder.stop, writer.close())?
        {
            return Err(wait(&folder.stop, self.condition.explain(error, &self.object))?);
        }
        self.writer = None;
        Ok(())
    }
}

impl Drop for Multipart {
    fn drop(&mut self) {
        if let Some(mut writer) = self.writer.take() {
            // If this fails, the bucket's lifecycle rule for incomplete uploads removes the parts.
            let abort = async { tokio::time::timeout(ABORT_GRACE, writer.abort()).await };
            let _ = wait(&CancellationToken::new(), abort);
        }
    }
}

/// Reads an object range by range, with the next request already under way.
struct ObjectReader {
    object: Object,
    stop: CancellationToken,
    size: u64,
    /// The end of the last range that was requested.
    asked: u64,
    next: Option<AbortOnDropHandle<opendal::Result<opendal::Buffer>>>,
    unread: Bytes,
}

impl ObjectReader {
    fn ask(&mut self) -> io::Result<()> {
        if self.next.is_none() && self.asked < self.size {
            let range = self.asked..self.size.min(self.asked + READ_SIZE);
            let object = self.object.clone();
            self.asked = range.end;
            let read = async move { object.operator().read_with(&object.key).range(range).await };
            self.next = Some(AbortOnDropHandle::new(runtime()?.spawn(read)));
        }
        Ok(())
    }
}

impl Read for ObjectReader {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        if self.unread.is_empty() {
            self.ask()?;
            let Some(next) = self.next.take() else { return Ok(0) };
            self.unread = wait(&self.stop, next)??.map_err(io_error)?.to_bytes();
            self.ask()?;
        }
        (&mut self.unread).reader().read(into)
    }
}
