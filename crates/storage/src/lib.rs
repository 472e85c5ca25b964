//! Folders and buckets, for tables, job state, lists and the objects that lists name.
//!
//! [`Storage`] holds the endpoint and the credentials, and gives an [`Object`] for a URL. An
//! [`OutputFile`] is a local file or an upload, which is deleted unless a checkpoint keeps it.
//! A [`Draft`] is one that grows across checkpoints, until a [`Folder`] gives it its name.
//!
//! ```
//! use blobflow_storage::Storage;
//!
//! let storage = Storage::default().option("endpoint", "http://127.0.0.1:9000");
//! let state = storage.state_dir("s3://lake/jobs/crawl")?;
//! assert_eq!(state.path(), "s3://lake/jobs/crawl");
//! # Ok::<(), blobflow_storage::StorageError>(())
//! ```
//!
//! `s3://` is built in. The cargo features `oss`, `gcs` and `azure` add `oss://`, `gs://` and
//! `azblob://`, which are untested.
//!
//! Each folder uses only those before it: `requests`, `buckets`, `files`.
//!
//! This is a part of `blobflow`. Only what that crate re-exports is stable.

mod buckets;
mod files;
mod requests;
#[doc(hidden)]
pub mod setting;

pub use buckets::bucket::{Bucket, Object, rejects_the_condition};
pub use buckets::config::SCHEMES;
pub use buckets::open_uploads::OpenUpload;
pub use buckets::service::Service;
pub use buckets::storage::{Storage, StorageError, as_url, split};
pub use files::draft::{Draft, DraftReader, DraftWriter};
pub use files::folder::{Folder, WholeFile};
pub use files::output::{OutputError, OutputFile, Outputs, Unsealed, write_all_vectored};
pub use files::ranges::{Merged, RangeReader, merge};
pub use files::writeback;
pub use requests::credentials::{KeyIssuer, Keys};
pub use requests::error::{describe, io_error};
pub use requests::runtime::wait;
