//! The sink, which counts rows and drops them. `flink/Tally.java` does the same arithmetic.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use blobflow::prelude::*;

/// A hash of one row's fields, in their order.
pub struct Digest(u64);

/// A result, or a field of one.
pub trait Row: Send + 'static {
    /// Adds every field to the row's digest.
    fn add_to(&self, digest: &mut Digest);
}

impl Row for u64 {
    fn add_to(&self, digest: &mut Digest) {
        let mixed = (digest.0 ^ self).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        digest.0 = mixed ^ (mixed >> 32);
    }
}

impl Row for String {
    fn add_to(&self, digest: &mut Digest) {
        (self.len() as u64).add_to(digest);
        self.bytes().for_each(|byte| u64::from(byte).add_to(digest));
    }
}

/// The number of a run's rows, and the sum of their digests, which no order changes.
pub struct Tally {
    rows: AtomicU64,
    digest: Option<AtomicU64>,
}

impl Tally {
    /// Digests cost more than some queries, so only a run that `verifies` makes them.
    pub fn new(verifies: bool) -> Arc<Self> {
        Arc::new(Self { rows: AtomicU64::new(0), digest: verifies.then(AtomicU64::default) })
    }

    /// Ends a stream here.
    pub fn take<R: Row>(self: &Arc<Self>, rows: Stream<R>) {
        let tally = self.clone();
        rows.map_batches(move |rows| {
            tally.add(&rows);
            Ok(Vec::new())
        })
        .for_each(|()| {});
    }

    fn add(&self, rows: &[impl Row]) {
        self.rows.fetch_add(rows.len() as u64, Relaxed);
        let Some(sum) = &self.digest else { return };
        let digests = rows.iter().map(|row| {
            let mut digest = Digest(1);
            row.add_to(&mut digest);
            digest.0
        });
        sum.fetch_add(digests.fold(0, u64::wrapping_add), Relaxed);
    }

    /// How many rows have arrived.
    pub fn rows(&self) -> u64 {
        self.rows.load(Relaxed)
    }

    /// The sum of their digests, in a run that verifies.
    pub fn digest(&self) -> Option<u64> {
        self.digest.as_ref().map(|sum| sum.load(Relaxed))
    }
}
