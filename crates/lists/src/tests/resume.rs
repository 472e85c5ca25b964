use futures::FutureExt;

use super::*;
use crate::finding::list_file::{Fingerprint, ListFile, Stat};
use crate::source::survey::Survey;
use crate::taken::position::{Entry, REMOVED_LIMIT, SharedPosition, Stage};

const ROWS: usize = 2100;

fn every_format() -> Folder {
    let folder = Folder::new();
    let object = |n| format!(r#"{{"id":{n},"url":"u{n}"}}"#);
    folder.write("a.csv", format!("\u{feff}Title\n{}", csv(ROWS)).replace('\n', "\r\n"));
    folder.write("b.csv.gz", gzip(&csv(ROWS)));
    folder.write("c.tsv", utf16(&csv(ROWS).replace(',', "\t")));
    folder.write("d.jsonl", lines(ROWS, |n| object(n) + "\n"));
    folder.write("e.json", format!("[{}]", (0..ROWS).map(object).collect::<Vec<_>>().join(",")));
    folder.write("f.parquet", parquet(ROWS, 1500));
    folder
}

#[tokio::test]
async fn every_position_resumes_to_the_rows_of_an_undisturbed_read() {
    let folder = every_format();
    assert_eq!(read(folder.all()).await.unwrap(), vec![expected(ROWS); 6].concat());
    for (index, count) in [(0, 1), (1, 2)] {
        let files = || folder.all().shard(index, count);
        let mut reading = Reading::open(files(), None).await.unwrap();
        let (mut all, mut stops) = (Vec::new(), vec![(0, reading.files.position())]);
        while let Some(rows) = reading.next().await.unwrap() {
            all.extend(rows);
            stops.push((all.len(), reading.files.position()));
        }
        stops.push((all.len(), reading.files.position()));
        for (sent, position) in stops {
            assert!(resume(files(), &position).await.unwrap() == all[sent..], "after {sent} rows");
        }
    }
}

#[tokio::test]
async fn dropping_next_loses_nothing_and_moves_no_position() {
    let folder = Folder::new();
    let mut reading = Reading::open(folder.list("a.csv", csv(ROWS)), None).await.unwrap();
    let mut all = Vec::new();
    loop {
        match reading.next().now_or_never().map(Result::unwrap) {
            Some(Some(rows)) => all.extend(rows),
            Some(None) => break,
            None => {
                let rest = resume(folder.all(), &reading.files.position()).await.unwrap();
                assert_eq!(all.len() + rest.len(), ROWS);
            }
        }
    }
    assert_eq!(all, expected(ROWS));
}

#[tokio::test]
async fn changed_content_is_refused_and_a_copy_is_not() {
    let edit = |content: &[u8]| {
        let at = content.windows(5).position(|bytes| bytes == b"u1500").unwrap();
        [&content[..at], b"u1501", &content[at + 5..]].concat()
    };
    for (name, content) in [("a.csv", csv(ROWS).into_bytes()), ("a.parquet", parquet(ROWS, ROWS))] {
        let folder = Folder::new();
        let partly = position_after_one_batch(folder.list(name, &content)).await;
        let wholly = last_position(folder.all(), None).await;
        for (position, left) in [(partly, ROWS - BATCH_ROWS), (wholly, 0)] {
            let edited = folder.list(name, edit(&content));
            assert_refused(
                resume(edited, &position).await,
                &[name, "changed", "`JobBuilder::name`", "Restore"],
            );
            assert_eq!(resume(folder.list(name, &content), &position).await.unwrap().len(), left);
            let elsewhere = Folder::new();
            assert_eq!(
                resume(elsewhere.list(name, &content), &position).await.unwrap().len(),
                left
            );
        }
    }
}

#[tokio::test]
async fn a_file_that_changes_while_it_is_read_stops_the_job() {
    let folder = Folder::new();
    let mut reading = Reading::open(folder.list("a.csv", csv(ROWS)), None).await.unwrap();
    reading.next().await.unwrap();
    folder.write("a.csv", csv(ROWS + 1));
    assert_refused(reading.rest().await, &["a.csv", "changed"]);
}

#[tokio::test]
async fn files_may_come_and_go_but_not_one_that_is_partly_read() {
    let folder = Folder::new();
    let partly = position_after_one_batch(folder.list("m.csv", csv(ROWS))).await;
    let wholly = last_position(folder.all(), None).await;
    folder.write("a.csv", "id,url\n1,new\n");
    assert_eq!(resume(folder.all(), &partly).await.unwrap().len(), ROWS - BATCH_ROWS + 1);
    fs::remove_file(folder.path("m.csv")).unwrap();
    assert_refused(resume(folder.all(), &partly).await, &["m.csv", "partly read"]);
    assert_eq!(resume(folder.all(), &wholly).await.unwrap(), ["1|new"]);

    let removed = last_position(folder.all(), Some(&wholly)).await;
    folder.write("m.csv", csv(ROWS));
    assert_eq!(resume(folder.all(), &removed).await, Ok(Vec::new()));
    folder.write("m.csv", csv(1));
    assert_eq!(resume(folder.all(), &removed).await.unwrap(), expected(1));
}

#[test]
fn the_position_forgets_files_that_went_long_ago() {
    let position = SharedPosition::new(Files::new("lists").position());
    let fingerprint = Fingerprint { size: 1, digest: 2, modified: 3, stamp: None };
    position.set("kept".to_owned(), Entry { fingerprint, stage: Stage::Finished });
    for day in 0..3 {
        let names = (0..REMOVED_LIMIT).map(|n| format!("{day}/{n}"));
        names
            .clone()
            .for_each(|name| position.set(name, Entry { fingerprint, stage: Stage::Finished }));
        position.mark_removed(names);
        assert_eq!(position.files().len(), REMOVED_LIMIT + 1);
    }
    assert!(position.get("kept").is_some() && position.get("2/0").is_some());
}

#[tokio::test]
async fn a_position_of_version_one_still_opens() {
    let folder = Folder::new();
    let digest = xxhash_rust::xxh3::xxh3_64(b"a\nb\n");
    let entry = (4_u64, digest, 0_i64, None::<u64>, 0_u8, (1_u64, 1_u64, 0_u64, false, false));
    let stored = (0_u8, (0_u64, 1_u64), None::<String>, vec![("/old/a.txt", entry)]);
    let position = postcard::from_bytes(&postcard::to_allocvec(&stored).unwrap()).unwrap();
    assert_eq!(resume(folder.list("a.txt", "a\nb\n"), &position).await.unwrap(), ["b"]);
}

#[test]
fn only_an_unchanged_stamp_spares_the_hash() {
    let folder = Folder::new();
    let path = folder.write("a.txt", "a");
    let file = ListFile {
        root: None,
        stat: Stat::of(&fs::metadata(&path).unwrap()),
        path,
        object: None,
        folders: Default::default(),
    };
    let (settings, position) =
        (&folder.all().settings, &SharedPosition::new(Files::new("lists").position()));
    let survey = Survey { settings, position };
    let other = Fingerprint { size: 1, digest: 0, modified: 0, stamp: Some(file.stat.stamp) };
    assert_eq!(survey.confirm(&file, other).unwrap(), Some(other));

    fs::File::open(&file.path).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    let touched = ListFile { stat: file.stat_now().unwrap(), ..file };
    assert_eq!(survey.confirm(&touched, other).unwrap(), None);
}

/// Checkpoints hold a digest of these names, and logs hold the choice in these words.
#[test]
fn stored_names_stay() {
    let chosen = Files::new("lists").filter("id < 8".parse().unwrap()).distinct("url").position();
    let stored = r#"with `Files::filter` "id < 8" and with `Files::distinct` "url""#;
    assert_eq!(chosen.choice.stored_rows(), stored);

    let read = serde_json::json!({"shard": {"index": 0, "count": 1}, "pipe": null, "files": {}});
    let (choice, reaches) = (chosen.choice, serde_json::json!({"claims": {}, "pipes": {}}));
    for stored in [
        serde_json::json!({"V1": read}),
        serde_json::json!({"V2": read}),
        serde_json::json!({"Chosen": {"progress": read, "has_folder_columns": false, "choice": choice}}),
        serde_json::json!({"Claiming":
            {"progress": read, "has_folder_columns": true, "choice": choice, "reaches": reaches}}),
    ] {
        let position: FilesPosition = serde_json::from_value(stored.clone()).unwrap();
        assert_eq!(serde_json::to_value(position).unwrap(), stored);
    }
}
