//! `blobflow retry`

use std::time::Instant;

use blobflow::fetch::Reason;
use blobflow::retry::{Retry, RetryError};
use blobflow::runtime::{JobError, StateError};
use clap::builder::{PossibleValuesParser, TypedValueParser};

use super::fetch_flags::FetchFlags;
use super::report::Report;
use super::run::RunFlags;
use super::table_flags::{TableFlags, fetch_pairs, with_blob_column};
use super::terminal::Terminal;
use super::{Exit, Given};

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
    /// Retry only these NULLs [default: all but refused, opted_out, robots_txt, erased and the filters]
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
    let mut retry = retry.given(flags.reason.iter().copied(), Retry::reason);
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

    let mut report = Report::new(&ended, "table", table.name(), started).hosts_of(&fetcher);
    if report.summary.retry.as_ref().is_some_and(|it| !it.skipped.is_empty()) {
        report.text += "\nName a reason with --reason to retry what was skipped.";
    }
    report.print(flags.run.json, terminal)?;
    ended.into_exit()
}
