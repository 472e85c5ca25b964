//! A dataset's columns, guards and policies hold for every later job.

use blobflow::prelude::*;
use blobflow::testing::Behaviour::Held;

use super::*;
use crate::download::{self, files_of, listed_in};
use crate::support::Feed;

#[tokio::test]
async fn a_later_ingest_needs_only_its_list() {
    let (scratch, site, denied) = (Scratch::new(), Site::start(), Site::start());
    scratch.write("deny.txt", denied.address.to_string());
    let [a, b] = ["a", "b"].map(sha256);
    list(&scratch, &site, "1.csv", &format!("id,op,img,sha 0,+I,@a,{a} 1,+I,@a,{a}"));
    let flags = "--fetch img:image --verify-hash sha:IMAGE --details size --deny-hosts deny.txt \
                 --max-size 20 --primary-key id --row-kind op";
    run(&scratch, &format!("ingest 1.csv {flags} {NULLS}"), 0).await;

    site.serve("large", 200, [0; 21]);
    site.serve("gone", 404, "");
    let rows = format!("0,-D,, 2,,@b,{b} 3,,@b,{a} 4,,{}, 5,,@large, 6,,@gone,", denied.url("c"));
    list(&scratch, &site, "2.csv", &format!("id,op,img,sha {rows}"));
    run(&scratch, "ingest 2.csv", 0).await;
    let reasons = ["", "", "hash_mismatch", "refused", "too_large", "not_found"];
    assert_eq!(codes(scratch.column("image_error").await), reasons);
    assert_eq!(scratch.column("image_size").await[1], "9".into());
    assert_eq!(denied.saw(""), 0);
    assert_eq!(summary(&scratch, "retry").await["filled"], 0);

    list(&scratch, &site, "3.csv", "id,img 7,@a");
    assert!(run(&scratch, "ingest 3.csv", 1).await.contains("--verify-hash, or '' for none"));
    run(&scratch, "ingest 3.csv --verify-hash= --fetch img", 0).await;
    assert_eq!(scratch.column("image").await[6], body("a"));
}

#[tokio::test]
async fn a_looser_guard_lasts_for_one_run_and_a_tighter_one_for_good() {
    let (scratch, site, [first, second]) =
        (Scratch::new(), Site::start(), [(); 2].map(|()| Site::start()));
    scratch.write("first.txt", first.address.to_string());
    scratch.write("second.txt", second.address.to_string());
    site.serve("large", 200, [0; 50]);
    let mut next_id = 0;
    let mut ingest = async |flags: &str, code| {
        let urls = [site.url("large"), first.url("a"), second.url("a")];
        let rows: Vec<_> =
            urls.iter().zip(next_id..).map(|(url, id)| format!("{id},{url}")).collect();
        list(&scratch, &site, &format!("{next_id}.csv"), &format!("id,url {}", rows.join(" ")));
        let log = run(&scratch, &format!("ingest {next_id}.csv {flags}"), code).await;
        next_id += 3;
        let reasons = codes(scratch.column("blob_error").await);
        (reasons[reasons.len() - 3..].join(","), log)
    };
    let tight = format!("--deny-hosts first.txt --max-size 20 {NULLS}");
    assert_eq!(ingest(&tight, 0).await.0, "too_large,refused,");
    assert_eq!(ingest("--deny-hosts= --max-size 99", 0).await.0, ",,");
    assert_eq!(ingest("--deny-hosts second.txt", 0).await.0, "too_large,refused,refused");
    assert_eq!(ingest("--table-option blobflow.fetch.max-size=99", 0).await.0, ",refused,refused");

    std::fs::rename(scratch.path("first.txt"), scratch.path("moved.txt")).unwrap();
    let (_, log) = ingest("", 1).await;
    assert!(log.contains("first.txt") && log.contains("--deny-hosts"), "{log}");
    assert_eq!(ingest("--deny-hosts moved.txt", 0).await.0, ",refused,refused");
    assert_eq!(ingest("", 0).await.0, ",refused,refused");
}

