//! A two-phase sink in memory that remembers how it was called.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};

use blobflow_runtime::{
    Recovery, Saved, Sink, SinkWriter, Snapshot, State, TaskContext, TaskError, async_trait,
};

use super::Points;

pub struct Contents<T> {
    /// In the order of their commits.
    pub rows: Vec<T>,
    /// The last epoch of each commit user.
    pub epochs: HashMap<String, u64>,
    pub calls: Vec<String>,
    pub committer: Option<TaskContext>,
    pub writers: Vec<TaskContext>,
    /// What the sink's own state held at the last restore.
    pub restored: Vec<u64>,
}

/// Clones share their contents.
#[derive(Clone)]
pub struct Table<T> {
    contents: Arc<Mutex<Contents<T>>>,
    points: Points,
    user: String,
}

impl<T> Table<T> {
    pub fn new(points: Points) -> Self {
        let contents = Contents {
            rows: Vec::new(),
            epochs: HashMap::new(),
            calls: Vec::new(),
            committer: None,
            writers: Vec::new(),
            restored: Vec::new(),
        };
        Self { contents: Arc::new(contents.into()), points, user: String::new() }
    }

    pub fn contents(&self) -> MutexGuard<'_, Contents<T>> {
        self.contents.lock().unwrap()
    }

    pub fn sorted(&self) -> Vec<T>
    where
        T: Clone + Ord,
    {
        let mut rows = self.contents().rows.clone();
        rows.sort();
        rows
    }
}

#[async_trait]
impl<T: State> Sink for Table<T> {
    type Writer = Writer<T>;

    async fn open(&mut self, recovery: &Recovery) -> Result<(), TaskError> {
        self.points.reach("sink.open")?;
        self.user = recovery.commit_user().to_owned();
        let mut contents = self.contents();
        if contents.epochs.get(&self.user).is_some_and(|last| *last > recovery.epoch()) {
            return Err(TaskError::failed("the table is ahead"));
        }
        if contents.epochs.keys().any(|user| recovery.is_namesake(user)) {
            return Err(TaskError::failed("the state was lost"));
        }
        contents.calls.push(format!("open {}", recovery.epoch()));
        contents.committer = Some(recovery.context().clone());
        contents.restored = recovery.saved().all()?;
        Ok(())
    }

    async fn writer(&mut self, context: &TaskContext, _: &Saved) -> Result<Writer<T>, TaskError> {
        self.points.reach("writer.open")?;
        std::fs::write(context.spill_dir().join("stage"), "bytes")?;
        let mut contents = self.contents();
        contents.calls.push("writer".to_owned());
        contents.writers.push(context.clone());
        Ok(Writer { rows: Vec::new(), points: self.points.clone() })
    }

    fn save(&mut self, snapshot: &mut Snapshot) -> Result<(), TaskError> {
        self.points.reach("sink.save")?;
        Ok(snapshot.put(&snapshot.epoch())?)
    }

    async fn commit(&mut self, epoch: u64, sealed: Vec<T>) -> Result<(), TaskError> {
        self.points.reach("sink.commit")?;
        tracing::info!("committing");
        let mut contents = self.contents();
        contents.calls.push(format!("commit {epoch}"));
        if contents.epochs.insert(self.user.clone(), epoch) < Some(epoch) {
            contents.rows.extend(sealed);
        }
        drop(contents);
        self.points.reach("sink.applied")
    }
}

pub struct Writer<T> {
    rows: Vec<T>,
    points: Points,
}

#[async_trait]
impl<T: State> SinkWriter for Writer<T> {
    type In = T;
    type Sealed = T;

    async fn write(&mut self, records: Vec<T>) -> Result<(), TaskError> {
        self.rows.extend(records);
        self.points.reach("writer.write")
    }

    async fn seal(&mut self, _: &mut Snapshot) -> Result<Vec<T>, TaskError> {
        self.points.reach("writer.seal")?;
        Ok(std::mem::take(&mut self.rows))
    }
}
