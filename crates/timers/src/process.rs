//! The operator that moves a task's keys through time.

use std::marker::PhantomData;
use std::sync::Arc;

use blobflow_runtime::{
    Clock, Counter, Load, Operator, Saved, Snapshot, TaskContext, TaskError, Watermark, async_trait,
};

use crate::keys::{Keys, KeysOf, Timeline};
use crate::logic::Logic;
use crate::time::{clamped, system_time, time_of};
use crate::{Key, Timestamp};

/// The operator behind the methods of [`KeyedTimers`](crate::KeyedTimers), for records `T`, keys
/// `K`, state `S` and output `U`. Make one yourself to test your functions in a harness.
pub struct KeyedProcess<T, K, S, U> {
    keys: Box<dyn Keys<T, U>>,
    pub(crate) timeline: Timeline<T>,
    clock: Clock,
    input_ended: bool,
    types: PhantomData<fn(K, S)>,
}

impl<T: Send + 'static, K: Key, S, U> KeyedProcess<T, K, S, U> {
    pub(crate) fn of(
        logic: Arc<impl Logic<T, K, Out = U>>,
        key_of: impl Fn(&T) -> K + Send + 'static,
    ) -> Self {
        Self {
            keys: Box::new(KeysOf::new(logic, key_of)),
            timeline: Timeline {
                now: i64::MIN,
                time_of: None,
                may_be_late: |_| false,
                late: Vec::new(),
                is_ending: false,
            },
            clock: Clock::default(),
            input_ended: false,
            types: PhantomData,
        }
    }

    /// Makes it follow the watermark, as [`event_time`](crate::KeyedTimers::event_time) does.
    #[must_use]
    pub fn event_time<At: Timestamp>(
        mut self,
        time: impl Fn(&T) -> At + Send + Sync + 'static,
    ) -> Self {
        self.timeline.time_of = Some(time_of(time));
        self
    }

    fn is_on_event_time(&self) -> bool {
        self.timeline.time_of.is_some()
    }

    fn read_clock(&mut self) {
        if !self.is_on_event_time() {
            self.timeline.now = self.timeline.now.max(clamped(self.clock.now()));
        }
    }

    fn is_due(&self) -> bool {
        self.keys.next_deadline().is_some_and(|it| it <= self.timeline.horizon())
    }
}

#[async_trait]
impl<T: Send + 'static, K: Key, S: 'static, U: Send + 'static> Operator
    for KeyedProcess<T, K, S, U>
{
    type In = T;
    type Out = U;

    async fn open(&mut self, context: &TaskContext, saved: &Saved) -> Result<(), TaskError> {
        self.clock = context.clock().clone();
        self.keys.open(context, saved, &mut self.timeline).await
    }

    async fn process(&mut self, records: Vec<T>) -> Result<Vec<U>, TaskError> {
        self.read_clock();
        self.keys.process(records, &mut self.timeline).await
    }

    async fn on_watermark(&mut self, input: Watermark) -> Result<Vec<U>, TaskError> {
        if self.is_on_event_time() {
            self.timeline.now = self.timeline.now.max(input.nanos);
        }
        if self.is_due() { self.advance().await } else { Ok(Vec::new()) }
    }

    fn watermark(&mut self, input: Watermark) -> Option<Watermark> {
        if !self.is_on_event_time() {
            return Some(input);
        }
        let nanos = self.keys.output_watermark(self.timeline.now);
        (!self.is_due() && !self.input_ended).then_some(Watermark { nanos, ..input })
    }

    async fn flush(&mut self) -> Result<(), TaskError> {
        self.keys.flush().await
    }

    fn save(&mut self, snapshot: &mut Snapshot) -> Result<(), TaskError> {
        self.keys.save(snapshot, &self.timeline)
    }

    fn load(&self) -> Load {
        // On the clock, a timer that is always due again must not shut out the input.
        if (self.is_on_event_time() || self.input_ended) && self.is_due() {
            return Load::Full;
        }
        Load::Idle
    }

    async fn ready(&mut self) {
        match self.keys.next_deadline() {
            Some(_) if self.is_due() => {}
            Some(at) if !self.is_on_event_time() => self.clock.sleep_until(system_time(at)).await,
            _ => std::future::pending().await,
        }
    }

    async fn advance(&mut self) -> Result<Vec<U>, TaskError> {
        self.read_clock();
        self.keys.fire(&mut self.timeline).await
    }

    fn end_of_input(&mut self) {
        self.read_clock();
        (self.input_ended, self.timeline.is_ending) = (true, self.keys.fires_at_end());
    }
}

/// Emits late records as errors, beside the results.
pub(crate) struct WithLate<T, K, U> {
    process: KeyedProcess<T, K, (), U>,
    late: Counter,
}

impl<T, K, U> WithLate<T, K, U> {
    pub(crate) fn new(mut process: KeyedProcess<T, K, (), U>, may_be_late: fn(&T) -> bool) -> Self {
        process.timeline.may_be_late = may_be_late;
        Self { process, late: Counter::default() }
    }

    fn join(&mut self, results: Vec<U>) -> Vec<Result<U, T>> {
        let late = std::mem::take(&mut self.process.timeline.late);
        self.late.add(late.len() as u64);
        results.into_iter().map(Ok).chain(late.into_iter().map(Err)).collect()
    }
}

#[async_trait]
impl<T: Send + 'static, K: Key, U: Send + 'static> Operator for WithLate<T, K, U> {
    type In = T;
    type Out = Result<U, T>;

    async fn open(&mut self, context: &TaskContext, saved: &Saved) -> Result<(), TaskError> {
        self.late = context.counter("late");
        self.process.open(context, saved).await
    }

    async fn process(&mut self, records: Vec<T>) -> Result<Vec<Self::Out>, TaskError> {
        self.process.process(records).await.map(|it| self.join(it))
    }

    async fn on_watermark(&mut self, input: Watermark) -> Result<Vec<Self::Out>, TaskError> {
        self.process.on_watermark(input).await.map(|it| self.join(it))
    }

    fn watermark(&mut self, input: Watermark) -> Option<Watermark> {
        self.process.watermark(input)
    }

    async fn flush(&mut self) -> Result<(), TaskError> {
        self.process.flush().await
    }

    fn save(&mut self, snapshot: &mut Snapshot) -> Result<(), TaskError> {
        self.process.save(snapshot)
    }

    fn load(&self) -> Load {
        self.process.load()
    }

    async fn ready(&mut self) {
        self.process.ready().await;
    }

    async fn advance(&mut self) -> Result<Vec<Self::Out>, TaskError> {
        self.process.advance().await.map(|it| self.join(it))
    }

    fn end_of_input(&mut self) {
        self.process.end_of_input();
    }
}