#[tokio::test]
async fn no_job_fills_a_column_from_another_source_once_it_has_rows() {
    let (scratch, site) = (Scratch::new(), Site::start());
    site.kill("dead");
    list(&scratch, &site, "1.csv", "id,url,thumb 0,@a,@dead");
    run(&scratch, "ingest 1.csv --fetch thumb:small --details sha256", 1).await;
    run(&scratch, "ingest 1.csv --details size", 0).await;
    let columns: Vec<_> = scratch.rows().await.remove(0).into_keys().collect();
    assert_eq!(columns, ["blob", "blob_error", "blob_size", "id", "thumb", "url"]);

    list(&scratch, &site, "2.csv", "id,url,thumb 1,@b,@c");
    let log = run(&scratch, "ingest 2.csv --fetch thumb:blob", 1).await;
    assert!(log.contains("--fetch url:blob"), "{log}");
    assert_eq!(scratch.column("blob").await, [body("a")]);
}

#[tokio::test]
async fn a_hash_check_outlasts_a_first_run_that_stored_nothing() {
    let (scratch, site) = (Scratch::new(), Site::start());
    list(&scratch, &site, "1.csv", &format!("id,url,sha 0,@a,{}", sha256("b")));
    run(&scratch, "ingest 1.csv --verify-hash sha", 1).await;
    assert!(run(&scratch, "ingest 1.csv", 1).await.contains("hash_mismatch"));
    run(&scratch, "ingest 1.csv --verify-hash=", 0).await;
}

#[tokio::test]
async fn of_two_jobs_that_disagree_on_an_empty_table_only_one_commits() {
    let (scratch, site) = (Scratch::new(), Site::start());
    let feed = Feed::of(&[scratch.urls(&[(Held, 10)])]);
    let job = scratch.start(&feed, scratch.sink().fetch("url", "blob"), 1).await;
    scratch.origin.requested(1).await;
    list(&scratch, &site, "other.csv", "id,url,thumb 1,@a,@b");
    run(&scratch, "ingest other.csv --fetch thumb:blob", 0).await;
    scratch.origin.release();
    let error = scratch.wait(job).await.unwrap_err().to_string();
    assert!(error.contains("two sources"), "{error}");
    assert_eq!(scratch.column("blob").await, [body("b")]);
}

#[tokio::test]
async fn a_sink_that_names_no_column_fills_the_recorded_one() {
    let (scratch, site) = (Scratch::new(), Site::start());
    list(&scratch, &site, "1.csv", "id,img 0,@a");
    list(&scratch, &site, "2.csv", "id,img 1,@b");
    run(&scratch, "ingest 1.csv --fetch img:image", 0).await;
    let job =
        Ingest::new(Files::new(scratch.path("2.csv")), scratch.sink()).start(scratch.job().build());
    scratch.wait(job.await.unwrap()).await.unwrap();
    assert_eq!(scratch.column("image").await, [body("a"), body("b")]);
}

#[cfg(feature = "image")]
#[tokio::test]
async fn a_table_and_a_folder_keep_their_image_recipe() {
    let (scratch, site) = (Scratch::new(), Site::start());
    site.serve("photo", 200, crate::images::bmp(60, 40));
    list(&scratch, &site, "1.csv", "id,url 0,@photo");
    list(&scratch, &site, "2.csv", "id,url 1,@photo");
    for (name, flags) in [("1.csv", "--resize 20 --encode png"), ("2.csv", "")] {
        run(&scratch, &format!("ingest {name} {flags}"), 0).await;
        download::run(&scratch, &format!("{name} --output out {flags}"), 0).await;
    }
    assert_eq!(scratch.column("blob_height").await, ["20".into(), "20".into()]);
    let [first, second] =
        [0, 1].map(|n| files_of(&scratch.path(&format!("out/shard-00000{n}.tar"))));
    assert_eq!(first["000000000.png"], second["000000001.png"]);
}

