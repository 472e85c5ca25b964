//! Numbers each target's batches, so that a writer notices a repeat or a gap.
//!
//! Router and writer both restart from 0 at each barrier, which they see at the same place in the
//! stream.

use std::cmp::Ordering;
use std::collections::HashMap;
use std::sync::Arc;

use super::dispatch::PartitionSlice;
use crate::sink::base::error::SinkError;
use crate::sink::destination::lifecycle::WriteTarget;
use crate::sink::destination::partition::Partition;

/// The next number for each peer task and live partition. All historical rows share one sequence.
#[derive(Default)]
pub(crate) struct Sequences(HashMap<(usize, Option<Arc<Partition>>), u64>);

impl Sequences {
    fn slot(&mut self, peer: usize, slice: &PartitionSlice) -> &mut u64 {
        let own_partition = (slice.target == WriteTarget::Live).then(|| slice.partition.clone());
        self.0.entry((peer, own_partition)).or_default()
    }

    pub(crate) fn stamp(&mut self, receiver: usize, slice: &mut PartitionSlice) {
        let next = self.slot(receiver, slice);
        slice.sequence = std::mem::replace(next, *next + 1);
    }

    /// Checks a slice's number. Returns false for a repeat, and fails at a gap.
    pub(crate) fn accept(
        &mut self,
        sender: usize,
        slice: &PartitionSlice,
    ) -> Result<bool, SinkError> {
        let next = self.slot(sender, slice);
        match slice.sequence.cmp(next) {
            Ordering::Less => Ok(false),
            Ordering::Equal => {
                *next += 1;
                Ok(true)
            }
            Ordering::Greater => {
                let target = match slice.target {
                    WriteTarget::Live => {
                        format!("the target of partition `{}`", slice.partition.path)
                    }
                    WriteTarget::Historical => "the historical target".to_owned(),
                };
                Err(SinkError::new(format!(
                    "{target} expected batch {next} and got {}; run the job again",
                    slice.sequence
                )))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_target_drops_repeats_and_names_itself_at_a_gap() {
        let (mut router, mut writer) = (Sequences::default(), Sequences::default());
        let mut send = |target, path: &str| {
            let mut partition = Partition::default();
            partition.path = path.to_owned();
            let mut slice =
                PartitionSlice { target, partition: partition.into(), sequence: 0, rows: 0..1 };
            router.stamp(0, &mut slice);
            slice
        };
        let old = ["a", "b", "c"].map(|path| send(WriteTarget::Historical, path));
        let live = ["x", "y", "x", "x"].map(|path| send(WriteTarget::Live, path));
        for slice in [&old[0], &live[1], &live[0]] {
            assert!(writer.accept(0, slice).unwrap());
            assert!(!writer.accept(0, slice).unwrap());
        }
        let mut gap = |slice| writer.accept(0, slice).unwrap_err().to_string();
        assert!(gap(&old[2]).starts_with("the historical target expected batch 1 and got 2"));
        assert!(gap(&live[3]).starts_with("the target of partition `x` expected batch 1"));
    }
}
