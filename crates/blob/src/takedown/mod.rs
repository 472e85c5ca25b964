//! What a dataset has taken down, so that no job stores or publishes it again.
//!
//! The record is a folder of files that never change, so that writers need no lock, and a listing
//! shows whether it has grown. Each file is a [`Takedown`]. [`Takedowns`] is their sum. They hold
//! only hashes, and no value or URL.

mod digest;
mod file;
mod sought;

use std::collections::{BTreeSet, HashMap, HashSet};

use arrow_array::RecordBatch;
use arrow_schema::ArrowError;
use blobflow_columns::column;

pub use self::digest::{Digest, ValueColumn, ValueKind, trim_invisible};
pub use self::file::{DamagedTakedown, Takedown, TakedownFiles};
pub use self::sought::SoughtValues;

/// The text in the error column of a BLOB that was taken down.
pub const ERASED: &str = "erased: taken down";

/// A URL or body that more other rows than this have is a placeholder, such as a host's "image
/// removed". It is not recorded, so that it does not take rows down that nobody named.
pub const MOST_COPIES: u64 = 2;

/// The values, URLs, bodies and rows that are taken down.
#[derive(Clone, Debug, Default)]
pub struct Takedowns {
    files: BTreeSet<String>,
    values: Vec<(ValueColumn, HashSet<Digest>)>,
    /// The column of URLs of an inferred takedown.
    inferred: Option<ValueColumn>,
    urls: HashSet<Digest>,
    bodies: HashSet<Digest>,
    /// For each row, the last snapshot that is known to hold it as it was before.
    rows: HashMap<Digest, i64>,
}

impl From<TakedownFiles> for Takedowns {
    fn from(files: TakedownFiles) -> Self {
        let mut all = Self::default();
        for (name, takedown) in files.0 {
            let Takedown { column, snapshot, is_inferred, values, urls, bodies, rows, .. } =
                takedown;
            all.files.insert(name);
            all.urls.extend(urls.into_iter().map(|(_, url)| url));
            all.bodies.extend(bodies.into_iter().map(|(_, body)| body));
            for (_, row) in rows {
                let last = all.rows.entry(row).or_default();
                *last = snapshot.max(*last);
            }
            // Nobody named its values, so other rows that have them stay.
            if is_inferred {
                all.inferred = (!values.is_empty()).then_some(column).or(all.inferred);
                continue;
            }
            match column.kind {
                ValueKind::Url => all.urls.extend(&values),
                ValueKind::Sha256 => all.bodies.extend(&values),
                ValueKind::Plain => {}
            }
            match all.values.iter_mut().find(|(known, _)| *known == column) {
                Some((_, known)) => known.extend(values),
                None if values.is_empty() => {}
                None => all.values.push((column, values.into_iter().collect())),
            }
        }
        all
    }
}

impl Takedowns {
    /// These and those of another dataset, whose rows are not these.
    #[must_use]
    pub fn and_values_of(mut self, other: &Self) -> Self {
        self.files.extend(other.files.iter().cloned());
        self.values.extend(other.values.iter().cloned());
        self.urls.extend(&other.urls);
        self.bodies.extend(&other.bodies);
        self
    }

    /// Whether nothing is taken down.
    pub fn is_empty(&self) -> bool {
        self.values.is_empty() && self.inferred.is_none()
    }

    /// The names of the files that it was read from.
    pub fn files(&self) -> &BTreeSet<String> {
        &self.files
    }

    /// Whether this URL is taken down, in any of its spellings.
    pub fn has_url(&self, url: &str) -> bool {
        !self.urls.is_empty() && self.urls.contains(&Digest::of_url(url))
    }

    /// Whether any body is taken down. If not, no body needs to be hashed.
    pub fn has_bodies(&self) -> bool {
        !self.bodies.is_empty()
    }

    /// Whether the bytes with this SHA-256 are taken down, be they as served or as stored.
    pub fn has_body(&self, sha256: &[u8; 32]) -> bool {
        self.bodies.contains(&Digest::of_body(sha256))
    }

    /// Whether a row that was read from `snapshot` has been erased since.
    pub fn has_row(&self, row: Digest, snapshot: i64) -> bool {
        self.rows.get(&row).is_some_and(|last| snapshot <= *last)
    }

    /// The names of the columns whose values were erased.
    pub fn columns(&self) -> impl Iterator<Item = &String> {
        self.values.iter().map(|(column, _)| &column.name)
    }

    /// For each row, whether it has an erased value in one of those [columns](Self::columns). The
    /// batch need not have them all.
    pub fn erased_rows(&self, rows: &RecordBatch) -> Result<Vec<bool>, ArrowError> {
        rows_with(self.values.iter().map(|(column, values)| (column, values)), rows)
    }

    /// The same for rows that [`Takedowns::has_row`] cannot be asked about. If the record was
    /// inferred, their URLs must tell.
    pub fn erased_nameless_rows(&self, rows: &RecordBatch) -> Result<Vec<bool>, ArrowError> {
        let named = self.values.iter().map(|(column, values)| (column, values));
        rows_with(named.chain(self.inferred.iter().map(|column| (column, &self.urls))), rows)
    }
}

