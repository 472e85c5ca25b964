//! Serves a job's metrics in Prometheus's text format.

use std::fmt::Write;
use std::net::SocketAddr;
use std::time::Duration;

use blobflow::runtime::Metrics;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};

use crate::cli::Exit;

/// The time limit for one scrape, since they are served one at a time.
const PATIENCE: Duration = Duration::from_secs(2);

pub(crate) async fn listen(address: SocketAddr) -> Result<TcpListener, Exit> {
    let refuse =
        |error| Exit::failed(format!("cannot listen on {address}: {error}; change --metrics-addr"));
    let listener = TcpListener::bind(address).await.map_err(refuse)?;
    tracing::info!("metrics are at http://{}/metrics", listener.local_addr().map_err(refuse)?);
    Ok(listener)
}

pub(crate) async fn serve(listener: TcpListener, metrics: Metrics) {
    loop {
        match listener.accept().await {
            Ok((client, _)) => drop(tokio::time::timeout(PATIENCE, answer(client, &metrics)).await),
            Err(_) => tokio::time::sleep(PATIENCE).await,
        }
    }
}

async fn answer(mut client: TcpStream, metrics: &Metrics) -> std::io::Result<()> {
    let mut request = BufReader::new((&mut client).take(64 << 10)).lines();
    while request.next_line().await?.is_some_and(|line| !line.is_empty()) {}
    let body = render(metrics);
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
