//! The settings that this crate's messages name.

blobflow_runtime::settings! {
    ADD_COLUMNS = "BlobSink::add_columns", "add-columns";
    FETCH = "BlobSink::fetch", "fetch";
    NULL_ON_FETCH_FAILURE = "BlobSink::null_on_fetch_failure", "null-on-fetch-failure";
    PARTITION_BY = "BlobSink::partition_by", "partition-by";
    PRIMARY_KEY = "BlobSink::primary_key", "primary-key";
    ROW_KIND = "BlobSink::row_kind", "row-kind";
    STAGING = "BlobSink::staging", "staging";
    TABLE_OPTION = "BlobSink::table_option", "table-option";
    TIME_UNIT = "Retention::unit", "partition-format";
    TIME_ZONE = "Retention::time_zone", "time-zone";
}
