//! An HTTP/1 connection that is driven by the fetch that uses it.
//!
//! hyper expects the connection and the response to live in two tasks, which wake each other
//! several times in an exchange. Here they are polled in turn, and only the socket wakes the task.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::AcqRel};
use std::task::{Context, Poll, Wake, Waker};

use futures::task::AtomicWaker;
use hyper::client::conn::http1::{Connection, SendRequest};

use super::connect::{NoBody, Socket};

/// A connection that still wakes itself after this many polls lets other tasks run.
const MOST_ROUNDS: usize = 4;

type Driver = Connection<Box<dyn Socket>, NoBody>;

pub(super) struct Http1 {
    pub sender: SendRequest<NoBody>,
    pub is_roomy: bool,
    driver: Option<Driver>,
    relay: Arc<Relay>,
    /// Wakes `relay`.
    waker: Waker,
}

/// Passes a wake-up on to the task only if the task waits for this connection.
#[derive(Default)]
struct Relay {
    was_woken: AtomicBool,
    waiting: AtomicWaker,
}

impl Wake for Relay {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if !self.was_woken.swap(true, AcqRel) {
            self.waiting.wake();
        }
    }
}

impl Http1 {
    pub fn new(sender: SendRequest<NoBody>, driver: Driver, is_roomy: bool) -> Self {
        let relay = Arc::new(Relay::default());
        Self { sender, is_roomy, driver: Some(driver), waker: relay.clone().into(), relay }
    }

    /// Polls `work`, which waits for something that this connection delivers.
    pub fn poll_with<T>(
        &mut self,
        task: &mut Context,
        mut work: impl FnMut(&mut SendRequest<NoBody>, &mut Context) -> Poll<T>,
    ) -> Poll<T> {
        let relayed = &mut Context::from_waker(&self.waker);
        for _ in 0..MOST_ROUNDS {
            self.relay.waiting.take();
            self.relay.was_woken.swap(false, AcqRel);
            // Its error reaches `work` too, at the latest when it is dropped.
            self.driver.take_if(|driver| Pin::new(driver).poll(relayed).is_ready());
            if let Poll::Ready(value) = work(&mut self.sender, relayed) {
                return Poll::Ready(value);
            }
            self.relay.waiting.register(task.waker());
            if !self.relay.was_woken.swap(false, AcqRel) {
                return Poll::Pending;
            }
        }
        task.waker().wake_by_ref();
        Poll::Pending
    }

    pub async fn drive<T>(&mut self, work: impl Future<Output = T>) -> T {
        let mut work = pin!(work);
        poll_fn(|task| self.poll_with(task, |_, context| work.as_mut().poll(context))).await
    }

    /// False if the server has closed it, or its last body could not be read to the end.
    pub async fn is_usable(&mut self) -> bool {
        let ready = poll_fn(|task| self.poll_with(task, SendRequest::poll_ready));
        ready.await.is_ok() && self.driver.is_some()
    }
}
