//! What a retry's writer hands to its committer through a checkpoint.

use std::collections::BTreeMap;

use blobflow_fetch::Reason;
use blobflow_operators::sink::Piece;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

#[derive(Serialize, Deserialize)]
pub(super) enum Sealed {
    V1 { messages: Vec<ByteBuf>, totals: Totals },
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
