//! One element at a time, against real sockets and files.

mod cancellation;
mod certificates;
mod connections;
mod descriptor_limit;
mod media;
pub(super) mod names;
mod patience;
mod policy;
mod politeness;
mod proxy;
mod queue;
mod recovery;
mod responses;
mod schedule;
mod sources;
mod staging;
mod tls;
mod trust;
mod wholeness;

use std::io;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use blobflow_runtime::{TaskContext, TaskError};
use futures::FutureExt;
use futures::future::join_all;
use tempfile::TempDir;

use super::*;
use crate::queue::{Admitted, Outcome};
use crate::testing::{Behaviour, Exchange, Expected, FailPoints, Origin, hang_up};
use blobflow_blob::Descriptor;

const THRESHOLD: u64 = 64 << 10;
/// One size that stays in memory, and one that spills before a third of it has arrived.
const SIZES: [u64; 2] = [30_000, 400_000];

type Fetched = Result<Outcome<Vec<u8>>, TaskError>;

fn quick() -> FetcherBuilder {
    Fetcher::builder().no_proxy().backoff(Duration::from_millis(1)).spill_threshold(THRESHOLD)
}

fn scripted(
    handler: impl Fn(&mut Exchange<'_>) -> io::Result<()> + Send + Sync + 'static,
) -> (Origin, String) {
    let origin = Origin::scripted(handler).unwrap();
    let url = format!("http://{}/x", origin.address());
    (origin, url)
}

struct Rig {
    fetcher: Fetcher,
    session: Session,
    context: TaskContext,
    faults: FailPoints,
    _root: TempDir,
}

impl Rig {
    /// Both NULL policies are on.
    fn new(builder: FetcherBuilder) -> Self {
        Self::with_policy(builder, NullPolicy::new(true, true))
    }

    fn with_policy(builder: FetcherBuilder, policy: NullPolicy) -> Self {
        let (root, faults) = (TempDir::new().unwrap(), FailPoints::default());
        let context = TaskContext::for_test(root.path(), faults.clone());
        let fetcher = builder.build().unwrap();
        Self { session: fetcher.session(&context, policy), fetcher, context, faults, _root: root }
    }

    async fn admit(&self, url: &str) -> Admitted {
        self.session.admit(Location::Url(url.into())).await.unwrap()
    }

    async fn staged(&self, url: &str) -> Staged {
        match self.admit(url).await.stage().await.unwrap() {
            Outcome::Body(staged) => staged,
            Outcome::Null(error) => panic!("{url}: {error}"),
        }
    }

    async fn get(&self, url: &str) -> Fetched {
        self.fetch(Location::Url(url.into())).await
    }

    async fn part(&self, uri: &str, offset: u64, length: Option<u64>) -> Fetched {
        self.fetch(Location::Descriptor(Descriptor::new(uri, offset, length))).await
    }

    async fn fetch(&self, location: Location) -> Fetched {
        read_back(self.session.admit(location).await?).await
    }

    /// The outcome, and all that was sent.
    async fn direct(&self, url: &str) -> (Result<Outcome<u64>, TaskError>, Vec<u8>) {
        let (sender, mut receiver) = tokio::sync::mpsc::channel::<bytes::Bytes>(1);
        let receive = async {
            let mut bytes = Vec::new();
            while let Some(chunk) = receiver.recv().await {
                bytes.extend_from_slice(&chunk);
            }
            bytes
        };
        tokio::join!(self.admit(url).await.stream(sender), receive)
    }

    fn count(&self, name: &str) -> u64 {
        self.context.counter(&format!("fetch.{name}")).get()
    }

    fn spill_files(&self) -> usize {
        let entries = std::fs::read_dir(self.context.spill_dir()).unwrap();
        entries
            .filter(|e| e.as_ref().unwrap().file_name().to_string_lossy().starts_with("stage-"))
            .count()
    }

    #[track_caller]
    fn assert_clean(&self) {
        assert_eq!((self.spill_files(), self.fetcher.0.budget.used()), (0, 0));
    }
}

async fn read_back(admitted: Admitted) -> Fetched {
    let staged = match admitted.stage().await? {
        Outcome::Body(staged) => staged,
        Outcome::Null(error) => return Ok(Outcome::Null(error)),
    };
    let bytes = match staged.content() {
        Content::Memory(chunks) => chunks.concat(),
        Content::Spilled { path, crc } => {
            let bytes = std::fs::read(path).unwrap().split_off(SPILL_HEADER as usize);
            assert_eq!(crc, crc32fast::hash(&bytes));
            bytes
        }
    };
    assert_eq!(staged.len(), bytes.len() as u64);
    staged.release()?;
    Ok(Outcome::Body(bytes))
}

/// Describes an outcome without printing a body.
fn summary<T>(fetched: &Result<Outcome<T>, TaskError>) -> String {
    match fetched {
        Ok(Outcome::Body(_)) => "a body".into(),
        Ok(Outcome::Null(error)) => format!("NULL for {error}"),
        Err(error) => format!("{error:?}"),
    }
}

#[track_caller]
fn assert_body(fetched: Fetched, expected: &[u8]) {
    match &fetched {
        Ok(Outcome::Body(bytes)) => {
            assert!(bytes == expected, "got other bytes: {:.80}", String::from_utf8_lossy(bytes));
        }
        _ => panic!("wanted bytes, got {}", summary(&fetched)),
    }
}

#[track_caller]
fn assert_null<T>(fetched: Result<Outcome<T>, TaskError>, reason: Reason) -> String {
    match &fetched {
        Ok(Outcome::Null(error)) if error.reason() == reason => error.to_string(),
        _ => panic!("wanted NULL for {reason}, got {}", summary(&fetched)),
    }
}

#[track_caller]
fn assert_fatal<T>(fetched: Result<Outcome<T>, TaskError>) -> FetchError {
    match fetched {
        Err(TaskError::Failed(error)) => *error.downcast().unwrap(),
        other => panic!("wanted a failure, got {}", summary(&other)),
    }
}

#[track_caller]
fn assert_local<T>(fetched: Result<Outcome<T>, TaskError>, words: &str) {
    let error = assert_fatal(fetched);
    assert!(matches!(error, FetchError::Local { .. }), "{error}");
    assert!(error.to_string().contains(words), "{error}");
}

/// A port that refuses connections, and stays taken while the socket lives.
fn closed_port() -> (socket2::Socket, std::net::SocketAddr) {
    let socket = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None).unwrap();
    socket.bind(&std::net::SocketAddr::from(([127, 0, 0, 1], 0)).into()).unwrap();
    let address = socket.local_addr().unwrap().as_socket().unwrap();
    (socket, address)
}

/// Lets other tasks run until `holds`, for a state that has no event of its own.
async fn until(holds: impl Fn() -> bool) {
    while !holds() {
        tokio::task::yield_now().await;
    }
}
