//! Where a Paimon table is, and how blobflow opens and commits to it.

pub(crate) mod commit;
mod exclusive;

use std::io;
use std::path::{Path, PathBuf};

use blobflow_runtime::BoxError;
use paimon::catalog::Identifier;
use paimon::io::{FileIO, FileIOBuilder};
use paimon::spec::{DataType, Schema, TableSchema};
use paimon::table::SchemaManager;

/// A table's place in a warehouse. The table need not exist yet.
///
/// ```
/// use blobflow_operators::table::Table;
///
/// let table = Table::new("/data/warehouse", "images")?;
/// assert_eq!(table.location(), "/data/warehouse/default.db/images");
/// # Ok::<(), blobflow_operators::table::TableError>(())
/// ```
#[derive(Clone, Debug)]
pub struct Table {
    identifier: Identifier,
    location: String,
}

impl Table {
    /// Names the table `[DATABASE.]NAME` in the `warehouse` folder. The database defaults to
    /// `default`.
    pub fn new(warehouse: impl AsRef<Path>, name: &str) -> Result<Self, TableError> {
        let (database, table) = name.split_once('.').unwrap_or(("default", name));
        let identifier = Identifier::new(database, table);
        for part in [database, table] {
            let odd = |letter: char| letter.is_control() || "./\\$".contains(letter);
            if part.is_empty() || part.trim() != part || part.contains(odd) {
                return Err(TableError::Name(name.to_owned()));
            }
        }
        let folder = warehouse_folder(warehouse.as_ref())?;
        let location = format!("{}/{database}.db/{table}", folder.trim_end_matches('/'));
        Ok(Self { identifier, location })
    }

    /// `DATABASE.NAME`
    pub fn name(&self) -> String {
        self.identifier.full_name()
    }

    /// The table's folder.
    pub fn location(&self) -> &str {
        &self.location
    }

    /// Where the job of this name keeps its state by default: inside the table's folder, so that
    /// dropping the table drops the state.
    pub fn state_dir(&self, job: &str) -> PathBuf {
        self.own_folder().join(job)
    }

    /// The folder for what blobflow adds to a table. Paimon's readers ignore it.
    pub(crate) fn own_folder(&self) -> PathBuf {
        Path::new(&self.location).join("blobflow")
    }

    /// Opens the table with its latest schema, if it exists.
    pub(crate) async fn load(&self) -> Result<Option<paimon::Table>, TableError> {
        let schemas = SchemaManager::new(self.file_io()?, self.location.clone());
        let schema = schemas.latest().await.map_err(self.fault("read the schema of"))?;
        schema.map(|schema| self.with_schema((*schema).clone())).transpose()
    }

    /// Opens a table that must exist.
    pub(crate) async fn open(&self) -> Result<paimon::Table, TableError> {
        self.load().await?.ok_or_else(|| TableError::NotFound(self.location.clone()))
    }

    /// The table as [`Table::create`] would make it. Nothing is written.
    pub(crate) fn draft(&self, schema: &Schema) -> Result<paimon::Table, TableError> {
        self.with_schema(TableSchema::new(0, schema))
    }

    pub(crate) fn with_schema(&self, schema: TableSchema) -> Result<paimon::Table, TableError> {
        let (identifier, location) = (self.identifier.clone(), self.location.clone());
        Ok(paimon::Table::new(self.file_io()?, identifier, location, schema, None))
    }

    /// Creates the table, or opens the one that another process has just created.
    pub(crate) async fn create(&self, schema: &Schema) -> Result<paimon::Table, TableError> {
        let io = self.file_io()?;
        let json = serde_json::to_vec_pretty(&TableSchema::new(0, schema));
        let json = json.map_err(self.fault("create"))?;
        let draft = format!("{}/schema/.draft-{}", self.location, uuid::Uuid::new_v4());
        let first = format!("{}/schema/schema-0", self.location);
        let publish = async {
            io.new_output(&draft)?.write(json.into()).await?;
            match io.rename(&draft, &first).await {
                Err(_) if io.exists(&first).await? => io.delete_file(&draft).await,
                published => published,
            }
        };
        publish.await.map_err(self.fault("create"))?;
        self.open().await
    }

