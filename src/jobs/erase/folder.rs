//! Finds the rows to erase in a folder of shards, and records their takedown.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, RecordBatch};
use blobflow_blob::takedown::{
    Digest, ERASED, MOST_COPIES, SoughtValues, Takedown, ValueColumn, ValueKind,
};
use blobflow_blob::{Place, PlaceKind, SideColumn};
use blobflow_columns::column::{self, ColumnError};
use blobflow_columns::secrets::column_without_secrets;
use blobflow_runtime::{CancellationToken, TaskError};
use blobflow_shards::erase::{Doomed, has_drafts};
use blobflow_shards::index::KEY;
use blobflow_shards::{ExportError, takedowns};
use blobflow_storage::Folder;
use futures::{StreamExt, TryStreamExt, stream};
use sha2::{Digest as _, Sha256};
use tokio::task::spawn_blocking;

use super::{Erase, Erasure};
use crate::jobs::error::Error;
use crate::jobs::scan::Dataset;
use crate::jobs::scan::bodies::StoredBlob;
use crate::jobs::scan::view::{Batches, View, Wanted};
use crate::jobs::values::shown;

const HASHED_AT_ONCE: usize = 8;

type OnProgress<'a> = &'a (dyn Fn(u64, u64) + Send + Sync);

/// What tells a row's copies: a URL or the hash of a body, or a stored body's size and CRC.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Trace {
    Digest(Digest),
    Checksum(u64, u32),
}

struct Search {
    view: Arc<View>,
    sought: SoughtValues,
    /// The BLOB column that the values are hashes of.
    hashed: Option<String>,
    takedown: Takedown,
    doomed: BTreeMap<usize, Doomed>,
    /// What the record would get for each trace of the matching rows.
    traces: HashMap<Trace, Digest>,
    done: Erasure,
}

impl Erase {
    pub(super) async fn in_folder(
        &self,
        dataset: &Dataset,
        progress: OnProgress<'_>,
    ) -> Result<Erasure, Error> {
        let (folder, values) =
            (dataset.as_folder().ok_or(Error::OtherRows)?, self.values.read(&self.storage).await?);
        let stop = CancellationToken::new();
        let (_stops_when_dropped, folder) = (stop.clone().drop_guard(), folder.until(&stop));
        let view = View::open(dataset, &Wanted::Latest, None).await?;
        let mut search = Search::new(view, &self.values.column, &values)?;
        if self.lift {
            return self.lift_in(folder, search).await;
        }
        // A job that starts a draft after this has to obey the record, and one that is done shows its shards.
        let (takedown, listed, dry_run) = (search.takedown.clone(), folder.clone(), self.dry_run);
        let record = move || {
            let known = takedowns::read(&listed)?;
            let same = || known.0.values().filter(|it| it.column == takedown.column);
            if !dry_run
                && !takedown.values.iter().all(|value| same().any(|it| it.values.contains(value)))
            {
                takedowns::save(&listed, &takedown)?;
            }
            has_drafts(&listed)
        };
        search.done.has_drafts = spawn_blocking(record).await??;
        search.view = View::open(dataset, &Wanted::Latest, None).await?;
        search.find(progress).await?;
        search.drop_placeholders().await?;

        let Search { view, sought, takedown, doomed, mut done, .. } = search;
        done.unmatched_values = shown(&sought.unmatched());
        done.unmatched = done.unmatched_values.len() as u64;
        done.shards = doomed.values().filter(|it| !it.samples.is_empty()).count() as u64;
        let Some(shards) = view.folder().map(|it| it.shards.clone()).filter(|_| !dry_run) else {
            return Ok(done);
        };
        let (counts, mut count) = tokio::sync::watch::channel((0, 0));
        let erasing = spawn_blocking(move || {
            if !doomed.is_empty() {
                takedowns::save(&folder, &takedown)?;
            }
            shards.erase(&folder, &doomed, &|done, total| _ = counts.send((done, total)))
        });
        while count.changed().await.is_ok() {
            let (done, total) = *count.borrow_and_update();
            progress(done, total);
        }
        done.shards = erasing.await?.map_err(|error| match error {
            TaskError::Failed(cause) => cause.downcast().map_or_else(ExportError::Read, |own| *own),
            other => ExportError::read(other.to_string()),
        })?;
        Ok(done)
    }

