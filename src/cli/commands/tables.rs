//! `blobflow tables`

use blobflow::inspect::Inspector;
use blobflow::table::Table;
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::json;

use crate::cli::Exit;
use crate::cli::flags::dataset::WarehouseFlags;
use crate::cli::flags::table::catalog_at;
use crate::cli::output::grid::aligned;
use crate::cli::output::terminal::Terminal;

pub(super) const EXAMPLES: &str = "\
Example:
  blobflow tables --warehouse lake

It reads no rows. For a primary-key table it counts the stored versions of each key, shown as `<=`.";

const AT_ONCE: usize = 8;

#[derive(clap::Args)]
pub(crate) struct Flags {
    #[command(flatten)]
    place: WarehouseFlags,
    /// Print the report as JSON
    #[arg(long, help_heading = "Output")]
    json: bool,
}

pub(super) async fn run(Flags { place, json }: Flags, terminal: &Terminal) -> Result<(), Exit> {
    let (storage, warehouse) = (place.storage()?, place.warehouse.as_deref());
    let tables = match (&place.catalog, warehouse) {
        (Some(url), _) => {
            let catalog = catalog_at(url, warehouse, storage)?;
            let names = stream::iter(catalog.table_names().await?);
            names
                .map(async |name| catalog.table(&name).await)
                .buffered(AT_ONCE)
                .try_collect()
                .await?
        }
        (None, Some(warehouse)) => Table::all_in(warehouse, &storage).await?,
        (None, None) => return Err(Exit::usage("give --warehouse or --catalog")),
    };
    let outline = async |table: Table| (table.name(), Inspector::new(table).outline().await);
    let all: Vec<_> = stream::iter(tables).map(outline).buffered(AT_ONCE).collect().await;
    let (mut lines, mut objects) = (
        vec![["table", "rows", "snapshot", "primary key", "BLOB columns"].map(String::from)],
        Vec::new(),
    );
    for (name, outline) in all {
        let mut object = outline
            .as_ref()
            .map_or_else(|error| json!({ "error": error.to_string() }), |it| json!(it));
        object["table"] = name.as_str().into();
        objects.push(object);
        lines.push(match outline {
            Ok(it) => {
                let rows =
                    format!("{}{}", if it.primary_key.is_empty() { "" } else { "<= " }, it.rows);
                let snapshot = it.snapshot.map_or("none".to_owned(), |id| id.to_string());
                [name, rows, snapshot, it.primary_key.join(", "), it.blob_columns.join(", ")]
            }
            Err(error) => [name, "?".into(), "?".into(), String::new(), error.to_string()],
        });
    }
    if json {
        terminal.result(json!({ "tables": objects }))
    } else {
        terminal.result(aligned(&lines).trim_end())
    }
}
