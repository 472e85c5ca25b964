//! The flags that name a dataset: a table, or a folder of shards.

use std::path::{Path, PathBuf};

use blobflow::scan::Dataset;
use blobflow::storage::Storage;
use serde_json::Value;

use super::table::{STORAGE, find_table, storage_with};
use crate::cli::Exit;
use crate::cli::output::terminal::Terminal;

// Where tables are.
#[derive(clap::Args)]
#[command(next_help_heading = "Table")]
pub(crate) struct WarehouseFlags {
    /// The folder that holds the tables, or s3://BUCKET/FOLDER. With --catalog, a name on its server
    #[arg(long, value_name = "DIR|URL")]
    pub warehouse: Option<PathBuf>,
    /// A Paimon REST catalog. Its token comes from BLOBFLOW_CATALOG_TOKEN
    #[arg(long, value_name = "URL")]
    pub catalog: Option<String>,
    /// A setting of the object store, such as endpoint=http://minio:9000. Repeatable
    #[arg(long, value_name = "KEY=VALUE", help_heading = STORAGE)]
    storage_option: Vec<String>,
    /// Promise that no other process writes to the table, for a store without create-if-absent
    #[arg(long, help_heading = STORAGE)]
    single_writer: bool,
}

impl WarehouseFlags {
    pub(crate) fn storage(&self) -> Result<Storage, Exit> {
        Ok(storage_with("storage-option", &self.storage_option)?.single_writer(self.single_writer))
    }
}

// A table, which a folder may stand in for.
#[derive(clap::Args)]
pub(crate) struct TableOrFolder {
    #[command(flatten)]
    pub place: WarehouseFlags,
    /// The table. The database defaults to `default`
    #[arg(long, value_name = "[DB.]NAME", help_heading = "Table")]
    table: Option<String>,
}

impl TableOrFolder {
    pub(crate) fn dataset(
        &self,
        folder: Option<&Path>,
        storage: &Storage,
    ) -> Result<Dataset, Exit> {
        let (catalog, warehouse) = (self.place.catalog.as_deref(), self.place.warehouse.as_deref());
        match (folder, &self.table) {
            (Some(folder), None) if catalog.is_none() && warehouse.is_none() => {
                Dataset::folder_with_storage(folder, storage).map_err(Exit::usage)
            }
            (None, Some(name)) => Ok(find_table(catalog, warehouse, name, storage.clone())?.into()),
            (None, None) => {
                Err(Exit::usage("name a folder of shards, or give --warehouse and --table"))
            }
            (Some(_), _) => {
                Err(Exit::usage("name either a folder of shards or a table, and not both"))
            }
        }
    }
}

#[derive(clap::Args)]
pub(crate) struct DatasetFlags {
    /// In place of a table, the output of a download or an export: a folder, or s3://BUCKET/FOLDER
    #[arg(value_name = "FOLDER")]
    folder: Option<PathBuf>,
    #[command(flatten)]
    table: TableOrFolder,
}

impl DatasetFlags {
    pub(crate) fn dataset(&self) -> Result<Dataset, Exit> {
        self.table.dataset(self.folder.as_deref(), &self.storage()?)
    }

    pub(crate) fn storage(&self) -> Result<Storage, Exit> {
        self.table.place.storage()
    }
}

// The flags of a command that takes either, and reports on it.
#[derive(clap::Args)]
pub(crate) struct LookFlags {
    #[command(flatten)]
    pub dataset: DatasetFlags,
    /// Print the report as JSON
    #[arg(long, help_heading = "Output")]
    json: bool,
}

impl LookFlags {
    /// Prints `json` or `text`, with the dataset's name.
    pub(crate) fn report(
        &self,
        dataset: &Dataset,
        mut json: Value,
        text: &str,
        to: &Terminal,
    ) -> Result<(), Exit> {
        let name = dataset.name();
        json[if dataset.table().is_some() { "table" } else { "folder" }] = name.as_str().into();
        if self.json { to.result(json) } else { to.result(format!("{name}: {text}")) }
    }
}

// Which version of a table to read.
#[derive(clap::Args)]
pub(crate) struct VersionFlags {
    /// Read this snapshot [default: the latest]
    #[arg(long, value_name = "ID", help_heading = "Table")]
    pub snapshot: Option<i64>,
    /// Read the snapshot with this tag
    #[arg(long, value_name = "NAME", conflicts_with = "snapshot", help_heading = "Table")]
    pub tag: Option<String>,
}
