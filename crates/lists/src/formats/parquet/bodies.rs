//! Columns that hold the bodies themselves: structs of `bytes` and `path`, as Hugging Face's
//! `datasets` writes them, lists of those, or plain bytes.

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, StringArray};
use arrow_schema::{ArrowError, DataType, Field};
use blobflow_blob::arrays;
use blobflow_columns::batch::cast_strictly;
use blobflow_columns::url_source::UrlSource;
use blobflow_fetch::{Reason, attachment};

use crate::formats::columns::find;

pub(super) struct BodyColumn {
    /// Its index in the file.
    pub at: usize,
    pub attachments: Field,
    /// The column for the files' names.
    pub paths: Option<Field>,
}

fn is_file(element: &DataType) -> bool {
    let DataType::Struct(parts) = element else { return false };
    parts.len() == 2
        && parts.find("bytes").is_some_and(|it| it.1.data_type().is_binary())
        && parts
            .find("path")
            .is_some_and(|it| it.1.data_type().is_string() || it.1.data_type().is_null())
}

fn element_of(field: &Field) -> &DataType {
    match arrays::shape(field) {
        (_, None, element) => element.data_type(),
        _ => field.data_type(),
    }
}

/// The columns that hold files.
pub(crate) fn of_files(fields: &[Field]) -> impl Iterator<Item = usize> {
    (0..fields.len()).filter(|at| is_file(element_of(&fields[*at])))
}

/// The columns that stand in for `sources`: those that they name, or the file's only column of files
/// if it lacks the first. `holds_bodies` tells plain bytes from descriptors.
pub(super) fn among<E>(
    fields: &[Field],
    sources: &[String],
    mut holds_bodies: impl FnMut(usize) -> Result<bool, E>,
) -> Result<Vec<BodyColumn>, E> {
    let (files, mut all) = (of_files(fields).collect::<Vec<_>>(), Vec::<BodyColumn>::new());
    for (nth, source) in sources.iter().enumerate() {
        let at = match (find(fields.iter(), source), &files[..]) {
            (Some(at), _) if files.contains(&at) => at,
            (Some(at), _) if element_of(&fields[at]).is_binary() && holds_bodies(at)? => at,
            (None, &[only]) if nth == 0 && UrlSource::parse(source).is_none() => only,
            _ => continue,
        };
        let shaped = |field: Field| {
            let data_type = arrays::with_elements(&fields[at], field.data_type().clone());
            field.with_data_type(data_type)
        };
        let is_free = all.is_empty() && find(fields.iter(), "path").is_none();
        let name = if is_free { "path".to_owned() } else { format!("{}_path", fields[at].name()) };
        let has_paths = files.contains(&at) && find(fields.iter(), &name).is_none();
        let paths = has_paths.then(|| shaped(Field::new(name, DataType::Utf8, true)));
        all.push(BodyColumn { at, attachments: shaped(attachment::field(source)), paths });
    }
    Ok(all)
}

/// The column as attachments, and the files' names.
pub(super) fn split(column: &ArrayRef) -> Result<(ArrayRef, ArrayRef), ArrowError> {
    let field = Field::new("", column.data_type().clone(), true);
    let column = cast_strictly(column, &arrays::with_elements(&field, element_of(&field).clone()))?;
    let elements = arrays::elements(&column);
    let part =
        |name, data_type| match elements.as_struct_opt().and_then(|it| it.column_by_name(name)) {
            Some(part) => {
                let is_absent = arrow_array::BooleanArray::from_iter(
                    (0..part.len()).map(|at| elements.is_null(at)),
                );
                arrow_select::nullif::nullif(&cast_strictly(part, data_type)?, &is_absent)
            }
            None if name == "bytes" => cast_strictly(elements, data_type),
            None => Ok(arrow_array::new_null_array(data_type, elements.len())),
        };
    let (bytes, paths) = (part("bytes", &DataType::LargeBinary)?, part("path", &DataType::Utf8)?);
    let lacking = format!("{}: the list has only its path", Reason::NotFound);
    let error = |at| (bytes.is_null(at) && paths.is_valid(at)).then_some(&lacking);
    let errors: StringArray = (0..bytes.len()).map(error).collect();
    let attachments = attachment::column_of_bytes(bytes, errors);
    Ok((arrays::replace_elements(&column, attachments)?, arrays::replace_elements(&column, paths)?))
}
