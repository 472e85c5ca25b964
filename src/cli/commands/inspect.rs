//! `blobflow status`, `verify` and `clean`

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use blobflow::by_count;
use blobflow::inspect::{Inspector, JobStatus, Leftover, Phase};
use blobflow::table::Table;
use bytesize::ByteSize;
use serde_json::json;

use crate::cli::flags::dataset::LookFlags;
use crate::cli::flags::table::UpkeepFlags;
use crate::cli::output::meter::Meter;
use crate::cli::output::summary::{count, failing_hosts};
use crate::cli::output::terminal::Terminal;
use crate::cli::{Exit, Given};

pub(super) const STATUS_EXAMPLES: &str = "\
Examples:
  blobflow status --warehouse lake --table images
  blobflow status shards
  blobflow status --warehouse lake --table images --json | jq '.columns[].nulls'";

pub(super) const VERIFY_EXAMPLES: &str = "\
Examples:
  blobflow verify --warehouse lake --table images
  blobflow verify shards

It reads every BLOB of the latest snapshot or the folder, and exits with 1 if a file is damaged or gone.";

pub(super) const CLEAN_EXAMPLES: &str = "\
Examples:
  blobflow clean --warehouse lake --table images --dry-run
  blobflow clean --warehouse lake --table images --state-dir /var/lib/blobflow

It is safe while jobs run. A file stays unless its job's state shows that nothing needs it.";

#[derive(clap::Args)]
struct StateFlags {
    /// Also look for jobs' state here, as given to `ingest`. Repeatable
    #[arg(long, value_name = "DIR|URL", help_heading = "Table")]
    state_dir: Vec<PathBuf>,
}

#[derive(clap::Args)]
pub(crate) struct StatusFlags {
    #[command(flatten)]
    look: LookFlags,
    #[command(flatten)]
    states: StateFlags,
}

#[derive(clap::Args)]
pub(crate) struct CleanFlags {
    #[command(flatten)]
    common: UpkeepFlags,
    #[command(flatten)]
    states: StateFlags,
    /// List the files, and remove none
    #[arg(long, help_heading = "Table")]
    dry_run: bool,
}

impl StateFlags {
    fn inspector(&self, table: Table) -> Inspector {
        Inspector::new(table).given(&self.state_dir, Inspector::state_dir)
    }
}

fn snapshot_text(snapshot: Option<i64>) -> String {
    snapshot.map_or("no snapshot yet".to_owned(), |id| format!("snapshot {id}"))
}

pub(super) async fn status(flags: StatusFlags, terminal: &Terminal) -> Result<(), Exit> {
    let dataset = flags.look.dataset.dataset()?;
    let status = match dataset.table() {
        Some(table) => flags.states.inspector(table.clone()).status().await?,
        None => dataset.status().await?,
    };
    let mut text = match &status.samples {
        Some(it) => format!(
            "{}\nsamples   {}\nskipped   {}",
            count(it.shards, "shard"),
            it.samples,
            it.skipped
        ),
        None => format!("{}\nrows      {}", snapshot_text(status.snapshot), status.rows),
    };
    for column in &status.columns {
        let (name, size) = (column.name.escape_debug(), ByteSize(column.bytes));
        text += &format!("\n\ncolumn    {name}\nobjects   {} ({size})", column.objects);
        text += &by_count("NULLs", &column.nulls);
    }
    text += &failing_hosts(&status.failing_hosts);
    if status.upkeep.needs_compact {
        let files = status.upkeep.small_files;
        text += &format!("\n\nupkeep    {files} small files; run `blobflow compact --blobs`");
    }
    if status.upkeep.needs_expire {
        let snapshots = status.upkeep.old_snapshots;
        text += &format!("\n\nupkeep    {snapshots} old snapshots; run `blobflow expire`");
    }
    status.jobs.iter().for_each(|job| text += &job_text(job));
    flags.look.report(&dataset, json!(status), &text, terminal)
}

