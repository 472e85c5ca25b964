//! The threads that run transforms.

use std::sync::{Arc, Mutex};

use blobflow_runtime::lock;
use crossbeam_channel::Sender;
use tokio::sync::oneshot;

use super::body_reader::BodyReader;
use super::interface::Call;
use super::working_memory::WorkingMemory;
use crate::backlog::Backlog;
use crate::base::{Fault, LocalFault};
use crate::staging::{Budget, Charge, Staged};

type Job = (Call, Staged, oneshot::Sender<Result<Staged, Fault>>);

pub(crate) struct TransformPool {
    /// The bodies that wait for a thread.
    pub backlog: Arc<Backlog>,
    pub memory: Arc<WorkingMemory>,
    budget: Arc<Budget>,
    /// The threads start at the first job, and end when this is dropped.
    jobs: Mutex<Option<(Sender<Job>, Charge)>>,
}

impl TransformPool {
    pub fn new(memory: u64, budget: &Arc<Budget>) -> Self {
        Self {
            backlog: Backlog::new(memory / 8),
            memory: WorkingMemory::within(memory).into(),
            budget: budget.clone(),
            jobs: Mutex::default(),
        }
    }

    /// Dropping the future withdraws a job that has not begun.
    pub async fn run(&self, call: Call, body: Staged) -> Result<Staged, Fault> {
        let (reply, result) = oneshot::channel();
        let jobs = self.start()?;
        self.backlog.add(body.len());
        // The threads outlive `self`, and catch every panic.
        let _ = jobs.send((call, body, reply));
        result.await.unwrap_or(Err(Fault::Cancelled))
    }

    fn start(&self) -> Result<Sender<Job>, LocalFault> {
        let mut started = lock(&self.jobs);
        if let Some((jobs, _)) = &*started {
            return Ok(jobs.clone());
        }
        let (jobs, queue) = crossbeam_channel::unbounded::<Job>();
        for _ in 0..std::thread::available_parallelism().map_or(1, usize::from) {
            let (queue, memory, backlog) =
                (queue.clone(), self.memory.clone(), self.backlog.clone());
            let work = move || {
                for (call, body, reply) in queue {
                    backlog.remove(body.len());
                    if !reply.is_closed() {
                        let _ = reply.send(apply(&call, body, &memory));
                    }
                }
            };
            let thread = std::thread::Builder::new().name("transform".into()).spawn(work);
            thread
                .map_err(|error| LocalFault::new("start a thread", error, "Raise `ulimit -u`"))?;
        }
        // Set aside for good, since bodies that wait for a thread could not make room later.
        let mut share = Charge::new(&self.budget);
        share.add(self.memory.share());
        Ok(started.insert((jobs, share)).0.clone())
    }
}

fn apply(call: &Call, mut body: Staged, memory: &WorkingMemory) -> Result<Staged, Fault> {
    if let Err(error) = memory.check(call.memory_for(body.len())) {
        return body.release().map_err(Fault::from).and(Err(error.into()));
    }
    let _held = memory.bodies.reserve(call.memory_for(body.len()));
    let spilled = if call.transform.reads_in_place() { body.open_spilled()? } else { None };
    let reader = match spilled {
        Some(file) => BodyReader::of_spill_file(file, body.len()),
        None => body.read()?.into(),
    };
    match call.apply(reader, body.content_type(), memory) {
        Ok(output) => Ok(body.replace(output.bytes, output.values).map(|()| body)?),
        Err(rejection) => body.release().map_err(Fault::from).and(Err(rejection.into())),
    }
}
