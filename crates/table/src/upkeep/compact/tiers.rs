//! Chooses which neighbours to merge.
//!
//! A job that merged each new file into one growing file would rewrite that file again and again.
//! A *tiered* merge takes only inputs of similar weight, so each rewrite of a byte puts it into a
//! much larger file, and the number of rewrites is logarithmic.

use std::ops::Range;

/// A tiered merge takes at least this many inputs, as Paimon's own compaction does by default.
pub(super) const FEWEST_INPUTS: usize = 5;
/// The output of a tiered merge is at least this many times as heavy as any input.
const GROWTH: u64 = 3;

/// A file, or several that lie over each other.
pub(super) struct Candidate {
    pub weight: u64,
    /// Whether it needs a rewrite even by itself.
    pub is_due: bool,
}

/// The ranges of `neighbours` to merge, in order.
pub(super) fn choose(neighbours: &[Candidate], tiered: bool) -> Vec<Range<usize>> {
    let (mut chosen, mut undecided) = (Vec::new(), Vec::new());
    undecided.push(0..neighbours.len());
    while let Some(range) = undecided.pop() {
        let weight = |at: &usize| neighbours[*at].weight;
        let Some(heaviest) = range.clone().max_by_key(weight) else { continue };
        let total: u64 = range.clone().map(|at| weight(&at)).sum();
        let is_worthwhile = match tiered {
            true => range.len() >= FEWEST_INPUTS && weight(&heaviest) * GROWTH <= total,
            false => range.len() > 1,
        };
        if is_worthwhile {
            chosen.push(range);
        } else {
            chosen.extend(neighbours[heaviest].is_due.then_some(heaviest..heaviest + 1));
            undecided.extend([range.start..heaviest, heaviest + 1..range.end]);
        }
    }
    chosen.sort_by_key(|range| range.start);
    chosen
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_job_keeps_few_files_and_rewrites_each_row_few_times() {
        let (mut files, mut rewritten, mut added) = (Vec::<Candidate>::new(), 0, 0);
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            for weight in [random.u64(1..100), random.u64(1..100)] {
                files.push(Candidate { weight, is_due: false });
                added += weight;
            }
            for range in choose(&files, true).into_iter().rev() {
                let weight = files[range.clone()].iter().map(|it| it.weight).sum();
                files.splice(range, [Candidate { weight, is_due: false }]);
                rewritten += weight;
            }
            assert!(files.len() <= 32, "{} files", files.len());
        }
        assert!(rewritten <= 8 * added, "{rewritten} rows rewritten for {added}");
    }
}
