//! The fetch module.
