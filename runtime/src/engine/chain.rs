//! A chain: the steps that run in one task, each passing its output directly to the next.

use async_trait::async_trait;

use crate::meter::StepMeter;
use crate::state::Values;
use crate::{Counter, Load, Operator, Saved, Snapshot, TaskContext, TaskError, Watermark};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Barrier {
    pub epoch: u64,
    /// Tasks end after this barrier.
    pub last: bool,
    pub is_savepoint: bool,
}

/// What the nodes of one task saved at a barrier.
pub(crate) type Ack = Vec<NodeAck>;

pub(crate) struct NodeAck {
    pub node: String,
    pub index: usize,
    pub state: Values,
    pub sealed: Values,
    /// Whether it is a source that has given records in this attempt.
    pub has_new_records: bool,
}

/// One task's instance of a named node.
pub(crate) struct Node {
    pub context: TaskContext,
    pub records: Counter,
    pub meter: StepMeter,
    pub saved: Saved,
}

impl Node {
    pub(crate) fn new(context: TaskContext, saved: Saved) -> Self {
        let meter = context.scope().meter.add_step(context.node());
        Self { records: context.counter("records"), meter, context, saved }
    }

    /// A task that waits for the node's own work is as good as busy with it.
    pub(crate) fn note_wait(&self, load: Load, input_ended: bool) {
        if load == Load::Full || (load == Load::Busy && input_ended) {
            self.meter.enter();
        }
    }

    pub(crate) fn ack(&self, snapshot: Snapshot, sealed: Values) -> Result<NodeAck, TaskError> {
        self.saved.types.check(&snapshot.values)?;
        let (node, index) = (self.context.node().to_owned(), self.context.index());
        Ok(NodeAck { node, index, state: snapshot.values, sealed, has_new_records: false })
    }
}

/// One link of a chain. Every method applies to this step and to all steps after it.
#[async_trait]
pub(crate) trait Step<T: Send + 'static>: Send {
    async fn open(&mut self) -> Result<(), TaskError> {
        Ok(())
    }

    /// Takes a non-empty batch. A step must accept it even when it is full.
    async fn push(&mut self, records: Vec<T>) -> Result<(), TaskError>;

    async fn watermark(&mut self, _watermark: Watermark) -> Result<(), TaskError> {
        Ok(())
    }

    async fn barrier(&mut self, barrier: Barrier, ack: &mut Ack) -> Result<(), TaskError>;

    fn is_full(&self) -> bool;

    /// Waits until `advance` has work or `is_full` may have changed. Cancel-safe.
    async fn ready(&mut self);

    async fn advance(&mut self) -> Result<(), TaskError> {
        Ok(())
    }

    /// Passes the end of input down the chain, stopping at the first step that is still busy.
    /// Returns true once every step has finished. The task calls it until then, and may call it
    /// again afterwards.
    async fn drain(&mut self) -> Result<bool, TaskError>;
}

impl<T: Send + 'static> dyn Step<T> {
    pub(crate) async fn push_any(&mut self, records: Vec<T>) -> Result<(), TaskError> {
        if records.is_empty() { Ok(()) } else { self.push(records).await }
    }
}

pub(crate) struct OperatorStep<O: Operator> {
    node: Node,
    operator: O,
    next: Box<dyn Step<O::Out>>,
    /// The last watermarks that it took in and passed on.
    input: Watermark,
    output: Watermark,
    woken: bool,
    input_ended: bool,
    finished: bool,
}

impl<O: Operator> OperatorStep<O> {
    pub(crate) fn new(node: Node, operator: O, next: Box<dyn Step<O::Out>>) -> Self {
        let (input, output, woken, input_ended, finished) = Default::default();
        Self { node, operator, next, input, output, woken, input_ended, finished }
    }

    async fn emit(&mut self, records: Vec<O::Out>) -> Result<(), TaskError> {
        self.next.push_any(records).await?;
        match self.operator.watermark(self.input) {
            Some(watermark) if self.output.advance(watermark) => {
                if self.input == Watermark::START {
                    self.node.meter.task.edit(|task| task.watermark = self.output);
                }
                self.next.watermark(self.output).await
            }
            _ => Ok(()),
        }
    }
}

#[async_trait]
impl<O: Operator> Step<O::In> for OperatorStep<O> {
    async fn open(&mut self) -> Result<(), TaskError> {
        self.next.open().await?;
        self.node.meter.enter();
        let saved = self.node.saved.take();
        self.operator.open(&self.node.context, &saved).await
    }

    async fn push(&mut self, records: Vec<O::In>) -> Result<(), TaskError> {
        self.node.records.add(records.len() as u64);
        self.node.meter.enter();
        let output = self.operator.process(records).await?;
        self.emit(output).await
    }

    async fn watermark(&mut self, watermark: Watermark) -> Result<(), TaskError> {
        self.node.meter.enter();
        self.input = watermark;
        let output = self.operator.on_watermark(watermark).await?;
        self.emit(output).await
    }

    async fn barrier(&mut self, barrier: Barrier, ack: &mut Ack) -> Result<(), TaskError> {
        let mut snapshot = Snapshot::new(barrier.epoch);
        self.node.meter.enter();
        self.operator.flush().await?;
        self.operator.save(&mut snapshot)?;
        ack.push(self.node.ack(snapshot, Values::default())?);
        self.next.barrier(barrier, ack).await
    }

    fn is_full(&self) -> bool {
        self.operator.load() == Load::Full || self.next.is_full()
    }

    async fn ready(&mut self) {
        let may_emit = !self.finished && !self.next.is_full();
        if may_emit {
            self.node.note_wait(self.operator.load(), self.input_ended);
        }
        tokio::select! {
            () = self.operator.ready(), if may_emit => self.woken = true,
            () = self.next.ready() => {}
        }
    }

    async fn advance(&mut self) -> Result<(), TaskError> {
        if std::mem::take(&mut self.woken) {
            self.node.meter.enter();
            let output = self.operator.advance().await?;
            self.emit(output).await?;
        }
        self.next.advance().await
    }

    async fn drain(&mut self) -> Result<bool, TaskError> {
        if !std::mem::replace(&mut self.input_ended, true) {
            self.operator.end_of_input();
        }
        if !self.finished {
            if self.operator.load() != Load::Idle {
                return Ok(false);
            }
            self.finished = true;
            self.node.meter.enter();
            let output = self.operator.finish().await?;
            self.next.push_any(output).await?;
        }
        self.next.drain().await
    }
}
