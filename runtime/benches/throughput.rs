//! Source, map, hash exchange, keyed count and sink on small records, on 2 threads: in blobflow
//! with checkpoints on, in timely, and over bare tokio channels.
//!
//! ```text
//! cargo bench -p blobflow-runtime --features bench --bench throughput [-- RECORDS]
//! ```

use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::Range;
use std::rc::Rc;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use blobflow_runtime::{
    Job, Outcome, Saved, Sink, SinkWriter, Snapshot, Source, TaskContext, TaskError, async_trait,
    task_for_key,
};
use rustix::time::{ClockId, clock_gettime};
use timely::container::CapacityContainerBuilder;
use timely::dataflow::channels::pact::Exchange;
use timely::dataflow::operators::vec::Map;
use timely::dataflow::operators::{Operator, Probe};
use timely::dataflow::{InputHandle, ProbeHandle};
use tokio::sync::mpsc;

const THREADS: usize = 2;
const BATCH: u64 = 4096;
const KEYS: u64 = 1 << 13;
const ROUNDS: usize = 3;
const CHECKPOINT_INTERVAL: Duration = Duration::from_millis(250);

/// Each key with how often it came.
type Counts = Vec<(u64, u64)>;
/// All contenders count with the hasher that blobflow's keyed state uses.
type Table = HashMap<u64, u64, ahash::RandomState>;

fn key_of(number: u64) -> u64 {
    number.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - KEYS.ilog2())
}

fn count(table: &mut Table, keys: impl IntoIterator<Item = u64>) {
    keys.into_iter().for_each(|key| *table.entry(key).or_default() += 1);
}

fn next_batch(numbers: &mut Range<u64>) -> Option<Vec<u64>> {
    let batch = numbers.start..numbers.end.min(numbers.start + BATCH);
    numbers.start = batch.end;
    (!batch.is_empty()).then(|| batch.collect())
}

fn on_tokio<T>(work: impl Future<Output = T>) -> T {
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    builder.worker_threads(THREADS).enable_all().build().unwrap().block_on(work)
}

struct Numbers(Range<u64>);

#[async_trait]
impl Source for Numbers {
    type Item = u64;
    type Position = u64;

    async fn open(&mut self, _: &TaskContext, position: Option<u64>) -> Result<(), TaskError> {
        self.0.start = position.unwrap_or(0);
        Ok(())
    }

    async fn next(&mut self) -> Result<Option<Vec<u64>>, TaskError> {
        Ok(next_batch(&mut self.0))
    }

    fn position(&self) -> u64 {
        self.0.start
    }
}

struct Collect(Arc<Mutex<Counts>>);
struct Collector(Counts);

#[async_trait]
impl Sink for Collect {
    type Writer = Collector;

    async fn writer(&mut self, _: &TaskContext, _: &Saved) -> Result<Collector, TaskError> {
        Ok(Collector(Vec::new()))
    }

    async fn commit(&mut self, _: u64, sealed: Vec<Counts>) -> Result<(), TaskError> {
        self.0.lock().unwrap().extend(sealed.concat());
        Ok(())
    }
}

#[async_trait]
impl SinkWriter for Collector {
    type In = (u64, u64);
    type Sealed = Counts;

    async fn write(&mut self, records: Counts) -> Result<(), TaskError> {
        self.0.extend(records);
        Ok(())
    }

    async fn seal(&mut self, _: &mut Snapshot) -> Result<Vec<Counts>, TaskError> {
        Ok(vec![std::mem::take(&mut self.0)])
    }
}

fn with_blobflow(records: u64) -> Counts {
    let (state, counts) = (tempfile::tempdir().unwrap(), Arc::new(Mutex::default()));
    let job = Job::builder(state.path()).checkpoint_every(CHECKPOINT_INTERVAL).build();
    job.source("numbers", Numbers(0..records))
        .map(key_of)
        .key_by(THREADS, |key| *key)
        .fold("count", |count: &mut u64, _| *count += 1)
        .sink("counts", Collect(counts.clone()));
    let outcome = on_tokio(async { job.start().await?.wait().await });
    assert_eq!(outcome.unwrap(), Outcome::Finished);
    std::mem::take(&mut counts.lock().unwrap())
}

