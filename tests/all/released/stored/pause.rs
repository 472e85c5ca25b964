//! Nodes that hold a job at an exact record and show its output. They add nothing to a checkpoint.

use std::marker::PhantomData;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use blobflow::prelude::*;

use super::site::id_of;
use crate::support::{Row, eventually};

/// A point that a job reaches and does not pass.
#[derive(Clone, Default)]
pub struct Pause(Arc<AtomicBool>);

impl Pause {
    pub async fn reached(&self) {
        eventually(|| self.is_reached()).await;
    }

    fn is_reached(&self) -> bool {
        self.0.load(Ordering::SeqCst)
    }

    /// `source`, until it has sent this many batches.
    pub fn after<S: Source>(&self, batches: usize, source: S) -> Paused<S> {
        Paused { source, batches, pause: self.clone() }
    }

    /// Reports itself full once the pause is reached, so that the operators before it keep their
    /// rows. With `records`, it reaches the pause itself when that many have passed.
    pub fn gate<T: Send + 'static>(
        &self,
        name: &str,
        stream: Stream<T>,
        records: Option<usize>,
    ) -> Stream<T> {
        let pause = self.clone();
        stream.apply(name, move || Gate { pause: pause.clone(), records, kind: PhantomData })
    }
}

pub struct Paused<S> {
    source: S,
    batches: usize,
    pause: Pause,
}

#[async_trait]
impl<S: Source> Source for Paused<S> {
    type Item = S::Item;
    type Position = S::Position;

    async fn open(&mut self, task: &TaskContext, at: Option<S::Position>) -> Result<(), TaskError> {
        self.source.open(task, at).await
    }

    async fn next(&mut self) -> Result<Option<Vec<S::Item>>, TaskError> {
        if self.batches == 0 {
            return std::future::pending().await;
        }
        let records = self.source.next().await?.expect("the source ends before its pause");
        self.batches -= usize::from(!records.is_empty());
        self.pause.0.store(self.batches == 0, Ordering::SeqCst);
        Ok(Some(records))
    }

    fn position(&self) -> S::Position {
        self.source.position()
    }
}

struct Gate<T> {
    pause: Pause,
    records: Option<usize>,
    kind: PhantomData<T>,
}

#[async_trait]
impl<T: Send + 'static> Operator for Gate<T> {
    type In = T;
    type Out = T;

    async fn process(&mut self, records: Vec<T>) -> Result<Vec<T>, TaskError> {
        if let Some(left) = &mut self.records {
            *left = left.checked_sub(records.len()).expect("a batch runs past the pause");
            self.pause.0.store(*left == 0, Ordering::SeqCst);
        }
        Ok(records)
    }

    fn load(&self) -> Load {
        if self.pause.is_reached() { Load::Full } else { Load::Idle }
    }
}

/// The records that have reached the end of a stream.
pub struct Output<T>(Arc<Mutex<Vec<T>>>);

impl<T: Clone + Send + 'static> Output<T> {
    pub fn of(stream: Stream<T>) -> Self {
        let records = Arc::new(Mutex::new(Vec::new()));
        let output = Self(records.clone());
        stream.for_each(move |record| records.lock().unwrap().push(record));
        output
    }

    pub fn records(&self) -> Vec<T> {
        self.0.lock().unwrap().clone()
    }

    pub fn sorted(&self) -> Vec<T>
    where
        T: Ord,
    {
        let mut records = self.records();
        records.sort();
        records
    }

    pub async fn reaches(&self, count: usize) {
        eventually(|| self.0.lock().unwrap().len() >= count).await;
    }
}

impl Output<Row> {
    pub fn by_id(&self) -> Vec<Row> {
        let mut rows = self.records();
        rows.sort_by_key(id_of);
        rows
    }
}
