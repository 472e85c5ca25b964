//! Finds one task's partitions and reads them. It blocks, so it runs on a thread of its own.
//!
//! The reader assigns partitions to itself and joins no group. After any error that could have cost
//! records or hidden a new topic, it stops fetching and resumes from its positions, as a new run would.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant, UNIX_EPOCH};

use blobflow_runtime::Counter;
use rdkafka::Offset;
use rdkafka::consumer::Consumer;
use rdkafka::error::{KafkaError as ClientError, RDKafkaErrorCode as Code};

use crate::client::Client;
use crate::position::Positions;
use crate::{Kafka, KafkaError, PartitionPosition, Record, Start};

const BATCH_RECORDS: usize = 1024;
const BATCH_BYTES: usize = 1 << 20;
/// The longest wait for a first record.
const POLL: Duration = Duration::from_millis(100);
/// The pause before a partition that is not being fetched is tried again.
const RETRY: Duration = Duration::from_millis(250);
/// The time for a request doubles from the first to the second while requests fail.
const TIMEOUTS: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(16)];
const WARNING_INTERVAL: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Default, PartialEq)]
enum Phase {
    #[default]
    Waiting,
    Fetching,
    Ended,
}

#[derive(Default)]
struct Partition {
    /// Unknown until the partition's leader has answered.
    position: Option<PartitionPosition>,
    /// Set only with [`Kafka::until_end`].
    end: Option<i64>,
    phase: Phase,
}

/// Why a step did not succeed.
enum Setback {
    Client(ClientError),
    Fatal(KafkaError),
}

impl From<ClientError> for Setback {
    fn from(error: ClientError) -> Self {
        Self::Client(error)
    }
}

pub(crate) struct Reader {
    kafka: Kafka,
    client: Arc<Client>,
    reads: Box<dyn Fn(i32) -> bool + Send>,
    partitions: BTreeMap<i32, Partition>,
    /// True until a new job knows where each of its partitions begins.
    is_new: bool,
    /// Whether the brokers have listed the topic to this reader.
    has_listed: bool,
    /// A new job begins at least this many offsets before each partition's end.
    pub look_back: i64,
    pub errors: Counter,
    started: Instant,
    next_survey: Instant,
    timeout: Duration,
    last_warning: Option<Instant>,
}

impl Reader {
    /// `saved` is `None` for a new job.
    pub fn new(
        kafka: Kafka,
        client: Arc<Client>,
        saved: Option<Positions>,
        reads: impl Fn(i32) -> bool + Send + 'static,
    ) -> Self {
        let restored = |(id, at)| (id, Partition { position: Some(at), ..Partition::default() });
        Self {
            kafka,
            client,
            reads: Box::new(reads),
            is_new: saved.is_none(),
            partitions: saved.into_iter().flatten().map(restored).collect(),
            has_listed: false,
            look_back: 0,
            errors: Counter::default(),
            started: Instant::now(),
            next_survey: Instant::now(),
            timeout: TIMEOUTS[0],
            last_warning: None,
        }
    }

    /// Covers exactly the records that [`Reader::read`] has returned. It is `None` until a new job
    /// has found where it begins.
    pub fn positions(&self) -> Option<Positions> {
        let known = self.partitions.iter().filter_map(|(id, it)| Some((*id, it.position?)));
        (!self.is_new).then(|| known.collect())
    }

    pub fn has_ended(&self) -> bool {
        let all_ended = || self.partitions.values().all(|it| it.phase == Phase::Ended);
        self.kafka.until_end && self.has_listed && !self.is_new && all_ended()
    }

    /// The next records. It returns none after a short wait, and whenever it has asked the brokers
    /// about the partitions.
    pub fn read(&mut self) -> Result<Vec<Record>, KafkaError> {
        if Instant::now() < self.next_survey {
            return self.poll();
        }
        let result = self.survey();
        let is_waiting = self.partitions.values().any(|it| it.phase == Phase::Waiting);
        let pause =
            if is_waiting || result.is_err() { RETRY } else { self.kafka.discovery_interval };
        // The bounds leave time to poll, and keep the sum from overflowing.
        self.next_survey = Instant::now() + pause.clamp(POLL, Duration::from_hours(24));
        match result {
            Ok(()) => self.timeout = TIMEOUTS[0],
            Err(Setback::Fatal(error)) => return Err(error),
            Err(Setback::Client(error)) => {
                self.timeout = TIMEOUTS[1].min(self.timeout * 2);
                if self.is_new {
                    // Nothing is fetched yet. Polling delivers the errors that name the cause.
                    self.poll()?;
                }
                self.endure(&error)?;
            }
        }
        Ok(Vec::new())
    }

