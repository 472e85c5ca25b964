//! Channels between tasks, bounded by credit.
//!
//! A channel carries `(Records | Watermark | Barrier)* End? Barrier*`. Sending never waits and a
//! receiver never stops reading, so nothing blocks a barrier. Backpressure uses credit instead: each batch costs
//! the sender one credit, which the receiver returns only while its own chain has room. A sender
//! without credit reports that it is full. That spreads upstream to the source, which stops
//! reading.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};

use async_trait::async_trait;
use tokio::sync::{Notify, mpsc};

use super::chain::{Ack, Barrier, Step};
use super::graph::{Head, Outlet, TaskWiring, Wiring};
use super::task::{Element, Input};
use crate::meter::{Activity, Meter, StepMeter};
use crate::{JobError, Keys, Route, TaskError, Watermark, lock};

struct Credit {
    batches_out: AtomicUsize,
    capacity: usize,
    returned: Arc<Notify>,
}

struct Sender<T> {
    channel: mpsc::UnboundedSender<Element<T>>,
    credit: Arc<Credit>,
    receiver: Arc<Meter>,
}

impl<T> Sender<T> {
    fn send(&self, element: Element<T>) {
        // A closed channel means that the receiver failed, and it reports that itself.
        let _ = self.channel.send(element);
    }
}

struct Receiver<T> {
    channel: mpsc::UnboundedReceiver<Element<T>>,
    credit: Arc<Credit>,
    owed: usize,
    watermark: Watermark,
    at_barrier: bool,
    ended: bool,
}

/// One sending task's channels, one to each receiver.
struct Fan<T> {
    senders: Vec<Sender<T>>,
    credit_returned: Arc<Notify>,
}

pub(crate) struct Exchange<T> {
    name: Option<String>,
    senders: usize,
    receivers: usize,
    keys: Keys,
    /// Whether each sender is offered only one receiver.
    pub is_narrow: Arc<AtomicBool>,
    outlet: Arc<Outlet<T>>,
    /// The sending ends of the channels. They are created when the receiving tasks are wired, and
    /// wait here until the sending tasks are.
    fans: Mutex<Vec<Fan<T>>>,
}

impl<T: Send + 'static> Exchange<T> {
    pub(crate) fn new(
        name: Option<&str>,
        senders: usize,
        receivers: usize,
        keys: Keys,
        outlet: Arc<Outlet<T>>,
    ) -> Arc<Self> {
        let (name, (is_narrow, fans)) = (name.map(str::to_owned), Default::default());
        Arc::new(Self { name, senders, receivers, keys, is_narrow, outlet, fans })
    }

    pub(crate) fn output(
        &self,
        router: impl Route<T>,
        wiring: &mut TaskWiring,
    ) -> Result<Box<dyn Step<T>>, JobError> {
        let foreign = || JobError::Invalid("a stream ends in another job".to_owned());
        let fan = lock(&self.fans).pop().ok_or_else(foreign)?;
        if let Some(name) = &self.name {
            wiring.scope.label(name);
        }
        let meter = wiring.scope.meter.add_step(self.name.as_deref().unwrap_or("send"));
        let stage = fan.senders.first().map(|it| it.receiver.edit(|task| task.stage));
        meter.task.edit(|task| task.feeds.extend(stage));
        let targets = fan.senders.iter().map(|_| Vec::new()).collect();
        let (index, own) = (wiring.scope.index, wiring.scope.index % self.receivers);
        let offered =
            if self.is_narrow.load(Ordering::Relaxed) { own..own + 1 } else { 0..self.receivers };
        Ok(Box::new(Output { router, index, fan, targets, offered, meter, ended: false }))
    }
}

impl<T: Send + 'static> Head for Exchange<T> {
    fn wire(&self, wiring: &mut Wiring) -> Result<(), JobError> {
        let new_fan = |_| Fan { senders: Vec::new(), credit_returned: Arc::default() };
        let mut fans: Vec<Fan<T>> = (0..self.senders).map(new_fan).collect();
        let capacity = wiring.attempt.settings.channel_capacity;
        for index in 0..self.receivers {
            let mut task = wiring.task(index, self.receivers);
            let meter = task.scope.meter.clone();
            let receivers = fans.iter_mut().map(|fan| fan.add(capacity, &meter)).collect();
            task.scope.keys.get_or_init(|| self.keys);
            let chain = self.outlet.build(&mut task)?;
            let inbox = Inbox { receivers, turn: 0, watermark: Watermark::START, meter };
            wiring.add_task(task.scope, inbox, chain);
        }
        *lock(&self.fans) = fans;
        Ok(())
    }
}

impl<T> Fan<T> {
    fn add(&mut self, capacity: usize, receiver: &Arc<Meter>) -> Receiver<T> {
        let returned = self.credit_returned.clone();
        let credit = Arc::new(Credit { batches_out: AtomicUsize::new(0), capacity, returned });
        let (sender, channel) = mpsc::unbounded_channel();
        self.senders.push(Sender {
            channel: sender,
            credit: credit.clone(),
            receiver: receiver.clone(),
        });
        Receiver {
            channel,
            credit,
            owed: 0,
            watermark: Watermark::START,
            at_barrier: false,
            ended: false,
        }
    }
}

