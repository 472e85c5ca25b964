//! Steps without state. They put nothing in a checkpoint, so they need no name.

use std::sync::Arc;

use async_trait::async_trait;

use crate::engine::chain::{Ack, Barrier, Step};
use crate::meter::StepMeter;
use crate::{TaskError, Watermark};

/// Erased, so that a step is compiled once for its types and not again for each function.
type BatchFn<T, Out> = Arc<dyn Fn(Vec<T>) -> Out + Send + Sync>;

pub(crate) struct PerBatch<T, U> {
    pub f: BatchFn<T, Result<Vec<U>, TaskError>>,
    pub meter: StepMeter,
    pub next: Box<dyn Step<U>>,
}

#[async_trait]
impl<T: Send + 'static, U: Send + 'static> Step<T> for PerBatch<T, U> {
    async fn open(&mut self) -> Result<(), TaskError> {
        self.next.open().await
    }

    async fn push(&mut self, records: Vec<T>) -> Result<(), TaskError> {
        self.meter.enter();
        self.next.push_any((self.f)(records)?).await
    }

    async fn watermark(&mut self, watermark: Watermark) -> Result<(), TaskError> {
        self.next.watermark(watermark).await
    }

    async fn barrier(&mut self, barrier: Barrier, ack: &mut Ack) -> Result<(), TaskError> {
        self.next.barrier(barrier, ack).await
    }

    fn is_full(&self) -> bool {
        self.next.is_full()
    }

    async fn ready(&mut self) {
        self.next.ready().await;
    }

    async fn advance(&mut self) -> Result<(), TaskError> {
        self.next.advance().await
    }

    async fn drain(&mut self) -> Result<bool, TaskError> {
        self.next.drain().await
    }
}

/// Makes two batches of each one, and feeds a chain with each.
pub(crate) struct Tee<T, L, R> {
    pub divide: BatchFn<T, (Vec<L>, Vec<R>)>,
    pub meter: StepMeter,
    pub left: Box<dyn Step<L>>,
    pub right: Box<dyn Step<R>>,
}

#[async_trait]
impl<T: Send + 'static, L: Send + 'static, R: Send + 'static> Step<T> for Tee<T, L, R> {
    async fn open(&mut self) -> Result<(), TaskError> {
        self.left.open().await?;
        self.right.open().await
    }

    async fn push(&mut self, records: Vec<T>) -> Result<(), TaskError> {
        self.meter.enter();
        let (left, right) = (self.divide)(records);
        self.left.push_any(left).await?;
        self.right.push_any(right).await
    }

    async fn watermark(&mut self, watermark: Watermark) -> Result<(), TaskError> {
        self.left.watermark(watermark).await?;
        self.right.watermark(watermark).await
    }

    async fn barrier(&mut self, barrier: Barrier, ack: &mut Ack) -> Result<(), TaskError> {
        self.left.barrier(barrier, ack).await?;
        self.right.barrier(barrier, ack).await
    }

    fn is_full(&self) -> bool {
        self.left.is_full() || self.right.is_full()
    }

    async fn ready(&mut self) {
        tokio::select! {
            () = self.left.ready() => {}
            () = self.right.ready() => {}
        }
    }

    async fn advance(&mut self) -> Result<(), TaskError> {
        self.left.advance().await?;
        self.right.advance().await
    }

    async fn drain(&mut self) -> Result<bool, TaskError> {
        Ok(self.left.drain().await? & self.right.drain().await?)
    }
}

pub(crate) struct ForEach<F>(pub Arc<F>, pub StepMeter);

#[async_trait]
impl<T: Send + 'static, F: Fn(T) + Send + Sync> Step<T> for ForEach<F> {
    async fn push(&mut self, records: Vec<T>) -> Result<(), TaskError> {
        self.1.enter();
        records.into_iter().for_each(&*self.0);
        Ok(())
    }

    async fn barrier(&mut self, _: Barrier, _: &mut Ack) -> Result<(), TaskError> {
        Ok(())
    }

    fn is_full(&self) -> bool {
        false
    }

    async fn ready(&mut self) {
        std::future::pending().await
    }

    async fn drain(&mut self) -> Result<bool, TaskError> {
        Ok(true)
    }
}
