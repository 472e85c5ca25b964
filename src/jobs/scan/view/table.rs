//! A snapshot of a table.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use arrow_array::cast::AsArray;
use arrow_array::{ArrayRef, RecordBatch};
use arrow_select::filter::filter_record_batch;
use blobflow_blob::{
    Descriptor, Place, PlaceKind, SOURCE_OPTION, TRANSFORM_OPTION, arrays, has_records,
};
use blobflow_runtime::lock;
use blobflow_storage::{Folder, RangeReader};
use blobflow_table::{
    Bookmark, ErasedRows, ReadError, ResolveError, Resolver, SnapshotMark, Table, TableScan, Walk,
    rows_in,
};
use futures::future::OptionFuture;
use futures::{StreamExt, TryStreamExt, stream};

use super::{Batches, BlobColumn, Run, Store, Version, View, Wanted, shuffled, turns_to_read};
use crate::jobs::error::Error;

pub(crate) struct TableView {
    /// It has all columns.
    pub scan: TableScan,
    pub mark: SnapshotMark,
    pub latest: i64,
    /// A tag keeps its own snapshot.
    pub is_tagged: bool,
    pub resolver: Resolver,
    /// As they were when the view was opened.
    pub erased: Arc<ErasedRows>,
    files: Arc<BlobFiles>,
}

/// Numbers the table's own `.blob` files as their descriptors come by.
struct BlobFiles {
    folder: Folder,
    /// The table's location, with a slash.
    prefix: String,
    known: Mutex<KnownFiles>,
}

#[derive(Default)]
struct KnownFiles {
    numbers: HashMap<String, u32>,
    files: Vec<Arc<RangeReader>>,
}

pub(crate) struct TablePass {
    pub walk: Walk,
    scan: TableScan,
    files: Arc<BlobFiles>,
}

impl TableView {
    pub(super) async fn open(
        table: &Table,
        wanted: &Wanted,
        saved: Option<&SnapshotMark>,
    ) -> Result<View, Error> {
        let whole = TableScan::open(table).await?;
        let (own_columns, mut scan) = (whole.schema().fields().len(), whole.with_row_ids());
        let resumed = saved.filter(|saved| saved.id > 0 && !matches!(wanted, Wanted::Tag(_)));
        let history = OptionFuture::from(resumed.map(|saved| scan.check_history(saved)));
        // In a bucket each of these takes several round trips.
        let (latest, erased, history) = tokio::join!(scan.latest(), ErasedRows::of(&scan), history);
        let (latest, erased, _) = (latest?, erased?, history.transpose()?);
        let mark = match (wanted, saved) {
            (Wanted::Tag(name), _) => scan.use_tag(name).await?,
            (_, Some(saved)) => saved.clone(),
            (Wanted::Snapshot(id), _) => scan.mark(*id).await?,
            (Wanted::Latest, _) => latest.clone(),
        };
        if saved.is_some_and(|saved| *saved != mark) {
            return Err(Error::OtherRows);
        }
        let files = Arc::new(BlobFiles {
            folder: table
                .object()
                .cloned()
                .map_or_else(|| Folder::local(table.location()), Folder::in_bucket),
            prefix: format!("{}/", table.location()),
            known: Mutex::default(),
        });
        let blob = |at: usize| {
            let name = scan.schema().field(at).name().clone();
            let option = |prefix| scan.definition().options().get(&format!("{prefix}{name}"));
            let urls =
                option(SOURCE_OPTION).filter(|it| scan.schema().index_of(it).is_ok()).cloned();
            BlobColumn { urls, is_transformed: option(TRANSFORM_OPTION).is_some(), name }
        };
        let identity = match scan.has_primary_key() {
            true => scan.definition().primary_keys().to_vec(),
            false => {
                scan.schema().fields()[own_columns..].iter().map(|it| it.name().clone()).collect()
            }
        };
        Ok(View {
            name: table.name(),
            version: Version::Snapshot(mark.clone()),
            schema: files.locate(&scan, &RecordBatch::new_empty(scan.schema().clone()))?.schema(),
            own_columns,
            blobs: scan.blob_columns().into_iter().map(blob).collect(),
            identity,
            is_remote: table.object().is_some(),
            reads: turns_to_read(table.object().is_some()),
            store: Store::Table(Box::new(Self {
                erased: erased.into(),
                resolver: Resolver::of(scan.table()),
                is_tagged: matches!(wanted, Wanted::Tag(_)),
                latest: latest.id,
                scan,
                mark,
                files,
            })),
        })
    }