struct Output<T, R> {
    router: R,
    index: usize,
    fan: Fan<T>,
    targets: Vec<Vec<T>>,
    offered: Range<usize>,
    meter: StepMeter,
    ended: bool,
}

#[async_trait]
impl<T: Send + 'static, R: Route<T>> Step<T> for Output<T, R> {
    async fn push(&mut self, records: Vec<T>) -> Result<(), TaskError> {
        self.meter.enter();
        self.router.route(self.index, records, &mut self.targets[self.offered.clone()])?;
        for (records, sender) in self.targets.iter_mut().zip(&self.fan.senders) {
            if !records.is_empty() {
                sender.credit.batches_out.fetch_add(1, Ordering::AcqRel);
                sender.receiver.edit(|task| task.queued += records.len() as u64);
                sender.send(Element::Records(std::mem::take(records)));
            }
        }
        Ok(())
    }

    async fn watermark(&mut self, watermark: Watermark) -> Result<(), TaskError> {
        self.fan.senders.iter().for_each(|sender| sender.send(Element::Watermark(watermark)));
        Ok(())
    }

    async fn barrier(&mut self, barrier: Barrier, _: &mut Ack) -> Result<(), TaskError> {
        self.fan.senders.iter().for_each(|sender| sender.send(Element::Barrier(barrier)));
        Ok(())
    }

    fn is_full(&self) -> bool {
        let mut credits = self.fan.senders.iter().map(|sender| &sender.credit);
        credits.any(|credit| credit.batches_out.load(Ordering::Acquire) >= credit.capacity)
    }

    async fn ready(&mut self) {
        if self.is_full() {
            self.meter.task.switch(Some(Activity::HeldBack));
        }
        self.fan.credit_returned.notified().await;
    }

    async fn drain(&mut self) -> Result<bool, TaskError> {
        if !std::mem::replace(&mut self.ended, true) {
            self.fan.senders.iter().for_each(|sender| sender.send(Element::End));
        }
        Ok(true)
    }
}

/// A task's channels, merged into one with barriers aligned.
struct Inbox<T> {
    receivers: Vec<Receiver<T>>,
    /// The receiver to read first, so that none starves.
    turn: usize,
    watermark: Watermark,
    meter: Arc<Meter>,
}

impl<T> Inbox<T> {
    fn poll_next(&mut self, context: &mut Context) -> Poll<Element<T>> {
        for _ in 0..self.receivers.len() {
            let index = self.turn;
            self.turn = (index + 1) % self.receivers.len();
            // To align barriers, stop reading a channel once its barrier has arrived. A closed
            // channel does not mean end of input: its sender failed, and this task is about to be
            // cancelled.
            while let receiver = &mut self.receivers[index]
                && !receiver.at_barrier
                && let Poll::Ready(Some(element)) = receiver.channel.poll_recv(context)
            {
                let passed = match element {
                    Element::Records(ref records) => {
                        receiver.owed += 1;
                        self.meter.edit(|task| task.queued -= records.len() as u64);
                        Some(element)
                    }
                    Element::Watermark(watermark) => {
                        receiver.watermark = watermark;
                        self.new_watermark()
                    }
                    Element::Committed => None,
                    Element::End => {
                        (receiver.ended, receiver.watermark.is_idle) = (true, true);
                        let is_last = self.receivers.iter().all(|receiver| receiver.ended);
                        if is_last { Some(element) } else { self.new_watermark() }
                    }
                    Element::Barrier(_) => {
                        receiver.at_barrier = true;
                        self.release_if_aligned().then_some(element)
                    }
                };
                if let Some(element) = passed {
                    return Poll::Ready(element);
                }
            }
        }
        Poll::Pending
    }

    fn new_watermark(&mut self) -> Option<Element<T>> {
        let least = Watermark::least(self.receivers.iter().map(|receiver| receiver.watermark))?;
        self.watermark.advance(least).then_some(Element::Watermark(self.watermark))
    }

    fn release_if_aligned(&mut self) -> bool {
        let aligned = self.receivers.iter().all(|receiver| receiver.at_barrier);
        if aligned {
            self.receivers.iter_mut().for_each(|receiver| receiver.at_barrier = false);
        }
        aligned
    }
}

impl<T: Send + 'static> Input<T> for Inbox<T> {
    async fn next(&mut self, has_room: bool) -> Result<Element<T>, TaskError> {
        for receiver in self.receivers.iter_mut().filter(|it| has_room && it.owed > 0) {
            let credit = &receiver.credit;
            let owed = std::mem::take(&mut receiver.owed);
            if credit.batches_out.fetch_sub(owed, Ordering::AcqRel) >= credit.capacity {
                credit.returned.notify_one();
            }
        }
        Ok(std::future::poll_fn(|context| self.poll_next(context)).await)
    }
}
