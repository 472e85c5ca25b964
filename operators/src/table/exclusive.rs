//! Local storage on which publishing a snapshot or a schema is exclusive and durable.
//!
//! The `paimon` crate publishes by "exists, then rename". A plain rename overwrites a rival's
//! snapshot, and opendal never syncs a directory.

use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::Arc;

use opendal::raw::{
    OpCopier, OpCopy, OpCreateDir, OpList, OpPresign, OpRead, OpRename, OpStat, OpWrite,
    RpCreateDir, RpPresign, RpRename, RpStat, Service, ServiceInfo, Servicer, new_std_io_error,
    new_task_join_error, oio,
};
use opendal::{Capability, Error, ErrorKind, OperationContext, Operator, Result};
use tempfile::TempPath;

pub(super) fn local_operator() -> Result<Operator> {
    let (context, inner) = Operator::new(opendal_service_fs::Fs::default().root("/"))?.into_parts();
    Ok(Operator::from_parts(context, Arc::new(Exclusive(inner))))
}

#[derive(Debug)]
struct Exclusive(Servicer);

fn is_published_name(path: &str) -> bool {
    let numbered = path.trim_end_matches(|letter: char| letter.is_ascii_digit());
    numbered.ends_with("/snapshot/snapshot-") || numbered.ends_with("/schema/schema-")
}

fn publish(draft: &Path, target: &Path) -> io::Result<()> {
    let sync = |dir: &Path| File::open(dir)?.sync_all();
    // The metadata folder, the table, the database and the warehouse.
    let folders: Vec<_> = target.ancestors().skip(1).take(4).collect();
    let is_snapshot = folders[0].ends_with("snapshot");
    if is_snapshot {
        sync(&folders[1].join("manifest"))?;
        sync(folders[1])?;
    }
    TempPath::try_from_path(draft)?.persist_noclobber(target)?;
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
        if !is_published_name(to) {
            return self.0.rename(cx, from, to, op).await;
        }
        let (draft, target) = (Path::new("/").join(from), Path::new("/").join(to));
        let published = tokio::task::spawn_blocking(move || publish(&draft, &target)).await;
        match published.map_err(new_task_join_error)? {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => {
                // The crate hides a rename's error behind that of its fallback.
                tracing::warn!(%error, path = to, "cannot publish");
                Err(new_std_io_error(error))
            }
            published => published.map(|()| RpRename::default()).map_err(new_std_io_error),
        }
    }

    fn write(&self, cx: &Context, path: &str, op: OpWrite) -> Result<Self::Writer> {
        if is_published_name(path) {
            // The crate's fallback after a failed rename. A crash would leave half a snapshot.
            return Err(Error::new(ErrorKind::Unsupported, "the snapshot's atomic rename failed"));
        }
        self.0.write(cx, path, op)
    }

    fn info(&self) -> ServiceInfo {
        self.0.info()
    }

    fn capability(&self) -> Capability {
        self.0.capability()
    }

    async fn create_dir(&self, cx: &Context, path: &str, op: OpCreateDir) -> Result<RpCreateDir> {
        self.0.create_dir(cx, path, op).await
    }

    async fn stat(&self, cx: &Context, path: &str, op: OpStat) -> Result<RpStat> {
        self.0.stat(cx, path, op).await
    }

    fn read(&self, cx: &Context, path: &str, op: OpRead) -> Result<Self::Reader> {
        self.0.read(cx, path, op)
    }

    fn delete(&self, cx: &Context) -> Result<Self::Deleter> {
        self.0.delete(cx)
    }

    fn list(&self, cx: &Context, path: &str, op: OpList) -> Result<Self::Lister> {
        self.0.list(cx, path, op)
    }

    fn copy(
        &self,
        cx: &Context,
        from: &str,
        to: &str,
        op: OpCopy,
        copier: OpCopier,
    ) -> Result<Self::Copier> {
        self.0.copy(cx, from, to, op, copier)
    }

    async fn presign(&self, cx: &Context, path: &str, op: OpPresign) -> Result<RpPresign> {
        self.0.presign(cx, path, op).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_published_snapshot_is_never_replaced() {
        let table = tempfile::tempdir().unwrap();
        std::fs::create_dir(table.path().join("manifest")).unwrap();
        let path = |name: &str| format!("{}/snapshot/{name}", table.path().display());
        let storage = local_operator().unwrap();
        storage.write(&path("ours"), "ours").await.unwrap();
        storage.write(&path("theirs"), "theirs").await.unwrap();
        storage.rename(&path("ours"), &path("snapshot-1")).await.unwrap();
        assert!(storage.rename(&path("theirs"), &path("snapshot-1")).await.is_err());
        assert!(storage.write(&path("snapshot-1"), "theirs").await.is_err());
        assert_eq!(std::fs::read_to_string(path("snapshot-1")).unwrap(), "ours");
    }
}
