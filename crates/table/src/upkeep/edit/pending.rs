//! Values that are durable and not yet in the table's rows, as files in `blobflow/.pending/`.
//!
//! Each can be computed again, so a file that is damaged or removed costs only that work.

use bytes::Bytes;

use crate::{Table, TableError};

const FOLDER: &str = ".pending";

fn ending(bytes: &[u8]) -> String {
    format!("-{:08x}", crc32fast::hash(bytes))
}

#[doc(hidden)]
impl Table {
    /// Saves a file whose name starts with `prefix`, and gives that name.
    pub async fn save_pending(&self, prefix: &str, bytes: Vec<u8>) -> Result<String, TableError> {
        let name = format!("{prefix}-{}{}", uuid::Uuid::new_v4().simple(), ending(&bytes));
        self.write_own(&format!("{FOLDER}/{name}"), bytes).await.map(|()| name)
    }

    pub async fn pending_names(&self) -> Result<Vec<String>, TableError> {
        self.list_own(FOLDER).await
    }

    /// `None` if it is gone or damaged.
    pub async fn read_pending(&self, name: &str) -> Result<Option<Bytes>, TableError> {
        let bytes = self.read_own(&format!("{FOLDER}/{name}")).await?;
        Ok(bytes.filter(|bytes| name.ends_with(&ending(bytes))))
    }

    pub async fn remove_pending(&self, names: &[String]) -> Result<(), TableError> {
        for name in names {
            self.remove_own(&format!("{FOLDER}/{name}")).await?;
        }
        Ok(())
    }
}
