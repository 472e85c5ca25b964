//! What a writer hands to the committer through a checkpoint.

use std::collections::BTreeMap;

use blobflow_runtime::TaskContext;
use blobflow_table::MESSAGE_VERSION;
use paimon::CommitMessage;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::appender::WrittenRow;
use crate::sink::routing::lifecycle::Acknowledgement;

/// The files that one task made durable in one epoch. Only the runtime uses it.
#[derive(Debug, Serialize, Deserialize)]
pub struct SealedFiles(Stored);

#[derive(Debug, Serialize, Deserialize)]
enum Stored {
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
pub(super) struct Upserts {
    /// Elements that stayed.
    pub kept: u64,
    /// Values that became NULL, because their URL had changed.
    pub replaced: u64,
}

impl Upserts {
    pub(super) fn merge(&mut self, other: Self) {
        self.kept += other.kept;
        self.replaced += other.replaced;
    }
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Totals {
    rows: u64,
    bytes: u64,
    nulls: BTreeMap<String, u64>,
}

impl Totals {
    pub(super) fn add(&mut self, row: &WrittenRow) {
        self.rows += 1;
        self.bytes += row.values.iter().filter_map(|value| value.facts.size).sum::<u64>();
        for failure in row.values.iter().flat_map(|value| &value.facts.failures) {
            *self.nulls.entry(failure.reason.to_string()).or_default() += 1;
        }
    }

    pub(super) fn merge(&mut self, other: Self) {
        self.rows += other.rows;
        self.bytes += other.bytes;
        other
            .nulls
            .into_iter()
            .for_each(|(reason, count)| *self.nulls.entry(reason).or_default() += count);
    }
}

impl SealedFiles {
    pub(super) fn new(
        messages: &[CommitMessage],
        (totals, upserts): (Totals, Upserts),
        acknowledgements: Vec<Acknowledgement>,
    ) -> paimon::Result<Self> {
        let messages = messages.iter().map(|message| message.serialize().map(ByteBuf::from));
        Ok(Self(Stored::V2 {
            messages: messages.collect::<Result<_, _>>()?,
            totals,
            acknowledgements,
            upserts,
        }))
    }

    pub(crate) fn messages(&self) -> paimon::Result<Vec<CommitMessage>> {
        let (Stored::V1 { messages, .. } | Stored::V2 { messages, .. }) = &self.0;
        messages.iter().map(|bytes| CommitMessage::deserialize(MESSAGE_VERSION, bytes)).collect()
    }

    pub(crate) fn rows(&self) -> u64 {
        let (Stored::V1 { totals, .. } | Stored::V2 { totals, .. }) = &self.0;
        totals.rows
    }

    pub(crate) fn acknowledgements(&self) -> &[Acknowledgement] {
        let (Stored::V1 { acknowledgements, .. } | Stored::V2 { acknowledgements, .. }) = &self.0;
        acknowledgements
    }

    /// Adds the files' contents to the sink's counters.
    pub(crate) fn count(&self, context: &TaskContext) {
        let (Stored::V1 { totals, .. } | Stored::V2 { totals, .. }) = &self.0;
        context.counter("committed.rows").add(totals.rows);
        context.counter("committed.bytes").add(totals.bytes);
        if let Stored::V2 { upserts, .. } = &self.0 {
            context.counter("committed.kept").add(upserts.kept);
            context.counter("committed.replaced_by_null").add(upserts.replaced);
        }
        for (reason, count) in &totals.nulls {
            context.counter(&format!("committed.null.{reason}")).add(*count);
        }
    }
}
