//! The graph as the user built it, and its wiring into tasks for one attempt.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use futures::future::{BoxFuture, try_join_all};
use tokio::sync::mpsc;

use super::chain::{Node, Step};
use super::committer::Committer;
use super::messages::{Event, Notice};
use super::scope::{Attempt, TaskScope};
use super::source_input::{SourceInput, SourceSlot};
use super::task::{self, Input};
use crate::meter::Meter;
use crate::store::{Checkpoint, Restored};
use crate::{JobError, Keys, Saved, Source, StateError, TaskContext, TaskError, lock};

/// A node at which tasks begin: a source or an exchange.
pub(crate) trait Head: Send + Sync {
    fn wire(&self, wiring: &mut Wiring) -> Result<(), JobError>;

    /// Reports the job's last commit, which comes after the tasks have ended.
    fn committed(&self) -> BoxFuture<'_, Result<(), TaskError>> {
        Box::pin(async { Ok(()) })
    }
}

#[derive(Default)]
pub(crate) struct Graph(Mutex<Topology>);

#[derive(Default)]
pub(crate) struct Topology {
    /// In topological order: each comes after all that feed it.
    pub heads: Vec<Arc<dyn Head>>,
    pub committers: Vec<Arc<dyn Committer>>,
    names: BTreeSet<String>,
    mistake: Option<String>,
}

pub(crate) fn check_name(name: &str) -> Result<(), String> {
    let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
    if name.is_empty() || !name.bytes().all(plain) {
        return Err(format!(
            "the name {name:?} must be made of ASCII letters, digits, `-` and `_`"
        ));
    }
    Ok(())
}

impl Graph {
    pub(crate) fn add_name(&self, name: &str) {
        let is_new = lock(&self.0).names.insert(name.to_owned());
        if let Err(mistake) = check_name(name) {
            self.refuse(mistake);
        } else if !is_new {
            self.refuse(format!("two nodes are named `{name}`; names key state, so rename one"));
        }
    }

    pub(crate) fn add_head(&self, head: Arc<dyn Head>) {
        lock(&self.0).heads.push(head);
    }

    pub(crate) fn add_committer(&self, committer: Arc<dyn Committer>) {
        lock(&self.0).committers.push(committer);
    }

    /// Records a mistake in the graph. Builder methods return no errors, so the first mistake is
    /// reported when the job starts.
    pub(crate) fn refuse(&self, mistake: String) {
        lock(&self.0).mistake.get_or_insert(mistake);
    }

    pub(crate) fn finish(&self) -> Result<Topology, JobError> {
        let mut topology = std::mem::take(&mut *lock(&self.0));
        let empty = topology.heads.is_empty().then(|| "it has no source".to_owned());
        topology
            .mistake
            .take()
            .or(empty)
            .map_or(Ok(topology), |mistake| Err(JobError::Invalid(mistake)))
    }
}

impl Topology {
    /// Refuses to lose the state of a node that the graph lacks, unless it is among `dropped`.
    pub(crate) fn check_removed_nodes(
        &self,
        Restored { checkpoint, committed }: &Restored,
        dropped: &BTreeSet<String>,
    ) -> Result<(), JobError> {
        if let Some(name) = dropped.intersection(&self.names).next() {
            return Err(JobError::Invalid(format!(
                "`JobBuilder::drop_state` names `{name}`, which the job still has; remove the \
                 node, or rename it to start it afresh"
            )));
        }
        for (name, state) in checkpoint.nodes.iter().filter(|it| !self.names.contains(it.0)) {
            match (state.is_empty(*committed), dropped.contains(name)) {
                (true, _) => {}
                (false, true) => tracing::warn!("dropping the state of the removed node `{name}`"),
                (false, false) => return Err(StateError::UnknownNode(name.clone()).into()),
            }
        }
        Ok(())
    }

    /// Blocks, because it makes the spill directories.
    pub(crate) fn wire(&self, wiring: &mut Wiring) -> Result<(), JobError> {
        self.heads.iter().enumerate().rev().try_for_each(|(stage, head)| {
            wiring.stage = stage;
            head.wire(wiring)
        })
    }
}