    async fn lift_in(
        &self,
        folder: Folder,
        Search { sought, takedown, .. }: Search,
    ) -> Result<Erasure, Error> {
        let dry_run = self.dry_run;
        let lift = move || {
            let lift = takedowns::read(&folder)?.lift(&takedown);
            if !dry_run && !lift.lifts.is_empty() {
                takedowns::save(&folder, &lift)?;
            }
            Ok::<_, ExportError>(lift)
        };
        spawn_blocking(lift)
            .await??
            .lifts
            .values()
            .flatten()
            .for_each(|value| _ = sought.see(*value));
        let unmatched_values = shown(&sought.unmatched());
        let (unmatched, lifted) =
            (unmatched_values.len() as u64, (sought.all().len() - unmatched_values.len()) as u64);
        Ok(Erasure { unmatched, unmatched_values, lifted, ..Erasure::default() })
    }
}

fn text_at<'a>(rows: &'a RecordBatch, name: &str, row: usize) -> Option<&'a str> {
    let texts = rows.column_by_name(name)?.as_string_opt::<i32>()?;
    texts.is_valid(row).then(|| texts.value(row))
}

fn side(blob: &str, side: SideColumn) -> String {
    side.field(blob).name().clone()
}

impl Search {
    fn new(view: Arc<View>, name: &str, values: &[ArrayRef]) -> Result<Self, Error> {
        let mut blobs = view.blobs.iter().map(|blob| &blob.name);
        let hashed = blobs
            .find(|blob| column::is_same(&side(blob, SideColumn::Sha256), name.trim()))
            .cloned();
        let field = match (view.column(name), &hashed) {
            (Ok(name), _) if view.is_blob(&name) => {
                return Err(
                    ColumnError::new(&name, "it holds BLOBs; name an id, a URL or a hash").into()
                );
            }
            (Err(_), Some(blob)) => SideColumn::Sha256.field(blob),
            (name, _) => view.schema.field_with_name(&name?)?.clone(),
        };
        let kind = ValueKind::of(field.name(), view.blobs.iter().flat_map(|blob| &blob.urls));
        // An index masks passwords and signatures, and a later download's URLs have them.
        let masked = values.iter().map(column_without_secrets).collect::<Result<Vec<_>, _>>()?;
        let sought = SoughtValues::new(&field, kind, &masked)?;
        let mut takedown = Takedown::new(sought.column.clone());
        takedown.values.extend(sought.all());
        for (masked, whole) in masked.iter().zip(values).filter(|_| kind == ValueKind::Url) {
            let [mut masked_urls, mut urls] = [Vec::new(), Vec::new()];
            sought.column.visit(masked, |_, url, _| masked_urls.push(url))?;
            sought.column.visit(whole, |_, url, _| urls.push(url))?;
            takedown.urls.extend(masked_urls.into_iter().zip(urls).filter(|it| it.0 != it.1));
        }
        let (doomed, traces, done) = Default::default();
        Ok(Self { view, sought, hashed, takedown, doomed, traces, done })
    }

    /// Each part's rows, with the columns that a search needs.
    fn parts(&self) -> Vec<Batches> {
        let mut names = vec![KEY.to_owned(), self.sought.column.name.clone()];
        for blob in &self.view.blobs {
            names.extend([
                blob.name.clone(),
                side(&blob.name, SideColumn::Error),
                side(&blob.name, SideColumn::Sha256),
            ]);
            names.extend(blob.urls.clone());
        }
        let mut seen = HashSet::new();
        names.retain(|name| self.view.schema.index_of(name).is_ok() && seen.insert(name.clone()));
        let folder = self.view.folder().into_iter();
        folder
            .flat_map(|it| (0..it.shards.parts()).map(|part| it.whole_part(part, &names)))
            .collect()
    }

