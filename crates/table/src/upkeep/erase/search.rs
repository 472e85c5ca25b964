//! Searches snapshots for the matching rows, and reads no file twice that had nothing to erase.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::{Arc, Mutex};

use arrow_array::RecordBatch;
use blobflow_blob::Descriptor;
use blobflow_blob::takedown::{Digest, Takedown};
use blobflow_runtime::lock;
use futures::TryStreamExt;
use futures::future::{BoxFuture, try_join_all};
use paimon::DataSplit;

use super::traces::{Match, Traces};
use super::wanted::{Hits, Wanted};
use super::{Columns, Matches, OnProgress, appended, keyed, rows};
use crate::base::names::name_of;
use crate::base::read_error::named;
use crate::base::{batch_size, parts};
use crate::{ReadError, TableScan, UPKEEP_TAG, descriptors};

pub(super) struct Search {
    pub wanted: Wanted,
    /// The names of the data files and packs that are known to need no work.
    pub settled: HashSet<String>,
    /// The packs that have needed work.
    suspects: HashSet<String>,
    /// Whether an unused record in a job's new pack is taken for one of a new row. Otherwise a busy
    /// job would give every search more to do.
    pub trusts_new_packs: bool,
    /// The files that [`Search::survey`] has read, and the records that their rows point to.
    surveyed: HashSet<String>,
    owned: HashSet<Digest>,
    /// By the names of the files that were read.
    sightings: Mutex<HashMap<Vec<String>, Arc<Sighting>>>,
}

/// The rows of some files that have one of the values.
#[derive(Default)]
pub(super) struct Sighting {
    pub hits: Hits,
    pub unchecked: u64,
}

/// What one range of rows, one partition of a primary-key table, or a whole snapshot holds.
pub(super) struct Finding<W = Option<Work>> {
    pub matches: Matches,
    /// Whether its files hold any of the bytes, or what describes them.
    pub has_remains: bool,
    /// What the record lacks.
    pub traces: Traces,
    pub work: W,
    /// The names of its files and packs that need no work.
    pub settled: Vec<String>,
}

pub(super) enum Work {
    Appended(appended::AppendedRows),
    Keyed(keyed::KeyedFiles),
}

impl<W: Default> Finding<W> {
    pub fn new(look: &Look) -> Self {
        let (matches, has_remains, work, settled) = Default::default();
        let traces = Traces::of(Takedown::new(look.search.wanted.column.clone()));
        Self { matches, has_remains, traces, work, settled }
    }
}

/// The search of one snapshot.
pub(super) struct Look<'a> {
    pub search: &'a Search,
    pub scan: &'a TableScan,
    pub columns: Columns,
    snapshot: i64,
    /// Only in the latest snapshot are rows erased and recorded.
    pub is_latest: bool,
}

/// The verdicts on a batch.
pub(super) struct Judged {
    /// The rows that match, and for each whether it is still to be erased.
    pub matches: HashMap<usize, bool>,
    /// False if a row that does not match here would in an older snapshot.
    pub may_settle: bool,
}

impl Look<'_> {
    pub async fn sighting(&self, part: &DataSplit) -> Result<Arc<Sighting>, ReadError> {
        let names: Vec<_> = part.data_files().iter().map(|file| file.file_name.clone()).collect();
        if let Some(known) = lock(&self.search.sightings).get(&names) {
            return Ok(known.clone());
        }
        let (wanted, mut found) = (&self.search.wanted, Sighting::default());
        let mut batches = rows::read(self.scan, part, wanted.reads())?;
        while let Some((rows, ids)) = batches.try_next().await? {
            found.unchecked += wanted.add_hits(self.scan, (&rows, &ids), &mut found.hits).await?;
        }
        Ok(lock(&self.search.sightings).entry(names).or_insert(found.into()).clone())
    }

    /// Whether some snapshot shows whose a pack's record is, while no row matches. The latest
    /// snapshot loses such records too, or the expiry that a purge asks for would orphan them.
    pub fn is_accounted_for(&self, record: &Descriptor) -> bool {
        !self.is_latest && self.search.owned.contains(&place_of(record))
    }

    /// The columns that [`Look::judge`] needs.
    pub fn reads(&self) -> Vec<&String> {
        self.columns
            .changed()
            .chain(self.columns.blobs.iter().flat_map(|it| it.sources()))
            .collect()
    }

    /// A row matches if it is among `hits`, or if the record has it for one of the values. `goes` is
    /// false for a key whose current row stays. `file` is the one that holds these versions of keys.
    pub async fn judge(
        &self,
        (rows, ids): (&RecordBatch, &[Digest]),
        hits: [&Hits; 2],
        (file, goes): (Option<&str>, impl Fn(&Digest) -> bool),
        finding: &mut Finding,
    ) -> Result<Judged, ReadError> {
        let (wanted, mut to_record) = (&self.search.wanted, Vec::new());
        let mut judged = Judged { matches: HashMap::new(), may_settle: true };
        for (row, id) in ids.iter().enumerate() {
            let mut values: Vec<_> = hits.iter().filter_map(|it| it.get(id)).flatten().collect();
            let known = wanted.known(id);
            if values.is_empty() && known.is_none() {
                continue;
            }
            let says_erased = self.columns.says_erased(rows, row);
            // Snapshots that jobs commit between the search and the rewrite hold that file too.
            let version = file.map(|file| id.within(file));
            let is_recorded = version.is_some_and(|it| wanted.known(&it).is_some());
            let applies =
                |(last, _): &&(i64, _)| says_erased || is_recorded || self.snapshot <= *last;
            values.extend(known.filter(applies).into_iter().flat_map(|it| &it.1));
            values.retain(|value| wanted.see(**value));
            if values.is_empty() {
                judged.may_settle = false;
                continue;
            }
            let has_remains = self.columns.has_remains(rows, row);
            let needs_work = has_remains || !says_erased;
            finding.has_remains |= has_remains;
            judged.matches.insert(row, needs_work);
            if self.is_latest && (needs_work || (known.is_none() && goes(id))) {
                let values = values.into_iter().copied().collect();
                let ids = [*id].into_iter().chain(version).filter(|_| goes(id)).collect();
                to_record.push(Match { row, values, ids });
            }
        }
        finding.traces.add(self.scan, &self.columns, rows, &to_record).await?;
        Ok(judged)
    }
}

