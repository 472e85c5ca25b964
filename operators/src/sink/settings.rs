//! The BLOB sink's settings.

use std::sync::Arc;

use arrow_schema::SchemaRef;
use blobflow_blob::{Descriptor, Layout, SideColumn};
use blobflow_columns::column;
use blobflow_fetch::{ColumnTransform, Fetcher};
use blobflow_runtime::BoxError;
use blobflow_table::Table;
use tokio::sync::watch;

use super::error::SinkError;
use super::overlay::Layers;
use super::routing::retention::Retention;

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

/// A fact about a BLOB that gets a column of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Detail {
    /// `NAME_size`: the bytes stored, summed over a collection's elements.
    Size,
    /// `NAME_content_type`: what the server declared. Scalar columns only.
    ContentType,
    /// `NAME_sha256`, in hex. Scalar columns only.
    Sha256,
}

#[derive(Clone)]
pub(super) struct ColumnSetting {
    pub source: String,
    pub target: String,
    pub inline: bool,
}

type Consumer = dyn Fn(&str, &Descriptor) -> Result<(), BoxError> + Send + Sync;

#[derive(Clone)]
pub(super) struct Settings {
    pub table: Table,
    pub columns: Vec<ColumnSetting>,
    pub input: Option<SchemaRef>,
    pub fetcher: Option<Fetcher>,
    pub null_on_missing: Option<bool>,
    pub null_on_fetch_failure: Option<bool>,
    pub staging: Staging,
    pub details: Vec<Detail>,
    /// Pairs of a BLOB column and the column of its expected hashes.
    pub hashes: Vec<(String, String)>,
    /// Pairs of a BLOB column and its transform.
    pub transforms: Vec<(String, ColumnTransform)>,
    pub add_columns: bool,
    pub upkeep: bool,
    pub consumer: Option<Arc<Consumer>>,
    pub options: Vec<(String, String)>,
    pub partition_by: Vec<String>,
    pub primary_key: Vec<String>,
    pub row_kind: Option<String>,
    pub retention: Option<Retention>,
    pub open_writers: usize,
    pub overlay: Option<watch::Sender<Layers>>,
    /// The name that a job's shards share, and their number.
    pub shards: Option<(String, usize)>,
    /// How the shards split the input, if not by position.
    pub shard_split: Option<String>,
}

impl Settings {
    pub(super) fn transform_of(&self, column: &ColumnSetting) -> Option<&ColumnTransform> {
        self.transforms.iter().rfind(|it| column::is_same(&it.0, &column.target)).map(|it| &it.1)
    }

    /// The columns that the sink fills beside a BLOB column, apart from a transform's own.
    pub(super) fn side_columns(&self, column: &ColumnSetting, layout: Layout) -> Vec<SideColumn> {
        let details = self.details.iter().filter_map(|detail| match detail {
            Detail::Size => Some(SideColumn::Size),
            _ if layout != Layout::Scalar => None,
            Detail::ContentType => Some(SideColumn::ContentType),
            Detail::Sha256 => Some(SideColumn::Sha256),
        });
        let can_fail = !column.inline || self.transform_of(column).is_some();
        can_fail.then_some(SideColumn::Error).into_iter().chain(details).collect()
    }

    /// Refuses settings that are wrong whatever the table is.
    pub(super) fn check(&self) -> Result<(), SinkError> {
        if self.staging == Staging::Direct && !self.details.is_empty() {
            return Err(SinkError::refused(
                "direct staging cannot fill detail columns; drop either",
            ));
        }
        if self.staging == Staging::Direct && !self.transforms.is_empty() {
            return Err(SinkError::refused(
                "a transform needs whole bodies; drop it or direct staging",
            ));
        }
        let is_filled =
            |target: &str| self.columns.iter().any(|it| column::is_same(&it.target, target));
        if let Some((target, _)) = self.transforms.iter().find(|it| !is_filled(&it.0)) {
            return Err(SinkError::refused(format!(
                "the sink fills no BLOB column `{target}` to transform"
            )));
        }
        Ok(())
    }
}
