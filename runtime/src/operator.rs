//! The trait for nodes that turn one stream into another.

use async_trait::async_trait;

use crate::{Saved, Snapshot, TaskContext, TaskError, Watermark};

/// How much unfinished input a node holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Load {
    /// The node holds no input. The task may finish if its input has ended.
    Idle,
    /// The node holds some input and has room for more.
    Busy,
    /// The node wants no more input, so upstream tasks pause. Records already in flight still
    /// arrive, because a checkpoint barrier may be queued behind them.
    Full,
}

impl Load {
    /// The load of a node that holds `held` records and wants at most `limit`.
    pub fn of(held: usize, limit: usize) -> Self {
        match held {
            0 => Self::Idle,
            _ if held < limit => Self::Busy,
            _ => Self::Full,
        }
    }
}

/// Turns batches of records into other records, with optional state and background work.
///
/// Only [`Operator::process`] is required. Keep state with `open` and `save`. For slow work, queue
/// the input in `process`, report it in `load`, save it in `save`, and emit results in `advance`
/// once `ready` returns. A checkpoint then never waits for that work.
///
/// ```
/// use blobflow_runtime::{Operator, Saved, Snapshot, TaskContext, TaskError, async_trait};
///
/// /// Numbers the lines that its task sees.
/// struct Number(u64);
///
/// #[async_trait]
/// impl Operator for Number {
///     type In = String;
///     type Out = (u64, String);
///
///     async fn open(&mut self, _: &TaskContext, saved: &Saved) -> Result<(), TaskError> {
///         self.0 = saved.share::<u64>()?.into_iter().sum();
///         Ok(())
///     }
///
///     async fn process(&mut self, lines: Vec<String>) -> Result<Vec<Self::Out>, TaskError> {
///         let first = self.0;
///         self.0 += lines.len() as u64;
///         Ok((first..).zip(lines).collect())
///     }
///
///     fn save(&mut self, snapshot: &mut Snapshot) -> Result<(), TaskError> {
///         Ok(snapshot.put(&self.0)?)
///     }
/// }
/// ```
#[async_trait]
pub trait Operator: Send + 'static {
    /// The input record type.
    type In: Send + 'static;
    /// The output record type.
    type Out: Send + 'static;

    /// Prepares the task and restores its state.
    async fn open(&mut self, _context: &TaskContext, _saved: &Saved) -> Result<(), TaskError> {
        Ok(())
    }

    /// Handles a batch. A checkpoint waits for this call.
    async fn process(&mut self, records: Vec<Self::In>) -> Result<Vec<Self::Out>, TaskError>;

    /// Takes the input's watermark whenever that changes, and emits what it completes.
    async fn on_watermark(&mut self, _input: Watermark) -> Result<Vec<Self::Out>, TaskError> {
        Ok(Vec::new())
    }

    /// The watermark that may follow what the operator has emitted, or `None` to keep the last one.
    ///
    /// By default the input's passes whenever the operator is idle. One that seldom is can use
    /// [`HeldWatermarks`](crate::HeldWatermarks).
    fn watermark(&mut self, input: Watermark) -> Option<Watermark> {
        (self.load() == Load::Idle).then_some(input)
    }

    /// Comes just before each [`Operator::save`], for work that needs to wait.
    async fn flush(&mut self) -> Result<(), TaskError> {
        Ok(())
    }

    /// Saves all that the operator has taken in and not yet emitted.
    fn save(&mut self, _snapshot: &mut Snapshot) -> Result<(), TaskError> {
        Ok(())
    }

    /// How much unfinished input the operator holds. The task reads it only after calling another
    /// method or after [`Operator::ready`] returns, so it must not fall at any other time.
    fn load(&self) -> Load {
        Load::Idle
    }

    /// Waits until [`Operator::advance`] has something to do. It must be cancel-safe.
    async fn ready(&mut self) {
        std::future::pending().await
    }

    /// Emits the results of background work. It is not called while downstream is full.
    async fn advance(&mut self) -> Result<Vec<Self::Out>, TaskError> {
        Ok(Vec::new())
    }

    /// Called once when input has ended, even if the operator still holds records. Any work that is
    /// waiting for more input must proceed now, or the task never becomes idle.
    fn end_of_input(&mut self) {}

    /// Emits last records, once input has ended and the operator is idle.
    ///
    /// A restored job calls it again, so it must remove from the state what it emits.
    async fn finish(&mut self) -> Result<Vec<Self::Out>, TaskError> {
        Ok(Vec::new())
    }
}
