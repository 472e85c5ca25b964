//! The flags that name a table and shape what is written to it.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::Duration;

use blobflow::ColumnError;
use blobflow::runtime::BoxError;
use blobflow::sink::{BlobSink, Detail, Retention, Staging, TimeUnit};
use blobflow::storage::Storage;
use blobflow::table::{RestCatalog, Table, TableError};
use clap::ValueEnum;
use serde_json::Value;

use super::{one_of, secrets};
use crate::cli::output::terminal::Terminal;
use crate::cli::{Exit, Given};

#[derive(clap::Args)]
#[command(next_help_heading = "Table")]
pub(crate) struct TableFlags {
    /// The folder that holds the tables, or s3://BUCKET/FOLDER. With --catalog, a name on its server
    #[arg(long, value_name = "DIR|URL", required_unless_present = "catalog")]
    warehouse: Option<PathBuf>,
    /// A Paimon REST catalog. Its token comes from BLOBFLOW_CATALOG_TOKEN
    #[arg(long, value_name = "URL")]
    catalog: Option<String>,
    /// The table. The database defaults to `default`
    #[arg(long, value_name = "[DB.]NAME")]
    table: String,
    /// A setting of the object store, such as endpoint=http://minio:9000. Repeatable
    #[arg(long, value_name = "KEY=VALUE", help_heading = STORAGE)]
    storage_option: Vec<String>,
    /// Promise that no other process writes to the table, for a store without create-if-absent
    #[arg(long, help_heading = STORAGE)]
    pub single_writer: bool,
    #[arg(skip)]
    found: OnceLock<Table>,
}

pub(crate) const STORAGE: &str = "Object storage";

/// The storage that the flag of this name, or its variable, sets up.
pub(crate) fn storage_with(flag: &str, options: &[String]) -> Result<Storage, Exit> {
    let options = secrets::options(flag, options)?;
    Ok(Storage::default().given(&options, |all, (key, value)| all.option(key, value.trim())))
}

pub(crate) fn catalog_at(
    url: &str,
    warehouse: Option<&Path>,
    storage: Storage,
) -> Result<RestCatalog, Exit> {
    let catalog = RestCatalog::new(url).token(secrets::text("catalog-token")?).storage(storage);
    Ok(catalog.given(warehouse.map(Path::to_string_lossy), RestCatalog::warehouse))
}

/// The table `name` in a warehouse or a catalog. It blocks while it asks a catalog.
pub(crate) fn find_table(
    catalog: Option<&str>,
    warehouse: Option<&Path>,
    name: &str,
    storage: Storage,
) -> Result<Table, Exit> {
    let Some(url) = catalog else {
        let warehouse = warehouse.ok_or_else(|| Exit::usage("give --warehouse or --catalog"))?;
        return Table::with_storage(warehouse, name, &storage).map_err(Exit::usage);
    };
    let catalog = catalog_at(url, warehouse, storage)?;
    let find = || tokio::runtime::Handle::current().block_on(catalog.table(name));
    tokio::task::block_in_place(find).map_err(|error| match error {
        TableError::Catalog { .. } => Exit::failed(error),
        _ => Exit::usage(error),
    })
}

impl TableFlags {
    pub(crate) fn table(&self) -> Result<Table, Exit> {
        if let Some(table) = self.found.get() {
            return Ok(table.clone());
        }
        let (catalog, warehouse) = (self.catalog.as_deref(), self.warehouse.as_deref());
        let table = find_table(catalog, warehouse, &self.table, self.storage()?)?;
        Ok(self.found.get_or_init(|| table).clone())
    }

    pub(crate) fn storage(&self) -> Result<Storage, Exit> {
        Ok(storage_with("storage-option", &self.storage_option)?.single_writer(self.single_writer))
    }
}

// The flags of a command that looks at a table or maintains it, and reports on that.
#[derive(clap::Args)]
pub(crate) struct UpkeepFlags {
    #[command(flatten)]
    pub table: TableFlags,
    /// Print the report as JSON
    #[arg(long, help_heading = "Output")]
    json: bool,
}

impl UpkeepFlags {
    /// Prints `json` or `text`, as the flags ask, with the table's name.
    pub(crate) fn report(&self, mut json: Value, text: String, to: &Terminal) -> Result<(), Exit> {
        let name = self.table.table()?.name();
        json["table"] = name.as_str().into();
        if self.json { to.result(json) } else { to.result(format!("{name}: {text}")) }
    }
}

