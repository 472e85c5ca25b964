//! `blobflow expire`

use std::time::Duration;

use blobflow::upkeep::Expire;
use serde_json::json;

use crate::cli::flags::table::UpkeepFlags;
use crate::cli::output::meter::Meter;
use crate::cli::output::summary::removal;
use crate::cli::output::terminal::Terminal;
use crate::cli::{Exit, Given};

pub(super) const EXAMPLES: &str = "\
Examples:
  blobflow expire --warehouse lake --table images --dry-run
  blobflow expire --warehouse lake --table images --retain 7d --keep 100

It is safe while jobs run. Tags, branches, consumers and unfinished exports keep what they need.";

#[derive(clap::Args)]
pub(crate) struct Flags {
    #[command(flatten)]
    common: UpkeepFlags,
    /// Keep a snapshot this long after the next one [default: the table's snapshot.time-retained, or 1h]
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration, help_heading = "Expiry")]
    retain: Option<Duration>,
    /// Keep this many snapshots, however old [default: the table's snapshot.num-retained.min, or 10]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..), help_heading = "Expiry")]
    keep: Option<u32>,
    /// Count what would go, and remove nothing
    #[arg(long, help_heading = "Expiry")]
    dry_run: bool,
}

pub(super) async fn run(flags: Flags, terminal: &Terminal) -> Result<(), Exit> {
    let Flags { common, retain, keep, dry_run } = flags;
    let expire = Expire::new(common.table.table()?).dry_run(dry_run);
    let expire = expire.given(retain, Expire::retain).given(keep, Expire::keep);
    let meter = Meter::new(terminal);
    let expiry = expire.run(move |done, total| meter.count(done, total, "files removed")).await;
    let expiry = expiry.map_err(Exit::failed)?;
    let verb = if dry_run { "would remove" } else { "removed" };
    let mut text = format!("{verb} {}", removal(expiry.snapshots, expiry.files, expiry.bytes));
    if let Some(earliest) = expiry.earliest {
        text += &format!("\nearliest  snapshot {earliest}");
    }
    if expiry.snapshots == 0 && expiry.earliest.is_some() && expiry.held_by.is_empty() {
        text += "\nkept      every snapshot is within --retain or among the last --keep";
    }
    expiry.held_by.iter().for_each(|hold| text += &format!("\nheld by   {hold}"));
    let mut json = json!(expiry);
    json["dry_run"] = dry_run.into();
    common.report(json, text, terminal)
}
