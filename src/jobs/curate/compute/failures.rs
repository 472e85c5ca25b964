//! Holds rows' failures back until it is clear that the function works.

use blobflow_columns::secrets::without_secrets;

use super::store::Outcome;
use crate::jobs::error::Error;

/// A job stops once this many rows have failed with too few good ones among them.
const HOPELESS: u64 = 256;
/// At its end this many do, if none was good.
const SUSPICIOUS: u64 = 8;
const LONGEST_REASON: usize = 500;

pub(super) struct Failures {
    max_ratio: f64,
    held: Vec<Outcome>,
    /// The good rows since the first that is held.
    good: u64,
    has_succeeded: bool,
}

/// The text for an error column, from what a function said.
pub(super) fn reason_of(message: &str) -> String {
    let line = without_secrets(message).replace(['\n', '\r'], " ");
    format!("function: {line:.LONGEST_REASON$}")
}

impl Failures {
    pub fn new(max_ratio: f64) -> Self {
        Self { max_ratio, held: Vec::new(), good: 0, has_succeeded: false }
    }

    pub fn emptied(&self) -> Self {
        Self::new(self.max_ratio)
    }

    /// Gives the failures that these good rows have shown to be the fault of their rows.
    pub fn after_success(&mut self, rows: usize) -> Vec<Outcome> {
        (self.good, self.has_succeeded) = (self.good + rows as u64, true);
        let failed = self.held.len() as f64;
        if failed > self.max_ratio * (failed + self.good as f64) {
            return Vec::new();
        }
        self.good = 0;
        std::mem::take(&mut self.held)
    }

    /// Takes the failure of one row, and gives it back if there is no guard.
    pub fn hold(&mut self, failure: Outcome) -> Result<Option<Outcome>, Error> {
        if self.max_ratio >= 1.0 {
            return Ok(Some(failure));
        }
        self.held.push(failure);
        if self.held.len() as u64 >= HOPELESS { Err(self.verdict()) } else { Ok(None) }
    }

    /// Gives the rest at the end of the job. `is_proven` if the function has worked in an earlier run.
    pub fn finish(&mut self, is_proven: bool) -> Result<Vec<Outcome>, Error> {
        let least = if is_proven { SUSPICIOUS } else { 1 };
        let is_mostly = self.held.len() as u64 >= least && !self.has_succeeded;
        if is_mostly { Err(self.verdict()) } else { Ok(std::mem::take(&mut self.held)) }
    }

    fn verdict(&mut self) -> Error {
        let (failed, first) = (self.held.len() as u64, self.held.drain(..).next());
        let reason = first.and_then(|it| it.values.err()).unwrap_or_default();
        let reason = reason.strip_prefix("function: ").unwrap_or(&reason).to_owned();
        Error::MostlyFailing { failed, rows: failed + self.good, reason }
    }
}
