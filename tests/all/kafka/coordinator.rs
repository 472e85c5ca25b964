//! Gives the mock broker the transactions that it only pretends to have.
//!
//! The mock drops a transaction's offsets, fences no producer, and serves open and aborted records as
//! committed ones. This follows the requests in a [`Proxy`], and keeps a ledger as a coordinator does.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex, MutexGuard};

use blobflow::kafka::Kafka;
use blobflow::kafka::testing::MockTopic;
use blobflow::kafka::testing::rdkafka::consumer::{BaseConsumer, Consumer};
use blobflow::kafka::testing::rdkafka::message::{Message, OwnedMessage};
use blobflow::kafka::testing::rdkafka::types::{RDKafkaApiKey as Api, RDKafkaRespErr as Code};
use blobflow::kafka::testing::rdkafka::{Offset, TopicPartitionList};

use super::proxy::Proxy;
use super::{TOPIC, topic};
use crate::support::PATIENCE;

#[derive(Default)]
struct Transaction {
    producer: i64,
    records: Vec<(i32, i64)>,
    offset: Option<(String, (i64, String))>,
}

#[derive(Default)]
pub struct Ledger {
    open: HashMap<String, Transaction>,
    /// The partitions and offsets of the committed records.
    committed: BTreeSet<(i32, i64)>,
    /// Each group's offset and its metadata.
    pub groups: HashMap<String, (i64, String)>,
    /// The topic's settings. Without any, the broker cannot describe it.
    pub settings: Vec<(&'static str, &'static str)>,
    /// The next commit succeeds, but is answered with this.
    pub false_answer: Option<Code>,
    /// How many records were sent, whether committed or not.
    pub sent: usize,
}

pub struct Broker {
    pub topic: MockTopic,
    proxy: Proxy,
    partitions: i32,
    ledger: Arc<Mutex<Ledger>>,
}

impl Broker {
    pub fn start(partitions: i32) -> Self {
        let (topic, ledger) = (topic(partitions), Arc::<Mutex<Ledger>>::default());
        // The newest versions without variable-length numbers.
        let versions = [
            (Api::Produce, 7),
            (Api::OffsetFetch, 5),
            (Api::InitProducerId, 1),
            (Api::TxnOffsetCommit, 2),
        ];
        for (api, newest) in versions {
            topic.cluster().apiversion(api, Some(0), Some(newest)).unwrap();
        }
        let proxy = Proxy::to(&topic);
        proxy.keep(ledger.clone());
        Self { topic, proxy, partitions, ledger }
    }

    pub fn kafka(&self) -> Kafka {
        self.proxy.kafka()
    }

    pub fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.ledger.lock().unwrap()
    }

    /// What a `read_committed` consumer gets, in the order of partitions and offsets.
    pub fn committed(&self) -> Vec<OwnedMessage> {
        let (mut wanted, mut found) = (self.ledger().committed.clone(), Vec::new());
        if wanted.is_empty() {
            return found;
        }
        let mut config = self.topic.config();
        config.set("group.id", "reader").set("fetch.wait.max.ms", "1");
        let consumer: BaseConsumer = config.set("enable.auto.commit", "false").create().unwrap();
        consumer.fetch_metadata(Some(TOPIC), PATIENCE).unwrap();
        let mut all = TopicPartitionList::new();
        all.add_partition_range(TOPIC, 0, self.partitions - 1);
        all.set_all_offsets(Offset::Offset(0)).unwrap();
        consumer.assign(&all).unwrap();
        while !wanted.is_empty() {
            let record = consumer.poll(PATIENCE).unwrap().unwrap().detach();
            if wanted.remove(&(record.partition(), record.offset())) {
                found.push(record);
            }
        }
        std::thread::spawn(|| drop(consumer));
        found.sort_by_key(|it| (it.partition(), it.offset()));
        found
    }
}

struct Fields<'a>(&'a [u8]);

