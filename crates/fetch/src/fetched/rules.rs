//! The fetcher's settings that decide which bytes may be stored, as a dataset records them.
//!
//! A job follows the record wherever it sets nothing itself. What it tightens is recorded, and what
//! it loosens holds for that job alone, since the dataset's other rows may still need the guard.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;

use super::record::{Record, option};
use crate::base::{
    FetcherConfig, KEEP_ENCODING_RULE, MAX_SIZE_RULE, PUBLIC_ONLY_RULE, ROBOTS_TAGS_RULE,
    ROBOTS_TXT_RULE, SettingError,
};
use crate::queue::{Fetcher, FetcherBuilder};
use crate::setting::DENY_HOSTS;

const DENY_HOSTS_RULE: &str = "deny-hosts";
/// Stands for the path of a deny list that cannot be read again.
const PIPE: &str = "(a pipe)";

pub(super) fn recorded<T: FromStr>(record: &Record, rule: &str) -> Result<Option<T>, SettingError> {
    let key = option(rule);
    let Some(value) = record.options.get(&key) else { return Ok(None) };
    let unreadable = |_| SettingError::new("option", format!("{key} is {value:?}"));
    value.parse().map(Some).map_err(unreadable)
}

/// The recorded value of a rule that `settings` leave open.
fn inherited<T: FromStr>(
    settings: &FetcherConfig,
    record: &Record,
    rule: &str,
) -> Result<Option<T>, SettingError> {
    if settings.rules.contains_key(rule) { Ok(None) } else { recorded(record, rule) }
}

/// A fetcher that also follows `record`. It is `own` itself if that changes nothing.
pub(super) fn obeying(own: &Fetcher, record: &Record) -> Result<Fetcher, SettingError> {
    let settings = &own.0.settings;
    let mut builder = FetcherBuilder(FetcherConfig::clone(settings));
    if let Some(bytes) = inherited(settings, record, MAX_SIZE_RULE)? {
        builder = builder.max_size(bytes);
    }
    if let Some(obey) = inherited(settings, record, ROBOTS_TXT_RULE)? {
        builder = builder.robots_txt(obey);
    }
    if let Some(tags) = inherited::<String>(settings, record, ROBOTS_TAGS_RULE)? {
        builder = builder.robots_tags(tags.split(','));
    }
    if let Some(keep) = inherited(settings, record, KEEP_ENCODING_RULE)? {
        builder = builder.keep_encoding(keep);
    }
    let deny_files = other_deny_files(settings, record)?;
    if builder.0.rules == settings.rules && deny_files.is_empty() {
        return Ok(own.clone());
    }
    Arc::make_mut(&mut builder.0.denied).add_files(&deny_files).map_err(|problem| {
        let problem = format!(
            "the dataset was fetched with the deny list {problem}; give that list or its successor, \
             or '' to do without"
        );
        SettingError::new(DENY_HOSTS, problem)
    })?;
    Fetcher::new(builder.0, Some(own))
}

/// The recorded deny lists that apply besides the job's own, which replace only those that are gone.
fn other_deny_files(
    settings: &FetcherConfig,
    record: &Record,
) -> Result<Vec<PathBuf>, SettingError> {
    let (own, all) = (own_deny_files(settings), recorded::<String>(record, DENY_HOSTS_RULE)?);
    let applies = |path: &&str| match &own[..] {
        [] => settings.deny_files.is_empty(),
        own => !own.iter().any(|it| it == path) && Path::new(path).is_file(),
    };
    Ok(all.iter().flat_map(|all| all.lines()).filter(applies).map(PathBuf::from).collect())
}

fn own_deny_files(settings: &FetcherConfig) -> Vec<String> {
    let named = settings.deny_files.iter().filter(|path| !path.as_os_str().is_empty());
    let shown = |path: &PathBuf| match std::path::absolute(path) {
        // Such a path names another file in the next process.
        Ok(path) if ["/dev/stdin", "/dev/fd", "/proc"].iter().any(|it| path.starts_with(it)) => {
            PIPE.to_owned()
        }
        Ok(path) if path.is_file() => path.display().to_string(),
        _ => PIPE.to_owned(),
    };
    named.map(shown).collect()
}

/// Adds the rules that `own` sets to `options`, which come from `record`.
pub(super) fn note(
    own: &Fetcher,
    record: &Record,
    options: &mut BTreeMap<String, String>,
) -> Result<(), SettingError> {
    let settings = &own.0.settings;
    for (&rule, value) in &settings.rules {
        let earlier = recorded::<String>(record, rule)?.filter(|_| record.has_rows);
        let stricter = match (rule, earlier) {
            (MAX_SIZE_RULE, Some(_)) => {
                recorded(record, rule)?.unwrap_or(u64::MAX).min(settings.max_size).to_string()
            }
            (PUBLIC_ONLY_RULE | ROBOTS_TXT_RULE, Some(earlier)) if earlier == "true" => earlier,
            (ROBOTS_TAGS_RULE, Some(earlier)) => {
                union(earlier.split(',').chain(value.split(',')), ",")
            }
            _ => value.clone(),
        };
        options.insert(option(rule), stricter);
    }
    let own = own_deny_files(settings);
    if !own.is_empty() {
        let others = other_deny_files(settings, record)?;
        let others = others.iter().filter_map(|path| path.to_str()).filter(|_| record.has_rows);
        options
            .insert(option(DENY_HOSTS_RULE), union(others.chain(own.iter().map(|it| &**it)), "\n"));
    }
    Ok(())
}

/// Sorts the values, so that jobs that give them in another order leave the record as it is.
pub(super) fn union<'a>(values: impl Iterator<Item = &'a str>, separator: &str) -> String {
    let mut values: Vec<_> = values.filter(|value| !value.is_empty()).collect();
    values.sort_unstable();
    values.dedup();
    values.join(separator)
}
