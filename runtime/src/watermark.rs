//! How far event time has come.

use std::collections::VecDeque;

/// Says that no later record of a stream should have an earlier time.
///
/// Watermarks travel in order with the records. A task follows the least of its inputs', apart from
/// those that are idle or have ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Watermark {
    /// Nanoseconds since 1970.
    pub nanos: i64,
    /// Whether the stream has fallen silent, so that others need not wait for it.
    pub is_idle: bool,
}

impl Watermark {
    /// That of a stream which has promised nothing yet.
    pub const START: Self = Self { nanos: i64::MIN, is_idle: false };

    /// The watermark of several streams together, or `None` if there are none.
    pub fn least(all: impl Iterator<Item = Self>) -> Option<Self> {
        // Once all are idle, the result must not depend on which fell silent last.
        all.min_by_key(|it| (it.is_idle, if it.is_idle { !it.nanos } else { it.nanos }))
    }

    /// Moves to `next`, but never back in time. Returns whether that changed anything.
    pub(crate) fn advance(&mut self, next: Self) -> bool {
        let next = Self { nanos: next.nanos.max(self.nanos), ..next };
        std::mem::replace(self, next) != next
    }
}

impl Default for Watermark {
    fn default() -> Self {
        Self::START
    }
}

/// Keeps each watermark behind the records that came before it, in an operator that is seldom idle.
#[derive(Debug, Default)]
pub struct HeldWatermarks(VecDeque<(u64, Watermark)>);

impl HeldWatermarks {
    /// For [`Operator::watermark`](crate::Operator::watermark). `unfinished` spans the numbers of the
    /// operator's records, from the oldest that it has not emitted to the next that it will take.
    pub fn pass(
        &mut self,
        input: Watermark,
        unfinished: std::ops::Range<u64>,
    ) -> Option<Watermark> {
        if self.0.back().is_none_or(|(_, last)| *last != input) {
            self.0.pop_back_if(|(taken, _)| *taken == unfinished.end);
            self.0.push_back((unfinished.end, input));
        }
        let passed = self.0.partition_point(|(taken, _)| *taken <= unfinished.start);
        self.0.drain(..passed).next_back().map(|(_, watermark)| watermark)
    }
}
