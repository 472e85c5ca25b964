//! Storage on which publishing a snapshot or a schema is exclusive and durable.
//!
//! The `paimon` crate checks that a name is free and then renames or writes to it. That can
//! overwrite a snapshot that another writer published in between. Also, opendal never syncs a
//! directory.
//!
//! For a table in a catalog, publishing a snapshot is a request to the catalog.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use blobflow_runtime::{BoxError, lock};
use blobflow_storage::{Bucket, describe};
use opendal::raw::{
    OpCopier, OpCopy, OpCreateDir, OpDelete, OpList, OpPresign, OpRead, OpRename, OpStat, OpWrite,
    RpCreateDir, RpPresign, RpRename, RpStat, Service, ServiceInfo, Servicer, new_std_io_error,
    new_task_join_error, oio,
};
use opendal::{
    Buffer, Capability, EntryMode, Error, ErrorKind, Metadata, OperationContext, Operator, Result,
};
use tempfile::{Builder, NamedTempFile};

use super::local_reader::{LocalReader, OnDisk, on_disk};
use super::metadata_io::{CheckedReader, naming, sealing};
use crate::base::fault::concise;
use crate::metadata::snapshots;

/// The name prefix of a file that stays in memory until it is renamed. It must be in a folder of the
/// table, such as `schema/`.
pub(crate) const DRAFT: &str = ".draft-";
/// The name prefix of the file that holds a job's number of shards.
pub(crate) const SHARDS: &str = ".shards-";

/// A catalog that publishes a table's snapshots in place of its folder.
#[async_trait::async_trait]
pub(crate) trait Publisher: std::fmt::Debug + Send + Sync {
    /// Returns false if another snapshot has taken the id. After an error the outcome is unknown.
    async fn publish(&self, json: &[u8]) -> Result<bool, BoxError>;
}

/// For the local disk unless there is a `bucket`.
pub(crate) fn operator(
    bucket: Option<Bucket>,
    attempt: Option<Arc<Attempt>>,
    publisher: Option<Arc<dyn Publisher>>,
) -> Result<Operator> {
    let (context, inner) = match &bucket {
        Some(bucket) => bucket.object("").operator().clone().into_parts(),
        None => Operator::new(opendal_service_fs::Fs::default().root("/"))?.into_parts(),
    };
    let (drafts, failure) = Default::default();
    let service = Exclusive { inner, bucket, attempt, publisher, drafts, failure };
    Ok(Operator::from_parts(context, Arc::new(service)))
}

/// One try at a commit. It sees `base` as the table's only snapshot, so it can publish only the
/// next one.
#[derive(Debug, Default)]
pub(crate) struct Attempt {
    base: i64,
    manifests: Mutex<Vec<String>>,
    published: AtomicBool,
    missing_file: OnceLock<String>,
}

impl Attempt {
    pub(crate) fn after(base: i64) -> Arc<Self> {
        Arc::new(Self { base, ..Self::default() })
    }

    /// Whether it tried to publish its snapshot, successfully or not.
    pub(crate) fn was_published(&self) -> bool {
        self.published.load(Ordering::Relaxed)
    }

    /// The name of a data file that it looked for and did not find.
    pub(crate) fn missing_file(&self) -> Option<String> {
        self.missing_file.get().cloned()
    }

    /// The names of the files that it wrote into `manifest/`.
    pub(crate) fn manifests(&self) -> Vec<String> {
        lock(&self.manifests).clone()
    }
}

type Drafts = Arc<Mutex<HashMap<String, Buffer>>>;

#[derive(Debug)]
struct Exclusive {
    inner: Servicer,
    bucket: Option<Bucket>,
    attempt: Option<Arc<Attempt>>,
    publisher: Option<Arc<dyn Publisher>>,
    drafts: Drafts,
    /// Why the last snapshot or schema was not published.
    failure: Mutex<Option<String>>,
}

impl Exclusive {
    /// The catalog's publisher, if `path` is a snapshot or its draft.
    fn publisher_of(&self, path: &str) -> Option<&dyn Publisher> {
        self.publisher.as_deref().filter(|_| last_parts(path).0 == "snapshot")
    }

