//! Decides what a commit sends, and waits out outages. Every call blocks.

use std::time::{Duration, Instant};

use blobflow_runtime::{Recovery, TaskContext, TaskError, lock};
use rdkafka::error::{KafkaError as ClientError, RDKafkaErrorCode as Code};

use super::NewRecord;
use super::connection::{Connection, Log, Setback};
use super::limits::Limits;
use super::marker::Marker;
use crate::outage::Outage;
use crate::{Kafka, KafkaError};

/// An idle job writes its marker again this often, since Kafka lets offsets expire.
const REFRESH: Duration = Duration::from_hours(1);

pub(super) struct Publisher {
    kafka: Kafka,
    context: TaskContext,
    /// The name of the transactions and of the group.
    id: String,
    user: String,
    /// The last epoch that the job's state holds.
    epoch: u64,
    resend_in_doubt: bool,
    /// Whether the last checkpoint is dealt with, so that no earlier run can have sent a later one.
    has_recovered: bool,
    has_connected: bool,
    /// Whether no checkpoint has this sink, whose address may then be mistyped.
    pub is_new: bool,
    refreshed_at: Option<Instant>,
    connection: Option<Connection>,
}

impl Publisher {
    pub fn new(kafka: &Kafka, recovery: &Recovery, resend_in_doubt: bool) -> Self {
        let (mut kafka, user) = (kafka.clone(), recovery.commit_user().to_owned());
        // The user's last part is random. Without it, a job that has lost its state finds its marker.
        let job = user.rsplit_once('.').map_or(&*user, |it| it.0);
        let id = kafka.options.0.remove("transactional.id");
        Self {
            id: id.unwrap_or_else(|| format!("{job}.{}", kafka.topic)),
            kafka,
            context: recovery.context().clone(),
            user,
            epoch: recovery.epoch(),
            resend_in_doubt,
            has_recovered: false,
            has_connected: false,
            is_new: true,
            refreshed_at: None,
            connection: None,
        }
    }

    pub fn context(&self) -> &TaskContext {
        &self.context
    }

    pub fn open(&mut self) -> Result<(), TaskError> {
        self.persist(|_, _| Ok(()))
    }

    /// Makes sure that Kafka has a marker before any record is sealed. A missing one then means that
    /// it has expired, and a user who may not write it learns so now.
    pub fn claim(&mut self) -> Result<Limits, TaskError> {
        self.has_recovered = true;
        self.persist(|this, connection| {
            if this.refreshed_at.is_none_or(|it| it.elapsed() >= REFRESH) {
                let epoch = this.committed(connection).unwrap_or(this.epoch);
                connection.publish(&[], this.marker(epoch), &this.context)?;
                this.refreshed_at = Some(Instant::now());
            }
            Ok(connection.limits.clone())
        })
    }

    pub fn commit(&mut self, epoch: u64, records: &[Vec<NewRecord>]) -> Result<(), TaskError> {
        let count: usize = records.iter().map(Vec::len).sum();
        self.epoch = epoch;
        if count == 0 {
            return self.claim().map(drop);
        }
        let mut has_sent = false;
        self.persist(|this, connection| {
            match this.committed(connection) {
                Some(committed) if committed == epoch => return Ok(()),
                None if (has_sent || !this.has_recovered) && !this.resend_in_doubt => {
                    let (topic, group) = (this.kafka.topic.clone(), this.id.clone());
                    return Err(KafkaError::InDoubt { topic, group, epoch }.into());
                }
                _ => has_sent = true,
            }
            connection.publish(records, this.marker(epoch), &this.context)
        })?;
        if has_sent {
            self.refreshed_at = Some(Instant::now());
            self.context.counter("committed.records").add(count as u64);
        }
        Ok(())
    }

    fn marker(&self, epoch: u64) -> Marker {
        Marker { user: self.user.clone(), epoch }
    }

    fn committed(&self, connection: &Connection) -> Option<u64> {
        connection.marker.as_ref().filter(|it| it.user == self.user).map(|it| it.epoch)
    }

