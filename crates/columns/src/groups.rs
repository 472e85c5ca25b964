//! Joins rows into groups, also by 64-bit hashes that differ in a few bits.

use blobflow_runtime::{CancellationToken, Cancelled};

/// Below this many hashes for each block, comparing all pairs is quicker than sorting.
const PAIRS_BELOW: usize = 24;

/// Disjoint sets of row numbers. A set's *root* is its least number.
pub struct Groups {
    parents: Vec<u32>,
}

/// A row's hash. It is packed, since there is one for each row.
#[derive(Clone, Copy, Debug)]
#[repr(C, packed(4))]
pub struct Hashed {
    /// The hash.
    pub bits: u64,
    /// The row's number.
    pub row: u32,
}

impl Groups {
    /// Each of this many rows alone.
    pub fn new(rows: u32) -> Self {
        Self { parents: (0..rows).collect() }
    }

    /// The least row of this one's group.
    pub fn root(&mut self, mut row: u32) -> u32 {
        while self.parents[row as usize] != row {
            let above = self.parents[self.parents[row as usize] as usize];
            self.parents[row as usize] = above;
            row = above;
        }
        row
    }

    /// Puts two rows' groups together, and tells whether they were apart.
    pub fn join(&mut self, one: u32, other: u32) -> bool {
        let (one, other) = (self.root(one), self.root(other));
        self.parents[one.max(other) as usize] = one.min(other);
        one != other
    }

    /// Each row's root.
    pub fn into_roots(mut self) -> Vec<u32> {
        for row in 0..self.parents.len() {
            self.parents[row] = self.parents[self.parents[row] as usize];
        }
        self.parents
    }

    /// Joins all rows whose hashes differ in at most `distance` bits.
    ///
    /// If the bits are dealt into `distance + 1` blocks, two such hashes agree in a whole block. So it
    /// sorts by each block in turn, and searches each run of equal blocks in the same way.
    pub fn join_near(
        &mut self,
        hashes: &mut [Hashed],
        distance: u32,
        stop: &CancellationToken,
    ) -> Result<(), Cancelled> {
        let (Some(first), blocks) = (hashes.first().copied(), distance as usize + 1) else {
            return Ok(());
        };
        let varying = hashes.iter().fold(0, |all, it| all | (it.bits ^ first.bits));
        if varying.count_ones() <= distance {
            hashes.iter().for_each(|it| _ = self.join(first.row, it.row));
            return Ok(());
        }
        // Blocks of a bit or two leave more to search than there was.
        let is_futile = 1 << (varying.count_ones() as usize / blocks).min(16) <= blocks;
        if hashes.len() < if is_futile { 4096 } else { PAIRS_BELOW * blocks } {
            self.join_pairs(hashes, distance);
            return Ok(());
        }
        if stop.is_cancelled() {
            return Err(Cancelled);
        }
        // Neighbouring bits of a perceptual hash go together, so each block takes bits from all over.
        let mut masks = vec![0_u64; blocks];
        for (nth, bit) in (0..64).filter(|bit| varying >> bit & 1 == 1).enumerate() {
            masks[nth % blocks] |= 1 << bit;
        }
        for mask in masks {
            let root = self.root(first.row);
            if hashes.iter().all(|it| self.root(it.row) == root) {
                break;
            }
            hashes.sort_unstable_by_key(|it| it.bits & mask);
            for run in hashes.chunk_by_mut(|one, next| (one.bits ^ next.bits) & mask == 0) {
                if run.len() > 1 {
                    self.join_near(run, distance, stop)?;
                }
            }
        }
        Ok(())
    }

    fn join_pairs(&mut self, hashes: &[Hashed], distance: u32) {
        for (nth, one) in hashes.iter().enumerate() {
            for other in
                hashes[..nth].iter().filter(|it| (it.bits ^ one.bits).count_ones() <= distance)
            {
                self.join(one.row, other.row);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::order::derive_seed;

    #[test]
    fn the_search_finds_what_comparing_all_pairs_does() {
        for (seed, distance) in [(0, 0), (1, 1), (2, 4), (3, 4), (4, 9), (5, 16)] {
            let mut hashes = Vec::<Hashed>::new();
            for row in 0..3000 {
                let random = |nth: u64| derive_seed(seed, u64::from(row) * 32 + nth);
                // Most are an earlier one with some bits flipped, and a few seeds have few bits at all.
                let earlier = hashes.get(random(0) as usize % 2000).map_or(random(1), |it| it.bits);
                let flips =
                    (0..random(2) % u64::from(distance + 4)).map(|nth| 1 << (random(3 + nth) % 64));
                let bits = flips.fold(earlier, |bits, flip: u64| bits ^ flip);
                hashes.push(Hashed { bits: bits >> (seed % 2 * 30), row });
            }
            let (mut found, mut expected) = (Groups::new(3000), Groups::new(3000));
            expected.join_pairs(&hashes, distance);
            found.join_near(&mut hashes, distance, &CancellationToken::new()).unwrap();
            assert_eq!(found.into_roots(), expected.into_roots(), "seed {seed}");
        }
    }
}
