//! Generates test bodies cheaply. They differ by name and by offset, so misplaced bytes are noticed.

use std::ops::Range;
use std::sync::LazyLock;

use xxhash_rust::xxh3::xxh3_64;

const BLOCK: usize = 8192;
const STARTS: usize = 1 << 16;

static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut noise = vec![0; STARTS + BLOCK];
    fastrand::Rng::with_seed(1).fill(&mut noise);
    noise
});

/// Each block is copied from a random offset in one buffer of noise, and stamped with a unique number.
pub(super) fn slice(name: &str, range: Range<u64>) -> Vec<u8> {
    let seed = xxh3_64(name.as_bytes());
    let mut bytes = Vec::with_capacity(range.end.saturating_sub(range.start) as usize);
    let mut block = [0; BLOCK];
    let mut position = range.start;
    while position < range.end {
        let stamp = fastrand::Rng::with_seed(seed.wrapping_add(position / BLOCK as u64)).u64(..);
        block.copy_from_slice(&NOISE[(stamp >> 48) as usize..][..BLOCK]);
        block[..8].copy_from_slice(&stamp.to_le_bytes());
        let rest = &block[position as usize % BLOCK..];
        let taken = (rest.len() as u64).min(range.end - position);
        bytes.extend_from_slice(&rest[..taken as usize]);
        position += taken;
    }
    bytes
}
