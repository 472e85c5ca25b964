//! The settings that this crate's messages name.

blobflow_runtime::settings! {
    EXTENSION = "extension", "extension";
    SHARD_BY_HOST = "shard_by_host", "shard-by-host";
}
