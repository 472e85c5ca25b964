//! `blobflow compact`

use blobflow::upkeep::{Compact, Compaction};
use bytesize::ByteSize;
use serde_json::json;

use crate::cli::Exit;
use crate::cli::flags::table::UpkeepFlags;
use crate::cli::output::meter::Meter;
use crate::cli::output::summary::count;
use crate::cli::output::terminal::Terminal;

pub(super) const EXAMPLES: &str = "\
Examples:
  blobflow compact --warehouse lake --table images --dry-run
  blobflow compact --warehouse lake --table images --blobs

It is safe while jobs run, and changes no value. The old files stay until `blobflow expire`.";

#[derive(clap::Args)]
pub(crate) struct Flags {
    #[command(flatten)]
    common: UpkeepFlags,
    /// Also merge the small files that hold BLOBs, which copies their bytes
    #[arg(long, help_heading = "Table")]
    blobs: bool,
    /// Count the files that would be merged, and change nothing
    #[arg(long, help_heading = "Table")]
    dry_run: bool,
}

pub(super) async fn run(flags: Flags, terminal: &Terminal) -> Result<(), Exit> {
    let table = flags.common.table.table()?;
    let compact = Compact::new(table).blobs(flags.blobs).dry_run(flags.dry_run);
    let meter = Meter::new(terminal);
    let done = compact.run(move |done, total| meter.bytes(done, total, "compacted")).await;
    let done = done.map_err(Exit::failed)?;
    let mut json = json!(done);
    json["dry_run"] = flags.dry_run.into();
    flags.common.report(json, text(&done, flags.dry_run), terminal)
}

fn text(done: &Compaction, dry_run: bool) -> String {
    let files = |number| count(number, "file");
    let merged = format!("{} ({})", files(done.files_merged), ByteSize(done.bytes_merged));
    let (written, size) = (done.files_written, ByteSize(done.bytes_written));
    let mut text = match (done.files_merged + written, dry_run) {
        (0, _) => "merged nothing".to_owned(),
        (_, true) => format!("would merge {merged}"),
        _ => format!("merged {merged} into {written} ({size})"),
    };
    if done.files_busy > 0 {
        let busy = files(done.files_busy);
        text += &format!("\nleft {busy} that another writer kept changing; run it again later");
    }
    text
}
