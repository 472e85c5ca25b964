//! Whether a table's lists name public or internal hosts, as an empty file in `blobflow/`.

use crate::{Table, TableError};

/// Shards may judge at once and leave both. The first, which is the stricter, then holds.
const VERDICTS: [(&str, bool); 2] = [(".public-hosts", true), (".internal-hosts", false)];

impl Table {
    /// `None` until a job has found out.
    #[doc(hidden)]
    pub async fn has_public_hosts(&self) -> Result<Option<bool>, TableError> {
        for (name, is_public) in VERDICTS {
            if self.read_own(name).await?.is_some() {
                return Ok(Some(is_public));
            }
        }
        Ok(None)
    }

    /// Records what a job has found.
    #[doc(hidden)]
    pub async fn record_hosts(&self, is_public: bool) -> Result<(), TableError> {
        self.write_own(VERDICTS[usize::from(!is_public)].0, Vec::new()).await
    }
}
