//! `--upkeep`, and what `status` says about a table's need for it.

mod costs;

use blobflow::inspect::Inspector;
use blobflow::prelude::*;

use crate::compact::{Writer, live, urls};
use crate::support::{Scratch, batch, text, until};

fn forgetful(sink: BlobSink) -> BlobSink {
    sink.table_option("snapshot.time-retained", "0s").table_option("snapshot.num-retained.min", "2")
}

#[tokio::test(flavor = "multi_thread")]
async fn a_job_with_upkeep_keeps_its_rows_in_few_files() {
    for key in [None, Some("id")] {
        let (scratch, commits) = (Scratch::new(), 41);
        let sink = forgetful(scratch.sink()).primary_key(key).upkeep(true);
        let mut writer = Writer::start(&scratch, sink).await;
        for nth in 0..commits {
            writer.commit(urls(&scratch, nth * 2..nth * 2 + 2)).await;
            until(&writer.job, "sink.upkeep.rounds", 1 + nth as u64 / 10).await;
        }
        assert_eq!(writer.job.metrics().counter("sink.upkeep.failures").get(), 0);
        writer.finish(&scratch).await;

        let files = (live(&scratch, "").await.len(), scratch.files(".parquet").len());
        assert!(files.0 <= 12 && files.1 <= 16, "{key:?}: {files:?}");
        assert!(!scratch.in_table("snapshot/snapshot-30").exists());
        let rows = scratch.rows_by_id().await;
        assert_eq!(rows.len(), commits * 2);
        for (id, row) in rows.iter().enumerate().filter(|(id, _)| id % 5 > 1) {
            assert_eq!(row["blob"], crate::support::Cell::body(id, id as u64 % 3 * 500));
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_failed_round_does_not_fail_the_job() {
    let scratch = Scratch::new();
    let sink = scratch.sink().table_option("changelog.time-retained", "2h").upkeep(true);
    let mut writer = Writer::start(&scratch, sink).await;
    writer.commit(urls(&scratch, 0..2)).await;
    until(&writer.job, "sink.upkeep.failures", 1).await;
    writer.commit(urls(&scratch, 2..4)).await;
    writer.finish(&scratch).await;
    assert_eq!(scratch.rows().await.len(), 4);
}

#[tokio::test(flavor = "multi_thread")]
async fn status_asks_for_upkeep_until_a_short_job_has_done_it() {
    let scratch = Scratch::new();
    let mut writer = Writer::start(&scratch, forgetful(scratch.sink())).await;
    let needs = async || Inspector::new(scratch.table()).status().await.unwrap().upkeep;
    for id in 0..102 {
        writer.commit(batch([("id", text([id])), ("url", text([""]))])).await;
        if id == 20 {
            let few = needs().await;
            assert_eq!(
                (few.old_snapshots, few.needs_compact, few.needs_expire),
                (19, false, false)
            );
        }
    }
    writer.finish(&scratch).await;
    let (said, _) = scratch.run(&["status"], 0).await;
    assert!(said.contains("204 small files; run `blobflow compact --blobs`"), "{said}");
    assert!(said.contains("old snapshots; run `blobflow expire`"), "{said}");

    scratch.write("more.csv", "id,url\n102,\n");
    scratch.run(&["ingest", "more.csv", "--upkeep"], 0).await;
    let left = needs().await;
    assert_eq!((left.small_files, left.old_snapshots), (0, 0));
    assert_eq!(scratch.rows().await.len(), 103);
}
