//! The harness treats an operator as a job would.

use blobflow_runtime::{Load, Operator, Saved, Snapshot, TaskContext, TaskError, async_trait};
use blobflow_testkit::Harness;
use tokio::sync::mpsc;

use crate::support::*;

/// Holds numbers until background work has passed the fail point `work` for each.
struct Slow {
    held: Vec<u64>,
    context: Option<TaskContext>,
    done: (mpsc::UnboundedSender<u64>, mpsc::UnboundedReceiver<u64>),
    finished: Vec<u64>,
}

fn slow() -> Slow {
    Slow { held: Vec::new(), context: None, done: mpsc::unbounded_channel(), finished: Vec::new() }
}

#[async_trait]
impl Operator for Slow {
    type In = u64;
    type Out = u64;

    async fn open(&mut self, context: &TaskContext, saved: &Saved) -> Result<(), TaskError> {
        self.context = Some(context.clone());
        self.process(saved.share()?).await.map(drop)
    }

    async fn process(&mut self, numbers: Vec<u64>) -> Result<Vec<u64>, TaskError> {
        let context = self.context.as_ref().unwrap();
        for n in numbers {
            let (task, done) = (context.clone(), self.done.0.clone());
            context.spawn(async move {
                task.fail_point("work")?;
                Ok(done.send(n)?)
            });
            self.held.push(n);
        }
        Ok(Vec::new())
    }

    fn save(&mut self, snapshot: &mut Snapshot) -> Result<(), TaskError> {
        Ok(self.held.iter().try_for_each(|n| snapshot.put(n))?)
    }

    fn load(&self) -> Load {
        Load::of(self.held.len(), 2)
    }

    async fn ready(&mut self) {
        self.finished.extend(self.done.1.recv().await);
    }

    async fn advance(&mut self) -> Result<Vec<u64>, TaskError> {
        self.held.retain(|n| !self.finished.contains(n));
        Ok(std::mem::take(&mut self.finished))
    }
}

#[tokio::test]
async fn unfinished_records_come_back_once_at_another_parallelism() {
    let mut harness = Harness::open(3, slow).await.unwrap();
    assert_eq!(harness.feed(0..4).await.unwrap(), []);
    let loads: Vec<_> = harness.operators().map(Slow::load).collect();
    assert_eq!(loads, [Load::Full, Load::Busy, Load::Busy]);
    let (saved, old) = (harness.snapshot().await.unwrap(), harness.contexts().next().cloned());

    harness.restore(&saved, 2).await.unwrap();
    assert!(old.unwrap().token().is_cancelled());
    let mut numbers = within(harness.settle()).await.unwrap();
    numbers.sort();
    assert_eq!(numbers, all(0..4));
}

#[tokio::test]
async fn a_failure_in_the_background_ends_the_wait() {
    let mut harness = Harness::open(1, slow).await.unwrap();
    harness.fail_points().fail_nth("work", 1);
    harness.feed([1]).await.unwrap();
    let error = within(harness.finish()).await.unwrap_err().to_string();
    assert!(error.contains("injected fault at work"), "{error}");
}

/// Saves text, and restores numbers.
struct Muddled;

#[async_trait]
impl Operator for Muddled {
    type In = ();
    type Out = ();

    async fn open(&mut self, _: &TaskContext, saved: &Saved) -> Result<(), TaskError> {
        Ok(saved.all::<u64>().map(drop)?)
    }

    async fn process(&mut self, records: Vec<()>) -> Result<Vec<()>, TaskError> {
        Ok(records)
    }

    fn save(&mut self, snapshot: &mut Snapshot) -> Result<(), TaskError> {
        Ok(snapshot.put(&"text")?)
    }
}

#[tokio::test]
async fn a_snapshot_that_could_not_be_restored_is_refused() {
    let error = Harness::open(1, || Muddled).await.unwrap().snapshot().await.unwrap_err();
    assert!(error.to_string().contains("cannot be read back as `u64`"), "{error}");
}
