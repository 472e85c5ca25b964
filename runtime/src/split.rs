//! Sources that run as several tasks, each of which reads its own splits.

use std::collections::BTreeMap;
use std::hash::Hash;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use crate::engine::source_input::Positions;
use crate::{Job, Source, State, Stream, TaskContext, TaskError, lock, task_for_key};

/// Names a part of a source's input that one task reads in order, such as a partition or a file.
///
/// Integers are dealt to the tasks in turn, and everything else by hash.
pub trait Split: State + Ord + Hash {
    /// The task, of `tasks`, that reads this split. It must not change while the process lives.
    fn task(&self, tasks: usize) -> usize {
        task_for_key(self, tasks)
    }
}

/// Stands for a [`Split`] of any type, within one process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SplitId(usize);

impl SplitId {
    /// Equal splits of one type have equal ids.
    pub fn of(split: &impl Split) -> Self {
        Self(task_for_key(split, usize::MAX))
    }
}

impl Split for String {}
impl Split for PathBuf {}

macro_rules! dealt_in_turn {
    ($($integer:ty),*) => {$(
        impl Split for $integer {
            fn task(&self, tasks: usize) -> usize {
                *self as usize % tasks
            }
        }
    )*};
}

dealt_in_turn!(i32, u32, u64, usize);

impl TaskContext {
    /// The [splits](Source::splits) that this task read at its last batch, if it begins at a source
    /// that tells.
    pub fn splits(&self) -> Option<Arc<[SplitId]>> {
        self.scope().wants_splits.store(true, Ordering::Relaxed);
        lock(&self.scope().splits).clone()
    }

    /// Whether `split` is dealt to this task of a [parallel source](Job::parallel_source).
    pub fn reads(&self, split: &impl Split) -> bool {
        split.task(self.parallelism()) % self.parallelism() == self.index()
    }
}

impl Job {
    /// Adds a source that runs as `tasks` tasks. `make` is called once for each.
    ///
    /// The source's position maps each [`Split`] to how far it has been read. On a restore at any
    /// parallelism, [`Source::open`] gets the splits that are now dealt to its task, which may be
    /// none. It gets `None` only in a new job.
    ///
    /// Each task looks for new splits itself, at any time, and takes those that it
    /// [`reads`](TaskContext::reads). The job fails if a task's position holds any other.
    pub fn parallel_source<S, K, P>(
        &self,
        name: &str,
        tasks: usize,
        mut make: impl FnMut() -> S,
    ) -> Stream<S::Item>
    where
        S: Source<Position = BTreeMap<K, P>>,
        K: Split,
        P: State,
    {
        let sources = (0..tasks).map(|_| make()).collect();
        let splits = |at: &BTreeMap<K, P>| at.keys().map(SplitId::of).collect();
        let positions = Positions { restore: deal, check, splits: Some(splits) };
        Stream::from_sources(self.graph.clone(), name, sources, positions)
    }
}

fn deal<K: Split, P>(
    saved: Vec<BTreeMap<K, P>>,
    context: &TaskContext,
) -> Result<BTreeMap<K, P>, TaskError> {
    Ok(saved.into_iter().flatten().filter(|(split, _)| context.reads(split)).collect())
}

/// Keeps records that two tasks have read out of a checkpoint.
fn check<K: Split, P>(splits: &BTreeMap<K, P>, context: &TaskContext) -> Result<(), TaskError> {
    if splits.keys().all(|split| context.reads(split)) {
        return Ok(());
    }
    Err(TaskError::failed(format!(
        "`{}` reads a split that is dealt to another task, which would repeat its records; take \
         only the splits for which `TaskContext::reads` is true",
        context.node()
    )))
}
