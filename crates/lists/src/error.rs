//! What can be wrong with a list.

use std::io;

use blobflow_columns::secrets::without_secrets;
use blobflow_runtime::job_setting::{JOB_NAME, SPILL_ROOT};
use blobflow_runtime::{BoxError, CancellationToken};

use crate::setting::{
    ADD_COLUMNS, ALLOW_FILES, BAD_RECORDS, COLUMNS, DISTINCT, FETCH, FORMAT, SELECT, SHARD,
    SKIP_EXISTING,
};
use crate::{COLUMN_LIMIT, SAMPLE_FILES};

/// Why a list could not be read. Each message names the file and the way forward.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message shows what its fields hold")]
pub enum ListError {
    /// A setting makes no sense.
    #[error("{problem}")]
    #[non_exhaustive]
    Setting { problem: String },
    /// An input names no list.
    #[error(
        "found no list at {input}; check the path. In a folder, files with other extensions than \
         .txt, .csv, .tsv, .json, .jsonl and .parquet are read only if {FORMAT} is given. Set it \
         to files to store the files themselves, or to webdataset for the samples in tars"
    )]
    #[non_exhaustive]
    NoFiles { input: String },
    /// An input whose files are to be stored has none.
    #[error("found no file at {input}; check the path. Hidden and unfinished files are left out")]
    #[non_exhaustive]
    NothingToStore { input: String },
    /// A link in a folder of files leads out of it.
    #[error(
        "{link} is a link to {target}, which is outside the input; remove it, or allow its folder \
         with {ALLOW_FILES}"
    )]
    #[non_exhaustive]
    LinkLeadsOut { link: String, target: String },
    /// A file could not be read, or is damaged or of another format.
    #[error("cannot read {file}: {cause}")]
    #[non_exhaustive]
    Unreadable { file: String, cause: io::Error },
    /// A required column is absent.
    #[error(
        "{file} has no column {column:?}; its columns are {found:?}. Name the URL column with \
         {FETCH}, or the columns of a file without a header with {COLUMNS}"
    )]
    #[non_exhaustive]
    MissingColumn { file: String, column: String, found: Vec<String> },
    /// Two columns have one name.
    #[error("{file} has more than one column named {column:?}; rename all but one")]
    #[non_exhaustive]
    DuplicateColumn { file: String, column: String },
    /// A file has a column that the schema lacks.
    #[error(
        "{file} has the column {column:?}, which the first lists lack. Columns come from the \
         first {SAMPLE_FILES} files, so name this file as the first input or remove the column"
    )]
    #[non_exhaustive]
    NewColumn { file: String, column: String },
    /// A file's folders give it a column that the destination lacks.
    #[error(
        "the folder names of {file} give it the column {column:?}, which the table or the job began \
         without. Run again with {ADD_COLUMNS} to keep it, or leave it out of {SELECT}"
    )]
    #[non_exhaustive]
    FolderColumn { file: String, column: String },
    /// A file's values do not fit the type that the schema gives their column.
    #[error(
        "the column {column:?} of {file} does not fit the type {expected} that it has in other \
         lists: {problem}. Give it one type in all lists"
    )]
    #[non_exhaustive]
    ColumnType { file: String, column: String, expected: String, problem: String },
    /// A record is malformed, and there is no file to set it aside in.
    #[error(
        "{file}, line {line}: {problem}. To set such records aside and go on, \
         name a file for them in {BAD_RECORDS}"
    )]
    #[non_exhaustive]
    BadRecord { file: String, line: u64, problem: String },
    /// A row of a Parquet file, a tar or a folder cannot be used, and there is no file to set it aside in.
    #[error(
        "{file}, row {row}: {problem}. To set such rows aside and go on, name a file for them in {BAD_RECORDS}"
    )]
    #[non_exhaustive]
    BadRow { file: String, row: u64, problem: String },
    /// The file for bad records could not be used.
    #[error("cannot set bad records aside in {file}: {cause}")]
    #[non_exhaustive]
    BadRecordsFile { file: String, cause: io::Error },
    /// A file differs from when the job began to read it.
    #[error(
        "{file} has changed since this job began to read it. Restore the file to resume. If it \
         is a new list, give it a new file name. For a table, another {JOB_NAME} reads all \
         input again, which repeats the rows already committed"
    )]
    #[non_exhaustive]
    Changed { file: String },
    /// Lines were added to a list that several shards share.
    #[error(
        "{file} has changed by growing, and shards that began it at different sizes would lose \
         and repeat rows. Restore its first {size} bytes, and put the new lines in a new file"
    )]
    #[non_exhaustive]
    GrewUnderShards { file: String, size: u64 },
    /// A partly read file is no longer among the inputs.
    #[error(
        "{file} was only partly read and is no longer among the inputs. Restore the file to \
         resume, or set another {JOB_NAME} to start again. A download needs a new folder instead"
    )]
    #[non_exhaustive]
    Vanished { file: String },
    /// The job began as another shard.
    #[error(
        "this job began as shard {was} and cannot resume as shard {now}, which would lose and \
         repeat rows. Go on with {SHARD} {was}, or another {JOB_NAME} to start again"
    )]
    #[non_exhaustive]
    ShardChanged { was: String, now: String },
    /// The job's other shards split the input in another way.
    #[error(
        "job {job} started with {was}, and another split would lose and repeat rows. Go on with the \
         same {SHARD}, or set a new {JOB_NAME} to read all input again"
    )]
    #[non_exhaustive]
    SplitChanged { job: String, was: String },
    /// The job began with another choice of rows or columns.
    #[error(
        "this job began {was} and cannot resume {now}, which would mix two choices. Go on as it \
         began, or set another {JOB_NAME} to read all input again; \
         {SKIP_EXISTING} then leaves out the rows that are stored. A download needs a new \
         folder instead"
    )]
    #[non_exhaustive]
    ChoiceChanged { was: String, now: String },
    /// The lists no longer hold the distinct values that the job has seen.
    #[error(
        "{DISTINCT} cannot resume without all lists that this job has read{}. Restore \
         them, or set another {JOB_NAME} and use {SKIP_EXISTING}",
        .removed.as_ref().map(|file| format!(", such as {file}")).unwrap_or_default()
    )]
    #[non_exhaustive]
    DistinctValuesLost { removed: Option<String> },
    /// The destination's values could not be read or compared.
    #[error("cannot apply {SKIP_EXISTING}: {0}")]
    Existing(BoxError),
    /// The values that did not fit in memory could not be written or read.
    #[error(
        "cannot keep values in the spill directory: {0}; free space there, or set \
         {SPILL_ROOT}"
    )]
    Spill(io::Error),
    /// The dataset has taken the list, or a part of it, in a way that this job cannot build on.
    #[error("cannot add {file}: {problem}")]
    #[non_exhaustive]
    Taken { file: String, problem: String },
    /// The dataset's record of its lists could not be read or written.
    #[error("cannot use the record of the lists that were taken: {0}")]
    Log(BoxError),
    /// The job has already read from standard input or a pipe.
    #[error(
        "{file} cannot resume, because it can be read only once. Set another {JOB_NAME} to start \
         again, or save the list to a file"
    )]
    #[non_exhaustive]
    CannotResume { file: String },
}

impl ListError {
    pub(crate) fn log(cause: impl Into<BoxError>) -> Self {
        Self::Log(cause.into())
    }

    pub(crate) fn unreadable(file: &str) -> impl Fn(io::Error) -> Self {
        move |cause| Self::Unreadable { file: file.to_owned(), cause }
    }
}

/// Refuses a list with more columns than the limit.
pub(crate) fn check_width(columns: usize) -> io::Result<()> {
    if columns <= COLUMN_LIMIT {
        return Ok(());
    }
    Err(invalid(format!(
        "it makes {columns} columns, over the limit of {COLUMN_LIMIT}; drop some, or gather them \
         in one list column"
    )))
}

/// An error for content that cannot be read any further.
pub(crate) fn invalid(problem: impl ToString) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, without_secrets(&problem.to_string()))
}

/// Fails once the job has stopped, so that blocking work ends early.
pub(crate) fn check_stop(stop: &CancellationToken) -> io::Result<()> {
    if stop.is_cancelled() { Err(io::Error::other("the job has ended")) } else { Ok(()) }
}
