//! Commits offsets to the consumer group, for lag monitors. Nothing ever reads them back.

use std::sync::{Arc, mpsc};
use std::{io, thread};

use rdkafka::Offset;
use rdkafka::consumer::{CommitMode, Consumer};
use tokio::sync::oneshot;

use crate::client::Client;
use crate::position::Positions;

/// Commits on a thread of its own, so that a slow coordinator holds up no records.
pub(crate) struct Group(mpsc::Sender<(Positions, oneshot::Sender<()>)>);

impl Group {
    pub fn start(client: Arc<Client>) -> io::Result<Self> {
        let (requests, received) = mpsc::channel::<(Positions, oneshot::Sender<()>)>();
        thread::Builder::new().name("kafka-group".to_owned()).spawn(move || {
            let mut is_failing = false;
            while let Ok(oldest) = received.recv() {
                let (positions, done) = received.try_iter().last().unwrap_or(oldest);
                // Unchanged offsets are committed too, or the broker would let them expire.
                let offsets = positions.iter().map(|(id, at)| (*id, Offset::Offset(at.offset())));
                let commit = |list| client.consumer.commit(&list, CommitMode::Sync);
                let failure = client.list(offsets).and_then(commit).err();
                if let Some(error) = failure.as_ref().filter(|_| !is_failing) {
                    tracing::warn!(
                        "cannot commit offsets to the Kafka group, so its lag is out of date; no \
                         record is affected: {error}"
                    );
                }
                is_failing = failure.is_some();
                let _ = done.send(());
            }
        })?;
        Ok(Self(requests))
    }

    /// The receiver ends when the commit has been tried, or a later one has replaced it.
    pub fn commit(&self, positions: Positions) -> oneshot::Receiver<()> {
        let (done, tried) = oneshot::channel();
        if !positions.is_empty() {
            let _ = self.0.send((positions, done));
        }
        tried
    }
}