/// Each worker produces its share of the input, as timely programs do.
fn with_timely(records: u64) -> Counts {
    let workers = timely::execute(timely::Config::process(THREADS), move |worker| {
        let (mut input, probe) = (InputHandle::new(), ProbeHandle::new());
        let table = Rc::new(RefCell::new(Table::default()));
        worker.dataflow::<u64, _, _>(|scope| {
            let (table, by_key) = (table.clone(), Exchange::new(|key: &u64| *key));
            input
                .to_stream(scope)
                .map(key_of)
                .unary::<CapacityContainerBuilder<Vec<()>>, _, _, _>(by_key, "count", |_, _| {
                    move |input, _| {
                        input.for_each(|_, keys| count(&mut table.borrow_mut(), keys.drain(..)));
                    }
                })
                .probe_with(&probe);
        });
        let edge = |worker: usize| records * worker as u64 / THREADS as u64;
        let mut numbers = edge(worker.index())..edge(worker.index() + 1);
        while let Some(mut batch) = next_batch(&mut numbers) {
            input.send_batch(&mut batch);
            worker.step();
        }
        input.close();
        while !probe.done() {
            worker.step_or_park(None);
        }
        table.take().into_iter().collect::<Counts>()
    });
    workers.unwrap().join().into_iter().flat_map(Result::unwrap).collect()
}

fn with_channels(records: u64) -> Counts {
    on_tokio(async {
        let (mut senders, mut counters) = (Vec::new(), Vec::new());
        for _ in 0..THREADS {
            let (sender, mut receiver) = mpsc::channel::<Vec<u64>>(4);
            senders.push(sender);
            counters.push(tokio::spawn(async move {
                let mut table = Table::default();
                while let Some(keys) = receiver.recv().await {
                    count(&mut table, keys);
                }
                table
            }));
        }
        tokio::spawn(async move {
            let mut numbers = 0..records;
            while let Some(batch) = next_batch(&mut numbers) {
                let mut parts = [(); THREADS].map(|()| Vec::with_capacity(batch.len()));
                for key in batch.into_iter().map(key_of) {
                    parts[task_for_key(&key, THREADS)].push(key);
                }
                for (part, sender) in parts.into_iter().zip(&senders) {
                    sender.send(part).await.unwrap();
                }
            }
        });
        futures::future::try_join_all(counters).await.unwrap().into_iter().flatten().collect()
    })
}

fn cpu_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap()
}

fn median(mut durations: Vec<Duration>) -> f64 {
    durations.sort_unstable();
    durations[durations.len() / 2].as_secs_f64()
}

fn main() {
    let records = std::env::args().skip(1).find(|argument| argument != "--bench");
    let records = records.map_or(400_000_000, |text| text.parse().expect("a number of records"));
    let mut expected = vec![0; KEYS as usize];
    (0..records).for_each(|number| expected[key_of(number) as usize] += 1);
    let expected: Counts = (0..).zip(expected).filter(|(_, count)| *count > 0).collect();

    let contenders = [
        ("blobflow", with_blobflow as fn(u64) -> Counts),
        ("timely", with_timely),
        ("tokio channels", with_channels),
    ];
    let mut times = contenders.map(|_| (Vec::new(), Vec::new()));
    for _ in 0..ROUNDS {
        for ((name, run), (wall, cpu)) in contenders.iter().zip(&mut times) {
            let (started, cpu_before) = (Instant::now(), cpu_time());
            let mut counts = run(records);
            wall.push(started.elapsed());
            cpu.push(cpu_time() - cpu_before);
            counts.sort_unstable();
            assert!(counts == expected, "{name} counted wrongly");
        }
    }

    let medians = times.map(|(wall, cpu)| (median(wall), median(cpu)));
    let [_, (timely_wall, _), _] = medians;
    println!("{records} records, {KEYS} keys, {THREADS} threads, medians of {ROUNDS}.");
    println!("blobflow takes a checkpoint every {CHECKPOINT_INTERVAL:?}.\n");
    println!("| Runtime | Wall s | CPU s | Million records/s | Of timely's rate |");
    println!("|---|---|---|---|---|");
    for ((name, _), (wall, cpu)) in contenders.iter().zip(medians) {
        let (rate, share) = (records as f64 / wall / 1e6, timely_wall / wall);
        println!("| {name} | {wall:.2} | {cpu:.2} | {rate:.0} | {share:.2} |");
    }
}
