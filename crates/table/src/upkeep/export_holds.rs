//! Keeps the snapshot of an unfinished export from expiring, by a file in `blobflow/.exports/`.
//!
//! It is no Paimon consumer, which would hold other engines' expiry back for good if the export
//! were abandoned.

use std::time::{Duration, SystemTime};

use blobflow_runtime::BoxError;
use xxhash_rust::xxh3::xxh3_64;

use crate::base::io::read_if_present;
use crate::{Hold, Table, TableError};

/// An export that has not run for this long holds nothing.
const ABANDONED_AFTER: Duration = Duration::from_secs(3 * 24 * 3600);

impl Table {
    /// Keeps `snapshot` and all later ones for the export whose state is at `place`, or with `None`
    /// lets them go.
    #[doc(hidden)]
    pub async fn hold_for_export(
        &self,
        place: &str,
        snapshot: Option<i64>,
    ) -> Result<(), TableError> {
        let path = format!("{}/{:016x}", self.export_folder(), xxh3_64(place.as_bytes()));
        match snapshot {
            Some(id) => self.write_whole(&path, format!("{id} {place}").into()).await,
            None => self.file_io(None)?.delete_file(&path).await.map_err(self.fault("write to")),
        }
    }

    /// Each export and its snapshot. With `sweeps`, the files of abandoned ones are removed.
    pub(crate) async fn export_holds(&self, sweeps: bool) -> Result<Vec<(Hold, i64)>, BoxError> {
        let (io, mut holds) = (self.file_io(None)?, Vec::new());
        for file in io.list_status(&self.export_folder()).await?.iter().filter(|it| !it.is_dir) {
            let age = file.last_modified.and_then(|time| SystemTime::from(time).elapsed().ok());
            if age <= Some(ABANDONED_AFTER) {
                let text = read_if_present(&io, &file.path).await?.unwrap_or_default();
                let hold = |(id, place): (&str, &str)| {
                    Some((Hold::Export(place.into()), id.parse().ok()?))
                };
                holds.extend(String::from_utf8_lossy(&text).split_once(' ').and_then(hold));
            } else if sweeps {
                io.delete_file(&file.path).await?;
            }
        }
        Ok(holds)
    }

    fn export_folder(&self) -> String {
        format!("{}/blobflow/.exports", self.location())
    }
}
