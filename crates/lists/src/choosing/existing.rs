//! The values that a job's destination holds already.

use std::fmt::Debug;

use arrow_array::ArrayRef;
use arrow_schema::{DataType, Field};
use async_trait::async_trait;
use blobflow_columns::convert::convert;
use blobflow_columns::secrets::column_without_secrets;
use blobflow_runtime::BoxError;
use blobflow_storage::wait;
use futures::TryStreamExt;
use futures::stream::BoxStream;
use tokio_util::sync::CancellationToken;

use super::value_set::ValueSet;
use super::value_set::{ValueHash, hash_values};
use crate::ListError;

/// A column's values, in arrays of one type.
pub type ValueBatches = BoxStream<'static, Result<ArrayRef, BoxError>>;

/// Tells [`Files::skip_existing`](crate::Files::skip_existing) what the destination holds.
#[async_trait]
pub trait ExistingValues: Debug + Send + Sync + 'static {
    /// Returns a version of the destination, such as a snapshot's id, and the values of `column`
    /// in the rows that it needs no more.
    ///
    /// Without a `version`, it reads the latest. An interrupted job passes the version that it
    /// began with, so that the rows that it has written since then do not change its choice.
    async fn read(
        &self,
        column: &str,
        version: Option<i64>,
    ) -> Result<(i64, ValueBatches), BoxError>;

    /// Whether its URLs have lost their passwords and signatures, as those in shards have.
    #[doc(hidden)]
    fn masks_secrets(&self) -> bool {
        false
    }
}

pub(super) struct Existing {
    pub values: ValueSet,
    pub version: i64,
    column: String,
    /// The destination's type for the column, or `None` if it holds no values.
    data_type: Option<DataType>,
    masks_secrets: bool,
}

impl Existing {
    /// Fills `values` from `source`. Blocks.
    pub fn load(
        source: &dyn ExistingValues,
        column: &str,
        version: Option<i64>,
        mut values: ValueSet,
        stop: &CancellationToken,
    ) -> Result<Self, ListError> {
        let (version, mut batches) =
            wait(stop, source.read(column, version)).map_err(failed)?.map_err(failed)?;
        let mut data_type = None;
        while let Some(batch) = wait(stop, batches.try_next()).map_err(failed)?.map_err(failed)? {
            for hash in hash_values(&batch).map_err(failed)?.into_iter().flatten() {
                values.insert(hash).map_err(ListError::Spill)?;
            }
            data_type = Some(batch.data_type().clone());
        }
        let (column, masks_secrets) = (column.to_owned(), source.masks_secrets());
        Ok(Self { values, version, column, data_type, masks_secrets })
    }

    /// Hashes a list's cells as the destination would store them, so that `007` finds a BIGINT 7.
    pub fn hashes(&self, cells: &ArrayRef) -> Result<Vec<Option<ValueHash>>, BoxError> {
        let Some(data_type) = self.data_type.clone() else { return Ok(vec![None; cells.len()]) };
        let mut stored = convert(cells, &Field::new(&self.column, data_type, true))?;
        if self.masks_secrets {
            stored = column_without_secrets(&stored)?;
        }
        Ok(hash_values(&stored)?)
    }
}

fn failed(cause: impl Into<BoxError>) -> ListError {
    ListError::Existing(cause.into())
}
