//! Tables in a Paimon REST catalog.
//!
//! The server says where a table's folder is, and it alone writes schemas and snapshots there. All
//! other files, and all reads, go straight to the folder, as in a warehouse.
//!
//! The `paimon` crate has a client too, which blobflow does not use. It cannot be combined with
//! blobflow's storage, it never retries, and it reports partitions with quotes around their values.

pub(super) mod api;
mod entry;
mod publisher;
mod statistics;
mod tokens;

use std::fmt;

use blobflow_storage::Storage;

use super::table::identifier;
use crate::{Table, TableError};

pub(crate) use entry::CatalogEntry;

const TOKEN_VARIABLE: &str = "BLOBFLOW_CATALOG_TOKEN";

/// A Paimon REST catalog.
///
/// ```no_run
/// use blobflow_table::RestCatalog;
///
/// # async fn run() -> Result<(), blobflow_table::TableError> {
/// let catalog = RestCatalog::new("https://catalog.example.com").warehouse("lake");
/// let table = catalog.table("crawl.images").await?;
/// println!("{}", table.location());
/// # Ok(()) }
/// ```
#[derive(Clone)]
#[must_use]
pub struct RestCatalog {
    url: String,
    warehouse: Option<String>,
    token: Option<String>,
    storage: Storage,
}

impl RestCatalog {
    /// The catalog whose routes start at `url` + `/v1`. It makes no request.
    pub fn new(url: impl Into<String>) -> Self {
        let token = std::env::var(TOKEN_VARIABLE).ok();
        Self { url: url.into(), warehouse: None, token, storage: Storage::default() }
    }

    /// Chooses one of the server's warehouses, by the name that the server gives it.
    pub fn warehouse(mut self, name: impl Into<String>) -> Self {
        self.warehouse = Some(name.into());
        self
    }

    /// Sets the bearer token. The default is the variable `BLOBFLOW_CATALOG_TOKEN`, else none.
    pub fn token(mut self, token: impl Into<String>) -> Self {
        self.token = Some(token.into());
        self
    }

    /// Sets options for the tables' object store. They override those that the server sends.
    pub fn storage(mut self, storage: Storage) -> Self {
        self.storage = storage;
        self
    }

    /// Looks up the table `[DATABASE.]NAME`, which need not exist yet.
    ///
    /// The server chooses a table's folder when it creates the table. Until then the table has no
    /// [`state_dir`](Table::state_dir).
    pub async fn table(&self, name: &str) -> Result<Table, TableError> {
        let identifier = identifier(name)?;
        let entry = CatalogEntry::connect(self, &identifier).await?;
        let table = Table::in_catalog(identifier, entry);
        table.load().await?;
        Ok(table)
    }
}

impl fmt::Debug for RestCatalog {
    /// Leaves out the token, and the URL, which is not yet checked for a password.
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("RestCatalog").field("warehouse", &self.warehouse).finish_non_exhaustive()
    }
}
