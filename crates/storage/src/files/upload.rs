//! Uploads files to a bucket while they are being written.
//!
//! A file is written as parts in the task's spill directory, so an open file takes no memory. A few
//! files at a time upload each part as soon as it is full. The others upload when they are closed.

use std::io;
use std::path::Path;
use std::time::Duration;

use blobflow_runtime::{CancellationToken, Cancelled, TaskContext};
use tempfile::TempPath;
use tokio::sync::{Semaphore, SemaphorePermit, mpsc, oneshot};
use tokio_util::task::TaskTracker;

use crate::requests::runtime::runtime;
use crate::{Bucket, Object, io_error, wait};

/// The writer blocks when this many parts are queued, so that a checkpoint never waits for a long
/// backlog.
const QUEUED_PARTS: usize = 2;
/// How long an ending task waits for its uploads to be aborted and its files deleted.
const CLEAN_UP_GRACE: Duration = Duration::from_secs(3);

/// Limits how many unfinished files upload at once in this process. Each holds two parts in memory.
static GROWING: Semaphore = Semaphore::const_new(8);
/// Limits the memory, in MiB, for uploads that start when their file is closed. Those never wait
/// for a writer, so their permits always come back.
static CLOSED: Semaphore = Semaphore::const_new(CLOSED_MIB as usize);
const CLOSED_MIB: u64 = 64;

/// Starts one task's uploads, and cleans up after them when the task ends.
#[derive(Clone, Debug)]
pub(crate) struct Uploader {
    bucket: Bucket,
    work: TaskTracker,
}

impl Uploader {
    /// Must be called within the task.
    pub(crate) fn new(bucket: Bucket, context: &TaskContext) -> Self {
        let (work, token) = (TaskTracker::new(), context.token().clone());
        let this = Self { bucket, work: work.clone() };
        work.close();
        // Run the clean-up as blocking work, which is the only kind that a cancelled task waits
        // for.
        let clean_up = move || {
            wait(&CancellationToken::new(), async {
                token.cancelled().await;
                tokio::time::timeout(CLEAN_UP_GRACE, work.wait()).await
            })
        };
        let _ = futures::FutureExt::now_or_never(context.blocking(clean_up));
        this
    }

    /// Takes ownership of the object at `url`, which is deleted unless it is kept.
    pub(crate) fn claim(&self, url: &Path) -> io::Result<Claim> {
        let url = url.to_string_lossy();
        let key =
            self.bucket.key_of(&url).ok_or_else(|| io::Error::other("it is in another bucket"))?;
        let (object, (keep, kept)) = (self.bucket.object(key), oneshot::channel());
        let (uploads, dropped) = (TaskTracker::new(), CancellationToken::new());
        let claim = Claim {
            object: object.clone(),
            keep,
            uploads: uploads.clone(),
            dropped: dropped.clone(),
        };
        let watch = async move {
            if kept.await.is_err() {
                dropped.cancel();
                uploads.close();
                uploads.wait().await;
                // If this fails, the object is only wasted space: nothing refers to it.
                let _ = object.operator().delete(&object.key).await;
            }
        };
        self.work.spawn_on(watch, runtime()?);
        Ok(claim)
    }
}

/// An object that no checkpoint names yet. Dropping this aborts its upload and deletes it.
#[derive(Debug)]
pub(crate) struct Claim {
    pub object: Object,
    keep: oneshot::Sender<()>,
    uploads: TaskTracker,
    dropped: CancellationToken,
}

impl Claim {
    pub(crate) fn keep(self) {
        let _ = self.keep.send(());
    }
}

/// A handle for waiting until a background upload has ended.
#[derive(Debug)]
pub(crate) struct Receipt(oneshot::Receiver<io::Result<()>>);

impl Receipt {
    pub(crate) async fn wait(&mut self) -> io::Result<()> {
        (&mut self.0).await.unwrap_or_else(|_| Err(io::Error::other("the upload has ended")))
    }
}

enum Order {
    Send(Vec<TempPath>),
    Complete,
}

/// The writer's side of one file. All methods block.
pub(crate) struct Upload {
    /// The part that is being filled.
    pub part: TempPath,
    /// The range of the file's bytes that `part` is for. Empty until the first
    /// [`Upload::next_part`].
    pub span: std::ops::Range<u64>,
    parts_filled: u32,
    waiting: Vec<TempPath>,
    sending: Option<Sending>,
    context: TaskContext,
}

impl Upload {
    pub(crate) fn new(context: &TaskContext) -> io::Result<Self> {
        Ok(Self {
            part: new_part(context)?,
            span: 0..0,
            parts_filled: 0,
            waiting: Vec::new(),
            sending: None,
            context: context.clone(),
        })
    }

