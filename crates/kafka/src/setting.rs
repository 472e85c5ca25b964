//! The settings that this crate's messages name.

blobflow_runtime::settings! {
    OPTION = "Kafka::option", "kafka-option";
    REGISTRY = "SchemaRegistry::new", "kafka-registry";
    REGISTRY_AUTH = "SchemaRegistry::basic_auth", "kafka-registry-auth";
    SHARD = "Kafka::shard", "shard";
    SKIP_DELETED = "Kafka::skip_deleted", "kafka-skip-deleted";
    START = "Kafka::start", "kafka-start";
}
