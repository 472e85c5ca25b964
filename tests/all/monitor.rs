//! A job's graph and its page for Prometheus.

use std::time::Duration;

use blobflow::monitor::{Graph, Prometheus};
use blobflow::prelude::*;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::support::{Scratch, eventually};

/// The step `stuck` never finishes a record.
async fn stuck_job(scratch: &Scratch) -> JobHandle {
    let job = Job::builder(scratch.path("state")).build();
    job.source("ids", Iter::new(1_800_000_000_000..u64::MAX))
        .watermarks("time", Watermarks::new(|id: &u64| *id, Duration::ZERO))
        .key_by(2, |id| id % 100)
        .process("seen", |seen: &mut Option<()>, id| seen.replace(()).map(|()| id))
        .route("gather", Router::round_robin(), 1)
        .map_async("stuck", 1, |_| std::future::pending::<Result<u64, TaskError>>())
        .map(|id| id + 1)
        .for_each(drop);
    job.start().await.unwrap()
}

#[tokio::test]
async fn the_graph_marks_the_slow_step_and_prometheus_gets_the_same_figures() {
    let scratch = Scratch::new();
    let job = stuck_job(&scratch).await;
    let is_mostly_held = |task: &blobflow::runtime::TaskMetrics| {
        task.held_back > task.busy.iter().map(|it| it.1).sum::<Duration>() * 3 + task.waiting
    };
    eventually(|| job.metrics().tasks()[..3].iter().all(is_mostly_held)).await;
    job.checkpoint().await.unwrap();
    eventually(|| Graph::of(job.metrics()).bottleneck() == Some("stuck")).await;

    let text = Graph::of(job.metrics()).to_string();
    let rows: Vec<Vec<_>> =
        text.lines().skip(1).map(|it| it.split_whitespace().collect()).collect();
    let places: Vec<_> = rows.iter().map(|row| (row[0], row[1])).collect();
    assert_eq!(places, [("0.0", "1"), ("1.0", "2"), ("1.1", "2"), ("2.0", "-")]);
    assert!(rows.iter().all(|row| row[5] != "0" && row[7].starts_with("2027-01-15T08:")), "{text}");
    assert!(text.ends_with("map 0% > for_each 0%  <- bottleneck: stuck\n"), "{text}");

    let server = Prometheus::bind("127.0.0.1:0").await.unwrap();
    let mut client = tokio::net::TcpStream::connect(server.address()).await.unwrap();
    tokio::spawn(server.serve(job.metrics().clone()));
    client.write_all(b"GET /metrics HTTP/1.1\r\n\r\n").await.unwrap();
    let mut page = String::new();
    client.read_to_string(&mut page).await.unwrap();
    let state = job.metrics().tasks()[1].state_bytes;
    for line in [
        r#"blobflow_task_busy_seconds_total{stage="2",task="0",place="0",step="stuck"} "#,
        r#"blobflow_task_watermark_seconds{stage="1",task="1"} 1800000"#,
        &format!("blobflow_task_state_bytes{{stage=\"1\",task=\"0\"}} {state}\n"),
        "blobflow_job_checkpoints_total 1\n",
    ] {
        assert!(page.contains(line), "{page}");
    }
}

#[tokio::test]
async fn records_that_a_task_has_not_taken_count_as_queued() {
    struct Blocked;
    #[async_trait]
    impl Operator for Blocked {
        type In = u64;
        type Out = u64;

        async fn process(&mut self, _: Vec<u64>) -> Result<Vec<u64>, TaskError> {
            std::future::pending().await
        }
    }

    let scratch = Scratch::new();
    let job = Job::builder(scratch.path("state")).build();
    let ids = job.source("ids", Iter::new(0..10_000_u64)).route("on", Router::round_robin(), 1);
    ids.apply("blocked", || Blocked).for_each(drop);
    let job = job.start().await.unwrap();
    let taken = job.metrics().counter("blocked.records");
    eventually(|| taken.get() > 0 && job.metrics().tasks()[1].queued == 10_000 - taken.get()).await;
    eventually(|| Graph::of(job.metrics()).bottleneck() == Some("blocked")).await;
}
