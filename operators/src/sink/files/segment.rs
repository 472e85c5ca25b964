//! One segment: its rows, and its BLOB files. Writing those blocks.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use blobflow_blob::{BlobError, BlobFileWriter, BlobValue, Descriptor, Record};
use blobflow_columns::pending::RowId;
use blobflow_fetch::{Body, Content, Facts, OWN_FILE_SIZE, SPILL_HEADER, Staged};
use blobflow_runtime::TaskContext;
use blobflow_storage::{OutputFile, Outputs, Unsealed};
use blobflow_table::Table;
use blobflow_table::files::{PACK, SIDECAR};
use paimon::spec::DataFileMeta;
use sha2::{Digest, Sha256};

use crate::sink::base::error::SinkError;
use crate::sink::destination::lifecycle::WriteTarget;
use crate::sink::destination::partition::Partition;

/// What is known about one value once it is written.
#[derive(Default)]
pub struct Written {
    /// What the columns beside the BLOB say of it.
    pub facts: Facts,
    /// Where each element was written. Only a primary-key table and `on_written` need this.
    pub descriptors: Option<Box<BlobValue<Descriptor>>>,
}

pub(crate) struct ClosedFile {
    pub name: Unsealed,
    pub size: u64,
    pub rows: usize,
}

/// Identifies a row and its partition while the row is fetched and written.
pub(crate) struct Ticket {
    pub id: RowId,
    pub partition: Arc<Partition>,
    /// The bytes of memory that the row's columns take, without its attachments.
    pub weight: u64,
    /// Those of its attachments, which are let go once they are written.
    pub attached_weight: u64,
}

pub(crate) struct WrittenRow {
    pub ticket: Ticket,
    pub values: Vec<Written>,
}

/// A closed segment, whose Parquet file is still to be written.
pub(crate) struct ClosedSegment {
    pub target: WriteTarget,
    pub partition: Arc<Partition>,
    pub rows: Vec<WrittenRow>,
    pub files: Vec<Vec<ClosedFile>>,
    /// Packs of the same commit to which its rows point, besides their own.
    pub other_packs: BTreeSet<PathBuf>,
}

pub(crate) fn blob_meta(file: &ClosedFile, column: &str, parquet: &DataFileMeta) -> DataFileMeta {
    DataFileMeta {
        file_name: file.name.path().file_name().unwrap_or_default().to_string_lossy().into_owned(),
        file_size: file.size.cast_signed(),
        row_count: file.rows as i64,
        // The `paimon` crate cannot make empty statistics, so borrow the empty key statistics.
        value_stats: parquet.key_stats.clone(),
        value_stats_cols: Some(Vec::new()),
        write_cols: Some(vec![column.to_owned()]),
        extra_files: Vec::new(),
        embedded_index: None,
        ..parquet.clone()
    }
}

/// What all of a task's segments have in common.
pub(crate) struct FileRules {
    pub address: Table,
    pub table: paimon::Table,
    pub context: TaskContext,
    pub outputs: Arc<Outputs>,
    pub prefix: String,
    /// Set for a primary-key table, which writes `.managed.blob` files with a record per element.
    pub managed_blobs: bool,
    pub target_size: u64,
    pub wants_sha256: bool,
    pub wants_descriptors: bool,
}

impl FileRules {
    /// Rules that record each value's size, and the descriptors that a primary-key table stores.
    pub(crate) fn new(
        address: &Table,
        table: &paimon::Table,
        file_tag: &str,
        context: &TaskContext,
    ) -> Self {
        let (options, bucket) =
            (table.schema().core_options(), address.object().map(|it| it.bucket.clone()));
        let has_key = !table.schema().primary_keys().is_empty();
        Self {
            address: address.clone(),
            table: table.clone(),
            context: context.clone(),
            outputs: Outputs::new(address.location(), bucket, context),
            prefix: format!("{}{file_tag}", options.data_file_prefix()),
            managed_blobs: has_key,
            target_size: options.blob_target_file_size().cast_unsigned(),
            wants_sha256: false,
            wants_descriptors: has_key,
        }
    }

