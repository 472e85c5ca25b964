//! The hashes in a record of takedowns. They are stored, so what they cover must never change.

use std::fmt::Write as _;
use std::num::ParseIntError;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, StringArray};
use arrow_cast::display::{ArrayFormatter, FormatOptions};
use arrow_schema::{ArrowError, DataType, Field};
use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};
use url::Url;

use crate::arrays;

/// Stands for a value, a URL, a body or a row: the first half of a SHA-256, or a row's id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Digest(pub u128);

impl Digest {
    /// That of a body with no bytes, which says nothing of where it came from.
    pub const EMPTY: Self = Self(0xe3b0_c442_98fc_1c14_9afb_f4c8_996f_b924);

    fn of(text: &str) -> Self {
        Self::of_body(&Sha256::digest(text).into())
    }

    /// For the body with this SHA-256.
    pub fn of_body(sha256: &[u8; 32]) -> Self {
        Self(sha256[..16].iter().fold(0, |sum, byte| sum << 8 | u128::from(*byte)))
    }

    /// For the body with this SHA-256 in hex.
    pub fn of_hex(sha256: &str) -> Self {
        // `sha256sum` puts the file's name after it.
        let is_whole =
            sha256.len() == 64 || sha256.as_bytes().get(64).is_some_and(u8::is_ascii_whitespace);
        let half = sha256.get(..32).filter(|_| is_whole);
        let parsed = half.and_then(|half| u128::from_str_radix(half, 16).ok());
        parsed.map_or_else(|| Self::of(&sha256.to_ascii_lowercase()), Self)
    }

    /// The same for all spellings of a web address, whatever its credentials and fragment.
    pub fn of_url(url: &str) -> Self {
        let text = trim_invisible(url);
        match Url::parse(text) {
            Ok(url) if matches!(url.scheme(), "http" | "https") => {
                let rest = &url[url::Position::BeforeHost..url::Position::AfterQuery];
                Self::of(&format!("{}://{}", url.scheme(), with_plain_escapes(rest)))
            }
            _ => Self::of(text),
        }
    }

    /// For the row or record that this stands for, as the file of this name holds it.
    #[must_use]
    pub fn within(self, file: &str) -> Self {
        Self(self.0 ^ Self::of(file).0)
    }

    /// For each row, that of the primary key in these columns.
    pub fn of_keys(key: &[ArrayRef]) -> Result<Vec<Self>, ArrowError> {
        let columns = key.iter().map(|it| ArrayFormatter::try_new(it, &FormatOptions::new()));
        let columns: Vec<_> = columns.collect::<Result<_, _>>()?;
        let of_row = |row| {
            let mut whole = String::new();
            for column in &columns {
                let part = column.value(row).try_to_string()?;
                let _ = write!(whole, "{}:{part}", part.len());
            }
            Ok(Self::of(&whole))
        };
        (0..key.first().map_or(0, Array::len)).map(of_row).collect()
    }
}

impl From<Digest> for String {
    fn from(digest: Digest) -> Self {
        format!("{:x}", digest.0)
    }
}

impl TryFrom<String> for Digest {
    type Error = ParseIntError;

    fn try_from(hex: String) -> Result<Self, ParseIntError> {
        u128::from_str_radix(&hex, 16).map(Self)
    }
}

/// Decodes the escapes of unreserved characters, and writes the others in capitals (RFC 3986, 6.2.2).
fn with_plain_escapes(text: &str) -> String {
    let mut pieces = text.split('%');
    let mut plain = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let digits = piece.get(..2).filter(|it| it.bytes().all(|byte| byte.is_ascii_hexdigit()));
        let _ = match digits.and_then(|digits| u8::from_str_radix(digits, 16).ok()) {
            Some(byte) if byte.is_ascii_alphanumeric() || b"-._~".contains(&byte) => {
                write!(plain, "{}{}", char::from(byte), &piece[2..])
            }
            Some(byte) => write!(plain, "%{byte:02X}{}", &piece[2..]),
            None => write!(plain, "%{piece}"),
        };
    }
    plain
}

/// Trims white space, and the invisible marks (direction, joiners, byte order) that pasted text
/// often carries.
pub fn trim_invisible(text: &str) -> &str {
    text.trim_matches(|letter: char| {
        letter.is_whitespace()
            || matches!(letter, '\u{ad}' | '\u{61c}' | '\u{200b}'..='\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{2060}'..='\u{2069}' | '\u{feff}')
    })
}

/// What a column's values stand for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ValueKind {
    /// Only themselves.
    Plain,
    /// The URLs of a BLOB column.
    Url,
    /// The hashes of bodies, in hex.
    Sha256,
}

impl ValueKind {
    /// That of the column `name`, in a dataset whose BLOBs come from the columns `urls`.
    pub fn of<'a>(name: &str, mut urls: impl Iterator<Item = &'a String>) -> Self {
        match name.to_ascii_lowercase().ends_with("_sha256") {
            _ if urls.any(|it| it == name) => Self::Url,
            true => Self::Sha256,
            false => Self::Plain,
        }
    }
}

/// A column whose values choose rows, and how they are compared.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ValueColumn {
    /// As the dataset spells it.
    pub name: String,
    /// What its values stand for.
    pub kind: ValueKind,
    /// Arrow's name for the type of its elements.
    data_type: String,
}

impl ValueColumn {
    /// Describes the dataset's column `field`.
    pub fn new(field: &Field, kind: ValueKind) -> Self {
        let data_type = arrays::shape(field).2.data_type().to_string();
        Self { name: field.name().clone(), kind, data_type }
    }

    /// Gives `visit` the row, digest and text of each value, or of each element of a collection.
    /// NULL and blank text are no values.
    pub fn visit(
        &self,
        column: &ArrayRef,
        mut visit: impl FnMut(usize, Digest, &str),
    ) -> Result<(), ArrowError> {
        let elements = self.in_own_type(arrays::elements(column))?;
        let (shown, mut text) =
            (ArrayFormatter::try_new(&elements, &FormatOptions::new())?, String::new());
        for row in 0..column.len() {
            for at in arrays::positions(column, row)?.elements() {
                text.clear();
                shown.value(*at).write(&mut text)?;
                match (trim_invisible(&text), self.kind) {
                    ("", _) => {}
                    (text, ValueKind::Plain) => visit(row, Digest::of(text), text),
                    (text, ValueKind::Url) => visit(row, Digest::of_url(text), text),
                    (text, ValueKind::Sha256) => visit(row, Digest::of_hex(text), text),
                }
            }
        }
        Ok(())
    }

    /// Parses text, so that a list's `007` is the table's BIGINT 7.
    fn in_own_type(&self, elements: &ArrayRef) -> Result<ArrayRef, ArrowError> {
        match self.data_type.parse::<DataType>() {
            Ok(own) if elements.data_type().is_string() && !own.is_string() => {
                let texts = arrow_cast::cast(elements, &DataType::Utf8)?;
                let texts = texts.as_string::<i32>().iter().map(|it| it.map(trim_invisible));
                arrow_cast::cast(&(Arc::new(StringArray::from_iter(texts)) as ArrayRef), &own)
            }
            _ => Ok(elements.clone()),
        }
    }
}
