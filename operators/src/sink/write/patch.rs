//! New files that lie over rows which an append table has already.
//!
//! Paimon reads each plain column of a row range from the newest file that has it, and each BLOB
//! from the newest file that holds no placeholder for the row.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use arrow_array::RecordBatch;
use blobflow_runtime::{TaskContext, TaskError};
use futures::TryStreamExt;
use paimon::spec::DataFileMeta;
use paimon::{CommitMessage, DataSplit};
use tokio::sync::{mpsc, oneshot};

use super::early_sync::EarlySync;
use super::finish::blob_meta;
use super::output::{Unsealed, sync};
use super::segment::{ColumnFiles, FileRules, Payload};
use super::upload::Uploader;
use crate::blob::{BlobValue, Descriptor};
use crate::fetch::Staged;
use crate::fetch::rows::Body;
use crate::lookup::Resolver;
use crate::sink::SinkError;
use crate::table::Table;

/// An element of a value that replaces a row's old one.
pub(crate) enum Piece {
    Fetched(Body),
    /// A collection is one record, so its good elements move along with the new ones.
    Kept(Descriptor),
}

/// What the detail columns say about a value.
pub(crate) struct Details {
    pub size: Option<u64>,
    pub content_type: Option<Box<str>>,
    pub sha256: Option<String>,
}

/// Starts patches for one table.
pub(crate) struct Patcher {
    address: Table,
    table: paimon::Table,
    rules: Arc<FileRules>,
}

impl Patcher {
    pub(crate) fn new(
        address: &Table,
        table: &paimon::Table,
        file_tag: &str,
        context: &TaskContext,
    ) -> Arc<Self> {
        let options = table.schema().core_options();
        let rules = Arc::new(FileRules {
            context: context.clone(),
            table_folder: address.location().into(),
            uploader: Uploader::of(address, context),
            early_sync: EarlySync::default(),
            prefix: format!("{}{file_tag}", options.data_file_prefix()),
            packs: false,
            target_size: options.blob_target_file_size().cast_unsigned(),
            wants_sha256: false,
            wants_content_type: true,
            wants_descriptors: false,
        });
        // A plain file must cover exactly the rows of the one below it.
        let never = ["target-file-size", "target-file-row-num"]
            .map(|option| (option.to_owned(), i64::MAX.to_string()));
        let mut options = HashMap::from(never);
        options.insert("data-file.prefix".to_owned(), rules.prefix.clone());
        Arc::new(Self { address: address.clone(), table: table.copy_with_options(options), rules })
    }

    /// Starts a patch over the rows of `base`, a plain file of `part`.
    pub(crate) fn over(self: &Arc<Self>, part: &DataSplit, base: &DataFileMeta) -> Patch {
        let template = DataFileMeta {
            // The commit replaces 0 by its snapshot's id.
            min_sequence_number: 0,
            max_sequence_number: 0,
            column_max_sequence_numbers: None,
            schema_id: self.table.schema().id(),
            creation_time: Some(SystemTime::now().into()),
            file_source: Some(0),
            external_path: None,
            ..base.clone()
        };
        let partition = part.partition().to_serialized_bytes();
        Patch {
            patcher: self.clone(),
            folder: part.bucket_path().into(),
            message: CommitMessage::new(partition, part.bucket(), Vec::new()),
            template,
            files: Vec::new(),
        }
    }
}

/// Its files are deleted unless it is kept.
pub(crate) struct Patch {
    patcher: Arc<Patcher>,
    folder: PathBuf,
    template: DataFileMeta,
    message: CommitMessage,
    files: Vec<Unsealed>,
}

