//! No later job stores what a table has taken down.

use blobflow::prelude::*;
use blobflow::testing::Behaviour::{Held, Ok as Good};

use super::*;
use crate::support::{Feed, batch, checkpoint_until, text};

async fn erase(scratch: &Scratch, column: &str, value: &str) {
    scratch.write("takedown.txt", value);
    run(scratch, &format!("erase --column {column} --values takedown.txt --purge"), 0).await;
}

#[tokio::test]
async fn the_value_the_url_and_the_body_all_stay_out() {
    for flags in ["", "--primary-key id", "--staging direct"] {
        let (scratch, site) = (Scratch::new(), Site::start());
        site.serve("mirror", 200, site::body("bad"));
        list(&scratch, &site, "1.csv", "id,owner,url 0,eve,@bad 1,bob,@good");
        run(&scratch, &format!("ingest 1.csv {flags}"), 0).await;
        erase(&scratch, "owner", "eve").await;
        list(
            &scratch,
            &site,
            "2.csv",
            "id,owner,url 2,eve,@new 3,bob,@bad 4,bob,@mirror 5,bob,@fine",
        );
        run(&scratch, &format!("ingest 2.csv {flags}"), 0).await;
        let reasons = ["erased", "", "erased", "erased", "erased", ""];
        assert_eq!(codes(scratch.column("blob_error").await), reasons, "{flags}");
        assert_eq!((site.saw("/bad"), site.saw("/new")), (1, 0));
        assert_eq!(summary(&scratch, "retry --reason erased").await["filled"], 0);

        run(&scratch, "erase --column owner --values takedown.txt --lift", 0).await;
        assert_eq!(summary(&scratch, "retry --reason erased").await["filled"], 4);
    }
}

#[tokio::test]
async fn a_retry_of_another_row_brings_nothing_back() {
    let (scratch, site) = (Scratch::new(), Site::start());
    site.kill("mirror");
    list(&scratch, &site, "1.csv", "id,url 0,@bad 1,@mirror");
    run(&scratch, &format!("ingest 1.csv --details sha256 {NULLS}"), 0).await;
    erase(&scratch, "blob_sha256", &sha256("bad")).await;
    site.serve("mirror", 200, site::body("bad"));
    run(&scratch, "retry", 0).await;
    assert_eq!(codes(scratch.column("blob_error").await), ["erased", "erased"]);
    assert_eq!(scratch.column("blob_sha256").await, [Cell::Null, Cell::Null]);
}

#[cfg(feature = "image")]
#[tokio::test]
async fn a_resized_body_is_known_by_what_it_would_store() {
    let (scratch, site) = (Scratch::new(), Site::start());
    for path in ["bad", "mirror"] {
        site.serve(path, 200, crate::images::bmp(60, 40));
    }
    list(&scratch, &site, "1.csv", "id,url 0,@bad");
    list(&scratch, &site, "2.csv", "id,url 1,@mirror");
    run(&scratch, "ingest 1.csv --resize 20", 0).await;
    erase(&scratch, "id", "0").await;
    run(&scratch, "ingest 2.csv --resize 20", 0).await;
    assert_eq!(codes(scratch.column("blob_error").await), ["erased", "erased"]);
}

#[tokio::test]
async fn a_running_job_obeys_from_its_next_checkpoint_even_with_inline_bytes() {
    let (scratch, feed) = (Scratch::new(), Feed::default());
    let rows = |id| batch([("id", text([id])), ("bytes", text(["the same"]))]);
    let job = scratch.start(&feed, scratch.sink().inline("bytes", "blob"), 1).await;
    feed.push(rows(0));
    checkpoint_until(&job, "sink.committed.rows", 1).await;
    erase(&scratch, "id", "0").await;
    job.checkpoint().await.unwrap();
    feed.push(rows(1));
    feed.end();
    assert_eq!(scratch.wait(job).await.unwrap(), Outcome::Finished);
    assert_eq!(scratch.column("blob").await, [Cell::Null, Cell::Null]);
}

#[tokio::test]
async fn a_row_that_is_being_fetched_is_taken_down_too() {
    let scratch = Scratch::new();
    let feed = Feed::of(&[scratch.urls(&[(Good, 10), (Held, 10), (Held, 10)])]);
    let job = scratch.start(&feed, scratch.sink().fetch("url", "blob"), 1).await;
    checkpoint_until(&job, "sink.committed.rows", 1).await;
    erase(&scratch, "id", "1").await;
    for _ in 0..2 {
        job.checkpoint().await.unwrap();
    }
    scratch.origin.release();
    scratch.wait(job).await.unwrap();
    assert_eq!(codes(scratch.column("blob_error").await), ["", "erased", ""]);
}
