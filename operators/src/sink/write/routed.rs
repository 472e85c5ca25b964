//! The writer behind the sink's own router, which checks each target's sequence.

use blobflow_runtime::{Load, SinkWriter, Snapshot, TaskError, async_trait};

use crate::sink::routing::dispatch::Shipment;
use crate::sink::routing::sequence::Sequences;
use crate::sink::{BlobWriter, SealedFiles};

pub(crate) struct RoutedWriter {
    writer: BlobWriter,
    sequences: Sequences,
}

impl RoutedWriter {
    pub(crate) fn new(writer: BlobWriter) -> Self {
        Self { writer, sequences: Sequences::default() }
    }
}

#[async_trait]
impl SinkWriter for RoutedWriter {
    type In = Shipment;
    type Sealed = SealedFiles;

    async fn write(&mut self, shipments: Vec<Shipment>) -> Result<(), TaskError> {
        for mut shipment in shipments {
            for parcel in std::mem::take(&mut shipment.parcels) {
                if self.sequences.accept(shipment.sender, &parcel)? {
                    shipment.parcels.push(parcel);
                }
            }
            self.writer.accept(shipment).await?;
        }
        Ok(())
    }

    async fn seal(&mut self, unfinished: &mut Snapshot) -> Result<Vec<SealedFiles>, TaskError> {
        self.sequences = Sequences::default();
        self.writer.seal(unfinished).await
    }

    fn load(&self) -> Load {
        self.writer.load()
    }

    fn end_of_input(&mut self) {
        self.writer.end_of_input();
    }

    async fn ready(&mut self) {
        self.writer.ready().await;
    }

    async fn advance(&mut self) -> Result<(), TaskError> {
        self.writer.advance().await
    }
}
