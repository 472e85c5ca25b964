//! The commands. Each turns its flags into a job of the library, runs it, and prints the result.
//!
//! A new one gets a file here with its `Flags`, `EXAMPLES` and `run`, and a variant of [`Command`].

mod compact;
mod compute;
mod dedupe;
mod delete;
mod download;
mod erase;
mod expire;
mod export;
mod get;
mod ingest;
mod inspect;
mod load;
mod report;
mod retry;
mod scan;
mod tables;
mod update;

use clap::{CommandFactory, Subcommand};

use super::flags::dataset::LookFlags;
use super::output::terminal::Terminal;
use super::{Arguments, Exit, command, help};

#[derive(Subcommand)]
pub(super) enum Command {
    /// Fetch the URLs in lists or a Kafka topic into a table. The same command resumes
    #[command(after_help = ingest::EXAMPLES)]
    Ingest(Box<ingest::Flags>),
    /// Fetch the URLs in lists into WebDataset shards, Parquet or plain files, with no table
    #[command(after_help = download::EXAMPLES)]
    Download(Box<download::Flags>),
    /// Fetch a table's NULLs again, and fill them in place
    #[command(after_help = retry::EXAMPLES)]
    Retry(Box<retry::Flags>),
    /// Set a table's columns from a list, or from the stored bytes
    #[command(after_help = update::EXAMPLES)]
    Update(Box<update::Flags>),
    /// Mark a table's equal BLOBs and near images
    #[command(after_help = dedupe::EXAMPLES)]
    Dedupe(dedupe::Flags),
    /// Remove rows from a table
    #[command(after_help = delete::EXAMPLES)]
    Delete(delete::Flags),
    /// Show a dataset's rows, or write them as Arrow or JSON, in any order
    #[command(after_help = scan::EXAMPLES)]
    Scan(Box<scan::Flags>),
    /// Write one BLOB to standard output
    #[command(after_help = get::EXAMPLES)]
    Get(get::Flags),
    /// List the tables of a warehouse or a catalog
    #[command(after_help = tables::EXAMPLES)]
    Tables(tables::Flags),
    /// Count a dataset's rows, bytes, NULLs by reason, failing hosts and jobs
    #[command(after_help = inspect::STATUS_EXAMPLES)]
    Status(inspect::StatusFlags),
    /// Write an HTML page about a dataset: failures, sizes, repeats and thumbnails
    #[command(after_help = report::EXAMPLES)]
    Report(report::Flags),
    /// Check every CRC and index in a dataset
    #[command(after_help = inspect::VERIFY_EXAMPLES)]
    Verify(LookFlags),
    /// Remove the files that dead runs left uncommitted
    #[command(after_help = inspect::CLEAN_EXAMPLES)]
    Clean(inspect::CleanFlags),
    /// Merge a table's small files
    #[command(after_help = compact::EXAMPLES)]
    Compact(compact::Flags),
    /// Remove old snapshots, and the files that only they need
    #[command(after_help = expire::EXAMPLES)]
    Expire(expire::Flags),
    /// Take down the BLOBs of the rows that a list names, from a table or from shards
    #[command(after_help = erase::EXAMPLES)]
    Erase(erase::Flags),
    /// Write a dataset's BLOBs as plain files, WebDataset shards or Parquet
    #[command(after_help = export::EXAMPLES)]
    Export(Box<export::Flags>),
    /// Serve a Python loader
    #[command(hide = true)]
    Load(Box<load::Flags>),
    /// Serve a Python function
    #[command(hide = true)]
    Compute(Box<compute::Flags>),
    /// Print the reference of all flags, as Markdown
    #[command(hide = true)]
    Reference,
    /// Print a shell's completion script
    #[command(after_help = "Example:\n  source <(blobflow completions bash)")]
    Completions { shell: clap_complete::Shell },
}

impl Command {
    pub(super) fn frees_in_bursts(&self) -> bool {
        matches!(self, Self::Ingest(flags) if flags.sink.upkeep)
            || matches!(self, Self::Update(_) | Self::Dedupe(_))
    }

    pub(super) async fn run(self, terminal: &Terminal) -> Result<(), Exit> {
        match self {
            Self::Ingest(flags) => ingest::run(*flags, terminal).await,
            Self::Download(flags) => download::run(*flags, terminal).await,
            Self::Retry(flags) => retry::run(*flags, terminal).await,
            Self::Update(flags) => update::run(*flags, terminal).await,
            Self::Dedupe(flags) => dedupe::run(flags, terminal).await,
            Self::Delete(flags) => delete::run(flags, terminal).await,
            Self::Compute(flags) => compute::run(*flags).await,
            Self::Scan(flags) => scan::run(*flags).await,
            Self::Get(flags) => get::run(flags).await,
            Self::Load(flags) => load::run(*flags).await,
            Self::Tables(flags) => tables::run(flags, terminal).await,
            Self::Status(flags) => inspect::status(flags, terminal).await,
            Self::Report(flags) => report::run(flags, terminal).await,
            Self::Verify(flags) => inspect::verify(flags, terminal).await,
            Self::Clean(flags) => inspect::clean(flags, terminal).await,
            Self::Compact(flags) => compact::run(flags, terminal).await,
            Self::Expire(flags) => expire::run(flags, terminal).await,
            Self::Erase(flags) => erase::run(flags, terminal).await,
            Self::Export(flags) => export::run(*flags, terminal).await,
            Self::Reference => terminal.result(help::reference(command())),
            Self::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Arguments::command(), "blobflow", &mut script);
                terminal.result(String::from_utf8_lossy(&script))
            }
        }
    }
}
