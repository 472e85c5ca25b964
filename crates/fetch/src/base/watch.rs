//! One timer for all of an object's timeouts.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::{Poll, ready};
use std::time::Duration;

use humantime::format_duration;
use tokio::time::{Instant, Sleep, sleep_until};

use super::error::{LinkError, Reason};

pub(crate) struct Watch {
    timeout: Duration,
    deadline: Instant,
    /// Reset only when it fires or would fire too late, since resetting it for each chunk is costly.
    timer: Pin<Box<Sleep>>,
}

impl Watch {
    pub fn start(timeout: Duration) -> Self {
        let deadline = Instant::now() + timeout;
        Self { timeout, deadline, timer: Box::pin(sleep_until(deadline)) }
    }

    pub fn remaining(&self) -> Duration {
        self.deadline.saturating_duration_since(Instant::now())
    }

    /// Awaits a delay that we impose, such as a rate limit, and extends the deadline by as much.
    pub async fn excuse<T>(&mut self, delay: impl Future<Output = T>) -> T {
        let start = Instant::now();
        let value = delay.await;
        self.deadline += start.elapsed();
        value
    }

    /// Awaits `work` for at most `patience`, and not past the object's deadline.
    pub async fn limit<T>(
        &mut self,
        patience: Duration,
        work: impl Future<Output = T>,
    ) -> Result<T, LinkError> {
        let now = Instant::now();
        let due = self.deadline.min(now + patience);
        let mut work = pin!(work);
        let timely = poll_fn(|cx| {
            if now >= due {
                return Poll::Ready(None);
            }
            if let Poll::Ready(value) = work.as_mut().poll(cx) {
                return Poll::Ready(Some(value));
            }
            if self.timer.deadline() > due {
                self.timer.as_mut().reset(due);
            }
            loop {
                ready!(self.timer.as_mut().poll(cx));
                if self.timer.deadline() >= due {
                    return Poll::Ready(None);
                }
                self.timer.as_mut().reset(due);
            }
        });
        timely.await.ok_or_else(|| {
            let detail = if due == self.deadline {
                format!("not done within the timeout of {}", format_duration(self.timeout))
            } else {
                format!("nothing arrived for {}", format_duration(patience))
            };
            LinkError::new(Reason::Timeout, detail)
        })
    }
}

pub(crate) fn jittered(delay: Duration) -> Duration {
    delay.mul_f64(0.5 + fastrand::f64())
}