impl Patch {
    /// Gives some rows of a BLOB column new values, and every other row a placeholder. Where no
    /// older file `lies_below`, they get NULL, because other engines refuse a placeholder over nothing.
    pub(crate) async fn put_blobs(
        &mut self,
        column: &str,
        values: BTreeMap<usize, BlobValue<Piece>>,
        lies_below: bool,
    ) -> Result<Vec<(usize, Details)>, TaskError> {
        let mut copies = Vec::new();
        let mut to_payload = |piece| match piece {
            Piece::Fetched(body) => Payload::Ready(body),
            Piece::Kept(descriptor) => {
                let ((chunks, arriving), (end, ending)) = (mpsc::channel(2), oneshot::channel());
                copies.push((descriptor, chunks, end));
                Payload::Streamed(arriving, ending)
            }
        };
        let mut values: BTreeMap<_, _> =
            values.into_iter().map(|(row, value)| (row, value.map(&mut to_payload))).collect();
        let Patcher { table, rules, .. } = &*self.patcher;
        let (context, rows) = (rules.context.clone(), self.template.row_count as usize);
        let mut files = ColumnFiles::in_folder(rules, self.folder.clone());
        let append = rules.context.blocking(move || {
            let (mut all, mut spent) = (Vec::new(), Vec::new());
            for row in 0..rows {
                let (is_new, value) = match values.remove(&row) {
                    Some(value) => (true, value),
                    None if lies_below => (false, BlobValue::Placeholder),
                    None => (false, BlobValue::Null),
                };
                let written = files.append(value, &mut spent)?;
                let written = written.filter(|_| !context.token().is_cancelled());
                let written = written.ok_or(TaskError::Cancelled)?;
                if is_new {
                    let (size, sha256) = (written.size, written.sha256.map(|it| hex::encode(*it)));
                    all.push((row, Details { size, content_type: written.content_type, sha256 }));
                }
            }
            let closed = files.close()?;
            spent.into_iter().try_for_each(Staged::release)?;
            Ok::<_, TaskError>((closed, all))
        });
        let resolver = Resolver::of(table);
        let copy = async {
            for (descriptor, chunks, end) in copies {
                let mut bytes = resolver.stream(&descriptor).await?;
                while let Some(chunk) = bytes.try_next().await? {
                    if chunks.send(chunk).await.is_err() {
                        // The appender failed, and its error is the cause.
                        return Ok(());
                    }
                }
                let _ = end.send(None);
            }
            Ok::<_, TaskError>(())
        };
        let (appended, copied) = tokio::join!(append, copy);
        copied?;
        let (closed, details) = appended??;
        let mut first_row_id = self.template.first_row_id;
        for mut file in closed {
            let meta = DataFileMeta { first_row_id, ..blob_meta(&file, column, &self.template) };
            first_row_id = first_row_id.map(|id| id + meta.row_count);
            self.message.new_files.push(meta);
            file.name.uploaded().await.map_err(SinkError::output(&self.folder))?;
            self.files.push(file.name);
        }
        Ok(details)
    }

    /// Replaces plain columns in every row. `rows` holds the partition columns too.
    pub(crate) async fn put_columns(&mut self, rows: &RecordBatch) -> Result<(), TaskError> {
        let Patcher { address, table, rules } = &*self.patcher;
        let write = async {
            let mut writer = table.new_write_builder().new_write()?;
            let names = rows.schema_ref().fields().iter().map(|field| field.name().clone());
            writer.with_write_type(names.collect())?.write_arrow_batch(rows).await?;
            writer.prepare_commit().await
        };
        let messages = write.await.map_err(address.fault("write rows to"))?;
        for file in messages.into_iter().flat_map(|message| message.new_files) {
            let paths = file.collect_files(&self.folder.to_string_lossy());
            for path in paths {
                let file = Unsealed::new(path.into(), rules.uploader.as_ref());
                self.files.push(file.map_err(SinkError::output(&self.folder))?);
            }
            if file.row_count != self.template.row_count {
                let reason = "the table's options split rows over several files";
                return Err(SinkError::refused(reason).into());
            }
            let first_row_id = self.template.first_row_id;
            self.message.new_files.insert(0, DataFileMeta { first_row_id, ..file });
        }
        Ok(())
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.files.is_empty()
    }

    pub(crate) async fn sync(&self) -> Result<(), TaskError> {
        if self.patcher.rules.uploader.is_some() {
            return Ok(());
        }
        let paths = self.files.iter().map(Unsealed::path).chain([self.folder.as_path()]);
        let paths: Vec<_> = paths.map(Path::to_owned).collect();
        let work = move || paths.iter().try_for_each(|it| sync(it).map_err(SinkError::output(it)));
        self.patcher.rules.context.blocking(work).await??;
        Ok(self.patcher.rules.early_sync.confirm().await?)
    }

    pub(crate) fn keep(self) -> CommitMessage {
        self.files.into_iter().for_each(Unsealed::keep);
        self.message
    }
}
