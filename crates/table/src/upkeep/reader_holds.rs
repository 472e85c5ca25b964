//! Keeps the snapshot that an export, a loader or a scan reads from expiring, by a file in `blobflow/`.
//!
//! It is no Paimon consumer, which would hold other engines' expiry back for good if the reader
//! were abandoned.

use std::time::Duration;

use blobflow_runtime::BoxError;
use xxhash_rust::xxh3::xxh3_64;

use crate::base::io::{age_of, read_if_present};
use crate::{Hold, Table, TableError};

/// Who holds a snapshot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reader {
    /// An export, which may be resumed.
    Export,
    /// A loader or a job that scans, which may be resumed.
    Loader,
    /// A scan that ends with its process.
    Scan,
}

impl Reader {
    const ALL: [Self; 3] = [Self::Export, Self::Loader, Self::Scan];

    fn folder(self) -> &'static str {
        match self {
            Self::Export => ".exports",
            Self::Loader => ".loaders",
            Self::Scan => ".scans",
        }
    }

    /// A hold that has not been renewed for this long holds nothing.
    fn lease(self) -> Duration {
        Duration::from_secs(if self == Self::Scan { 600 } else { 3 * 24 * 3600 })
    }
}

impl Table {
    /// Keeps `snapshot` and all later ones for the reader of this name, or with `None` lets them go.
    #[doc(hidden)]
    pub async fn hold(
        &self,
        reader: Reader,
        name: &str,
        snapshot: Option<i64>,
    ) -> Result<(), TableError> {
        let file = format!("{}/{:016x}", reader.folder(), xxh3_64(name.as_bytes()));
        match snapshot {
            Some(id) => self.write_own(&file, format!("{id} {name}").into()).await,
            None => self.remove_own(&file).await,
        }
    }

    /// Each reader and its snapshot. With `sweeps`, the files of abandoned ones are removed.
    pub(crate) async fn reader_holds(&self, sweeps: bool) -> Result<Vec<(Hold, i64)>, BoxError> {
        let (io, mut holds) = (self.file_io(None)?, Vec::new());
        for reader in Reader::ALL {
            let named = if reader == Reader::Export { Hold::Export } else { Hold::Reader };
            let files = io.list_status(&self.own_path(reader.folder())).await?;
            for file in files.iter().filter(|it| !it.is_dir) {
                if age_of(file) <= Some(reader.lease()) {
                    let text = read_if_present(&io, &file.path).await?.unwrap_or_default();
                    let hold =
                        |(id, name): (&str, &str)| Some((named(name.into()), id.parse().ok()?));
                    holds.extend(String::from_utf8_lossy(&text).split_once(' ').and_then(hold));
                } else if sweeps {
                    io.delete_file(&file.path).await?;
                }
            }
        }
        Ok(holds)
    }
}
