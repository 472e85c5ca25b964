//! The type that a list's column gets in a table.

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef};
use arrow_schema::{DataType, Field};
use blobflow_columns::convert::convert;

use crate::jobs::curate::types::new_field;

/// A double holds every whole number of this many digits.
const EXACT_DIGITS: usize = 15;

/// Sees all values of a column. Those of a text format become numbers or booleans if each is one as a
/// program writes it, so that `007` and the version `1.10` stay text.
pub(super) struct NewColumn {
    first: Option<ArrayRef>,
    may_be_boolean: bool,
    may_be_integer: bool,
    may_be_double: bool,
    /// The fewest and the most digits after a point, and whether any of those end in a needless 0.
    decimals: (usize, usize),
    is_padded: bool,
}

impl NewColumn {
    pub fn new(is_text: bool) -> Self {
        Self {
            first: None,
            may_be_boolean: is_text,
            may_be_integer: is_text,
            may_be_double: is_text,
            decimals: (usize::MAX, 0),
            is_padded: false,
        }
    }

    pub fn see(&mut self, values: &ArrayRef) {
        if self.first.is_none() && values.logical_null_count() < values.len() {
            self.first = Some(values.clone());
        }
        let items = values.as_list_opt::<i32>().map_or(values, |lists| lists.values());
        for text in items.as_string_opt::<i32>().into_iter().flatten().flatten() {
            if !(self.may_be_boolean || self.may_be_integer || self.may_be_double) {
                return;
            }
            self.see_text(text);
        }
    }

    fn see_text(&mut self, text: &str) {
        self.may_be_boolean &= ["true", "false"].iter().any(|it| text.eq_ignore_ascii_case(it));
        let unsigned = text.strip_prefix('-').unwrap_or(text);
        if ["nan", "inf", "infinity"].iter().any(|it| unsigned.eq_ignore_ascii_case(it)) {
            self.may_be_integer = false;
            return;
        }
        let (digits, exponent) = unsigned.split_once(['e', 'E']).unwrap_or((unsigned, "+0"));
        let (whole, decimals) = digits.split_once('.').unwrap_or((digits, ""));
        let is_plain = matches!(whole.as_bytes(), [b'0'] | [b'1'..=b'9', ..]);
        self.may_be_integer &= is_plain && text.parse::<i64>().is_ok();
        // `12e345` is more likely a hash.
        let is_exact = whole.len() <= EXACT_DIGITS && (whole.len() == 1 || exponent == "+0");
        self.may_be_double &= is_plain && is_exact && text.parse().is_ok_and(f64::is_finite);
        self.decimals = (self.decimals.0.min(decimals.len()), self.decimals.1.max(decimals.len()));
        self.is_padded |= decimals.len() > 1 && decimals.ends_with('0') && exponent == "+0";
    }

    /// `None` if it has had no value.
    pub fn field(&self, name: &str) -> Option<Field> {
        let first = self.first.as_ref()?;
        let keeps_meaning = !self.is_padded || self.decimals.0 == self.decimals.1;
        let kind = match first.data_type() {
            // It has had no digit or other text.
            _ if self.decimals.0 == usize::MAX => None,
            _ if self.may_be_boolean => Some(DataType::Boolean),
            _ if self.may_be_integer => Some(DataType::Int64),
            kind if self.may_be_double && (keeps_meaning || kind.is_nested()) => {
                Some(DataType::Float64)
            }
            _ => None,
        };
        let nested = |kind| {
            if first.data_type().is_nested() { DataType::new_list(kind, true) } else { kind }
        };
        let typed =
            kind.and_then(|kind| convert(first, &Field::new(name, nested(kind), true)).ok());
        new_field(name, typed.as_ref().unwrap_or(first))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow_array::StringArray;
    use arrow_schema::DataType::{Boolean, Float64, Int64, Utf8};

    use super::*;

    #[test]
    fn text_gets_a_type_only_if_no_value_changes() {
        for (texts, kind) in [
            ("1 -20 0", Int64),
            ("1 0.25 -3.0 1e-05 2.5E+10", Float64),
            ("0.50 0.25", Float64),
            ("True false", Boolean),
            ("1 007", Utf8),
            ("1.9 1.10", Utf8),
            ("1 12e34", Utf8),
            ("1 +4", Utf8),
            ("0.5 12345678901234567", Utf8),
            ("1 123456789012345678901", Utf8),
            ("1 true", Utf8),
            ("1 NaN -inf Infinity", Float64),
            ("Nan", Utf8),
        ] {
            for (is_text, kind) in [(true, kind), (false, Utf8)] {
                let mut column = NewColumn::new(is_text);
                texts
                    .split(' ')
                    .for_each(|it| column.see(&(Arc::new(StringArray::from(vec![it])) as _)));
                assert_eq!(column.field("a").unwrap().data_type(), &kind, "{texts}");
            }
        }
    }
}
