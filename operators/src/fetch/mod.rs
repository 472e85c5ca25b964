//! Fetches the bytes behind URLs, Paimon descriptors and users' own streams.
//!
//! A [`Fetcher`] holds what the whole process shares: slots, connections and the memory budget.
//! A fetch ends with the whole object or with a [`LinkError`], which a [`NullPolicy`] may turn
//! into NULL. A cancellation or a [`LocalFault`] never becomes NULL.
//!
//! ```
//! use std::time::Duration;
//! use blobflow_operators::fetch::Fetcher;
//!
//! let fetcher = Fetcher::builder().host_concurrency(16).timeout(Duration::from_secs(60)).build()?;
//! # Ok::<(), blobflow_operators::fetch::SettingError>(())
//! ```

mod budget;
mod builder;
mod destination;
mod digest;
mod error;
mod fetcher;
mod file;
mod guard;
mod hosts;
mod http;
mod limits;
pub(crate) mod loops;
mod metrics;
mod objects;
mod opener;
mod operator;
mod outage;
mod pace;
pub(crate) mod rows;
mod rules;
mod session;
mod spill;
mod stage;
mod target;
mod watch;

#[cfg(test)]
mod tests;

pub use builder::{FetcherBuilder, SettingError};
pub use error::{FetchError, LinkError, LocalFault, NullPolicy, Reason};
pub use fetcher::Fetcher;
pub use opener::{ByteStream, Opener, StreamError};
pub use operator::Fetch;
pub use target::ByteRange;

pub(crate) use outage::Holding;
pub(crate) use session::{Admitted, Outcome, Session};
pub(crate) use spill::{OWN_FILE_SIZE, SPILL_HEADER};
pub(crate) use stage::{Content, Staged};
pub(crate) use target::Location;
