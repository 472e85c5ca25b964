//! The runtime as a program sees it, through its public API.

mod asynchronous;
mod barriers;
mod blocking;
mod branches;
mod changes;
mod conformance;
mod endings;
mod event_time;
mod failures;
mod graphs;
mod harness;
mod keyed_state;
mod observation;
mod polling;
mod recovery;
mod restarts;
mod savepoints;
mod seeded;
mod seeded_windows;
mod spill;
mod splits;
mod state;
mod store;
mod support;
mod timers;
mod watermarks;
