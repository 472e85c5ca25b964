//! Searches snapshots for the matching rows, and reads no file twice that had nothing to erase.

use std::collections::{BTreeMap, HashSet};

use futures::{StreamExt, TryStreamExt, stream};
use paimon::DataSplit;

use super::wanted::Wanted;
use super::{Columns, Matches, Progress, appended, keyed};
use crate::{ReadError, Scan, UPKEEP_TAG, parts};

const SEARCHES_AT_ONCE: usize = 8;

pub(super) struct Search {
    pub wanted: Wanted,
    /// The names of the data files and packs that are known to need no work.
    pub settled: HashSet<String>,
    /// Whether a pack's unused records count.
    purges: bool,
    /// The packs that have needed work.
    suspects: HashSet<String>,
    trusts_new_packs: bool,
    /// [`Matches::unchecked`] of the last search.
    unchecked: u64,
}

/// What one range of rows, or one partition of a primary-key table, holds.
pub(super) struct Finding {
    pub matches: Matches,
    /// Whether its files hold any of the bytes.
    pub has_bytes: bool,
    pub work: Work,
    /// The names of its files and packs that need no work.
    pub settled: Vec<String>,
}

pub(super) enum Work {
    Appended(appended::Rows),
    Keyed(keyed::Files),
}

impl Finding {
    pub fn needs_work(&self) -> bool {
        self.has_bytes || self.matches.erased > 0
    }
}

impl Search {
    pub fn new(wanted: Wanted, purges: bool) -> Self {
        let (settled, suspects) = Default::default();
        Self { wanted, settled, purges, suspects, trusts_new_packs: false, unchecked: 0 }
    }

    /// Gives the findings that have a match or need work.
    pub async fn among(
        &mut self,
        scan: &Scan,
        parts: &[DataSplit],
        progress: Progress<'_>,
    ) -> Result<Vec<Finding>, ReadError> {
        let mut units = units(scan, parts)?;
        let is_new = |part: &DataSplit| {
            part.data_files().iter().any(|file| !self.settled.contains(&file.file_name))
        };
        units.retain(|unit| unit.iter().any(is_new));
        let (total, columns, this) = (units.len() as u64, &Columns::of(scan)?, &*self);
        let search = |mut unit: Vec<DataSplit>| async move {
            match scan.has_primary_key() {
                true => keyed::search(scan, unit, columns, this).await,
                false => appended::search(scan, unit.remove(0), columns, &this.wanted).await,
            }
        };
        let (mut found, mut settled, mut done) = (Vec::new(), Vec::new(), 0);
        let mut unchecked = 0;
        let mut searches = stream::iter(units).map(search).buffered(SEARCHES_AT_ONCE).boxed();
        while let Some(mut finding) = searches.try_next().await? {
            unchecked += finding.matches.unchecked;
            settled.append(&mut finding.settled);
            found.extend((finding.matches.rows > 0 || finding.has_bytes).then_some(finding));
            done += 1;
            progress(done, total);
        }
        drop(searches);
        self.settled.extend(settled);
        self.unchecked = unchecked;
        for finding in &found {
            if let Work::Keyed(files) = &finding.work {
                self.suspects.extend(files.packs.iter().cloned());
            }
        }
        Ok(found)
    }

    /// From now on, an unused record in a job's new pack is taken for one of a new row. Otherwise
    /// a busy job would give every search more to do.
    pub fn trust_new_packs(&mut self, trusts: bool) {
        self.trusts_new_packs = trusts;
    }

    /// Whether an unused record in this pack may hold the bytes.
    pub fn suspects(&self, pack: &str) -> bool {
        let is_old =
            !self.trusts_new_packs || self.suspects.contains(pack) || pack.contains(UPKEEP_TAG);
        self.purges && is_old && !self.settled.contains(pack)
    }

    pub fn total(&self, found: &[Finding]) -> Matches {
        let sum = |of: fn(&Matches) -> u64| found.iter().map(|it| of(&it.matches)).sum();
        Matches {
            rows: sum(|it| it.rows),
            erased: sum(|it| it.erased),
            bytes: sum(|it| it.bytes),
            unmatched: self.wanted.unmatched(),
            unchecked: self.unchecked,
        }
    }
}

/// Groups the parts that must be searched together. A partition's buckets share their packs.
fn units(scan: &Scan, parts: &[DataSplit]) -> Result<Vec<Vec<DataSplit>>, ReadError> {
    if !scan.has_primary_key() {
        return Ok(parts.iter().map(|part| vec![part.clone()]).collect());
    }
    let mut partitions = BTreeMap::<_, Vec<_>>::new();
    for bucket in parts::whole_buckets(parts).map_err(scan.fault())? {
        partitions.entry(bucket.partition().to_serialized_bytes()).or_default().push(bucket);
    }
    Ok(partitions.into_values().collect())
}
