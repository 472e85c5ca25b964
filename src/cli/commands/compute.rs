//! `blobflow compute`, which is the command's side of Python's `compute`.
//!
//! The two sides ship in one wheel, so this is no public interface. Batches go out as a loader's do, and
//! each ends with the counts if those are news. An answer is a byte for its kind, a u64 size, and an Arrow
//! stream or the text of an error. Python stops the job with an answer of its own kind, or by hanging up.

use std::fs::File;
use std::io::{BufReader, Read};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

use arrow_ipc::reader::StreamReader;
use blobflow::curate::{Answer, Call, Compute, Computed, Worker};
use blobflow::runtime::{BoxError, lock};
use serde_json::{Value, json};

use super::scan::ScanFlags;
use crate::cli::flags::input::parse_shard;
use crate::cli::output::batches::{Batches, say};
use crate::cli::output::stdout::Stdout;
use crate::cli::{Exit, Given};

const REPORT_EVERY: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub(crate) struct Flags {
    /// The name by which the table knows the function
    #[arg(long)]
    function: String,
    /// The ring, the pipe that frees its slots, and the pipes for the answers and for the result
    #[arg(long, hide = true, required = true)]
    channel: Vec<PathBuf>,
    #[arg(long)]
    batch_size: Option<usize>,
    #[arg(long = "version", id = "function_version")]
    version: Option<String>,
    #[arg(long)]
    retry_failed: bool,
    #[arg(long, value_parser = humantime::parse_duration)]
    checkpoint_interval: Option<Duration>,
    #[arg(long)]
    max_failure_ratio: Option<f64>,
    #[arg(long, value_parser = parse_shard)]
    shard: Option<(usize, usize)>,
    #[command(flatten)]
    scan: ScanFlags,
}

pub(super) async fn run(flags: Flags) -> Result<(), Exit> {
    let [memory, freed, answers, result] = &flags.channel[..] else {
        return Err(Exit::usage("only Python can run this"));
    };
    let (mut python, out) = (Batches::open(memory, freed)?, Stdout::file()?);
    let mut answers = BufReader::new(File::open(answers).map_err(Exit::failed)?);
    let result = File::options().write(true).open(result).map_err(Exit::failed)?;
    let scan = flags.scan.scan(flags.scan.dataset.dataset()?, true).await?;
    let blobs = scan.blob_columns().await?;
    let pixels = if flags.scan.pixels.pixels { scan.transformed_columns() } else { Vec::new() };
    say(&out, &json!({ "rows": 0, "batches": 0, "blobs": blobs, "pixels": pixels }))?;
    let compute =
        Compute::new(flags.function, scan.given(flags.shard, |scan, it| scan.shard(it.0, it.1)))
            .given(flags.batch_size, Compute::batch_size)
            .given(flags.version, Compute::version)
            .given(flags.checkpoint_interval, Compute::checkpoint_every)
            .given(flags.max_failure_ratio, Compute::max_failure_ratio)
            .retry_failed(flags.retry_failed);

    let ((worker, calls, outbox), counts) =
        (Worker::new(), Arc::new(Mutex::new(Computed::default())));
    let (shown, faults) = (counts.clone(), outbox.downgrade());
    std::thread::spawn(move || {
        if let Err(Exit::Failed(message)) = send_all(&calls, &mut python, &shown) {
            faults.upgrade().map(|it| it.send(Answer::Fatal(message.into())));
        }
    });
    std::thread::spawn(move || {
        while read_answer(&mut answers).is_some_and(|it| outbox.send(it).is_ok()) {}
    });
    let ended = compute.run_on(worker, &|now| lock(&counts).clone_from(now)).await;
    say(&result, &json!(ended.as_ref().unwrap_or(&lock(&counts))))?;
    // After a stop, a batch may be under way.
    if ended?.is_finished { say(&out, &Value::Null) } else { Ok(()) }
}

fn send_all(
    calls: &mpsc::Receiver<Arc<Call>>,
    python: &mut Batches,
    counts: &Mutex<Computed>,
) -> Result<(), Exit> {
    let (mut reported, mut committed) = (Instant::now(), 0);
    for call in calls {
        let pieces = call.pieces();
        let last = pieces.len() - 1;
        for (nth, (sizes, bodies)) in pieces.enumerate() {
            let end = match lock(counts) {
                _ if nth < last => Value::Null,
                counts if counts.rows != committed || reported.elapsed() > REPORT_EVERY => {
                    (reported, committed) = (Instant::now(), counts.rows);
                    json!(*counts)
                }
                _ => json!({}),
            };
            python.send(&sizes?, bodies, end, &[])?;
        }
    }
    Ok(())
}

/// `None` once Python has stopped, also in the middle of an answer.
fn read_answer(pipe: &mut impl Read) -> Option<Answer> {
    let mut head = [0; 9];
    pipe.read_exact(&mut head).ok()?;
    let ([kind, size @ ..], mut body) = (head, Vec::new());
    let size = u64::from_le_bytes(size);
    (pipe.take(size).read_to_end(&mut body).ok()? as u64 == size).then_some(())?;
    let values = || {
        Ok::<_, BoxError>(StreamReader::try_new(&body[..], None)?.next().ok_or("it gave no rows")??)
    };
    match kind {
        b'v' => Some(values().map_or_else(Answer::Fatal, Answer::Values)),
        b'f' => Some(Answer::Failed(String::from_utf8_lossy(&body).into_owned())),
        _ => None,
    }
}
