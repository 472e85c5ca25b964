//! The writer behind the sink's own router, which checks each target's sequence.

use blobflow_runtime::{Load, SinkWriter, Snapshot, TaskError, async_trait};

use crate::sink::routing::dispatch::RoutedBatch;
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
    type In = RoutedBatch;
    type Sealed = SealedFiles;

    async fn write(&mut self, routed_batches: Vec<RoutedBatch>) -> Result<(), TaskError> {
        for mut routed in routed_batches {
            for slice in std::mem::take(&mut routed.slices) {
                if self.sequences.accept(routed.sender, &slice)? {
                    routed.slices.push(slice);
                }
            }
            self.writer.accept(routed).await?;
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