type BuildStep<T> = dyn Fn(&mut TaskWiring) -> Result<Box<dyn Step<T>>, JobError> + Send + Sync;

/// The end of a stream, to which its one consumer connects.
pub(crate) struct Outlet<T>(Mutex<Option<Arc<BuildStep<T>>>>);

impl<T> Default for Outlet<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T> Outlet<T> {
    pub(crate) fn connect(
        &self,
        build: impl Fn(&mut TaskWiring) -> Result<Box<dyn Step<T>>, JobError> + Send + Sync + 'static,
    ) {
        *lock(&self.0) = Some(Arc::new(build));
    }

    pub(crate) fn build(&self, wiring: &mut TaskWiring) -> Result<Box<dyn Step<T>>, JobError> {
        let Some(build) = lock(&self.0).clone() else {
            let after = wiring.scope.name();
            return Err(JobError::Invalid(format!("the stream after `{after}` needs a sink")));
        };
        build(wiring)
    }
}

/// Collects the tasks of one attempt.
pub(crate) struct Wiring<'a> {
    pub attempt: &'a Arc<Attempt>,
    pub checkpoint: &'a Checkpoint,
    pub events: mpsc::UnboundedSender<Event>,
    /// The number of the head that is being wired.
    pub stage: usize,
    pub meters: Vec<Arc<Meter>>,
    pub sources: Vec<mpsc::UnboundedSender<Notice>>,
    pub tasks: Vec<BoxFuture<'static, ()>>,
}

impl<'a> Wiring<'a> {
    pub(crate) fn task(&self, index: usize, parallelism: usize) -> TaskWiring<'a> {
        let scope = TaskScope::new(self.attempt.clone(), index, parallelism);
        TaskWiring { scope, checkpoint: self.checkpoint }
    }

    pub(crate) fn add_task<T: Send + 'static>(
        &mut self,
        scope: Arc<TaskScope>,
        input: impl Input<T>,
        chain: Box<dyn Step<T>>,
    ) {
        scope.meter.edit(|task| (task.stage, task.index) = (self.stage, scope.index));
        self.meters.push(scope.meter.clone());
        let (reader, events) = (self.attempt.readers.token(), self.events.clone());
        self.tasks.push(Box::pin(task::run(scope, reader, input, chain, events)));
    }
}

pub(crate) struct TaskWiring<'a> {
    pub scope: Arc<TaskScope>,
    checkpoint: &'a Checkpoint,
}

impl TaskWiring<'_> {
    pub(crate) fn node(&mut self, name: &str) -> Result<Node, JobError> {
        let tasks = self.checkpoint.nodes.get(name).map(|node| node.tasks.clone());
        let saved = Saved::new(tasks.unwrap_or_default(), self.scope.index, self.scope.parallelism);
        Ok(Node::new(TaskContext::new(name, &self.scope)?, saved))
    }
}

pub(crate) struct SourceNode<S: Source> {
    pub name: String,
    /// One for each task.
    pub slots: Vec<Arc<SourceSlot<S>>>,
    pub outlet: Arc<Outlet<S::Item>>,
}

impl<S: Source> Head for SourceNode<S> {
    fn wire(&self, wiring: &mut Wiring) -> Result<(), JobError> {
        for (index, slot) in self.slots.iter().enumerate() {
            let (trigger, notices) = mpsc::unbounded_channel();
            let mut task = wiring.task(index, self.slots.len());
            task.scope.keys.get_or_init(|| Keys::None);
            let input = SourceInput::new(task.node(&self.name)?, slot.clone(), notices);
            let chain = self.outlet.build(&mut task)?;
            wiring.sources.push(trigger);
            wiring.add_task(task.scope, input, chain);
        }
        Ok(())
    }

    fn committed(&self) -> BoxFuture<'_, Result<(), TaskError>> {
        let calls = self.slots.iter().map(|slot| slot.committed());
        Box::pin(async { try_join_all(calls).await.map(drop) })
    }
}
