//! The ways to say where a row's URLs are, beyond the name of a column.

use std::borrow::Cow;

use arrow_schema::Schema;

use crate::column::{is_same, position};

/// How the URLs are got from a row's columns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Recipe<'a> {
    /// Keys with dots between them, as in `image.url`.
    Path(&'a str),
    /// A path to text that holds several URLs, as in `media[]`.
    Split(&'a str),
    /// Text with paths in braces, as in `https://host/{id}.jpg`.
    Template(&'a str),
}

/// A source of URLs that is no column yet. A column with its very text as its name comes first.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UrlSource<'a> {
    /// The column that the URLs go into. `NAME=` in front of the recipe gives it.
    pub name: Cow<'a, str>,
    /// How they are got.
    pub recipe: Recipe<'a>,
}

impl<'a> UrlSource<'a> {
    /// `None` for a plain name.
    pub fn parse(text: &'a str) -> Option<Self> {
        let named = text.split_once('=').filter(|(name, _)| is_identifier(name.trim()));
        let (name, rest) = named.map_or((None, text), |it| (Some(it.0.trim()), it.1.trim()));
        let (recipe, usual): (_, Cow<_>) = match rest.strip_suffix("[]") {
            _ if rest.contains('{') && rest.contains('/') => (Recipe::Template(rest), "url".into()),
            Some(path) => (Recipe::Split(path), format!("{}_list", path.replace('.', "_")).into()),
            None if rest.contains('.') || name.is_some() => {
                (Recipe::Path(rest), rest.replace('.', "_").into())
            }
            None => return None,
        };
        Some(Self { name: name.map_or(usual, Cow::Borrowed), recipe })
    }

    /// The paths that it reads.
    pub fn paths(&self) -> Vec<&'a str> {
        match self.recipe {
            Recipe::Path(path) | Recipe::Split(path) => vec![path],
            Recipe::Template(text) => text
                .split('{')
                .skip(1)
                .filter_map(|it| Some(it.split_once('}')?.0.trim()))
                .collect(),
        }
    }
}

/// Whether `text` has only letters, digits and underscores.
pub fn is_identifier(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|it| it.is_alphanumeric() || it == '_')
}

/// Whether `column` holds the URLs of `source`.
pub fn is_column_of(source: &str, column: &str) -> bool {
    is_same(source, column) || UrlSource::parse(source).is_some_and(|it| is_same(&it.name, column))
}

/// Where that column is.
pub fn position_of(schema: &Schema, source: &str) -> Option<usize> {
    position(schema, source).or_else(|| position(schema, &UrlSource::parse(source)?.name))
}
