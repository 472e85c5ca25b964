//! State whose type can change from one run to the next.

use std::any::type_name;
use std::cell::Cell;
use std::cmp::Ordering;
use std::ops::{Deref, DerefMut};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};
use serde_bytes::ByteBuf;

use super::{State, decode, encode};

/// Starts each stored [`Versioned`] value, to tell it from state that was saved with no version.
const TAG: [u8; 8] = *b"\xffversion";

// Serde passes no context to `deserialize`, and postcard drops the text of its errors.
thread_local! {
    /// Set while state with no version is read: whether a [`Versioned`] has migrated any of it.
    static UNTAGGED: Cell<Option<bool>> = const { Cell::new(None) };
    /// Set by each migration, so that keyed state knows to save its values anew.
    pub(crate) static HAS_MIGRATED: Cell<bool> = const { Cell::new(false) };
    /// Why the last [`Versioned`] value could not be read or written.
    pub(super) static PROBLEM: Cell<Option<String>> = const { Cell::new(None) };
}

/// A state type that replaces an earlier one. Keep it in a [`Versioned`].
pub trait Migrate: State {
    /// The type's version. It must be above that of [`Migrate::Previous`].
    const VERSION: u32;
    /// What the job saved before: a `Versioned<_>`, or for the first version any [`State`].
    ///
    /// The first migration reads bytes that carry no version, so it can check only that they decode
    /// with none left over. Name exactly the type that was saved.
    type Previous: State;

    /// Converts a saved value when the job restores it.
    fn migrate(previous: Self::Previous) -> Self;
}

/// State that is saved with its version, and migrated from any earlier one when it is restored.
///
/// It can stand wherever a [`State`] or a part of one can, and dereferences to its value.
///
/// ```
/// use blobflow_runtime::{Migrate, Stream, Versioned};
///
/// #[derive(Default, serde::Serialize, serde::Deserialize)]
/// struct Visits { count: u64, last: Option<String> }
///
/// impl Migrate for Visits {
///     const VERSION: u32 = 1;
///     type Previous = u64;
///
///     fn migrate(count: u64) -> Self {
///         Self { count, last: None }
///     }
/// }
///
/// fn count(urls: Stream<String>) -> Stream<(usize, Versioned<Visits>)> {
///     urls.key_by(4, String::len).fold("visits", |visits: &mut Versioned<Visits>, url| {
///         visits.count += 1;
///         visits.last = Some(url);
///     })
/// }
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Versioned<T>(pub T);

impl<T> Deref for Versioned<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T> DerefMut for Versioned<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0
    }
}

fn noted(problem: String) -> String {
    PROBLEM.set(Some(problem.clone()));
    problem
}

impl<T: Migrate> Serialize for Versioned<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        // The value keeps its shape to itself, so that a migration leaves the outer shape as it is.
        let value = encode(&self.0).map_err(|problem| ser::Error::custom(noted(problem)))?;
        (TAG, T::VERSION, value).serialize(serializer)
    }
}

impl<'de, T: Migrate> Deserialize<'de> for Versioned<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if UNTAGGED.get().is_some() {
            UNTAGGED.set(Some(true));
            HAS_MIGRATED.set(true);
            return T::Previous::deserialize(deserializer).map(T::migrate).map(Self);
        }
        let stored @ (tag, version, value) = &<([u8; 8], u32, ByteBuf)>::deserialize(deserializer)?;
        HAS_MIGRATED.set(HAS_MIGRATED.get() || *version < T::VERSION);
        let value = match version.cmp(&T::VERSION) {
            _ if *tag != TAG => Err("the saved value has no version".to_owned()),
            Ordering::Equal => decode(value, true),
            // The previous type reads the tag again, and goes further back if it must.
            Ordering::Less => encode(stored).and_then(|it| decode(&it, true)).map(T::migrate),
            Ordering::Greater => Err(format!("it is saved in the later version {version}")),
        };
        let explained = |problem| noted(format!("`{}`: {problem}", type_name::<T>()));
        value.map(Self).map_err(|problem| de::Error::custom(explained(problem)))
    }
}

/// Reads a value that was saved before the [`Versioned`] parts of `T` had versions.
pub(super) fn read_untagged<T: State>(bytes: &[u8]) -> Option<T> {
    /// Ends the mode even if a migration panics.
    struct Reset;
    impl Drop for Reset {
        fn drop(&mut self) {
            UNTAGGED.set(None);
        }
    }

    if bytes.windows(TAG.len()).any(|window| window == TAG) {
        return None;
    }
    let _reset = Reset;
    UNTAGGED.set(Some(false));
    let (value, rest) = postcard::take_from_bytes(bytes).ok()?;
    (rest.is_empty() && UNTAGGED.get() == Some(true)).then_some(value)
}
