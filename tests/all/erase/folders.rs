//! Takedowns from the shards of `download` and `export`.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use blobflow::scan::{Dataset, Scan};
use blobflow::testing::Origin;
use serde_json::{Value, json};

use super::{erase, hash_of};
use crate::scan::folders::index_of;
use crate::scan::{ids, mixed, run, sorted};
use crate::support::{Scratch, files_in};

const FORMATS: [&str; 4] = [
    "webdataset --shard-samples 7",
    "parquet --shard-samples 7",
    "files --shard-samples 7",
    "files",
];
const EXPORT: &str = "export --warehouse warehouse --table t";

fn contents(folder: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    files_in(folder).into_iter().map(|path| (path.clone(), fs::read(path).unwrap())).collect()
}

pub fn holds(folder: &Path, id: usize) -> bool {
    let start = Origin::body(&id.to_string(), 16);
    contents(folder).values().any(|bytes| bytes.windows(16).any(|it| it == start))
}

async fn json_of(scratch: &Scratch, arguments: &str) -> Value {
    run(scratch, &format!("{arguments} --json"), 0).await.parse().unwrap()
}

/// The folder has the samples of `mixed(30)` but for these, and is intact.
async fn assert_lacks(scratch: &Scratch, out: &str, gone: &[usize]) {
    let left: Vec<_> = (0..30).filter(|id| id % 10 != 9 && !gone.contains(id)).collect();
    assert_eq!(sorted(ids(Scan::new(Dataset::folder(scratch.path(out)))).await), left, "{out}");
    assert_eq!(json_of(scratch, &format!("status {out}")).await["samples"], left.len(), "{out}");
    assert_eq!(json_of(scratch, &format!("verify {out}")).await["problems"], json!([]), "{out}");
    assert!(holds(&scratch.path(out), left[0]), "{out}");
    assert!(!gone.iter().any(|id| holds(&scratch.path(out), *id)), "{out}");
}

#[tokio::test]
async fn only_the_shards_with_a_match_are_rewritten_in_each_format_also_without_an_index() {
    let scratch = mixed(30, &[]).await;
    scratch.write("ids.txt", "3\n77\n");
    scratch.write("hashes.txt", format!("{}  pics/20.jpg\n", hash_of("20")));
    for (nth, format) in FORMATS.into_iter().enumerate() {
        let outs = ["download", "export", "old"].map(|kind| format!("{kind}{nth}"));
        run(
            &scratch,
            &format!("download urls.csv --output {} --output-format {format}", outs[0]),
            0,
        )
        .await;
        for out in &outs[1..] {
            run(&scratch, &format!("{EXPORT} {out} --format {format}"), 0).await;
        }
        fs::remove_dir_all(index_of(&scratch.path(&outs[2]))).unwrap();
        let _ = fs::remove_file(scratch.path(&outs[2]).join("sizes.json"));
        for out in &outs {
            let (before, by_id) =
                (contents(&scratch.path(out)), format!("erase {out} --column id --values ids.txt"));
            assert_eq!(json_of(&scratch, &format!("{by_id} --dry-run")).await["erased"], 1);
            assert!(contents(&scratch.path(out)) == before, "{out}");

            let done = json_of(&scratch, &by_id).await;
            let counts = json!([done["erased"], done["shards"], done["unmatched_values"]]);
            assert_eq!(counts, json!([1, 1, ["77"]]), "{out}");
            let after = contents(&scratch.path(out));
            let is_shard = |path: &Path| path.extension().is_some_and(|it| it == "tar");
            let changed = before.iter().filter(|it| is_shard(it.0) && after[it.0] != *it.1);
            assert_eq!(changed.count(), usize::from(nth == 0), "{out}");
            assert_eq!(json_of(&scratch, &by_id).await["shards"], 0, "{out}");

            json_of(&scratch, &format!("erase {out} --column blob_sha256 --values hashes.txt"))
                .await;
            assert_lacks(&scratch, out, &[3, 20]).await;
            if let Ok(sizes) = fs::read(scratch.path(out).join("sizes.json")) {
                let sizes: BTreeMap<String, u64> = serde_json::from_slice(&sizes).unwrap();
                assert_eq!(sizes.values().sum::<u64>(), 25, "{out}");
            }
        }
    }
}

#[tokio::test]
async fn a_later_download_does_not_store_an_erased_row_again() {
    let scratch = mixed(30, &[]).await;
    let download = "download urls.csv --output out --shard-samples 7";
    run(&scratch, download, 0).await;
    scratch.write("ids.txt", "3");
    run(&scratch, "erase out --column id --values ids.txt", 0).await;
    run(&scratch, download, 0).await;
    run(&scratch, &format!("{download} --retry-failed"), 0).await;
    assert_lacks(&scratch, "out", &[3]).await;
    assert_eq!(json_of(&scratch, "status out").await["columns"][0]["nulls"]["erased"], 1);
}

#[tokio::test]
async fn a_tables_erasure_lists_its_exports() {
    let scratch = mixed(4, &[]).await;
    run(&scratch, &format!("{EXPORT} out"), 0).await;
    let exports = &erase(&scratch, "id", "3", &[], 0).await["exports"];
    assert_eq!(*exports, json!([scratch.path("out")]));
    // An export may have a row that the table has lost.
    assert_eq!(erase(&scratch, "id", "77", &[], 0).await["exports"], *exports);
}

#[cfg(feature = "image")]
#[tokio::test]
async fn an_export_knows_whether_its_bytes_are_the_served_ones_whatever_its_columns() {
    for (ingest, export, unchecked) in
        [(" --resize 4", " --columns id", 1), ("", " --columns id --resize 4", 1), ("", "", 0)]
    {
        let scratch = Scratch::new();
        let image = scratch.write("in/0", crate::images::bmp(8, 8));
        scratch.write("urls.csv", format!("id,url\n0,{}\n", image.display()));
        scratch.write("hashes.txt", hash_of("other"));
        let table = "--warehouse warehouse --table t";
        run(&scratch, &format!("ingest urls.csv {table} --allow-files in{ingest}"), 0).await;
        run(&scratch, &format!("update {table} --images"), 0).await;
        run(&scratch, &format!("{EXPORT} out{export}"), 0).await;
        run(&scratch, "export again --source out --columns id", 0).await;
        for out in ["out", "again"] {
            let erase = format!("erase {out} --column blob_sha256 --values hashes.txt --json");
            let said = run(&scratch, &erase, unchecked).await;
            let done: Value = said.lines().next().unwrap().parse().unwrap();
            assert_eq!(done["unchecked"], unchecked, "{out}{ingest}{export}");
        }
    }
}

#[tokio::test]
async fn a_finished_split_with_an_empty_part_stays_finished_after_a_purge() {
    let scratch = mixed(4, &[]).await;
    let export = format!("{EXPORT} out --shuffle 1 --split train=9999,val=1 --split-by id");
    assert_eq!(json_of(&scratch, &export).await["parts"], json!({ "train": 4, "val": 0 }));
    erase(&scratch, "id", "3", &["--purge"], 0).await;
    assert!(run(&scratch, &export, 0).await.contains("holds this snapshot already"));
}
