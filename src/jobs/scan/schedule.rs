//! Deals the positions of an epoch to ranks, so that every rank gets the same number of batches.

use std::ops::Range;

use serde::Deserialize;

/// One rank's part in an epoch.
///
/// In each *step* every rank takes one batch, and those batches are neighbours in the order. So a
/// single position says how far all ranks are, and other ranks can go on from it.
#[derive(Clone, Debug, Deserialize)]
pub struct Epoch {
    pub(super) number: u64,
    /// For the random choices of transforms, if there is no shuffle.
    pub(super) seed: u64,
    batch_size: u64,
    rank: u64,
    world_size: u64,
    /// Whether to leave out a last step that is not full.
    drop_last: bool,
    /// How many rows the ranks have taken already.
    pub(super) start: u64,
    /// How many rows the epoch had then.
    pub(super) rows: Option<u64>,
}

impl Epoch {
    /// How many of the rows that are `left` the next step takes.
    fn step(&self, left: u64) -> u64 {
        let (ranks, full) = (self.world_size, self.batch_size.saturating_mul(self.world_size));
        match left.checked_sub(full) {
            None if self.drop_last => 0,
            None => left,
            Some(rest) if self.drop_last || rest == 0 || rest >= ranks => full,
            // The rest would leave a rank with nothing, so the last two steps share it.
            Some(_) if left >= 2 * ranks => left.div_ceil(2),
            Some(_) => left,
        }
    }

    /// This rank's batch in the step from `start`, and where that step ends.
    pub(super) fn batch(&self, start: u64, rows: u64) -> Option<(Range<u64>, u64)> {
        let step = self.step(rows.saturating_sub(start));
        let batch = share(step, self.rank, self.world_size);
        (step > 0).then_some((start + batch.start..start + batch.end, start + step))
    }

    pub(super) fn is_valid(&self) -> bool {
        self.batch_size > 0 && self.rank < self.world_size
    }

    /// How many batches each rank has in a whole epoch of this many rows.
    pub fn batches(&self, rows: u64) -> u64 {
        let full = self.batch_size.saturating_mul(self.world_size);
        // Only the last two steps can be short.
        let (mut count, mut left) = ((rows / full).saturating_sub(1), rows);
        left -= count * full;
        while let step @ 1.. = self.step(left) {
            (count, left) = (count + 1, left - step);
        }
        count
    }
}

/// Share `index` of `count` even shares of this many rows.
pub(super) fn share(rows: u64, index: u64, count: u64) -> Range<u64> {
    let bound = |index: u64| (u128::from(rows) * u128::from(index)).div_ceil(count.into()) as u64;
    bound(index)..bound(index + 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn batches(epoch: &Epoch, start: u64, rows: u64) -> Vec<(Range<u64>, u64)> {
        std::iter::successors(epoch.batch(start, rows), |last| epoch.batch(last.1, rows)).collect()
    }

    #[test]
    fn ranks_get_each_row_once_and_as_many_batches_from_any_step() {
        for (rows, batch_size, world_size, drop_last) in (0..60).flat_map(|rows| {
            (1..5).flat_map(move |size| {
                (1..6).flat_map(move |ranks| [false, true].map(|drops| (rows, size, ranks, drops)))
            })
        }) {
            let case = format!("{rows} rows in {world_size} x {batch_size}, {drop_last}");
            let epoch = |rank| Epoch {
                number: 0,
                seed: 0,
                batch_size,
                rank,
                world_size,
                drop_last,
                start: 0,
                rows: None,
            };
            let mut seen = Vec::new();
            for epoch in (0..world_size).map(epoch) {
                let all = batches(&epoch, 0, rows);
                assert_eq!(all.len() as u64, epoch.batches(rows), "{case}");
                for (nth, (batch, end)) in all.iter().enumerate() {
                    let size = batch.end - batch.start;
                    assert!(size > 0 || rows < world_size, "{case}");
                    assert!(
                        size <= batch_size.max(2) && (size == batch_size || !drop_last),
                        "{case}"
                    );
                    assert_eq!(batches(&epoch, *end, rows), all[nth + 1..], "{case}");
                    seen.extend(batch.clone());
                }
            }
            seen.sort_unstable();
            let dropped = if drop_last { rows % (batch_size * world_size) } else { 0 };
            assert!(seen.into_iter().eq(0..rows - dropped), "{case}");
        }
    }
}
