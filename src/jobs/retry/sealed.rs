//! What a retry's writer hands to its committer through a checkpoint.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex};

use blobflow_fetch::Reason;
use blobflow_operators::sink::Piece;
use paimon::spec::DataFileMeta;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::patches::Patched;

/// The patches themselves go by [`Handover`], because no later run commits them.
#[derive(Serialize, Deserialize)]
pub(super) enum Sealed {
    V1 {
        messages: Vec<ByteBuf>,
        totals: Totals,
    },
    /// `patched_after` is the snapshot whose rows the checkpoint's patches belong to, if it has any.
    V2 {
        patched_after: Option<i64>,
        totals: Totals,
    },
}

/// Each checkpoint's patches, with their layers.
pub(super) type Handover = Arc<Mutex<VecDeque<Vec<Patched<Vec<DataFileMeta>>>>>>;

impl Sealed {
    pub fn into_parts(self) -> (Option<i64>, Totals) {
        match self {
            Self::V1 { messages, totals } => ((!messages.is_empty()).then_some(0), totals),
            Self::V2 { patched_after, totals } => (patched_after, totals),
        }
    }
}

/// What to add to each counter, by name, once the commit is done.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Totals(pub BTreeMap<String, u64>);

impl Totals {
    pub(super) fn add<'a>(&mut self, pieces: impl Iterator<Item = &'a Piece>, failed: &[Reason]) {
        let mut add = |name: String, amount| *self.0.entry(name).or_default() += amount;
        for piece in pieces {
            if let Piece::Fetched(body) = piece {
                add("committed.filled".into(), 1);
                add("committed.bytes".into(), body.size());
            }
        }
        failed.iter().for_each(|reason| add(format!("committed.null.{reason}"), 1));
        add("committed.rows".into(), 1);
    }
}
