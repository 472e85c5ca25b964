//! `blobflow dedupe`

use blobflow::curate::Dedupe;
use serde_json::json;

use crate::cli::flags::table::{BudgetFlags, UpkeepFlags};
use crate::cli::output::meter::Meter;
use crate::cli::output::summary::count;
use crate::cli::output::terminal::Terminal;
use crate::cli::{Exit, Given};

pub(super) const EXAMPLES: &str = "\
Examples:
  blobflow dedupe --warehouse lake --table images
  blobflow dedupe --warehouse lake --table images --near 4

It removes nothing. A group's rows share blob_group, and blob_duplicate is false for the one with
the most pixels. So --where \"NOT blob_duplicate\" gives a clean set.";

#[derive(clap::Args)]
pub(crate) struct Flags {
    #[command(flatten)]
    common: UpkeepFlags,
    /// Also group images whose perceptual hashes differ in at most this many of 64 bits, such as 4
    #[arg(long, value_name = "BITS", help_heading = "Duplicates")]
    near: Option<u32>,
    /// Forget the earlier groups, as after too wide a --near
    #[arg(long, help_heading = "Duplicates")]
    regroup: bool,
    /// The BLOB column [default: the only one]
    #[arg(long, value_name = "NAME", help_heading = "Duplicates")]
    column: Option<String>,
    #[command(flatten)]
    budget: BudgetFlags,
}

pub(super) async fn run(flags: Flags, terminal: &Terminal) -> Result<(), Exit> {
    let dedupe = Dedupe::new(flags.common.table.table()?)
        .given(flags.near, Dedupe::near)
        .regroup(flags.regroup)
        .given(flags.column, Dedupe::column)
        .given(flags.budget.memory.map(|size| size.0), Dedupe::memory)
        .given(flags.budget.spill_dir, Dedupe::spill_dir);
    let meter = Meter::new(terminal);
    let found = dedupe.run(move |done, total| meter.count(done, total, "rows")).await?;
    let mut text =
        format!("{} among {}", count(found.duplicates, "duplicate"), count(found.rows, "row"));
    text +=
        &format!("\ngroups    {}, the largest of {}", found.groups, count(found.largest, "row"));
    if found.regrouped > 0 {
        text +=
            &format!("\njoined    {} to another group than before", count(found.regrouped, "row"));
    }
    if found.hashed > 0 {
        text += &format!("\nhashed    {}", count(found.hashed, "row"));
    }
    flags.common.report(json!(found), text, terminal)
}
