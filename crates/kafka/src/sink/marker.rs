//! Kafka's record of how far a job has written.
//!
//! It is the offset of the topic's first partition in a consumer group of the sink's own. A
//! transaction commits that offset together with its records, or neither.

use rdkafka::error::KafkaResult;
use rdkafka::{Offset, TopicPartitionList};

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Marker {
    /// The commit user, as the offset's metadata.
    pub user: String,
    /// The records of all epochs up to this one are in the topic. It is 0 before the first record.
    pub epoch: u64,
}

impl Marker {
    /// The place to ask for.
    pub fn place(topic: &str) -> TopicPartitionList {
        let mut list = TopicPartitionList::new();
        list.add_partition(topic, 0);
        list
    }

    pub fn to_offsets(&self, topic: &str) -> KafkaResult<TopicPartitionList> {
        let mut list = TopicPartitionList::new();
        let mut place = list.add_partition(topic, 0);
        place.set_offset(Offset::Offset(self.epoch.cast_signed()))?;
        place.set_metadata(&self.user);
        Ok(list)
    }

    /// An offset without a user was reset by someone's tool, and so says nothing.
    pub fn from_offsets(list: &TopicPartitionList) -> KafkaResult<Option<Self>> {
        let Some(place) = list.elements().pop() else { return Ok(None) };
        place.error()?;
        let epoch = place.offset().to_raw().and_then(|it| u64::try_from(it).ok());
        let marker = epoch.map(|epoch| Self { user: place.metadata().to_owned(), epoch });
        Ok(marker.filter(|it| !it.user.is_empty()))
    }
}
