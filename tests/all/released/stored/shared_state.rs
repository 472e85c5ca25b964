//! State in the layout of an object store, ended after a commit and before its record. The sink
//! has no router, and its rows hold lists and maps of URLs.

use std::path::PathBuf;
use std::{fs, io};

use blobflow::prelude::*;
use blobflow::runtime::{StateDir, StateStore};
use blobflow::sink::Detail;
use serde_json::json;

use super::origin::{Answer, bodies, url};
use super::site::{Site, column, run_to_end};
use crate::support::{Cell, until};

/// Keeps each object as a file.
#[derive(Debug)]
struct Bucket(PathBuf);

#[async_trait]
impl StateStore for Bucket {
    async fn list(&self) -> io::Result<Vec<String>> {
        fs::read_dir(&self.0)?.map(|entry| Ok(entry?.file_name().display().to_string())).collect()
    }

    async fn get(&self, name: &str) -> io::Result<Vec<u8>> {
        fs::read(self.0.join(name))
    }

    async fn put(&self, name: &str, bytes: Vec<u8>) -> io::Result<()> {
        fs::write(self.0.join(name), bytes)
    }

    async fn delete(&self, name: &str) -> io::Result<()> {
        fs::remove_file(self.0.join(name))
    }
}

fn job(site: &Site) -> Job {
    let state = StateDir::shared("s3://bucket/albums", Bucket(site.path("bucket")));
    let job = site.job(state).name("albums").build();
    let sink = BlobSink::new(site.table()).fetch("pages", "scans").fetch("sides", "covers");
    let sink = sink.detail(Detail::Size).fetcher(site.fetcher());
    job.source("input", Files::new(site.path("albums.jsonl")).require("pages")).sink("sink", sink);
    job
}

pub async fn write(site: &Site) {
    let album = |id: u32| {
        let [first, second, front] = [0, 1, 2].map(|nth| url(10 * id + nth));
        json!({ "id": id.to_string(), "pages": [first, null, second], "sides": { "front": front } })
    };
    site.write("albums.jsonl", (1..4).map(|id| format!("{}\n", album(id))).collect::<String>());
    fs::create_dir(site.path("bucket")).unwrap();
    site.origin.answer([21], Answer::Never);
    let job = job(site).start().await.unwrap();
    until(&job, "sink.written.rows", 2).await;
    site.crash(job, "commit.after").await;
}

pub async fn resume(site: &Site) {
    run_to_end(job(site)).await;
    assert_eq!(site.origin.sorted_requests(), [20, 21, 22]);
    let (rows, body) = (site.rows(false).await, |object| bodies([object]).remove(0));
    let scans = [10, 20, 30].map(|at| Cell::List(vec![body(at), Cell::Null, body(at + 1)]));
    let covers = [12, 22, 32].map(|at| Cell::Map(vec![("front".into(), body(at))]));
    assert_eq!(column(&rows, "scans"), scans);
    assert_eq!(column(&rows, "covers"), covers);
    assert_eq!(column(&rows, "scans_size"), ["18"; 3].map(Cell::from));
}
