//! The blob module.
