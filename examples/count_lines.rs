//! A transform: unpacks each gzipped log, counts its lines, and leaves out the empty ones.
//!
//! Run it with `cargo run --example count_lines`. It works offline, in a temporary folder.

use std::io::{Read, Write};

use blobflow::arrow::schema::{DataType, Field};
use blobflow::fetch::{Rejection, Transform, TransformInput, Transformed};
use blobflow::prelude::*;
use flate2::Compression;
use flate2::read::MultiGzDecoder;
use flate2::write::GzEncoder;

const LARGEST_LOG: u64 = 16 << 20;

struct CountLines;

impl Transform for CountLines {
    fn recipe(&self) -> String {
        "gunzip".into()
    }

    fn columns(&self) -> Vec<Field> {
        vec![Field::new("lines", DataType::Int64, true)]
    }

    fn apply(&self, input: &TransformInput) -> Result<Transformed, Rejection> {
        input.reserve(LARGEST_LOG);
        let mut log = Vec::new();
        let mut unpacked = MultiGzDecoder::new(&input.bytes()[..]).take(LARGEST_LOG + 1);
        match unpacked.read_to_end(&mut log).map_err(Rejection::failed)? as u64 {
            0 => Err(Rejection::filtered("the log is empty")),
            size if size > LARGEST_LOG => Err(Rejection::failed("it unpacks to over 16 MiB")),
            _ => {
                let lines = log.split_inclusive(|byte| *byte == b'\n').count();
                Ok(Transformed::new(log).with("lines", lines))
            }
        }
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let folder = tempfile::tempdir()?;
    let mut list = String::new();
    for lines in 0..5 {
        let path = folder.path().join(format!("{lines}.log.gz"));
        let mut file = GzEncoder::new(std::fs::File::create(&path)?, Compression::fast());
        file.write_all("GET /\n".repeat(lines).as_bytes())?;
        file.finish()?;
        list += &format!("{}\n", path.display());
    }
    std::fs::write(folder.path().join("logs.txt"), list)?;

    let table = Table::new(folder.path().join("lake"), "logs")?;
    let job = Job::builder(table.state_dir("logs")).build();
    let sink = BlobSink::new(table)
        .fetcher(Fetcher::builder().allow_files(folder.path()).build()?)
        .fetch("url", "log")
        .transform("log", CountLines);
    job.source("list", Files::new(folder.path().join("logs.txt"))).sink("table", sink);

    let job = job.start().await?;
    let metrics = job.metrics().clone();
    job.wait().await?;
    println!("{}", Summary::of(&metrics));
    Ok(())
}
