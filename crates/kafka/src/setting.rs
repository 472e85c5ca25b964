//! The settings that this crate's messages name.

blobflow_runtime::settings! {
    OPTION = "Kafka::option", "kafka-option";
    SKIP_DELETED = "Kafka::skip_deleted", "kafka-skip-deleted";
    START = "Kafka::start", "kafka-start";
}
