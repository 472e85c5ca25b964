//! Counts numbers in bins that double in width.

use std::collections::BTreeMap;

/// Bin 0 holds only 0, and bin N the numbers from 2^(N-1) up to but not including 2^N.
#[derive(Default)]
pub(super) struct Histogram(BTreeMap<u32, u64>);

impl Histogram {
    pub(super) fn add(&mut self, number: u64) {
        *self.0.entry(u64::BITS - number.leading_zeros()).or_default() += 1;
    }

    /// The name and count of each bin from the lowest to the highest in use. `show` names a bound.
    pub(super) fn bins(&self, show: impl Fn(u64) -> String) -> Vec<(String, u64)> {
        let used = || self.0.keys().copied().filter(|bin| *bin > 0);
        let bin = |bin: u32| {
            let low = 1_u64 << (bin - 1);
            let name = format!("{} – {}", show(low), show(low.saturating_mul(2)));
            (name, self.0.get(&bin).copied().unwrap_or(0))
        };
        let zeros = self.0.get(&0).map(|count| (show(0), *count));
        let range = used().min().unwrap_or(1)..=used().max().unwrap_or(0);
        zeros.into_iter().chain(range.map(bin)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bin_includes_its_lower_bound_and_gaps_are_shown() {
        let mut histogram = Histogram::default();
        assert_eq!(histogram.bins(|it| it.to_string()), []);
        [0, 4, 7, 16].into_iter().for_each(|number| histogram.add(number));
        let wanted = [("0", 1), ("4 – 8", 2), ("8 – 16", 0), ("16 – 32", 1)];
        assert_eq!(histogram.bins(|it| it.to_string()), wanted.map(|(name, n)| (name.into(), n)));
    }
}
