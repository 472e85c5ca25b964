//! Fills the columns that describe a BLOB from its stored bytes.

use arrow_schema::{DataType, Field};
use blobflow_blob::{SideColumn, TRANSFORM_OPTION, side_column};
use blobflow_columns::column::{self, ColumnError};
use blobflow_fetch::{Rejection, Transform, TransformInput, Transformed};
use blobflow_runtime::Setting;
use blobflow_table::{Table, TableScan};
use sha2::{Digest, Sha256};

use super::DEFAULT_MEMORY;
use super::compute::{Answer, Compute, Computed, Outputs, Worker};
use crate::jobs::error::Error;
use crate::jobs::scan::Scan;

const COLUMN: Setting = Setting { method: "column", flag: "column" };

/// Something that the bytes of the BLOB column `NAME` tell.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fact {
    /// `NAME_size`
    Size,
    /// `NAME_sha256`. That is of the bytes as served, so if they were transformed it is `NAME_stored_sha256`.
    Sha256,
    /// An image's `NAME_width`, `NAME_height`, `NAME_original_width`, `NAME_original_height` and `NAME_format`.
    Image,
    /// Those, and `NAME_exif`.
    Exif,
    /// Those, and `NAME_phash`.
    Phash,
}

/// What `blobflow update --details` does: it adds the columns of some [`Fact`]s, and fills their NULLs.
/// A BLOB that is no image keeps NULL in the columns of one.
///
/// ```no_run
/// use blobflow::curate::{Describe, Fact};
/// use blobflow::table::Table;
///
/// # async fn run() -> Result<(), Box<dyn std::error::Error>> {
/// let hashes = Describe::new(Table::new("lake", "images")?, [Fact::Sha256]);
/// println!("hashed {} rows", hashes.run(|_done, _total| {}).await?.rows);
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Describe {
    table: Table,
    facts: Vec<Fact>,
    /// Facts that a row gets only along with another.
    pub(super) in_passing: Vec<Fact>,
    column: Option<String>,
    memory: u64,
}

/// The one BLOB column that a job is about.
pub(super) struct Described {
    pub name: String,
    is_transformed: bool,
}

impl Described {
    pub fn of(table: &TableScan, wanted: Option<&str>) -> Result<Self, Error> {
        let all: Vec<_> =
            table.blob_columns().into_iter().map(|at| table.schema().field(at)).collect();
        let names: Vec<_> = all.iter().map(|field| field.name()).collect();
        let is_wanted =
            |field: &&&Field| wanted.is_none_or(|name| column::is_same(name.trim(), field.name()));
        let [field] = all.iter().filter(is_wanted).collect::<Vec<_>>()[..] else {
            return Err(Error::Invalid(format!(
                "the table's BLOB columns are {names:?}; name one of them in {COLUMN}"
            )));
        };
        if field.data_type().is_nested() {
            return Err(ColumnError::new(
                field.name(),
                "it holds several BLOBs in a row, which have no one hash",
            )
            .into());
        }
        let is_transformed = table
            .definition()
            .options()
            .contains_key(&format!("{TRANSFORM_OPTION}{}", field.name()));
        Ok(Self { name: field.name().clone(), is_transformed })
    }

    pub fn column(&self, fact: &str) -> String {
        side_column::name(&self.name, fact)
    }

    /// What it calls the hash of the stored bytes. An erasure takes `sha256` for that of the served ones.
    pub fn stored_hash(&self) -> &'static str {
        if self.is_transformed { "stored_sha256" } else { "sha256" }
    }
}

impl Describe {
    /// Describes the table's only BLOB column.
    pub fn new(table: Table, facts: impl IntoIterator<Item = Fact>) -> Self {
        Self {
            table,
            facts: facts.into_iter().collect(),
            in_passing: Vec::new(),
            column: None,
            memory: DEFAULT_MEMORY,
        }
    }

    /// Describes this BLOB column.
    pub fn column(self, name: impl Into<String>) -> Self {
        Self { column: Some(name.into()), ..self }
    }

    /// The budget in bytes (512 MiB). A BLOB over a quarter of it is an error.
    pub fn memory(self, memory: u64) -> Self {
        Self { memory, ..self }
    }

