//! The bounded async operator.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use async_trait::async_trait;
use tokio::sync::mpsc;

use crate::{
    HeldWatermarks, Load, Operator, Saved, Snapshot, State, TaskContext, TaskError, Watermark,
};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Order {
    OfInput,
    OfCompletion,
}

pub(crate) struct AsyncMap<T, U, F> {
    f: Arc<F>,
    order: Order,
    limit: usize,
    context: Option<TaskContext>,
    queued: VecDeque<T>,
    /// Inputs whose call has started, by sequence number. Each is kept until its result is emitted.
    started: BTreeMap<u64, T>,
    results: BTreeMap<u64, U>,
    next_ticket: u64,
    watermarks: HeldWatermarks,
    report: mpsc::UnboundedSender<(u64, U)>,
    reports: mpsc::UnboundedReceiver<(u64, U)>,
}

impl<T, U, F, Work> AsyncMap<T, U, F>
where
    T: Clone,
    U: Send + 'static,
    F: Fn(&TaskContext, T) -> Work + Send + Sync + 'static,
    Work: Future<Output = Result<U, TaskError>> + Send + 'static,
{
    pub(crate) fn factory(order: Order, limit: usize, f: F) -> impl Fn() -> Self + Send + Sync {
        let f = Arc::new(f);
        move || {
            let (report, reports) = mpsc::unbounded_channel();
            Self {
                f: f.clone(),
                order,
                limit: limit.max(1),
                context: None,
                queued: VecDeque::new(),
                started: BTreeMap::new(),
                results: BTreeMap::new(),
                next_ticket: 0,
                watermarks: HeldWatermarks::default(),
                report,
                reports,
            }
        }
    }

    /// Calls are spawned, so that they go on while the task is busy with a checkpoint.
    fn start_calls(&mut self) {
        while let Some(context) = &self.context
            && self.started.len() < self.limit
            && let Some(input) = self.queued.pop_front()
        {
            let (ticket, report) = (self.next_ticket, self.report.clone());
            let work = (self.f)(context, input.clone());
            self.started.insert(ticket, input);
            self.next_ticket += 1;
            context.spawn(async move {
                // Sending fails once the task has ended. That loses nothing: a restore repeats the
                // call.
                let _ = report.send((ticket, work.await?));
                Ok(())
            });
        }
    }
}

#[async_trait]
impl<T, U, F, Work> Operator for AsyncMap<T, U, F>
where
    T: State + Clone,
    U: Send + 'static,
    F: Fn(&TaskContext, T) -> Work + Send + Sync + 'static,
    Work: Future<Output = Result<U, TaskError>> + Send + 'static,
{
    type In = T;
    type Out = U;

    async fn open(&mut self, context: &TaskContext, saved: &Saved) -> Result<(), TaskError> {
        self.context = Some(context.clone());
        self.queued.extend(saved.share::<Vec<T>>()?.into_iter().flatten());
        self.start_calls();
        Ok(())
    }

    async fn process(&mut self, records: Vec<T>) -> Result<Vec<U>, TaskError> {
        self.queued.extend(records);
        self.start_calls();
        Ok(Vec::new())
    }

    fn watermark(&mut self, input: Watermark) -> Option<Watermark> {
        let oldest = self.started.keys().next().copied().unwrap_or(self.next_ticket);
        self.watermarks.pass(input, oldest..self.next_ticket + self.queued.len() as u64)
    }

    fn save(&mut self, snapshot: &mut Snapshot) -> Result<(), TaskError> {
        let unfinished: Vec<_> = self.started.values().chain(&self.queued).collect();
        if unfinished.is_empty() { Ok(()) } else { Ok(snapshot.put(&unfinished)?) }
    }

    fn load(&self) -> Load {
        Load::of(self.started.len() + self.queued.len(), self.limit)
    }

    async fn ready(&mut self) {
        self.results.extend(self.reports.recv().await);
    }

    async fn advance(&mut self) -> Result<Vec<U>, TaskError> {
        self.results.extend(std::iter::from_fn(|| self.reports.try_recv().ok()));
        let mut out = Vec::new();
        while let Some(result) = self.results.first_entry()
            && (self.order == Order::OfCompletion
                || self.started.keys().next() == Some(result.key()))
        {
            self.started.remove(result.key());
            out.push(result.remove());
        }
        self.start_calls();
        Ok(out)
    }
}
