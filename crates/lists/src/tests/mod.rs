mod appends;
mod bad_records;
mod choosing;
mod folders;
mod formats;
mod inputs;
mod parquet_types;
mod resume;
mod shards;
mod taken;

use std::fs;
use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;

use ::parquet::arrow::ArrowWriter;
use ::parquet::file::properties::WriterProperties;
use arrow_array::{ArrayRef, Int32Array, RecordBatch, StringArray};
use arrow_cast::display::{ArrayFormatter, FormatOptions};
use blobflow_runtime::{FailPoints, Source, TaskContext, TaskError};
use tempfile::TempDir;

use super::*;

struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path
    }

    /// Writes a list and returns a source of it that requires `url`.
    fn list(&self, name: &str, content: impl AsRef<[u8]>) -> Files {
        Files::new(self.write(name, content)).require("url")
    }

    fn all(&self) -> Files {
        Files::new(self.0.path()).require("url")
    }
}

/// An open source. Errors are their messages.
struct Reading {
    files: Files,
    context: TaskContext,
    _spill: TempDir,
}

fn context(spill: &TempDir) -> TaskContext {
    TaskContext::for_test(spill.path(), FailPoints::default())
}

fn message(error: TaskError) -> String {
    match error {
        TaskError::Failed(cause) => cause.downcast::<ListError>().unwrap().to_string(),
        other => format!("{other:?}"),
    }
}

impl Reading {
    async fn open(mut files: Files, from: Option<&FilesPosition>) -> Result<Self, String> {
        let spill = TempDir::new().unwrap();
        let context = context(&spill);
        let stored = from.map(|position| postcard::to_allocvec(position).unwrap());
        let position = stored.map(|bytes| postcard::from_bytes(&bytes).unwrap());
        files.open(&context, position).await.map_err(message)?;
        Ok(Self { files, context, _spill: spill })
    }

    async fn next(&mut self) -> Result<Option<Vec<String>>, String> {
        let batches = self.files.next().await.map_err(message)?;
        for batch in batches.iter().flatten() {
            assert!((1..=BATCH_ROWS).contains(&batch.num_rows()));
            assert_eq!(batch.schema(), self.files.schema().unwrap());
        }
        Ok(batches.map(|batches| batches.iter().flat_map(show).collect()))
    }

    async fn rest(&mut self) -> Result<Vec<String>, String> {
        let mut all = Vec::new();
        while let Some(rows) = self.next().await? {
            all.extend(rows);
        }
        Ok(all)
    }
}

async fn read(files: Files) -> Result<Vec<String>, String> {
    Reading::open(files, None).await?.rest().await
}

async fn resume(files: Files, position: &FilesPosition) -> Result<Vec<String>, String> {
    Reading::open(files, Some(position)).await?.rest().await
}

async fn position_after_one_batch(files: Files) -> FilesPosition {
    let mut reading = Reading::open(files, None).await.unwrap();
    reading.next().await.unwrap();
    reading.files.position()
}

async fn last_position(files: Files, from: Option<&FilesPosition>) -> FilesPosition {
    let mut reading = Reading::open(files, from).await.unwrap();
    reading.rest().await.unwrap();
    reading.files.position()
}

/// Each row as its cells joined by bars, with ~ for NULL.
fn show(batch: &RecordBatch) -> Vec<String> {
    let options = FormatOptions::new().with_null("~");
    let columns = batch.columns().iter().map(|column| ArrayFormatter::try_new(column, &options));
    let columns: Vec<_> = columns.map(Result::unwrap).collect();
    let cells =
        |row| columns.iter().map(|column| column.value(row).to_string()).collect::<Vec<_>>();
    (0..batch.num_rows()).map(|row| cells(row).join("|")).collect()
}

fn names(files: &mut Files) -> Vec<String> {
    files.schema().unwrap().fields().iter().map(|field| field.name().clone()).collect()
}

#[track_caller]
fn assert_refused(result: Result<Vec<String>, String>, parts: &[&str]) {
    let message = result.map(|rows| rows.len()).expect_err("the input was accepted");
    assert!(parts.iter().all(|part| message.contains(part)), "{parts:?} not in: {message}");
}

fn gzip(content: &str) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(content.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

fn bzip2(content: &str) -> Vec<u8> {
    let mut encoder = bzip2::write::BzEncoder::new(Vec::new(), bzip2::Compression::fast());
    encoder.write_all(content.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

fn utf16(content: &str) -> Vec<u8> {
    "\u{feff}".encode_utf16().chain(content.encode_utf16()).flat_map(u16::to_le_bytes).collect()
}

fn lines(rows: usize, line: impl Fn(usize) -> String) -> String {
    (0..rows).map(line).collect()
}

fn csv(rows: usize) -> String {
    format!("id,url\n{}", lines(rows, |n| format!("{n},u{n}\n")))
}

fn expected(rows: usize) -> Vec<String> {
    (0..rows).map(|n| format!("{n}|u{n}")).collect()
}

fn parquet_of(columns: Vec<(&str, ArrayRef)>, group_rows: usize) -> Vec<u8> {
    let batch = RecordBatch::try_from_iter(columns).unwrap();
    let properties = WriterProperties::builder().set_max_row_group_row_count(Some(group_rows));
    let mut writer =
        ArrowWriter::try_new(Vec::new(), batch.schema(), Some(properties.build())).unwrap();
    writer.write(&batch).unwrap();
    writer.into_inner().unwrap()
}

fn parquet(rows: usize, group_rows: usize) -> Vec<u8> {
    let urls = StringArray::from_iter_values((0..rows).map(|n| format!("u{n}")));
    let ids = Int32Array::from_iter_values(0..rows as i32);
    parquet_of(vec![("id", Arc::new(ids)), ("URL", Arc::new(urls))], group_rows)
}