    fn take_draft(&self, path: &str) -> Result<Buffer> {
        let draft = lock(&self.drafts).remove(path);
        draft.ok_or_else(|| Error::new(ErrorKind::NotFound, "no such draft"))
    }

    async fn publish(&self, from: &str, to: &str) -> Result<()> {
        let (draft, target) = (self.take_draft(from)?, Path::new("/").join(to));
        let Some(publisher) = self.publisher_of(to) else {
            return match &self.bucket {
                Some(bucket) => bucket.object(to).create(draft).await,
                None => blocking(move || publish(&draft, &target)).await,
            };
        };
        let snapshot = draft.to_vec();
        if self.bucket.is_none() {
            blocking(move || sync_manifests(&target)).await?;
        }
        match publisher.publish(&snapshot).await {
            Ok(true) => Ok(()),
            Ok(false) => Err(Error::new(ErrorKind::AlreadyExists, "another commit came first")),
            Err(cause) => Err(Error::new(ErrorKind::Unexpected, concise(cause).to_string())),
        }
    }
}

async fn blocking(work: impl FnOnce() -> io::Result<()> + Send + 'static) -> Result<()> {
    tokio::task::spawn_blocking(work).await.map_err(new_task_join_error)?.map_err(new_std_io_error)
}

struct MemoryWriter(Drafts, String, Vec<u8>);

impl oio::Write for MemoryWriter {
    async fn write(&mut self, bytes: Buffer) -> Result<()> {
        self.2.extend(bytes.flatten());
        Ok(())
    }

    async fn close(&mut self) -> Result<Metadata> {
        lock(&self.0).insert(self.1.clone(), std::mem::take(&mut self.2).into());
        Ok(Metadata::new(EntryMode::FILE))
    }

    async fn abort(&mut self) -> Result<()> {
        Ok(())
    }
}

/// opendal looks whether a local file exists, and fails if another process then deletes it first.
struct IdempotentDeleter(oio::Deleter);

impl oio::Delete for IdempotentDeleter {
    async fn delete(&mut self, path: &str, op: OpDelete) -> Result<()> {
        match self.0.delete(path, op).await {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            deleted => deleted,
        }
    }

    async fn close(&mut self) -> Result<()> {
        self.0.close().await
    }
}

struct OneEntry(Option<oio::Entry>);

impl oio::List for OneEntry {
    async fn next(&mut self) -> Result<Option<oio::Entry>> {
        Ok(self.0.take())
    }
}

/// A file's own folder and its name.
fn last_parts(path: &str) -> (&str, &str) {
    let mut parts = path.rsplit('/');
    let name = parts.next().unwrap_or_default();
    (parts.next().unwrap_or_default(), name)
}

fn is_published_name(path: &str) -> bool {
    let (folder, name) = last_parts(path);
    let numbered = name.trim_end_matches(|letter: char| letter.is_ascii_digit());
    matches!((folder, numbered), ("snapshot", "snapshot-") | ("schema", "schema-"))
        || (folder == "blobflow" && name.starts_with(SHARDS))
}

fn is_draft_name(path: &str) -> bool {
    let (folder, name) = last_parts(path);
    name.starts_with(DRAFT) || (folder == "snapshot" && name.contains(".tmp-"))
}

fn sync(folder: &Path) -> io::Result<()> {
    File::open(folder)?.sync_all()
}

/// Makes the names of the manifests durable, before the `snapshot` that refers to them exists.
fn sync_manifests(snapshot: &Path) -> io::Result<()> {
    let table = snapshot.ancestors().nth(2).ok_or(io::ErrorKind::InvalidInput)?;
    sync(&table.join("manifest"))?;
    sync(table)
}

/// Writes a durable file that is ready to be renamed to `target`. `neighbour` is any file in a folder
/// of the table.
fn stage(bytes: &Buffer, neighbour: &Path, target: &Path) -> io::Result<NamedTempFile> {
    let table = neighbour.ancestors().nth(2).ok_or(io::ErrorKind::InvalidInput)?;
    let folder = table.join("blobflow/.drafts");
    fs::create_dir_all(&folder)?;
    // A live process locks its draft. On NFS, other machines would not see a lock on a folder.
    for path in fs::read_dir(&folder)?.flatten().map(|entry| entry.path()) {
        if let Ok(left) = File::options().write(true).open(&path)
            && left.try_lock().is_ok()
        {
            let _ = fs::remove_file(path);
        }
    }
    let mut draft = loop {
        let draft = Builder::new().make_in(&folder, |path| File::create_new(path))?;
        draft.as_file().lock()?;
        // Another process may have taken it for a leftover first.
        if draft.path().try_exists()? {
            break draft;
        }
    };
    draft.write_all(&bytes.to_bytes())?;
    draft.as_file().sync_all()?;
    target.parent().map(fs::create_dir_all).transpose()?;
    Ok(draft)
}

