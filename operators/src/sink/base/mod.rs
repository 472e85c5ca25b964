//! The sink's settings and errors, and the handles that they hold.

pub(super) mod error;
pub(super) mod overlay;
pub(super) mod retention;
pub(super) mod settings;
