//! Ingests a list from a loopback server that cuts bodies, redirects, fails and loses objects.
//!
//! `cargo run --example flaky_origin [FOLDER]` keeps the list and the warehouse in `FOLDER`.

use std::error::Error;
use std::path::PathBuf;

use blobflow::prelude::*;
use blobflow::testing::{Behaviour, Origin};

const BEHAVIOURS: [Behaviour; 10] = [
    Behaviour::Ok,
    Behaviour::Slow,
    Behaviour::Redirect,
    Behaviour::Gzipped,
    Behaviour::DownOnce,
    Behaviour::CutOnce,
    Behaviour::CutStrongEtag,
    Behaviour::CutAlways,
    Behaviour::Forbidden,
    Behaviour::NotFound,
];

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let (origin, scratch) = (Origin::start()?, tempfile::tempdir()?);
    let folder = std::env::args_os().nth(1).map_or(scratch.path().to_owned(), PathBuf::from);
    std::fs::create_dir_all(&folder)?;
    let mut list = "id,url\n".to_owned();
    for (id, behaviour) in BEHAVIOURS.into_iter().cycle().take(100).enumerate() {
        list += &format!("{id},{}\n", origin.url(behaviour, 50_000, &format!("{id}.jpg")));
    }
    std::fs::write(folder.join("urls.csv"), list)?;

    let table = Table::new(folder.join("warehouse"), "images")?;
    let sink = BlobSink::new(table.clone())
        .fetcher(Fetcher::builder().no_proxy().build()?)
        .fetch("url", "image")
        .null_on_missing(true)
        .null_on_fetch_failure(true);
    let job = Job::builder(scratch.path().join("state")).build();
    let running = Ingest::new(Files::new(folder.join("urls.csv")), sink).start(job).await?;
    let metrics = running.metrics().clone();
    let outcome = running.wait().await?;

    let count = |name| metrics.counter(name).get();
    println!("{outcome:?}: {}\n{}", table.location(), Summary::of(&metrics));
    let (retries, resumes) = (count("sink.fetch.retries"), count("sink.fetch.resumes"));
    println!("It took {retries} retries and {resumes} recoveries of cut bodies.");
    Ok(())
}
