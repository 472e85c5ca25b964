//! What timers, windows and joins each do for one key, on either kind of time.

use blobflow_runtime::State;

use crate::TimeError;

/// What a call may read and write besides its key's state.
pub(crate) struct Call<'a, U> {
    pub now: i64,
    pub input_ended: bool,
    pub out: &'a mut Vec<U>,
}

pub(crate) trait Logic<T, K>: Send + Sync + 'static {
    type State: State;
    /// The state that a checkpoint of version 3 or earlier holds beside a key's timers.
    type Whole: State;
    type Out: Send + 'static;

    /// Whether the end of input makes every deadline due. Otherwise they wait for the next run.
    const FIRES_AT_END: bool = true;

    /// Whether a later run on more input must find the deadlines passed that the end has made due.
    const CLOSES_AT_END: bool = true;

    fn on_record(&self, key: &K, state: &mut Option<Self::State>, record: T, call: Call<Self::Out>);

    fn deadline(state: &Self::State) -> Option<i64>;

    /// Handles the state's first deadline.
    fn on_deadline(&self, key: &K, state: &mut Option<Self::State>, call: Call<Self::Out>);

    /// How many deadlines may be handled before a record, if handling one can make another due.
    fn deadlines(_state: &Self::State) -> usize {
        usize::MAX
    }

    /// Whether a record whose time is behind the watermark can no longer count in full.
    fn is_late(&self, _time: i64, _watermark: i64) -> bool {
        true
    }

    /// The earliest time that later output can have.
    fn output_watermark(&self, watermark: i64) -> i64 {
        watermark
    }

    /// The spans that a later run must keep, or its state would give wrong results.
    fn spans(&self, _is_event_time: bool) -> Vec<i64> {
        Vec::new()
    }

    fn check(&self) -> Result<(), TimeError> {
        Ok(())
    }

    fn migrate(_state: Option<Self::Whole>, _timers: Vec<i64>) -> Option<Self::State> {
        None
    }
}
