//! An append table after `retry`, `compact`, `erase`, and an `expire` of all its job's snapshots.

use std::ops::Range;

use super::download::reasons;
use super::origin::{Answer, bodies, url};
use super::site::{Site, column};
use crate::support::{Cell, Row};

async fn ingest(site: &Site, ids: Range<u32>, flags: &str) {
    site.write_list(ids);
    let common = "--job crawl --null-on-missing --details size,sha256 --parallelism 1";
    site.run(format!("ingest lists {common} {flags}").trim()).await;
}

async fn tidy(site: &Site, erased: u32, flags: &str) {
    site.run("compact --blobs").await;
    site.write("takedown.txt", url(erased));
    let erase = format!("erase --column url --values takedown.txt {flags}");
    assert_eq!(site.run(erase.trim()).await["erased"], 1);
    site.run("expire --retain 0s --keep 1").await;
}

pub async fn write_with(site: &Site, flags: &str) {
    site.origin.answer([1, 7], Answer::NotFound);
    for ids in [0..3, 3..6, 6..9] {
        ingest(site, ids, flags).await;
    }
    site.origin.answer([1], Answer::Body);
    site.run("retry").await;
    tidy(site, 4, "").await;
}

pub async fn resume_with(site: &Site, flags: &str) {
    assert_eq!(site.run("verify").await["problems"], serde_json::json!([]));
    ingest(site, 9..11, flags).await;
    site.run("retry").await;
    assert_eq!(site.origin.sorted_requests(), [7, 9, 10]);
    tidy(site, 5, "--purge").await;
    assert_eq!(site.run("verify").await["problems"], serde_json::json!([]));
}

pub fn assert_whole(rows: &[Row], blobs: &[Cell]) {
    let mut expected = bodies(0..11);
    expected[4..6].fill(Cell::Null);
    assert_eq!(blobs, expected);
    assert_eq!(reasons(rows), [(4, "erased"), (5, "erased")]);
}

pub async fn write(site: &Site) {
    write_with(site, "").await;
}

pub async fn resume(site: &Site) {
    resume_with(site, "").await;
    let rows = site.rows(false).await;
    assert_whole(&rows, &column(&rows, "blob"));
}
