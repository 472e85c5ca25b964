//! Which columns a retry reads, and which of their NULLs it wants.

use std::sync::atomic::AtomicI64;

use arrow_schema::{DataType, Schema};

use super::{Retry, RetryError};
use crate::blob::Layout;
use crate::column::{self, ColumnError};
use crate::fetch::rows::ColumnReader;
use crate::fetch::{Fetcher, Reason};
use crate::lookup::ReadError;
use crate::lookup::scan::Scan;
use crate::sink::{HASH_OPTION, SOURCE_OPTION};

/// A BLOB column to fill. Numbers are places in the plan's scan.
pub(super) struct Target {
    pub name: String,
    pub reader: ColumnReader,
    pub blob: usize,
    pub source: usize,
    pub hashes: Option<usize>,
    pub error: Option<usize>,
    pub size: Option<usize>,
    pub content_type: Option<usize>,
    pub sha256: Option<usize>,
}

pub(super) struct Plan {
    pub table: paimon::Table,
    /// The rewritten columns come first.
    pub scan: Scan,
    /// How many columns a patch rewrites: the partition's and the targets' notes.
    pub rewritten: usize,
    /// The snapshot whose NULLs are retried. The sink sets it for each attempt, before any read.
    pub snapshot: AtomicI64,
    pub targets: Vec<Target>,
    pub fetcher: Fetcher,
    reasons: Vec<Reason>,
}

const NOTES: [&str; 4] = ["error", "size", "content_type", "sha256"];

impl Plan {
    pub(super) async fn new(retry: Retry) -> Result<Self, RetryError> {
        let whole = Scan::open(&retry.table).await?;
        let (definition, schema) = (whole.definition(), whole.schema());
        if whole.has_primary_key() {
            return Err(RetryError::Unsupported(
                "it has a primary key; ingest the failed rows again, which replaces them",
            ));
        }
        let pairs = sources(&retry, &whole)?;
        let mut names = definition.partition_keys().to_vec();
        let notes = pairs.iter().flat_map(|(blob, _)| NOTES.map(|note| format!("{blob}_{note}")));
        names.extend(notes.filter(|name| is_note(schema, name)));
        let rewritten = names.len();
        let mut place = |name: &str| match names.iter().position(|known| known == name) {
            Some(at) => at,
            None => {
                names.push(name.to_owned());
                names.len() - 1
            }
        };

        let mut hashes = Vec::new();
        for (target, column) in &retry.hashes {
            let target = match (target, &pairs[..]) {
                (Some(target), _) => spelled(schema, target)?,
                (None, [(only, _)]) => only.clone(),
                _ => return Err(ColumnError::new(column, "name its BLOB column too").into()),
            };
            if !pairs.iter().any(|(blob, _)| *blob == target) {
                return Err(ColumnError::new(&target, "it is not being retried").into());
            }
            hashes.push((target, column));
        }
        let mut targets = Vec::new();
        for (name, source) in &pairs {
            let (from, to) = (column::find(schema, source)?.1, column::find(schema, name)?.1);
            let reader = ColumnReader::new(from, to, false).map_err(ColumnError::at(source))?;
            let given = hashes.iter().find(|(target, _)| target == name).map(|it| it.1);
            let hashes = given.or(definition.options().get(&format!("{HASH_OPTION}{name}")));
            let hashes = hashes.map(|column| spelled(schema, column)).transpose()?;
            let is_scalar = reader.layout() == Layout::Scalar;
            if hashes.is_some() && !is_scalar {
                return Err(ColumnError::new(name, "only a scalar BLOB has a hash").into());
            }
            let [error, size, content_type, sha256] = NOTES
                .map(|note| format!("{name}_{note}"))
                .map(|note| is_note(schema, &note).then(|| place(&note)));
            targets.push(Target {
                name: name.clone(),
                reader,
                blob: place(name),
                source: place(source),
                hashes: hashes.map(|column| place(&column)),
                error,
                size,
                content_type: content_type.filter(|_| is_scalar),
                sha256: sha256.filter(|_| is_scalar),
            });
        }
        let (scan, snapshot) = (whole.project(&names)?, AtomicI64::new(0));
        let table = retry.table.with_schema(definition.clone()).map_err(ReadError::from)?;
        let (fetcher, reasons) = (retry.fetcher.with_rules(definition.options())?, retry.reasons);
        Ok(Self { table, scan, rewritten, snapshot, targets, fetcher, reasons })
    }

    /// Whether to fetch an element that is NULL for the reason with this code.
    pub(super) fn wants(&self, target: &Target, code: Option<&str>) -> bool {
        let reason = Reason::ALL.iter().find(|reason| Some(reason.as_str()) == code);
        match reason {
            _ if !self.reasons.is_empty() => reason.is_some_and(|it| self.reasons.contains(it)),
            // The flag that set the rule may be missing now, and the rule must not lapse unasked.
            Some(Reason::Refused | Reason::OptedOut | Reason::RobotsTxt) => false,
            Some(Reason::RobotsUnreachable) => self.fetcher.obeys_robots_txt(),
            Some(Reason::HashMismatch) => target.hashes.is_some(),
            _ => true,
        }
    }
}

/// Pairs of a BLOB column and its URL column, as the table spells them.
fn sources(retry: &Retry, whole: &Scan) -> Result<Vec<(String, String)>, RetryError> {
    let (definition, schema) = (whole.definition(), whole.schema());
    let references = definition.core_options().blob_descriptor_fields();
    let blobs = whole.blob_columns().into_iter().map(|at| schema.field(at).name());
    let blobs: Vec<_> = blobs.filter(|name| !references.contains(*name)).collect();
    let mut pairs: Vec<(String, String)> = Vec::new();
    for (target, source) in &retry.sources {
        let target = spelled(schema, target)?;
        if !blobs.contains(&&target) {
            return Err(ColumnError::new(&target, "it stores no BLOBs").into());
        }
        if pairs.iter().any(|(taken, _)| *taken == target) {
            return Err(ColumnError::new(&target, "two inputs would fill it").into());
        }
        pairs.push((target, spelled(schema, source)?));
    }
    for blob in blobs.into_iter().filter(|_| retry.sources.is_empty()) {
        if let Some(source) = definition.options().get(&format!("{SOURCE_OPTION}{blob}")) {
            pairs.push((blob.clone(), spelled(schema, source)?));
        }
    }
    if pairs.is_empty() {
        return Err(RetryError::Unsupported(
            "it does not record where its BLOBs came from; pass --fetch URL_COLUMN:BLOB_COLUMN",
        ));
    }
    Ok(pairs)
}

fn spelled(schema: &Schema, name: &str) -> Result<String, ColumnError> {
    let lacking =
        || ColumnError::new(name, format!("the table lacks it, and has {}", column::names(schema)));
    Ok(schema.field(column::position(schema, name).ok_or_else(lacking)?).name().clone())
}

/// Whether the table has this column, in a type that the sink would fill.
fn is_note(schema: &Schema, name: &str) -> bool {
    let wanted = |found: &DataType| match name.ends_with("_size") {
        true => found.is_integer(),
        false => found.is_string(),
    };
    schema.field_with_name(name).is_ok_and(|field| wanted(field.data_type()))
}
