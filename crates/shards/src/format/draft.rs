//! What the shard sink and its writers put into a checkpoint.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use blobflow_runtime::TaskError;
use blobflow_storage::{Draft, Folder};
use serde::{Deserialize, Serialize};

use crate::index;
use crate::sample::Sample;

/// The sink's own state before the checkpoint's commit: the next shard's number, and the stems of
/// the index files that belong to no shard.
#[derive(Serialize, Deserialize)]
pub(crate) enum Stored {
    V1 { next: u64 },
    V2 { next: u64, settings: String },
    V3 { next: u64, settings: String, index_only: BTreeSet<String> },
}

/// What a writer saves: its open shard, and what it sealed. Before `V3` that is the number of
/// shards with samples.
#[derive(Serialize, Deserialize)]
pub(crate) enum WriterState {
    V1 { open: Option<TarDraft>, sealed: u64 },
    V2 { open: Option<UncheckedDraft>, sealed: u64 },
    V3 { open: Option<ShardDraft>, sealed: Vec<Kind> },
}

/// What a commit makes of a [`Shard`].
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) enum Kind {
    Samples,
    IndexOnly,
    EndOfInput,
}

impl WriterState {
    /// The writers' open shards, and their sealed ones in the order of the commit.
    pub(crate) fn merge(all: Vec<Self>) -> (Vec<ShardDraft>, Vec<Kind>) {
        let shards = |count| vec![Kind::Samples; count as usize];
        let parts = all.into_iter().map(|progress| match progress {
            Self::V1 { open, sealed } => (open.map(ShardDraft::from), shards(sealed)),
            Self::V2 { open, sealed } => (open.map(ShardDraft::from), shards(sealed)),
            Self::V3 { open, sealed } => (open, sealed),
        });
        let (open, sealed): (Vec<_>, Vec<_>) = parts.unzip();
        (open.into_iter().flatten().collect(), sealed.concat())
    }
}

/// A full shard under its hidden name. Only the runtime uses it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Shard(Sealed);

#[derive(Clone, Debug, Serialize, Deserialize)]
enum Sealed {
    V1(TarDraft),
    V2(UncheckedDraft),
    EndOfInput,
    V3(ShardDraft),
}

impl Shard {
    pub(crate) fn full(draft: ShardDraft) -> Self {
        Self(Sealed::V3(draft))
    }

    /// Tells the commit that a writer has sealed its last shard.
    pub(crate) fn end_of_input() -> Self {
        Self(Sealed::EndOfInput)
    }

    /// `None` for the end of input.
    pub(crate) fn into_draft(self) -> Option<ShardDraft> {
        match self.0 {
            Sealed::V1(tar) => Some(tar.into()),
            Sealed::V2(draft) => Some(draft.into()),
            Sealed::V3(draft) => Some(draft),
            Sealed::EndOfInput => None,
        }
    }
}

/// A shard that is not published yet.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct ShardDraft<Files = Draft> {
    pub tar: Files,
    pub rows: Files,
    pub totals: Totals,
    pub last_key: String,
}

/// One whose pieces have only names and sizes.
type UncheckedDraft = ShardDraft<Vec<(String, u64)>>;

impl From<UncheckedDraft> for ShardDraft {
    fn from(ShardDraft { tar, rows, totals, last_key }: UncheckedDraft) -> Self {
        Self { tar: Draft::of(tar), rows: Draft::of(rows), totals, last_key }
    }
}

impl ShardDraft {
    pub(crate) fn kind(&self) -> Kind {
        if self.totals.samples > 0 { Kind::Samples } else { Kind::IndexOnly }
    }

    /// Reads it through, and names the piece that is damaged. It blocks.
    pub(crate) fn verify(&self, folder: &Folder) -> Result<(), TaskError> {
        io::copy(&mut self.rows.reader(folder), &mut io::sink())?;
        // Where a piece has no checksum, only the structure of its content shows damage.
        index::for_each_batch(self.rows.reader(folder), |_| Ok(()))?;
        let mut tar = self.tar.reader(folder);
        let flaw = tar::Archive::new(&mut tar).entries()?.find_map(Result::err);
        if let Some(flaw) = flaw {
            return Err(tar.fault(flaw).into());
        }
        Ok(io::copy(&mut tar, &mut io::sink()).map(drop)?)
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Totals {
    pub samples: u64,
    pub skipped: u64,
    /// The size of the samples' files.
    pub bytes: u64,
    /// The elements that gave no file, by reason.
    pub nulls: BTreeMap<String, u64>,
}

impl Totals {
    pub(crate) fn add(&mut self, sample: &Sample, bytes: u64) {
        *(if sample.is_skipped() { &mut self.skipped } else { &mut self.samples }) += 1;
        self.bytes += bytes;
        for reason in &sample.failures {
            *self.nulls.entry(reason.as_str().to_owned()).or_default() += 1;
        }
    }
}

/// A draft as version 0.1 saved it: one local tar file, with no rows.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct TarDraft {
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
