//! The settings that this crate's messages name.

blobflow_runtime::settings! {
    BAD_RECORDS = "Files::bad_records", "bad-records";
    COLUMNS = "Files::columns", "columns";
    DISTINCT = "Files::distinct", "distinct";
    ESCAPE = "Files::escape", "escape";
    FILTER = "Files::filter", "where";
    FORMAT = "Files::format", "format";
    LIMIT = "Files::limit", "limit";
    SELECT = "Files::select", "select";
    SHARD = "Files::shard", "shard";
    SHARD_BY_HOST = "Files::shard_by_host", "shard-by-host";
    SKIP_EXISTING = "Files::skip_existing", "skip-existing";
    TSV_QUOTES = "Files::tsv_quotes", "tsv-quotes";
    TOPIC_BAD_RECORDS = "KafkaRows::bad_records", "bad-records";
    TOPIC_COLUMNS = "KafkaRows::columns", "columns";
    TOPIC_REGISTRY = "KafkaRows::registry", "kafka-registry";
    ADD_COLUMNS = "add_columns", "add-columns";
    ALLOW_FILES = "FetcherBuilder::allow_files", "allow-files";
    FETCH = "fetch", "fetch";
}