// What a command that joins or groups all rows may use.
#[derive(clap::Args)]
#[command(next_help_heading = "Job")]
pub(crate) struct BudgetFlags {
    /// Memory for the rows and their index [default: 512MiB]
    #[arg(long, value_name = "SIZE")]
    pub memory: Option<bytesize::ByteSize>,
    /// A folder for what outgrows the memory [default: the temp directory]
    #[arg(long, value_name = "DIR")]
    pub spill_dir: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum DetailFlag {
    Size,
    ContentType,
    Sha256,
    FinalUrl,
    Exif,
    Phash,
}

impl DetailFlag {
    /// `None` for the details of an image, which `ImageFlags` provides.
    pub(crate) fn of_blob(self) -> Option<Detail> {
        match self {
            Self::Size => Some(Detail::Size),
            Self::ContentType => Some(Detail::ContentType),
            Self::Sha256 => Some(Detail::Sha256),
            Self::FinalUrl => Some(Detail::FinalUrl),
            Self::Exif | Self::Phash => None,
        }
    }
}

const STAGINGS: [(&str, Staging); 2] = [("staged", Staging::Staged), ("direct", Staging::Direct)];
const UNITS: [(&str, TimeUnit); 5] = [
    ("hour", TimeUnit::Hour),
    ("day", TimeUnit::Day),
    ("month", TimeUnit::Month),
    ("quarter", TimeUnit::Quarter),
    ("year", TimeUnit::Year),
];

#[derive(clap::Args)]
#[command(next_help_heading = "Table")]
pub(crate) struct SinkFlags {
    /// Fetch this column into that one. A list or map of URLs gives ARRAY or MAP. It may be a path, as
    /// image.url, or a template, as 'https://host/{id}.jpg'. Repeatable
    /// [default: the table's, else url:blob]
    #[arg(long, value_name = "URL_COLUMN[:BLOB_COLUMN]")]
    fetch: Vec<String>,
    /// Store NULL for a 404 or a missing file [default: as before in this table, else off]
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    #[arg(value_name = "BOOL", hide_possible_values = true)]
    null_on_missing: Option<bool>,
    /// Store NULL for any other dead link [default: as before in this table, else off]
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    #[arg(value_name = "BOOL", hide_possible_values = true)]
    null_on_fetch_failure: Option<bool>,
    /// Add columns with these facts about each BLOB. exif and phash imply --images
    #[arg(long, value_delimiter = ',', value_name = "A,B")]
    pub details: Vec<DetailFlag>,
    /// A body must have the MD5, SHA-256 or SHA-512 in this column. '' for none. Repeatable [default:
    /// the table's]
    #[arg(long, value_name = "COLUMN[:BLOB_COLUMN]")]
    verify_hash: Vec<String>,
    /// Add the columns that the table lacks. Its old rows read NULL there
    #[arg(long)]
    add_columns: bool,
    /// Compact the table and expire its old snapshots while the job runs, which deletes history
    #[arg(long)]
    pub upkeep: bool,
    /// `direct` streams one body at a time into the table, with no spill
    #[arg(long, default_value = "staged", value_name = "MODE", value_parser = one_of(STAGINGS))]
    staging: Staging,
    /// A Paimon option for the table, such as blob.target-file-size=1gb. Repeatable
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_pair)]
    table_option: Vec<(String, String)>,

    /// Partition a new table by these columns
    #[arg(long, value_delimiter = ',', value_name = "A,B", help_heading = PARTITIONS)]
    partition_by: Vec<String>,
    /// Retire a partition's own writer this long after its end, such as 7d. No data is deleted
    #[arg(long, value_parser = humantime::parse_duration, value_name = "TIME", help_heading = PARTITIONS)]
    partition_retention: Option<Duration>,
    /// What one partition value stands for [default: day]
    #[arg(long, requires = "partition_retention", value_name = "UNIT", help_heading = PARTITIONS)]
    #[arg(value_parser = one_of(UNITS))]
    partition_format: Option<TimeUnit>,
    /// The partition column that holds the time [default: the first]
    #[arg(long, requires = "partition_retention", value_name = "COLUMN", help_heading = PARTITIONS)]
    partition_time: Option<String>,
    /// The zone of the partition values, such as Europe/Berlin [default: the job's, else UTC]
    #[arg(long, requires = "partition_retention", value_name = "ZONE", help_heading = PARTITIONS)]
    time_zone: Option<String>,
    /// Upsert by these columns, which include the partition's [default: the table's key]
    #[arg(long, value_delimiter = ',', value_name = "A,B", help_heading = PARTITIONS)]
    primary_key: Vec<String>,
    /// The column in which -D marks a delete, and +I or nothing an upsert [default: the table's]
    #[arg(long, value_name = "COLUMN", help_heading = PARTITIONS)]
    row_kind: Option<String>,
}

