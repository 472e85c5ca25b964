//! One task's side of the sink, which holds records until the next checkpoint.

use blobflow_runtime::{Load, SinkWriter, Snapshot, TaskContext, TaskError, async_trait};

use super::limits::Limits;
use super::{Encode, NewRecord};

/// One task of a [`KafkaSink`](super::KafkaSink).
pub struct KafkaWriter<T> {
    encode: Encode<T>,
    limits: Limits,
    memory: usize,
    context: TaskContext,
    held: Vec<Vec<NewRecord>>,
    held_bytes: usize,
}

impl<T> KafkaWriter<T> {
    pub(super) fn new(
        encode: Encode<T>,
        limits: Limits,
        memory: usize,
        context: TaskContext,
    ) -> Self {
        Self { encode, limits, memory, context, held: Vec::new(), held_bytes: 0 }
    }
}

#[async_trait]
impl<T: Send + 'static> SinkWriter for KafkaWriter<T> {
    type In = T;
    type Sealed = Vec<NewRecord>;

    async fn write(&mut self, items: Vec<T>) -> Result<(), TaskError> {
        let mut records = Vec::with_capacity(items.len());
        for item in items {
            let record = (self.encode)(item)?;
            self.limits.check(&record)?;
            self.held_bytes += record.size();
            records.push(record);
        }
        self.held.push(records);
        if self.held_bytes >= self.memory / 2 {
            self.context.request_checkpoint();
        }
        Ok(())
    }

    async fn seal(&mut self, _: &mut Snapshot) -> Result<Vec<Vec<NewRecord>>, TaskError> {
        self.held_bytes = 0;
        Ok(std::mem::take(&mut self.held))
    }

    /// Never `Busy`: the last checkpoint takes what is held, and comes only once the task is idle.
    fn load(&self) -> Load {
        if self.held_bytes > self.memory { Load::Full } else { Load::Idle }
    }
}
