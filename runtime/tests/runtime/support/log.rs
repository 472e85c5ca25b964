//! A partitioned log, and a parallel source that reads it.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use blobflow_runtime::{Source, SplitId, TaskContext, TaskError, async_trait};
use tokio::sync::watch;

pub type Offsets = BTreeMap<u32, u64>;

/// The length of each partition, and whether more may come.
#[derive(Clone, Default)]
pub struct Log {
    pub lengths: Offsets,
    pub is_closed: bool,
}

impl Log {
    /// Every record, in order.
    pub fn records(&self) -> Vec<(u32, u64)> {
        let of_split = |(&split, &length)| (0..length).map(move |offset| (split, offset));
        self.lengths.iter().flat_map(of_split).collect()
    }
}

#[derive(Clone)]
pub struct Reader {
    log: watch::Receiver<Log>,
    pub acknowledged: Arc<Mutex<Offsets>>,
    /// What each task's `open` got.
    pub opened: Arc<Mutex<BTreeMap<usize, Option<Vec<u32>>>>>,
    pub takes_all: bool,
    context: Option<TaskContext>,
    offsets: Offsets,
}

impl Reader {
    pub fn new(log: watch::Receiver<Log>) -> Self {
        let (acknowledged, opened, takes_all, context, offsets) = Default::default();
        Self { log, acknowledged, opened, takes_all, context, offsets }
    }
}

#[async_trait]
impl Source for Reader {
    type Item = (u32, u64);
    type Position = Offsets;

    async fn open(&mut self, context: &TaskContext, at: Option<Offsets>) -> Result<(), TaskError> {
        let splits = at.as_ref().map(|at| at.keys().copied().collect());
        self.opened.lock().unwrap().insert(context.index(), splits);
        (self.context, self.offsets) = (Some(context.clone()), at.unwrap_or_default());
        Ok(())
    }

    async fn next(&mut self) -> Result<Option<Vec<(u32, u64)>>, TaskError> {
        loop {
            let (log, context) = (self.log.borrow_and_update().clone(), self.context.as_ref());
            let is_mine = |split: &u32| self.takes_all || context.unwrap().reads(split);
            for (split, length) in log.lengths.into_iter().filter(|it| is_mine(&it.0)) {
                let offset = self.offsets.entry(split).or_default();
                if *offset < length {
                    *offset += 1;
                    return Ok(Some(vec![(split, *offset - 1)]));
                }
            }
            if log.is_closed {
                return Ok(None);
            }
            self.log.changed().await?;
        }
    }

    fn splits(&self) -> Option<Vec<SplitId>> {
        let (context, log) = (self.context.as_ref()?, self.log.borrow());
        Some(log.lengths.keys().filter(|split| context.reads(*split)).map(SplitId::of).collect())
    }

    fn position(&self) -> Offsets {
        self.offsets.clone()
    }

    async fn committed(&mut self, offsets: Offsets) -> Result<(), TaskError> {
        self.acknowledged.lock().unwrap().extend(offsets);
        Ok(())
    }
}
