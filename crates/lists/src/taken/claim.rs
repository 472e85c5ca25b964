//! A job's claim on a list, as the log stores it, and its progress there, as a checkpoint does.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::choosing::SavedChoice;
use crate::formats::{Outline, Part, Shard};

/// Who reads a list, and which of its rows. All shards of a job are the same claimant.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Claimant {
    pub job: String,
    /// The folder of the job's state folder, unless it is the dataset's own.
    pub root: Option<String>,
    pub shards: u64,
    /// Empty unless the shards split the list by host.
    pub host_column: String,
    /// The settings that leave rows out for good, from [`SavedChoice::stored_rows`].
    pub choice: String,
}

impl Claimant {
    /// The job whose shard keeps its state in `state`. `home` is the dataset's own folder for states,
    /// or `None` if it has only one job.
    pub fn new(state: &Path, home: Option<&Path>, shard: Shard, choice: &SavedChoice) -> Self {
        let mut claimant = Self {
            shards: shard.count,
            host_column: choice.host_shard.iter().map(|it| it.column.to_lowercase()).collect(),
            choice: choice.stored_rows(),
            ..Self::default()
        };
        if let Some(home) = home {
            let state = match blobflow_storage::as_url(state) {
                Some(_) => state.to_owned(),
                None => std::path::absolute(state).unwrap_or_else(|_| state.to_owned()),
            };
            let name = state.file_name().unwrap_or_default().to_string_lossy();
            let family = name.strip_suffix(&format!("-shard-{}", shard.index));
            claimant.job = family.filter(|_| shard.count > 1).unwrap_or(&name).to_owned();
            let root = state.parent().filter(|root| *root != home);
            claimant.root = root.map(|root| root.to_string_lossy().into());
        }
        claimant
    }

    pub fn splits_like(&self, other: &Self) -> bool {
        (self.shards, &self.host_column) == (other.shards, &other.host_column)
    }

    pub fn describe_split(&self) -> String {
        let by_host = if self.host_column.is_empty() { "" } else { " by host" };
        format!("{} shard{}{by_host}", self.shards, if self.shards == 1 { "" } else { "s" })
    }

    pub fn describe(&self) -> String {
        if self.job.is_empty() { "an earlier run".to_owned() } else { format!("job {}", self.job) }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Claim {
    pub by: Claimant,
    /// Where the list was.
    pub file: String,
    /// The size and the digest of the file as it is stored. A pipe has none.
    pub stored: Option<(u64, u64)>,
    /// Recognises the same untouched file without reading it.
    pub stamp: Option<u64>,
    /// For what is no text, what the digest covers. No shard reads all of a Parquet file.
    pub part: Option<Part>,
    /// For text, which is decompressed and decoded first.
    pub text: Option<Outline>,
    /// The records up to this offset in the text were taken before.
    pub from: u64,
    /// Decides which shard gets which record of the text.
    pub deal: u64,
    /// Rises from claim to claim. It is 0 for all from before the log.
    pub order: u64,
    /// The job's filter let no row through, so the list is free again.
    pub is_void: bool,
}

impl Claim {
    /// It rises while a pipe or a followed list grows.
    pub fn size(&self) -> u64 {
        self.text.as_ref().map(|text| text.size).or(self.stored.map(|it| it.0)).unwrap_or(0)
    }

    pub fn end(&self) -> Reach {
        Reach::end(self.size())
    }
}

/// How far one shard has read a claimed list.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Reach {
    /// The end of the last record in the text.
    pub offset: u64,
    pub has_ended: bool,
}

impl Reach {
    pub fn end(size: u64) -> Self {
        Self { offset: size, has_ended: true }
    }
}

/// A shard's progress in the claims that it has not yet marked done, by their ids.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Reaches {
    pub claims: BTreeMap<u64, Reach>,
    /// All that has come through each pipe. The log follows after the commit.
    pub pipes: BTreeMap<u64, Outline>,
}

impl Reaches {
    pub fn advance(&mut self, to: Self) {
        for (id, reach) in to.claims {
            let known = self.claims.entry(id).or_default();
            *known = reach.max(*known);
        }
        for (id, text) in to.pipes {
            let known = self.pipes.entry(id).or_default();
            if known.size < text.size {
                *known = text;
            }
        }
    }
}
