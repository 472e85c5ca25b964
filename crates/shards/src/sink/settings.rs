//! What shapes the shards of a sink.

use crate::format::layout::Layout;

/// What the builder methods set, and what a download adds.
#[derive(Clone, Default)]
#[doc(hidden)]
pub struct ShardSettings {
    pub layout: Layout,
    pub has_format: bool,
    pub most_samples: Option<u64>,
    pub most_bytes: Option<u64>,
    /// Whether rows may have the same key. Only the first then gets a sample.
    pub keys_may_repeat: bool,
    /// Whether what the run does depends on the index files, so that none may be missing.
    pub needs_index: bool,
    /// Whether the run fetches again the rows that the index files list as skipped.
    pub retries_failed: bool,
    /// Whether a resume may have other settings, because nothing has been written.
    pub may_start_over: bool,
    /// What else shapes the samples, as text. A resume with other settings is refused.
    pub samples: String,
}
