//! Offsets in two partitions and an empty one, and an unfinished row.

use std::ops::Range;

use blobflow::kafka::testing::MockTopic;
use blobflow::kafka::testing::rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use serde_json::json;

use super::origin::{Answer, bodies, url};
use super::site::{Site, column};
use crate::support::PATIENCE;

/// A job knows its topic by each partition's last record, so the timestamps are fixed.
fn append(topic: &MockTopic, partition: i32, ids: Range<u32>) {
    let producer: BaseProducer = topic.config().create().unwrap();
    for id in ids {
        let (key, value) = (id.to_string(), json!({ "id": id, "url": url(id) }).to_string());
        let record = BaseRecord::to("uploads").partition(partition).timestamp(1_700_000_000_000);
        producer.send(record.key(&key).payload(&value)).unwrap();
    }
    producer.flush(PATIENCE).unwrap();
}

/// The topic, and the command that reads it.
fn topic() -> (MockTopic, String) {
    let topic = MockTopic::start("uploads", 3).unwrap();
    append(&topic, 0, 0..3);
    append(&topic, 1, 3..5);
    let command = format!("ingest kafka://{}/uploads", topic.cluster().bootstrap_servers());
    (topic, command)
}

pub async fn write(site: &Site) {
    let (_topic, command) = topic();
    site.origin.answer([1], Answer::Never);
    site.interrupt(&format!("{command} --parallelism 4"), 4, 1).await;
}

pub async fn resume(site: &Site) {
    let (topic, command) = topic();
    append(&topic, 1, 5..7);
    append(&topic, 2, 7..8);
    site.run(&format!("{command} --parallelism 1 --kafka-start latest --kafka-until-end")).await;
    assert_eq!(site.origin.sorted_requests(), [1, 5, 6, 7]);
    assert_eq!(column(&site.rows(false).await, "blob"), bodies(0..8));
}
