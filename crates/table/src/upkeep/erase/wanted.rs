//! The values that choose the rows to erase.

use std::collections::{HashMap, HashSet};

use arrow_array::{ArrayRef, RecordBatch};
use blobflow_blob::takedown::{Digest, SoughtValues, Takedown, TakedownFiles, ValueKind};
use blobflow_blob::{Descriptor, SideColumn};
use blobflow_columns::column;

use super::Columns;
use super::columns::BlobColumn;
use super::rows::hashes_of;
use crate::base::read_error::named;
use crate::{ReadError, TableScan, descriptors, find_column};

/// For each row that matches, the values that it matches.
pub(super) type Hits = HashMap<Digest, Vec<Digest>>;

pub(super) struct Wanted {
    values: SoughtValues,
    /// The BLOB column that the values are hashes of.
    hashed: Option<BlobColumn>,
    /// Those values that the table's record has.
    recorded: HashSet<Digest>,
    /// The rows that it has for them, each with the last snapshot that holds it unerased. These
    /// may no longer match, since an erased row loses its hash.
    known: HashMap<Digest, (i64, Vec<Digest>)>,
}

impl Wanted {
    pub fn new(scan: &TableScan, name: &str, values: &[ArrayRef]) -> Result<Self, ReadError> {
        let (blobs, hashes) = (Columns::of(scan).blobs, |it: &str| SideColumn::Sha256.field(it));
        let hashed = blobs.iter().find(|blob| column::is_same(hashes(&blob.name).name(), name));
        let field = match (find_column("table", scan.schema(), name), hashed) {
            (Ok(at), _) if scan.blob_columns().contains(&at) => {
                return Err(ReadError::Invalid(format!(
                    "{name:?} is a BLOB column; choose rows by their id, URL or hash"
                )));
            }
            (Err(_), Some(blob)) => hashes(&blob.name),
            (at, _) => scan.schema().field(at?).clone(),
        };
        let kind =
            ValueKind::of(field.name(), blobs.iter().flat_map(|it| &it.urls).map(|it| &it.name));
        let unfit = |error| ReadError::Invalid(format!("cannot look for the values: {error}"));
        let values = SoughtValues::new(&field, kind, values).map_err(unfit)?;
        let (recorded, known) = Default::default();
        Ok(Self { values, hashed: hashed.cloned(), recorded, known })
    }

    /// Adds values of the record, which keeps no text.
    pub fn add(&mut self, values: Vec<Digest>) {
        self.values.add(values);
    }

    /// Takes in what a file of the record says of the values.
    pub fn learn(&mut self, takedown: &Takedown) {
        if takedown.column.name != self.column.name || takedown.is_inferred {
            return;
        }
        self.recorded.extend(takedown.values.iter().filter(|it| self.values.has(it)));
        for (value, row) in takedown.rows.iter().filter(|it| self.values.has(&it.0)) {
            let (last, values) = self.known.entry(*row).or_default();
            *last = takedown.snapshot.max(*last);
            values.push(*value);
        }
    }

    /// The values that the record lacks.
    pub fn unrecorded(&self) -> impl Iterator<Item = Digest> {
        self.values.all().filter(|value| !self.recorded.contains(value))
    }

    /// The file that lifts the values, and the URLs in `found` and in the record that go with them.
    /// Only the values that it lifts count as matched afterwards.
    pub fn lift(&self, record: &TakedownFiles, found: &Takedown) -> Takedown {
        let mut wanted = Takedown::new(self.column.clone());
        wanted.values.extend(self.values.all());
        let urls = record.0.values().chain([found]).filter(|it| it.column.name == self.column.name);
        wanted.urls.extend(urls.flat_map(|it| &it.urls).filter(|it| wanted.values.contains(&it.0)));
        let lift = record.lift(&wanted);
        let lifted: HashSet<_> = lift.lifts.values().flatten().collect();
        self.values.forget_sightings();
        lifted.iter().for_each(|value| _ = self.see(**value));
        wanted.urls.iter().filter(|it| lifted.contains(&it.1)).for_each(|it| _ = self.see(it.0));
        lift
    }

    /// The columns that [`Wanted::add_hits`] reads.
    pub fn reads(&self) -> Vec<&String> {
        match &self.hashed {
            Some(blob) => blob.hashes.iter().chain([&blob.name]).collect(),
            None => vec![&self.column.name],
        }
    }

    /// Adds the rows that match. An ARRAY or MAP does if any of its elements does. Returns how many
    /// rows cannot be checked, because nothing tells the hash of the bytes that were served.
    pub async fn add_hits(
        &self,
        scan: &TableScan,
        (rows, ids): (&RecordBatch, &[Digest]),
        hits: &mut Hits,
    ) -> Result<u64, ReadError> {
        let mut look_up = |row: usize, value| {
            self.see(value).then(|| hits.entry(ids[row]).or_default().push(value)).is_some()
        };
        if let Some(values) = rows.column_by_name(&self.column.name) {
            self.column.visit(values, |row, value, _| _ = look_up(row, value))?;
        }
        let Some(blob) = &self.hashed else { return Ok(0) };
        let (mut owners, mut bodies, mut unchecked) = (Vec::new(), Vec::new(), HashSet::new());
        for row in (0..rows.num_rows()).filter(|row| blob.served_hash(rows, *row).is_none()) {
            bodies.extend(descriptors(named(rows, &blob.name)?, row)?.elements().cloned());
            owners.resize(bodies.len(), row);
        }
        for (row, hash) in owners.into_iter().zip(hashes_of(scan, bodies).await?) {
            if !look_up(row, Digest::of_body(&hash)) && blob.is_transformed {
                unchecked.insert(ids[row]);
            }
        }
        Ok(unchecked.iter().filter(|id| !hits.contains_key(id)).count() as u64)
    }

    /// Looks for the values among bodies that belong to no row.
    pub async fn look_among(
        &self,
        scan: &TableScan,
        bodies: Vec<Descriptor>,
    ) -> Result<(), ReadError> {
        if self.hashed.is_some() {
            hashes_of(scan, bodies).await?.iter().for_each(|it| _ = self.see(Digest::of_body(it)));
        }
        Ok(())
    }

    pub fn known(&self, row: &Digest) -> Option<&(i64, Vec<Digest>)> {
        self.known.get(row)
    }
}

impl std::ops::Deref for Wanted {
    type Target = SoughtValues;

    fn deref(&self) -> &SoughtValues {
        &self.values
    }
}
