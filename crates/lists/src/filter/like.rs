//! The patterns of `LIKE`, in which `%` is any run of characters and `_` any one character.

use std::borrow::Cow;

#[derive(Debug)]
pub(super) struct Pattern {
    parts: Vec<Part>,
    ignores_case: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Part {
    Run,
    One,
    Exact(char),
}

impl Pattern {
    /// `escape` makes the character after it stand for itself.
    pub fn new(pattern: &str, escape: Option<char>, ignores_case: bool) -> Self {
        let (mut parts, mut characters) = (Vec::new(), pattern.chars());
        while let Some(character) = characters.next() {
            let exact = match character {
                _ if Some(character) == escape => characters.next().unwrap_or(character),
                '%' | '_' => {
                    parts.push(if character == '%' { Part::Run } else { Part::One });
                    continue;
                }
                other => other,
            };
            match ignores_case {
                true => parts.extend(exact.to_lowercase().map(Part::Exact)),
                false => parts.push(Part::Exact(exact)),
            }
        }
        Self { parts, ignores_case }
    }

    pub fn matches(&self, text: &str) -> bool {
        let text = match self.ignores_case {
            true => Cow::Owned(text.chars().flat_map(char::to_lowercase).collect()),
            false => Cow::Borrowed(text),
        };
        // After a mismatch only the last `%` needs to grow: it can absorb whatever an earlier one
        // could. This holds the part after it, and the text that it has not absorbed yet.
        let mut last_run = None;
        let (mut part, mut rest) = (0, text.chars());
        loop {
            if self.parts.get(part) == Some(&Part::Run) {
                part += 1;
                last_run = Some((part, rest.clone()));
                continue;
            }
            match (self.parts.get(part), rest.next()) {
                (None, None) => return true,
                (Some(Part::One), Some(_)) => part += 1,
                (Some(Part::Exact(wanted)), Some(found)) if *wanted == found => part += 1,
                (_, None) => return false,
                _ => {
                    let Some((after, unabsorbed)) = &mut last_run else { return false };
                    unabsorbed.next();
                    (part, rest) = (*after, unabsorbed.clone());
                }
            }
        }
    }
}