    /// Fills the columns. `progress` gets the rows done and an estimate of their total.
    pub async fn run(&self, progress: impl Fn(u64, u64) + Send + Sync) -> Result<Computed, Error> {
        let table = TableScan::open(&self.table).await?;
        let blob = Described::of(&table, self.column.as_deref())?;
        let has = |fact| self.facts.contains(&fact) || self.in_passing.contains(&fact);
        let describer = Describer {
            size: has(Fact::Size),
            sha256: has(Fact::Sha256).then_some(blob.stored_hash()),
            images: [Fact::Image, Fact::Exif, Fact::Phash]
                .into_iter()
                .any(has)
                .then(|| images(has(Fact::Exif), has(Fact::Phash)))
                .transpose()?,
        };
        let spelled = |fact: &str| {
            let (name, schema) = (blob.column(fact), table.schema());
            column::position(schema, &name).map_or(name, |at| schema.field(at).name().clone())
        };
        let columns: Vec<_> =
            describer.columns().iter().map(|field| spelled(field.name())).collect();
        let needed = self.facts.iter().flat_map(|fact| match fact {
            Fact::Size => vec!["size"],
            Fact::Sha256 => vec![blob.stored_hash()],
            Fact::Image => vec!["width"],
            Fact::Exif => vec!["exif"],
            Fact::Phash => vec!["phash", "width"],
        });
        let outputs = Outputs::of_facts(columns.clone(), needed.map(spelled).collect());
        if columns.is_empty() {
            return Ok(Computed { is_finished: true, ..Computed::default() });
        }
        // They are added at once, since each may stay NULL.
        let typed = |(field, name): (Field, &String)| field.with_name(name);
        let fields: Vec<_> = describer.columns().into_iter().zip(&columns).map(typed).collect();
        table.check_editable(Some(&columns))?;
        self.table
            .add_to_schema(blobflow_table::Addition {
                fields: &fields,
                erasable: &columns,
                options: &|_| Vec::new(),
            })
            .await?;
        let rows = Scan::new(self.table.clone())
            .select(columns.iter().chain([&blob.name]))
            .memory(self.memory);
        let own: Vec<_> = (0..columns.len()).collect();
        let worker = Worker::on_thread(move |call| {
            let values = call.without_bytes().and_then(|rows| Ok(rows.project(&own)?));
            values.map_or_else(|error| Answer::Fatal(error.into()), Answer::Values)
        });
        let compute = Compute::of_facts(rows.transform(&blob.name, describer), outputs);
        compute.run_on(worker, &|it| progress(it.written_rows, it.expected_rows)).await
    }
}

#[cfg(feature = "image")]
fn images(exif: bool, phash: bool) -> Result<Box<dyn Transform>, Error> {
    Ok(Box::new(blobflow_image::Images::describing(exif, phash)))
}

#[cfg(not(feature = "image"))]
fn images(_: bool, _: bool) -> Result<Box<dyn Transform>, Error> {
    Err(Error::Invalid("this build has no image support; build it with the feature `image`".into()))
}

struct Describer {
    size: bool,
    /// The name of the fact.
    sha256: Option<&'static str>,
    images: Option<Box<dyn Transform>>,
}

impl Transform for Describer {
    fn recipe(&self) -> String {
        "describe".into()
    }

    fn columns(&self) -> Vec<Field> {
        let size = self.size.then(|| SideColumn::Size.field("").with_name("size"));
        let hash = self.sha256.map(|name| Field::new(name, DataType::Utf8, true));
        size.into_iter().chain(hash).chain(self.images.iter().flat_map(|it| it.columns())).collect()
    }

    fn apply(&self, input: &TransformInput) -> Result<Transformed, Rejection> {
        let mut facts = match self.images.as_ref().map(|images| images.apply(input)) {
            Some(Ok(image)) => image,
            Some(Err(rejection)) if !rejection.is_of_body() => return Err(rejection),
            _ => Transformed::same(),
        };
        if let Some(name) = self.sha256 {
            facts = facts.with(name, format_args!("{:x}", Sha256::digest(input.bytes())));
        }
        Ok(if self.size { facts.with("size", input.bytes().len()) } else { facts })
    }
}
