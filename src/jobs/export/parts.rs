//! Splits an export into parts, such as one for training and one for validation.

use std::fmt;
use std::ops::Range;
use std::str::FromStr;

use blobflow_shards::ExportError;

/// The names and weights of an export's parts, for [`Export::split`](super::Export::split).
///
/// A hash of each row's primary key, or else of its URL, decides its part. So a row keeps its part when
/// the dataset grows or is built again, and the parts have their weights only roughly.
///
/// ```
/// use blobflow::export::Parts;
///
/// let parts = "train=98,val=2".parse::<Parts>()?.by("album");
/// assert_eq!(parts.to_string(), "train=98,val=2 by album");
/// # Ok::<(), blobflow::export::ExportError>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Parts {
    weights: Vec<(String, f64)>,
    pub(super) by: Option<String>,
}

/// Each part has a source and a sink of its own.
const MOST_PARTS: usize = 32;

impl Parts {
    /// Hashes this column, so that rows with the same value share a part. A row with NULL goes by itself.
    pub fn by(mut self, column: impl Into<String>) -> Self {
        self.by = Some(column.into());
        self
    }

    /// Each part's name, and its fractions of all hashes.
    pub(super) fn ranges(&self) -> impl Iterator<Item = (&String, Range<f64>)> {
        let (total, mut sum) = (self.weights.iter().map(|it| it.1).sum::<f64>(), 0.0);
        self.weights.iter().map(move |(name, weight)| {
            let start = sum / total;
            sum += weight;
            (name, start..sum / total)
        })
    }
}

impl FromStr for Parts {
    type Err = ExportError;

    fn from_str(text: &str) -> Result<Self, ExportError> {
        let refuse = |problem: String| {
            ExportError::Refused(format!("{problem}; write the parts as in train=98,val=2"))
        };
        let mut weights = Vec::<(String, f64)>::new();
        for part in text.split(',') {
            let (name, weight) =
                part.split_once('=').ok_or_else(|| refuse(format!("{part:?} has no weight")))?;
            let (name, weight) = (name.trim(), weight.trim().trim_end_matches('%').parse().ok());
            let is_plain = |it: char| it.is_ascii_alphanumeric() || "-_".contains(it);
            if !name.starts_with(char::is_alphanumeric)
                || !name.chars().all(is_plain)
                || name.len() > 48
            {
                return Err(refuse(format!(
                    "the name {name:?} must be up to 48 of a-z, 0-9, - and _"
                )));
            }
            if weights.iter().any(|it| it.0.eq_ignore_ascii_case(name)) {
                return Err(refuse(format!("{name} is named twice")));
            }
            let weight = weight.filter(|it: &f64| *it > 0.0 && *it < 1e18);
            weights.push((
                name.into(),
                weight.ok_or_else(|| refuse(format!("{name} needs a weight above 0")))?,
            ));
        }
        match weights.len() {
            2..=MOST_PARTS => Ok(Self { weights, by: None }),
            _ => Err(refuse(format!("a split has 2 to {MOST_PARTS} parts"))),
        }
    }
}

impl fmt::Display for Parts {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts: Vec<_> =
            self.weights.iter().map(|(name, weight)| format!("{name}={weight}")).collect();
        write!(out, "{}", parts.join(","))?;
        self.by.iter().try_for_each(|column| write!(out, " by {column}"))
    }
}
