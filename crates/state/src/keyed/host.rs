//! What keyed state needs from the task that has it.

use std::io;
use std::path::Path;
use std::sync::{Arc, mpsc};

use async_trait::async_trait;

use crate::{Error, StateBackend, StateFile};

/// The task in which a [`KeyedMap`](crate::KeyedMap) lives.
#[async_trait]
pub trait Host: Send + Sync {
    /// The task's index, and how many tasks its node has.
    fn task(&self) -> (usize, usize);

    /// A folder that goes when the task ends.
    fn spill_dir(&self) -> &Path;

    /// Where keys go when memory is full.
    fn backend(&self) -> Option<Arc<dyn StateBackend>>;

    /// Whether the next checkpoint may name the files of the restored one.
    fn keeps_files(&self) -> bool;

    /// The checked bytes of a file of the restored checkpoint.
    async fn read(&self, file: &StateFile) -> Result<Vec<u8>, Error>;

    /// Runs `work` on a thread that may block.
    async fn run(&self, work: Box<dyn FnOnce() + Send>) -> Result<(), Error>;
}

impl dyn Host {
    pub(crate) async fn blocking<R: Send + 'static>(
        &self,
        work: impl FnOnce() -> io::Result<R> + Send + 'static,
    ) -> Result<R, Error> {
        let (sender, result) = mpsc::sync_channel(1);
        self.run(Box::new(move || drop(sender.send(work())))).await?;
        result.try_recv().map_err(|error| Error::Host(error.into()))?.map_err(Error::Spill)
    }
}
