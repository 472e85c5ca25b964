//! `blobflow erase`

use std::path::PathBuf;

use blobflow::upkeep::{Erase, Erasure, Hold};
use bytesize::ByteSize;
use serde_json::json;

use crate::cli::flags::dataset::LookFlags;
use crate::cli::output::meter::Meter;
use crate::cli::output::summary::{count, listed, no_match, removal};
use crate::cli::output::terminal::Terminal;
use crate::cli::{Exit, Given};

pub(super) const EXAMPLES: &str = "\
Examples:
  blobflow erase --warehouse lake --table images --column url --values takedown.txt --dry-run
  blobflow erase --warehouse lake --table images --column blob_sha256 --values hashes.txt --purge
  blobflow erase --warehouse lake --table images --column url --values cleared.txt --lift
  blobflow erase shards --column url --values takedown.txt

The dataset remembers a takedown, and no later job stores it again. Without --purge, a table's older
snapshots hold the bytes until they expire. With it, the command exits with 1 if any still does.";

#[derive(clap::Args)]
pub(crate) struct Flags {
    #[command(flatten)]
    common: LookFlags,
    /// The column that chooses the rows, such as an id, a URL or a hash
    #[arg(long, value_name = "NAME", help_heading = "Erasure")]
    column: String,
    /// Its values: a .txt file with one on each line, or any list with that column. Repeatable
    #[arg(long, value_name = "FILE", required = true, help_heading = "Erasure")]
    values: Vec<PathBuf>,
    /// Also expire the snapshots that hold the bytes, and all before them, and remove dead runs' files
    #[arg(long, help_heading = "Erasure")]
    purge: bool,
    /// Lift the takedown of these values, so that `ingest` or `retry --reason erased` can store them
    #[arg(long, conflicts_with = "purge", help_heading = "Erasure")]
    lift: bool,
    /// Where jobs keep their state, as given to `ingest`, for --purge. Repeatable
    #[arg(long, value_name = "DIR|URL", help_heading = "Erasure")]
    state_dir: Vec<PathBuf>,
    /// Count the rows that match, and change nothing
    #[arg(long, help_heading = "Erasure")]
    dry_run: bool,
}

pub(super) async fn run(flags: Flags, terminal: &Terminal) -> Result<(), Exit> {
    let Flags { common, column, values, purge, lift, state_dir, dry_run } = flags;
    let dataset = common.dataset.dataset()?;
    let erase = Erase::in_dataset(dataset.clone(), column, common.dataset.storage()?);
    let erase = erase.purge(purge).lift(lift).dry_run(dry_run);
    let erase = erase.given(values, Erase::values_in).given(state_dir, Erase::state_dir);
    let meter = Meter::new(terminal);
    let erasure = erase.run(move |done, total| meter.count(done, total, "steps")).await?;
    let mut json = json!(erasure);
    json["dry_run"] = dry_run.into();
    common.report(&dataset, json, &describe(&erasure, lift, dry_run), terminal)?;
    let holds = erasure.purge.iter().flat_map(|purge| &purge.held_by);
    let mut causes: Vec<_> = holds.map(|hold| format!("{hold} ({})", remedy(hold))).collect();
    if erasure.unchecked > 0 {
        causes.push(format!(
            "{} whose bytes were transformed and whose hash was not kept (choose rows by their URL \
             or id)",
            count(erasure.unchecked, "row")
        ));
    }
    if erasure.has_drafts {
        causes
            .push("the drafts of an unfinished download or export (run it to its end)".to_owned());
    }
    if causes.is_empty() || dry_run {
        return Ok(());
    }
    let outcome = if erasure.rows > 0 { "the rows are erased" } else { "no current row matches" };
    Err(Exit::failed(format!(
        "{outcome}, but the bytes may remain because of {}; then erase again",
        causes.join(", ")
    )))
}

fn describe(erasure: &Erasure, lift: bool, dry_run: bool) -> String {
    let (rows, size) = (count(erasure.erased, "row"), ByteSize(erasure.bytes));
    let mut text = match (lift, dry_run) {
        (false, false) => format!("erased {rows} ({size})"),
        (false, true) => format!("would erase {rows} ({size})"),
        (true, false) => format!("lifted {}", count(erasure.lifted, "value")),
        (true, true) => format!("would lift {}", count(erasure.lifted, "value")),
    };
    if erasure.rows > erasure.erased {
        text +=
            &format!("\nearlier   {} erased already", count(erasure.rows - erasure.erased, "row"));
    }
    if erasure.shards > 0 {
        let verb = if dry_run { "would rewrite" } else { "rewrote" };
        text += &format!("\nshards    {verb} {}", erasure.shards);
    }
    text += &no_match(erasure.unmatched, "value", &erasure.unmatched_values);
    if erasure.unchecked > 0 {
        text += &format!("\nunchecked {}", count(erasure.unchecked, "row"));
    }
    if erasure.copies > 0 {
        text += &format!(
            "\ncopies    {} with the same URL or bytes; erase by URL or hash to take them too\
             \n          they stay, but fetching one again stores `erased` unless three or more share it{}",
            count(erasure.copies, "other row"),
            listed(&erasure.copied_hashes)
        );
    }
    if !erasure.exports.is_empty() {
        text += &format!(
            "\nexports   may hold them too; erase in each folder{}",
            listed(&erasure.exports)
        );
    }
    if let Some(purge) = &erasure.purge {
        // A dry run cannot count the files that the erasure itself would replace.
        let verb = if dry_run { "would remove at least" } else { "removed" };
        text +=
            &format!("\npurge     {verb} {}", removal(purge.snapshots, purge.files, purge.bytes));
        purge.held_by.iter().for_each(|hold| text += &format!("\nheld by   {hold}"));
    }
    text
}

fn remedy(hold: &Hold) -> &'static str {
    match hold {
        Hold::Consumer(_) => "let it catch up, or delete it",
        Hold::Job(_) => "let it run to its next commit",
        Hold::File(_) => "pass the --state-dir of the job that wrote it",
        Hold::Snapshot(_) => {
            "it has replaced BLOBs whose values are lost; unless yours are mistyped, remove it and \
             all before it with `blobflow expire --retain 0s --keep 1`"
        }
        _ => "delete it",
    }
}