    /// Turns a cause into the error "cannot ACTION table NAME".
    pub(crate) fn fault<E: Into<BoxError>>(
        &self,
        action: &'static str,
    ) -> impl Fn(E) -> TableError {
        move |cause| TableError::Storage {
            action,
            table: self.location.clone(),
            cause: cause.into(),
        }
    }

    fn file_io(&self) -> Result<FileIO, TableError> {
        let operator = exclusive::local_operator().map_err(self.fault("reach"))?;
        FileIOBuilder::new("file").with_fs_operator(operator).build().map_err(self.fault("reach"))
    }
}

/// Whether a column is `BLOB`, `ARRAY<BLOB>` or `MAP<K, BLOB>`.
pub(crate) fn holds_blobs(column: &DataType) -> bool {
    let element = match column {
        DataType::Array(array) => array.element_type(),
        DataType::Map(map) => map.value_type(),
        scalar => scalar,
    };
    matches!(element, DataType::Blob(_))
}

/// An absolute path with no `..`, which opendal would refuse.
fn warehouse_folder(warehouse: &Path) -> Result<String, TableError> {
    let refuse = |reason: String| TableError::Warehouse { path: warehouse.to_owned(), reason };
    let text = warehouse.to_str().ok_or_else(|| refuse("it is not UTF-8".into()))?;
    let path = match url::Url::parse(text) {
        Ok(url) if url.scheme() == "file" => {
            url.to_file_path().map_err(|()| refuse("it names another host".into()))?
        }
        Ok(url) if text.contains("://") => {
            return Err(refuse(format!("`{}` storage is not supported", url.scheme())));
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

/// Why a table cannot be named, opened or committed to.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum TableError {
    /// The name could leave the warehouse, or means something else to Paimon.
    #[error("{0:?} is not a table name; use NAME or DATABASE.NAME, without `/`, `\\` or `$`")]
    Name(String),
    /// The warehouse's path cannot be used.
    #[error("cannot use the warehouse {path}: {reason}; give the path of a folder")]
    #[non_exhaustive]
    Warehouse {
        /// As it was given.
        path: PathBuf,
        /// What is wrong with it.
        reason: String,
    },
    /// The table does not exist.
    #[error("there is no table at {0}; check the warehouse and the table's name")]
    NotFound(String),
    /// The table holds commits of this job that the job's state does not know.
    #[error(
        "snapshot {snapshot} of the table at {table} is from a run of this job that the job's \
         state does not record, so resuming would repeat rows; restore the state, or choose \
         another job name to write the rows again"
    )]
    #[non_exhaustive]
    AheadOfState {
        /// The table's folder.
        table: String,
        /// The snapshot that the state lacks.
        snapshot: i64,
    },
    /// The job's state belongs to a table that was dropped.
    #[error(
        "the job's state belongs to another table than the one at {0}, so resuming would skip \
         rows; remove the state directory to start again"
    )]
    Replaced(String),
    /// The storage or the `paimon` crate failed. After a commit error the outcome is unknown.
    #[error("cannot {action} the table at {table}: {cause}; mend that, and run the job again")]
    #[non_exhaustive]
    Storage {
        /// What was being done.
        action: &'static str,
        /// The table's folder.
        table: String,
        /// What went wrong.
        cause: BoxError,
    },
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
        let location = |warehouse| Table::new(warehouse, "t").map(|table| table.location);
        assert_eq!(location("file:///a%20b").unwrap(), "/a b/default.db/t");
        assert_eq!(location("/usr/../new/./w").unwrap(), "/new/w/default.db/t");
        assert!(location("hdfs://host/w").unwrap_err().to_string().contains("`hdfs`"));
    }
}
