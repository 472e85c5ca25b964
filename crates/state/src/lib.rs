//! How blobflow encodes state, and keeps it for each key.
//!
//! It knows nothing of jobs: the runtime lends it a [`Host`], and exports what users need of it.

pub mod encoding;
mod hash;
mod keyed;

pub use encoding::State;
pub use encoding::versioned::{Migrate, Versioned};
pub use hash::task_for_key;
pub use keyed::disk::{SortedStore, StateBackend};
pub use keyed::host::Host;
pub use keyed::log::{Log, StateFile};
pub use keyed::{Deadline, KeyedMap, LoadedKey};

/// Why state cannot be kept or restored. The runtime words it for users.
#[derive(Debug)]
pub enum Error {
    /// A value does not fit its type.
    Encoding(String),
    /// A value of the named type could not be read back.
    Unrestorable(&'static str, String),
    /// The spill directory failed.
    Spill(std::io::Error),
    /// An error of the [`Host`].
    Host(Box<dyn std::error::Error + Send + Sync>),
}
