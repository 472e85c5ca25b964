//! Which snapshots are old enough to go.

use std::collections::HashMap;
use std::time::{Duration, UNIX_EPOCH};

use paimon::spec::Snapshot;

use crate::base::options::parse_time;

const DEFAULT_AGE: Duration = Duration::from_secs(3600);
const DEFAULT_COUNT: i64 = 10;

/// How much history to keep. What is `None` comes from the table's options.
#[derive(Clone, Debug, Default)]
pub struct SnapshotRetention {
    /// How long a snapshot stays after the next has replaced it.
    pub age: Option<Duration>,
    /// How many snapshots stay, however old.
    pub count: Option<u32>,
    /// This snapshot and all later ones stay.
    pub first_kept: Option<i64>,
    /// A purge does not wait for exports, which can go on in a later snapshot.
    pub is_purge: bool,
}

/// A retention as it applies at one moment.
pub(super) struct RetentionLimits {
    /// No snapshot from this one on may go.
    pub first_kept: i64,
    /// Snapshots before this one go, however young.
    first_allowed: i64,
    /// In milliseconds since 1970.
    replaced_before: u64,
}

impl SnapshotRetention {
    pub(super) fn limits(
        &self,
        options: &HashMap<String, String>,
        latest: i64,
    ) -> Result<RetentionLimits, String> {
        let outlives = |key: &&String| key.starts_with("changelog.") && key.contains("retained");
        if let Some(key) = options.keys().find(outlives) {
            return Err(format!(
                "its option {key} keeps changelogs apart from snapshots, which only Paimon's own \
                 expiry can do"
            ));
        }
        let number = |text: &str| text.trim().parse::<i64>().ok().filter(|number| *number > 0);
        let count = match self.count {
            Some(count) => i64::from(count.max(1)),
            None => option(options, "snapshot.num-retained.min", number)?.unwrap_or(DEFAULT_COUNT),
        };
        let most = option(options, "snapshot.num-retained.max", number)?.unwrap_or(latest);
        let age = match self.age {
            Some(age) => age,
            None => option(options, "snapshot.time-retained", parse_time)?.unwrap_or(DEFAULT_AGE),
        };
        let now = UNIX_EPOCH.elapsed().unwrap_or_default();
        Ok(RetentionLimits {
            first_kept: (latest - count + 1).min(self.first_kept.unwrap_or(latest)),
            first_allowed: latest - most + 1,
            // No age at all must not depend on the clocks of other writers.
            replaced_before: match age {
                Duration::ZERO => u64::MAX,
                age => now.saturating_sub(age).as_millis() as u64,
            },
        })
    }
}

impl RetentionLimits {
    /// A snapshot's age counts from the next one, because a reader may have opened it until then.
    pub fn lets_go(&self, snapshot: &Snapshot, next: &Snapshot) -> bool {
        snapshot.id() < self.first_allowed || next.time_millis() < self.replaced_before
    }
}

fn option<T>(
    options: &HashMap<String, String>,
    key: &str,
    parse: impl Fn(&str) -> Option<T>,
) -> Result<Option<T>, String> {
    let parse = |text: &String| parse(text).ok_or_else(|| format!("its option {key} is {text:?}"));
    options.get(key).map(parse).transpose()
}
