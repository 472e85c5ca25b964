//! Which table options blobflow can honour.

use paimon::spec::{Schema, TableSchema};

/// Says why a table must not be created with these options.
pub(crate) fn check_new(schema: &Schema) -> Result<(), String> {
    for (key, value) in schema.options() {
        let is_valid = match key.as_str() {
            "file.format" => value == "parquet",
            "file.compression" => {
                ["zstd", "snappy", "lz4", "gzip", "none"].contains(&value.as_str())
            }
            "target-file-size" | "blob.target-file-size" => {
                value.parse::<bytesize::ByteSize>().is_ok()
            }
            _ => true,
        };
        if !is_valid {
            return Err(format!(
                "cannot write a table with {key}={value}; mend or drop that option"
            ));
        }
    }
    Ok(())
}

/// Says why blobflow must not write to a table with these options.
pub(crate) fn check_writable(schema: &TableSchema) -> Result<(), String> {
    let unsupported = [
        "data-file.external-paths",
        "data-file.path-directory",
        "blob-view-field",
        "video-frame-field",
    ];
    match unsupported.iter().find(|key| schema.options().contains_key(**key)) {
        Some(key) => {
            Err(format!("the table sets `{key}`, which blobflow cannot write; use another table"))
        }
        None => Ok(()),
    }
}
