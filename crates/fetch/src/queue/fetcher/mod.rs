//! The [`Fetcher`], and the fetch of one element from any kind of location. The result is a whole
//! body, a NULL, or an error that fails the task.

mod admitted;
mod builder;
mod file;
mod handle;
mod inputs;
mod location;
mod objects;
mod repeats;
mod session;
mod state;
mod stream;

pub(crate) use admitted::{Admitted, Outcome};
pub use builder::FetcherBuilder;
pub use handle::Fetcher;
pub use inputs::InputPlaces;
pub use location::Location;
pub(crate) use location::taken_down;
pub use repeats::RepeatedBody;
pub use session::Session;
