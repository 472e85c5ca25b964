//! Keeps the snapshot of an unfinished export from expiring, by a file in `blobflow/.exports/`.
//!
//! It is no Paimon consumer, which would hold other engines' expiry back for good if the export
//! were abandoned.

use std::time::Duration;

use blobflow_runtime::BoxError;
use xxhash_rust::xxh3::xxh3_64;

use crate::base::io::{age_of, read_if_present};
use crate::{Hold, Table, TableError};

const FOLDER: &str = ".exports";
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
        let name = format!("{FOLDER}/{:016x}", xxh3_64(place.as_bytes()));
        match snapshot {
            Some(id) => self.write_own(&name, format!("{id} {place}").into()).await,
            None => self.remove_own(&name).await,
        }
    }

    /// Each export and its snapshot. With `sweeps`, the files of abandoned ones are removed.
    pub(crate) async fn export_holds(&self, sweeps: bool) -> Result<Vec<(Hold, i64)>, BoxError> {
        let (io, mut holds) = (self.file_io(None)?, Vec::new());
        for file in io.list_status(&self.own_path(FOLDER)).await?.iter().filter(|it| !it.is_dir) {
            if age_of(file) <= Some(ABANDONED_AFTER) {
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
}