impl Fields<'_> {
    fn skip(&mut self, bytes: usize) -> &mut Self {
        self.0 = &self.0[bytes..];
        self
    }

    fn int(&mut self, bytes: usize) -> i64 {
        self.0.split_off(..bytes).unwrap().iter().fold(0, |sum, it| sum << 8 | i64::from(*it))
    }

    fn text(&mut self) -> String {
        let length = self.int(2) as usize;
        String::from_utf8(self.0.split_off(..length).unwrap().to_vec()).unwrap()
    }

    /// Moves into the only partition of the only topic, and gives its number.
    fn partition(&mut self) -> i32 {
        assert_eq!((self.int(4), &*self.text(), self.int(4)), (1, TOPIC, 1));
        self.int(4) as i32
    }
}

fn text(text: &str) -> Vec<u8> {
    [&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat()
}

impl Ledger {
    /// The answer to a request that the mock does not know.
    pub fn answer(&self, request: &[u8]) -> Option<Vec<u8>> {
        if Fields(request).int(2) != Api::DescribeConfigs as i64 {
            return None;
        }
        // No throttling, one result, no error and no message, and the type of a topic.
        let head = [0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 255, 255, 2];
        let count = (self.settings.len() as u32).to_be_bytes();
        let mut response = [&request[4..8], &head, &text(TOPIC), &count].concat();
        for (name, value) in &self.settings {
            response.extend([text(name), text(value), vec![0, 1, 0, 0, 0, 0, 0]].concat());
        }
        Some(response)
    }

    pub fn follow(&mut self, request: &[u8], response: &mut Vec<u8>) {
        let (mut asked, copy) = (Fields(request), response.clone());
        let (api, mut answered) = (asked.int(2), Fields(&copy[4..]));
        let is = |other: Api| api == other as i64;
        asked.skip(6).text();
        let mut fail = |at: usize, code: Code| {
            response[at..at + 2].copy_from_slice(&(code as i16).to_be_bytes());
        };
        if is(Api::InitProducerId) && answered.skip(4).int(2) == 0 {
            let producer = answered.int(8);
            self.open.insert(asked.text(), Transaction { producer, ..Transaction::default() });
        } else if is(Api::Produce) {
            let open = self.open.get_mut(&asked.text()).unwrap();
            let (partition, _) = (asked.skip(6).partition(), answered.partition());
            let (producer, count) = (asked.skip(4 + 43).int(8), asked.skip(6).int(4));
            self.sent += count as usize;
            if producer != open.producer {
                fail(copy.len() - answered.0.len(), Code::RD_KAFKA_RESP_ERR_INVALID_PRODUCER_EPOCH);
            } else if answered.int(2) == 0 {
                let first = answered.int(8);
                open.records.extend((first..first + count).map(|offset| (partition, offset)));
            }
        } else if is(Api::TxnOffsetCommit) && copy.ends_with(&[0, 0]) {
            let (open, group) = (self.open.get_mut(&asked.text()).unwrap(), asked.text());
            if asked.int(8) == open.producer {
                assert_eq!(asked.skip(2).partition(), 0);
                open.offset = Some((group, (asked.int(8), asked.skip(4).text())));
            }
        } else if is(Api::EndTxn) && copy.ends_with(&[0, 0]) {
            let open = self.open.get_mut(&asked.text()).unwrap();
            if asked.int(8) != open.producer {
                return fail(8, Code::RD_KAFKA_RESP_ERR_INVALID_PRODUCER_EPOCH);
            }
            let (records, offset) = (std::mem::take(&mut open.records), open.offset.take());
            if asked.skip(2).int(1) == 1 {
                self.committed.extend(records);
                self.groups.extend(offset);
                self.false_answer.take().into_iter().for_each(|code| fail(8, code));
            }
        } else if is(Api::OffsetFetch) && copy.ends_with(&[0, 0]) {
            let Some((offset, metadata)) = self.groups.get(&asked.text()) else { return };
            answered.skip(4).partition();
            response.truncate(copy.len() - answered.0.len());
            response
                .extend([&offset.to_be_bytes(), &[255; 4][..], &text(metadata), &[0; 4]].concat());
        } else if is(Api::ApiVersion) && answered.int(2) == 0 && !self.settings.is_empty() {
            response[9] += 1;
            response.splice(10..10, [0, Api::DescribeConfigs as u8, 0, 1, 0, 1]);
        }
    }
}
