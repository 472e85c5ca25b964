//! Generates Nexmark's events, or runs one query on them and prints a line of JSON.

use std::path::Path;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use blobflow::prelude::*;
use blobflow::runtime::BoxError;
use blobflow_stream_benches::tally::Tally;
use blobflow_stream_benches::{connect, files, peak_kib};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const USAGE: &str = "usage: nexmark generate EVENTS_DIR COUNT
       nexmark time|verify QUERY EVENTS_DIR NEW_STATE_DIR CHECKPOINT_MILLIS";

fn main() -> ExitCode {
    // As in the `blobflow` command: huge pages make the allocator's half-used blocks resident.
    #[cfg(target_os = "linux")]
    let _ = rustix::thread::disable_transparent_huge_pages(true);
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let Err(error) = command(&arguments.iter().map(String::as_str).collect::<Vec<_>>()) else {
        return ExitCode::SUCCESS;
    };
    std::iter::successors(Some(&*error as &dyn std::error::Error), |error| error.source())
        .for_each(|cause| eprintln!("{cause}"));
    ExitCode::FAILURE
}

fn command(arguments: &[&str]) -> Result<(), BoxError> {
    match *arguments {
        ["generate", folder, count] => Ok(files::generate(folder.as_ref(), count.parse()?)?),
        [mode @ ("time" | "verify"), query, folder, state_dir, millis] => {
            let pause = Duration::from_millis(millis.parse()?);
            let job = Job::builder(Path::new(state_dir)).checkpoint_every(pause).build();
            run(job, query, folder.as_ref(), mode == "verify")
        }
        _ => Err(USAGE.into()),
    }
}

#[tokio::main]
async fn run(job: Job, query: &str, folder: &Path, verifies: bool) -> Result<(), BoxError> {
    let (events, tally) = (files::read(&job, folder), Tally::new(verifies));
    connect(query, events, &tally)?;

    let start = Instant::now();
    let handle = job.start().await?;
    let checkpoints = handle.metrics().counter("job.checkpoints");
    handle.wait().await?;
    println!(
        r#"{{"seconds": {:.4}, "rows": {}, "digest": {}, "checkpoints": {}, "peak_kib": {}}}"#,
        start.elapsed().as_secs_f64(),
        tally.rows(),
        tally.digest().map_or("null".to_owned(), |digest| format!(r#""{digest:016x}""#)),
        checkpoints.get(),
        peak_kib().unwrap_or(0),
    );
    Ok(())
}
