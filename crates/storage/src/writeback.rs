//! Keeps the disk busy while a file grows, so that little is left for its sync.

use std::fs::File;
use std::num::NonZeroU64;

use rustix::fs::{Advice, fadvise};

/// The disk starts on a file each time that it has grown by this much.
pub(super) const PIECE: u64 = 4 << 20;
/// Earlier pieces within this distance are on disk by now. Freeing their pages lets the next piece
/// reuse them, instead of pushing everything else out of the page cache.
const LOOK_BACK: u64 = 8 * PIECE;

/// Call it after `file` has grown from `before` to `size` bytes. It never waits for the write.
pub fn after_growth(file: &File, before: u64, size: u64) {
    if before / PIECE != size / PIECE {
        let start = before.saturating_sub(LOOK_BACK) / PIECE * PIECE;
        // It is only a hint, and the sync reports any fault.
        let _ =
            fadvise(file, start, NonZeroU64::new(size / PIECE * PIECE - start), Advice::DontNeed);
    }
}
