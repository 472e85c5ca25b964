//! What the shard sink and its writers put into a checkpoint.

use std::collections::BTreeMap;

use blobflow_storage::Draft;
use serde::{Deserialize, Serialize};

use super::Sample;

/// The sink's own state. `next` is the next shard's number before the checkpoint's commit.
#[derive(Serialize, Deserialize)]
pub(super) enum Stored {
    V1 { next: u64 },
    V2 { next: u64, settings: String },
}

/// What a writer saves: its open shard, and how many shards with samples it sealed.
#[derive(Serialize, Deserialize)]
pub(super) enum Progress {
    V1 { open: Option<TarDraft>, sealed: u64 },
    V2 { open: Option<ShardDraft>, sealed: u64 },
}

impl Progress {
    /// The writers' open shards, and the sum of their sealed ones.
    pub(super) fn merge(all: Vec<Self>) -> (Vec<ShardDraft>, u64) {
        let parts = all.into_iter().map(|progress| match progress {
            Self::V1 { open, sealed } => (open.map(ShardDraft::from), sealed),
            Self::V2 { open, sealed } => (open, sealed),
        });
        let (open, sealed): (Vec<_>, Vec<_>) = parts.unzip();
        (open.into_iter().flatten().collect(), sealed.into_iter().sum())
    }
}

/// A full shard under its hidden name. Only the runtime uses it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Shard(Sealed);

#[derive(Clone, Debug, Serialize, Deserialize)]
enum Sealed {
    V1(TarDraft),
    V2(ShardDraft),
    EndOfInput,
}

impl Shard {
    pub(super) fn full(draft: ShardDraft) -> Self {
        Self(Sealed::V2(draft))
    }

    /// Tells the commit that a writer has sealed its last shard.
    pub(super) fn end_of_input() -> Self {
        Self(Sealed::EndOfInput)
    }

    /// `None` for the end of input.
    pub(super) fn into_draft(self) -> Option<ShardDraft> {
        match self.0 {
            Sealed::V1(tar) => Some(tar.into()),
            Sealed::V2(draft) => Some(draft),
            Sealed::EndOfInput => None,
        }
    }
}

/// A shard that is not published yet.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct ShardDraft {
    pub tar: Draft,
    pub rows: Draft,
    pub totals: Totals,
    pub last_key: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Totals {
    pub samples: u64,
    pub skipped: u64,
    /// The size of the samples' files.
    pub bytes: u64,
    /// The elements that gave no file, by reason.
    pub nulls: BTreeMap<String, u64>,
}

impl Totals {
    pub(super) fn add(&mut self, sample: &Sample, bytes: u64) {
        *(if sample.is_skipped() { &mut self.skipped } else { &mut self.samples }) += 1;
        self.bytes += bytes;
        for reason in &sample.failures {
            *self.nulls.entry(reason.as_str().to_owned()).or_default() += 1;
        }
    }
}

/// A draft as version 0.1 saved it: one local tar file, with no rows.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct TarDraft {
    name: String,
    samples: u64,
    bytes: u64,
    last_key: String,
}

impl From<TarDraft> for ShardDraft {
    fn from(TarDraft { name, samples, bytes, last_key }: TarDraft) -> Self {
        let totals = Totals { samples, bytes, ..Totals::default() };
        Self { tar: Draft::of(vec![(name, bytes)]), rows: Draft::default(), totals, last_key }
    }
}
