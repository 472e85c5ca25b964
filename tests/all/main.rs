//! Fault injection and end-to-end tests, in one binary because each one is slow to link.

mod command;
mod faults;
mod partitions;
mod pypaimon;
mod recovery;
mod sink;
mod support;
