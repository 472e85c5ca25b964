//! Which columns a retry reads, and which of their NULLs it fetches again.

use std::sync::atomic::AtomicI64;

use arrow_schema::{Field, Schema};
use blobflow_blob::{HASH_OPTION, Layout, SOURCE_OPTION, SideColumn, TRANSFORM_OPTION, arrays};
use blobflow_columns::column::{self, ColumnError};
use blobflow_fetch::{ColumnReader, ColumnTransform, Fetcher, Reason};
use blobflow_table::{ReadError, Scan};

use super::{Retry, RetryError};
use crate::sink::check_recipe;

/// A BLOB column to fill. The numbers are column indexes in the plan's scan.
pub(super) struct Target {
    pub name: String,
    pub reader: ColumnReader,
    pub blob: usize,
    pub source: usize,
    pub hashes: Option<usize>,
    /// The side columns, such as `NAME_error`, that the table has.
    pub sides: Vec<(SideColumn, usize)>,
    /// The transform, and the indexes of the columns that it fills.
    pub transform: Option<(ColumnTransform, Vec<usize>)>,
}

impl Target {
    pub fn side(&self, wanted: SideColumn) -> Option<usize> {
        self.sides.iter().find(|it| it.0 == wanted).map(|it| it.1)
    }
}

pub(super) struct Plan {
    pub table: paimon::Table,
    /// The rewritten columns come first.
    pub scan: Scan,
    /// How many columns a patch rewrites: the partition columns, and each target's side and
    /// transform columns. In a primary-key table it rewrites them all.
    pub rewritten: usize,
    /// The snapshot whose NULLs are retried. The sink sets it for each attempt, before any read.
    pub snapshot: AtomicI64,
    pub targets: Vec<Target>,
    pub fetcher: Fetcher,
    reasons: Vec<Reason>,
}

impl Plan {
    pub(super) async fn new(retry: Retry) -> Result<Self, RetryError> {
        let whole = Scan::open(&retry.table).await?;
        let (definition, schema) = (whole.definition(), whole.schema());
        if whole.has_primary_key() {
            super::keyed::check_table(definition)?;
        }
        blobflow_table::options::check_writable(definition).map_err(ReadError::Invalid)?;
        let pairs = sources(&retry, &whole)?;
        let mut names = definition.partition_keys().to_vec();
        let transform_of = |blob: &str| {
            let given = retry.transforms.iter().rfind(|it| column::is_same(&it.0, blob));
            let recipe = definition.options().get(&format!("{TRANSFORM_OPTION}{blob}"));
            given.map(|it| it.1.clone()).or_else(|| (retry.rebuild)(recipe?))
        };
        for (blob, _) in &pairs {
            check_recipe(definition, blob, transform_of(blob).as_ref())?;
            let field = column::find(schema, blob)?.1;
            names.extend(side_columns(schema, field).into_iter().map(|it| it.1));
            for own in transform_of(blob).iter().flat_map(|it| it.fields(field)) {
                names.push(spelled(schema, own.name())?);
            }
        }
        if whole.has_primary_key() {
            names = schema.fields().iter().map(|field| field.name().clone()).collect();
        }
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
            let sides = side_columns(schema, to)
                .into_iter()
                .map(|(side, name)| (side, place(&name)))
                .collect();
            let mut transform = None;
            if let Some(given) = transform_of(name) {
                let own = given.fields(to).into_iter().map(|it| it.name().clone());
                let all = own.chain(given.reads()).map(|name| Ok(place(&spelled(schema, &name)?)));
                let mut places = all.collect::<Result<Vec<_>, ColumnError>>()?;
                places.truncate(given.columns().len());
                transform = Some((given, places));
            }
            targets.push(Target {
                name: name.clone(),
                reader,
                blob: place(name),
                source: place(source),
                hashes: hashes.map(|column| place(&column)),
                sides,
                transform,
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
            // This run may lack the rule that caused the NULL, and must not bypass it unasked.
            Some(Reason::Refused | Reason::OptedOut | Reason::RobotsTxt) => false,
            Some(Reason::RobotsUnreachable) => self.fetcher.obeys_robots_txt(),
            Some(reason) if reason.is_filter() => false,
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
            "it does not record where its BLOBs came from; name the URL and BLOB columns in `Retry::fetch`",
        ));
    }
    Ok(pairs)
}

fn spelled(schema: &Schema, name: &str) -> Result<String, ColumnError> {
    let lacking =
        || ColumnError::new(name, format!("the table lacks it, and has {}", column::names(schema)));
    Ok(schema.field(column::position(schema, name).ok_or_else(lacking)?).name().clone())
}

/// The columns beside `blob` that the table has, in a type that the sink would fill.
fn side_columns(schema: &Schema, blob: &Field) -> Vec<(SideColumn, String)> {
    let is_scalar = arrays::shape(blob).0 == Layout::Scalar;
    let all = [SideColumn::Error, SideColumn::Size, SideColumn::ContentType, SideColumn::Sha256];
    let found = all.into_iter().take(if is_scalar { 4 } else { 2 }).filter_map(|side| {
        let wanted = side.field(blob.name());
        let found = schema.field(column::position(schema, wanted.name())?);
        let fits = if wanted.data_type().is_integer() {
            found.data_type().is_integer()
        } else {
            found.data_type().is_string()
        };
        fits.then(|| (side, found.name().clone()))
    });
    found.collect()
}
