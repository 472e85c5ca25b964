//! Steps without state. They put nothing in a checkpoint, so they need no name.

use std::sync::Arc;

use async_trait::async_trait;

use crate::TaskError;
use crate::engine::chain::{Ack, Barrier, Step};

pub(crate) struct PerBatch<F, U> {
    f: Arc<F>,
    next: Box<dyn Step<U>>,
}

impl<F, U> PerBatch<F, U> {
    pub(crate) fn new(f: Arc<F>, next: Box<dyn Step<U>>) -> Self {
        Self { f, next }
    }
}

#[async_trait]
impl<T, U, F> Step<T> for PerBatch<F, U>
where
    T: Send + 'static,
    U: Send + 'static,
    F: Fn(Vec<T>) -> Result<Vec<U>, TaskError> + Send + Sync,
{
    async fn open(&mut self) -> Result<(), TaskError> {
        self.next.open().await
    }

    async fn push(&mut self, records: Vec<T>) -> Result<(), TaskError> {
        self.next.push_any((self.f)(records)?).await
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
pub(crate) struct Tee<F, L, R> {
    pub divide: Arc<F>,
    pub left: Box<dyn Step<L>>,
    pub right: Box<dyn Step<R>>,
}

#[async_trait]
impl<T, F, L, R> Step<T> for Tee<F, L, R>
where
    T: Send + 'static,
    F: Fn(Vec<T>) -> (Vec<L>, Vec<R>) + Send + Sync,
    L: Send + 'static,
    R: Send + 'static,
{
    async fn open(&mut self) -> Result<(), TaskError> {
        self.left.open().await?;
        self.right.open().await
    }

    async fn push(&mut self, records: Vec<T>) -> Result<(), TaskError> {
        let (left, right) = (self.divide)(records);
        self.left.push_any(left).await?;
        self.right.push_any(right).await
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

pub(crate) struct ForEach<F>(pub Arc<F>);

#[async_trait]
impl<T: Send + 'static, F: Fn(T) + Send + Sync> Step<T> for ForEach<F> {
    async fn push(&mut self, records: Vec<T>) -> Result<(), TaskError> {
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
