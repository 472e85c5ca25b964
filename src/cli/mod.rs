//! Parses the command line, runs one command, and turns its end into an exit code.

mod compact;
mod download;
mod driver;
mod erase;
mod expire;
mod export;
mod fetch_flags;
mod help;
mod image_flags;
mod ingest;
mod input_flags;
mod inspect;
mod kafka_flags;
mod meter;
mod progress;
mod prometheus;
mod report;
mod report_page;
mod retry;
mod run;
mod sample_flags;
mod secrets;
mod table_flags;
mod terminal;

use std::fmt::Display;
use std::process::ExitCode;

use blobflow::runtime::Spelling;
use clap::error::ErrorKind;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

#[derive(Parser)]
#[command(version, about, max_term_width = 100)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// Also log each NULL and checkpoint
    #[arg(long, short, global = true, help_heading = "Output")]
    verbose: bool,
    /// Show no progress, and log only warnings
    #[arg(long, short, global = true, help_heading = "Output", conflicts_with = "verbose")]
    quiet: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Fetch the URLs in lists or a Kafka topic into a table. The same command resumes
    #[command(after_help = ingest::EXAMPLES)]
    Ingest(Box<ingest::Flags>),
    /// Fetch the URLs in lists into WebDataset shards, Parquet or plain files, with no table
    #[command(after_help = download::EXAMPLES)]
    Download(Box<download::Flags>),
    /// Fetch a table's NULLs again, and fill them in place
    #[command(after_help = retry::EXAMPLES)]
    Retry(Box<retry::Flags>),
    /// Show a table's rows, bytes, NULLs by reason, failing hosts and jobs
    #[command(after_help = inspect::STATUS_EXAMPLES)]
    Status(inspect::JobFlags),
    /// Write an HTML page about a table or a download: failures, sizes, repeats and thumbnails
    #[command(after_help = report_page::EXAMPLES)]
    Report(report_page::Flags),
    /// Check every CRC and index in a table
    #[command(after_help = inspect::VERIFY_EXAMPLES)]
    Verify(inspect::Flags),
    /// Remove the files that dead runs left uncommitted
    #[command(after_help = inspect::CLEAN_EXAMPLES)]
    Clean(inspect::CleanFlags),
    /// Merge a table's small files
    #[command(after_help = compact::EXAMPLES)]
    Compact(compact::Flags),
    /// Remove old snapshots, and the files that only they need
    #[command(after_help = expire::EXAMPLES)]
    Expire(expire::Flags),
    /// Take down the BLOBs of the rows that a list names
    #[command(after_help = erase::EXAMPLES)]
    Erase(erase::Flags),
    /// Write a table's BLOBs as plain files, WebDataset shards or Parquet
    #[command(after_help = export::EXAMPLES)]
    Export(Box<export::Flags>),
    /// Print the reference of all flags, as Markdown
    #[command(hide = true)]
    Reference,
    /// Print a shell's completion script
    #[command(after_help = "Example:\n  source <(blobflow completions bash)")]
    Completions { shell: clap_complete::Shell },
}

/// Why a command ended without doing all its work.
enum Exit {
    Failed(String),
    Usage(String),
    Signal(u8),
}

impl Exit {
    fn failed(error: impl Display) -> Self {
        Self::Failed(error.to_string())
    }

    fn usage(error: impl Display) -> Self {
        Self::Usage(error.to_string())
    }
}

/// Sets what the user gave, and leaves the rest at the library's default.
trait Given: Sized {
    /// Calls the builder method `set` with each of a flag's values: none, one or several.
    fn given<T>(
        self,
        values: impl IntoIterator<Item = T>,
        set: impl FnMut(Self, T) -> Self,
    ) -> Self {
        values.into_iter().fold(self, set)
    }
}

impl<Builder> Given for Builder {}

fn command() -> clap::Command {
    secrets::with_help(Arguments::command())
}

/// Exits if the arguments are wrong, or ask for help.
fn arguments() -> Arguments {
    let mut command = command();
    let words =
        driver::arguments().unwrap_or_else(|cause| command.error(ErrorKind::Io, cause).exit());
    if words.iter().any(|word| word == "-h") {
        command = help::shortened(command);
    }
    let parsed =
        command.try_get_matches_from(&words).and_then(|it| Arguments::from_arg_matches(&it));
    parsed.unwrap_or_else(|error| secrets::masked(error, &words).exit())
}

pub(crate) fn main() -> ExitCode {
    if driver::piped_count().is_some() { Spelling::Keyword } else { Spelling::Flag }.adopt();
    let arguments = arguments();
    let terminal = terminal::Terminal::start(arguments.verbose, arguments.quiet);
    raise_descriptor_limit();
    // Huge pages make the allocator's half-used blocks resident, which costs a third more memory.
    #[cfg(target_os = "linux")]
    let _ = rustix::thread::disable_transparent_huge_pages(true);
    let ending = tokio::runtime::Runtime::new().map_err(Exit::failed).and_then(|runtime| {
        let ending = runtime.block_on(arguments.command.run(&terminal));
        // Blocking work that outlives the job, such as a DNS look-up, must not delay the exit.
        runtime.shutdown_background();
        ending
    });
    let (code, message) = match ending {
        Ok(()) => (0, None),
        Err(Exit::Failed(message)) => (1, Some(message)),
        Err(Exit::Usage(message)) => (2, Some(message)),
        Err(Exit::Signal(number)) => (128 + number, None),
    };
    message.into_iter().for_each(|message| terminal.note(format!("error: {message}")));
    code.into()
}

impl Command {
    async fn run(self, terminal: &terminal::Terminal) -> Result<(), Exit> {
        match self {
            Self::Ingest(flags) => ingest::run(*flags, terminal).await,
            Self::Download(flags) => download::run(*flags, terminal).await,
            Self::Retry(flags) => retry::run(*flags, terminal).await,
            Self::Status(flags) => inspect::status(flags, terminal).await,
            Self::Report(flags) => report_page::run(flags, terminal).await,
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

/// The fetcher sizes itself to the limit, so failing to raise it costs only speed.
fn raise_descriptor_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}