const PARTITIONS: &str = "Partitions and keys";

impl SinkFlags {
    /// The sink, with what it takes from its table.
    pub(crate) async fn sink(&self, table: Table) -> Result<BlobSink, Exit> {
        let names =
            |list: &[String]| list.iter().map(|it| it.trim().to_owned()).collect::<Vec<_>>();
        let sink = BlobSink::new(table)
            .add_columns(self.add_columns)
            .upkeep(self.upkeep)
            .partition_by(names(&self.partition_by))
            .primary_key(names(&self.primary_key))
            .staging(self.staging)
            .given(fetch_pairs(&self.fetch)?, |sink, (source, target)| sink.fetch(source, target))
            .given(self.null_on_missing, BlobSink::null_on_missing)
            .given(self.null_on_fetch_failure, BlobSink::null_on_fetch_failure)
            .given(&self.table_option, |sink, (key, value)| sink.table_option(key, value))
            .given(&self.row_kind, BlobSink::row_kind)
            .given(self.retention(), BlobSink::retention)
            .given(self.details.iter().filter_map(|it| it.of_blob()), BlobSink::detail)
            .given(hash_pairs(&self.verify_hash), |sink, (hash, blob)| {
                sink.verify_hash(blob, hash)
            });
        if self.staging == Staging::Direct {
            if self.null_on_fetch_failure == Some(true) {
                let reason = "--staging direct cannot take back a body that fails half way; \
                              drop it or --null-on-fetch-failure";
                return Err(Exit::usage(reason));
            }
            if !self.details.is_empty() {
                return Err(Exit::usage("--staging direct cannot fill --details; drop either"));
            }
        }
        let exit = |error: BoxError| {
            if error.is::<ColumnError>() { Exit::usage(error) } else { Exit::failed(error) }
        };
        sink.inherit(Some("url")).await.map_err(exit)
    }

    fn retention(&self) -> Option<Retention> {
        let retention = Retention::new(self.partition_retention?)
            .unit(self.partition_format.unwrap_or_default())
            .given(&self.time_zone, Retention::time_zone);
        Some(retention.given(&self.partition_time, Retention::column))
    }
}

/// The URL column and the BLOB column of each `--fetch`.
pub(crate) fn fetch_pairs(fetch: &[String]) -> Result<Vec<(&str, &str)>, Exit> {
    let pair = |text| match with_blob_column(text) {
        (source, _) if source.is_empty() || text.trim_end().ends_with(':') => {
            Err(Exit::usage("--fetch needs column names, as in --fetch url:image"))
        }
        pair => Ok(pair),
    };
    fetch.iter().map(String::as_str).map(pair).collect()
}

/// The hash column and the BLOB column of each `--verify-hash`.
pub(crate) fn hash_pairs(verify_hash: &[String]) -> impl Iterator<Item = (&str, &str)> {
    verify_hash.iter().map(|text| with_blob_column(text))
}

/// Splits `COLUMN[:BLOB_COLUMN]`. The library chooses the BLOB column that an empty name stands for.
fn with_blob_column(text: &str) -> (&str, &str) {
    // A template has colons of its own.
    let is_name =
        |(_, end): &(_, &str)| !text.contains('{') || !end.contains(['/', '{', '}', '.', '&']);
    let (column, blob) = text.rsplit_once(':').filter(is_name).unwrap_or((text, ""));
    (column.trim(), blob.trim())
}

fn parse_pair(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').ok_or("use KEY=VALUE")?;
    Ok((key.trim().to_owned(), value.trim().to_owned()))
}