#[tokio::test]
async fn a_later_download_needs_only_its_list_and_a_retry_obeys_the_folder() {
    let (scratch, site, denied) = (Scratch::new(), Site::start(), Site::start());
    scratch.write("deny.txt", denied.address.to_string());
    site.serve("robots.txt", 200, "");
    site.kill("later");
    let a = sha256("a");
    list(&scratch, &site, "1.csv", &format!("id,img,sha,text 0,@a,{a},cat 1,@b,{a},x 2,@later,,y"));
    let flags = "--fetch img:image --verify-hash sha --deny-hosts deny.txt --robots-txt --key id \
                 --caption text --output-format files --extension dat --details sha256";
    download::run(&scratch, &format!("1.csv --output out {flags}"), 0).await;

    site.revive("later");
    site.serve("robots.txt", 200, "User-agent: *\nDisallow: /later");
    list(&scratch, &site, "2.csv", &format!("id,img,sha,text 3,@c,,dog 4,{},,z", denied.url("d")));
    download::run(&scratch, "2.csv --output out --retry-failed", 0).await;
    let mut rows = listed_in(&scratch.path("out/__index__"));
    rows.sort_by_key(|row| row["id"].clone());
    let reasons = codes(rows.iter().map(|row| row["image_error"].clone()));
    assert_eq!(reasons, ["", "hash_mismatch", "robots_txt", "", "refused"]);
    assert_eq!(rows[3]["image_sha256"].text(), sha256("c"));
    let files = files_of(&scratch.path("out"));
    assert_eq!((&files["3.txt"][..], &files["3.dat"]), (&b"dog"[..], &site::body("c")));

    let (_, log) = download::run(&scratch, "2.csv --output out --caption id", 2).await;
    assert!(log.contains("its caption is \"text\""), "{log}");
}

#[tokio::test]
async fn skipping_what_exists_and_then_retrying_stores_a_url_once() {
    let (scratch, site) = (Scratch::new(), Site::start());
    list(&scratch, &site, "1.csv", "id,url 0,@a 1,@b");
    list(&scratch, &site, "2.csv", "id,url 2,@a 3,@c");
    site.kill("a");
    run(&scratch, &format!("ingest 1.csv {NULLS}"), 0).await;
    download::run(&scratch, "1.csv --output out", 0).await;
    site.revive("a");
    run(&scratch, "ingest 2.csv --skip-existing url", 0).await;
    run(&scratch, "retry", 0).await;
    assert_eq!(scratch.column("blob").await, ["a", "b", "c"].map(body));
    download::run(&scratch, "2.csv --output out --skip-existing url", 0).await;
    download::run(&scratch, "2.csv --output out --skip-existing url --retry-failed", 0).await;
    let rows = listed_in(&scratch.path("out"));
    assert_eq!(codes(rows.iter().map(|row| row["blob_error"].clone())), ["", "", ""]);
}

#[tokio::test]
async fn an_existing_table_takes_a_new_retention_before_its_upkeep() {
    let (scratch, site) = (Scratch::new(), Site::start());
    let brief =
        "--table-option snapshot.time-retained=1ms --table-option snapshot.num-retained.min=1";
    for (id, flags) in
        [brief, "", "--upkeep --table-option snapshot.time-retained=30d"].iter().enumerate()
    {
        list(&scratch, &site, &format!("{id}.csv"), &format!("id,url {id},@a"));
        run(&scratch, &format!("ingest {id}.csv {flags}"), 0).await;
    }
    assert!(scratch.in_table("snapshot/snapshot-1").exists());
    for (option, problem) in [
        ("data-file.prefix=x", "existing table"),
        ("snapshot.time-retained=1w", "1w"),
        ("blobflow.fetch.max-size=1gb", "1gb"),
    ] {
        let log = run(&scratch, &format!("ingest 0.csv --table-option {option}"), 1).await;
        assert!(log.contains(problem), "{log}");
    }
    let both = "--table-option blobflow.fetch.null-on-missing=false --null-on-missing=false";
    run(&scratch, &format!("ingest 0.csv {both}"), 0).await;
}

#[tokio::test]
async fn a_new_table_is_refused_a_key_that_would_mislead() {
    let (scratch, site) = (Scratch::new(), Site::start());
    list(&scratch, &site, "1.csv", "id,day,version,url 1,2026-01-01,9,@a");
    for (flags, remedy) in [
        ("--partition-by day", "--primary-key to day,id"),
        ("--table-option sequence.field=version", "a number or a timestamp"),
    ] {
        let log = run(&scratch, &format!("ingest 1.csv --primary-key id {flags}"), 1).await;
        assert!(log.contains(remedy), "{log}");
        assert!(!scratch.in_table("schema").exists());
    }
    run(&scratch, "ingest 1.csv --primary-key day,id --partition-by day", 0).await;
}
