//! Looks at a table and its jobs: what it holds, whether it is intact, and what can go.

mod clean;
mod jobs;
mod status;
mod verify;

use std::path::PathBuf;

use arrow_array::ArrayRef;
use arrow_array::cast::AsArray;
use paimon::spec::DataFileMeta;

use crate::blob::{BlobValue, Descriptor, arrays};
use crate::lookup::{ReadError, ResolveError};
use crate::table::{Table, TableError};
pub use clean::Leftover;
pub use jobs::{JobStatus, Phase};
pub use status::{ColumnStatus, Status};
pub use verify::{Problem, Verification};

/// How many parts of a table are read at once.
const AT_ONCE: usize = 8;
/// How every [`file_tag`](crate::table::commit::file_tag) starts.
const TAG_START: &str = "blobflow-";

/// What `blobflow status`, `verify` and `clean` do. All of it is safe while jobs run.
///
/// ```no_run
/// use blobflow_operators::{inspect::Inspector, table::Table};
///
/// # async fn run() -> Result<(), Box<dyn std::error::Error>> {
/// let images = Inspector::new(Table::new("warehouse", "images")?);
/// println!("{} rows", images.status().await?.rows);
/// assert!(images.verify(|_done, _total| {}).await?.problems.is_empty());
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Inspector {
    table: Table,
    state_dirs: Vec<PathBuf>,
}

impl Inspector {
    /// Looks at `table`, and at the jobs that keep their state in its folder.
    pub fn new(table: Table) -> Self {
        Self { table, state_dirs: Vec::new() }
    }

    /// Also looks at the job whose state is in this local folder, or at those in its subfolders.
    pub fn state_dir(mut self, folder: impl Into<PathBuf>) -> Self {
        self.state_dirs.push(folder.into());
        self
    }
}

/// Why a table cannot be inspected.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum InspectError {
    /// The table cannot be opened or read.
    #[error(transparent)]
    Read(#[from] ReadError),
    /// A folder of jobs' states cannot be listed.
    #[error("cannot look for jobs in {path}: {cause}; give the local folder of their state")]
    #[non_exhaustive]
    StateDir {
        /// The folder.
        path: PathBuf,
        /// What the system said.
        cause: std::io::Error,
    },
}

impl From<TableError> for InspectError {
    fn from(error: TableError) -> Self {
        Self::Read(error.into())
    }
}

/// The tag in the name of a data file that blobflow wrote.
fn tag_in(name: &str) -> Option<&str> {
    let own = &name[name.rfind(TAG_START)?..];
    let (random, _) = own[TAG_START.len()..].split_once('-')?;
    let is_ours = random.len() == 12 && random.bytes().all(|byte| byte.is_ascii_hexdigit());
    is_ours.then(|| &own[..=TAG_START.len() + random.len()])
}

/// A row's value in a BLOB column that a scan has read.
pub(crate) fn descriptors(
    column: &ArrayRef,
    row: usize,
) -> Result<BlobValue<Descriptor>, ReadError> {
    let (stored, mut failure) = (arrays::elements(column).as_binary::<i64>(), None);
    let value = arrays::positions(column, row)?.filter_map(|_, at| {
        Descriptor::from_bytes(stored.value(at)).map_err(|error| failure = Some(error)).ok()
    });
    failure.map_or(Ok(value), |error| Err(ResolveError::from(error).into()))
}

/// Refuses a step that works on the local file system alone.
fn expect_local(table: &Table, step: &str) -> Result<(), ReadError> {
    if table.location().starts_with('/') {
        return Ok(());
    }
    Err(ReadError::Invalid(format!(
        "`{step}` works only on a warehouse in a folder, and {} is on an object store",
        table.location()
    )))
}

pub(crate) fn is_blob_file(file: &DataFileMeta) -> bool {
    file.file_name.ends_with(".blob")
}

/// One failed element in an error column: `CODE: detail`, after `[LABEL] ` in a collection.
#[derive(Debug, PartialEq)]
pub(crate) struct ErrorLine<'a> {
    pub label: Option<&'a str>,
    pub code: &'a str,
    pub text: &'a str,
}

/// Leaves out lines that blobflow did not write.
pub(crate) fn error_lines(value: &str) -> impl Iterator<Item = ErrorLine<'_>> {
    value.lines().filter_map(|text| {
        let (label, rest) = match text.strip_prefix('[') {
            Some(rest) => {
                let (label, rest) = rest.split_at(label_length(rest)?);
                (Some(label), rest.strip_prefix("] ")?)
            }
            None => (None, text),
        };
        let code = rest.split_once(':')?.0;
        let is_code = code.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_'));
        is_code.then_some(ErrorLine { label, code, text })
    })
}

/// A label is a position, or a key in quotes with backslash escapes.
fn label_length(text: &str) -> Option<usize> {
    if !text.starts_with('"') {
        return text.find(']');
    }
    let mut bytes = text.bytes().enumerate().skip(1);
    loop {
        match bytes.next()? {
            (at, b'"') => return Some(at + 1),
            (_, b'\\') => _ = bytes.next(),
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_that_looks_like_a_reason_is_only_a_label() {
        let key = format!("{:?}", "a\"] dns: \\");
        let value =
            format!("timeout: 5 s\n[3] http_5xx: [x] y\n[{key}] tls: bad\nSomeone's note: x");
        let found: Vec<_> = error_lines(&value).map(|line| (line.label, line.code)).collect();
        assert_eq!(found, [(None, "timeout"), (Some("3"), "http_5xx"), (Some(&*key), "tls")]);
    }
}
