//! `blobflow delete`

use std::path::PathBuf;

use blobflow::curate::Delete;
use blobflow::source::RowFilter;
use serde_json::json;

use crate::cli::flags::table::UpkeepFlags;
use crate::cli::output::meter::Meter;
use crate::cli::output::summary::{count, no_match};
use crate::cli::output::terminal::Terminal;
use crate::cli::{Exit, Given};

pub(super) const EXAMPLES: &str = "\
Examples:
  blobflow delete --warehouse lake --table images --where \"score < 0.2\" --dry-run
  blobflow delete --warehouse lake --table images --column id --values rejected.txt

`compact --blobs` and `expire` then free the space. For a takedown, use `erase`.";

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("rows").args(["filter", "column"]).required(true))]
pub(crate) struct Flags {
    #[command(flatten)]
    common: UpkeepFlags,
    /// Delete the rows that match a SQL condition, such as "blob_duplicate OR score < 0.2"
    #[arg(long = "where", value_name = "EXPR", help_heading = "Deletion")]
    filter: Option<RowFilter>,
    /// Or choose them by this column, such as an id, a URL or a hash
    #[arg(long, value_name = "NAME", requires = "values", help_heading = "Deletion")]
    column: Option<String>,
    /// Its values: a .txt file with one on each line, or any list with that column. Repeatable
    #[arg(long, value_name = "FILE", conflicts_with = "filter", help_heading = "Deletion")]
    values: Vec<PathBuf>,
    /// Count the rows that match, and change nothing
    #[arg(long, help_heading = "Deletion")]
    dry_run: bool,
}

pub(super) async fn run(flags: Flags, terminal: &Terminal) -> Result<(), Exit> {
    let Flags { common, filter, column, values, dry_run } = flags;
    let delete = match filter {
        Some(filter) => Delete::matching(common.table.table()?, filter),
        None => Delete::by_column(common.table.table()?, column.unwrap_or_default()),
    };
    let (delete, meter) =
        (delete.given(values, Delete::values_in).dry_run(dry_run), Meter::new(terminal));
    let done = delete.run(move |done, total| meter.count(done, total, "rows")).await?;
    let mut json = json!(done);
    json["dry_run"] = dry_run.into();
    let verb = if dry_run { "would delete" } else { "deleted" };
    let unmatched = no_match(done.unmatched, "value", &done.unmatched_values);
    common.report(json, format!("{verb} {}{unmatched}", count(done.rows, "row")), terminal)
}