    /// Queues the current part, which is full, for upload and starts the next.
    pub(crate) fn next_part(&mut self, claim: &Claim) -> io::Result<()> {
        let is_first = self.span.is_empty();
        self.parts_filled += u32::from(!is_first);
        let size = claim.object.bucket.part_sizes().of(self.parts_filled)?;
        self.span = self.span.end..self.span.end + size;
        if is_first {
            return Ok(());
        }
        self.waiting.push(std::mem::replace(&mut self.part, new_part(&self.context)?));
        if self.sending.is_none() {
            let Ok(permit) = GROWING.try_acquire() else { return Ok(()) };
            self.start(claim, permit)?;
        }
        let parts = Order::Send(std::mem::take(&mut self.waiting));
        self.sending.as_mut().map_or(Ok(()), |sending| sending.order(parts, &self.context))
    }

    /// Queues the last part and returns. The upload finishes in the background.
    pub(crate) fn close(mut self, claim: &Claim, size: u64) -> io::Result<Receipt> {
        if self.sending.is_none() {
            let two_parts = 2 * (self.span.end - self.span.start);
            let memory = size.min(two_parts).div_ceil(1 << 20).clamp(1, CLOSED_MIB) as u32;
            let permit = wait(self.context.token(), CLOSED.acquire_many(memory))?;
            self.start(claim, permit.map_err(io::Error::other)?)?;
        }
        let Self { part, mut waiting, sending, context, .. } = self;
        let mut sending = sending.ok_or_else(|| io::Error::other("its upload never started"))?;
        waiting.push(part);
        sending.order(Order::Send(waiting), &context)?;
        sending.order(Order::Complete, &context)?;
        Ok(sending.receipt)
    }

    fn start(&mut self, claim: &Claim, permit: SemaphorePermit<'static>) -> io::Result<()> {
        let ((orders, received), (report, receipt)) =
            (mpsc::channel(QUEUED_PARTS), oneshot::channel());
        let (object, dropped) = (claim.object.clone(), claim.dropped.clone());
        let work = async move {
            let _ = report.send(upload(&object, received, &dropped).await);
            drop(permit);
        };
        claim.uploads.spawn_on(work, runtime()?);
        self.sending = Some(Sending { orders, receipt: Receipt(receipt) });
        Ok(())
    }
}

struct Sending {
    orders: mpsc::Sender<Order>,
    receipt: Receipt,
}

impl Sending {
    fn order(&mut self, order: Order, context: &TaskContext) -> io::Result<()> {
        wait(context.token(), async {
            match self.orders.send(order).await {
                Ok(()) => Ok(()),
                Err(_) => self.receipt.wait().await,
            }
        })?
    }
}

fn new_part(context: &TaskContext) -> io::Result<TempPath> {
    Ok(tempfile::NamedTempFile::new_in(context.spill_dir())?.into_temp_path())
}

/// Uploads one part at a time. With concurrent parts, opendal keeps the sent ones in memory.
async fn upload(
    object: &Object,
    mut orders: mpsc::Receiver<Order>,
    dropped: &CancellationToken,
) -> io::Result<()> {
    let mut writer = object.operator().writer(&object.key).await.map_err(io_error)?;
    let sent = send(object, &mut writer, &mut orders, dropped).await;
    if sent.is_err() {
        // A store that is down must not delay the error by a second round of retries.
        let _ = tokio::time::timeout(CLEAN_UP_GRACE, writer.abort()).await;
    }
    sent
}

async fn send(
    object: &Object,
    writer: &mut opendal::Writer,
    orders: &mut mpsc::Receiver<Order>,
    dropped: &CancellationToken,
) -> io::Result<()> {
    let (cancelled, mut size) = (|| io::Error::other(Cancelled), 0);
    while let Order::Send(parts) = orders.recv().await.ok_or_else(cancelled)? {
        for part in parts {
            let bytes = tokio::fs::read(&part).await?;
            size += bytes.len() as u64;
            unless_dropped(writer.write(bytes), dropped).await?.map_err(io_error)?;
        }
    }
    let Err(error) = unless_dropped(writer.close(), dropped).await? else { return Ok(()) };
    // An earlier attempt may have completed the upload, with only its response lost.
    let found = unless_dropped(object.operator().stat(&object.key), dropped).await?;
    found.is_ok_and(|it| it.content_length() == size).then_some(()).ok_or(io_error(error))
}

/// Runs `request` unless the claim is dropped. A request in flight then gets a moment to finish: if
/// we abandoned it, the store could still create the object after our clean-up.
async fn unless_dropped<F: Future>(
    request: F,
    dropped: &CancellationToken,
) -> io::Result<F::Output> {
    let grace = async {
        dropped.cancelled().await;
        tokio::time::sleep(CLEAN_UP_GRACE / 3).await;
    };
    if dropped.is_cancelled() {
        return Err(io::Error::other(Cancelled));
    }
    tokio::select! {
        reply = request => Ok(reply),
        () = grace => Err(io::Error::other(Cancelled)),
    }
}