    pub(super) fn file(&self, number: u32) -> Arc<RangeReader> {
        lock(&self.files.known).files[number as usize].clone()
    }

    /// These columns, and after them those that tell a row's name and whether it is erased.
    fn project(&self, columns: &[String]) -> Result<TableScan, ReadError> {
        let others = self.erased.columns(&self.scan).chain(self.scan.definition().primary_keys());
        self.scan.project(columns.iter().chain(others).collect::<Vec<_>>())
    }

    pub(super) async fn pass(
        &self,
        columns: &[String],
        from: Bookmark,
    ) -> Result<TablePass, Error> {
        let scan = self.project(columns)?;
        Ok(TablePass {
            walk: Walk::open(&scan, &self.mark, from).await?,
            scan,
            files: self.files.clone(),
        })
    }

    pub(super) async fn parts(
        &self,
        columns: &[String],
    ) -> Result<(Vec<Batches>, Option<u64>), Error> {
        let scan = Arc::new(self.project(columns)?);
        let parts = scan.plan_whole(self.mark.id).await?;
        let rows = rows_in(&parts);
        let read = |part| {
            let (opener, scan, files, erased) =
                (scan.clone(), scan.clone(), self.files.clone(), self.erased.clone());
            let chunks = stream::once(async move { opener.read(&part) }).try_flatten();
            let rows = chunks.map(move |chunk| {
                let (rows, _) = chunk?;
                let shown: Vec<_> = erased.among(&rows)?.into_iter().map(|it| !it).collect();
                files.locate(&scan, &filter_record_batch(&rows, &shown.into())?)
            });
            rows.boxed()
        };
        Ok((shuffled(parts).into_iter().map(read).collect(), Some(rows)))
    }
}

impl TablePass {
    pub(super) async fn next(&mut self) -> Result<Option<Run>, Error> {
        let Some(rows) = self.walk.peek().await? else { return Ok(None) };
        Ok(Some(Run {
            names: self.walk.identify(&rows)?,
            rows: self.files.locate(&self.scan, &rows)?,
        }))
    }
}

impl BlobFiles {
    /// Replaces the descriptors in rows that `scan` has read by places.
    fn locate(&self, scan: &TableScan, rows: &RecordBatch) -> Result<RecordBatch, Error> {
        let (mut fields, mut columns) =
            (rows.schema_ref().fields().to_vec(), rows.columns().to_vec());
        for at in scan.blob_columns() {
            columns[at] = self.places(&columns[at])?;
            let field = fields[at].as_ref().clone().with_nullable(true);
            fields[at] = field.with_data_type(columns[at].data_type().clone()).into();
        }
        Ok(RecordBatch::try_new(arrow_schema::Schema::new(fields).into(), columns)?)
    }

    fn places(&self, column: &ArrayRef) -> Result<ArrayRef, ReadError> {
        let descriptors = arrays::elements(column).as_binary::<i64>();
        let (mut places, mut last) =
            (Place::column(arrow_array::Array::len(descriptors)), ("", None));
        for stored in descriptors {
            let Some(stored) = stored else {
                places.append_null();
                continue;
            };
            let (uri, offset, size) = Descriptor::parts_of(stored).map_err(ResolveError::from)?;
            // An element of a collection shares its record, which only the resolver can check.
            if last.0 != uri && !column.data_type().is_nested() {
                last = (uri, self.number_of(uri));
            }
            let place = match last.1.zip(size) {
                Some((file, size)) => {
                    Place { file, offset, size, kind: PlaceKind::Record, name: &[] }
                }
                None => Place {
                    file: 0,
                    offset,
                    size: size.unwrap_or(0),
                    kind: PlaceKind::Described,
                    name: stored,
                },
            };
            place.append_to(&mut places);
        }
        Ok(arrays::replace_elements(column, Arc::new(places.finish()))?)
    }

    fn number_of(&self, uri: &str) -> Option<u32> {
        let KnownFiles { numbers, files } = &mut *lock(&self.known);
        if let Some(number) = numbers.get(uri) {
            return Some(*number);
        }
        let name = uri.strip_prefix("file:").unwrap_or(uri).strip_prefix(&self.prefix)?;
        if !has_records(uri) || name.split('/').any(|part| matches!(part, "" | "..")) {
            return None;
        }
        files.push(self.folder.range_reader(name).into());
        Some(*numbers.entry(uri.to_owned()).or_insert(files.len() as u32 - 1))
    }
}
