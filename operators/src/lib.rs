//! Sources, routers, fetching and Apache Paimon BLOB sinks for blobflow.
//!
//! Everything here uses only the runtime's public API, as any user's operator would.

mod batch;

pub mod blob;

mod column;
pub use column::ColumnError;

pub mod export;

pub mod fetch;

pub mod inspect;

pub mod lookup;

pub mod mend;

pub mod router;

pub mod sink;

pub mod source;

pub mod storage;

pub mod table;

#[cfg(feature = "testing")]
pub mod testing;

mod writeback;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// No lock in this crate guards state that a panic could leave half changed.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
