//! The runtime as a program sees it, through its public API.

mod asynchronous;
mod barriers;
mod blocking;
mod branches;
mod changes;
mod conformance;
mod endings;
mod failures;
mod graphs;
mod harness;
mod observation;
mod polling;
mod recovery;
mod restarts;
mod seeded;
mod spill;
mod splits;
mod state;
mod store;
mod support;
mod timers;