    /// `partition` is a path below the table's folder.
    pub(crate) fn folder(&self, partition: &str, bucket: i32) -> PathBuf {
        self.outputs.root().join(format!("{partition}bucket-{bucket}"))
    }

    /// Takes ownership of what the `paimon` crate wrote for `file`.
    pub(crate) fn claim(
        &self,
        file: &DataFileMeta,
        folder: &Path,
    ) -> Result<Vec<Unsealed>, SinkError> {
        let paths = file.collect_files(&folder.to_string_lossy());
        paths.into_iter().map(|path| Ok(self.outputs.claim(path.into())?)).collect()
    }

    /// Writes the encoded list of the `packs` to which the rows of `file` point.
    pub(crate) async fn add_sidecar(
        &self,
        file: &mut DataFileMeta,
        folder: &Path,
        packs: &[u8],
    ) -> Result<Unsealed, SinkError> {
        let name = file.extra_files.push_mut(format!("{}{SIDECAR}", file.file_name));
        Ok(self.outputs.write(folder.join(name), packs.to_vec()).await?)
    }
}

enum AppendError {
    /// The fetch of a streamed body ended early. That fetch reports the cause.
    Abandoned,
    Blob(BlobError),
}

impl From<BlobError> for AppendError {
    fn from(error: BlobError) -> Self {
        Self::Blob(error)
    }
}

/// One column's files in one segment.
pub(crate) struct ColumnFiles {
    rules: Arc<FileRules>,
    folder: PathBuf,
    open: Option<BlobFileWriter<OutputFile>>,
    closed: Vec<ClosedFile>,
}

impl ColumnFiles {
    pub(crate) fn new(rules: &Arc<FileRules>, partition: &str) -> Self {
        Self::in_folder(rules, rules.folder(partition, 0))
    }

    pub(crate) fn in_folder(rules: &Arc<FileRules>, folder: PathBuf) -> Self {
        Self { folder, rules: rules.clone(), open: None, closed: Vec::new() }
    }

    /// Appends one value. Its staged bodies go to `spent`, to be released after the next flush.
    /// Returns `None` if a streamed body was abandoned.
    pub(crate) fn append(
        &mut self,
        value: BlobValue<Body>,
        spent: &mut Vec<Staged>,
    ) -> Result<Option<Written>, SinkError> {
        let mut written = Written { facts: Facts::of(&value), descriptors: None };
        // The file's own ranges give the size, which covers streamed bodies too.
        written.facts.size = None;
        let descriptors = if self.rules.managed_blobs {
            self.append_elements(value, &mut written, spent)
        } else {
            self.append_record(value, &mut written, spent)
        };
        match descriptors {
            Ok(descriptors) => {
                written.descriptors = self.rules.wants_descriptors.then(|| descriptors.into())
            }
            Err(AppendError::Abandoned) => return Ok(None),
            Err(AppendError::Blob(error)) => return Err(SinkError::output(&self.folder)(error)),
        }
        Ok(Some(written))
    }

    fn append_elements(
        &mut self,
        value: BlobValue<Body>,
        written: &mut Written,
        spent: &mut Vec<Staged>,
    ) -> Result<BlobValue<Descriptor>, AppendError> {
        let mut failure = None;
        let descriptors = value.filter_map(|_, body| {
            let one = failure
                .is_none()
                .then(|| self.append_record(BlobValue::Scalar(body), written, spent))?;
            one.map_err(|error| failure = Some(error)).ok()?.elements().next().cloned()
        });
        failure.map_or(Ok(descriptors), Err)
    }

