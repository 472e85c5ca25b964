//! Learns one schema from the first lists.

use std::collections::{BTreeSet, HashSet, VecDeque};
use std::path::PathBuf;
use std::sync::Arc;

use arrow_schema::{DataType, Field, Schema, SchemaRef};
use blobflow_columns::url_source::UrlSource;
use blobflow_fetch::attachment;

use crate::choosing::ListSettings;
use crate::error::check_width;
use crate::finding::Listing;
use crate::formats::{Format, List, find, merge, of_files, text_field, tidy};
use crate::names::same_name;
use crate::setting::{FETCH, FORMAT};
use crate::taken::Taking;
use crate::{ListError, SAMPLE_FILES};

/// The schema, and the pipes that were opened to learn it.
pub(crate) struct Prepared {
    pub schema: SchemaRef,
    pub pipes: VecDeque<List>,
    /// Whether any of those lists is in a format that has types.
    pub has_types: bool,
}

impl Prepared {
    /// Returns `None` while a followed input has nothing to learn the schema from.
    pub fn new(settings: &ListSettings, taking: &Taking) -> Result<Option<Self>, ListError> {
        let (listing, opener) = (settings.list()?, settings.opener());
        // Tars come with files of statistics.
        if let ([first, rest @ ..], None) = (&listing.passed_over[..], settings.syntax.format) {
            let others =
                if rest.is_empty() { String::new() } else { format!(" and {} more", rest.len()) };
            let is_tar = |path: &PathBuf| Format::of_path(path) == Some(Format::WebDataset);
            let remedy = match listing.passed_over.iter().any(is_tar) {
                true => format!("; for the samples in tars, set {FORMAT} to webdataset"),
                false => format!(" of no known format; see {FORMAT}"),
            };
            tracing::warn!("not reading {}{others}{remedy}", first.display());
        }
        let handed_over = taking.handover().pipes.as_mut().map(std::mem::take);
        let open = || settings.inputs.pipes().map(|path| opener.pipe(path)).collect();
        let pipes: VecDeque<_> = handed_over.map_or_else(open, Ok)?;
        let (mut fields, mut unread, mut has_types) = (Vec::new(), BTreeSet::new(), false);
        for pipe in &pipes {
            merge(&mut fields, &pipe.all_fields());
            unread.extend(pipe.unread.values().cloned());
        }
        for file in listing.files.iter().filter(|file| settings.is_ready(file)).take(SAMPLE_FILES) {
            let list = opener.file(file)?;
            merge(&mut fields, &list.all_fields());
            has_types |= list.rows.has_types();
            unread.extend(list.unread.into_values());
            check_width(fields.len()).map_err(ListError::unreadable(&file.name()))?;
        }
        if let Some(at) = of_files(&fields).next().filter(|_| !settings.syntax.fetched.is_empty())
            && !fields.iter().any(|field| attachment::is_column(field.name()))
        {
            let name = fields[at].name();
            tracing::info!(
                "the lists hold files in {name:?}; to store those as the BLOBs, set {FETCH} to {name}"
            );
        }
        let is_known =
            !fields.is_empty() || !settings.syntax.columns.is_empty() || !pipes.is_empty();
        let schema = with_folder_columns(&into_schema(fields, settings), &listing, settings);
        if !is_known && settings.inputs.follow.is_some() {
            return Ok(None);
        }
        settings.check_choice(&schema, &Vec::from_iter(unread))?;
        Ok(Some(Self { schema, pipes, has_types }))
    }
}

/// Adds the columns that folder names such as `lang=en` give, unless the target lacks them and
/// the choice does not need them. The reader refuses to read a list without its column.
fn with_folder_columns(schema: &Schema, listing: &Listing, settings: &ListSettings) -> SchemaRef {
    let (mut fields, mut seen) = (schema.fields().to_vec(), HashSet::new());
    let names = listing.files.iter().flat_map(|file| file.folders.names());
    for name in names.filter(|name| seen.insert(*name)) {
        let is_stored = settings.target_takes(name).unwrap_or(!settings.omits_folder_columns);
        if (settings.choice.names(name) || is_stored && settings.emits(name))
            && !fields.iter().any(|field| same_name(field.name(), name))
        {
            // Tables that earlier releases made from these lists have no such column.
            let optional = [(blobflow_columns::column::OPTIONAL.to_owned(), String::new())];
            fields.push(Arc::new(text_field(name).with_metadata(optional.into())));
        }
    }
    Arc::new(Schema::new(fields))
}

/// Builds the schema. A column that has held only NULLs becomes text. If no file gave any fields,
/// the settings name the columns.
fn into_schema(mut fields: Vec<Field>, settings: &ListSettings) -> SchemaRef {
    if fields.is_empty() {
        let named: Vec<_> = settings.syntax.columns.iter().map(|name| text_field(name)).collect();
        let wanted = || settings.syntax.wanted().map(text_field).collect();
        fields = tidy("", named, &settings.syntax)
            .ok()
            .filter(|all| !all.is_empty())
            .unwrap_or_else(wanted);
        for source in settings
            .syntax
            .required
            .iter()
            .filter(|it| find(fields.iter(), it).is_none())
            .filter_map(|it| UrlSource::parse(it))
            .collect::<Vec<_>>()
        {
            fields.push(text_field(&source.name));
        }
        for (_, name) in
            settings.choice.named_columns().filter(|_| settings.syntax.columns.is_empty())
        {
            if find(fields.iter(), name).is_none() {
                fields.push(text_field(name));
            }
        }
    }
    let untyped = fields.iter_mut().filter(|field| field.data_type().is_null());
    untyped.for_each(|field| field.set_data_type(DataType::Utf8));
    Arc::new(Schema::new(fields))
}
