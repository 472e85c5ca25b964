//! What a checkpoint holds of a job's choice, and which choices may resume from it.

use blobflow_columns::secrets::without_secrets;
use serde::{Deserialize, Serialize};

use crate::host_shard::HostShard;
use crate::names::trim;
use crate::settings::Settings;
use crate::shard::Shard;
use crate::{ListError, RowFilter};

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
    pub fn new(settings: &Settings) -> Self {
        let (choice, lower) = (&settings.choice, |name: &String| trim(name).to_lowercase());
        let mut emitted: Vec<_> =
            choice.select.iter().chain(&settings.required).map(lower).collect();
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
        let filtered = filter.iter().flat_map(RowFilter::columns).cloned();
        selected
            .split(',')
            .map(str::to_owned)
            .chain(filtered)
            .chain(self.distinct.clone())
            .collect()
    }

    /// The settings that leave out rows which the destination may lack, or nothing. Logs store it.
    pub fn describe_rows(&self) -> String {
        let settings = [("`Files::filter`", &self.filter), ("`Files::distinct`", &self.distinct)];
        let given = settings.into_iter().filter(|(_, value)| value.is_some());
        given.map(|(setting, value)| show(setting, value)).collect::<Vec<_>>().join(" and ")
    }

    /// Whether a job's filter has let no row through, so that another filter may yet take its place.
    pub fn matches_nothing(&self, shard: Shard) -> bool {
        let is_filtered = self.filter.is_some() && self.skip_existing.is_none();
        is_filtered && self.tally.rows == Some(0) && shard.count == 1
    }

    /// The first setting that decides rows or columns and differs in `other`, with both values.
    fn difference<'a>(&'a self, other: &'a Self) -> Option<(&'a str, [&'a Option<String>; 2])> {
        let settings = [
            ("`Files::select`", [&self.select, &other.select]),
            ("`Files::filter`", [&self.filter, &other.filter]),
            ("`Files::distinct`", [&self.distinct, &other.distinct]),
        ];
        settings.into_iter().find(|(_, [one, other])| one != other)
    }

    /// Whether the job may start again under `settings`, because its other choice gave no rows.
    pub fn is_replaceable_by(&self, settings: &Settings) -> bool {
        self.tally.rows == Some(0)
            && settings.own_shard().count == 1
            && self.difference(&Self::new(settings)).is_some()
    }

    /// Continues this choice under `settings`, or refuses if their results would be mixed.
    pub fn resume(mut self, settings: &Settings) -> Result<Self, ListError> {
        let now = Self::new(settings);
        if let Some((setting, values)) = self.difference(&now) {
            let [was, now] = values.map(|value| show(setting, value));
            return Err(ListError::ChoiceChanged { was, now });
        }
        if let Some(limit) = settings.choice.limit {
            let now = show("`Files::limit`", &settings.choice.limit.map(|it| it.to_string()));
            match self.tally.rows {
                None => {
                    let was = show("`Files::limit`", &None);
                    return Err(ListError::ChoiceChanged { was, now });
                }
                Some(rows) if rows > limit => {
                    let problem = format!(
                        "this job has taken {rows} rows already, which is more than it may {now}; \
                         raise the limit, or set another `JobBuilder::name` to start again"
                    );
                    return Err(ListError::Setting { problem });
                }
                Some(_) => {}
            }
        }
        if self.skip_existing != now.skip_existing {
            let [was, is] =
                [&self, &now].map(|it| show("`Files::skip_existing`", &it.skip_existing));
            tracing::warn!("this job ran {was}, and reads the rest of its input {is}");
            (self.skip_existing, self.existing_version) = (now.skip_existing, None);
        }
        Ok(self)
    }
}

fn show(setting: &str, value: &Option<String>) -> String {
    match value {
        Some(value) => format!("with {setting} {:?}", without_secrets(value)),
        None => format!("without {setting}"),
    }
}