    /// Lists the partitions, and begins to fetch those that wait and have a leader.
    fn survey(&mut self) -> Result<(), Setback> {
        let listed = self.client.partitions(self.timeout)?;
        if !(self.kafka.until_end && self.has_listed) {
            for id in listed.keys().filter(|id| (self.reads)(**id)) {
                self.partitions.entry(*id).or_default();
            }
        }
        self.has_listed = true;
        let (mut ready, mut absent) = (Vec::new(), Vec::new());
        for (id, partition) in self.partitions.iter_mut().filter(|it| it.1.phase == Phase::Waiting)
        {
            match listed.get(id) {
                Some(true) => ready.push(*id),
                // A job that has seen only some partitions would take the rest for added ones.
                _ if self.is_new => {
                    return Err(ClientError::MetadataFetch(Code::LeaderNotAvailable).into());
                }
                None if self.kafka.until_end => {
                    tracing::warn!(
                        "Kafka does not list partition {id}; it keeps its offset for the next run"
                    );
                    partition.phase = Phase::Ended;
                }
                _ => absent.push(*id),
            }
        }
        if !ready.is_empty() {
            self.begin(&ready)?;
        }
        self.is_new = false;
        self.client.clear_error();
        if !absent.is_empty() {
            self.warn(&format!("the partitions {absent:?} are not listed or have no leader"));
        }
        Ok(())
    }

    fn begin(&mut self, ids: &[i32]) -> Result<(), Setback> {
        let look_up = |wanted| self.client.offsets(ids, wanted, self.timeout);
        let (earliest, ends) = (look_up(Offset::Beginning)?, look_up(Offset::End)?);
        let starts = match self.kafka.start {
            Start::Latest if self.is_new => ends.clone(),
            Start::At(time) if self.is_new => {
                let millis = time.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis();
                look_up(Offset::Offset(millis.try_into().unwrap_or(i64::MAX)))?
            }
            _ => earliest.clone(),
        };
        let mut fetches = Vec::new();
        for (&id, partition) in
            self.partitions.iter_mut().filter(|it| ids.binary_search(it.0).is_ok())
        {
            let Some((&earliest, &end)) = earliest.get(&id).zip(ends.get(&id)) else {
                return Err(ClientError::MetadataFetch(Code::OffsetNotAvailable).into());
            };
            let start =
                starts.get(&id).map_or(end, |it| *it).min(end - self.look_back).max(earliest);
            let position = partition.position.get_or_insert(PartitionPosition::at(start));
            let from = position.resume(&self.kafka, id, earliest..end).map_err(Setback::Fatal)?;
            if self.kafka.until_end && from >= *partition.end.get_or_insert(end) {
                partition.phase = Phase::Ended;
            } else {
                fetches.push((id, Offset::Offset(from)));
            }
        }
        self.client.consumer.incremental_assign(&self.client.list(fetches.iter().copied())?)?;
        for (id, _) in fetches {
            self.partitions.entry(id).or_default().phase = Phase::Fetching;
        }
        Ok(())
    }

    fn poll(&mut self) -> Result<Vec<Record>, KafkaError> {
        let (mut records, mut bytes, mut failure) = (Vec::new(), 0, None);
        // The partitions that have nothing more to give now, and those that have reached their end.
        let (mut caught_up, mut ended) = (Vec::new(), Vec::new());
        let mut wait = POLL;
        while records.len() < BATCH_RECORDS && bytes < BATCH_BYTES {
            let record = match self.client.poll(std::mem::take(&mut wait)) {
                None => break,
                Some(Ok(record)) => record,
                Some(Err(ClientError::PartitionEOF(id))) => {
                    caught_up.push(id);
                    continue;
                }
                Some(Err(error)) => {
                    failure = Some(error);
                    break;
                }
            };
            let Some(Partition { position: Some(position), end, phase: phase @ Phase::Fetching }) =
                self.partitions.get_mut(&record.partition)
            else {
                continue;
            };
            let end = end.unwrap_or(i64::MAX);
            if record.offset >= end - 1 {
                *phase = Phase::Ended;
                ended.push(record.partition);
            }
            if record.offset < position.offset() {
                position.recognise(&self.kafka, &record)?;
            } else if record.offset < end {
                bytes += record.size();
                records.push(record);
            }
        }
        // Backwards, so that only each partition's last record is hashed.
        for record in records.iter().rev() {
            let position =
                self.partitions.get_mut(&record.partition).and_then(|it| it.position.as_mut());
            position.into_iter().for_each(|position| position.pass(record));
        }
        let settled = self.settle(&caught_up, ended, failure.is_none());
        for error in failure.into_iter().chain(settled.err()) {
            self.endure(&error)?;
        }
        Ok(records)
    }

