//! The settings that this crate's messages name.

blobflow_runtime::settings! {
    SINGLE_WRITER = "Storage::single_writer", "single-writer";
}
