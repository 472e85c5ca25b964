//! Distinct URLs of 51 bytes through a keyed "seen" flag, as in `flink/Seen.java`: what it costs to
//! take them in, to save a change of 1% of them, and to restore them. It uses the system's allocator.

use std::path::Path;
use std::time::{Duration, Instant};

use blobflow::OnDisk;
use blobflow::prelude::*;
use blobflow::runtime::BoxError;
use blobflow_stream_benches::{TASKS, peak_kib};
use tokio::sync::watch;

const USAGE: &str = "usage: keyed-state process|ttl|disk KEYS NEW_FOLDER";

/// Counts up to a limit, and then waits for a higher one.
struct Numbers(u64, watch::Receiver<u64>);

#[async_trait]
impl Source for Numbers {
    type Item = u64;
    type Position = u64;

    async fn open(&mut self, _: &TaskContext, at: Option<u64>) -> Result<(), TaskError> {
        self.0 = at.unwrap_or(0);
        Ok(())
    }

    async fn next(&mut self) -> Result<Option<Vec<u64>>, TaskError> {
        let first = self.0;
        self.0 = (first + 4096).min(*self.1.wait_for(|limit| *limit > first).await?);
        Ok(Some((first..self.0).collect()))
    }

    fn position(&self) -> u64 {
        self.0
    }
}

fn url(number: u64) -> String {
    let name = number.wrapping_mul(0x9e37_79b9_7f4a_7c15) & ((1 << 52) - 1);
    ["https://images.example.com/photos/", &format!("{name:013x}"), ".jpg"].concat()
}

struct Bench {
    mode: String,
    keys: u64,
    limit: watch::Sender<u64>,
}

impl Bench {
    async fn start(&self, folder: &Path) -> Result<JobHandle, BoxError> {
        let mut job = Job::builder(folder.join("state")).spill_root(folder.join("spill"));
        if self.mode == "disk" {
            job = job.keyed_state(OnDisk::new());
        }
        let (job, keys) = (job.build(), self.keys);
        // After all the keys, every hundredth comes again.
        let urls = job
            .source("urls", Numbers(0, self.limit.subscribe()))
            .map(move |number| url(if number < keys { number } else { number * 100 % keys }))
            .key_by(TASKS, String::clone);
        let is_new = |seen: &mut Option<()>, url: String| seen.replace(()).is_none().then_some(url);
        let new = match self.mode.as_str() {
            "ttl" => urls.process_with_ttl("seen", Duration::from_secs(86_400), is_new),
            _ => urls.process("seen", is_new),
        };
        new.apply("new", || Discard).for_each(drop);
        Ok(job.start().await?)
    }

    async fn send(&self, job: &JobHandle, more: u64) -> Result<(), BoxError> {
        let taken = job.metrics().counter("seen.records");
        let goal = taken.get() + more;
        self.limit.send_modify(|limit| *limit += more);
        while taken.get() < goal {
            tokio::select! {
                () = job.ended() => return Err("the job has failed".into()),
                () = tokio::time::sleep(Duration::from_millis(2)) => {}
            }
        }
        Ok(())
    }
}

/// Has a name, so that its records are counted.
struct Discard;

#[async_trait]
impl Operator for Discard {
    type In = String;
    type Out = ();

    async fn process(&mut self, _: Vec<String>) -> Result<Vec<()>, TaskError> {
        Ok(Vec::new())
    }
}

fn busy_times(job: &JobHandle) -> Vec<Duration> {
    job.metrics().tasks().iter().map(|task| task.busy.iter().map(|it| it.1).sum()).collect()
}

fn files_in(folder: &Path) -> std::io::Result<Vec<(std::ffi::OsString, u64)>> {
    let describe = |it: std::fs::DirEntry| Ok((it.file_name(), it.metadata()?.len()));
    std::fs::read_dir(folder)?.map(|entry| describe(entry?)).collect()
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let [mode, keys, folder] =
        Vec::from_iter(std::env::args().skip(1)).try_into().or(Err(USAGE))?;
    let (keys, folder) = (keys.parse()?, Path::new(&folder));
    let bench = Bench { mode, keys, limit: watch::Sender::new(0) };

    let (start, job) = (Instant::now(), bench.start(folder).await?);
    bench.send(&job, keys).await?;
    job.checkpoint().await?;
    let intake = start.elapsed().as_secs_f64();

    let before = files_in(&folder.join("state"))?;
    bench.send(&job, keys / 100).await?;
    // The last batch must not count as part of the pause.
    tokio::time::sleep(Duration::from_millis(200)).await;
    let busy = busy_times(&job);
    job.checkpoint().await?;
    let pause = busy_times(&job).into_iter().zip(busy).map(|(after, before)| after - before).max();
    let written = files_in(&folder.join("state"))?.into_iter().filter(|it| !before.contains(it));
    let megabytes = written.map(|(_, size)| size).sum::<u64>() as f64 / 1e6;
    let (new, peak) = (job.metrics().counter("new.records").get(), peak_kib().unwrap_or(0) / 1024);
    job.stop();
    job.wait().await?;

    let (start, job) = (Instant::now(), bench.start(folder).await?);
    bench.send(&job, 1000).await?;
    job.checkpoint().await?;
    let (restore, pause) = (start.elapsed().as_secs_f64(), pause.unwrap_or_default().as_millis());
    if (new, job.metrics().counter("new.records").get()) != (keys, 0) {
        return Err("a key was lost or seen twice".into());
    }
    print!(r#"{{"intake_s": {intake:.1}, "peak_mib": {peak}, "change_mb": {megabytes:.1}, "#);
    println!(r#""pause_ms": {pause}, "restore_s": {restore:.1}}}"#);
    job.cancel();
    Ok(job.wait().await.map(drop)?)
}