fn job_text(job: &JobStatus) -> String {
    let phase = match (job.phase, &job.problem) {
        (_, Some(problem)) => problem,
        (Phase::Running, _) => "running",
        (Phase::Finished, _) => "finished",
        (Phase::Interrupted, _) => "interrupted; run it again to go on",
        (Phase::CommitPending, _) => "ended before its last commit; run it again to go on",
        _ => "its state is not here; --state-dir would show more",
    };
    let mut progress = Vec::new();
    let rows = count(job.rows, "row");
    progress.extend((job.rows > 0).then(|| format!("{rows} committed and not compacted since")));
    progress.extend(job.rows_waiting.filter(|it| *it > 0).map(|it| format!("{it} waiting")));
    progress.extend(job.lists_done.map(|count| format!("lists read to the end: {count}")));
    let mut text = format!("\n\njob       {}: {phase}", job.name.escape_debug());
    if !progress.is_empty() {
        text += &format!("\nprogress  {}", progress.join(", "));
    }
    if let Some(millis) = job.committed_at {
        let time = SystemTime::UNIX_EPOCH + Duration::from_millis(millis);
        let time = humantime::format_rfc3339_seconds(time);
        text += &format!("\ncommit    {} at {time}", snapshot_text(job.snapshot));
    }
    text
}

pub(super) async fn verify(flags: LookFlags, terminal: &Terminal) -> Result<(), Exit> {
    let (dataset, meter) = (flags.dataset.dataset()?, Meter::new(terminal));
    let found = dataset.verify(move |done, total| meter.bytes(done, total, "checked")).await?;
    let verdict = if found.problems.is_empty() { "intact" } else { "damaged" };
    let version = dataset.table().map(|_| snapshot_text(found.snapshot) + ", ");
    let mut text = format!("{}{verdict}", version.unwrap_or_default());
    text += &format!("\nrows      {}", found.rows);
    text += &format!("\nfiles     {} intact ({})", found.files, ByteSize(found.bytes));
    if found.unchecked > 0 {
        text += &format!("\nno CRC    {} of an earlier release", count(found.unchecked, "BLOB"));
    }
    for problem in &found.problems {
        text += &format!("\nproblem   {}: {}", problem.path, problem.reason);
        text.extend(problem.rows.iter().map(|row| format!("\n  row     {}", row.escape_debug())));
    }
    flags.report(&dataset, json!(found), &text, terminal)?;
    match found.problems.len() {
        0 => Ok(()),
        count => Err(Exit::failed(format!("files that are damaged or gone: {count}"))),
    }
}

pub(super) async fn clean(flags: CleanFlags, terminal: &Terminal) -> Result<(), Exit> {
    let (inspector, dry_run) = (flags.states.inspector(flags.common.table.table()?), flags.dry_run);
    let found = if dry_run { inspector.leftovers().await } else { inspector.clean().await };
    let (garbage, kept): (Vec<_>, Vec<_>) = found?.into_iter().partition(Leftover::is_garbage);
    let amount = |files: &[&Leftover]| {
        let size = ByteSize(files.iter().map(|file| file.bytes).sum());
        format!("{} ({size})", count(files.len() as u64, "file"))
    };
    let verb = if dry_run { "would remove" } else { "removed" };
    let mut text = format!("{verb} {}", amount(&garbage.iter().collect::<Vec<_>>()));
    for file in garbage.iter().filter(|_| dry_run) {
        text += &format!("\n  {}", file.path);
    }
    let mut by_reason = BTreeMap::<_, Vec<_>>::new();
    for file in &kept {
        let job = file.job.as_deref().unwrap_or_default().escape_debug();
        let why = match file.phase {
            Phase::Running => format!("job {job} is running"),
            Phase::CommitPending => format!("job {job} has a commit pending; run it again first"),
            _ => "their job's state is not here or unreadable, so it may still commit them; \
                  pass its --state-dir"
                .to_owned(),
        };
        by_reason.entry(why).or_default().push(file);
    }
    for (why, files) in by_reason {
        text += &format!("\nkept {}: {why}", amount(&files));
    }
    let json = json!({ "dry_run": dry_run, "removed": garbage, "kept": kept });
    flags.common.report(json, text, terminal)
}
