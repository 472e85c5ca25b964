//! The settings that this crate's messages name.

blobflow_runtime::settings! {
    CATALOG_WAREHOUSE = "RestCatalog::warehouse", "warehouse";
}
