//! `blobflow expire`

use std::time::Duration;

use blobflow::upkeep::Expire;
use bytesize::ByteSize;
use serde_json::json;

use super::meter::Meter;
use super::report::count;
use super::terminal::Terminal;
use super::{Exit, inspect};

pub(super) const EXAMPLES: &str = "\
Examples:
  blobflow expire --warehouse lake --table images --dry-run
  blobflow expire --warehouse lake --table images --retain 7d --keep 100

It is safe while jobs run. Tags, branches, consumers and unfinished exports keep what they need.";

#[derive(clap::Args)]
#[group(skip)]
pub(super) struct Flags {
    #[command(flatten)]
    common: inspect::Flags,
    #[command(flatten)]
    expiry: ExpiryFlags,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Expiry")]
struct ExpiryFlags {
    /// Keep a snapshot this long after the next one [default: the table's snapshot.time-retained, or 1h]
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    retain: Option<Duration>,
    /// Keep this many snapshots, however old [default: the table's snapshot.num-retained.min, or 10]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    keep: Option<u32>,
    /// Count what would go, and remove nothing
    #[arg(long)]
    dry_run: bool,
}

pub(super) async fn run(flags: Flags, terminal: &Terminal) -> Result<(), Exit> {
    let ExpiryFlags { retain, keep, dry_run } = flags.expiry;
    let expire = Expire::new(flags.common.table.table()?).dry_run(dry_run);
    let expire =
        keep.into_iter().fold(retain.into_iter().fold(expire, Expire::retain), Expire::keep);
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
    flags.common.report(json, text, terminal)
}

pub(super) fn removal(snapshots: u64, files: u64, bytes: u64) -> String {
    format!("{} and {} ({})", count(snapshots, "snapshot"), count(files, "file"), ByteSize(bytes))
}
