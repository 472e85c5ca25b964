//! `blobflow download`, stopped with one shard published, one half full and two rows unfinished.

use std::collections::BTreeMap;
use std::ops::Range;

use serde_json::json;
use sha2::{Digest, Sha256};

use super::origin::{Answer, body, url};
use super::site::{Site, id_of};
use crate::download::{files_of, listed_in, names_in};
use crate::support::{Cell, Row, files_in, finish};

const DOWNLOAD: &str = "download lists --output out --key id --caption id --verify-hash sha256 \
                        --shard-samples 4";
const DEAD: u32 = 2;
const WRONG_HASH: u32 = 5;

fn write_list(site: &Site, ids: Range<u32>) {
    let hash = |id| Sha256::digest(if id == WRONG_HASH { String::new() } else { body(id) });
    let lines: String =
        ids.clone().map(|id| format!("{id},{},{:x}\n", url(id), hash(id))).collect();
    site.write(&format!("lists/{:02}.csv", ids.start), format!("id,url,sha256\n{lines}"));
}

pub async fn write(site: &Site) {
    write_list(site, 0..10);
    site.origin.answer([DEAD], Answer::NotFound);
    site.origin.answer([8, 9], Answer::Never);
    site.interrupt(DOWNLOAD, 8, 2).await;
}

/// The rows of the index by `id`.
pub fn index(site: &Site, folder: &str) -> Vec<Row> {
    let mut rows = listed_in(&site.path(folder));
    rows.sort_by_key(id_of);
    rows
}

/// The `id` and the reason of each row that has one.
pub fn reasons(rows: &[Row]) -> Vec<(u32, &str)> {
    let failed = rows.iter().filter(|row| row["blob_error"] != Cell::Null);
    failed.map(|row| (id_of(row), row["blob_error"].text().split(':').next().unwrap())).collect()
}

pub async fn resume(site: &Site) {
    write_list(site, 10..12);
    assert_eq!(site.scanned("out").await.len(), 4);
    let report = site.run(DOWNLOAD).await;
    assert_eq!((&report["samples"], &report["shards"]), (&json!(6), &json!(2)));
    assert_eq!(site.origin.sorted_requests(), [8, 9, 10, 11]);
    assert_eq!(reasons(&index(site, "out")), [(DEAD, "not_found"), (WRONG_HASH, "hash_mismatch")]);

    site.run(&format!("{DOWNLOAD} --retry-failed")).await;
    let rows = index(site, "out");
    assert!(rows.iter().map(id_of).eq(0..12));
    assert_eq!(reasons(&rows), [(WRONG_HASH, "hash_mismatch")]);

    assert_eq!(site.scanned("out").await, Vec::from_iter((0..12).filter(|id| *id != WRONG_HASH)));
    let folder = blobflow::scan::Dataset::folder(site.path("out"));
    let bytes = folder.verify(|_, _| {}).await.unwrap().bytes;
    assert_eq!(folder.status().await.unwrap().columns[0].bytes, bytes);
    assert!(blobflow::report::Report::new(folder).html().await.unwrap().contains("hash_mismatch"));

    let names = names_in(&site.path("out"), ".tar").into_iter();
    let shards: BTreeMap<_, _> =
        names.map(|it| (it.clone(), files_of(&site.path("out").join(it)))).collect();
    assert_eq!(Vec::from_iter(shards.values().map(|files| files.len() / 3)), [4, 4, 2, 1]);
    for (id, row) in (0..).zip(&rows).filter(|(id, _)| *id != WRONG_HASH) {
        let files = &shards[row["__shard__"].text()];
        assert_eq!(files[&format!("{id}.jpg")], body(id).as_bytes());
        assert_eq!(files[&format!("{id}.txt")], id.to_string().as_bytes());
    }
}

/// Its drafts have no checksums. Byte 7 is in a tar's header, and the top of the length of the rows' header.
#[tokio::test(flavor = "multi_thread")]
async fn a_released_draft_with_a_damaged_header_is_named() {
    let site = Site::temporary().await;
    crate::released::unpack("0cc9945", "download", &site.folder);
    let mut drafts = files_in(site.path("out"));
    drafts.retain(|path| path.to_string_lossy().contains("draft-"));
    assert_eq!(drafts.len(), 2);
    for draft in drafts {
        let mut bytes = std::fs::read(&draft).unwrap();
        let why =
            if bytes.starts_with(&[0xff; 4]) { "a length in it is wrong" } else { "checksum" };
        bytes[7] ^= 0x55;
        std::fs::write(&draft, &bytes).unwrap();
        let log = finish(site.command(DOWNLOAD).spawn().unwrap(), 1).await.1;
        let name = draft.file_name().unwrap().to_str().unwrap();
        assert!(log.contains(name) && log.contains(why), "{log}");
        bytes[7] ^= 0x55;
        std::fs::write(&draft, &bytes).unwrap();
    }
    resume(&site).await;
}