fn rows_with<'a>(
    values: impl Iterator<Item = (&'a ValueColumn, &'a HashSet<Digest>)>,
    rows: &RecordBatch,
) -> Result<Vec<bool>, ArrowError> {
    let mut found = vec![false; rows.num_rows()];
    for (column, values) in values {
        let Some(at) = column::position(rows.schema_ref(), &column.name) else { continue };
        column.visit(rows.column(at), |row, value, _| found[row] |= values.contains(&value))?;
    }
    Ok(found)
}

/// A dataset that records its takedowns, such as a table.
#[async_trait::async_trait]
pub trait TakedownRecord: Send + Sync + 'static {
    /// Its takedowns, if there are any besides those that are `known`.
    async fn newer_than(
        &self,
        known: &Takedowns,
    ) -> Result<Option<Takedowns>, Box<dyn std::error::Error + Send + Sync>>;

    /// Notes that samples of it are written to `location`, which a takedown cannot reach.
    async fn note_export(&self, _location: &str) {}
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow_array::{ArrayRef, Int64Array, StringArray};
    use arrow_schema::{DataType, Field};
    use sha2::{Digest as _, Sha256};

    use super::*;

    fn texts(values: &[&str]) -> ArrayRef {
        Arc::new(StringArray::from(values.to_vec()))
    }

    fn takedown(name: &str, kind: ValueKind, values: ArrayRef) -> Takedown {
        let column = ValueColumn::new(&Field::new(name, values.data_type().clone(), true), kind);
        let mut takedown = Takedown::new(column.clone());
        column.visit(&values, |_, value, _| _ = takedown.values.insert(value)).unwrap();
        takedown
    }

    fn read(files: &[(String, Vec<u8>)]) -> TakedownFiles {
        TakedownFiles::decode(files.iter().cloned()).unwrap()
    }

    #[test]
    fn equal_urls_match_and_others_do_not() {
        let urls = texts(&["http://a.test/~x/é.jpg?q=a%2fb", "zip://a#one"]);
        let all = Takedowns::from(read(&[takedown("url", ValueKind::Url, urls).encode()]));
        for same in [
            " \u{feff}HTTP://A.test:80/%7Ex/./%c3%a9.jpg?q=a%2Fb#top\n",
            "http://me:secret@a.test/~x/é.jpg?q=a%2fb",
            "zip://a#one ",
        ] {
            assert!(all.has_url(same), "{same}");
        }
        for other in ["http://a.test/~x/é.jpg?q=a/b", "http://a.test/~X/é.jpg?q=a%2fb", "zip://a"]
        {
            assert!(!all.has_url(other), "{other}");
        }
        assert!(!all.has_bodies() && !all.is_empty() && Takedowns::default().is_empty());
    }

    #[test]
    fn values_compare_in_the_tables_type_and_a_hash_names_a_body() {
        let hash = Sha256::digest("body");
        let all = Takedowns::from(read(&[
            takedown("id", ValueKind::Plain, Arc::new(Int64Array::from(vec![7]))).encode(),
            takedown("b_sha256", ValueKind::Sha256, texts(&[&format!("{hash:X}")])).encode(),
        ]));
        assert!(all.has_body(&hash.into()) && !all.has_body(&[0; 32]));
        let ids = texts(&[" 007", "8", "seven"]);
        for ids in [arrow_cast::cast(&texts(&["7", "8", "x"]), &DataType::Int32).unwrap(), ids] {
            let rows = RecordBatch::try_from_iter([("ID", ids)]).unwrap();
            assert_eq!(all.erased_rows(&rows).unwrap(), [true, false, false]);
        }
    }

    #[test]
    fn an_inferred_url_hides_only_a_row_that_has_no_name() {
        let mut inferred = takedown("url", ValueKind::Url, texts(&["gone"]));
        (inferred.is_inferred, inferred.urls) =
            (true, [(Digest::of_url("gone"), Digest::of_url("gone"))].into());
        let all = Takedowns::from(read(&[inferred.encode()]));
        let rows = RecordBatch::try_from_iter([("url", texts(&["gone", "other"]))]).unwrap();
        assert_eq!(all.erased_rows(&rows).unwrap(), [false, false]);
        assert_eq!(all.erased_nameless_rows(&rows).unwrap(), [true, false]);
    }

    #[test]
    fn a_lift_frees_only_what_it_saw_and_what_no_other_value_holds() {
        let [one, two] = ["1", "2"].map(|id| takedown("id", ValueKind::Plain, texts(&[id])));
        let (own, shared) = (Digest::of_url("own"), Digest::of_url("shared"));
        let mut both = takedown("id", ValueKind::Plain, texts(&["1", "2"]));
        let [first, second] = [&one, &two].map(|it| *it.values.first().unwrap());
        both.urls.extend([(first, own), (first, shared), (second, shared)]);
        let mut files = vec![both.encode()];
        let lifts = [&one, &two].map(|it| read(&files).lift(it).encode());
        let urls = |files: &[_]| {
            let all = Takedowns::from(read(files));
            (all.has_url("own"), all.has_url("shared"), all.is_empty())
        };
        files.push(lifts[0].clone());
        assert_eq!(urls(&files), (false, true, false));
        files.push(lifts[1].clone());
        assert_eq!(urls(&files), (false, false, true));
        files.push(both.encode());
        assert_eq!(urls(&files), (true, true, false));

        files[0].1[30] ^= 1;
        assert!(TakedownFiles::decode(files).is_err());
    }
}
