//! A sink's two sides: the committer in the coordinator, and a writer in each task.

use std::sync::Arc;

use async_trait::async_trait;
use tokio::sync::{Mutex, watch};

use super::chain::{Ack, Barrier, Node, Step};
use super::committer::Committer;
use crate::state::{RestoredTypes, Values};
use crate::{IntoSink, Load, Recovery, Sink, SinkWriter, Snapshot, Stream, TaskError};

#[diagnostic::do_not_recommend]
impl<S: Sink> IntoSink<In<S>> for S {
    fn connect(self, name: &str, stream: Stream<In<S>>) {
        stream.graph.add_name(name);
        let (name, (types, has_writer)) = (name.to_owned(), Default::default());
        let sink = Arc::new(SinkNode { name, sink: Mutex::new(self), types, has_writer });
        stream.graph.add_committer(sink.clone());
        stream.outlet.connect(move |wiring| {
            Ok(Box::new(WriterStep {
                node: wiring.node(&sink.name)?,
                sink: sink.clone(),
                writer: None,
                woken: false,
                input_ended: false,
                finished: false,
            }))
        });
    }
}

struct SinkNode<S> {
    name: String,
    sink: Mutex<S>,
    types: Mutex<RestoredTypes>,
    has_writer: watch::Sender<bool>,
}

type In<S> = <<S as Sink>::Writer as SinkWriter>::In;

#[async_trait]
impl<S: Sink> Committer for SinkNode<S> {
    fn name(&self) -> &str {
        &self.name
    }

    async fn open(&self, recovery: Recovery) -> Result<(), TaskError> {
        self.has_writer.send_replace(false);
        *self.types.lock().await = recovery.saved.types.clone();
        self.sink.lock().await.open(&recovery).await
    }

    async fn writer_opened(&self) {
        let _ = self.has_writer.subscribe().wait_for(|has_writer| *has_writer).await;
    }

    async fn save(&self, epoch: u64) -> Result<Values, TaskError> {
        let mut snapshot = Snapshot::new(epoch);
        self.sink.lock().await.save(&mut snapshot)?;
        self.types.lock().await.check(&snapshot.values)?;
        Ok(snapshot.values)
    }

    async fn commit(&self, epoch: u64, sealed: &Values) -> Result<(), TaskError> {
        let sealed = sealed.decode().collect::<Result<_, _>>()?;
        self.sink.lock().await.commit(epoch, sealed).await
    }
}

struct WriterStep<S: Sink> {
    node: Node,
    sink: Arc<SinkNode<S>>,
    writer: Option<S::Writer>,
    woken: bool,
    input_ended: bool,
    finished: bool,
}

impl<S: Sink> WriterStep<S> {
    fn writer(&mut self) -> &mut S::Writer {
        self.node.meter.enter();
        self.writer.as_mut().expect("a task opens its chain first")
    }

    fn load(&self) -> Load {
        self.writer.as_ref().map_or(Load::Idle, SinkWriter::load)
    }
}

#[async_trait]
impl<S: Sink> Step<In<S>> for WriterStep<S> {
    async fn open(&mut self) -> Result<(), TaskError> {
        let saved = self.node.saved.take();
        self.writer = Some(self.sink.sink.lock().await.writer(&self.node.context, &saved).await?);
        self.sink.has_writer.send_replace(true);
        Ok(())
    }

    async fn push(&mut self, records: Vec<In<S>>) -> Result<(), TaskError> {
        self.node.records.add(records.len() as u64);
        self.writer().write(records).await
    }

    async fn barrier(&mut self, barrier: Barrier, ack: &mut Ack) -> Result<(), TaskError> {
        let (mut unfinished, mut sealed) = (Snapshot::new(barrier.epoch), Values::default());
        unfinished.is_savepoint = barrier.is_savepoint;
        for piece in self.writer().seal(&mut unfinished).await? {
            sealed.push(&piece)?;
        }
        sealed.check_restorable::<<S::Writer as SinkWriter>::Sealed>()?;
        ack.push(self.node.ack(unfinished, sealed)?);
        Ok(())
    }

    fn is_full(&self) -> bool {
        self.load() == Load::Full
    }

    async fn ready(&mut self) {
        self.node.note_wait(self.load(), self.input_ended);
        let Some(writer) = &mut self.writer else { return std::future::pending().await };
        writer.ready().await;
        self.woken = true;
    }

    async fn advance(&mut self) -> Result<(), TaskError> {
        if std::mem::take(&mut self.woken) { self.writer().advance().await } else { Ok(()) }
    }

    async fn drain(&mut self) -> Result<bool, TaskError> {
        if !std::mem::replace(&mut self.input_ended, true) {
            self.writer().end_of_input();
        }
        if !self.finished && self.load() == Load::Idle {
            self.finished = true;
            self.writer().finish().await?;
        }
        Ok(self.finished)
    }
}
