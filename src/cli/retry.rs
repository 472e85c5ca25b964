//! `blobflow retry`

use std::collections::BTreeMap;
use std::time::Instant;

use blobflow::Summary;
use blobflow::fetch::Reason;
use blobflow::retry::{Retry, RetryError};
use blobflow::runtime::{JobError, Outcome, StateError};
use bytesize::ByteSize;
use clap::builder::{PossibleValuesParser, TypedValueParser};

use super::Exit;
use super::fetch_flags::FetchFlags;
use super::report::{by_count, json_of};
use super::run::RunFlags;
use super::table_flags::{TableFlags, fetch_pairs, with_blob_column};
use super::terminal::Terminal;

pub(super) const EXAMPLES: &str = "\
Examples:
  blobflow retry --warehouse lake --table images
  blobflow retry --warehouse lake --table images --reason timeout,http_5xx --timeout 30m

It follows the columns, guards, image settings and takedowns that the table records. Repeat headers
and --allow flags.
A link that is still dead stays NULL, with its new reason.";

#[derive(clap::Args)]
// Most of these links are expected to fail, so the outage guard is off by default.
#[command(mut_arg("max_failure_ratio", |ratio| ratio.default_value("1")))]
pub(super) struct Flags {
    #[command(flatten)]
    table: TableFlags,
    /// Retry only these NULLs [default: all but refused, opted_out, robots_txt and the filters]
    #[arg(long, value_delimiter = ',', value_name = "A,B", value_parser = reasons())]
    reason: Vec<Reason>,
    /// Retry only this column. Repeatable [default: those that the table records]
    #[arg(long, value_name = "URL_COLUMN[:BLOB_COLUMN]")]
    fetch: Vec<String>,
    /// A body must have the hash in this column. Repeatable [default: the table's]
    #[arg(long, value_name = "COLUMN[:BLOB_COLUMN]")]
    verify_hash: Vec<String>,
    #[command(flatten)]
    fetching: FetchFlags,
    #[command(flatten)]
    run: RunFlags,
}

fn reasons() -> impl TypedValueParser<Value = Reason> {
    PossibleValuesParser::new(Reason::ALL.iter().map(|reason| reason.as_str())).try_map(|code| {
        Reason::ALL.iter().copied().find(|reason| reason.as_str() == code).ok_or("no such reason")
    })
}

pub(super) async fn run(flags: Flags, terminal: &Terminal) -> Result<(), Exit> {
    let (started, table) = (Instant::now(), flags.table.table()?);
    let fetcher = flags.fetching.builder(&flags.table)?.build().map_err(Exit::usage)?;
    let retry = Retry::new(table.clone(), fetcher.clone());
    #[cfg(feature = "image")]
    let retry =
        retry.rebuild_transforms(|recipe| blobflow::image::Images::from_recipe(recipe).ok());
    let mut retry = flags.reason.iter().copied().fold(retry, Retry::reason);
    for (source, target) in fetch_pairs(&flags.fetch)? {
        retry = retry.fetch(source, target);
    }
    for (hashes, target) in flags.verify_hash.iter().map(|text| with_blob_column(text)) {
        retry = retry.verify_hash(Some(target), hashes);
    }
    let job = flags.run.job(retry.state_dir()).build();
    let start = async {
        retry.start(job).await.map_err(|error| match error {
            RetryError::Column(_) => Exit::usage(error),
            RetryError::Job(JobError::State(StateError::Busy(_))) => {
                Exit::failed("another retry of this table is running; wait for it to end")
            }
            _ => Exit::failed(error),
        })
    };
    let ended = flags.run.supervise(start, terminal).await?;

    let Summary { bytes, nulls, snapshot, .. } = Summary::of(&ended.metrics);
    let counters = ended.metrics.counters();
    let filled = counters.get("sink.committed.filled").copied().unwrap_or(0);
    let skipped =
        counters.iter().filter_map(|(name, n)| Some((name.strip_prefix("input.skipped.")?, *n)));
    let skipped: BTreeMap<_, _> = skipped.map(|(code, count)| (code.to_owned(), count)).collect();
    let hosts: BTreeMap<_, _> = fetcher.top_failing_hosts(5).into_iter().collect();
    let text = if flags.run.json {
        let fields = serde_json::json!({
            "filled": filled, "bytes": bytes, "nulls": nulls, "skipped": skipped,
            "snapshot": snapshot, "failing_hosts": hosts,
        });
        json_of(fields, &ended, &table, started)
    } else {
        let seconds = started.elapsed().as_secs_f64();
        let mut text = format!("{}: {} after {seconds:.1} s", table.name(), ended.word());
        text += &format!("\nfilled    {filled} ({})", ByteSize(bytes));
        text += &by_count("NULLs", &nulls);
        if !skipped.is_empty() {
            text += &by_count("skipped", &skipped);
            text += "\nName a reason with --reason to retry what was skipped.";
        }
        if matches!(ended.result, Ok(Outcome::Stopped | Outcome::Cancelled)) {
            text += "\nRun the same command to go on.";
        }
        text
    };
    terminal.result(text)?;
    ended.into_exit()
}
