//! `blobflow update`

use blobflow::curate::{Describe, Fact, Update};
use serde_json::json;

use crate::cli::flags::input::ListFlags;
use crate::cli::flags::one_of;
use crate::cli::flags::table::{BudgetFlags, UpkeepFlags};
use crate::cli::output::meter::Meter;
use crate::cli::output::summary::{count, no_match};
use crate::cli::output::terminal::Terminal;
use crate::cli::{Exit, Given};

pub(super) const EXAMPLES: &str = "\
Examples:
  blobflow update scores.parquet --warehouse lake --table images --on id --add-columns
  blobflow update --warehouse lake --table images --details sha256,phash

It rewrites no BLOB, and is safe while jobs run. After a kill, the same command finishes the work.";

const FACTS: [(&str, Fact); 4] =
    [("size", Fact::Size), ("sha256", Fact::Sha256), ("exif", Fact::Exif), ("phash", Fact::Phash)];
const STORED: &str = "From the stored bytes";

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("source").args(["inputs", "details", "images"]).required(true).multiple(true))]
#[command(mut_arg("inputs", |inputs| inputs.required(false).requires("on").conflicts_with_all(["details", "images"])))]
pub(crate) struct Flags {
    #[command(flatten)]
    list: ListFlags,
    /// The columns that match the list's rows to the table's
    #[arg(
        long,
        value_delimiter = ',',
        value_name = "A,B",
        requires = "inputs",
        help_heading = "Input"
    )]
    on: Vec<String>,
    /// Set only these columns
    #[arg(
        long,
        value_delimiter = ',',
        value_name = "A,B",
        requires = "inputs",
        help_heading = "Input"
    )]
    select: Vec<String>,
    /// Add the list's columns that the table lacks
    #[arg(long, help_heading = "Input")]
    add_columns: bool,
    /// In place of a list, add these columns and fill their NULLs
    #[arg(long, value_delimiter = ',', value_name = "A,B", value_parser = one_of(FACTS), help_heading = STORED)]
    details: Vec<Fact>,
    /// The same for each image's size and format
    #[arg(long, help_heading = STORED)]
    images: bool,
    /// The BLOB column for those [default: the only one]
    #[arg(long, value_name = "NAME", conflicts_with = "inputs", help_heading = STORED)]
    column: Option<String>,
    #[command(flatten)]
    common: UpkeepFlags,
    #[command(flatten)]
    budget: BudgetFlags,
}

pub(super) async fn run(flags: Flags, terminal: &Terminal) -> Result<(), Exit> {
    let (table, memory) = (flags.common.table.table()?, flags.budget.memory.map(|size| size.0));
    let meter = Meter::new(terminal);
    let progress = move |done, total| match total {
        0 => meter.show(None, &format!("{done} rows of the list")),
        _ => meter.count(done, total, "rows"),
    };
    let text = |rows, columns: &[String]| {
        format!("updated {}\ncolumns   {}", count(rows, "row"), columns.join(", ").escape_debug())
    };
    if flags.on.is_empty() {
        let describe = Describe::new(
            table,
            flags.details.into_iter().chain(flags.images.then_some(Fact::Image)),
        );
        let done = describe
            .given(flags.column, Describe::column)
            .given(memory, Describe::memory)
            .run(progress)
            .await?;
        let json = json!({ "rows": done.rows, "columns": done.columns, "snapshot": done.snapshot });
        return flags.common.report(json, text(done.rows, &done.columns), terminal);
    }
    let list = flags.list.files().select(flags.select.iter().filter(|it| !it.trim().is_empty()));
    let update = Update::new(table, list, flags.on).add_columns(flags.add_columns);
    let update =
        update.given(memory, Update::memory).given(flags.budget.spill_dir, Update::spill_dir);
    let done = update.run(progress).await?;
    let unmatched = no_match(done.unmatched, "key", &done.unmatched_values);
    let text = format!(
        "{}\nmatched   {}{unmatched}",
        text(done.rows, &done.columns),
        count(done.matched, "key")
    );
    flags.common.report(json!(done), text, terminal)
}
