//! `update`, `compute`, `dedupe` and `delete`. `upkeep_model` mixes them with kills and other jobs.

mod compute;
mod dedupe;
mod delete;
mod update;

use blobflow::arrow::array::cast::AsArray;
use blobflow::prelude::*;
use blobflow::runtime::BoxError;
use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::retry::report;
use crate::support::{Cell, Scratch, batch, text};

/// The column `digest`, with each BLOB's hash.
pub fn digests(rows: &RecordBatch) -> Result<RecordBatch, BoxError> {
    let bodies = rows["blob"].as_binary::<i64>().iter().map(Option::unwrap);
    Ok(batch([("digest", text(bodies.map(|body| format!("{:x}", Sha256::digest(body)))))]))
}

async fn done(scratch: &Scratch, arguments: &str) -> Value {
    report(scratch, &arguments.split(' ').collect::<Vec<_>>(), 0).await
}

/// Expects the command to fail with these words, and to leave the table as it was.
async fn assert_refused(scratch: &Scratch, arguments: &str, words: &str) {
    let before = scratch.files("");
    let child = scratch.command(&arguments.split(' ').collect::<Vec<_>>()).output().unwrap();
    let said = String::from_utf8_lossy(&child.stderr);
    assert!(!child.status.success() && said.contains(words), "{arguments}: {said}");
    assert_eq!(scratch.files(""), before, "{arguments}");
}

/// A column in the order of the ids, with `-` for NULL.
async fn shown(scratch: &Scratch, column: &str) -> Vec<String> {
    let show = |cell| match cell {
        Cell::Null => "-".to_owned(),
        Cell::Text(text) => text,
        other => format!("{other:?}"),
    };
    scratch.column(column).await.into_iter().map(show).collect()
}
