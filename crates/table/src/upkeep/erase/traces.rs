//! Gathers the URLs and bodies of the rows to erase, and finds the other rows that have them too.

use std::collections::{BTreeSet, HashMap, HashSet};

use arrow_array::RecordBatch;
use blobflow_blob::Descriptor;
use blobflow_blob::takedown::{Digest, MOST_COPIES, Takedown};
use futures::{StreamExt, TryStreamExt, stream};
use paimon::DataSplit;

use super::{Columns, rows};
use crate::base::batch_size;
use crate::base::read_error::named;
use crate::{ReadError, TableScan, descriptors};

/// A row to erase.
pub(super) struct Match {
    /// Its position in its batch.
    pub row: usize,
    /// The values that chose it.
    pub values: Vec<Digest>,
    /// What the record calls it. An old version of a key whose current row stays has no name.
    pub ids: Vec<Digest>,
}

pub(super) struct Traces {
    pub takedown: Takedown,
    /// For each URL and body, how many rows that stay may have it.
    tolerated: HashMap<Digest, u64>,
    /// The bodies' stored checksums by their sizes. Only a body that fits these is worth hashing.
    checksums: HashMap<Option<u64>, HashSet<Option<u32>>>,
}

/// The rows that do not match, and have the URL or the bytes of one that does.
#[derive(Clone, Debug, Default)]
pub struct Copies {
    /// How many there are.
    pub rows: u64,
    /// The SHA-256 of those bytes, in hex.
    pub hashes: BTreeSet<String>,
}

impl Traces {
    /// Starts from what `takedown` has, as for rows that have lost their BLOBs already.
    pub fn of(takedown: Takedown) -> Self {
        let traces = takedown.urls.iter().chain(&takedown.bodies);
        let tolerated = traces.map(|(_, trace)| (*trace, MOST_COPIES)).collect();
        Self { takedown, tolerated, checksums: HashMap::new() }
    }

    pub async fn add(
        &mut self,
        scan: &TableScan,
        columns: &Columns,
        rows: &RecordBatch,
        matches: &[Match],
    ) -> Result<(), ReadError> {
        let mut note = |pairs: &mut BTreeSet<_>, found: &Match, trace: Digest| {
            if trace != Digest::EMPTY {
                pairs.extend(found.values.iter().map(|value| (*value, trace)));
                // What an old version shares with its key's current row must stay allowed.
                let most = self.tolerated.entry(trace).or_default();
                *most = if found.ids.is_empty() { *most } else { MOST_COPIES };
            }
        };
        for blob in columns.blobs.iter().filter(|_| !matches.is_empty()) {
            let (urls, mut owners, mut bodies) = (blob.urls_in(rows)?, Vec::new(), Vec::new());
            for found in matches {
                urls[found.row].iter().for_each(|url| note(&mut self.takedown.urls, found, *url));
                if let Some(served) = blob.served_hash(rows, found.row) {
                    note(&mut self.takedown.bodies, found, Digest::of_hex(served));
                }
                let stored = descriptors(named(rows, &blob.name)?, found.row)?;
                bodies.extend(stored.elements().cloned());
                owners.resize(bodies.len(), found);
            }
            for (body, checksum) in
                bodies.iter().zip(rows::checksums_of(scan, bodies.clone()).await?)
            {
                self.checksums.entry(body.length()).or_default().insert(checksum);
            }
            let hashes = rows::hashes_of_whole(scan, bodies).await?;
            for (found, hash) in owners.into_iter().zip(hashes) {
                hash.iter()
                    .for_each(|it| note(&mut self.takedown.bodies, found, Digest::of_body(it)));
            }
        }
        for (found, id) in
            matches.iter().flat_map(|found| found.ids.iter().map(move |id| (found, *id)))
        {
            self.takedown.rows.extend(found.values.iter().map(|value| (*value, id)));
        }
        Ok(())
    }

    pub fn join(&mut self, other: Self) {
        self.takedown.urls.extend(other.takedown.urls);
        self.takedown.bodies.extend(other.takedown.bodies);
        self.takedown.rows.extend(other.takedown.rows);
        for (size, checksums) in other.checksums {
            self.checksums.entry(size).or_default().extend(checksums);
        }
        for (trace, most) in other.tolerated {
            self.tolerated.entry(trace).and_modify(|it| *it = most.max(*it)).or_insert(most);
        }
    }

