//! Times, which this crate counts in nanoseconds since 1970.

use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

pub(crate) const NANOS_PER_MILLI: i64 = 1_000_000;

/// A record's time: a [`SystemTime`], or milliseconds since 1970 as an `i64` or a `u64`. It must lie
/// from 1970 to 2262.
pub trait Timestamp {
    /// Nanoseconds since 1970.
    fn nanos(self) -> i128;
}

impl Timestamp for SystemTime {
    fn nanos(self) -> i128 {
        match self.duration_since(UNIX_EPOCH) {
            Ok(since) => since.as_nanos().cast_signed(),
            Err(before) => -before.duration().as_nanos().cast_signed(),
        }
    }
}

impl Timestamp for i64 {
    #[inline]
    fn nanos(self) -> i128 {
        i128::from(self) * i128::from(NANOS_PER_MILLI)
    }
}

impl Timestamp for u64 {
    #[inline]
    fn nanos(self) -> i128 {
        i128::from(self) * i128::from(NANOS_PER_MILLI)
    }
}

/// Why a node on event time failed its job.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum TimeError {
    /// A record came behind the watermark, and late records have no stream of their own.
    #[error(
        "a record is late: its time is {millis} ms since 1970, and the watermark is at \
         {watermark_millis}; take such records with `late`. To have fewer, allow more disorder, and \
         add the watermarks right after the source, on the same time, with `split_by` its partitions"
    )]
    #[non_exhaustive]
    Late {
        /// The record's time.
        millis: i64,
        /// The watermark, which the end of an earlier run's input may have moved.
        watermark_millis: i64,
    },
    /// A record's time is before 1970 or after 2262.
    #[error(
        "a record's time is {millis} ms since 1970, which is not from 1970 to 2262; give a number \
         in milliseconds, and filter out records that have no time"
    )]
    #[non_exhaustive]
    OutOfRange {
        /// The record's time.
        millis: i128,
    },
    /// The node's saved state is of other windows.
    #[error(
        "the saved state has another size, slide, gap or kind of time, and would give wrong results; \
         undo the change, or give the node a new name and call `drop_state` with the old one"
    )]
    Changed,
    /// A window or a join has settings that cannot work.
    #[error("{0}")]
    Setting(&'static str),
}

impl TimeError {
    pub(crate) const EMPTY_WINDOW: Self = Self::Setting("a window's size must be above 0");

    pub(crate) fn late(time: i64, watermark: i64) -> Self {
        Self::Late { millis: time / NANOS_PER_MILLI, watermark_millis: watermark / NANOS_PER_MILLI }
    }
}

/// Reads a record's time.
pub(crate) type TimeOf<T> = Arc<dyn Fn(&T) -> i128 + Send + Sync>;

pub(crate) fn time_of<T, At: Timestamp>(
    time: impl Fn(&T) -> At + Send + Sync + 'static,
) -> TimeOf<T> {
    Arc::new(move |record| time(record).nanos())
}

#[inline]
pub(crate) fn checked(nanos: i128) -> Result<i64, TimeError> {
    let refusal = || TimeError::OutOfRange { millis: nanos / i128::from(NANOS_PER_MILLI) };
    i64::try_from(nanos).ok().filter(|it| *it >= 0).ok_or_else(refusal)
}

pub(crate) fn clamped(time: SystemTime) -> i64 {
    time.nanos().clamp(0, i64::MAX.into()) as i64
}

pub(crate) fn span(duration: Duration) -> i64 {
    duration.as_nanos().try_into().unwrap_or(i64::MAX)
}

#[inline]
pub(crate) fn system_time(nanos: i64) -> SystemTime {
    UNIX_EPOCH + Duration::from_nanos(nanos.max(0).cast_unsigned())
}
