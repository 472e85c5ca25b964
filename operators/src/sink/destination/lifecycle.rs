//! The state machine that takes a partition from Active through Freezing to Retired. It does no
//! I/O.
//!
//! Partitions expire in the order in which their time spans end. So two rising timestamps,
//! `frozen_until` and `retired_until`, describe them all, and the state does not grow with age.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::partition::Partition;
use crate::setting::TIME_ZONE;
use crate::sink::base::error::SinkError;
use crate::sink::base::retention::{Retention, zone_named};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Phase {
    Active,
    Freezing,
    Retired,
}

/// Which of a task's two write queues takes a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum WriteTarget {
    /// The queue for partitions that are not retired.
    Live,
    /// The queue that all retired partitions share, with a smaller share of fetches and memory.
    Historical,
}

/// A writer's report, at a barrier, on the rows that one target took for one partition.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Acknowledgement {
    pub target: WriteTarget,
    pub partition: String,
    pub end: i64,
    /// Rows that this epoch's files do not hold yet.
    pub unfinished: u64,
}

/// Tells routers each partition's phase. Only the coordinator changes it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct RouteTable {
    pub version: u64,
    pub zone: String,
    frozen_until: Option<i64>,
    retired_until: Option<i64>,
    /// Partitions old enough to retire, whose rows the live target has not finished.
    draining: BTreeSet<String>,
}

impl RouteTable {
    pub(crate) fn phase(&self, partition: &Partition) -> Phase {
        partition.end.map_or(Phase::Active, |end| self.phase_of(&partition.path, end))
    }

    fn phase_of(&self, path: &str, end: i64) -> Phase {
        if Some(end) > self.frozen_until {
            Phase::Active
        } else if Some(end) > self.retired_until || self.draining.contains(path) {
            Phase::Freezing
        } else {
            Phase::Retired
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Lifecycle {
    routes: RouteTable,
    /// The end time of each partition that has had rows and is not retired. Only the log uses it.
    known: BTreeMap<String, i64>,
}

impl Lifecycle {
    pub(crate) fn resume(saved: Option<Self>, retention: &Retention) -> Result<Self, SinkError> {
        let lifecycle = saved.unwrap_or_else(|| {
            // A new job has no rows in flight, so expired partitions retire at once.
            let horizon = Some(retention.horizon());
            let zone = retention.zone.clone().unwrap_or_else(|| "UTC".to_owned());
            let (frozen_until, retired_until, draining) = (horizon, horizon, BTreeSet::new());
            let routes = RouteTable { version: 1, zone, frozen_until, retired_until, draining };
            Self { routes, known: BTreeMap::new() }
        });
        let saved_zone = &lifecycle.routes.zone;
        if let Some(zone) =
            retention.zone.as_ref().filter(|it| !it.eq_ignore_ascii_case(saved_zone))
        {
            return Err(SinkError::new(format!(
                "this job's partitions are in the time zone {saved_zone}, not {zone}; drop \
                 {TIME_ZONE}, or start a new job"
            )));
        }
        zone_named(saved_zone).map(|_| lifecycle)
    }

    pub(crate) fn routes(&self) -> &RouteTable {
        &self.routes
    }

    /// Freezes the partitions that ended by `horizon`, at a barrier. An earlier horizon is ignored.
    pub(crate) fn freeze(&mut self, horizon: i64) {
        self.change(|routes| routes.frozen_until = routes.frozen_until.max(Some(horizon)));
    }

    /// Retires the frozen partitions that have no unfinished rows, after that barrier's commit.
    pub(crate) fn retire<'a>(&mut self, all: impl Iterator<Item = &'a Acknowledgement>) {
        let mut draining = BTreeSet::new();
        for ack in all.filter(|ack| ack.target == WriteTarget::Live) {
            let phase = self.routes.phase_of(&ack.partition, ack.end);
            if self.known.insert(ack.partition.clone(), ack.end).is_none() {
                log(&ack.partition, Phase::Active);
                if phase == Phase::Freezing {
                    log(&ack.partition, phase);
                }
            }
            if phase != Phase::Active && ack.unfinished > 0 {
                draining.insert(ack.partition.clone());
            }
        }
        self.change(|routes| {
            (routes.retired_until, routes.draining) = (routes.frozen_until, draining)
        });
    }

    fn change(&mut self, apply: impl FnOnce(&mut RouteTable)) {
        let before = self.routes.clone();
        apply(&mut self.routes);
        self.routes.version += u64::from(self.routes != before);
        self.known.retain(|path, end| {
            let phase = self.routes.phase_of(path, *end);
            if phase != before.phase_of(path, *end) {
                log(path, phase);
            }
            phase != Phase::Retired
        });
    }
}

fn log(partition: &str, phase: Phase) {
    tracing::info!(partition = partition.trim_end_matches('/'), "partition is {phase:?}");
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, UNIX_EPOCH};

    use super::*;

    fn at_second_100() -> Retention {
        Retention::new(Duration::ZERO).clock(|| UNIX_EPOCH + Duration::from_secs(100))
    }

    fn ack(target: WriteTarget, partition: &str, unfinished: u64) -> Acknowledgement {
        Acknowledgement { target, partition: partition.to_owned(), end: 200, unfinished }
    }

    #[test]
    fn a_partition_retires_only_when_its_own_target_has_finished() {
        let mut life = Lifecycle::resume(None, &at_second_100()).unwrap();
        let phases = |life: &Lifecycle| ["a", "b"].map(|path| life.routes.phase_of(path, 200));
        assert_eq!(life.routes.phase_of("old", 100), Phase::Retired);
        assert_eq!(phases(&life), [Phase::Active; 2]);
        life.freeze(200);
        assert_eq!(phases(&life), [Phase::Freezing; 2]);
        let acks = [
            ack(WriteTarget::Live, "a", 1),
            ack(WriteTarget::Live, "b", 0),
            ack(WriteTarget::Historical, "b", 9),
        ];
        life.retire(acks.iter());
        assert_eq!(phases(&life), [Phase::Freezing, Phase::Retired]);

        let version = life.routes.version;
        life.freeze(0);
        assert_eq!(
            (phases(&life), life.routes.version),
            ([Phase::Freezing, Phase::Retired], version)
        );
        life.retire([ack(WriteTarget::Live, "a", 0)].iter());
        assert_eq!(phases(&life), [Phase::Retired; 2]);
        assert!(life.known.is_empty() && life.routes.version > version);
    }

    #[test]
    fn the_saved_zone_is_kept_and_another_is_refused() {
        let saved = Lifecycle::resume(None, &at_second_100().time_zone("utc")).ok();
        assert_eq!(Lifecycle::resume(saved.clone(), &at_second_100()).unwrap().routes.zone, "utc");
        let other = Lifecycle::resume(saved, &at_second_100().time_zone("Asia/Tokyo"));
        assert!(other.unwrap_err().to_string().contains("not Asia/Tokyo"));
        assert!(Lifecycle::resume(None, &at_second_100().time_zone("Mars/Base")).is_err());
    }
}
