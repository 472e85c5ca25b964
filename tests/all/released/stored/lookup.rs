//! Rows that wait in a lookup join and in a resolver.

use std::sync::Arc;

use blobflow::arrow::array::LargeBinaryArray;
use blobflow::blob::Descriptor;
use blobflow::lookup::{LookupJoin, Resolver};
use blobflow::prelude::*;

use super::origin::bodies;
use super::pause::{Output, Pause};
use super::site::{Site, column, rows, run_to_end, stop};
use crate::support::{Cell, batch, text};

/// A descriptor holds an absolute path. This one is the package's folder wherever tests run.
const PACKAGE: &str = "/proc/self/cwd";

fn clicks() -> Iter<[RecordBatch; 2]> {
    Iter::new([[2, 0], [7, 1]].map(|ids| batch([("image", text(ids))])))
}

fn descriptors() -> Iter<[RecordBatch; 1]> {
    let part = |offset| Descriptor::new(format!("{PACKAGE}/LICENSE"), offset, Some(20)).to_bytes();
    let parts = LargeBinaryArray::from_iter_values([200, 400].map(part));
    Iter::new([batch([("blob", Arc::new(parts))])])
}

async fn join(site: &Site, clicks: Stream<RecordBatch>) -> Stream<RecordBatch> {
    LookupJoin::left(site.table()).on("image", "id").apply("join", clicks).await.unwrap()
}

async fn resolve(site: &Site, descriptors: Stream<RecordBatch>) -> Stream<RecordBatch> {
    let resolver = Resolver::open(&site.table()).await.unwrap().allow(PACKAGE);
    descriptors.apply("resolve", move || resolver.operator(["blob"]))
}

pub async fn write(site: &Site) {
    site.append(0..3).await;
    let (job, [first, second]) = (site.job(site.path("state")).build(), <[Pause; 2]>::default());
    let joined = join(site, job.source("clicks", first.after(1, clicks()))).await;
    let joined = Output::of(first.gate("join-gate", joined, None));
    let resolved = resolve(site, job.source("descriptors", second.after(1, descriptors()))).await;
    let resolved = Output::of(second.gate("resolve-gate", resolved, None));
    let job = job.start().await.unwrap();
    first.reached().await;
    second.reached().await;
    stop(job).await;
    assert!(joined.records().is_empty() && resolved.records().is_empty());
}

pub async fn resume(site: &Site) {
    let job = site.job(site.path("state")).build();
    let joined = Output::of(rows(join(site, job.source("clicks", clicks())).await));
    let resolved = Output::of(rows(resolve(site, job.source("descriptors", descriptors())).await));
    run_to_end(job).await;

    let mut expected = bodies([2, 0, 7, 1]);
    expected[2] = Cell::Null;
    assert_eq!(column(&joined.records(), "blob"), expected);
    let licence = std::fs::read("LICENSE").unwrap();
    let parts = [200, 400].map(|offset| Cell::Bytes(licence[offset..][..20].to_vec()));
    assert_eq!(column(&resolved.records(), "blob"), parts);
}
