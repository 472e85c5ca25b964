//! One BLOB column: where its bytes come from, what they must pass, and what stands beside them.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{ArrayRef, RecordBatch};
use arrow_schema::{DataType, Field, Schema};
use blobflow_blob::{BlobValue, Layout, SideColumn, arrays};
use blobflow_columns::batch::cast_strictly;
use blobflow_columns::column::{self, ColumnError};
use blobflow_columns::url_source::position_of;

use super::attachment;
use super::facts::{Detail, Facts};
use super::reader::ColumnReader;
use crate::base::Reason;
use crate::queue::{Element, Guards, Location};
use crate::setting::VERIFY_HASH;
use crate::transform::{ColumnTransform, parse_column};

/// How one BLOB column is filled. It finds the columns that it reads by name.
#[derive(Clone)]
pub struct FetchedColumn {
    /// Its name, and after [`FetchedColumn::fit`] its shape.
    pub field: Field,
    /// The column of its URLs or descriptors. If the rows have only attachments, it is theirs.
    pub source: String,
    /// The column of attachments that come before the URLs.
    attachments: Option<String>,
    /// Whether `source` holds the bytes themselves.
    pub is_inline: bool,
    /// The columns of expected hashes. A row's first that is not blank counts.
    pub hashes: Vec<String>,
    /// What each body passes through.
    pub transform: Option<ColumnTransform>,
    /// Whether only the dataset asks for it, so that an input may lack its source.
    pub(super) is_optional: bool,
    pub(super) details: Vec<Detail>,
    pub(super) obeys_robots_txt: bool,
    pub(super) guards: Arc<Guards>,
}

impl FetchedColumn {
    pub(super) fn new(source: &str, name: &str, is_inline: bool) -> Self {
        let (hashes, transform, is_optional, details, obeys_robots_txt, guards) =
            Default::default();
        let (field, source) = (Field::new(name, DataType::LargeBinary, true), source.to_owned());
        Self {
            field,
            source,
            attachments: None,
            is_inline,
            hashes,
            transform,
            is_optional,
            details,
            obeys_robots_txt,
            guards,
        }
    }

    /// A column whose bytes are stored already, and only pass through `transform`.
    pub fn stored(field: &Field, transform: ColumnTransform) -> Self {
        let column = Self::new(field.name(), field.name(), true);
        let details = vec![Detail::Size];
        Self { field: field.clone(), transform: Some(transform), details, ..column }
    }

    /// The BLOB column's name.
    pub fn name(&self) -> &str {
        self.field.name()
    }

    /// Checks the column against the columns of its rows, and takes their spelling. Its shape is
    /// that of the `stored` column, or else that of its source.
    pub fn fit(&mut self, input: &Schema, stored: Option<&Field>) -> Result<(), ColumnError> {
        let attached = column::position(input, attachment::field(&self.source).name());
        let urls = position_of(input, &self.source);
        let source =
            input.field(urls.or(attached).ok_or_else(|| column::lacking(input, &self.source))?);
        let like_source =
            Field::new(self.name(), arrays::with_elements(source, DataType::LargeBinary), true);
        self.field = stored.cloned().unwrap_or(like_source);
        self.source.clone_from(source.name());
        self.reader(source)?;
        // Rows from a checkpoint or an index have the URLs under the name of their column.
        let known = self.attachments.as_ref().and_then(|name| column::position(input, name));
        let attached = urls.and(attached.or(known)).map(|at| input.field(at));
        attached.map(|field| self.reader(field)).transpose()?;
        self.attachments = attached.map(|field| field.name().clone());
        if !self.hashes.is_empty() && self.layout() != Layout::Scalar {
            return Err(ColumnError::new(self.name(), "one hash cannot verify a collection"));
        }
        let found = self.hashes.iter().filter_map(|name| column::find(input, name).ok());
        let found: Vec<_> = found.map(|(_, field)| field.name().clone()).collect();
        if let ([name, ..], []) = (&self.hashes[..], &found[..]) {
            let problem = format!(
                "`{}` is checked against it, and the input has only {}; name another in \
                 {VERIFY_HASH}, or '' for none",
                self.name(),
                column::names(input)
            );
            return Err(ColumnError::new(name, problem));
        }
        self.hashes = found;
        self.reads().iter().try_for_each(|name| column::find(input, name).map(drop))
    }

    /// Also fills each detail whose column `is_wanted`.
    pub fn add_details(&mut self, is_wanted: impl Fn(&Field) -> bool) {
        let wanted = Detail::ALL.into_iter().filter(|it| is_wanted(&it.side().field(self.name())));
        let wanted: Vec<_> = wanted.filter(|detail| !self.details.contains(detail)).collect();
        self.details.extend(wanted);
    }

    /// Whether its values are scalars, arrays or maps.
    pub fn layout(&self) -> Layout {
        arrays::shape(&self.field).0
    }

    /// The columns of the row that decide its value: the source first.
    pub fn reads(&self) -> Vec<String> {
        let own = [&self.source].into_iter().chain(&self.attachments).chain(&self.hashes).cloned();
        own.chain(self.transform.iter().flat_map(|transform| transform.reads())).collect()
    }