    fn append_record(
        &mut self,
        value: BlobValue<Body>,
        written: &mut Written,
        spent: &mut Vec<Staged>,
    ) -> Result<BlobValue<Descriptor>, AppendError> {
        let adopted = self.adopt(&value)?;
        let file = match self.open.take() {
            Some(file) => file,
            None => {
                let output = OutputFile::create(self.new_path(), &self.rules.outputs);
                BlobFileWriter::new(output.map_err(BlobError::from)?)
            }
        };
        let (file, rules) = (self.open.insert(file), &self.rules);
        let ranges = file
            .append_with(value, |body, record| put(body, record, adopted, rules, written, spent))?;
        let path = file.output().name.path();
        let descriptors = ranges.filter_map(|_, range| {
            *written.facts.size.get_or_insert(0) += range.end - range.start;
            let length = Some(range.end - range.start);
            rules
                .wants_descriptors
                .then(|| Descriptor::new(path.to_string_lossy(), range.start, length))
        });
        if adopted || file.size() >= rules.target_size {
            self.roll()?;
        }
        Ok(descriptors)
    }

    /// Makes a huge spill file the start of a new BLOB file, to save a copy. Returns whether it did.
    fn adopt(&mut self, value: &BlobValue<Body>) -> Result<bool, BlobError> {
        if let BlobValue::Scalar(Body::Staged(staged)) = value
            && let Content::Spilled { path: spill, .. } = staged.content()
            && staged.len() >= OWN_FILE_SIZE
            && let Some(output) = OutputFile::adopt(
                spill,
                SPILL_HEADER + staged.len(),
                self.new_path(),
                &self.rules.outputs,
            )
        {
            self.roll()?;
            self.open = Some(BlobFileWriter::new(output));
            return Ok(true);
        }
        Ok(false)
    }

    fn new_path(&self) -> PathBuf {
        let suffix = if self.rules.managed_blobs { PACK } else { ".blob" };
        self.folder.join(format!("{}{}{suffix}", self.rules.prefix, uuid::Uuid::new_v4().simple()))
    }

    fn roll(&mut self) -> Result<(), BlobError> {
        if let Some(file) = self.open.take() {
            let rows = file.rows();
            self.rules.context.fail_point("output.footer")?;
            let (name, size) = file.finish()?.close()?;
            self.closed.push(ClosedFile { name, size, rows });
        }
        Ok(())
    }

    pub(crate) fn flush(&mut self) -> Result<(), SinkError> {
        self.open
            .as_mut()
            .map_or(Ok(()), BlobFileWriter::flush)
            .map_err(SinkError::output(&self.folder))
    }

    /// Closes the file handle until the next append.
    pub(crate) fn park(&mut self) -> Result<(), SinkError> {
        self.flush()?;
        self.open.iter_mut().for_each(|file| file.output().park());
        Ok(())
    }

    pub(crate) fn close(mut self) -> Result<Vec<ClosedFile>, SinkError> {
        self.roll().map_err(SinkError::output(&self.folder))?;
        Ok(self.closed)
    }
}

/// Writes one body into `record`. Returns false if the element is NULL.
fn put(
    body: Body,
    record: &mut Record<OutputFile>,
    adopted: bool,
    rules: &FileRules,
    written: &mut Written,
    spent: &mut Vec<Staged>,
) -> Result<bool, AppendError> {
    Ok(match body {
        Body::Null(_) => false,
        Body::Inline(bytes) => {
            written.facts.sha256 =
                rules.wants_sha256.then(|| Box::new(Sha256::digest(&bytes).into()));
            record.put(bytes).map(|()| true)?
        }
        Body::Staged(staged) => {
            let length = staged.len();
            match staged.content() {
                Content::Memory(chunks) => {
                    chunks.iter().try_for_each(|it| record.put(it.clone()))?
                }
                Content::Spilled { crc, .. } if adopted => record.adopt(length, crc),
                Content::Spilled { path, crc } => record.copy_hashed(length, crc, |output| {
                    rules.context.fail_point("stage.read")?;
                    output.copy_from(path, SPILL_HEADER, length)
                })?,
            }
            spent.push(staged);
            true
        }
        Body::Streamed(mut chunks, ending) => {
            while let Some(chunk) = chunks.blocking_recv() {
                record.put(chunk)?;
            }
            let failure = ending.blocking_recv().map_err(|_| AppendError::Abandoned)?;
            failure.map(|failure| written.facts.failures.push(failure)).is_none()
        }
    })
}
