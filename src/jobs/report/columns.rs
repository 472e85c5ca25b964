//! Chooses the columns that a report reads, and reads what it shows of one row.

use arrow_array::cast::AsArray;
use arrow_array::types::Int32Type;
use arrow_array::{ArrayRef, RecordBatch};
use arrow_cast::display::array_value_to_string;
use arrow_schema::{ArrowError, Schema};
use blobflow_blob::{BlobValue, ErrorLine, SideColumn, arrays, side_column};
use blobflow_columns::column::{self, ColumnError};

use super::ReportSettings;
use crate::jobs::inspect::failing_hosts::{host_of, links_in, url_of};

const USUAL_CAPTIONS: [&str; 6] = ["caption", "text", "alt_text", "alt", "title", "description"];
/// Longer captions and URLs are cut, which bounds the page's size.
const MOST_LETTERS: usize = 200;

/// The names of a BLOB column and of those that describe it. All but `blob` may be absent.
pub(super) struct Columns {
    pub blob: String,
    pub urls: String,
    pub error: String,
    caption: String,
    served_sides: [String; 2],
}

/// What a row says about one of its bodies.
#[derive(Default)]
pub(super) struct Label {
    /// Without credentials or query, because reports get passed around.
    pub url: String,
    pub caption: String,
    /// The width and height before any resizing, if the row has them.
    pub served_shape: Option<(u32, u32)>,
}

impl Columns {
    /// `blobs` pairs each BLOB column of `schema` with its URL column, or with an empty name.
    pub(super) fn choose(
        schema: &Schema,
        blobs: Vec<(String, String)>,
        settings: &ReportSettings,
    ) -> Result<Self, ColumnError> {
        let wanted = settings.column.as_deref();
        let names: Vec<_> = blobs.iter().map(|(blob, _)| blob.as_str()).collect();
        let problem = format!("it is not among the BLOB columns {names:?}");
        let (blob, urls) = (blobs.into_iter())
            .find(|(blob, _)| wanted.is_none_or(|name| column::is_same(name, blob)))
            .ok_or_else(|| ColumnError::new(wanted.unwrap_or("blob"), problem))?;
        let spelling = |name: &str| column::find(schema, name).map(|(_, it)| it.name().clone());
        let caption = match &settings.caption {
            Some(name) => spelling(name)?,
            None => USUAL_CAPTIONS.iter().find_map(|it| spelling(it).ok()).unwrap_or_default(),
        };
        Ok(Self {
            urls: spelling(&urls).unwrap_or_default(),
            error: SideColumn::Error.field(&blob).name().clone(),
            served_sides: ["original_width", "original_height"]
                .map(|it| side_column::name(&blob, it)),
            caption,
            blob,
        })
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &String> {
        let own = [&self.blob, &self.urls, &self.error, &self.caption];
        own.into_iter().chain(&self.served_sides)
    }

    /// Describes the element at `position` of a row's value, which is 0 for a scalar.
    pub(super) fn label(
        &self,
        rows: &RecordBatch,
        row: usize,
        position: usize,
    ) -> Result<Label, ArrowError> {
        let mut label = Label::default();
        if let Some(urls) = rows.column_by_name(&self.urls)
            && let Some(links) = links_in(&urls.slice(row, 1))?.pop()
            && let Some(url) = element_at(links, position).as_ref().and_then(url_of)
        {
            label.url = shortened(&format!("{}{}", host_of(&url), url.path()));
        }
        if let Some(captions) = rows.column_by_name(&self.caption) {
            label.caption = shortened(&array_value_to_string(captions, row)?);
        }
        let side = |name: &String| side_at(rows.column_by_name(name)?, row, position);
        label.served_shape = side(&self.served_sides[0]).zip(side(&self.served_sides[1]));
        Ok(label)
    }

    /// The position in its collection of a row's `nth` element that did not fail.
    pub(super) fn position_of_file(
        &self,
        rows: &RecordBatch,
        row: usize,
        nth: usize,
    ) -> Result<usize, ArrowError> {
        let Some(urls) = rows.column_by_name(&self.urls) else { return Ok(nth) };
        let Some(mut links) = links_in(&urls.slice(row, 1))?.pop() else { return Ok(nth) };
        let errors = rows.column_by_name(&self.error).map(|it| array_value_to_string(it, row));
        let errors = errors.transpose()?.unwrap_or_default();
        let failed: Vec<_> = ErrorLine::all_in(&errors).map(|line| line.label).collect();
        let mut fetched =
            links.positions_mut().filter(|it| !failed.contains(&it.1.label.as_deref()));
        Ok(fetched.nth(nth).map_or(nth, |(position, _)| position))
    }
}

fn side_at(sides: &ArrayRef, row: usize, position: usize) -> Option<u32> {
    let at = element_at(arrays::positions(sides, row).ok()?, position)?;
    arrays::elements(sides).as_primitive_opt::<Int32Type>()?.value(at).try_into().ok()
}

fn element_at<T>(value: BlobValue<T>, position: usize) -> Option<T> {
    let mut found = None;
    value.filter_map(|at, element| (at == position).then(|| found = Some(element)));
    found
}

fn shortened(text: &str) -> String {
    let ellipsis = text.chars().nth(MOST_LETTERS).map(|_| '…');
    text.chars().take(MOST_LETTERS).chain(ellipsis).collect()
}