    fn reader(&self, source: &Field) -> Result<ColumnReader, ColumnError> {
        ColumnReader::new(source, &self.field, self.is_inline)
            .map_err(ColumnError::at(source.name()))
    }

    /// Each row's URLs or bytes, with nothing asked of them.
    pub fn locations(&self, rows: &RecordBatch) -> Result<Vec<BlobValue<Element>>, ColumnError> {
        let read = |name: &str| {
            let (at, source) = column::find(rows.schema_ref(), name)?;
            self.reader(source)?.read(rows.column(at)).map_err(ColumnError::at(source.name()))
        };
        let (mut values, takedowns) = (read(&self.source)?, self.guards.takedowns());
        let is_taken_down = |element: &Element| match (&takedowns, &element.location) {
            (Some(takedowns), Location::Url(url)) => takedowns.has_url(url),
            _ => false,
        };
        let attached = self.attachments.as_deref().map(read).transpose()?.unwrap_or_default();
        for (value, attached) in values.iter_mut().zip(attached) {
            // Such a URL stays, and is refused as any other is.
            if !matches!(attached, BlobValue::Null) && !value.elements().any(is_taken_down) {
                *value = attached;
            }
        }
        Ok(values)
    }

    /// What to fetch for each row, with its hash, its transform and any takedown of the row.
    pub fn elements(&self, rows: &RecordBatch) -> Result<Vec<BlobValue<Element>>, ColumnError> {
        let mut values = self.locations(rows)?;
        for name in &self.hashes {
            let hashes = rows.column(column::find(rows.schema_ref(), name)?.0);
            let hashes = cast_strictly(hashes, &DataType::Utf8).map_err(ColumnError::at(name))?;
            for (value, hash) in values.iter_mut().zip(hashes.as_string::<i32>()) {
                value.elements_mut().for_each(|element| element.expect_digest(hash));
            }
        }
        if let Some(transform) = &self.transform {
            let call = transform.calls(rows)?;
            for (row, value) in values.iter_mut().enumerate() {
                for (position, element) in value.positions_mut() {
                    element.transform = Some(call(row, position).into());
                }
            }
        }
        if let Some(takedowns) = self.guards.takedowns() {
            let erased = takedowns.erased_rows(rows).map_err(ColumnError::at(self.name()))?;
            for (value, is_erased) in values.iter_mut().zip(erased) {
                value.elements_mut().for_each(|element| element.is_erased = Some(is_erased));
            }
        }
        Ok(values)
    }

    fn sides(&self) -> impl Iterator<Item = SideColumn> {
        let can_fail = !self.is_inline || self.transform.is_some();
        let details = self.details.iter().map(|detail| detail.side());
        let details =
            details.filter(|side| *side == SideColumn::Size || self.layout() == Layout::Scalar);
        can_fail.then_some(SideColumn::Error).into_iter().chain(details)
    }

    pub(super) fn fills(&self, wanted: SideColumn) -> bool {
        self.sides().any(|side| side == wanted)
    }

    /// The column that says why a value is NULL. A table need not have it.
    pub fn error_field(&self) -> Field {
        SideColumn::Error.field(self.name())
    }

    /// The columns beside it: the error column, the details, and then its transform's.
    pub fn beside(&self) -> Vec<Field> {
        let sides = self.sides().map(|side| side.field(self.name()));
        sides.chain(self.transform.iter().flat_map(|it| it.fields(&self.field))).collect()
    }

    /// Some rows' values in the `nth` column [beside](Self::beside) it, as text.
    pub fn texts<'a>(
        &self,
        nth: usize,
        rows: impl Iterator<Item = &'a Facts>,
    ) -> Vec<BlobValue<String>> {
        if let Some(side) = self.sides().nth(nth) {
            return rows.map(|facts| facts.side(side)).collect();
        }
        let mut own = self.transform.iter().flat_map(|transform| transform.columns());
        let name =
            own.nth(nth - self.sides().count()).map(|it| it.name().clone()).unwrap_or_default();
        rows.map(|facts| facts.transform_value(&name)).collect()
    }

    /// All the columns [beside](Self::beside) it, for some rows.
    pub fn describe(&self, rows: &[Facts]) -> Result<Vec<(Field, ArrayRef)>, ColumnError> {
        let column = |(nth, field): (usize, Field)| {
            parse_column(&self.texts(nth, rows.iter()), &field).map(|values| (field, values))
        };
        self.beside().into_iter().enumerate().map(column).collect()
    }

    /// Whether another try may fill an element that is NULL for the reason with this code.
    pub fn may_retry(&self, code: Option<&str>) -> bool {
        match Reason::ALL.iter().find(|reason| Some(reason.as_str()) == code) {
            // This run may lack the rule that caused the NULL, and must not bypass it unasked.
            Some(Reason::Refused | Reason::OptedOut | Reason::RobotsTxt) => false,
            Some(Reason::RobotsUnreachable) => self.obeys_robots_txt,
            Some(Reason::HashMismatch) => !self.hashes.is_empty(),
            reason => !reason.is_some_and(|reason| reason.is_filter()),
        }
    }
}
