//! Where a table is, and the files that blobflow keeps there.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use blobflow_runtime::{BoxError, StateDir};
use blobflow_storage::{self as storage, Object, Storage, StorageError};
use paimon::catalog::Identifier;
use paimon::io::FileIO;
use tokio::sync::OnceCell;

use super::rest::CatalogEntry;
use crate::TableError;
use crate::base::fault;
use crate::store::exclusive;
use crate::store::home::{Home, NoFolder};

/// A table's place in a warehouse, or in a [`RestCatalog`](crate::RestCatalog). The table need not
/// exist yet.
///
/// ```
/// use blobflow_table::Table;
///
/// let table = Table::new("/data/warehouse", "images")?;
/// assert_eq!(table.location(), "/data/warehouse/default.db/images");
/// # Ok::<(), blobflow_table::TableError>(())
/// ```
#[derive(Clone, Debug)]
pub struct Table {
    pub(crate) identifier: Identifier,
    /// Empty until a catalog has created the table. Clones share it.
    pub(crate) home: Arc<OnceCell<Home>>,
    pub(crate) catalog: Option<Arc<CatalogEntry>>,
}

impl Table {
    /// Names the table `[DATABASE.]NAME` in `warehouse`, a folder or a URL such as
    /// `s3://bucket/folder`. The database defaults to `default`.
    pub fn new(warehouse: impl AsRef<Path>, name: &str) -> Result<Self, TableError> {
        Self::with_storage(warehouse, name, &Storage::default())
    }

    /// Like [`Table::new`], with settings for the object store.
    pub fn with_storage(
        warehouse: impl AsRef<Path>,
        name: &str,
        storage: &Storage,
    ) -> Result<Self, TableError> {
        let identifier = identifier(name)?;
        let below = format!("{}.db/{}", identifier.database(), identifier.object());
        let home = match storage::as_url(warehouse.as_ref()) {
            Some(url) => Home::in_bucket(storage.object(url)?.join(&below), storage.clone()),
            None => {
                let folder = warehouse_folder(warehouse.as_ref())?;
                Home::local(format!("{}/{below}", folder.trim_end_matches('/')))
            }
        };
        Ok(Self { identifier, home: Arc::new(home.into()), catalog: None })
    }

    pub(crate) fn in_catalog(identifier: Identifier, entry: CatalogEntry) -> Self {
        Self { identifier, home: Arc::default(), catalog: Some(Arc::new(entry)) }
    }

    /// `DATABASE.NAME`
    pub fn name(&self) -> String {
        self.identifier.full_name()
    }

    /// The table's folder, as a path or a URL. Until a catalog has created the table, it is the
    /// catalog's URL with the table's name.
    pub fn location(&self) -> &str {
        let label = self.catalog.as_ref().map_or("", |catalog| &catalog.label);
        self.home.get().map_or(label, |home| &home.location)
    }

    /// False while the table is in a catalog that has yet to create it and choose its folder.
    pub fn has_folder(&self) -> bool {
        self.home.initialized()
    }

    pub(crate) fn home(&self) -> Result<&Home, TableError> {
        self.home.get().ok_or_else(|| TableError::NotFound(self.location().to_owned()))
    }

    /// Where the job of this name keeps its state by default: inside the table's folder, so that
    /// dropping the table drops the state. No job can start there unless the table
    /// [has a folder](Self::has_folder).
    pub fn state_dir(&self, job: &str) -> StateDir {
        match self.object() {
            Some(folder) => folder.join("blobflow").join(job).into_state_dir(),
            None if self.has_folder() => self.own_folder().join(job).into(),
            None => StateDir::shared(self.location(), NoFolder),
        }
    }

    /// The table's folder, if it is in a bucket.
    #[doc(hidden)]
    pub fn object(&self) -> Option<&Object> {
        self.home.get()?.remote.as_ref().map(|(folder, _)| folder)
    }

    /// Fails if the object store would let concurrent writers overwrite each other's snapshots.
    pub(crate) async fn check_exclusive(&self) -> Result<(), TableError> {
        let Some(folder) = self.object() else { return Ok(()) };
        folder.join("blobflow").check_exclusive().await.map_err(|error| match error {
            StorageError::Io(cause) => self.fault("write to")(cause),
            refusal => refusal.into(),
        })
    }

    /// The settings that reach the table's bucket.
    #[doc(hidden)]
    pub fn storage(&self) -> Storage {
        self.home.get().and_then(|home| Some(home.remote.as_ref()?.1.clone())).unwrap_or_default()
    }

    /// Turns a cause into the error "cannot ACTION table NAME".
    #[doc(hidden)]
    pub fn fault<E: Into<BoxError>>(&self, action: &'static str) -> impl Fn(E) -> TableError {
        move |cause| fault::of_table(action, self.location(), cause.into())
    }

    pub(crate) fn file_io(
        &self,
        attempt: Option<Arc<exclusive::Attempt>>,
    ) -> Result<FileIO, TableError> {
        self.home()?.file_io(attempt)
    }
}

/// Parses `[DATABASE.]NAME`.
pub(crate) fn identifier(name: &str) -> Result<Identifier, TableError> {
    let (database, table) = name.split_once('.').unwrap_or(("default", name));
    for part in [database, table] {
        let odd = |letter: char| letter.is_control() || "./\\$".contains(letter);
        if part.is_empty() || part.trim() != part || part.contains(odd) {
            return Err(TableError::Name(name.to_owned()));
        }
    }
    Ok(Identifier::new(database, table))
}

/// An absolute path with no `..`, which opendal would refuse.
fn warehouse_folder(warehouse: &Path) -> Result<String, TableError> {
    let refuse = |reason: String| TableError::Warehouse { path: warehouse.to_owned(), reason };
    let text = warehouse.to_str().ok_or_else(|| refuse("it is not UTF-8".into()))?;
    let path = match url::Url::parse(text) {
        Ok(url) if url.scheme() == "file" => {
            url.to_file_path().map_err(|()| refuse("it names another host".into()))?
        }
        Ok(url) if text.contains("://") || storage::SCHEMES.contains(&url.scheme()) => {
            return Err(refuse("a bucket is written as s3://BUCKET/FOLDER".into()));
        }
        _ => warehouse.to_owned(),
    };
    let resolve = || -> io::Result<PathBuf> {
        let path = std::path::absolute(&path)?;
        let Some(parent) = path.ancestors().find(|part| part.ends_with("..")) else {
            return Ok(path);
        };
        Ok(parent.canonicalize()?.join(path.strip_prefix(parent).map_err(io::Error::other)?))
    };
    let path = resolve().map_err(|error| refuse(error.to_string()))?;
    path.into_os_string().into_string().map_err(|_| refuse("it is not UTF-8".into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_never_leaves_the_warehouse() {
        for name in ["", ".", "..", "../x", "a/b", "a.b.c", "a.", " a", "a$files", "a\\b", "a\n"] {
            assert!(matches!(Table::new("/w", name), Err(TableError::Name(_))), "{name:?}");
        }
        assert_eq!(Table::new("/w/", "db.фото 1").unwrap().location(), "/w/db.db/фото 1");
    }

    #[test]
    fn a_warehouse_is_a_path_or_a_file_url() {
        let location =
            |warehouse| Table::new(warehouse, "t").map(|table| table.location().to_owned());
        assert_eq!(location("file:///a%20b").unwrap(), "/a b/default.db/t");
        assert_eq!(location("/usr/../new/./w").unwrap(), "/new/w/default.db/t");
        assert!(location("hdfs://host/w").unwrap_err().to_string().contains("`hdfs`"));
    }
}
