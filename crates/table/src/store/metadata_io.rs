//! Checks a table's metadata as it is read, so that the `paimon` crate never sees a damaged file or
//! a wrong hint, and every error names its file.

use std::io;

use opendal::raw::oio::{self, ReadStream};
use opendal::raw::{RpRead, new_std_io_error};
use opendal::{Buffer, BytesRange, Error, ErrorKind, Metadata, Operator, Result};
use paimon::spec::Snapshot;

use crate::base::fault::damaged;
use crate::base::names::name_of;
use crate::base::seal;
use crate::metadata::needed::Roots;
use crate::metadata::snapshots;

const JOURNALS: &str = "blobflow/.expiry";

/// A file's own folder and its name.
fn short(path: &str) -> &str {
    path.rmatch_indices('/').nth(1).map_or(path, |(at, _)| &path[at + 1..])
}

/// Has an error name the file at `path`, if that is gone or too short.
pub(crate) fn naming(path: &str) -> impl Fn(Error) -> Error {
    move |error| {
        let cause = std::error::Error::source(&error).and_then(|it| it.downcast_ref::<io::Error>());
        match (error.kind(), cause.map(io::Error::kind)) {
            (kind @ ErrorKind::NotFound, _) => Error::new(kind, format!("{} is gone", short(path))),
            (_, Some(kind @ io::ErrorKind::UnexpectedEof)) => {
                new_std_io_error(io::Error::new(kind, format!("{} is cut short", short(path))))
            }
            _ => error,
        }
    }
}

pub(crate) struct CheckedReader {
    pub path: String,
    pub inner: oio::Reader,
    /// For looking at the files around it, unchecked.
    pub storage: Operator,
}

impl CheckedReader {
    async fn check(&self, folder: &str, name: &str, bytes: &[u8]) -> Result<()> {
        let id = name.strip_prefix("snapshot-").and_then(|id| id.parse().ok());
        let snapshot = || serde_json::from_slice::<Snapshot>(bytes).ok();
        let is_whole = match (folder, name) {
            ("snapshot", "LATEST" | "EARLIEST") => return self.check_hint(name, bytes).await,
            ("snapshot", _) => id.is_none() || snapshot().map(|it| it.id()) == id,
            ("tag", _) => !name.starts_with("tag-") || snapshot().is_some(),
            _ => !seal::is_broken(bytes),
        };
        let error = || Error::new(ErrorKind::Unexpected, damaged(short(&self.path)).to_string());
        is_whole.then_some(()).ok_or_else(error)
    }

    /// A wrong hint reads as absent, and its reader then lists the snapshots.
    async fn check_hint(&self, name: &str, bytes: &[u8]) -> Result<()> {
        let is_sound = match snapshots::parse_hint(bytes).filter(|id| (1..i64::MAX).contains(id)) {
            Some(id) if name == "LATEST" => self.has(id).await? || self.is_lost(id).await?,
            // An expiry raises the hint first. Also, a stalled writer may publish an expired id.
            Some(id) if self.has(id - 1).await? && self.has(id - 2).await? => {
                self.is_expiring(id - 1).await? || !self.has(id - 1).await?
            }
            hint => hint.is_some(),
        };
        is_sound.then_some(()).ok_or_else(|| Error::new(ErrorKind::NotFound, "the hint is wrong"))
    }

    /// Whether the hint is right and its snapshot is gone, so that going by the others would drop a
    /// commit in silence. Each snapshot up to that one has then left two manifest lists.
    async fn is_lost(&self, latest: i64) -> Result<bool> {
        let names = self.names_in("snapshot").await?;
        let ids = names.iter().filter_map(|it| it.strip_prefix("snapshot-")?.parse::<i64>().ok());
        if ids.clone().max() >= Some(latest) {
            return Ok(false);
        }
        let manifests = self.names_in("manifest").await?;
        let lists = manifests.iter().filter(|name| name.starts_with("manifest-list-")).count();
        Ok(lists as i64 / 2 > latest - ids.min().unwrap_or(latest))
    }

    /// Whether the journal of an unfinished expiry has this snapshot.
    async fn is_expiring(&self, id: i64) -> Result<bool> {
        for name in self.names_in(JOURNALS).await?.iter().filter(|it| it.starts_with("expired-")) {
            let json = self.storage.read(&self.in_table(&format!("{JOURNALS}/{name}"))).await?;
            let snapshots = serde_json::from_slice::<Vec<Roots>>(&json.to_bytes());
            if snapshots.is_ok_and(|all| all.iter().any(|it| it.id == id)) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn in_table(&self, name: &str) -> String {
        format!("{}{name}", self.path.strip_suffix(short(&self.path)).unwrap_or_default())
    }

    async fn has(&self, snapshot: i64) -> Result<bool> {
        self.storage.exists(&self.in_table(&format!("snapshot/snapshot-{snapshot}"))).await
    }

    async fn names_in(&self, folder: &str) -> Result<Vec<String>> {
        let files = self.storage.list(&self.in_table(&format!("{folder}/"))).await?;
        Ok(files.iter().map(|file| name_of(file.path()).to_owned()).collect())
    }
}

impl oio::Read for CheckedReader {
    async fn open(&self, range: BytesRange) -> Result<(RpRead, Box<dyn oio::ReadStreamDyn>)> {
        let (reply, mut stream) = self.inner.open(range).await.map_err(naming(&self.path))?;
        match short(&self.path).split_once('/') {
            Some((folder @ ("manifest" | "snapshot" | "tag"), name)) if range.is_full() => {
                let bytes = stream.read_all().await.map_err(naming(&self.path))?.to_bytes();
                self.check(folder, name, &bytes).await?;
                Ok((reply, Box::new(bytes)))
            }
            _ => Ok((reply, stream)),
        }
    }

    async fn read(&self, range: BytesRange) -> Result<(RpRead, Buffer)> {
        self.inner.read(range).await.map_err(naming(&self.path))
    }
}

/// Gives a file in `manifest/` its [`seal`], and leaves any other as it is.
pub(crate) fn sealing(path: &str, inner: oio::Writer) -> oio::Writer {
    match short(path).starts_with("manifest/") {
        true => Box::new(SealingWriter(inner, Vec::new())),
        false => inner,
    }
}

struct SealingWriter(oio::Writer, Vec<u8>);

impl oio::Write for SealingWriter {
    async fn write(&mut self, bytes: Buffer) -> Result<()> {
        bytes.for_each(|piece| self.1.extend_from_slice(&piece));
        Ok(())
    }

    async fn close(&mut self) -> Result<Metadata> {
        seal::apply(&mut self.1);
        self.0.write(std::mem::take(&mut self.1).into()).await?;
        self.0.close().await
    }

    async fn abort(&mut self) -> Result<()> {
        self.0.abort().await
    }
}
