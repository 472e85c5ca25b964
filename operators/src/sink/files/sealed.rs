//! What a writer hands to the committer through a checkpoint.

use std::collections::BTreeMap;

use blobflow_runtime::TaskContext;
use blobflow_table::MESSAGE_VERSION;
use paimon::CommitMessage;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::segment::WrittenRow;
use crate::sink::destination::lifecycle::Acknowledgement;

/// The files that one task made durable in one epoch: a [`Committable`] as a checkpoint stores it.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum SealedFiles {
    V1 {
        messages: Vec<ByteBuf>,
        totals: Totals,
        acknowledgements: Vec<Acknowledgement>,
    },
    V2 {
        messages: Vec<ByteBuf>,
        totals: Totals,
        acknowledgements: Vec<Acknowledgement>,
        upserts: Upserts,
    },
}

/// What became of older bytes for which an upsert brought none.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Upserts {
    /// Elements that stayed.
    pub kept: u64,
    /// Values that became NULL, because their URL had changed.
    pub replaced: u64,
}

impl Upserts {
    pub(crate) fn merge(&mut self, other: Self) {
        self.kept += other.kept;
        self.replaced += other.replaced;
    }
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Totals {
    pub rows: u64,
    bytes: u64,
    nulls: BTreeMap<String, u64>,
}

impl Totals {
    pub(crate) fn add(&mut self, row: &WrittenRow) {
        self.rows += 1;
        self.bytes += row.values.iter().filter_map(|value| value.facts.size).sum::<u64>();
        for failure in row.values.iter().flat_map(|value| &value.facts.failures) {
            *self.nulls.entry(failure.reason.to_string()).or_default() += 1;
        }
    }
}

/// Files that are ready for a commit, and what they hold.
#[derive(Default)]
pub(crate) struct Committable {
    pub messages: Vec<CommitMessage>,
    pub totals: Totals,
    pub upserts: Upserts,
    pub acknowledgements: Vec<Acknowledgement>,
}

impl Committable {
    pub(crate) fn merge(&mut self, other: Self) {
        self.messages.extend(other.messages);
        self.totals.rows += other.totals.rows;
        self.totals.bytes += other.totals.bytes;
        for (reason, count) in other.totals.nulls {
            *self.totals.nulls.entry(reason).or_default() += count;
        }
        self.upserts.merge(other.upserts);
        self.acknowledgements.extend(other.acknowledgements);
    }

    pub(crate) fn seal(self) -> paimon::Result<SealedFiles> {
        let Self { messages, totals, upserts, acknowledgements } = self;
        let messages = messages.iter().map(|message| message.serialize().map(ByteBuf::from));
        let messages = messages.collect::<Result<_, _>>()?;
        Ok(SealedFiles::V2 { messages, totals, acknowledgements, upserts })
    }

    pub(crate) fn unseal(files: SealedFiles) -> paimon::Result<Self> {
        let upserts = match files {
            SealedFiles::V1 { .. } => Upserts::default(),
            SealedFiles::V2 { upserts, .. } => upserts,
        };
        let (SealedFiles::V1 { messages, totals, acknowledgements }
        | SealedFiles::V2 { messages, totals, acknowledgements, .. }) = files;
        let messages = messages.iter().map(|it| CommitMessage::deserialize(MESSAGE_VERSION, it));
        Ok(Self {
            messages: messages.collect::<Result<_, _>>()?,
            totals,
            upserts,
            acknowledgements,
        })
    }

    /// Adds the files' contents to the sink's counters.
    pub(crate) fn count(&self, context: &TaskContext) {
        context.counter("committed.rows").add(self.totals.rows);
        context.counter("committed.bytes").add(self.totals.bytes);
        context.counter("committed.kept").add(self.upserts.kept);
        context.counter("committed.replaced_by_null").add(self.upserts.replaced);
        for (reason, count) in &self.totals.nulls {
            context.counter(&format!("committed.null.{reason}")).add(*count);
        }
    }
}
