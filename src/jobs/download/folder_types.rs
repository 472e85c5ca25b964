//! Compares the types of a later run's columns with those that the folder has.

use arrow_schema::Schema;
use blobflow_columns::column::ColumnError;
use blobflow_columns::convert::fits;
use blobflow_fetch::attachment;

/// Whether each value must be checked against `stored`. Refuses a type that a scan would change.
pub(super) fn need_fitting(input: &Schema, stored: &Schema) -> Result<bool, ColumnError> {
    // The types of samples' JSON are guessed, and may be guessed otherwise each time.
    if attachment::columns_in(input).next().is_some() {
        return Ok(true);
    }
    let mut differs = false;
    for field in input.fields() {
        let Ok(known) = stored.field_with_name(field.name()) else { continue };
        let (from, to) = (field.data_type(), known.data_type());
        if from == to || to.is_nested() || to.is_string() {
            continue;
        }
        if !fits(from, to) {
            let problem =
                format!("the input has {from}, the folder {to}; convert it, or use a new folder");
            return Err(ColumnError::new(field.name(), problem));
        }
        differs = true;
    }
    Ok(differs)
}
