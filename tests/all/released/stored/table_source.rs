//! The table source inside a snapshot, inside the rows that one added, and after one.

use std::time::Duration;

use blobflow::source::TableSource;

use super::origin::bodies;
use super::pause::{Output, Pause};
use super::site::{Site, column, ids, rows, stop};
use crate::support::until;

fn sources(site: &Site) -> [TableSource; 3] {
    let whole = || TableSource::new(site.table());
    let followed = || whole().follow(Duration::from_millis(5));
    [whole(), followed().snapshot(1).changes_only(true), followed()]
}

pub async fn write(site: &Site) {
    for ids in [0..2, 2..5, 5..9] {
        site.append(ids).await;
    }
    let (job, [whole, added, after]) = (site.job(site.path("state")).build(), sources(site));
    let whole = Output::of(ids(job.source("whole", Pause::default().after(2, whole))));
    let added = Output::of(ids(job.source("added", Pause::default().after(1, added))));
    job.source("after", after).for_each(drop);
    let job = job.start().await.unwrap();
    whole.reaches(5).await;
    added.reaches(3).await;
    until(&job, "after.snapshot", 3).await;
    stop(job).await;
}

pub async fn resume(site: &Site) {
    site.append(9..11).await;
    let (job, [whole, added, after]) = (site.job(site.path("state")).build(), sources(site));
    let whole = Output::of(rows(job.source("whole", whole)));
    let added = Output::of(ids(job.source("added", added)));
    let after = Output::of(ids(job.source("after", after)));
    let job = job.start().await.unwrap();
    for (node, snapshot) in [("whole", 3), ("added", 4), ("after", 4)] {
        until(&job, &format!("{node}.snapshot"), snapshot).await;
    }
    stop(job).await;
    assert_eq!(column(&whole.by_id(), "blob"), bodies(5..9));
    assert_eq!(added.sorted(), [5, 6, 7, 8, 9, 10]);
    assert_eq!(after.sorted(), [9, 10]);
}
