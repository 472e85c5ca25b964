//! The command's output: results on standard output, and all else on standard error.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};

use indicatif::{ProgressBar, ProgressDrawTarget};
use rustix::termios::{self, LocalModes, OptionalActions, Termios};
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::cli::Exit;

#[derive(Clone)]
pub(crate) struct Terminal {
    /// Hidden until a job shows it. It is cleared while other output is printed.
    bar: ProgressBar,
    quiet: bool,
    /// Whether Python runs the command, and shows its progress.
    pub has_parent: bool,
}

impl Terminal {
    pub(crate) fn start(verbose: bool, quiet: bool, has_parent: bool) -> Self {
        let terminal = Self { bar: ProgressBar::hidden(), quiet, has_parent };
        let level = match (verbose, quiet) {
            (true, _) => Level::DEBUG,
            (_, true) => Level::WARN,
            _ => Level::INFO,
        };
        let writer = terminal.clone();
        let lines = tracing_subscriber::fmt::layer()
            .with_target(false)
            .with_ansi(io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none())
            .with_writer(move || writer.clone());
        // Other crates' logs could show query strings and credentials.
        let ours = Targets::new().with_target("blobflow", level);
        tracing_subscriber::registry().with(lines).with(ours).init();
        terminal
    }

    /// The progress bar, if a person is there to see it.
    pub(crate) fn show_bar(&self) -> Option<ProgressBar> {
        let target = ProgressDrawTarget::stderr();
        (!self.quiet && !target.is_hidden()).then(|| {
            self.bar.set_draw_target(target);
            self.bar.clone()
        })
    }

    pub(crate) fn note(&self, text: impl Display) {
        // There is nowhere left to report that standard error is closed.
        let _ = self.bar.suspend(|| writeln!(io::stderr(), "{text}"));
    }

    pub(crate) fn result(&self, text: impl Display) -> Result<(), Exit> {
        match writeln!(io::stdout(), "{text}") {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
                Err(Exit::failed(format!("cannot write to standard output: {error}")))
            }
            _ => Ok(()),
        }
    }
}

impl Write for Terminal {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let _ = self.bar.suspend(|| io::stderr().write_all(bytes));
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Keeps the terminal from echoing `^C` while it lives. The echo would push the cursor down a line,
/// and the bar's top line would never be erased.
pub(crate) struct NoControlEcho(Termios);

impl NoControlEcho {
    pub(crate) fn start() -> Option<Self> {
        let before = termios::tcgetattr(io::stderr()).ok()?;
        let mut quiet = before.clone();
        quiet.local_modes.remove(LocalModes::ECHOCTL);
        set_modes(&quiet).map(|()| Self(before))
    }
}

impl Drop for NoControlEcho {
    fn drop(&mut self) {
        set_modes(&self.0);
    }
}

/// Sets the terminal's modes, but only in the foreground: a background process would be suspended.
fn set_modes(modes: &Termios) -> Option<()> {
    termios::tcgetpgrp(io::stderr()).ok().filter(|group| *group == rustix::process::getpgrp())?;
    termios::tcsetattr(io::stderr(), OptionalActions::Now, modes).ok()
}