impl Search {
    pub fn new(wanted: Wanted) -> Self {
        let (settled, suspects, surveyed, owned, sightings) = Default::default();
        Self { wanted, settled, suspects, trusts_new_packs: false, surveyed, owned, sightings }
    }

    fn look<'a>(&'a self, scan: &'a TableScan, snapshot: i64, is_latest: bool) -> Look<'a> {
        Look { search: self, scan, columns: Columns::of(scan), snapshot, is_latest }
    }

    /// Takes it that no row in this file has one of the values.
    pub fn pass_over(&mut self, file: &str) {
        self.settled.insert(file.to_owned());
        lock(&self.sightings).insert(vec![file.to_owned()], Arc::default());
    }

    /// Searches the `parts` of a snapshot.
    pub fn among<'a>(
        &'a mut self,
        scan: &'a TableScan,
        (snapshot, is_latest): (i64, bool),
        parts: &'a [DataSplit],
        progress: OnProgress<'a>,
    ) -> BoxFuture<'a, Result<Finding<Vec<Work>>, ReadError>> {
        Box::pin(async move {
            let mut units = units(scan, parts)?;
            let is_new = |part: &DataSplit| {
                part.data_files().iter().any(|file| !self.settled.contains(&file.file_name))
            };
            units.retain(|unit| unit.iter().any(is_new));
            let (total, look) = (units.len() as u64, &self.look(scan, snapshot, is_latest));
            let search = |unit: &Vec<DataSplit>| {
                let mut unit = unit.clone();
                async move {
                    match scan.has_primary_key() {
                        true => keyed::search(look, unit).await,
                        false => appended::search(look, unit.remove(0)).await,
                    }
                }
            };
            let (mut all, mut done) = (Finding::<Vec<_>>::new(look), 0);
            for some in batch_size::handfuls(scan.schema(), &units, |unit| unit) {
                let searches: Vec<_> = some.iter().map(search).collect();
                for found in try_join_all(searches).await? {
                    all.matches.add(&found.matches);
                    all.has_remains |= found.has_remains;
                    all.traces.join(found.traces);
                    all.work.extend(found.work);
                    all.settled.extend(found.settled);
                }
                done += some.len() as u64;
                progress(done, total);
            }
            self.settled.extend(all.settled.drain(..));
            for work in &all.work {
                if let Work::Keyed(files) = work {
                    self.suspects.extend(files.packs.iter().cloned());
                    files.names().for_each(|name| _ = self.settled.remove(name));
                }
            }
            Ok(all)
        })
    }

    /// Whether a version in a primary-key table's `parts` has one of the values. Until one has, it
    /// notes the records that they point to.
    pub async fn survey(
        &mut self,
        scan: &TableScan,
        parts: &[DataSplit],
    ) -> Result<bool, ReadError> {
        let blobs: Vec<_> = Columns::of(scan).blobs.into_iter().map(|it| it.name).collect();
        for part in parts {
            for file in part.data_files() {
                let (name, part) = (&file.file_name, keyed::alone(scan, part, file)?);
                if self.settled.contains(name) || self.surveyed.contains(name) {
                    continue;
                }
                if !self.look(scan, 0, false).sighting(&part).await?.hits.is_empty() {
                    (self.surveyed, self.owned) = Default::default();
                    return Ok(true);
                }
                let mut batches = rows::read(scan, &part, &blobs)?;
                while let Some((rows, _)) = batches.try_next().await? {
                    for blob in &blobs {
                        let blob = named(&rows, blob)?;
                        for row in 0..rows.num_rows() {
                            self.owned.extend(descriptors(blob, row)?.elements().map(place_of));
                        }
                    }
                }
                self.surveyed.insert(name.clone());
            }
        }
        Ok(false)
    }

    /// Whether an unused record in this pack may hold the bytes.
    pub fn suspects(&self, pack: &str) -> bool {
        let is_old =
            !self.trusts_new_packs || self.suspects.contains(pack) || pack.contains(UPKEEP_TAG);
        is_old && !self.settled.contains(pack)
    }
}

fn place_of(record: &Descriptor) -> Digest {
    Digest(record.offset().into()).within(name_of(record.uri()))
}

/// Groups the parts that must be searched together. A partition's buckets share their packs.
fn units(scan: &TableScan, parts: &[DataSplit]) -> Result<Vec<Vec<DataSplit>>, ReadError> {
    if !scan.has_primary_key() {
        return Ok(parts.iter().map(|part| vec![part.clone()]).collect());
    }
    let mut partitions = BTreeMap::<_, Vec<_>>::new();
    for bucket in parts::whole_buckets(parts).map_err(scan.fault())? {
        partitions.entry(bucket.partition().to_serialized_bytes()).or_default().push(bucket);
    }
    Ok(partitions.into_values().collect())
}