    /// Moves the partitions that have caught up past trailing transaction markers, so that their
    /// lag shows as zero, and stops fetching those that have ended.
    fn settle(
        &mut self,
        caught_up: &[i32],
        mut ended: Vec<i32>,
        is_sound: bool,
    ) -> Result<(), ClientError> {
        let polled = match caught_up {
            [_, ..] if is_sound => self.client.polled_offsets().unwrap_or_default(),
            _ => BTreeMap::new(),
        };
        for id in caught_up {
            let Some(Partition { position: Some(position), end, phase: phase @ Phase::Fetching }) =
                self.partitions.get_mut(id)
            else {
                continue;
            };
            position.pass_markers(polled.get(id).map_or(0, |it| *it).min(end.unwrap_or(i64::MAX)));
            if end.is_some() {
                *phase = Phase::Ended;
                ended.push(*id);
            }
        }
        if ended.is_empty() {
            return Ok(());
        }
        let list = self.client.list(ended.into_iter().map(|id| (id, Offset::Invalid)))?;
        self.client.consumer.incremental_unassign(&list)
    }

    /// Fails if waiting cannot cure `error`, and otherwise prepares to go on.
    fn endure(&mut self, error: &ClientError) -> Result<(), KafkaError> {
        let (brokers, topic) = (self.kafka.brokers.clone(), self.kafka.topic.clone());
        let (code, cause) =
            (error.rdkafka_error_code().unwrap_or(Code::Fail), self.client.cause_of(error));
        match code {
            Code::TopicAuthorizationFailed => return Err(KafkaError::Denied { topic, cause }),
            // Later on, it may only mean that a broker went down during the handshake.
            Code::Authentication if !self.has_listed => {
                return Err(KafkaError::Denied { topic, cause });
            }
            Code::UnknownTopicOrPartition if self.is_new => {
                return Err(KafkaError::NoTopic { brokers, topic });
            }
            Code::BadMessage | Code::InvalidMessage => {
                return Err(KafkaError::Damaged { topic, cause });
            }
            Code::BadCompression
            | Code::NotImplemented
            | Code::UnsupportedCompressionType
            | Code::Fatal => return Err(KafkaError::Unreadable { topic, cause }),
            _ if self.is_new && self.started.elapsed() >= self.kafka.start_timeout => {
                return Err(KafkaError::Unreachable { brokers, cause });
            }
            // These concern one connection or the group, and fetching goes on by itself.
            Code::BrokerTransportFailure | Code::Resolve | Code::GroupAuthorizationFailed => {}
            _ => self
                .start_over()
                .map_err(|it| KafkaError::Unreadable { topic, cause: it.to_string() })?,
        }
        // An offset out of range is explained once the partition is looked at again.
        if code != Code::AutoOffsetReset {
            self.errors.add(1);
            self.warn(&cause);
        }
        Ok(())
    }

    fn start_over(&mut self) -> Result<(), ClientError> {
        for partition in self.partitions.values_mut().filter(|it| it.phase == Phase::Fetching) {
            partition.phase = Phase::Waiting;
        }
        self.next_survey = self.next_survey.min(Instant::now() + RETRY);
        self.client.consumer.unassign()
    }

    fn warn(&mut self, cause: &str) {
        if self.last_warning.is_none_or(|last| last.elapsed() >= WARNING_INTERVAL) {
            self.last_warning = Some(Instant::now());
            tracing::warn!("waiting for Kafka to serve {}: {cause}", self.kafka.topic);
        }
    }
}
