//! Samples' keys: a column's values, made safe as file names.

use std::fmt::Write as _;

use arrow_array::ArrayRef;
use arrow_cast::display::array_value_to_string;
use blobflow_columns::column::ColumnError;
use blobflow_columns::secrets::without_secrets;
use blobflow_lists::{ListError, ValueHash, ValueSet};
use blobflow_runtime::TaskError;

/// The limit in bytes on a key. It leaves room in a file name for a MAP's key and an extension.
const LONGEST_KEY: usize = 150;

/// The key of the row with this number.
pub fn numbered(number: u64) -> String {
    format!("{number:09}")
}

/// Reads keys from one column, and refuses those that cannot name a sample.
pub struct KeyColumn {
    name: String,
    /// Set only to resume an export that began when `12.0` still gave the key `12%2e0`.
    pub keeps_zero_fraction: bool,
    /// Whether its values are the keys of other samples, and so escaped already.
    pub is_escaped: bool,
    /// The keys so far, if repeats are to be refused.
    seen: Option<ValueSet>,
}

impl KeyColumn {
    pub fn new(name: &str) -> Self {
        Self { name: name.to_owned(), keeps_zero_fraction: false, is_escaped: false, seen: None }
    }

    /// Also refuses a key that came before. It then blocks, because `seen` may spill.
    pub fn refusing_repeats(self, seen: ValueSet) -> Self {
        Self { seen: Some(seen), ..self }
    }

    /// Returns the escaped key of each row.
    pub fn keys(&mut self, values: &ArrayRef) -> Result<Vec<String>, TaskError> {
        (0..values.len()).map(|row| self.key(values, row)).collect()
    }

    /// Returns the escaped key of one row.
    pub fn key(&mut self, values: &ArrayRef, row: usize) -> Result<String, TaskError> {
        let mut text = array_value_to_string(values, row).map_err(ColumnError::at(&self.name))?;
        if !self.keeps_zero_fraction {
            text = without_zero_fraction(text, values.data_type().is_floating());
        }
        let text = without_secrets(&text);
        let key = escape(&text, |it| it.is_alphanumeric() || (self.is_escaped && it == '%'));
        let is_new = |seen: &mut ValueSet| {
            seen.add(ValueHash::of_key(key.as_bytes(), 0)).map_err(ListError::Spill)
        };
        let problem = if key.is_empty() {
            "a value is NULL or empty".to_owned()
        } else if key.len() > LONGEST_KEY {
            format!("`{key:.40}...` is over {LONGEST_KEY} bytes as a key")
        } else if !self.seen.as_mut().map_or(Ok(true), is_new)? {
            format!("it holds {text:?} twice")
        } else {
            return Ok(key);
        };
        let problem = format!("{problem}; choose another key, or none to number the rows");
        Err(ColumnError::new(&self.name, problem).into())
    }
}

/// Turns `12.0` into `12`. pandas makes floats of whole numbers, and writes them so in CSV too.
fn without_zero_fraction(mut text: String, is_float: bool) -> String {
    if let (true, Ok(number)) = (is_float, text.parse::<f64>()) {
        // Unlike Arrow, Rust shows a float with no exponent and no `.0`.
        return number.to_string();
    }
    let is_digits = |it: &str| !it.is_empty() && it.bytes().all(|byte| byte.is_ascii_digit());
    if let Some(whole) = text.strip_suffix(".0").filter(|it| is_digits(it)) {
        text.truncate(whole.len());
    }
    text
}

/// Percent-encodes each character, unless it is `plain`, or a `-` or `_` that is not first.
pub(crate) fn escape(text: &str, plain: impl Fn(char) -> bool) -> String {
    let mut escaped = String::with_capacity(text.len());
    for (at, letter) in text.char_indices() {
        if plain(letter) || (at > 0 && "-_".contains(letter)) {
            escaped.push(letter);
        } else {
            for byte in letter.encode_utf8(&mut [0; 4]).bytes() {
                let _ = write!(escaped, "%{byte:02x}");
            }
        }
    }
    escaped
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow_array::{Float64Array, StringArray};

    use super::*;

    #[test]
    fn a_whole_number_gives_a_plain_key_however_it_is_stored() {
        let keys = |values: ArrayRef| {
            let key = |row| KeyColumn::new("id").key(&values, row).unwrap();
            (0..values.len()).map(key).collect::<Vec<_>>()
        };
        let floats = Float64Array::from(vec![1581282014563.0, 1e17, 1.5]);
        assert_eq!(keys(Arc::new(floats)), ["1581282014563", "100000000000000000", "1%2e5"]);
        let texts = StringArray::from(vec!["1581282014563.0", "007", "v1.0", "1e3"]);
        assert_eq!(keys(Arc::new(texts)), ["1581282014563", "007", "v1%2e0", "1e3"]);
    }
}
