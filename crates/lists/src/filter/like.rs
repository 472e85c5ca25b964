//! The patterns of `LIKE`, in which `%` is any run of characters and `_` any one character.
//!
//! Arrow's kernel is not used: it has no `ESCAPE`, and would bring a regex engine into every build.

use wildcard::{Wildcard, WildcardBuilder, WildcardError};

#[derive(Debug)]
pub(super) struct Pattern {
    wildcard: Wildcard<'static, char>,
    ignores_case: bool,
}

impl Pattern {
    /// `escape` makes any character after it stand for itself. The library's `\` escapes only signs.
    pub fn new(
        text: &str,
        escape: Option<char>,
        ignores_case: bool,
    ) -> Result<Self, WildcardError> {
        let (mut signs, mut characters) = (Vec::new(), text.chars());
        while let Some(first) = characters.next() {
            let is_escaped = Some(first) == escape;
            let sign = if is_escaped { characters.next().unwrap_or(first) } else { first };
            signs.extend((sign == '\\' || is_escaped && matches!(sign, '%' | '_')).then_some('\\'));
            if ignores_case { signs.extend(sign.to_lowercase()) } else { signs.push(sign) }
        }
        let builder = WildcardBuilder::from_owned(signs).with_any_metasymbol('%');
        Ok(Self { wildcard: builder.with_one_metasymbol('_').build()?, ignores_case })
    }

    /// `buffer` spares each row an allocation.
    pub fn matches(&self, text: &str, buffer: &mut Vec<char>) -> bool {
        buffer.clear();
        match self.ignores_case {
            true => buffer.extend(text.chars().flat_map(char::to_lowercase)),
            false => buffer.extend(text.chars()),
        }
        self.wildcard.is_match(buffer)
    }
}
