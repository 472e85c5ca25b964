//! Shuffles any number of rows without keeping anything for each.
//!
//! A saved position counts places in this order, so it must never change between releases.

/// A Feistel network with fewer bits than this in each half mixes badly.
const LEAST_HALF_BITS: u32 = 4;
const ROUNDS: usize = 8;

/// Which row stands at each position.
///
/// ```
/// use blobflow_columns::order::Order;
///
/// let order = Order::shuffled(5, 7, 1);
/// let mut rows: Vec<_> = (0..5).map(|position| order.row_at(position)).collect();
/// rows.sort();
/// assert_eq!(rows, [0, 1, 2, 3, 4]);
/// ```
#[derive(Clone, Debug)]
pub struct Order {
    rows: u64,
    block: u64,
    /// The first block starts at this row, so that blocks have other rows under another seed.
    rotation: u64,
    keys: Option<[u64; ROUNDS]>,
}

impl Order {
    /// The rows as they are.
    pub fn plain(rows: u64) -> Self {
        Self { rows, block: 1, rotation: 0, keys: None }
    }

    /// A permutation of `rows` rows, in which runs of `block` neighbours stay together.
    pub fn shuffled(rows: u64, seed: u64, block: u64) -> Self {
        let keys = std::array::from_fn(|round| derive_seed(seed, round as u64));
        let rotation = derive_seed(seed, ROUNDS as u64) % rows.max(1);
        Self { rows, block: block.max(1), rotation, keys: Some(keys) }
    }

    /// `position` must be below the number of rows.
    pub fn row_at(&self, position: u64) -> u64 {
        let Some(keys) = &self.keys else { return position };
        let (blocks, mut block) = (self.rows / self.block, position / self.block);
        // The rows that fill no block stay at the end.
        if block < blocks {
            let half = (u64::BITS - blocks.leading_zeros()).div_ceil(2).max(LEAST_HALF_BITS);
            // The network permutes a power of four. Its cycles lead back below `blocks`.
            block = feistel(block, half, keys);
            while block >= blocks {
                block = feistel(block, half, keys);
            }
        }
        (block * self.block + position % self.block + self.rotation) % self.rows
    }
}

fn feistel(value: u64, half: u32, keys: &[u64]) -> u64 {
    let mask = (1 << half) - 1;
    let round = |(left, right): (u64, u64), key: &u64| (right, left ^ (mix(right ^ key) & mask));
    let (left, right) = keys.iter().fold((value >> half, value & mask), round);
    left << half | right
}

/// The `nth` of many unrelated seeds that follow from `seed`.
pub fn derive_seed(seed: u64, nth: u64) -> u64 {
    mix(mix(seed).wrapping_add(nth.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15)))
}

/// SplitMix64's finaliser.
fn mix(mut value: u64) -> u64 {
    value = (value ^ (value >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    value = (value ^ (value >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ (value >> 31)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn all(rows: u64, seed: u64, block: u64) -> Vec<u64> {
        let order = Order::shuffled(rows, seed, block);
        (0..rows).map(|position| order.row_at(position)).collect()
    }

    #[test]
    fn every_row_comes_once() {
        for rows in (0..70).chain([255, 256, 257, 4097]) {
            for block in [1, 2, 16, 5000] {
                let mut found = all(rows, rows, block);
                found.sort_unstable();
                assert!(found.into_iter().eq(0..rows), "{rows} in blocks of {block}");
            }
        }
    }

    #[test]
    fn the_order_of_a_seed_never_changes() {
        assert_eq!(all(10, 1, 1), [0, 7, 3, 8, 1, 9, 6, 5, 4, 2]);
        assert_eq!(all(10, 1, 4), [3, 4, 5, 6, 7, 8, 9, 0, 1, 2]);
        assert_eq!(Order::shuffled(100_000_000, 7, 1).row_at(99_999_999), 37_022_112);
    }

    #[test]
    fn each_order_of_four_rows_is_about_as_likely() {
        let mut counts = std::collections::HashMap::<_, u32>::new();
        (0..4800).for_each(|seed| *counts.entry(all(4, seed, 1)).or_default() += 1);
        assert_eq!(counts.len(), 24);
        assert!(counts.values().all(|count| (140..260).contains(count)), "{counts:?}");
    }

    #[test]
    fn neighbours_come_from_anywhere() {
        let rows = all(100_000, 3, 1);
        let mut steps = [0; 10];
        for pair in rows.windows(2) {
            steps[((pair[1] + 100_000 - pair[0]) % 100_000 / 10_000) as usize] += 1;
        }
        assert!(steps.iter().all(|count| (9600..10_400).contains(count)), "{steps:?}");
    }
}
