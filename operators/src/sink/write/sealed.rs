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
    V1 { messages: Vec<ByteBuf>, totals: Totals, acknowledgements: Vec<Acknowledgement> },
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
        self.bytes += row.values.iter().filter_map(|value| value.size).sum::<u64>();
        for failure in row.values.iter().flat_map(|value| &value.failures) {
            *self.nulls.entry(failure.reason.to_string()).or_default() += 1;
        }
    }
}

impl SealedFiles {
    pub(super) fn new(
        messages: &[CommitMessage],
        totals: Totals,
        acknowledgements: Vec<Acknowledgement>,
    ) -> paimon::Result<Self> {
        let messages = messages.iter().map(|message| message.serialize().map(ByteBuf::from));
        Ok(Self(Stored::V1 {
            messages: messages.collect::<Result<_, _>>()?,
            totals,
            acknowledgements,
        }))
    }

    pub(crate) fn messages(&self) -> paimon::Result<Vec<CommitMessage>> {
        let Stored::V1 { messages, .. } = &self.0;
        messages.iter().map(|bytes| CommitMessage::deserialize(MESSAGE_VERSION, bytes)).collect()
    }

    pub(crate) fn rows(&self) -> u64 {
        let Stored::V1 { totals, .. } = &self.0;
        totals.rows
    }

    /// Whether a failed fetch left a NULL in any row.
    pub(crate) fn has_nulls(&self) -> bool {
        let Stored::V1 { totals, .. } = &self.0;
        !totals.nulls.is_empty()
    }

    pub(crate) fn acknowledgements(&self) -> &[Acknowledgement] {
        let Stored::V1 { acknowledgements, .. } = &self.0;
        acknowledgements
    }

    /// Adds the files' contents to the sink's counters.
    pub(crate) fn count(&self, context: &TaskContext) {
        let Stored::V1 { totals, .. } = &self.0;
        context.counter("committed.rows").add(totals.rows);
        context.counter("committed.bytes").add(totals.bytes);
        for (reason, count) in &totals.nulls {
            context.counter(&format!("committed.null.{reason}")).add(*count);
        }
    }
}
