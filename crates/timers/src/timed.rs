//! A keyed stream with its kind of time, and the wiring of a node behind it.

use std::sync::Arc;

use blobflow_runtime::{KeyedStream, Side, State, Stream};

use crate::join::Join;
use crate::logic::Logic;
use crate::process::WithLate;
use crate::time::TimeOf;
use crate::{Key, KeyedProcess, Within};

/// Where late records go.
pub(crate) struct Late<T> {
    take: Box<dyn FnOnce(Stream<T>) + Send>,
    /// A join may have a stream for only one side's.
    accepts: fn(&T) -> bool,
}

impl<T: Send + 'static> Late<T> {
    fn of_both<R: Send + 'static>(
        left: Option<Self>,
        right: Option<Late<R>>,
    ) -> Option<Late<Side<T, R>>> {
        let accepts: fn(&Side<T, R>) -> bool = match (&left, &right) {
            (None, None) => return None,
            (Some(_), None) => |it| matches!(it, Side::Left(_)),
            (None, Some(_)) => |it| matches!(it, Side::Right(_)),
            (Some(_), Some(_)) => |_| true,
        };
        let take = move |late: Stream<Side<T, R>>| {
            let (lefts, rights) = late.try_map(|record| match record {
                Side::Left(record) => Ok(record),
                Side::Right(record) => Err(record),
            });
            Late::end(left, lefts);
            Late::end(right, rights);
        };
        Some(Late { take: Box::new(take), accepts })
    }

    fn end(late: Option<Self>, records: Stream<T>) {
        match late {
            Some(late) => (late.take)(records),
            None => records.for_each(drop),
        }
    }
}

/// A keyed stream on event time, which has the methods of [`KeyedTimers`](crate::KeyedTimers).
#[must_use = "a keyed stream needs a window, a join or timers"]
pub struct TimedStream<T, F> {
    pub(crate) keyed: KeyedStream<T, F>,
    /// Without it, the stream follows the clock.
    pub(crate) time_of: Option<TimeOf<T>>,
    pub(crate) late: Option<Late<T>>,
}

impl<T: Send + 'static, K: Key, F: Fn(&T) -> K + Send + Sync + 'static> TimedStream<T, F> {
    /// Gives `take` the stream of late records, which otherwise fail the job. The counter `NODE.late`
    /// counts them.
    ///
    /// A record is late if the watermark has closed any window that it belongs to. For sessions,
    /// interval joins and timers, any record behind the watermark is late.
    pub fn late(self, take: impl FnOnce(Stream<T>) + Send + 'static) -> Self {
        Self { late: Some(Late { take: Box::new(take), accepts: |_| true }), ..self }
    }

    pub(crate) fn apply<L: Logic<T, K>>(self, name: &str, logic: L) -> Stream<L::Out> {
        let Self { mut keyed, time_of, late } = self;
        if time_of.is_some() {
            keyed = keyed.require_watermarks(name);
        }
        let logic = Arc::new(logic);
        let make = move |key_of: Arc<F>| {
            let mut process = KeyedProcess::of(logic.clone(), move |record: &T| key_of(record));
            process.timeline.time_of.clone_from(&time_of);
            process
        };
        let Some(Late { take, accepts }) = late else { return keyed.apply(name, make) };
        let all = keyed.apply(name, move |key_of| WithLate::new(make(key_of), accepts));
        let (results, late) = all.try_map(|it| it);
        take(late);
        results
    }

    pub(crate) fn join<R: State, U: Send + 'static>(
        self,
        name: &str,
        other: TimedStream<R, impl Fn(&R) -> K + Send + Sync + 'static>,
        within: Within,
        pair: impl Fn(&T, Option<&R>) -> Option<U> + Send + Sync + 'static,
    ) -> Stream<U>
    where
        T: State,
    {
        let is_alike = self.time_of.is_some() == other.time_of.is_some();
        let time_of = self.time_of.zip(other.time_of).map(|(left, right)| -> TimeOf<Side<T, R>> {
            Arc::new(move |record| match record {
                Side::Left(record) => left(record),
                Side::Right(record) => right(record),
            })
        });
        let late = Late::of_both(self.late, other.late);
        let both = TimedStream { keyed: self.keyed.connect(other.keyed), time_of, late };
        both.apply(name, Join::new(within, pair, is_alike))
    }
}
