//! The typed edges of a graph, and the methods that add nodes to it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::builtin::asynchronous::{AsyncMap, Order};
use crate::builtin::stateless::{ForEach, PerBatch, Tee};
use crate::engine::chain::{OperatorStep, Step};
use crate::engine::exchange::Exchange;
use crate::engine::graph::{Graph, Outlet, SourceNode, TaskWiring};
use crate::engine::source_input::{Positions, SourceSlot};
use crate::{IntoSink, JobError, Keys, Operator, Route, Source, State, TaskContext, TaskError};

/// A stream of `T`, produced by one or more parallel tasks.
///
/// Nodes run chained in the tasks of the stream that they are added to, until
/// [`route`](Stream::route), [`union`](Stream::union) or [`key_by`](Stream::key_by) starts new
/// tasks. Every stream must end in a sink.
#[must_use = "a stream must end in a sink"]
pub struct Stream<T> {
    pub(crate) graph: Arc<Graph>,
    pub(crate) outlet: Arc<Outlet<T>>,
    parallelism: usize,
    /// The switches of the upstream routes that use no key. See [`Stream::keep_order`].
    spreads: Vec<Arc<AtomicBool>>,
    /// Whether every path to here has a node that makes watermarks.
    pub(crate) has_watermarks: bool,
}

