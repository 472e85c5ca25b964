//! Fetches the bytes behind rows of URLs, Paimon descriptors and users' own streams.
//!
//! A [`Fetcher`] holds what the whole process shares: limits, connections and the memory budget. Each
//! task feeds it through a [`RowQueue`], and a [`Transform`] can change each body on its way. A fetch
//! ends with the whole object or with a [`LinkError`], which a [`NullPolicy`] may turn into NULL. A
//! cancellation or a [`LocalFault`] never becomes NULL.
//!
//! Each folder uses only those above it:
//!
//! | Folder | Job |
//! |---|---|
//! | `base` | Errors, the configuration, the rules for addresses, limits and threads |
//! | `hosts` | When a host may be asked, and whether it or the network is down |
//! | `staging` | Holding a body in memory or on disk until it is whole |
//! | `http` | From an HTTP URL to a whole body |
//! | `transform` | Running a transform on a staged body |
//! | `queue` | The fetcher, and the queue of rows that feeds it |
//! | `fetched` | How a BLOB column is filled, and what a dataset records of that |
//!
//! `setting` and `backlog` use none of them. The [`Fetch`] operator stands on all.
//!
//! This is a part of `blobflow`. Only what that crate re-exports is stable.

mod backlog;
mod base;
mod fetched;
mod hosts;
mod http;
mod operator;
mod queue;
#[doc(hidden)]
pub mod setting;
mod staging;
#[cfg(feature = "testing")]
pub mod testing;
mod transform;

#[cfg(test)]
mod tests;

pub use base::{
    ByteRange, ByteStream, FetchError, LinkError, LocalFault, NullPolicy, Opener, Reason,
    SettingError, StreamError,
};
pub use operator::{Fetch, FetchPlan, FetchTask};
pub use queue::{Fetcher, FetcherBuilder, RepeatedBody};
pub use transform::{BodyReader, Rejection, Transform, TransformInput, Transformed};

pub use self::http::ServedList;
pub use backlog::Backlog;
pub use base::split_urls;
pub use fetched::{
    ColumnReader, Detail, Facts, FetchSettings, FetchedColumn, FetchedColumns, Record, RuleError,
    Transformer, attachment,
};
pub use queue::{
    Body, Element, Event, Failure, FetchedRow, Guards, InputPlaces, Location, QueueSettings, Row,
    RowQueue, Session,
};
pub use staging::{Content, OWN_FILE_SIZE, SPILL_HEADER, Staged, Values};
pub use transform::{Call, ColumnTransform, WorkingMemory, parse_column};
