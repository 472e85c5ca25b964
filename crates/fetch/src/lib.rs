//! Fetches the bytes behind rows of URLs, Paimon descriptors and users' own streams.
//!
//! A [`Fetcher`] holds what the whole process shares: limits, connections and the memory budget. Each
//! task feeds it through a [`RowQueue`], and a [`Transform`] can change each body on its way. A fetch
//! ends with the whole object or with a [`LinkError`], which a [`NullPolicy`] may turn into NULL. A
//! cancellation or a [`LocalFault`] never becomes NULL.
//!
//! ```
//! use std::time::Duration;
//! use arrow_array::RecordBatch;
//! use blobflow_fetch::{Fetch, Fetcher, SettingError};
//! use blobflow_runtime::Stream;
//!
//! fn with_pages(rows: Stream<RecordBatch>) -> Result<Stream<RecordBatch>, SettingError> {
//!     let fetcher = Fetcher::builder().timeout(Duration::from_secs(60)).build()?;
//!     let fetch = Fetch::new(fetcher).column("url", "page");
//!     Ok(rows.apply("fetch", move || fetch.operator()))
//! }
//! ```
//!
//! This is a part of `blobflow`. Only what that crate re-exports is stable.

mod backlog;
mod budget;
mod builder;
mod deny_list;
mod destination;
mod digest;
mod element;
mod error;
mod event;
mod fetched;
mod fetcher;
mod file;
mod guard;
mod health;
mod hosts;
mod http;
mod limits;
mod loops;
mod metrics;
mod objects;
mod open_file;
mod opener;
mod operator;
mod outage;
mod pace;
mod queue;
mod range;
mod row;
mod session;
mod settings;
mod shared;
mod spill;
mod stage;
mod stored;
mod stream;
mod target;
mod task;
#[cfg(feature = "testing")]
pub mod testing;
mod transform;
mod transform_pool;
mod watch;
mod workers;
mod working_memory;

#[cfg(test)]
mod tests;

pub use builder::FetcherBuilder;
pub use error::{FetchError, LinkError, LocalFault, NullPolicy, Reason};
pub use fetcher::Fetcher;
pub use opener::{ByteStream, Opener, StreamError};
pub use operator::Fetch;
pub use range::ByteRange;
pub use settings::SettingError;
pub use transform::{Rejection, Transform, TransformInput, Transformed};

pub use backlog::Backlog;
pub use element::{Body, Element, Failure};
pub use event::{Event, FetchedRow};
pub use fetched::{
    ColumnReader, Detail, Facts, FetchSettings, FetchedColumn, FetchedColumns, Guards, Record,
    RuleError,
};
pub use queue::{QueueSettings, Row, RowQueue};
pub use session::Session;
pub use spill::{OWN_FILE_SIZE, SPILL_HEADER};
pub use stage::{Content, Staged};
pub use stored::Transformer;
pub use target::Location;
pub use transform::{Call, ColumnTransform, Values, parse_column};
pub use working_memory::WorkingMemory;
