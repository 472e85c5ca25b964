//! The [`Fetcher`], and the fetch of one element from any kind of location. The result is a whole
//! body, a NULL, or an error that fails the task.

mod admitted;
mod builder;
mod file;
mod handle;
mod location;
mod objects;
mod session;
mod state;
mod stream;

pub(crate) use admitted::{Admitted, Outcome};
pub use builder::FetcherBuilder;
pub use handle::Fetcher;
pub use location::Location;
pub(crate) use location::taken_down;
pub use session::Session;
