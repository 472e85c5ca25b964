//! Runs a profile's `credential_process`.

use std::io;
use std::process::{Command, Stdio};
use std::time::Duration;

use reqsign_core::{CommandExecute, CommandOutput, Error};
use rustix::process::{Pid, Signal, kill_process};
use tokio::task::JoinHandle;
use tokio::time::timeout;

use crate::requests::transport::WARN_AFTER;

#[derive(Debug)]
pub(super) struct Runner {
    pub limit: Duration,
}

impl CommandExecute for Runner {
    async fn command_execute(
        &self,
        program: &str,
        arguments: &[&str],
    ) -> reqsign_core::Result<CommandOutput> {
        let failed = |error| Error::unexpected(format!("credential_process `{program}`: {error}"));
        self.run(program, arguments).await.map_err(failed)
    }
}

impl Runner {
    async fn run(&self, program: &str, arguments: &[&str]) -> io::Result<CommandOutput> {
        let mut command = Command::new(program);
        // The child must not read our standard input, which may be the job's list of URLs.
        command.args(arguments).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let child = command.spawn()?;
        let pid = Pid::from_child(&child);
        let mut running =
            Running { pid, output: tokio::task::spawn_blocking(|| child.wait_with_output()) };
        let mut ended = timeout(WARN_AFTER, &mut running.output).await;
        if ended.is_err() {
            tracing::warn!("still waiting for credential_process `{program}`");
            ended = timeout(self.limit.saturating_sub(WARN_AFTER), &mut running.output).await;
        }
        let late = |_| {
            let seconds = self.limit.as_secs();
            io::Error::other(format!(
                "not done within {seconds} s (the storage option retry_for sets the wait)"
            ))
        };
        let output = ended.map_err(late)???;
        let (status, stderr) = (output.status.code().unwrap_or(-1), output.stderr.trim_ascii());
        Ok(CommandOutput { status, stdout: output.stdout, stderr: stderr.to_vec() })
    }
}

/// Kills the process if nobody waits for it any more.
struct Running {
    pid: Pid,
    output: JoinHandle<io::Result<std::process::Output>>,
}

impl Drop for Running {
    fn drop(&mut self) {
        if !self.output.is_finished() {
            let _ = kill_process(self.pid, Signal::KILL);
        }
    }
}
