//! Named places at which a test can inject a fault.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex};

use crate::lock;

type Action = Arc<dyn Fn() -> io::Result<()> + Send + Sync>;

/// The faults of one job. Clones share them, and other jobs are not affected.
///
/// The runtime's own points are `checkpoint.before_save`, `checkpoint.before_publish`,
/// `checkpoint.after_save`, `commit.after` and `commit.after_record`.
#[derive(Clone, Default)]
pub struct FailPoints(Arc<Mutex<HashMap<String, Action>>>);

impl FailPoints {
    pub(crate) fn check(&self, name: &str) -> io::Result<()> {
        let action = lock(&self.0).get(name).cloned();
        action.map_or(Ok(()), |action| action())
    }
}

#[cfg(feature = "testing")]
impl FailPoints {
    /// Runs `action` whenever the point is reached. Its error becomes the fault.
    pub fn on(&self, name: &str, action: impl Fn() -> io::Result<()> + Send + Sync + 'static) {
        lock(&self.0).insert(name.to_owned(), Arc::new(action));
    }

    /// Fails once, when the point is reached for the `nth` time from now, counting from 1.
    ///
    /// ```
    /// # use blobflow_runtime::{FailPoints, Job};
    /// let faults = FailPoints::default();
    /// faults.fail_nth("commit.after", 2);
    /// let job = Job::builder("state").fail_points(faults).build();
    /// ```
    pub fn fail_nth(&self, name: &str, nth: u64) {
        use std::sync::atomic::{AtomicU64, Ordering};
        let (visits, message) = (AtomicU64::new(1), format!("injected fault at {name}"));
        self.on(name, move || match visits.fetch_add(1, Ordering::Relaxed) == nth {
            true => Err(io::Error::other(message.clone())),
            false => Ok(()),
        });
    }
}

impl std::fmt::Debug for FailPoints {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_set().entries(lock(&self.0).keys()).finish()
    }
}
