//! Windows and joins on event time against a plain model, through random faults, stops, rescaling and
//! changes of backend. `BLOBFLOW_SEEDS` says how many jobs.

use std::collections::BTreeMap;
use std::time::{Duration, UNIX_EPOCH};

use blobflow_runtime::{Clock, JobHandle, Outcome, Stream};
use blobflow_timers::{AddWatermarks, KeyedTimers, Watermarks, Window, Within};
use fastrand::Rng;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use crate::seeded::{POINTS, for_each_seed};
use crate::support::*;

const SPLITS: u32 = 3;
/// All times are in milliseconds.
const START: u64 = 100;
const DISORDER: u64 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Event {
    time: u64,
    key: u8,
    is_left: bool,
    /// Whether it may be further out of order than [`DISORDER`].
    is_straggler: bool,
    place: (u32, u64),
}

impl Event {
    fn at(seed: u64, place @ (split, offset): (u32, u64)) -> Self {
        let mut random = Rng::with_seed(seed << 20 | u64::from(split) << 16 | offset);
        let is_straggler = random.u8(..8) == 0;
        let time = START + offset * 2 - random.u64(..=if is_straggler { 20 } else { DISORDER });
        Self { time, key: random.u8(..4), is_left: random.bool(), is_straggler, place }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
enum Row {
    Window { end: u64, start: u64, key: u8, events: Vec<Event> },
    Pair(Event, Option<Event>),
}

#[derive(Clone, Copy, Debug)]
enum Query {
    Tumbling(u64),
    Sliding(u64, u64),
    Sessions(u64),
    IntervalJoin { before: u64, after: u64, is_outer: bool },
    WindowJoin { size: u64, is_outer: bool },
}

impl Query {
    fn random(random: &mut Rng) -> Self {
        let (size, is_outer) = (random.u64(1..9), random.bool());
        match random.u8(..5) {
            0 => Self::Tumbling(size),
            1 => Self::Sliding(size, random.u64(1..=size)),
            2 => Self::Sessions(random.u64(..5)),
            3 => Self::IntervalJoin { before: random.u64(..4), after: random.u64(..6), is_outer },
            _ => Self::WindowJoin { size, is_outer },
        }
    }

    fn build(self, events: Stream<Event>, tasks: usize, late: &[Table<Event>; 2]) -> Stream<Row> {
        let timed = |events: Stream<Event>, side: usize| {
            let (name, table) = (format!("late-{side}"), late[side].clone());
            let keyed = events.key_by(tasks, |it| it.key).event_time(|it| it.time);
            keyed.late(move |late| late.sink(&name, table))
        };
        let join = |events: Stream<Event>, within, is_outer| {
            let (left, right) = events.split(|it| it.is_left);
            let (left, right) = (timed(left, 0), timed(right, 1));
            match is_outer {
                true => left.left_join("query", right, within, |l, r| Row::Pair(*l, r.copied())),
                false => left.join("query", right, within, |l, r| Row::Pair(*l, Some(*r))),
            }
        };
        let (ms, merge) =
            (Duration::from_millis, |all: &mut Vec<Event>, more: &Vec<_>| all.extend(more));
        let windows = match self {
            Self::Tumbling(size) => timed(events, 0).tumbling_window("query", ms(size), Vec::push),
            Self::Sliding(size, slide) => {
                timed(events, 0).sliding_window("query", ms(size), ms(slide), Vec::push, merge)
            }
            Self::Sessions(gap) => {
                timed(events, 0).session_window("query", ms(gap), Vec::push, merge)
            }
            Self::IntervalJoin { before, after, is_outer } => {
                return join(events, Within::interval(ms(before), ms(after)), is_outer);
            }
            Self::WindowJoin { size, is_outer } => {
                return join(events, Within::window(ms(size)), is_outer);
            }
        };
        // A later node on event time fails the job if a window comes behind the watermark.
        let checked = windows.key_by(tasks, |it| it.key).event_time(Window::time);
        checked.process_with_timers::<(), _>("check", |key, it| key.emit(it), |_, _| {}).map(|it| {
            let (start, end) = (it.start_millis() as u64, it.end_millis() as u64);
            Row::Window { end, start, key: it.key, events: sorted(it.value) }
        })
    }

    /// Each row, with a watermark by which it must be out. `events` are in order of time.
    fn model(self, events: &[Event]) -> Vec<(Row, u64)> {
        let (mut windows, mut pairs) = (BTreeMap::<_, Vec<Event>>::new(), Vec::new());
        let mut join = |is_outer, is_close: &dyn Fn(u64, u64) -> bool| {
            for left in events.iter().filter(|it| it.is_left) {
                let fits =
                    |it: &&Event| !it.is_left && it.key == left.key && is_close(left.time, it.time);
                let partners: Vec<_> = events.iter().filter(fits).copied().map(Some).collect();
                let alone = (is_outer && partners.is_empty()).then_some(None);
                pairs.extend(
                    partners
                        .into_iter()
                        .chain(alone)
                        .map(|it| (Row::Pair(*left, it), left.time + 9)),
                );
            }
        };
        match self {
            Self::Tumbling(size) => return Self::Sliding(size, size).model(events),
            Self::Sliding(size, slide) => {
                for event in events {
                    for start in (event.time + 1 - size..=event.time).filter(|it| it % slide == 0) {
                        windows.entry((start + size, start, event.key)).or_default().push(*event);
                    }
                }
            }
            Self::Sessions(gap) => {
                for key in 0..4 {
                    let own: Vec<_> = events.iter().filter(|it| it.key == key).copied().collect();
                    for run in own.chunk_by(|one, next| next.time - one.time <= gap) {
                        windows.insert(
                            (run[run.len() - 1].time + gap, run[0].time, key),
                            run.to_vec(),
                        );
                    }
                }
            }
            Self::IntervalJoin { before, after, is_outer } => {
                join(is_outer, &|left, right| (left - before..=left + after).contains(&right));
            }
            Self::WindowJoin { size, is_outer } => join(is_outer, &|l, r| l / size == r / size),
        }
        let row = |((end, start, key), events)| (Row::Window { end, start, key, events }, end + 1);
        sorted(windows.into_iter().map(row).chain(pairs).collect())
    }
}

struct World {
    seed: u64,
    query: Query,
    rig: Rig,
    random: Rng,
    clock: Clock,
    log: watch::Sender<Log>,
    rows: Table<Row>,
    late: [Table<Event>; 2],
}

impl World {
    fn new(seed: u64) -> Self {
        let (rig, mut random, clock) =
            (Rig::new(), Rng::with_seed(seed), Clock::manual(UNIX_EPOCH));
        let lengths = (0..SPLITS).map(|split| (split, 1)).collect();
        let log = watch::Sender::new(Log { lengths, is_closed: false });
        let (query, rows, late) =
            (Query::random(&mut random), rig.table(), [rig.table(), rig.table()]);
        Self { seed, query, rig, random, clock, log, rows, late }
    }

    async fn start(&mut self) -> JobHandle {
        let interval = *self.random.choice(&[Duration::from_millis(1), NEVER, NEVER]).unwrap();
        let mut job = (self.rig.builder().clock(self.clock.clone()).checkpoint_every(interval))
            .channel_capacity(self.random.usize(1..4))
            .restart(restarts(self.random.u32(..2)));
        if self.random.u8(..3) == 0 {
            job = job.keyed_state(FewKeys(self.random.usize(..3)));
        }
        let (job, seed) = (job.build(), self.seed);
        let watermarks = Watermarks::new(|it: &Event| it.time, Duration::from_millis(DISORDER));
        let mut events = job
            .parallel_source("log", self.random.usize(1..5), || Reader::new(self.log.subscribe()))
            .map(move |place| Event::at(seed, place))
            .watermarks("time", watermarks.split_by(|it| it.place.0));
        if seed.is_multiple_of(3) {
            events = events.map_async_unordered("shuffle", 3, |it| async move {
                for _ in 0..it.key {
                    tokio::task::yield_now().await;
                }
                Ok(it)
            });
        }
        self.query
            .build(events, self.random.usize(1..4), &self.late)
            .sink("rows", self.rows.clone());
        start(job).await
    }

    async fn disturbed_run(&mut self) {
        let point = self.random.choice(POINTS).unwrap();
        self.rig.faults.fail_nth(point, self.random.u64(1..12));
        let job = self.start().await;
        for _ in 0..self.random.u8(3..10) {
            match self.random.u8(..6) {
                0 | 1 => drop(within(job.checkpoint()).await),
                2 => self.clock.advance(secs(10)),
                _ => self.log.send_modify(|log| {
                    log.lengths.values_mut().for_each(|length| *length += self.random.u64(..5));
                }),
            }
            for _ in 0..self.random.u8(..16) {
                tokio::task::yield_now().await;
            }
        }
        match self.random.bool() {
            true => job.stop(),
            false => job.cancel(),
        }
        if let Err(error) = self.rig.end(job).await {
            assert!(error.to_string().contains("injected fault"), "{error}");
        }
        self.rig.repair(point);
    }

    /// The model's rows for the events that have not come out as late.
    fn expected(&self, events: &[Event]) -> Vec<(Row, u64)> {
        let late = sorted(self.late.iter().flat_map(Table::sorted).collect());
        assert!(
            late.iter().all(|it| it.is_straggler),
            "a record within the bound is late: {late:?}"
        );
        assert!(late.is_sorted_by(|one, next| one < next), "a late record is repeated: {late:?}");
        self.query.model(&sorted(events.iter().filter(|it| !late.contains(it)).copied().collect()))
    }

    async fn run(mut self) {
        for _ in 0..3 {
            self.disturbed_run().await;
        }
        let (job, places) = (self.start().await, self.log.borrow().records());
        let events: Vec<_> = places.into_iter().map(|place| Event::at(self.seed, place)).collect();
        let latest = |split| events.iter().filter(|it| it.place.0 == split).map(|it| it.time).max();
        let watermark = (0..SPLITS).filter_map(latest).min().unwrap() - DISORDER;
        // The watermark alone must release these. The end of input would release all.
        within(async {
            let is_out =
                |(row, due): &(Row, u64)| *due > watermark || self.rows.sorted().contains(row);
            while !self.expected(&events).iter().all(is_out) {
                self.clock.advance(secs(10));
                checkpoint(&job).await;
            }
        })
        .await;
        self.log.send_modify(|log| log.is_closed = true);
        assert_eq!(self.rig.end(job).await.unwrap(), Outcome::Finished);
        let expected: Vec<_> = self.expected(&events).into_iter().map(|(row, _)| row).collect();
        assert_eq!(self.rows.sorted(), expected, "{:?}", self.query);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn windows_and_joins_match_a_model_through_any_faults() {
    for_each_seed(|seed| World::new(seed).run()).await;
}
