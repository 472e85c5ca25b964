//! What a checkpoint holds of a job's choice, and which choices may resume from it.

use std::fmt::Display;

use blobflow_columns::secrets::without_secrets;
use blobflow_runtime::Setting;
use blobflow_runtime::job_setting::JOB_NAME;
use serde::{Deserialize, Serialize};

use super::host_shard::HostShard;
use super::list_settings::ListSettings;
use crate::ListError;
use crate::filter::RowFilter;
use crate::formats::Shard;
use crate::names::trim;
use crate::setting::{DISTINCT, FILTER, LIMIT, SELECT, SKIP_EXISTING};

/// What a dataset's log calls these settings. The tags are stored and compared, so they never
/// change, and do not follow the user's spelling.
const ROW_TAGS: [(&str, Setting); 2] =
    [("`Files::filter`", FILTER), ("`Files::distinct`", DISTINCT)];

/// Column names are in lower case. The default describes a job that has chosen nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct SavedChoice {
    /// The emitted columns in order of name, or `None` for all.
    select: Option<String>,
    filter: Option<String>,
    pub distinct: Option<String>,
    skip_existing: Option<String>,
    pub host_shard: Option<HostShard>,
    /// The destination's version that `skip_existing` looks at, until the input has ended.
    pub existing_version: Option<i64>,
    pub tally: Tally,
}

/// Counts over all runs of a job, up to its position.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Tally {
    /// The rows emitted, or `None` if the job began without a choice and so did not count them.
    pub rows: Option<u64>,
    pub distinct_values: u64,
}

impl SavedChoice {
    /// The choice of a new job.
    pub fn new(settings: &ListSettings) -> Self {
        let (choice, lower) = (&settings.choice, |name: &String| trim(name).to_lowercase());
        let mut emitted: Vec<_> =
            choice.select.iter().chain(&settings.syntax.required).map(lower).collect();
        emitted.sort();
        emitted.dedup();
        let chooses = choice.named_columns().next().is_some()
            || choice.filter.is_some()
            || choice.limit.is_some();
        Self {
            select: (!choice.select.is_empty()).then(|| emitted.join(",")),
            filter: choice.filter.as_ref().map(ToString::to_string),
            distinct: choice.distinct.as_ref().map(lower),
            skip_existing: choice.skip_existing.as_ref().map(lower),
            host_shard: settings.host_shard.clone(),
            existing_version: None,
            tally: Tally { rows: chooses.then_some(0), distinct_values: 0 },
        }
    }

    /// The columns that are read, or none for all.
    pub fn read_columns(&self) -> Vec<String> {
        let Some(selected) = &self.select else { return Vec::new() };
        let filter = self.filter.as_ref().and_then(|text| text.parse::<RowFilter>().ok());
        let filtered = filter.iter().flat_map(RowFilter::columns).chain(&self.distinct);
        selected.split(',').map(str::to_owned).chain(filtered.cloned()).collect()
    }

    /// The settings that leave out rows which the destination may lack, or nothing, as logs store them.
    pub fn stored_rows(&self) -> String {
        let given = ROW_TAGS.iter().zip([&self.filter, &self.distinct]).filter(|it| it.1.is_some());
        given.map(|((tag, _), value)| show(tag, value)).collect::<Vec<_>>().join(" and ")
    }

    /// Whether a job's filter has let no row through, so that another filter may yet take its place.
    pub fn matches_nothing(&self, shard: Shard) -> bool {
        let is_filtered = self.filter.is_some() && self.skip_existing.is_none();
        is_filtered && self.tally.rows == Some(0) && shard.count == 1
    }

    /// The first setting that decides rows or columns and differs in `other`, with both values.
    fn difference<'a>(&'a self, other: &'a Self) -> Option<(Setting, [&'a Option<String>; 2])> {
        let settings = [
            (SELECT, [&self.select, &other.select]),
            (FILTER, [&self.filter, &other.filter]),
            (DISTINCT, [&self.distinct, &other.distinct]),
        ];
        settings.into_iter().find(|(_, [one, other])| one != other)
    }

    /// Whether the job may start again under `settings`, because its other choice gave no rows.
    pub fn is_replaceable_by(&self, settings: &ListSettings) -> bool {
        self.tally.rows == Some(0)
            && settings.own_shard().count == 1
            && self.difference(&Self::new(settings)).is_some()
    }

    /// Continues this choice under `settings`, or refuses if their results would be mixed.
    pub fn resume(mut self, settings: &ListSettings) -> Result<Self, ListError> {
        let now = Self::new(settings);
        if let Some((setting, values)) = self.difference(&now) {
            let [was, now] = values.map(|value| show(setting, value));
            return Err(ListError::ChoiceChanged { was, now });
        }
        if let Some(limit) = settings.choice.limit {
            let now = show(LIMIT, &Some(limit.to_string()));
            let Some(rows) = self.tally.rows else {
                return Err(ListError::ChoiceChanged { was: show(LIMIT, &None), now });
            };
            if rows > limit {
                let problem = format!(
                    "this job has taken {rows} rows already, which is more than it may {now}; \
                     raise the limit, or set another {JOB_NAME} to start again"
                );
                return Err(ListError::Setting { problem });
            }
        }
        if self.skip_existing != now.skip_existing {
            let [was, is] = [&self, &now].map(|it| show(SKIP_EXISTING, &it.skip_existing));
            tracing::warn!("this job ran {was}, and reads the rest of its input {is}");
            (self.skip_existing, self.existing_version) = (now.skip_existing, None);
        }
        Ok(self)
    }
}

/// A text from [`SavedChoice::stored_rows`], for a message.
pub(crate) fn spell_rows(stored: &str) -> String {
    ROW_TAGS.iter().fold(stored.to_owned(), |text, (tag, setting)| {
        text.replacen(&format!("with {tag} \""), &format!("with {setting} \""), 1)
    })
}

fn show(setting: impl Display, value: &Option<String>) -> String {
    match value {
        Some(value) => format!("with {setting} {:?}", without_secrets(value)),
        None => format!("without {setting}"),
    }
}
