//! Runs a job, handles signals, and shows its progress and metrics.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use blobflow::runtime::{Job, JobBuilder, JobError, JobHandle, Metrics, Outcome, StateDir};
use tokio::signal::unix::{Signal, SignalKind, signal};

use super::progress::JobMeter;
use super::terminal::Terminal;
use super::{Exit, Given, driver, prometheus};

#[derive(clap::Args)]
#[command(next_help_heading = "Job")]
pub(super) struct RunFlags {
    /// The pause between checkpoints, each of which commits
    #[arg(long, default_value = "10s", value_parser = humantime::parse_duration, value_name = "TIME")]
    checkpoint_interval: Duration,
    /// A folder for spill files. Repeatable [default: the temp directory]
    #[arg(long, value_name = "DIR")]
    spill_dir: Vec<PathBuf>,
    /// Serve Prometheus metrics here, such as 127.0.0.1:9100
    #[arg(long, value_name = "IP:PORT", help_heading = "Output")]
    metrics_addr: Option<SocketAddr>,
    /// Print the summary as JSON
    #[arg(long, help_heading = "Output")]
    pub json: bool,
    /// Report to this parent process in JSON lines, and end when it does
    #[arg(long, hide = true, value_name = "PID")]
    pub driver: Option<i32>,
}

/// A job that ran, however it ended.
pub(super) struct Ended {
    pub result: Result<Outcome, JobError>,
    pub metrics: Metrics,
    signal: Option<u8>,
}

impl Ended {
    pub(super) fn into_exit(self) -> Result<(), Exit> {
        match (self.result, self.signal) {
            (Ok(Outcome::Finished), _) => Ok(()),
            (Ok(_), Some(number)) => Err(Exit::Signal(number)),
            (Ok(_), None) => Err(Exit::failed("the job was interrupted; run it again to go on")),
            // Leave out the task's name, which means nothing to a user of the command.
            (Err(JobError::Task { cause, .. }), _) => Err(Exit::failed(cause)),
            (Err(error), _) => Err(Exit::failed(error)),
        }
    }
}

impl RunFlags {
    pub(super) fn job(&self, state_dir: StateDir) -> JobBuilder {
        let job = Job::builder(state_dir).checkpoint_every(self.checkpoint_interval);
        job.given(&self.spill_dir, JobBuilder::spill_root)
    }

    /// The first signal stops the job, and the second cancels it.
    pub(super) async fn supervise(
        &self,
        start: impl Future<Output = Result<JobHandle, Exit>>,
        terminal: &Terminal,
    ) -> Result<Ended, Exit> {
        let mut signals = Signals::listen().map_err(Exit::failed)?;
        let orphaned = driver::watch_parent(self.driver);
        let mut reporter = self.driver.map(|_| driver::Reporter::default());
        let listener = match self.metrics_addr {
            Some(address) => Some(prometheus::listen(address).await?),
            None => None,
        };
        let job = tokio::select! {
            job = start => job?,
            number = signals.next() => return Err(Exit::Signal(number)),
        };
        let metrics = job.metrics().clone();
        let server = listener.map(|it| tokio::spawn(prometheus::serve(it, metrics.clone())));
        let (mut progress, mut signal) = (JobMeter::new(metrics.clone(), terminal), None);
        loop {
            tokio::select! {
                () = job.ended() => {
                    reporter.iter_mut().for_each(|it| it.report(&metrics, terminal));
                    break;
                }
                () = progress.tick() => if let Some(reporter) = &mut reporter {
                    reporter.tick(&metrics, terminal);
                },
                () = orphaned.notified() => job.cancel(),
                number = signals.next() => if signal.replace(number).is_none() && !self.cancels(number) {
                    tracing::info!("stopping, to commit what is done; signal again to cancel");
                    job.stop();
                } else {
                    job.cancel();
                },
            }
        }
        drop(progress);
        if let Some(server) = server {
            // The run may go on as another job, which needs the port.
            server.abort();
            let _ = server.await;
        }
        let count = |end| {
            metrics.counters().iter().filter(|it| it.0.ends_with(end)).map(|it| it.1).sum::<u64>()
        };
        if let invalid @ 1.. = count(".fetch.failed.invalid_uri")
            && invalid == count(".fetch.total")
        {
            tracing::warn!("no value was a URL; check that --fetch names the column of URLs");
        }
        Ok(Ended { result: job.wait().await, metrics, signal })
    }

    /// The Python driver cancels with a single SIGINT. If it needed two signals, the stop that the
    /// first began could commit before the second arrived.
    fn cancels(&self, signal: u8) -> bool {
        self.driver.is_some() && i32::from(signal) == SignalKind::interrupt().as_raw_value()
    }
}

/// Gives up `work` at SIGINT or SIGTERM, which no longer end the process once a job has run.
pub(super) async fn until_signal<T>(work: impl Future<Output = T>) -> Result<Option<T>, Exit> {
    let mut signals = Signals::listen().map_err(Exit::failed)?;
    Ok(tokio::select! {
        done = work => Some(done),
        _ = signals.next() => None,
    })
}

struct Signals {
    interrupt: Signal,
    terminate: Signal,
}

impl Signals {
    fn listen() -> std::io::Result<Self> {
        let (interrupt, terminate) = (SignalKind::interrupt(), SignalKind::terminate());
        Ok(Self { interrupt: signal(interrupt)?, terminate: signal(terminate)? })
    }

    async fn next(&mut self) -> u8 {
        let kind = tokio::select! {
            _ = self.interrupt.recv() => SignalKind::interrupt(),
            _ = self.terminate.recv() => SignalKind::terminate(),
        };
        kind.as_raw_value() as u8
    }
}
