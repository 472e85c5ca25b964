//! Starts writing a growing file to disk early, so that its final sync has little left to do.

use std::fs::File;
use std::num::NonZeroU64;

use rustix::fs::{Advice, fadvise};

/// Writeback is started each time that a file has grown by this much.
pub(crate) const PIECE: u64 = 4 << 20;
/// How far back to drop pages from the page cache. Earlier pieces are on disk by now, and freeing
/// their pages keeps a large file from pushing everything else out of the cache.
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
