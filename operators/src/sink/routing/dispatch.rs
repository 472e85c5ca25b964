//! Splits batches by task, target and original partition.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;

use arrow_array::{RecordBatch, UInt32Array};
use arrow_select::take::take_record_batch;
use blobflow_columns::batch::row_keys;
use blobflow_runtime::{Route, TaskError, task_for_key};

use crate::router::Router;
use crate::sink::destination::Destination;
use crate::sink::destination::lifecycle::{Phase, RouteTable, WriteTarget};
use crate::sink::destination::partition::{Namer, Partition};
use crate::sink::plan::WritePlan;

/// The cache of partitions is cleared at this size.
const MOST_CACHED: usize = 4096;

/// Rows in the working schema, for one task.
pub(crate) struct RoutedBatch {
    pub task: usize,
    pub sender: usize,
    pub rows: RecordBatch,
    pub slices: Vec<PartitionSlice>,
}

/// The rows of a [`RoutedBatch`] that belong to one partition.
pub(crate) struct PartitionSlice {
    pub target: WriteTarget,
    pub partition: Arc<Partition>,
    pub sequence: u64,
    pub rows: Range<usize>,
}

pub(crate) struct Dispatcher {
    plan: Arc<WritePlan>,
    tasks: usize,
    /// The task that gets the rows which any task may take. Without one they are spread evenly.
    own_task: Option<usize>,
    routes: Arc<RouteTable>,
    namer: Namer,
    /// Keyed by the encoded partition columns, so that routing a row is one lookup.
    cache: HashMap<Box<[u8]>, Place>,
    spread: Router<RecordBatch>,
    /// The only partition of an unpartitioned table. It is shared, so it compares by address.
    whole_table: Arc<Partition>,
}

/// The rows of a batch that go to one place.
type Group = (Place, Vec<u32>);

#[derive(Clone)]
struct Place {
    partition: Arc<Partition>,
    phase: Phase,
    task: usize,
}

impl Dispatcher {
    pub(crate) fn new(
        destination: &Destination,
        plan: Arc<WritePlan>,
        tasks: usize,
        own_task: Option<usize>,
    ) -> Result<Self, TaskError> {
        let routes = destination.routes.borrow().clone();
        let namer =
            Namer::new(plan.clone(), destination.settings.retention.as_ref(), &routes.zone)?;
        Ok(Self {
            plan,
            tasks,
            own_task,
            routes,
            namer,
            cache: HashMap::new(),
            spread: Router::spread_rows(),
            whole_table: Arc::default(),
        })
    }

    /// Switches to `routes`, and returns whether they are a new version.
    pub(crate) fn adopt(&mut self, routes: Arc<RouteTable>) -> bool {
        let is_new = routes.version != self.routes.version;
        if is_new {
            self.routes = routes;
            self.cache.clear();
        }
        is_new
    }

    /// Whether any task may take any row.
    pub(crate) fn is_free(&self) -> bool {
        self.plan.partition_columns.is_empty() && !self.plan.has_key()
    }

    /// Splits a batch by task. Rows of freezing partitions go to `held`, or to the live target if
    /// `held` is `None`.
    pub(crate) fn dispatch(
        &mut self,
        batch: &RecordBatch,
        mut held: Option<&mut Vec<RecordBatch>>,
    ) -> Result<Vec<RoutedBatch>, TaskError> {
        let rows = self.plan.conform(batch)?;
        if self.is_free() {
            return self.spread(rows);
        }
        let take = |picks: Vec<u32>| take_record_batch(&rows, &UInt32Array::from(picks));
        let (mut by_task, mut waiting) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
        for (place, picks) in self.group(&rows)? {
            match place.phase {
                Phase::Freezing if held.is_some() => waiting.extend(picks),
                _ => by_task.entry(place.task).or_default().push((place, picks)),
            }
        }
        if let Some(held) = held.take_if(|_| !waiting.is_empty()) {
            held.push(take(waiting)?);
        }
        let ship = |(task, groups): (usize, Vec<Group>)| {
            let (mut all, mut slices) = (Vec::new(), Vec::new());
            for (place, picks) in groups {
                let target = if place.phase == Phase::Retired {
                    WriteTarget::Historical
                } else {
                    WriteTarget::Live
                };
                let (partition, rows) = (place.partition, all.len()..all.len() + picks.len());
                slices.push(PartitionSlice { target, partition, sequence: 0, rows });
                all.extend(picks);
            }
            Ok(RoutedBatch { task, sender: 0, rows: take(all)?, slices })
        };
        by_task.into_iter().map(ship).collect()
    }

    fn spread(&mut self, rows: RecordBatch) -> Result<Vec<RoutedBatch>, TaskError> {
        let mut shares = vec![Vec::new(); self.tasks];
        let offered = self.own_task.map_or(0..self.tasks, |task| task..task + 1);
        self.spread.route(0, vec![rows], &mut shares[offered])?;
        let shares =
            shares.into_iter().enumerate().filter_map(|(task, mut it)| Some((task, it.pop()?)));
        let ship = |(task, rows): (usize, RecordBatch)| {
            let (partition, all) = (self.whole_table.clone(), 0..rows.num_rows());
            let slices = vec![PartitionSlice {
                target: WriteTarget::Live,
                partition,
                sequence: 0,
                rows: all,
            }];
            RoutedBatch { task, sender: 0, rows, slices }
        };
        Ok(shares.map(ship).collect())
    }

    /// Groups rows by partition, or by key if the table has no partitions. A partition stays with
    /// one task, even once retired, which gives the fewest files and keeps each key in order.
    fn group(&mut self, rows: &RecordBatch) -> Result<Vec<Group>, TaskError> {
        let plan = self.plan.clone();
        let by_key = plan.partition_columns.is_empty();
        let columns = if by_key { &plan.key_columns } else { &plan.partition_columns };
        let keys = row_keys(rows.project(columns)?.columns())?;
        if by_key {
            let place =
                |task| Place { partition: self.whole_table.clone(), phase: Phase::Active, task };
            let mut groups: Vec<_> = (0..self.tasks).map(|task| (place(task), vec![])).collect();
            for (row, key) in (0..).zip(&keys) {
                groups[task_for_key(&key.data(), self.tasks)].1.push(row);
            }
            groups.retain(|(_, picks)| !picks.is_empty());
            return Ok(groups);
        }
        let (mut groups, mut numbers) = (Vec::<(_, Vec<u32>)>::new(), HashMap::new());
        for (row, key) in (0..).zip(&keys) {
            let number = *numbers.entry(key.data()).or_insert(groups.len());
            if number == groups.len() {
                groups.push((self.place(key.data(), rows, row as usize)?, Vec::new()));
            }
            groups[number].1.push(row);
        }
        Ok(groups)
    }

    fn place(&mut self, key: &[u8], rows: &RecordBatch, row: usize) -> Result<Place, TaskError> {
        if let Some(place) = self.cache.get(key) {
            return Ok(place.clone());
        }
        if self.cache.len() >= MOST_CACHED {
            self.cache.clear();
        }
        let partition = Arc::new(self.namer.partition_of(rows, row)?);
        let (phase, task) =
            (self.routes.phase(&partition), task_for_key(&partition.path, self.tasks));
        let place = Place { partition, phase, task };
        self.cache.insert(key.into(), place.clone());
        Ok(place)
    }
}
