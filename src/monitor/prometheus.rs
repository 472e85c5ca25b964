//! Serves a job's metrics in Prometheus's text format.

use std::fmt::Write;
use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use blobflow_runtime::{Metrics, TaskMetrics};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream, ToSocketAddrs};

/// The time limit for one scrape, since they are served one at a time.
const PATIENCE: Duration = Duration::from_secs(2);

/// Serves a job's metrics over HTTP, with no authentication.
///
/// ```
/// # async fn watch(job: &blobflow::runtime::JobHandle) -> std::io::Result<()> {
/// let server = blobflow::monitor::Prometheus::bind("127.0.0.1:9100").await?;
/// tokio::spawn(server.serve(job.metrics().clone()));
/// # Ok(()) }
/// ```
#[derive(Debug)]
pub struct Prometheus {
    listener: TcpListener,
    address: SocketAddr,
}

impl Prometheus {
    /// Listens on `address`.
    pub async fn bind(address: impl ToSocketAddrs) -> io::Result<Self> {
        let listener = TcpListener::bind(address).await?;
        Ok(Self { address: listener.local_addr()?, listener })
    }

    /// Where it listens, with the port that the system chose for port 0.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Answers requests for any path, until it is dropped.
    pub async fn serve(self, metrics: Metrics) {
        loop {
            match self.listener.accept().await {
                Ok((client, _)) => {
                    drop(tokio::time::timeout(PATIENCE, answer(client, &metrics)).await)
                }
                Err(_) => tokio::time::sleep(PATIENCE).await,
            }
        }
    }
}

async fn answer(mut client: TcpStream, metrics: &Metrics) -> io::Result<()> {
    let mut request = BufReader::new((&mut client).take(64 << 10)).lines();
    while request.next_line().await?.is_some_and(|line| !line.is_empty()) {}
    let body = render(metrics) + &render_tasks(&metrics.tasks());
    let head = "HTTP/1.1 200 OK\r\nContent-Type: text/plain; version=0.0.4\r\nConnection: close";
    client
        .write_all(format!("{head}\r\nContent-Length: {}\r\n\r\n{body}", body.len()).as_bytes())
        .await
}

fn render(metrics: &Metrics) -> String {
    let plain = |name: &str| format!("blobflow_{}", name.replace(['.', '-'], "_"));
    let (mut text, mut last_family) = (String::new(), String::new());
    for (name, value) in metrics.counters() {
        let by_reason =
            name.rsplit_once('.').filter(|it| it.0.ends_with(".failed") || it.0.ends_with(".null"));
        let label =
            by_reason.map(|(_, reason)| format!("{{reason=\"{reason}\"}}")).unwrap_or_default();
        let family = plain(by_reason.map_or(&name, |(family, _)| family));
        let (family, kind) = match metrics.counter(&name).is_gauge() {
            true => (family, "gauge"),
            false => (format!("{}_total", family.trim_end_matches("_total")), "counter"),
        };
        if family != last_family {
            let _ = writeln!(text, "# TYPE {family} {kind}");
        }
        let _ = writeln!(text, "{family}{label} {value}");
        last_family = family;
    }
    for (name, summary) in metrics.latencies() {
        let family = plain(&name) + "_seconds";
        let _ = writeln!(text, "# TYPE {family} summary");
        for (quantile, time) in [(0.5, summary.p50), (0.9, summary.p90), (0.99, summary.p99)] {
            let _ = writeln!(text, "{family}{{quantile=\"{quantile}\"}} {}", time.as_secs_f64());
        }
        let _ = writeln!(text, "{family}_count {}", summary.count);
    }
    text
}

fn render_tasks(tasks: &[TaskMetrics]) -> String {
    type Figure = fn(&TaskMetrics) -> Option<f64>;
    let figures: [(_, _, Figure); 5] = [
        ("held_back_seconds_total", "counter", |it| Some(it.held_back.as_secs_f64())),
        ("waiting_seconds_total", "counter", |it| Some(it.waiting.as_secs_f64())),
        ("queued_records", "gauge", |it| Some(it.queued as f64)),
        ("state_bytes", "gauge", |it| Some(it.state_bytes as f64)),
        ("watermark_seconds", "gauge", |it| {
            Some(it.watermark.nanos as f64 / 1e9).filter(|it| *it >= 0.0)
        }),
    ];
    let labels = |task: &TaskMetrics| format!(r#"stage="{}",task="{}""#, task.stage, task.index);
    let mut text = "# TYPE blobflow_task_busy_seconds_total counter\n".to_owned();
    for task in tasks {
        for (place, (step, time)) in task.busy.iter().enumerate() {
            let labels = format!(r#"{},place="{place}",step="{step}""#, labels(task));
            let _ = writeln!(
                text,
                "blobflow_task_busy_seconds_total{{{labels}}} {}",
                time.as_secs_f64()
            );
        }
    }
    for (name, kind, figure) in figures {
        let _ = writeln!(text, "# TYPE blobflow_task_{name} {kind}");
        for (task, value) in tasks.iter().filter_map(|task| Some((task, figure(task)?))) {
            let _ = writeln!(text, "blobflow_task_{name}{{{}}} {value}", labels(task));
        }
    }
    text
}
