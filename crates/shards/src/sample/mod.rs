//! A sample, which is a few files that share a key, and the names of those files.

pub mod key;
pub mod kind;
pub mod naming;

use std::collections::HashSet;
use std::fmt;
use std::fs::File;
use std::io::{Read, Write};
use std::path::Path;
use std::sync::Arc;

use arrow_array::{RecordBatch, StringArray, new_null_array};
use blobflow_blob::SideColumn;
use blobflow_columns::column;
use blobflow_fetch::{Backlog, Content as Place, Reason, SPILL_HEADER, Staged};
use blobflow_runtime::{TaskContext, TaskError};
use bytes::Bytes;
use futures::TryStreamExt;
use futures::stream::BoxStream;

use crate::error::ExportError;
use crate::index;
use crate::sample::key::escape;
use crate::sample::kind::Kind;

/// Enough of a BLOB's start to tell its type.
pub const HEAD_BYTES: u64 = 8192;
/// The longest name that file systems take.
const LONGEST_NAME: usize = 255;

/// Files named `KEY.EXTENSION`.
#[derive(Clone, Debug)]
#[must_use]
pub struct Sample {
    pub(crate) key: String,
    pub(crate) members: Vec<(String, Content)>,
    /// The row that it was made from, as the index lists it: a batch and a position in it.
    pub(crate) row: Option<(Arc<RecordBatch>, usize)>,
    /// Why some of the row's elements gave no file.
    #[doc(hidden)]
    pub failures: Vec<Reason>,
}

#[derive(Clone, Debug)]
pub enum Content {
    Bytes(Bytes),
    /// A BLOB that is too large for memory and is streamed from the table, with its length.
    Stored(Arc<dyn StoredBlob>, u64),
    Fetched(Arc<Fetched>),
}

/// A BLOB that stays where it is until its sample is written.
pub trait StoredBlob: fmt::Debug + Send + Sync {
    /// It reads nothing until it is polled.
    fn chunks(self: Arc<Self>) -> BoxStream<'static, Result<Bytes, TaskError>>;
}

impl Sample {
    /// Starts a sample, whose key no other may have.
    ///
    /// The key is percent-encoded, except for letters, digits, and a `-` or `_` that is not first.
    /// So it has no dot, cannot name another folder, and stays distinct from other keys.
    pub fn new(key: &str) -> Self {
        Self::with_escaped_key(escape(key, char::is_alphanumeric))
    }

    pub(crate) fn with_escaped_key(key: String) -> Self {
        Self { key, members: Vec::new(), row: None, failures: Vec::new() }
    }

    /// Whether it only stands for a row that gave no files, so that the row can be listed.
    #[doc(hidden)]
    pub fn is_skipped(&self) -> bool {
        self.members.is_empty() && self.row.is_some()
    }

    /// Its row with no files and with this error, to list in its place. `None` if it has no row.
    pub(crate) fn skipped(&self, reason: Reason, detail: &str) -> Result<Option<Self>, TaskError> {
        let Some((rows, row)) = &self.row else { return Ok(None) };
        let (schema, mut columns, _) = rows.slice(*row, 1).into_parts();
        for (at, field) in
            schema.fields().iter().enumerate().filter(|it| index::holds_file_names(it.1))
        {
            columns[at] = new_null_array(field.data_type(), 1);
            // An export may leave the error column out.
            let error = SideColumn::Error.field(field.name());
            if let Some(at) = column::position(&schema, error.name())
                .filter(|at| schema.field(*at).data_type() == error.data_type())
            {
                columns[at] = Arc::new(StringArray::from(vec![format!("{reason}: {detail}")]));
            }
        }
        let row = Some((Arc::new(RecordBatch::try_new(schema, columns)?), 0));
        Ok(Some(Self { row, failures: vec![reason], ..Self::with_escaped_key(self.key.clone()) }))
    }

    /// Adds a file. The extension may have dots, as in `left.jpg`, and no `/`.
    pub fn with(mut self, extension: impl Into<String>, bytes: impl Into<Bytes>) -> Self {
        self.members.push((extension.into(), Content::Bytes(bytes.into())));
        self
    }

    /// Each file's name and content. Fails if a name is unsafe or repeated.
    pub(crate) fn files(&self) -> Result<Vec<(String, &Content)>, ExportError> {
        let refuse = |why| ExportError::Refused(format!("the sample `{:.80}` {why}", self.key));
        if self.key.is_empty() || self.members.is_empty() {
            return Err(refuse("needs a key and at least one file".to_owned()));
        }
        let (mut seen, mut files) = (HashSet::new(), Vec::new());
        for (extension, content) in &self.members {
            let name = format!("{}.{extension}", self.key);
            let is_odd = |letter: char| letter.is_control() || "/\\".contains(letter);
            if extension.is_empty() || extension.contains(is_odd) {
                return Err(refuse(format!("cannot have the extension {extension:?}")));
            }
            if name.len() > LONGEST_NAME {
                return Err(refuse(format!(
                    "has a name over {LONGEST_NAME} bytes; shorten its key"
                )));
            }
            // The `webdataset` package ignores the letter case of extensions.
            if !seen.insert(extension.to_lowercase()) {
                return Err(refuse(format!("has the extension {extension:?} twice")));
            }
            files.push((name, content));
        }
        Ok(files)
    }
}

