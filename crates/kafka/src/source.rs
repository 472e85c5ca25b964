//! One task of the source: a thread reads and decodes, and the task takes its batches.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

use blobflow_runtime::{Source, SplitId, TaskContext, TaskError, async_trait};
use tokio::sync::mpsc;

use crate::client::Client;
use crate::group::Group;
use crate::position::Positions;
use crate::reader::Reader;
use crate::shard::Shard;
use crate::{Kafka, KafkaError, PartitionPosition, Record, Start};

/// How many batches the thread reads ahead. It then blocks, and so librdkafka stops fetching.
const READ_AHEAD: usize = 2;
/// How long a job that is ending waits for the brokers.
const GRACE: Duration = Duration::from_secs(3);

/// The flag is that of `MessageDecoder::decode`.
pub(crate) type Decode<T> =
    Box<dyn FnMut(Vec<Record>, &mut bool) -> Result<Vec<T>, KafkaError> + Send>;
type MakeDecode<T> = dyn Fn(&TaskContext) -> Result<Decode<T>, KafkaError> + Send + Sync;

struct Batch<T> {
    items: Vec<T>,
    /// Where reading goes on after these items.
    positions: Positions,
    is_last: bool,
}

/// One task's share of a topic. [`Kafka::records`] and [`KafkaRows::batches`](crate::KafkaRows::batches)
/// make one, for `Job::parallel_source` or `Job::source`.
///
/// It adds the counter `NODE.errors`, of the errors that were waited out.
pub struct KafkaSource<T> {
    kafka: Kafka,
    make_decode: Arc<MakeDecode<T>>,
    positions: Positions,
    has_ended: bool,
    running: Option<Running<T>>,
}

/// Dropping it ends both threads. Nothing waits for them, since a dead broker can hold them up.
struct Running<T> {
    batches: mpsc::Receiver<Result<Batch<T>, KafkaError>>,
    group: Group,
    shard: Shard,
    context: TaskContext,
}

impl<T: Send + 'static> KafkaSource<T> {
    pub(crate) fn new(
        kafka: Kafka,
        make_decode: impl Fn(&TaskContext) -> Result<Decode<T>, KafkaError> + Send + Sync + 'static,
    ) -> Self {
        let make_decode = Arc::new(make_decode);
        Self { kafka, make_decode, positions: Positions::new(), has_ended: false, running: None }
    }

    /// Cancel-safe.
    async fn receive(&mut self) -> Result<Vec<T>, KafkaError> {
        let gone = || io::Error::other("it has ended");
        let Running { batches, shard, context, .. } = self.running.as_mut().ok_or_else(gone)?;
        let batch = batches.recv().await.ok_or_else(gone)??;
        (self.positions, self.has_ended) = (shard.save(&batch.positions, context), batch.is_last);
        Ok(batch.items)
    }
}

impl<T: Send + 'static> Running<T> {
    /// Blocks.
    fn start(
        kafka: Kafka,
        make_decode: &MakeDecode<T>,
        context: TaskContext,
        saved: Option<Positions>,
    ) -> Result<Self, KafkaError> {
        let shard = Shard::new(kafka.shard)?;
        saved.iter().try_for_each(|splits| shard.check(splits, &context))?;
        let saved = saved.map(|splits| shard.restore(splits));
        let (decode, client) = (make_decode(&context)?, Arc::new(Client::new(&kafka)?));
        let (group, task) = (Group::start(client.clone())?, context.clone());
        let mut reader = Reader::new(kafka, client, saved, move |id| shard.reads(id, &task));
        reader.errors = context.counter("errors");
        let ((sender, batches), task) = (mpsc::channel(READ_AHEAD), context.clone());
        thread::Builder::new().name("kafka-reader".to_owned()).spawn(move || {
            if let Err(error) = forward(&mut reader, decode, &sender, &task) {
                let _ = sender.blocking_send(Err(error));
            }
        })?;
        Ok(Self { batches, group, shard, context })
    }
}

/// A new job's first batch has no items, and says where the job begins.
fn forward<T>(
    reader: &mut Reader,
    mut decode: Decode<T>,
    batches: &mpsc::Sender<Result<Batch<T>, KafkaError>>,
    task: &TaskContext,
) -> Result<(), KafkaError> {
    let (mut sent, mut is_keyed_otherwise) = (None, false);
    loop {
        let records = reader.read()?;
        if batches.is_closed() || task.token().is_cancelled() {
            return Ok(());
        }
        let Some(mut positions) = reader.positions() else { continue };
        let is_last = reader.has_ended();
        if is_last || sent.as_ref() != Some(&positions) {
            is_keyed_otherwise |= positions.values().any(PartitionPosition::is_keyed_otherwise);
            let items = match records.is_empty() {
                true => Vec::new(),
                false => decode(records, &mut is_keyed_otherwise)?,
            };
            sent = Some(positions.clone());
            if is_keyed_otherwise {
                positions.values_mut().for_each(PartitionPosition::set_keyed_otherwise);
            }
            if batches.blocking_send(Ok(Batch { items, positions, is_last })).is_err() || is_last {
                return Ok(());
            }
        }
    }
}

#[async_trait]
impl<T: Send + 'static> Source for KafkaSource<T> {
    type Item = T;
    type Position = BTreeMap<i32, PartitionPosition>;

    async fn open(
        &mut self,
        context: &TaskContext,
        saved: Option<Positions>,
    ) -> Result<(), TaskError> {
        (self.running, self.has_ended) = (None, false);
        self.positions = saved.clone().unwrap_or_default();
        let (kafka, make_decode, task) =
            (self.kafka.clone(), self.make_decode.clone(), context.clone());
        let is_new = saved.is_none();
        let start = move || Running::start(kafka, &*make_decode, task, saved);
        self.running = Some(context.blocking(start).await??);
        if is_new {
            // The first checkpoint must hold every partition, or the next run would take the
            // missing ones for added ones and ignore `Kafka::start`. So a stop cancels the job.
            let give_up = async {
                context.stopping().await;
                tokio::time::sleep(GRACE).await;
            };
            tokio::select! {
                first = self.receive() => drop(first?),
                () = give_up => return Err(TaskError::Cancelled),
            }
            if self.kafka.start == Start::Latest {
                context.request_checkpoint();
            }
        }
        Ok(())
    }

    async fn next(&mut self) -> Result<Option<Vec<T>>, TaskError> {
        while !self.has_ended {
            let items = self.receive().await?;
            if !items.is_empty() {
                return Ok(Some(items));
            }
        }
        Ok(None)
    }

    fn splits(&self) -> Option<Vec<SplitId>> {
        let partitions = self.running.as_ref()?.shard.restore(self.positions.clone());
        Some(partitions.keys().map(SplitId::of).collect())
    }

    fn resumes_when_dropped(&self) -> bool {
        true
    }

    fn position(&self) -> Positions {
        self.positions.clone()
    }

    async fn committed(&mut self, positions: Positions) -> Result<(), TaskError> {
        let Some(Running { group, shard, context, .. }) = &self.running else { return Ok(()) };
        let tried = group.commit(shard.restore(positions));
        // The last call comes after the task has ended, and the process may exit right after it.
        if context.token().is_cancelled() {
            let _ = tokio::time::timeout(GRACE, tried).await;
        }
        Ok(())
    }
}
