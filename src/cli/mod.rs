//! Parses the command line, runs one command, and turns its end into an exit code.
//!
//! Each module uses only those before it: `output`, `driver`, `flags`, `help`, `commands`.

mod allocator;
mod commands;
mod driver;
mod flags;
mod help;
mod output;

use std::fmt::Display;
use std::process::ExitCode;

use blobflow::Error;
use blobflow::export::ExportError;
use blobflow::runtime::{JobError, Spelling};
use blobflow::source::ListError;
use clap::error::ErrorKind;
use clap::{CommandFactory, FromArgMatches, Parser};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use self::commands::Command;
use self::flags::secrets;
use self::output::terminal::Terminal;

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
    /// End at once when this parent process does
    #[arg(long, global = true, hide = true, value_name = "PID")]
    parent: Option<i32>,
}

/// Why a command ended without doing all its work.
pub(crate) enum Exit {
    Failed(String),
    Usage(String),
    Signal(u8),
    /// Standard output was closed, as `head` does.
    ReaderLeft,
}

impl Exit {
    fn failed(error: impl Display) -> Self {
        Self::Failed(error.to_string())
    }

    fn usage(error: impl Display) -> Self {
        Self::Usage(error.to_string())
    }
}

/// A refusal is the user's to fix by another command line. Anything else is a failure.
impl<E: Into<Error>> From<E> for Exit {
    fn from(error: E) -> Self {
        use ExportError::{Column, Refused};
        match error.into() {
            // Leave out the task's name, which means nothing to a user of the command.
            Error::Job(JobError::Task { cause, .. }) => Self::failed(cause),
            error @ (Error::Column(_)
            | Error::Setting(_)
            | Error::Filter(_)
            | Error::Invalid(_)
            | Error::TooManyRows { .. }
            | Error::List(ListError::Setting { .. })
            | Error::Job(JobError::Invalid(_))
            | Error::Output(Column(_) | Refused(_))) => Self::usage(error),
            #[cfg(feature = "kafka")]
            Error::Kafka(error @ blobflow::kafka::KafkaError::Setting { .. }) => Self::usage(error),
            error => Self::failed(error),
        }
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
    allocator::tune(arguments.command.frees_in_bursts());
    let terminal = Terminal::start(arguments.verbose, arguments.quiet, arguments.parent.is_some());
    raise_descriptor_limit();
    arguments.parent.into_iter().for_each(driver::end_with_parent);
    let ending = tokio::runtime::Runtime::new().map_err(Exit::failed).and_then(|runtime| {
        let ending = runtime.block_on(arguments.command.run(&terminal));
        // Blocking work that outlives the job, such as a DNS look-up, must not delay the exit.
        runtime.shutdown_background();
        ending
    });
    let (code, message) = match ending {
        Ok(()) | Err(Exit::ReaderLeft) => (0, None),
        Err(Exit::Failed(message)) => (1, Some(message)),
        Err(Exit::Usage(message)) => (2, Some(message)),
        Err(Exit::Signal(number)) => (128 + number, None),
    };
    message.into_iter().for_each(|message| terminal.note(format!("error: {message}")));
    code.into()
}

/// The fetcher sizes itself to the limit, so failing to raise it costs only speed.
fn raise_descriptor_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}
