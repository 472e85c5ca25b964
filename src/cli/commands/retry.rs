//! `blobflow retry`

use std::time::Instant;

use blobflow::Error;
use blobflow::fetch::Reason;
use blobflow::retry::Retry;
use blobflow::runtime::{JobError, StateError};

use crate::cli::flags::fetch::FetchFlags;
use crate::cli::flags::one_of;
use crate::cli::flags::run::RunFlags;
use crate::cli::flags::table::{TableFlags, fetch_pairs, hash_pairs};
use crate::cli::output::summary::JobReport;
use crate::cli::output::terminal::Terminal;
use crate::cli::{Exit, Given};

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
pub(crate) struct Flags {
    #[command(flatten)]
    table: TableFlags,
    /// Retry only these NULLs [default: all but refused, opted_out, robots_txt, erased and the filters]
    #[arg(long, value_delimiter = ',', value_name = "A,B")]
    #[arg(value_parser = one_of(Reason::ALL.iter().map(|reason| (reason.as_str(), *reason))))]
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

pub(super) async fn run(flags: Flags, terminal: &Terminal) -> Result<(), Exit> {
    let (started, table) = (Instant::now(), flags.table.table()?);
    let fetcher = flags.fetching.fetcher(flags.table.storage()?, 0)?;
    let retry = Retry::new(table.clone(), fetcher.clone())
        .given(flags.reason, Retry::reason)
        .given(fetch_pairs(&flags.fetch)?, |retry, (source, target)| retry.fetch(source, target))
        .given(hash_pairs(&flags.verify_hash), |it, (hash, blob)| it.verify_hash(Some(blob), hash));
    let retry = retry.rebuild_transforms(blobflow::built_in_transform);
    let job = flags.run.job(retry.state_dir()).build();
    let start = async {
        retry.start(job).await.map_err(|error| match error {
            Error::Column(_) => Exit::usage(error),
            Error::Job(JobError::State(StateError::Busy(_))) => {
                Exit::failed("another retry of this table is running; wait for it to end")
            }
            _ => Exit::failed(error),
        })
    };
    let ended = flags.run.supervise(start, terminal).await?;

    let mut report = JobReport::new(ended, "table", table.name(), started).hosts_of(&fetcher);
    if report.summary.retry.as_ref().is_some_and(|it| !it.skipped.is_empty()) {
        report.text += "\nName a reason with --reason to retry what was skipped.";
    }
    report.print(flags.run.json, terminal)
}