    fn check(&self, marker: Option<&Marker>) -> Result<(), KafkaError> {
        let (topic, state) = (self.kafka.topic.clone(), self.epoch);
        match marker {
            Some(Marker { user, epoch: 1.. }) if *user != self.user => {
                Err(KafkaError::LostState { topic, group: self.id.clone() })
            }
            Some(&Marker { epoch, .. }) if epoch > state => {
                Err(KafkaError::Ahead { topic, epoch, state })
            }
            _ => Ok(()),
        }
    }

    /// Repeats `work`, on a new connection after each setback that waiting can cure.
    fn persist<R>(
        &mut self,
        mut work: impl FnMut(&mut Self, &mut Connection) -> Result<R, Setback>,
    ) -> Result<R, TaskError> {
        let mut outage = Outage::default();
        loop {
            let (log, token) = (Log::new(&self.kafka), self.context.token().clone());
            let open = |this: &Self| {
                Connection::open(&this.kafka, &this.id, &log, &token, |it| this.check(it))
            };
            let result =
                self.connection.take().map_or_else(|| open(self), Ok).and_then(|mut it| {
                    self.has_connected = true;
                    let done = work(self, &mut it)?;
                    self.connection = Some(it);
                    Ok(done)
                });
            let cause = match result {
                Ok(done) => return Ok(done),
                Err(Setback::Fatal(error)) => return Err(error),
                Err(Setback::Client(error)) => self.endure(&error, &log, outage.age())?,
            };
            self.context.counter("errors").add(1);
            outage.pause(&format!("Kafka to take {}: {cause}", self.kafka.topic), &token)?;
        }
    }

    /// The cause of `error`, if waiting can cure it.
    fn endure(&self, error: &ClientError, log: &Log, age: Duration) -> Result<String, KafkaError> {
        let code = match error {
            ClientError::AdminOp(code) => *code,
            ClientError::Transaction(error) => error.code(),
            _ => error.rdkafka_error_code().unwrap_or(Code::Fail),
        };
        let (brokers, topic) = (self.kafka.brokers.clone(), self.kafka.topic.clone());
        let (id, mut cause) = (self.id.clone(), self.kafka.options.redact(&error.to_string()));
        match code {
            Code::Fenced | Code::ProducerFenced | Code::InvalidProducerEpoch => {
                return Err(KafkaError::Fenced { topic, id });
            }
            Code::UnknownTopicOrPartition | Code::UnknownTopic if !self.has_connected => {
                return Err(KafkaError::NoTopic { brokers, topic });
            }
            _ if !is_transient(code) => return Err(KafkaError::Refused { topic, id, cause }),
            _ => {}
        }
        match lock(&log.last_error).take() {
            // Later on, it may only mean that a broker went down during the handshake.
            Some((Code::Authentication, cause)) if !self.has_connected => {
                return Err(KafkaError::Denied { topic, cause });
            }
            Some((_, reason)) => cause = reason,
            None => {}
        }
        if self.is_new && !self.has_connected && age >= self.kafka.start_timeout {
            return Err(KafkaError::Unreachable { brokers, cause });
        }
        Ok(cause)
    }
}

/// Any other error fails the job, whose next run commits the checkpoint again.
fn is_transient(code: Code) -> bool {
    matches!(
        code,
        Code::AllBrokersDown
            | Code::BrokerNotAvailable
            | Code::BrokerTransportFailure
            | Code::ConcurrentTransactions
            | Code::CoordinatorLoadInProgress
            | Code::CoordinatorNotAvailable
            | Code::InvalidProducerIdMapping
            | Code::KafkaStorageError
            | Code::LeaderNotAvailable
            | Code::MessageTimedOut
            | Code::NetworkException
            | Code::NotCoordinator
            | Code::NotEnoughReplicas
            | Code::NotEnoughReplicasAfterAppend
            | Code::NotLeaderForPartition
            | Code::OperationTimedOut
            | Code::OutOfOrderSequenceNumber
            | Code::RequestTimedOut
            | Code::Resolve
            | Code::TimedOutQueue
            | Code::UnknownProducerId
            | Code::UnstableOffsetCommit
            | Code::WaitingForCoordinator
    )
}
