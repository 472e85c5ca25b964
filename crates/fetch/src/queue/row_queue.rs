//! The one queue through which every operator fetches rows.

use std::collections::{HashMap, VecDeque};
use std::hash::Hash;
use std::sync::Arc;

use blobflow_blob::BlobValue;
use blobflow_runtime::{Load, TaskError};
use tokio::sync::oneshot::{self, error::TryRecvError};

use super::element::Element;
use super::fetcher::Session;
use super::row::{Event, KeyTurn, QueueSettings, RowFetcher, StartedRow};
use super::workers::Workers;
use crate::hosts::Holding;

/// Rows that wait for slow hosts may add this many times the queue's size.
const PARKING: usize = 4;

/// A row to fetch.
pub struct Row<T> {
    /// Identifies the row to the caller. It comes back with the row's bodies.
    pub ticket: T,
    /// A value for each BLOB column.
    pub values: Vec<BlobValue<Element>>,
    /// Rows with the same key are fetched concurrently, but delivered in input order.
    pub key: Option<Box<[u8]>>,
}

/// Takes rows, fetches their elements by host, holds failed ones back in an outage, and delivers
/// each row once it is whole.
///
/// Rows of one group `G` start together, so that a writer can put them in the same files. The
/// owner saves the rows that it has not finished at a barrier, and pushes them again after a restore.
pub struct RowQueue<T, G = ()> {
    workers: Workers<T>,
    holding: Arc<Holding>,
    most_started: usize,
    most_rows: usize,
    is_direct: bool,
    groups: HashMap<G, VecDeque<Row<T>>>,
    /// The groups in `groups`, in the order in which they will start.
    rotation: VecDeque<G>,
    /// The rows not yet started of the group whose turn it is.
    current: VecDeque<Row<T>>,
    /// How many rows are queued or started.
    rows: usize,
    started: usize,
    last_of_key: HashMap<Box<[u8]>, oneshot::Receiver<()>>,
}

impl<T: Send + 'static, G: Clone + Eq + Hash> RowQueue<T, G> {
    /// Starts an empty queue in the session's task.
    pub fn new(
        session: Session,
        settings: QueueSettings,
        deliver: impl Fn(Event<T>) + Send + Sync + 'static,
    ) -> Result<Self, TaskError> {
        let QueueSettings { most_started, most_rows, is_direct, .. } = settings;
        let deliver = Arc::new(deliver);
        let notify = deliver.clone();
        Ok(Self {
            holding: session.hold_in_outages(move || notify(Event::MadeRoom)),
            workers: Workers::start(RowFetcher { session, settings, deliver })?,
            most_started: if is_direct { 1 } else { most_started },
            most_rows,
            is_direct,
            groups: HashMap::new(),
            rotation: VecDeque::new(),
            current: VecDeque::new(),
            rows: 0,
            started: 0,
            last_of_key: HashMap::new(),
        })
    }

    /// Queues rows, even when full.
    pub fn push(&mut self, group: &G, rows: impl IntoIterator<Item = Row<T>>) {
        let queue = self.groups.entry(group.clone()).or_insert_with(|| {
            self.rotation.push_back(group.clone());
            VecDeque::new()
        });
        let before = queue.len();
        queue.extend(rows);
        self.rows += queue.len() - before;
        if !self.is_direct {
            let elements =
                queue.range(before..).flat_map(|row| &row.values).flat_map(BlobValue::elements);
            self.holding.expect(elements.filter(|element| element.settled().is_none()).count());
        }
    }

    /// Says that the owner is done with this many delivered rows, which makes room for others.
    pub fn finish(&mut self, rows: usize) {
        self.started -= rows;
        self.rows -= rows;
    }

    /// Starts as many rows as there is room for. Call it after each change.
    ///
    /// `is_cut_off` says that no more rows can come while the present ones are here: the input has
    /// ended, or the owner is full. Held rows then stop waiting for evidence of an outage.
    pub fn start_rows(&mut self, is_cut_off: bool) {
        while self.started < self.most_started + self.rows_set_aside()
            && let Some(Row { ticket, values, key }) = self.next_row()
        {
            self.started += 1;
            if self.is_direct {
                self.workers.stream(ticket, values);
            } else {
                let turn = key.map(|key| self.take_turn(key));
                self.workers.stage(StartedRow { ticket, values, turn });
            }
        }
        let while_full = (self.rows + 1).saturating_sub(self.most_rows);
        self.holding.starve_below(if is_cut_off { usize::MAX } else { while_full });
    }

    /// How full the queue is.
    pub fn load(&self) -> Load {
        Load::of(self.rows, self.most_rows + self.rows_set_aside())
    }

    /// Held and parked rows take no place in the queue, so that new rows can test the network and
    /// reach other hosts.
    fn rows_set_aside(&self) -> usize {
        let parking = if self.is_direct { 0 } else { PARKING * self.most_started };
        self.holding.held() + self.holding.parked().min(parking)
    }

    /// Whether a directly streamed row is on its way.
    pub fn is_streaming(&self) -> bool {
        self.is_direct && self.started > 0
    }

    fn next_row(&mut self) -> Option<Row<T>> {
        while self.current.is_empty() {
            self.current = self.groups.remove(&self.rotation.pop_front()?)?;
        }
        self.current.pop_front()
    }

    fn take_turn(&mut self, key: Box<[u8]>) -> KeyTurn {
        if self.last_of_key.len() > 2 * self.most_started.max(self.started) {
            self.last_of_key.retain(|_, last| last.try_recv() == Err(TryRecvError::Empty));
        }
        let (done, finished) = oneshot::channel();
        KeyTurn { after: self.last_of_key.insert(key, finished), done }
    }
}