    /// Looks for the traces in the other rows of `parts`, and drops those of placeholders.
    pub async fn finish(
        self,
        scan: &TableScan,
        parts: &[DataSplit],
    ) -> Result<(Takedown, Copies), ReadError> {
        let (mut copies, mut holders) = (Copies::default(), HashMap::<Digest, u64>::new());
        if !self.tolerated.is_empty() {
            let erased = &self.takedown.rows.iter().map(|(_, row)| *row).collect();
            let columns = &Columns::of(scan);
            let names = || columns.blobs.iter().flat_map(|it| it.sources().chain([&it.name]));
            let mut reads = Vec::new();
            for some in batch_size::handfuls(scan.schema(), parts, |part| [part]) {
                let some = some.iter().map(|part| rows::read(scan, part, names()));
                reads.push(stream::select_all(some.collect::<Result<Vec<_>, _>>()?));
            }
            let mut batches = stream::iter(reads).flatten().boxed();
            while let Some((rows, ids)) = batches.try_next().await? {
                let shared = self.shared(scan, columns, (&rows, &ids), erased, &mut copies).await?;
                copies.rows += shared.iter().map(|it| it.0).collect::<HashSet<_>>().len() as u64;
                shared.iter().for_each(|(_, trace)| *holders.entry(*trace).or_default() += 1);
            }
        }
        let Self { mut takedown, tolerated, .. } = self;
        for pairs in [&mut takedown.urls, &mut takedown.bodies] {
            pairs.retain(|(_, trace)| holders.get(trace) <= tolerated.get(trace));
        }
        Ok((takedown, copies))
    }

    /// Pairs of a row that stays with its BLOB, and a trace that it has.
    async fn shared(
        &self,
        scan: &TableScan,
        columns: &Columns,
        (rows, ids): (&RecordBatch, &[Digest]),
        erased: &HashSet<Digest>,
        copies: &mut Copies,
    ) -> Result<HashSet<(usize, Digest)>, ReadError> {
        let (mut shared, is_trace) =
            (HashSet::new(), |it: &Digest| self.tolerated.contains_key(it));
        for blob in &columns.blobs {
            let (urls, mut hashes) = (blob.urls_in(rows)?, Vec::new());
            let (mut owners, mut bodies) = (Vec::new(), Vec::new());
            for row in (0..rows.num_rows()).filter(|row| !erased.contains(&ids[*row])) {
                let stored = descriptors(named(rows, &blob.name)?, row)?;
                if stored.elements().next().is_none() {
                    continue;
                }
                shared.extend(urls[row].iter().copied().filter(is_trace).map(|url| (row, url)));
                if let Some(served) = blob.served_hash(rows, row) {
                    hashes.push((row, served.to_owned()));
                    continue;
                }
                let fitting =
                    stored.elements().filter(|it| self.checksums.contains_key(&it.length()));
                bodies.extend(fitting.cloned());
                owners.resize(bodies.len(), row);
            }
            let checksums = rows::checksums_of(scan, bodies.clone()).await?;
            let may_be_copy = |((_, body), checksum): &((_, Descriptor), Option<u32>)| {
                let known = &self.checksums[&body.length()];
                checksum.is_none() || known.contains(&None) || known.contains(checksum)
            };
            let candidates = owners.into_iter().zip(bodies).zip(checksums).filter(may_be_copy);
            let (owners, bodies): (Vec<_>, Vec<_>) = candidates.map(|it| it.0).unzip();
            let stored = rows::hashes_of_whole(scan, bodies).await?;
            let stored = owners.into_iter().zip(stored);
            hashes.extend(stored.filter_map(|(row, hash)| Some((row, hex::encode(hash?)))));
            for (row, hash) in hashes.into_iter().filter(|it| is_trace(&Digest::of_hex(&it.1))) {
                shared.insert((row, Digest::of_hex(&hash)));
                copies.hashes.insert(hash);
            }
        }
        Ok(shared)
    }
}