fn publish(draft: &Buffer, target: &Path) -> io::Result<()> {
    let draft = stage(draft, target, target)?;
    // The metadata folder, the table, the database and the warehouse.
    let folders: Vec<_> = target.ancestors().skip(1).take(4).collect();
    let is_snapshot = folders[0].ends_with("snapshot");
    if is_snapshot {
        sync_manifests(target)?;
    }
    draft.persist_noclobber(target)?;
    folders.into_iter().take(if is_snapshot { 1 } else { 4 }).try_for_each(sync)
}

type Context = OperationContext;

impl Service for Exclusive {
    type Reader = oio::Reader;
    type Writer = oio::Writer;
    type Lister = oio::Lister;
    type Deleter = oio::Deleter;
    type Copier = oio::Copier;

    async fn rename(&self, cx: &Context, from: &str, to: &str, op: OpRename) -> Result<RpRename> {
        if !is_draft_name(from) {
            return self.inner.rename(cx, from, to, op).await;
        } else if !is_published_name(to) {
            let (draft, [from, to]) =
                (self.take_draft(from)?, [from, to].map(|path| Path::new("/").join(path)));
            let replace = move || Ok(stage(&draft, &from, &to)?.persist(&to).map(drop)?);
            return blocking(replace).await.map(|()| RpRename::default());
        }
        let mut published = self.publish(from, to).await;
        if published.is_ok() && self.publisher.is_none() {
            let storage = Operator::from_parts(cx.clone(), self.inner.clone());
            published = check_published(&storage, to).await;
        }
        if let Err(error) = &published
            && !matches!(error.kind(), ErrorKind::AlreadyExists | ErrorKind::ConditionNotMatch)
        {
            // The `paimon` crate drops this error, and reports that of its fallback in `write`.
            *lock(&self.failure) = Some(describe(error));
        }
        published.map(|()| RpRename::default())
    }

    fn write(&self, cx: &Context, path: &str, op: OpWrite) -> Result<Self::Writer> {
        if is_published_name(path) {
            // After a failed rename the `paimon` crate writes directly. Refuse that, as it could
            // overwrite another writer's snapshot.
            let failure = lock(&self.failure).take();
            let failure = failure.unwrap_or_else(|| "the snapshot could not be published".into());
            return Err(Error::new(ErrorKind::Unsupported, failure));
        }
        match (&self.attempt, last_parts(path)) {
            (Some(attempt), ("manifest", name)) => lock(&attempt.manifests).push(name.to_owned()),
            (Some(attempt), ("snapshot", _)) => attempt.published.store(true, Ordering::Relaxed),
            _ => {}
        }
        if is_draft_name(path) {
            return Ok(Box::new(MemoryWriter(self.drafts.clone(), path.to_owned(), Vec::new())));
        }
        Ok(sealing(path, self.inner.write(cx, path, op)?))
    }

    fn read(&self, cx: &Context, path: &str, op: OpRead) -> Result<Self::Reader> {
        if self.attempt.is_some() && last_parts(path) == ("snapshot", "LATEST") {
            return Err(Error::new(ErrorKind::NotFound, "a commit knows its base"));
        }
        let reader = self.inner.read(cx, path, op)?;
        let inner =
            if self.bucket.is_some() { reader } else { Box::new(LocalReader::new(path, reader)) };
        let storage = Operator::from_parts(cx.clone(), self.inner.clone());
        let checked = CheckedReader { path: path.to_owned(), inner, storage };
        Ok(if self.bucket.is_some() { Box::new(checked) } else { Box::new(OnDisk(checked)) })
    }

