//! The groups of flags that commands share. Each group turns itself into the library's settings.

pub(super) mod dataset;
pub(super) mod fetch;
pub(super) mod image;
pub(super) mod input;
pub(super) mod kafka;
pub(super) mod media;
pub(super) mod run;
pub(super) mod sample;
pub(super) mod secrets;
pub(super) mod table;

use clap::builder::{PossibleValuesParser, TypedValueParser};

/// Parses one of these names into its value.
pub(super) fn one_of<T: Clone + Send + Sync + 'static>(
    choices: impl IntoIterator<Item = (&'static str, T)>,
) -> impl TypedValueParser<Value = T> {
    let choices = Vec::from_iter(choices);
    PossibleValuesParser::new(choices.iter().map(|it| it.0)).try_map(move |name| {
        choices.iter().find(|it| it.0 == name).map(|it| it.1.clone()).ok_or("no such value")
    })
}
