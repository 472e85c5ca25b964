//! The settings that decide which bytes may be stored. A table remembers them, so that a retry
//! follows them without being told. None is a secret.

use std::collections::HashMap;
use std::str::FromStr;

use super::builder::FetcherBuilder;
use super::fetcher::Fetcher;
use super::settings::{
    DENY_HOSTS, KEEP_ENCODING, MAX_SIZE, PUBLIC_ONLY, ROBOTS_TAGS, ROBOTS_TXT, SettingError,
};

/// Each rule is the table option of this prefix and its name.
const OPTION: &str = "blobflow.fetch.";

impl Fetcher {
    /// The rules that were set, as table options. One that is off is left out, because the table
    /// may hold earlier rows that still need it.
    #[doc(hidden)]
    pub fn rules(&self) -> Vec<(String, String)> {
        let set = self.0.settings.rules.iter().filter(|(_, value)| *value != "false");
        set.map(|(name, value)| (format!("{OPTION}{name}"), value.clone())).collect()
    }

    /// A fetcher that also follows the rules in a table's `options`, where this one has none set.
    #[doc(hidden)]
    pub fn with_rules(&self, options: &HashMap<String, String>) -> Result<Self, SettingError> {
        let settings = &self.0.settings;
        let mut builder = FetcherBuilder(settings.clone());
        for (key, value) in options {
            builder = match key.strip_prefix(OPTION).filter(|it| !settings.rules.contains_key(it)) {
                Some(MAX_SIZE) => builder.max_size(parse(key, value)?),
                Some(PUBLIC_ONLY) => builder.public_only(parse(key, value)?),
                Some(DENY_HOSTS) if settings.deny_files.is_empty() => {
                    value.lines().fold(builder, FetcherBuilder::deny_hosts).read_deny_files()?
                }
                Some(ROBOTS_TXT) => builder.robots_txt(parse(key, value)?),
                Some(ROBOTS_TAGS) => builder.robots_tags(value.split(',')),
                Some(KEEP_ENCODING) => builder.keep_encoding(parse(key, value)?),
                _ => builder,
            };
        }
        if builder.0.rules == settings.rules {
            return Ok(self.clone());
        }
        Self::new(builder.0, self.0.hosts.failures.clone())
    }
}

fn parse<T: FromStr>(key: &str, value: &str) -> Result<T, SettingError> {
    value.parse().map_err(|_| SettingError::new("table option", format!("{key} is {value:?}")))
}
