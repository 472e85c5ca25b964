//! An image recipe in a table and in a download, each with a dead link and an unfinished row.

use super::download::{index, reasons};
use super::origin::Answer;
use super::site::{Site, column, id_of};
use crate::download::files_of;
use crate::support::Cell;

const RECIPE: &str = "--resize 8 --upscale --encode png --details phash --max-size 1MB";

fn commands() -> [String; 2] {
    [
        format!("ingest lists --job crawl --null-on-missing --parallelism 1 {RECIPE}"),
        format!("download lists --output out --output-format parquet {RECIPE}"),
    ]
}

pub async fn write(site: &Site) {
    site.write_list(0..4);
    site.origin.answer([0, 2], Answer::Image);
    site.origin.answer([1], Answer::NotFound);
    site.origin.answer([3], Answer::Never);
    for command in commands() {
        site.interrupt(&command, 3, 1).await;
    }
}

pub async fn resume(site: &Site) {
    site.write_list(4..5);
    site.origin.answer(0..5, Answer::Image);
    let [ingest, download] = commands();
    for command in [&ingest, "retry", &download, &format!("{download} --retry-failed")] {
        site.run(command).await;
    }
    assert_eq!(site.origin.sorted_requests(), [1, 1, 3, 3, 4, 4]);

    let (table, index) = (site.rows(false).await, index(site, "out/__index__"));
    for rows in [&table, &index] {
        assert!(rows.iter().map(id_of).eq(0..5));
        assert_eq!(reasons(rows), []);
        assert_eq!(column(rows, "blob_width"), ["8"; 5].map(Cell::from));
        assert!(!column(rows, "blob_phash").contains(&Cell::Null));
    }
    let mut scanned = crate::scan::rows_of_folder(&site.path("out")).await;
    scanned.sort_by_key(id_of);
    for (id, row) in index.iter().enumerate() {
        let image =
            &files_of(&site.path("out").join(row["__shard__"].text()))[&format!("{id:09}.png")];
        assert_eq!(scanned[id]["blob"], Cell::Bytes(image.clone()));
        let Cell::Bytes(stored) = &table[id]["blob"] else { panic!("row {id} has no image") };
        assert!(image.starts_with(b"\x89PNG") && stored.starts_with(b"\x89PNG"));
    }
}
