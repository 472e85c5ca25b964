//! When a time partition expires.

use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use jiff::civil::DateTime;
use jiff::tz::TimeZone;
use jiff::{Span, ToSpan};

use super::error::SinkError;

/// The span of time that one partition value stands for.
///
/// The year comes first, and `-`, `_`, `/` or a space may stand between the parts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum TimeUnit {
    /// `2024013117` or `2024-01-31T17`
    Hour,
    /// `20240131`, `2024-01-31` or a DATE
    #[default]
    Day,
    /// `202401` or `2024-01`
    Month,
    /// `20241` or `2024-Q1`
    Quarter,
    /// `2024`
    Year,
}

impl TimeUnit {
    /// The second at which the span ends, or `None` if `value` is no such time.
    pub(crate) fn end(self, value: &str, zone: &TimeZone) -> Option<i64> {
        let (year, rest) = value.trim().split_at_checked(4)?;
        let rest: Vec<u8> = rest.bytes().filter(|byte| !b"-_/ TQq".contains(byte)).collect();
        if !year.bytes().chain(rest.iter().copied()).all(|byte| byte.is_ascii_digit()) {
            return None;
        }
        let number =
            |digits: &[u8]| digits.iter().fold(0, |sum, digit| sum * 10 + (digit - b'0') as i8);
        let parts: Vec<i8> = rest.chunks(2).map(number).collect();
        let (month, day, hour, span): (_, _, _, Span) = match (self, rest.len(), &parts[..]) {
            (Self::Hour, 6, &[month, day, hour]) => (month, day, hour, 1.hour()),
            (Self::Day, 4, &[month, day]) => (month, day, 0, 1.day()),
            (Self::Month, 2, &[month]) => (month, 1, 0, 1.month()),
            (Self::Quarter, 1, &[quarter]) => (quarter * 3 - 2, 1, 0, 3.months()),
            (Self::Year, 0, _) => (1, 1, 0, 1.year()),
            _ => return None,
        };
        let start = DateTime::new(year.parse().ok()?, month, day, hour, 0, 0, 0).ok()?;
        Some(zone.to_timestamp(start.checked_add(span).ok()?).ok()?.as_second())
    }
}

/// How long a time partition keeps a writer of its own, and what happens after that.
///
/// No data is ever deleted. A partition that ended longer ago than the period is retired. Its late
/// rows are still written to it, through the *historical target*: a queue that all retired
/// partitions share, with a quarter of the fetches and memory.
///
/// ```
/// use std::time::Duration;
/// use blobflow::sink::{Retention, TimeUnit};
///
/// let week = Duration::from_secs(7 * 24 * 3600);
/// let retention = Retention::new(week).unit(TimeUnit::Hour).time_zone("Europe/Berlin");
/// ```
#[derive(Clone)]
#[must_use]
pub struct Retention {
    period: Duration,
    clock: Arc<dyn Fn() -> SystemTime + Send + Sync>,
    pub(crate) unit: TimeUnit,
    pub(crate) zone: Option<String>,
    pub(crate) column: Option<String>,
    pub(crate) queue_rows: usize,
}

impl Retention {
    /// Retires a partition `period` after its end.
    pub fn new(period: Duration) -> Self {
        let (clock, unit) = (Arc::new(SystemTime::now), TimeUnit::default());
        Self { period, clock, unit, zone: None, column: None, queue_rows: 100_000 }
    }

    /// What one partition value stands for. The default is a day.
    pub fn unit(mut self, unit: TimeUnit) -> Self {
        self.unit = unit;
        self
    }

    /// The IANA zone of the partition values. The default is the one in the job's state, else UTC.
    pub fn time_zone(mut self, name: impl Into<String>) -> Self {
        self.zone = Some(name.into());
        self
    }

    /// The partition column that holds the time. The default is the first.
    pub fn column(mut self, name: impl Into<String>) -> Self {
        self.column = Some(name.into());
        self
    }

    /// How many rows the historical target queues, and how many may wait for their partition to
    /// retire, before the input is held back. The default is 100,000.
    pub fn queue_rows(mut self, rows: usize) -> Self {
        self.queue_rows = rows.max(1);
        self
    }

    /// Replaces the system's clock. It is read once per checkpoint, and may go backwards.
    pub fn clock(mut self, now: impl Fn() -> SystemTime + Send + Sync + 'static) -> Self {
        self.clock = Arc::new(now);
        self
    }

    /// Partitions that ended at or before this Unix time have expired.
    pub(crate) fn horizon(&self) -> i64 {
        let now = (self.clock)().duration_since(UNIX_EPOCH).unwrap_or_default();
        now.as_secs().cast_signed().saturating_sub_unsigned(self.period.as_secs())
    }
}

pub(crate) fn zone_named(name: &str) -> Result<TimeZone, SinkError> {
    if name.eq_ignore_ascii_case("UTC") {
        return Ok(TimeZone::UTC);
    }
    TimeZone::get(name).map_err(|_| {
        SinkError::new(format!("{name:?} is no time zone here; use a name like Europe/Berlin"))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn end(unit: TimeUnit, value: &str, zone: &TimeZone) -> Option<String> {
        unit.end(value, zone)
            .map(|second| jiff::Timestamp::from_second(second).unwrap().to_string())
    }

    #[test]
    fn each_unit_ends_where_the_next_starts() {
        let cases = [
            (TimeUnit::Hour, ["2024123123", "2024-12-31T23"], "2025-01-01T00:00:00Z"),
            (TimeUnit::Day, ["20240228", "2024-02-28"], "2024-02-29T00:00:00Z"),
            (TimeUnit::Month, ["202402", "2024-02"], "2024-03-01T00:00:00Z"),
            (TimeUnit::Quarter, ["20244", "2024-Q4"], "2025-01-01T00:00:00Z"),
            (TimeUnit::Year, ["2024", " 2024 "], "2025-01-01T00:00:00Z"),
        ];
        for (unit, values, expected) in cases {
            for value in values {
                assert_eq!(end(unit, value, &TimeZone::UTC).as_deref(), Some(expected), "{value}");
            }
        }
        for value in ["01/02/2024", "20240230", "2024", "2024013100", "today", "", "２０２４"] {
            assert_eq!(end(TimeUnit::Day, value, &TimeZone::UTC), None, "{value}");
        }
    }

    #[test]
    fn a_day_follows_its_zone_through_clock_changes() {
        let berlin = TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").unwrap();
        let end = |unit, value| end(unit, value, &berlin).unwrap();
        assert_eq!(end(TimeUnit::Day, "20240330"), "2024-03-30T23:00:00Z");
        assert_eq!(end(TimeUnit::Day, "20240331"), "2024-03-31T22:00:00Z");
        // The hour that happens twice ends after its second time.
        assert_eq!(end(TimeUnit::Hour, "2024102702"), "2024-10-27T02:00:00Z");
    }
}
