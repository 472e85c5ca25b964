//! Fault injection and end-to-end tests, in one binary because each one is slow to link.

mod sink;
mod support;
