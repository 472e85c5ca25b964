//! Runs a job, handles signals, and shows its progress and metrics.

use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use blobflow::Error;
use blobflow::monitor::Prometheus;
use blobflow::runtime::{Job, JobBuilder, JobError, JobHandle, StateDir, StateError};
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::cli::output::limit::LimitSampler;
use crate::cli::output::progress::JobMeter;
use crate::cli::output::summary::Ended;
use crate::cli::output::terminal::Terminal;
use crate::cli::{Exit, Given, driver};

#[derive(clap::Args)]
#[command(next_help_heading = "Job")]
pub(crate) struct RunFlags {
    /// The pause between checkpoints, each of which commits
    #[arg(long, default_value = "10s", value_parser = humantime::parse_duration, value_name = "TIME")]
    checkpoint_interval: Duration,
    /// A folder for spill files. Repeatable [default: the temp directory]
    #[arg(long, value_name = "DIR")]
    pub spill_dir: Vec<PathBuf>,
    /// Serve Prometheus metrics here, such as 127.0.0.1:9100
    #[arg(long, value_name = "IP:PORT", help_heading = "Output")]
    metrics_addr: Option<SocketAddr>,
    /// Print the summary as JSON
    #[arg(long, help_heading = "Output")]
    pub json: bool,
    /// Report to this parent process in JSON lines, and end when it does
    #[arg(long, hide = true, value_name = "PID")]
    driver: Option<i32>,
}

pub(crate) fn parse_parallelism(text: &str) -> Result<usize, &'static str> {
    let tasks = text.parse().map(NonZeroUsize::get).ok().filter(|tasks| *tasks <= 128);
    tasks.ok_or("use 1 to 128; --concurrency sets how many fetches run at once")
}

impl RunFlags {
    pub(crate) fn job(&self, state_dir: StateDir) -> JobBuilder {
        let job = Job::builder(state_dir).checkpoint_every(self.checkpoint_interval);
        job.given(&self.spill_dir, JobBuilder::spill_root)
    }

    /// Tells a driver if the job did not start because another run holds its lock. After a lost
    /// worker, the driver waits and retries.
    pub(crate) fn report_lock(&self, error: Error, terminal: &Terminal) -> Exit {
        if let (Some(_), Error::Job(JobError::State(StateError::Busy(_)))) = (self.driver, &error) {
            let _ = terminal.result(serde_json::json!({ "event": "locked" }));
        }
        error.into()
    }

    /// The first signal stops the job, and the second cancels it.
    pub(crate) async fn supervise(
        &self,
        start: impl Future<Output = Result<JobHandle, Exit>>,
        terminal: &Terminal,
    ) -> Result<Ended, Exit> {
        let mut signals = Signals::listen().map_err(Exit::failed)?;
        let orphaned = driver::watch_parent(self.driver);
        let mut reporter = self.driver.map(|_| driver::Reporter::default());
        let listener = match self.metrics_addr {
            Some(address) => Some(listen(address).await?),
            None => None,
        };
        let job = tokio::select! {
            job = start => job?,
            number = signals.next() => return Err(Exit::Signal(number)),
        };
        let metrics = job.metrics().clone();
        let server = listener.map(|it| tokio::spawn(it.serve(metrics.clone())));
        let sampler = LimitSampler::start(metrics.clone());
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
        let limit = sampler.verdict();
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
        Ok(Ended { result: job.wait().await, metrics, signal, limit })
    }

    /// The Python driver cancels with a single SIGINT. If it needed two signals, the stop that the
    /// first began could commit before the second arrived.
    fn cancels(&self, signal: u8) -> bool {
        self.driver.is_some() && i32::from(signal) == SignalKind::interrupt().as_raw_value()
    }
}

/// Gives up `work` at SIGINT or SIGTERM, and ends the command as that signal would.
pub(crate) async fn unless_signal<T>(work: impl Future<Output = T>) -> Result<T, Exit> {
    let mut signals = Signals::listen().map_err(Exit::failed)?;
    tokio::select! {
        done = work => Ok(done),
        number = signals.next() => Err(Exit::Signal(number)),
    }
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

async fn listen(address: SocketAddr) -> Result<Prometheus, Exit> {
    let refuse =
        |error| Exit::failed(format!("cannot listen on {address}: {error}; change --metrics-addr"));
    let server = Prometheus::bind(address).await.map_err(refuse)?;
    tracing::info!("metrics are at http://{}/metrics", server.address());
    Ok(server)
}
