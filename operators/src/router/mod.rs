//! Ways to spread a stream over parallel tasks.
//!
//! ```
//! use blobflow::router::Router;
//! use blobflow::runtime::Route;
//!
//! let mut router = Router::by(|n: &usize| n % 2);
//! let mut targets = [Vec::new(), Vec::new()];
//! router.route(0, vec![1, 2, 3], &mut targets).unwrap();
//! assert_eq!(targets, [vec![2], vec![1, 3]]);
//! ```

#[cfg(feature = "arrow")]
pub(crate) mod rows;
#[cfg(all(test, feature = "arrow"))]
mod tests;

use std::fmt;
use std::hash::Hash;
use std::sync::Arc;

use blobflow_runtime::{Keys, Route, TaskError, task_for_key};

/// What one sending task remembers between calls.
struct Sender {
    index: usize,
    /// The target that is next in rotation.
    turn: usize,
}

type Deal<T> = dyn Fn(&mut Sender, Vec<T>, &mut [Vec<T>]) -> Result<(), TaskError> + Send + Sync;

/// Decides which task receives each record.
///
/// Records from one sender reach each task in their original order.
pub struct Router<T> {
    /// Called once per vector of records, so a key function is inlined in its loop.
    deal: Arc<Deal<T>>,
    turn: Option<usize>,
    keys: Keys,
}

impl<T: 'static> Router<T> {
    fn new(
        deal: impl Fn(&mut Sender, Vec<T>, &mut [Vec<T>]) -> Result<(), TaskError>
        + Send
        + Sync
        + 'static,
    ) -> Self {
        Self { deal: Arc::new(deal), turn: None, keys: Keys::Any }
    }

    fn with_keys(self, keys: Keys) -> Self {
        Self { keys, ..self }
    }

    /// Sends everything from sender `n` to task `n`, modulo the number of tasks.
    pub fn forward() -> Self {
        Self::new(|sender, mut records, targets| {
            targets[sender.index % targets.len()].append(&mut records);
            Ok(())
        })
    }

    /// Deals records to the tasks in turn.
    pub fn round_robin() -> Self {
        Self::new(|sender, records, targets| {
            for record in records {
                targets[sender.turn].push(record);
                sender.turn = if sender.turn + 1 == targets.len() { 0 } else { sender.turn + 1 };
            }
            Ok(())
        })
        .with_keys(Keys::None)
    }

    /// Sends records with equal keys to the task that [`task_for_key`] names.
    pub fn hash<K: Hash>(key: impl Fn(&T) -> K + Send + Sync + 'static) -> Self {
        Self::new(move |_, records, targets| {
            for record in records {
                targets[task_for_key(&key(&record), targets.len())].push(record);
            }
            Ok(())
        })
    }

    /// Sends every record to every task.
    pub fn broadcast() -> Self
    where
        T: Clone,
    {
        Self::new(|_, mut records, targets| {
            if let Some((last, others)) = targets.split_last_mut() {
                others.iter_mut().for_each(|target| target.extend_from_slice(&records));
                last.append(&mut records);
            }
            Ok(())
        })
    }

    /// Sends each record to the task whose index `target` returns.
    ///
    /// An index past the last task fails the job.
    pub fn by(target: impl Fn(&T) -> usize + Send + Sync + 'static) -> Self {
        Self::new(move |_, records, targets| {
            let tasks = targets.len();
            for record in records {
                let index = target(&record);
                targets.get_mut(index).ok_or_else(|| out_of_range(index, tasks))?.push(record);
            }
            Ok(())
        })
    }
}

fn out_of_range(index: usize, tasks: usize) -> TaskError {
    TaskError::failed(format!(
        "the routing function chose task {index} of {tasks}; return an index below {tasks}"
    ))
}

impl<T: 'static> Route<T> for Router<T> {
    fn route(
        &mut self,
        sender: usize,
        records: Vec<T>,
        targets: &mut [Vec<T>],
    ) -> Result<(), TaskError> {
        if targets.is_empty() {
            return Err(out_of_range(0, 0));
        }
        // Each sender starts its rotation at another task, so that even a few records spread out.
        let turn = self.turn.unwrap_or(sender) % targets.len();
        let mut sender = Sender { index: sender, turn };
        (self.deal)(&mut sender, records, targets)?;
        self.turn = Some(sender.turn);
        Ok(())
    }

    fn keys(&self) -> Keys {
        self.keys
    }
}

impl<T> Clone for Router<T> {
    fn clone(&self) -> Self {
        Self { deal: self.deal.clone(), ..*self }
    }
}

impl<T> fmt::Debug for Router<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Router").finish_non_exhaustive()
    }
}
