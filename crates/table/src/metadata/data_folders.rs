//! The data files that are on storage, whether a snapshot refers to them or not.

use std::collections::{BTreeMap, HashMap};

use blobflow_runtime::BoxError;
use futures::{StreamExt, TryStreamExt, stream};

use crate::base::io::AT_ONCE;
use crate::base::names::{name_of, tag_in};

/// The path and size of each data file that blobflow wrote, committed or not.
pub async fn written_by_blobflow(table: &paimon::Table) -> Result<BTreeMap<String, u64>, BoxError> {
    let files = DataFolders::list(table).await?.0.into_values().flatten();
    Ok(files.filter(|(path, _)| is_in_bucket(path) && tag_in(name_of(path)).is_some()).collect())
}

/// Removes a file. One that is gone is no error.
pub async fn delete(table: &paimon::Table, path: &str) -> paimon::Result<()> {
    table.file_io().delete_file(path).await
}

fn is_in_bucket(path: &str) -> bool {
    path.rsplit('/').nth(1).is_some_and(|folder| folder.starts_with("bucket-"))
}

/// The path and size of each file in a table's folders of data, indexes and statistics, by name.
/// Manifests give only names, and names are unique.
pub(crate) struct DataFolders(HashMap<String, Vec<(String, u64)>>);

impl DataFolders {
    pub async fn list(table: &paimon::Table) -> Result<Self, BoxError> {
        const METADATA: &str = "blobflow branch changelog consumer manifest schema snapshot tag";
        let (io, mut folders) = (table.file_io(), Vec::new());
        for entry in io.list_status(table.location()).await? {
            let name = name_of(entry.path.trim_end_matches('/'));
            if entry.is_dir && METADATA.split(' ').all(|it| it != name) {
                folders.push(entry.path);
            }
        }
        let list = |folder: String| async move { io.list_status_recursive(&folder).await };
        let mut listings = stream::iter(folders).map(list).buffer_unordered(AT_ONCE);
        let mut files = HashMap::<_, Vec<_>>::new();
        while let Some(listing) = listings.try_next().await? {
            for file in listing.into_iter().filter(|file| !file.is_dir) {
                let name = name_of(&file.path).to_owned();
                files.entry(name).or_default().push((file.path, file.size));
            }
        }
        Ok(Self(files))
    }

    pub fn named(&self, name: &str) -> &[(String, u64)] {
        self.0.get(name).map_or(&[], Vec::as_slice)
    }
}