/// A fetched or transformed body. It counts toward its queue's backlog until the last sample with it is dropped.
pub struct Fetched(Staged, Option<Arc<Backlog>>);

impl Drop for Fetched {
    fn drop(&mut self) {
        self.1.iter().for_each(|backlog| backlog.remove(self.0.len()));
    }
}

impl fmt::Debug for Fetched {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(out)
    }
}

impl Content {
    pub fn staged(body: Staged, backlog: Option<&Arc<Backlog>>) -> Self {
        Self::Fetched(Fetched(body, backlog.cloned()).into())
    }

    /// Its bytes, if they are all in memory.
    pub fn in_memory(&self) -> Option<&[Bytes]> {
        match self {
            Self::Bytes(bytes) => Some(std::slice::from_ref(bytes)),
            Self::Stored(..) => None,
            Self::Fetched(body) => match body.0.content() {
                Place::Memory(chunks) => Some(chunks),
                Place::Spilled { .. } => None,
            },
        }
    }

    /// The spill file that holds a fetched body, from [`SPILL_HEADER`] on, and the body's CRC-32.
    pub(crate) fn spill_file(&self) -> Option<(&Path, u32)> {
        let Self::Fetched(body) = self else { return None };
        let Place::Spilled { path, crc } = body.0.content() else { return None };
        Some((path, crc))
    }

    /// What a fetched body is. It blocks.
    pub fn kind(&self) -> Result<Kind, ExportError> {
        let Self::Fetched(body) = self else { return Ok(Kind::default()) };
        let kind_of = |head: &[u8]| Kind::of(head, body.0.content_type());
        let (wanted, mut head) = (body.0.len().min(HEAD_BYTES) as usize, Vec::new());
        match body.0.content() {
            Place::Memory([first, ..]) if first.len() >= wanted => return Ok(kind_of(first)),
            Place::Memory(chunks) => head.extend(chunks.iter().flatten().take(wanted)),
            Place::Spilled { path, .. } => {
                let read = |file: File| file.take(SPILL_HEADER + HEAD_BYTES).read_to_end(&mut head);
                File::open(path).and_then(read).map_err(ExportError::output(path))?;
                head.drain(..head.len().min(SPILL_HEADER as usize));
            }
        }
        Ok(kind_of(&head))
    }

    pub fn size(&self) -> u64 {
        match self {
            Self::Bytes(bytes) => bytes.len() as u64,
            Self::Stored(_, length) => *length,
            Self::Fetched(body) => body.0.len(),
        }
    }

    /// Writes the content to `out`, and blocks. `path` is only for error messages.
    pub(crate) fn write_to(
        &self,
        out: &mut impl Write,
        path: &Path,
        context: &TaskContext,
    ) -> Result<(), TaskError> {
        let mut put = |bytes: &[u8]| {
            if context.token().is_cancelled() {
                return Err(TaskError::Cancelled);
            }
            let written = context.fail_point("export.write").and_then(|()| out.write_all(bytes));
            Ok(written.map_err(ExportError::output(path))?)
        };
        match self {
            Self::Bytes(bytes) => put(bytes),
            Self::Fetched(body) => match body.0.content() {
                Place::Memory(chunks) => chunks.iter().try_for_each(|chunk| put(chunk)),
                Place::Spilled { .. } => put(&body.0.read()?),
            },
            Self::Stored(blob, _) => tokio::runtime::Handle::current().block_on(async {
                let mut chunks = blob.clone().chunks();
                while let Some(chunk) = chunks.try_next().await? {
                    put(&chunk)?;
                }
                Ok(())
            }),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_text_leaves_the_folder_or_meets_another_key() {
        let keys = ["../a", "a.b", "a%2eb", "/etc", "-rf", "__a__", "a\0", "a b", "фото_1-2"];
        let escaped = keys.map(|key| Sample::new(key).key);
        let wanted = [
            "%2e%2e%2fa",
            "a%2eb",
            "a%252eb",
            "%2fetc",
            "%2drf",
            "%5f_a__",
            "a%00",
            "a%20b",
            keys[8],
        ];
        assert_eq!(escaped, wanted);
    }

    #[test]
    fn a_sample_that_readers_would_misread_is_refused() {
        let sample = |key: &str, extensions: &[&str]| {
            let sample = extensions.iter().fold(Sample::new(key), |it, name| it.with(*name, "x"));
            sample.files().is_ok()
        };
        assert!(sample("k", &["left.jpg", "json"]));
        assert!(!sample("", &["jpg"]) && !sample("k", &[]) && !sample(&"k".repeat(252), &["jpg"]));
        assert!(!sample("k", &["/../x"]) && !sample("k", &[""]) && !sample("k", &["jpg", "JPG"]));
    }
}
