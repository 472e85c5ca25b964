//! The BLOB sink's settings.

use std::sync::Arc;

use arrow_schema::SchemaRef;
use blobflow_blob::Descriptor;
use blobflow_fetch::FetchSettings;
use blobflow_runtime::BoxError;
use tokio::sync::watch;

use super::overlay::Layers;
use super::retention::Retention;

/// Where a body waits until it is known to be whole.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Staging {
    /// In memory, then in a spill file. Many fetches run at once.
    #[default]
    Staged,
    /// Nowhere: each task streams one body at a time into its BLOB file. A failure in mid-body fails
    /// the job, so the fetch-failure policy must be off.
    Direct,
}

type Consumer = dyn Fn(&str, &Descriptor) -> Result<(), BoxError> + Send + Sync;

#[derive(Clone, Default)]
pub(crate) struct SinkSettings {
    pub fetch: FetchSettings,
    pub input: Option<SchemaRef>,
    pub staging: Staging,
    pub add_columns: bool,
    pub upkeep: bool,
    pub consumer: Option<Arc<Consumer>>,
    pub options: Vec<(String, String)>,
    pub partition_by: Vec<String>,
    pub primary_key: Vec<String>,
    pub row_kind: Option<String>,
    /// The column of row kinds that the table remembers, which counts if the input has it.
    pub recorded_row_kind: Option<String>,
    pub has_inherited: bool,
    pub retention: Option<Retention>,
    pub open_writers: Option<usize>,
    pub overlay: Option<watch::Sender<Layers>>,
    /// The name that a job's shards share, and their number.
    pub shards: Option<(String, usize)>,
    /// How the shards split the input, if not by position.
    pub shard_split: Option<String>,
}
