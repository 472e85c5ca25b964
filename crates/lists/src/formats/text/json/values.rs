//! Reads JSON values without changing how they are spelled.

use std::borrow::Cow;
use std::fmt;

use blobflow_columns::secrets::without_secrets;
use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

use crate::names::trim;

#[derive(Deserialize)]
pub(crate) struct Key<'a>(#[serde(borrow)] pub Cow<'a, str>);

/// An object's members in order, with their values as written.
pub(crate) struct Members<'a>(pub Vec<(Key<'a>, &'a RawValue)>);

impl<'de> Deserialize<'de> for Members<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Members(Vec::with_capacity(8)))
    }
}

impl<'de> Visitor<'de> for Members<'de> {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(member) = map.next_entry()? {
            self.0.push(member);
        }
        Ok(self)
    }
}

pub(crate) fn parse<'a, T: Deserialize<'a>>(json: &'a str) -> Result<T, String> {
    serde_json::from_str(json).map_err(|cause| {
        // The parser's own line numbers count from the record, not from the file.
        let message = cause.to_string();
        let problem = message.rsplit_once(" at line ").map_or(&*message, |(problem, _)| problem);
        let line = json.lines().nth(cause.line().saturating_sub(1)).unwrap_or_default();
        // Mask the whole line first, since an excerpt may begin inside a URL.
        let column = without_secrets(&line[..line.floor_char_boundary(cause.column())]).len();
        let (problem, line) = (without_secrets(problem), without_secrets(line));
        let near = &line[line.floor_char_boundary(column.saturating_sub(20))..];
        format!("invalid JSON record: {problem:.200}, near {:?}", format!("{near:.40}"))
    })
}

/// A record is an object, or a bare URL.
pub(crate) fn members(record: &str) -> Result<Members<'_>, String> {
    let record = trim(record);
    if record.starts_with('"') {
        return Ok(Members(vec![(Key("url".into()), parse(record)?)]));
    }
    parse(record.strip_suffix(',').unwrap_or(record))
}

/// Python writes a missing number as `NaN`, and also `Infinity`, though JSON has neither.
pub(crate) fn standardised(record: &str) -> Cow<'_, str> {
    const WORDS: [(&str, &str); 3] =
        [("NaN", "null"), ("Infinity", "\"Infinity\""), ("-Infinity", "\"-Infinity\"")];
    if !record.contains("NaN") && !record.contains("Infinity") {
        return record.into();
    }
    let (mut json, mut copied, mut strings) = (String::new(), 0, Strings::default());
    for (at, c) in record.char_indices() {
        if !strings.contain(c)
            && at >= copied
            && let Some((word, standard)) =
                WORDS.iter().find(|(word, _)| record[at..].starts_with(word))
        {
            json.extend([&record[copied..at], standard]);
            copied = at + word.len();
        }
    }
    (json + &record[copied..]).into()
}

/// Tracks, one character at a time, whether the scan is inside a JSON string.
#[derive(Default)]
struct Strings {
    inside: bool,
    escaped: bool,
}

impl Strings {
    fn contain(&mut self, next: char) -> bool {
        self.inside ^= next == '"' && !self.escaped;
        self.escaped = next == '\\' && !self.escaped;
        self.inside
    }
}

pub(crate) fn is_nested(value: &RawValue) -> bool {
    value.get().starts_with(['[', '{'])
}

/// A string's content, a number's spelling, or the JSON of anything nested.
pub(crate) fn text_of(value: &RawValue) -> Result<Option<Cow<'_, str>>, String> {
    Ok(match value.get() {
        "null" => None,
        json if json.starts_with('"') => Some(parse::<Key>(json)?.0),
        json if is_nested(value) => Some(without_layout(json).into()),
        json => Some(json.into()),
    })
}

/// Removes whitespace outside strings, so that a value's text does not depend on indentation.
fn without_layout(json: &str) -> String {
    let mut strings = Strings::default();
    json.chars().filter(|&c| strings.contain(c) || !c.is_ascii_whitespace()).collect()
}
