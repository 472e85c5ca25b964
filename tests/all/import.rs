//! What users already have: folders, tars, published lists, and media that is no image.

mod folders;
#[cfg(feature = "media")]
mod media;
mod published;
mod samples;
mod tars;
mod urls;

use std::fs;

use serde_json::Value;

use crate::scan::run;
use crate::support::{Cell, Row, Scratch};

const INGEST: &str = "ingest --warehouse warehouse --table t";
const NULLS: &str = "--null-on-missing --null-on-fetch-failure";

async fn summary(scratch: &Scratch, arguments: &str) -> Value {
    let command = crate::scan::bare(scratch, &format!("{arguments} --json")).spawn().unwrap();
    serde_json::from_str(&crate::support::finish(command, 0).await.0).unwrap()
}

/// Runs an ingest that must succeed, and gives the number of rows that it has added.
async fn ingest(scratch: &Scratch, arguments: &str) -> u64 {
    summary(scratch, &format!("{INGEST} {arguments}")).await["rows"].as_u64().unwrap()
}

/// Runs an ingest that must end with this code, and say each of `words`.
async fn assert_says(scratch: &Scratch, arguments: &str, code: i32, words: &[&str]) {
    let said = run(scratch, &format!("{INGEST} {arguments}"), code).await;
    assert!(words.iter().all(|it| said.contains(it)), "{arguments}: {said}");
}

/// Bytes as text, and of an error only its code.
fn shown(column: &str, cell: &Cell) -> String {
    match cell {
        Cell::Null => "-".to_owned(),
        Cell::Text(text) if column.ends_with("_error") => text.split(':').next().unwrap().into(),
        Cell::Text(text) => text.clone(),
        Cell::Bytes(bytes) => String::from_utf8_lossy(bytes).into(),
        Cell::List(all) => all.iter().map(|it| shown(column, it)).collect::<Vec<_>>().join("+"),
        map => format!("{map:?}"),
    }
}

/// Each row as a line of these columns, sorted.
fn lines(rows: &[Row], columns: &str) -> Vec<String> {
    let line = |row: &Row| {
        let cell =
            |name| shown(name, row.get(name).unwrap_or_else(|| panic!("no {name} in {row:?}")));
        columns.split(' ').map(cell).collect::<Vec<_>>().join("|")
    };
    let mut lines: Vec<_> = rows.iter().map(line).collect();
    lines.sort();
    lines
}

async fn table(scratch: &Scratch, columns: &str) -> Vec<String> {
    lines(&scratch.rows().await, columns)
}

async fn folder(scratch: &Scratch, name: &str, columns: &str) -> Vec<String> {
    lines(&crate::scan::rows_of_folder(&scratch.path(name)).await, columns)
}

/// The part of `bytes` that a request's `head` asks for.
fn range_of(bytes: &[u8], head: &str) -> Option<crate::defaults::site::Answer> {
    let (first, last) = head.split_once("bytes=")?.1.lines().next()?.split_once('-')?;
    let (first, last) = (first.parse().ok()?, last.parse::<usize>().ok()?.min(bytes.len() - 1));
    let headers = format!("ETag: \"1\"\r\nContent-Range: bytes {first}-{last}/{}\r\n", bytes.len());
    Some((206, headers, bytes[first..=last].into()))
}

fn drop_table(scratch: &Scratch) {
    fs::remove_dir_all(scratch.path("warehouse")).unwrap();
}

fn tar<N: AsRef<str>, B: AsRef<[u8]>>(files: impl IntoIterator<Item = (N, B)>) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    for (name, bytes) in files {
        let mut header = tar::Header::new_gnu();
        header.set_size(bytes.as_ref().len() as u64);
        archive.append_data(&mut header, name.as_ref(), bytes.as_ref()).unwrap();
    }
    archive.into_inner().unwrap()
}

fn parquet(rows: &blobflow::prelude::RecordBatch) -> Vec<u8> {
    let mut writer = parquet::arrow::ArrowWriter::try_new(Vec::new(), rows.schema(), None).unwrap();
    writer.write(rows).unwrap();
    writer.into_inner().unwrap()
}

/// Kills the job twice, each time once it has added files to `progress`, and then lets it finish.
async fn through_kills(scratch: &Scratch, job: &str, progress: &std::path::Path) {
    let commits = || crate::support::files_in(progress).len();
    for _ in 0..2 {
        let before = commits();
        let hurried = format!("{job} --checkpoint-interval 1ms");
        let child = std::cell::RefCell::new(crate::scan::bare(scratch, &hurried).spawn().unwrap());
        let has_ended = || child.borrow_mut().try_wait().unwrap().is_some();
        crate::support::eventually(|| commits() > before + 1 || has_ended()).await;
        let _ = child.borrow_mut().kill();
        child.into_inner().wait().unwrap();
    }
    summary(scratch, job).await;
}
