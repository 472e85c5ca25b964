//! A sink in memory with no state of its own, which can be given a flaw.

use std::sync::{Arc, Mutex};

use blobflow_runtime::{
    Recovery, Saved, Sink, SinkWriter, Snapshot, TaskContext, TaskError, async_trait,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Flaw {
    RepeatsCommits,
    PublishesAtSeal,
    IgnoresOlderState,
    KeepsSealedInMemory,
}

#[derive(Default)]
struct Contents {
    epoch: u64,
    rows: Vec<u64>,
    sealed: Vec<u64>,
}

/// Clones share their contents.
#[derive(Clone, Default)]
pub struct Database {
    contents: Arc<Mutex<Contents>>,
    flaw: Option<Flaw>,
}

impl Database {
    pub fn with(flaw: Option<Flaw>) -> Self {
        Self { flaw, ..Self::default() }
    }

    pub fn rows(&self) -> Vec<u64> {
        self.contents.lock().unwrap().rows.clone()
    }
}

#[async_trait]
impl Sink for Database {
    type Writer = Transaction;

    async fn open(&mut self, recovery: &Recovery) -> Result<(), TaskError> {
        let mut contents = self.contents.lock().unwrap();
        contents.sealed.clear();
        if contents.epoch > recovery.epoch() && self.flaw != Some(Flaw::IgnoresOlderState) {
            return Err(TaskError::failed("the database is ahead"));
        }
        Ok(())
    }

    async fn writer(&mut self, _: &TaskContext, _: &Saved) -> Result<Transaction, TaskError> {
        Ok(Transaction(self.clone(), Vec::new()))
    }

    async fn commit(&mut self, epoch: u64, rows: Vec<u64>) -> Result<(), TaskError> {
        let contents = &mut *self.contents.lock().unwrap();
        if contents.epoch < epoch || self.flaw == Some(Flaw::RepeatsCommits) {
            contents.rows.extend(rows.into_iter().chain(contents.sealed.drain(..)));
            contents.epoch = epoch;
        }
        Ok(())
    }
}

pub struct Transaction(Database, Vec<u64>);

#[async_trait]
impl SinkWriter for Transaction {
    type In = u64;
    type Sealed = u64;

    async fn write(&mut self, rows: Vec<u64>) -> Result<(), TaskError> {
        self.1.extend(rows);
        Ok(())
    }

    async fn seal(&mut self, _: &mut Snapshot) -> Result<Vec<u64>, TaskError> {
        let mut contents = self.0.contents.lock().unwrap();
        match self.0.flaw {
            Some(Flaw::PublishesAtSeal) => contents.rows.append(&mut self.1),
            Some(Flaw::KeepsSealedInMemory) => contents.sealed.append(&mut self.1),
            _ => {}
        }
        Ok(std::mem::take(&mut self.1))
    }
}
