//! Takes rows, fetches their elements, and delivers each row once it is whole.
//!
//! `fetcher` handles one element. The files beside it handle rows.

mod element;
mod fetcher;
mod guards;
mod row;
mod row_queue;
mod workers;

pub use element::{Body, Element, Failure};
#[cfg(test)]
pub(crate) use fetcher::{Admitted, Outcome};
pub use fetcher::{Fetcher, FetcherBuilder, InputPlaces, Location, RepeatedBody, Session};
pub use guards::Guards;
pub(crate) use guards::ListKind;
pub use row::{Event, FetchedRow, QueueSettings};
pub use row_queue::{Row, RowQueue};
