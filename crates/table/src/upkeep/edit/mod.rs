//! Changes or deletes existing rows, beside running jobs. A retry, an update and a computation all
//! store their values this way.
//!
//! An [`Edit`] is a function from rows as they are stored now to their new values. It is applied to
//! one *unit* at a time, whose new files are committed only if no other writer has changed it since.
//! Otherwise it is read and edited again. So an edit sees every change that came before it, and needs
//! no state of its own: after a kill, the rows that are done change no more.
//!
//! In an append table a unit is a range of row ids, which gets a layer of the new columns or a
//! deletion vector. In a primary-key table it is a data file, which is written again with the same
//! sequence numbers. A newer version of a key therefore always wins, whenever it is committed.

mod columns;
mod editor;
mod indexable;
mod pending;
mod plan;
mod scope;

use std::sync::Arc;

use arrow_array::ArrayRef;
use blobflow_runtime::BoxError;
use paimon::spec::DataFileMeta;

pub use self::columns::{Addition, NewOptions};
pub use self::editor::{Edited, Editor};
pub use self::scope::Scope;
use crate::StoredRows;

type Choose = dyn Fn(&StoredRows) -> Result<Chosen, BoxError> + Send + Sync;

/// A change to some of a table's rows. Column names are spelled as the table has them.
#[derive(Clone)]
pub struct Edit {
    reads: Vec<String>,
    /// `None` if it deletes rows.
    sets: Option<Vec<String>>,
    choose: Arc<Choose>,
    /// Where those rows may be.
    pub scope: Scope,
    /// `.blob` files that go over the same rows of an append table, in the same commit.
    pub blob_layers: Vec<DataFileMeta>,
}

/// The rows of a batch that an [`Edit`] applies to.
#[derive(Default)]
pub struct Chosen {
    /// Their positions, in rising order.
    pub rows: Vec<usize>,
    /// For each column that the edit sets, their values in the table's type.
    pub values: Vec<ArrayRef>,
}

impl Edit {
    /// Sets the columns `sets`. `choose` gets these and those that it `reads`. It may block, and may
    /// see a row several times and on several threads.
    pub fn set(
        reads: Vec<String>,
        sets: Vec<String>,
        choose: impl Fn(&StoredRows) -> Result<Chosen, BoxError> + Send + Sync + 'static,
    ) -> Self {
        Self { sets: Some(sets), ..Self::delete(reads, choose) }
    }

    /// Deletes the rows that `choose` gives.
    pub fn delete(
        reads: Vec<String>,
        choose: impl Fn(&StoredRows) -> Result<Chosen, BoxError> + Send + Sync + 'static,
    ) -> Self {
        let (choose, blob_layers) = (Arc::new(choose), Vec::new());
        Self { reads, sets: None, choose, scope: Scope::default(), blob_layers }
    }
}