    fn list(&self, cx: &Context, path: &str, op: OpList) -> Result<Self::Lister> {
        match &self.attempt {
            Some(attempt) if last_parts(path) == ("snapshot", "") => {
                let base = format!("{}snapshot-{}", path.trim_start_matches('/'), attempt.base);
                let entry = oio::Entry::new(&base, Metadata::new(EntryMode::FILE));
                Ok(Box::new(OneEntry((attempt.base > 0).then_some(entry))))
            }
            _ if self.bucket.is_some() => self.inner.list(cx, path, op),
            _ => Ok(Box::new(OnDisk(self.inner.list(cx, path, op)?))),
        }
    }

    async fn create_dir(&self, cx: &Context, path: &str, op: OpCreateDir) -> Result<RpCreateDir> {
        match self.bucket {
            // Buckets need no folders, and a folder marker would cost a request for each data file.
            Some(_) => Ok(RpCreateDir::default()),
            None => self.inner.create_dir(cx, path, op).await,
        }
    }

    fn info(&self) -> ServiceInfo {
        self.inner.info()
    }

    fn capability(&self) -> Capability {
        Capability { rename: true, ..self.inner.capability() }
    }

    async fn stat(&self, cx: &Context, path: &str, op: OpStat) -> Result<RpStat> {
        let (stat, (folder, name)) = (self.inner.stat(cx, path, op), last_parts(path));
        let found = if self.bucket.is_some() { stat.await } else { on_disk(stat).await };
        if let (Some(attempt), Err(error)) = (&self.attempt, &found)
            && error.kind() == ErrorKind::NotFound
            && folder.starts_with("bucket-")
        {
            attempt.missing_file.get_or_init(|| name.to_owned());
        }
        found.map_err(naming(path))
    }

    fn delete(&self, cx: &Context) -> Result<Self::Deleter> {
        let deleter: oio::Deleter = Box::new(IdempotentDeleter(self.inner.delete(cx)?));
        Ok(if self.bucket.is_some() { deleter } else { Box::new(OnDisk(deleter)) })
    }

    fn copy(
        &self,
        cx: &Context,
        from: &str,
        to: &str,
        op: OpCopy,
        copier: OpCopier,
    ) -> Result<Self::Copier> {
        self.inner.copy(cx, from, to, op, copier)
    }

    async fn presign(&self, cx: &Context, path: &str, op: OpPresign) -> Result<RpPresign> {
        self.inner.presign(cx, path, op).await
    }
}

/// Deletes the snapshot that was just published at `path` and fails, if its id has expired. It may
/// have expired before or after it was published, so the commit's outcome is unknown.
async fn check_published(storage: &Operator, path: &str) -> opendal::Result<()> {
    let id_of = |name: &str| name.strip_prefix("snapshot-")?.parse::<i64>().ok();
    let Some((folder, name)) = path.rsplit_once('/') else { return Ok(()) };
    let Some(id) = id_of(name) else { return Ok(()) };
    let hint = match storage.read(&format!("{folder}/EARLIEST")).await {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        hint => snapshots::parse_hint(&hint?.to_bytes()),
    };
    if hint <= Some(id) {
        return Ok(());
    }
    // After a rollback the hint may be wrong.
    let files = storage.list(&format!("{folder}/")).await?;
    if !files.iter().any(|file| id_of(file.name()) >= hint) {
        return Ok(());
    }
    storage.delete(path).await?;
    Err(Error::new(ErrorKind::AlreadyExists, "the snapshot's id has expired"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_published_snapshot_is_never_replaced() {
        let table = tempfile::tempdir().unwrap();
        std::fs::create_dir(table.path().join("manifest")).unwrap();
        let path = |name: &str| format!("{}/snapshot/{name}", table.path().display());
        let storage = operator(None, None, None).unwrap();
        storage.write(&path(".draft-ours"), "ours").await.unwrap();
        storage.write(&path(".draft-theirs"), "theirs").await.unwrap();
        storage.rename(&path(".draft-ours"), &path("snapshot-1")).await.unwrap();
        assert!(storage.rename(&path(".draft-theirs"), &path("snapshot-1")).await.is_err());
        assert!(storage.write(&path("snapshot-1"), "theirs").await.is_err());
        assert_eq!(std::fs::read_to_string(path("snapshot-1")).unwrap(), "ours");
    }
}