    fn blobs_of(&self, rows: &RecordBatch, row: usize) -> Vec<StoredBlob> {
        let columns = self.view.blobs.iter().filter_map(|blob| rows.column_by_name(&blob.name));
        columns.flat_map(|column| StoredBlob::all_in(column, row)).collect()
    }

    /// The hash of each BLOB. A damaged one has none, and must not keep its row from going.
    async fn hashes_of(&self, blobs: Vec<StoredBlob>) -> Vec<Result<Digest, Error>> {
        let hash = |(blob, view): (StoredBlob, Arc<View>)| async move {
            let add = |hash: Sha256, chunk| std::future::ready(Ok(hash.chain_update(chunk)));
            Ok(Digest::of_body(
                &view.stream(blob).try_fold(Sha256::new(), add).await?.finalize().into(),
            ))
        };
        stream::iter(blobs)
            .zip(stream::repeat(self.view.clone()))
            .map(hash)
            .buffered(HASHED_AT_ONCE)
            .collect()
            .await
    }

    async fn find(&mut self, progress: OnProgress<'_>) -> Result<(), Error> {
        let parts = self.parts();
        let total = parts.len() as u64;
        for (part, mut batches) in parts.into_iter().enumerate() {
            while let Some(rows) = batches.try_next().await? {
                for (row, values) in self.hits_in(&rows).await? {
                    self.doom(part, &rows, row, &values).await?;
                }
            }
            progress(part as u64 + 1, total);
        }
        Ok(())
    }

    /// The rows that match, each with its values.
    async fn hits_in(&mut self, rows: &RecordBatch) -> Result<BTreeMap<usize, Vec<Digest>>, Error> {
        let mut hits = BTreeMap::<_, Vec<_>>::new();
        let mut look_up = |row, value| {
            self.sought.see(value).then(|| hits.entry(row).or_default().push(value)).is_some()
        };
        let name = &self.sought.column.name;
        if let Some(values) = rows.column_by_name(name) {
            self.sought.column.visit(values, |row, value, _| _ = look_up(row, value))?;
        }
        let Some((blob, column)) =
            self.hashed.as_ref().and_then(|it| Some((it, rows.column_by_name(it)?)))
        else {
            return Ok(hits);
        };
        let unhashed = (0..rows.num_rows()).filter(|row| text_at(rows, name, *row).is_none());
        let (owners, blobs): (Vec<_>, _) = unhashed
            .flat_map(|row| StoredBlob::all_in(column, row).map(move |it| (row, it)))
            .unzip();
        let is_transformed = self.view.blobs.iter().any(|it| it.name == *blob && it.is_transformed);
        for (row, hash) in owners.into_iter().zip(self.hashes_of(blobs).await) {
            self.done.unchecked += u64::from(!look_up(row, hash?) && is_transformed);
        }
        Ok(hits)
    }

