//! A keyed stream with its kind of time, and the wiring of a node behind it.

use std::sync::Arc;

use blobflow_runtime::{KeyedStream, Side, State, Stream, TaskError};

use crate::join::Join;
use crate::logic::Logic;
use crate::process::WithLate;
use crate::time::{TimeOf, checked};
use crate::{Key, KeyedProcess, TimeError, Within};

type TakeLate<T> = Box<dyn FnOnce(Stream<T>) + Send>;

/// A keyed stream on event time, which has the methods of [`KeyedTimers`](crate::KeyedTimers).
#[must_use = "a keyed stream needs a window, a join or timers"]
pub struct TimedStream<T, F> {
    pub(crate) keyed: KeyedStream<T, F>,
    /// Without it, the stream follows the clock.
    pub(crate) time_of: Option<TimeOf<T>>,
    pub(crate) late: Option<TakeLate<T>>,
}

impl<T: Send + 'static, K: Key, F: Fn(&T) -> K + Send + Sync + 'static> TimedStream<T, F> {
    /// Gives `take` the stream of late records, which otherwise fail the job. The counter `NODE.late`
    /// counts them.
    ///
    /// A record is late if the watermark has closed any window that it belongs to. For sessions,
    /// interval joins and timers, any record behind the watermark is late.
    pub fn late(self, take: impl FnOnce(Stream<T>) + Send + 'static) -> Self {
        Self { late: Some(Box::new(take)), ..self }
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
        let Some(take_late) = late else { return keyed.apply(name, make) };
        let all = keyed.apply(name, move |key_of| WithLate::new(make(key_of)));
        let (results, late) = all.try_map(|it| it);
        take_late(late);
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
        let (mut time_of, mut late) = (None::<TimeOf<_>>, None::<TakeLate<_>>);
        if let Some((left_time, right_time)) = self.time_of.zip(other.time_of) {
            if self.late.is_some() || other.late.is_some() {
                let take_left = self.late.unwrap_or_else(|| refuse_late(left_time.clone()));
                let take_right = other.late.unwrap_or_else(|| refuse_late(right_time.clone()));
                late = Some(Box::new(move |late: Stream<Side<T, R>>| {
                    let (left, right) = late.try_map(|record| match record {
                        Side::Left(record) => Ok(record),
                        Side::Right(record) => Err(record),
                    });
                    take_left(left);
                    take_right(right);
                }));
            }
            time_of = Some(Arc::new(move |record: &Side<T, R>| match record {
                Side::Left(record) => left_time(record),
                Side::Right(record) => right_time(record),
            }));
        }
        let both = TimedStream { keyed: self.keyed.connect(other.keyed), time_of, late };
        both.apply(name, Join::new(within, pair, is_alike))
    }
}

fn refuse_late<T: Send + 'static>(time_of: TimeOf<T>) -> TakeLate<T> {
    let refuse = move |late: Vec<T>| -> Result<Vec<()>, TaskError> {
        Err(TimeError::late(checked(time_of(&late[0]))?).into())
    };
    Box::new(|late| late.map_batches(refuse).for_each(drop))
}
