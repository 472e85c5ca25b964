//! Joins two streams by key and time. Each record waits until no partner can come any more.

use std::collections::VecDeque;
use std::marker::PhantomData;
use std::time::Duration;

use blobflow_runtime::{Side, State};
use serde::{Deserialize, Serialize};

use crate::TimeError;
use crate::logic::{Call, Logic};
use crate::time::span;

/// How close in time two records must be to [join](crate::KeyedTimers::join).
#[derive(Clone, Copy, Debug)]
pub struct Within(Bounds);

#[derive(Clone, Copy, Debug)]
enum Bounds {
    Interval { before: i64, after: i64 },
    Window { size: i64 },
}

impl Within {
    /// The right record is at most `before` earlier than the left one, and at most `after` later.
    pub fn interval(before: Duration, after: Duration) -> Self {
        Self(Bounds::Interval { before: span(before), after: span(after) })
    }

    /// Both are in the same tumbling window of `size`.
    pub fn window(size: Duration) -> Self {
        Self(Bounds::Window { size: span(size) })
    }

    /// The first and the last time of the partners of a record.
    fn partners(self, time: i64, is_left: bool) -> (i64, i64) {
        let (back, ahead) = match self.0 {
            Bounds::Interval { before, after } if is_left => (before, after),
            Bounds::Interval { before, after } => (after, before),
            Bounds::Window { size } => (time % size, size - 1 - time % size),
        };
        (time - back, time.saturating_add(ahead))
    }

    fn expiry(self, time: i64, is_left: bool) -> i64 {
        self.partners(time, is_left).1.saturating_add(1)
    }
}

#[derive(Serialize, Deserialize)]
struct Held<T> {
    time: i64,
    is_matched: bool,
    record: T,
}

/// Each side is in order of time.
#[derive(Serialize, Deserialize)]
pub(crate) struct Sides<L, R> {
    left: VecDeque<Held<L>>,
    right: VecDeque<Held<R>>,
    expiry: i64,
}

/// Calls `pair` with each partner of a record, and then holds the record.
fn meet<A, B>(
    record: Held<A>,
    (first, last): (i64, i64),
    own: &mut VecDeque<Held<A>>,
    others: &mut VecDeque<Held<B>>,
    mut pair: impl FnMut(&A, &B),
) {
    let (mut record, from) = (record, others.partition_point(|it| it.time < first));
    for other in others.range_mut(from..).take_while(|it| it.time <= last) {
        (record.is_matched, other.is_matched) = (true, true);
        pair(&record.record, &other.record);
    }
    own.insert(own.partition_point(|it| it.time <= record.time), record);
}

/// `pair` gets `None` for a left record that found no partner, and an inner join then emits nothing.
pub(crate) struct Join<U, Pair> {
    within: Within,
    pair: Pair,
    /// Whether both sides are on one kind of time.
    is_alike: bool,
    output: PhantomData<fn() -> U>,
}

impl<U, Pair> Join<U, Pair> {
    pub(crate) fn new(within: Within, pair: Pair, is_alike: bool) -> Self {
        Self { within, pair, is_alike, output: PhantomData }
    }

    fn first_expiry<L, R>(&self, sides: &Sides<L, R>) -> Option<i64> {
        let left = sides.left.front().map(|it| self.within.expiry(it.time, true));
        left.into_iter()
            .chain(sides.right.front().map(|it| self.within.expiry(it.time, false)))
            .min()
    }
}

impl<L, R, K, U, Pair> Logic<Side<L, R>, K> for Join<U, Pair>
where
    L: State,
    R: State,
    U: Send + 'static,
    Pair: Fn(&L, Option<&R>) -> Option<U> + Send + Sync + 'static,
{
    type State = Sides<L, R>;
    type Whole = ();
    type Out = U;

    fn on_record(&self, _: &K, state: &mut Option<Sides<L, R>>, record: Side<L, R>, call: Call<U>) {
        let empty = || Sides { left: VecDeque::new(), right: VecDeque::new(), expiry: i64::MAX };
        let Sides { left, right, expiry } = state.get_or_insert_with(empty);
        let (time, is_matched, is_left) = (call.now, false, matches!(record, Side::Left(_)));
        let partners = self.within.partners(time, is_left);
        let mut pair = |left: &L, right: &R| call.out.extend((self.pair)(left, Some(right)));
        match record {
            Side::Left(record) => {
                meet(Held { time, is_matched, record }, partners, left, right, pair)
            }
            Side::Right(record) => {
                meet(Held { time, is_matched, record }, partners, right, left, |r, l| pair(l, r));
            }
        }
        *expiry = self.within.expiry(time, is_left).min(*expiry);
    }

    fn deadline(sides: &Sides<L, R>) -> Option<i64> {
        Some(sides.expiry)
    }

    fn on_deadline(&self, _: &K, state: &mut Option<Sides<L, R>>, call: Call<U>) {
        let Some(sides) = state else { return };
        let is_over = |time, is_left| self.within.expiry(time, is_left) <= sides.expiry;
        while sides.right.pop_front_if(|it| is_over(it.time, false)).is_some() {}
        while let Some(left) = sides.left.pop_front_if(|it| is_over(it.time, true)) {
            if !left.is_matched {
                call.out.extend((self.pair)(&left.record, None));
            }
        }
        match self.first_expiry(sides) {
            Some(expiry) => sides.expiry = expiry,
            None => *state = None,
        }
    }

    fn is_late(&self, time: i64, watermark: i64) -> bool {
        match self.within.0 {
            Bounds::Interval { .. } => true,
            Bounds::Window { size } => time / size < watermark / size,
        }
    }

    fn spans(&self, _: bool) -> Vec<i64> {
        match self.within.0 {
            Bounds::Interval { before, after } => vec![before, after],
            Bounds::Window { size } => vec![size],
        }
    }

    fn check(&self) -> Result<(), TimeError> {
        if matches!(self.within.0, Bounds::Window { size: 0 }) {
            return Err(TimeError::EMPTY_WINDOW);
        }
        let problem = "only one side of a join is on event time; call `event_time` on both";
        self.is_alike.then_some(()).ok_or(TimeError::Setting(problem))
    }

    /// Either record of a pair may give it its time.
    fn output_watermark(&self, watermark: i64) -> i64 {
        let earliest = |is_left| self.within.partners(watermark, is_left).0;
        if watermark < 0 { i64::MIN } else { earliest(true).min(earliest(false)) }
    }
}
