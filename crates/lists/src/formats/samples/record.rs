//! Joins a media file's path, its captions and its JSON into one record.

use std::borrow::Cow;
use std::fmt::Write;

use bytes::Bytes;
use encoding_rs::UTF_8;
use serde_json::Value;

use crate::RECORD_LIMIT;
use crate::formats::text::json::values::{Key, Members, parse, standardised};
use crate::names::same_name;

/// The column whose note gives its own keys as columns.
const JSON: &str = "json";
const PATH: &str = "path";

/// A file that describes a media file.
pub(super) struct Note {
    /// Its name, for messages.
    pub name: String,
    pub column: String,
    pub bytes: Bytes,
}

pub(super) fn too_large(name: &str) -> String {
    format!(
        "{name} is over the limit of {} MiB for a file that describes another",
        RECORD_LIMIT >> 20
    )
}

impl Note {
    /// It is the same however an editor has saved it.
    fn text(&self) -> Result<Cow<'_, str>, String> {
        let (text, _, is_damaged) = UTF_8.decode(&self.bytes);
        if is_damaged || text.contains('\0') {
            return Err(format!("{} is not UTF-8; save it as UTF-8", self.name));
        }
        Ok(if text.contains('\r') {
            text.replace("\r\n", "\n").replace('\r', "\n").into()
        } else {
            text
        })
    }
}

/// Keys that are among the `filled` columns are left out.
pub(super) fn compose(
    path: Option<&str>,
    notes: &[Note],
    filled: &[String],
) -> Result<String, String> {
    let mut record = format!("{{\"{PATH}\":{}", Value::from(path));
    let mut add = |key: &str, json: &dyn std::fmt::Display| {
        let _ = write!(record, ",{}:{json}", Value::from(key));
    };
    let is_taken =
        |key: &str| same_name(key, PATH) || notes.iter().any(|it| same_name(key, &it.column));
    for (at, note) in notes.iter().enumerate() {
        if let Some(other) = notes[..at].iter().find(|other| other.column == note.column) {
            return Err(format!("both {} and {} describe it; remove one", other.name, note.name));
        }
        let text = note.text()?;
        let text = text.trim_end();
        if note.column != JSON || text.trim_start().starts_with(['[', '"']) {
            add(&note.column, &Value::from(text));
            continue;
        }
        let json = standardised(if text.trim().is_empty() { "{}" } else { text });
        let Members(all) = parse(&json).map_err(|problem| format!("{}: {problem}", note.name))?;
        for (Key(key), value) in all {
            // Such keys are a writer's own, as `__key__` is.
            if key.starts_with("__") || filled.iter().any(|name| same_name(name, &key)) {
                continue;
            }
            add(&if is_taken(&key) { format!("{JSON}_{key}").into() } else { key }, &value);
        }
    }
    Ok(record + "}")
}
