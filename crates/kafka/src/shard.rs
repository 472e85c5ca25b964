//! One process's share of a topic's partitions, and how its checkpoint records that.
//!
//! The runtime deals splits to tasks in turn. Shard 0 of 2 has only even partitions, which would
//! leave half its tasks idle, so a split is a partition's place within its shard.

use std::fmt;

use blobflow_runtime::TaskContext;
use serde::{Deserialize, Serialize};

use crate::position::Positions;
use crate::setting::SHARD;
use crate::{KafkaError, PartitionPosition};

/// A split that is no partition. With it, even a shard that has no partitions saves which it is.
const LABEL: i32 = -1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Shard {
    index: i32,
    count: i32,
}

impl Shard {
    pub const WHOLE: Self = Self { index: 0, count: 1 };

    pub fn new((index, count): (usize, usize)) -> Result<Self, KafkaError> {
        match (index.try_into(), count.try_into()) {
            (Ok(index), Ok(count)) if index < count => Ok(Self { index, count }),
            _ => Err(KafkaError::setting(format!(
                "there is no shard {index}/{count}; in {SHARD}, K counts from 0 and is below N"
            ))),
        }
    }

    pub fn reads(self, partition: i32, task: &TaskContext) -> bool {
        partition % self.count == self.index && task.reads(&(partition / self.count))
    }

    /// The positions of `task`'s partitions, as its splits.
    pub fn save(self, positions: &Positions, task: &TaskContext) -> Positions {
        let splits = positions.iter().map(|(partition, at)| (partition / self.count, *at));
        let label = self.has_label(task).then(|| (LABEL, PartitionPosition::at(0)));
        splits.chain(label).map(|(split, at)| (split, at.in_shard(self))).collect()
    }

    /// Refuses the splits of another shard.
    pub fn check(self, splits: &Positions, task: &TaskContext) -> Result<(), KafkaError> {
        let lacks_label = self.has_label(task) && !splits.contains_key(&LABEL);
        let other = splits.values().map(PartitionPosition::shard).find(|it| *it != self);
        match other.or(lacks_label.then_some(Self::WHOLE)) {
            Some(was) => Err(KafkaError::Resharded { was: was.to_string(), now: self.to_string() }),
            None => Ok(()),
        }
    }

    /// The reverse of [`Shard::save`].
    pub fn restore(self, splits: Positions) -> Positions {
        let own = splits.into_iter().filter(|(split, _)| *split != LABEL);
        own.map(|(split, at)| (split * self.count + self.index, at.in_shard(Self::WHOLE))).collect()
    }

    fn has_label(self, task: &TaskContext) -> bool {
        self != Self::WHOLE && task.reads(&LABEL)
    }
}

impl fmt::Display for Shard {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}/{}", self.index, self.count)
    }
}