impl<T: Send + 'static> Stream<T> {
    fn new(graph: Arc<Graph>, parallelism: usize) -> Self {
        if parallelism == 0 {
            graph.refuse("a parallelism must be at least 1".to_owned());
        }
        Self {
            graph,
            outlet: Arc::default(),
            parallelism,
            spreads: Vec::new(),
            has_watermarks: false,
        }
    }

    pub(crate) fn from_sources<S: Source<Item = T>>(
        graph: Arc<Graph>,
        name: &str,
        sources: Vec<S>,
        positions: Positions<S::Position>,
    ) -> Self {
        let stream = Self::new(graph, sources.len());
        stream.graph.add_name(name);
        let (name, positions) = (name.to_owned(), Arc::new(positions));
        let slots = sources.into_iter().map(|it| SourceSlot::new(it, positions.clone())).collect();
        stream.graph.add_head(Arc::new(SourceNode { name, slots, outlet: stream.outlet.clone() }));
        stream
    }

    /// How many tasks produce the stream.
    pub fn parallelism(&self) -> usize {
        self.parallelism
    }

    /// Turns each record into another.
    pub fn map<U: Send + 'static>(self, f: impl Fn(T) -> U + Send + Sync + 'static) -> Stream<U> {
        self.per_batch("map", move |records| Ok(records.into_iter().map(&f).collect()))
    }

    /// Keeps the records for which `keep` is true.
    pub fn filter(self, keep: impl Fn(&T) -> bool + Send + Sync + 'static) -> Self {
        self.per_batch("filter", move |records| Ok(records.into_iter().filter(&keep).collect()))
    }

    /// Turns each record into any number of others.
    pub fn flat_map<I>(self, f: impl Fn(T) -> I + Send + Sync + 'static) -> Stream<I::Item>
    where
        I: IntoIterator<Item: Send + 'static>,
    {
        self.per_batch("flat_map", move |records| {
            let mut out = Vec::with_capacity(records.len());
            records.into_iter().for_each(|record| out.extend(f(record)));
            Ok(out)
        })
    }

    /// Calls `f` on records in the batches in which they travel, which are never empty. Its error
    /// fails the job.
    pub fn map_batches<U: Send + 'static>(
        self,
        f: impl Fn(Vec<T>) -> Result<Vec<U>, TaskError> + Send + Sync + 'static,
    ) -> Stream<U> {
        self.per_batch("map_batches", f)
    }

    fn per_batch<U: Send + 'static>(
        self,
        label: &'static str,
        f: impl Fn(Vec<T>) -> Result<Vec<U>, TaskError> + Send + Sync + 'static,
    ) -> Stream<U> {
        let f = Arc::new(f);
        self.chain(move |wiring, next| {
            let meter = wiring.scope.meter.add_step(label);
            Ok(Box::new(PerBatch { f: f.clone(), meter, next: next.build(wiring)? }))
        })
    }

    /// Runs `f` on up to `limit` records at once in each task, and emits the results in input order.
    ///
    /// A checkpoint does not wait for the calls. It saves the unfinished inputs, and a restore
    /// calls `f` on them again.
    pub fn map_async<U, F, Work>(self, name: &str, limit: usize, f: F) -> Stream<U>
    where
        T: State + Clone,
        U: Send + 'static,
        F: Fn(T) -> Work + Send + Sync + 'static,
        Work: Future<Output = Result<U, TaskError>> + Send + 'static,
    {
        self.apply(name, AsyncMap::factory(Order::OfInput, limit, move |_, it| f(it)))
    }

    /// Like [`Stream::map_async`], but emits each result as soon as it is there.
    pub fn map_async_unordered<U, F, Work>(self, name: &str, limit: usize, f: F) -> Stream<U>
    where
        T: State + Clone,
        U: Send + 'static,
        F: Fn(T) -> Work + Send + Sync + 'static,
        Work: Future<Output = Result<U, TaskError>> + Send + 'static,
    {
        self.apply(name, AsyncMap::factory(Order::OfCompletion, limit, move |_, it| f(it)))
    }

    /// Like [`Stream::map_async`], for a function that blocks or computes. Each task runs it on up
    /// to `threads` threads.
    ///
    /// A task that ends waits for the calls that have started, so one call should be short.
    pub fn map_blocking<U, F>(self, name: &str, threads: usize, f: F) -> Stream<U>
    where
        T: State + Clone,
        U: Send + 'static,
        F: Fn(T) -> Result<U, TaskError> + Send + Sync + 'static,
    {
        let f = Arc::new(f);
        let call = move |context: &TaskContext, record| {
            let (context, f) = (context.clone(), f.clone());
            async move { context.blocking(move || f(record)).await? }
        };
        self.apply(name, AsyncMap::factory(Order::OfInput, threads, call))
    }

    /// Adds your own operator. `make` is called for each task, and again after a restart.
    pub fn apply<O: Operator<In = T>>(
        self,
        name: &str,
        make: impl Fn() -> O + Send + Sync + 'static,
    ) -> Stream<O::Out> {
        self.graph.add_name(name);
        let name = name.to_owned();
        self.chain(move |wiring, next| {
            Ok(Box::new(OperatorStep::new(wiring.node(&name)?, make(), next.build(wiring)?)))
        })
    }

    /// Like [`Stream::apply`], for an operator that [makes watermarks](Operator::watermark).
    pub fn apply_watermarks<O: Operator<In = T>>(
        self,
        name: &str,
        make: impl Fn() -> O + Send + Sync + 'static,
    ) -> Stream<O::Out> {
        Stream { has_watermarks: true, ..self.apply(name, make) }
    }

    /// Sends the records to `parallelism` new tasks, as `router` decides.
    pub fn route(self, name: &str, router: impl Route<T>, parallelism: usize) -> Self {
        self.graph.add_name(name);
        Self::exchange(Some(name), vec![self], router, parallelism)
    }

    /// Merges two streams, into as many tasks as the wider one has. Each sending task's records
    /// keep their order.
    pub fn union(self, other: Self) -> Self {
        let parallelism = self.parallelism.max(other.parallelism);
        Self::exchange(None, vec![self, other], Forward, parallelism)
    }

    /// Makes two streams that each get every record.
    pub fn fork(self) -> (Self, Self)
    where
        T: Clone,
    {
        self.tee(|records| (records.clone(), records))
    }

    /// Makes two streams: the records for which `test` is true, and the others.
    pub fn split(self, test: impl Fn(&T) -> bool + Send + Sync + 'static) -> (Self, Self) {
        self.tee(move |records| records.into_iter().partition(&test))
    }

    /// Calls `f` on each record, and makes two streams: its results and its failures.
    ///
    /// ```
    /// # use blobflow_runtime::Stream;
    /// fn parse(lines: Stream<String>) -> (Stream<u64>, Stream<String>) {
    ///     lines.try_map(|line| line.parse().map_err(|error| format!("{line}: {error}")))
    /// }
    /// ```
    pub fn try_map<U: Send + 'static, E: Send + 'static>(
        self,
        f: impl Fn(T) -> Result<U, E> + Send + Sync + 'static,
    ) -> (Stream<U>, Stream<E>) {
        self.tee(move |records| {
            let mut failures = Vec::new();
            let keep = |record| f(record).map_err(|failure| failures.push(failure)).ok();
            (records.into_iter().filter_map(keep).collect(), failures)
        })
    }

    /// Keeps records with the same key in order up to here, for a node that depends on it.
    ///
    /// A route that [uses no key](Keys::None) would let such records overtake each other. Each
    /// earlier one is therefore offered only one target for each sender, and the nodes behind it
    /// lose their parallelism. Routes by key are not changed.
    pub fn keep_order(self) -> Self {
        self.spreads.iter().for_each(|is_narrow| is_narrow.store(true, Ordering::Relaxed));
        self
    }

    /// Ends the stream in a [`Sink`](crate::Sink), which gets one writer for each task.
    pub fn sink(self, name: &str, sink: impl IntoSink<T>) {
        sink.connect(name, self);
    }

    /// Ends the stream by calling `f` on each record. After a restore, `f` sees the records since
    /// the last checkpoint again.
    pub fn for_each(self, f: impl Fn(T) + Send + Sync + 'static) {
        let f = Arc::new(f);
        self.outlet.connect(move |wiring| {
            Ok(Box::new(ForEach(f.clone(), wiring.scope.meter.add_step("for_each"))))
        });
    }

    pub(crate) fn exchange(
        name: Option<&str>,
        inputs: Vec<Self>,
        router: impl Route<T>,
        parallelism: usize,
    ) -> Self {
        let mut output = Self::new(inputs[0].graph.clone(), parallelism);
        if inputs.iter().any(|input| !Arc::ptr_eq(&input.graph, &output.graph)) {
            output.graph.refuse("`union` or `connect` joins streams of two jobs".to_owned());
        }
        let senders = inputs.iter().map(|input| input.parallelism).sum();
        let exchange =
            Exchange::new(name, senders, parallelism, router.keys(), output.outlet.clone());
        for input in &inputs {
            let (exchange, router) = (exchange.clone(), router.clone());
            input.outlet.connect(move |wiring| exchange.output(router.clone(), wiring));
        }
        output.has_watermarks = inputs.iter().all(|input| input.has_watermarks);
        output.spreads = inputs.into_iter().flat_map(|input| input.spreads).collect();
        output.spreads.extend((router.keys() == Keys::None).then(|| exchange.is_narrow.clone()));
        output.graph.add_head(exchange);
        output
    }

    fn tee<L: Send + 'static, R: Send + 'static>(
        self,
        divide: impl Fn(Vec<T>) -> (Vec<L>, Vec<R>) + Send + Sync + 'static,
    ) -> (Stream<L>, Stream<R>) {
        let (divide, branches) = (Arc::new(divide), (self.follower(), self.follower()));
        let (left, right) = (branches.0.outlet.clone(), branches.1.outlet.clone());
        self.outlet.connect(move |wiring| {
            let meter = wiring.scope.meter.add_step("branch");
            let (left, right) = (left.build(wiring)?, right.build(wiring)?);
            Ok(Box::new(Tee { divide: divide.clone(), meter, left, right }))
        });
        branches
    }

    /// A new stream in the same tasks as this one.
    fn follower<U: Send + 'static>(&self) -> Stream<U> {
        Stream {
            spreads: self.spreads.clone(),
            has_watermarks: self.has_watermarks,
            ..Stream::new(self.graph.clone(), self.parallelism)
        }
    }

    fn chain<U: Send + 'static>(
        self,
        step: impl Fn(&mut TaskWiring, &Outlet<U>) -> Result<Box<dyn Step<T>>, JobError>
        + Send
        + Sync
        + 'static,
    ) -> Stream<U> {
        let output = self.follower();
        let next = output.outlet.clone();
        self.outlet.connect(move |wiring| step(wiring, &next));
        output
    }
}

#[derive(Clone)]
struct Forward;

impl<T> Route<T> for Forward {
    fn route(
        &mut self,
        sender: usize,
        records: Vec<T>,
        to: &mut [Vec<T>],
    ) -> Result<(), TaskError> {
        to[sender % to.len()] = records;
        Ok(())
    }
}
