//! Keeps a download's folder to one sample for each key, whatever its lists hold.

use std::sync::{Arc, Mutex};

use arrow_array::RecordBatch;
use blobflow_fetch::Reason;
use blobflow_lists::{ValueHash, ValueSet};
use blobflow_runtime::{TaskContext, TaskError, lock};
use blobflow_storage::Folder;

use crate::error::ExportError;
use crate::format::draft::ShardDraft;
use crate::format::layout::Layout;
use crate::index;
use crate::sample::Sample;

/// The memory for the keys. More of them go to the spill directory.
const MEMORY: u64 = 16 << 20;

/// The keys that have a sample. A sink's tasks share them. All methods block.
#[derive(Clone)]
pub(crate) struct UsedKeys(Arc<Mutex<ValueSet>>);

impl UsedKeys {
    pub(crate) fn load(
        folder: &Folder,
        layout: &Layout,
        drafts: &[ShardDraft],
        context: &TaskContext,
    ) -> Result<Self, TaskError> {
        let mut keys = ValueSet::new(MEMORY, context.spill_dir().into(), context.token().clone());
        let mut add = |rows: RecordBatch| {
            for key in index::keys_in(&index::samples_in(&rows)?)? {
                keys.insert(hash(key))?;
            }
            Ok(())
        };
        for name in folder.list(layout.index_folder()).map_err(ExportError::from)? {
            if name.starts_with("shard-") && name.ends_with(".parquet") {
                let rows = index::read_file(folder, &layout.in_index_folder(&name));
                rows.map_err(TaskError::failed)?.into_iter().try_for_each(&mut add)?;
            }
        }
        drafts.iter().try_for_each(|it| index::for_each_batch(it.rows.reader(folder), &mut add))?;
        Ok(Self(Arc::new(keys.into())))
    }

    /// Claims the sample's key. If it is taken, gives the skipped row to list in the sample's place.
    pub(crate) fn repeat(&self, sample: &Sample) -> Result<Option<Sample>, TaskError> {
        if sample.row.is_none() || sample.is_skipped() || lock(&self.0).add(hash(&sample.key))? {
            return Ok(None);
        }
        sample.skipped(Reason::Filtered, "another sample has this key")
    }
}

fn hash(key: &str) -> ValueHash {
    ValueHash::of_key(key.as_bytes(), 0)
}