    async fn doom(
        &mut self,
        part: usize,
        rows: &RecordBatch,
        row: usize,
        values: &[Digest],
    ) -> Result<(), Error> {
        self.done.rows += 1;
        let (blobs, mut errors) = (
            self.blobs_of(rows, row),
            self.view.blobs.iter().map(|it| side(&it.name, SideColumn::Error)),
        );
        if blobs.is_empty() && errors.all(|name| text_at(rows, &name, row) == Some(ERASED)) {
            return Ok(());
        }
        (self.done.erased, self.done.bytes) = (
            self.done.erased + 1,
            self.done.bytes + blobs.iter().map(StoredBlob::size).sum::<u64>(),
        );
        let (doomed, key) =
            (self.doomed.entry(part).or_default(), text_at(rows, KEY, row).unwrap_or_default());
        (if blobs.is_empty() { &mut doomed.skipped } else { &mut doomed.samples })
            .insert(key.to_owned());
        let [urls, served, checksums] =
            self.traces_in(&rows.slice(row, 1))?.map(|all| all.into_iter().map(|it| it.1));
        let stored = self.hashes_of(blobs).await.into_iter().map(Result::ok);
        let own =
            |trace| if let Trace::Digest(digest) = trace { Some((trace, digest)) } else { None };
        let (urls, mut bodies): (Vec<_>, Vec<_>) =
            (urls.filter_map(own).collect(), served.filter_map(own).collect());
        bodies.extend(checksums.zip(stored).filter_map(|(trace, hash)| Some((trace, hash?))));
        bodies.retain(|it| it.1 != Digest::EMPTY);
        for (pairs, found) in [(&mut self.takedown.urls, urls), (&mut self.takedown.bodies, bodies)]
        {
            pairs.extend(
                found.iter().flat_map(|(_, digest)| values.iter().map(|value| (*value, *digest))),
            );
            self.traces.extend(found);
        }
        Ok(())
    }

    /// Each row's URLs, hashes as served and checksums. An unknown checksum counts as 0.
    fn traces_in(&self, rows: &RecordBatch) -> Result<[Vec<(usize, Trace)>; 3], Error> {
        let [mut urls, mut served, mut checksums] = [(); 3].map(|()| Vec::new());
        for blob in &self.view.blobs {
            if let Some((at, field)) =
                blob.urls.as_ref().and_then(|it| rows.schema_ref().column_with_name(it))
            {
                let visit = |row, url, _: &str| urls.push((row, Trace::Digest(url)));
                ValueColumn::new(field, ValueKind::Url).visit(rows.column(at), visit)?;
            }
            let (hashes, places) = (
                side(&blob.name, SideColumn::Sha256),
                rows.column(rows.schema_ref().index_of(&blob.name)?),
            );
            for row in 0..rows.num_rows() {
                served.extend(
                    text_at(rows, &hashes, row)
                        .map(|hex| (row, Trace::Digest(Digest::of_hex(hex)))),
                );
                let crc = |place: &Place| {
                    if let PlaceKind::Range(Some(crc)) = place.kind { crc } else { 0 }
                };
                checksums.extend(
                    Place::all_in(places, row).map(|it| (row, Trace::Checksum(it.size, crc(&it)))),
                );
            }
        }
        Ok([urls, served, checksums])
    }

    /// Counts the samples that stay and share a trace, and takes what many share out of the record.
    async fn drop_placeholders(&mut self) -> Result<(), Error> {
        let mut holders = HashMap::<Digest, u64>::new();
        for (part, mut batches) in
            self.parts().into_iter().enumerate().filter(|_| !self.traces.is_empty())
        {
            while let Some(rows) = batches.try_next().await? {
                let is_doomed = |row| {
                    self.doomed
                        .get(&part)
                        .zip(text_at(&rows, KEY, row))
                        .is_some_and(|(it, key)| it.samples.contains(key))
                };
                let known = self
                    .traces_in(&rows)?
                    .concat()
                    .into_iter()
                    .filter(|it| !matches!(it.1, Trace::Checksum(_, 0)));
                let shared =
                    known.filter_map(|(row, trace)| Some((row, *self.traces.get(&trace)?)));
                let shared: HashSet<_> = shared
                    .filter(|it| !is_doomed(it.0) && !self.blobs_of(&rows, it.0).is_empty())
                    .collect();
                self.done.copies +=
                    shared.iter().map(|it| it.0).collect::<HashSet<_>>().len() as u64;
                shared.into_iter().for_each(|(_, digest)| *holders.entry(digest).or_default() += 1);
            }
        }
        for pairs in [&mut self.takedown.urls, &mut self.takedown.bodies] {
            pairs.retain(|(_, digest)| holders.get(digest) <= Some(&MOST_COPIES));
        }
        Ok(())
    }
}
