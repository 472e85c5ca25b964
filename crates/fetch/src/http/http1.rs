//! An HTTP/1 connection that is driven by the fetch that uses it.
//!
//! hyper expects the connection and the response to live in two tasks, which wake each other
//! several times in an exchange. Here they are polled in turn, and only the socket wakes the task.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::AcqRel};
use std::task::{Context, Poll, Wake, Waker};

use bytes::Bytes;
use futures::FutureExt;
use futures::task::AtomicWaker;
use http_body_util::Empty;
use hyper::client::conn::http1::{Builder, Connection, SendRequest};

/// The size limit of a response's status line and headers, the same as in browsers.
pub(super) const LARGEST_HEAD: usize = 256 << 10;
pub(super) type NoBody = Empty<Bytes>;

pub(super) trait Socket: hyper::rt::Read + hyper::rt::Write + Send + Unpin {}

impl<T: hyper::rt::Read + hyper::rt::Write + Send + Unpin> Socket for T {}

/// hyper's read buffer starts at 8 KiB, and grows to this size while reads fill it. Its
/// allocation may reach twice that.
const READ_BUFFER: usize = 256 << 10;
/// The read buffer's limit while many connections are open.
pub(super) const SMALL_READ_BUFFER: usize = 16 << 10;
const MOST_HEADERS: usize = 2000;
/// A connection that still wakes itself after this many polls lets other tasks run.
const MOST_ROUNDS: usize = 4;

type Driver = Connection<Box<dyn Socket>, NoBody>;

/// How much memory a connection may take.
#[derive(Clone, Copy)]
pub(super) struct Room {
    /// Allow very large response headers. This slows every response, so it is off at first.
    pub for_large_heads: bool,
    /// Use a small read buffer, because many connections are open.
    pub is_scarce: bool,
}

pub(super) struct Http1 {
    pub sender: SendRequest<NoBody>,
    pub takes_large_heads: bool,
    driver: Option<Driver>,
    relay: Arc<Relay>,
    /// Wakes `relay`.
    waker: Waker,
}

/// Passes a wake-up on to the task only if the task waits for this connection.
#[derive(Default)]
struct Relay {
    was_woken: AtomicBool,
    waiting: AtomicWaker,
}

impl Wake for Relay {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if !self.was_woken.swap(true, AcqRel) {
            self.waiting.wake();
        }
    }
}

impl Http1 {
    pub async fn over(socket: Box<dyn Socket>, room: Room) -> hyper::Result<Box<Self>> {
        let mut settings = Builder::new();
        settings
            .title_case_headers(true)
            .allow_obsolete_multiline_headers_in_responses(true)
            .allow_spaces_after_header_name_in_responses(true)
            .ignore_invalid_headers_in_responses(true)
            .max_buf_size(if room.is_scarce { SMALL_READ_BUFFER } else { READ_BUFFER });
        if room.for_large_heads {
            settings.max_headers(MOST_HEADERS).max_buf_size(LARGEST_HEAD);
        }
        let ((sender, driver), relay) =
            (settings.handshake(socket).await?, Arc::<Relay>::default());
        let waker = relay.clone().into();
        let takes_large_heads = room.for_large_heads;
        Ok(Box::new(Self { sender, takes_large_heads, driver: Some(driver), relay, waker }))
    }

    /// Replaces the read buffer with a small one, if no response is in progress. hyper would keep
    /// the grown buffer while the connection is idle. Returns `None` if the connection cannot be
    /// reused.
    pub fn shrunk(mut self: Box<Self>) -> Option<Box<Self>> {
        match self.is_usable().now_or_never() {
            None => Some(self),
            Some(false) => None,
            Some(true) => {
                let parts = self.driver?.into_parts();
                let socket = parts.read_buf.is_empty().then_some(parts.io)?;
                let room = Room { for_large_heads: self.takes_large_heads, is_scarce: true };
                // HTTP/1 has no handshake on the wire, so this does not wait.
                Self::over(socket, room).now_or_never()?.ok()
            }
        }
    }

    /// Polls `work`, which waits for something that this connection delivers.
    pub fn poll_with<T>(
        &mut self,
        task: &mut Context,
        mut work: impl FnMut(&mut SendRequest<NoBody>, &mut Context) -> Poll<T>,
    ) -> Poll<T> {
        let relayed = &mut Context::from_waker(&self.waker);
        for _ in 0..MOST_ROUNDS {
            self.relay.waiting.take();
            self.relay.was_woken.swap(false, AcqRel);
            // The driver's error can be ignored: `work` sees it too, once the driver is dropped.
            self.driver.take_if(|driver| Pin::new(driver).poll(relayed).is_ready());
            if let Poll::Ready(value) = work(&mut self.sender, relayed) {
                return Poll::Ready(value);
            }
            self.relay.waiting.register(task.waker());
            if !self.relay.was_woken.swap(false, AcqRel) {
                return Poll::Pending;
            }
        }
        task.waker().wake_by_ref();
        Poll::Pending
    }

    pub async fn drive<T>(&mut self, work: impl Future<Output = T>) -> T {
        let mut work = pin!(work);
        poll_fn(|task| self.poll_with(task, |_, context| work.as_mut().poll(context))).await
    }

    /// False if the server has closed it, or its last body could not be read to the end.
    pub async fn is_usable(&mut self) -> bool {
        let ready = poll_fn(|task| self.poll_with(task, SendRequest::poll_ready));
        ready.await.is_ok() && self.driver.is_some()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

    use http_body_util::BodyExt;
    use hyper_util::rt::TokioIo;
    use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};

    use super::*;

    const BODY: usize = 1 << 20;

    /// A pipe, not a socket, so that the test decides how much has arrived at each read.
    async fn connected() -> (Box<Http1>, DuplexStream) {
        let (client, server) = tokio::io::duplex(2 * BODY);
        let room = Room { for_large_heads: false, is_scarce: false };
        let mut connection = Http1::over(Box::new(TokioIo::new(client)), room).await.unwrap();
        assert!(connection.is_usable().await);
        (connection, server)
    }

    /// The size of each chunk of a body that has all arrived.
    async fn exchange(connection: &mut Http1, server: &mut DuplexStream) -> Vec<usize> {
        assert!(connection.is_usable().await);
        let answer = connection.sender.send_request(http::Request::default());
        let serve = async {
            assert!(server.read(&mut [0; 1024]).await.unwrap() > 0);
            let head = format!("HTTP/1.1 200 OK\r\nContent-Length: {BODY}\r\n\r\n");
            server.write_all(&[head.into_bytes(), vec![0; BODY]].concat()).await.unwrap();
        };
        let mut body = tokio::join!(connection.drive(answer), serve).0.unwrap().into_body();
        let mut sizes = Vec::new();
        while let Some(frame) = connection.drive(body.frame()).await {
            sizes.push(frame.unwrap().into_data().unwrap().len());
        }
        assert_eq!(sizes.iter().sum::<usize>(), BODY);
        sizes
    }

    #[tokio::test]
    async fn a_shrunk_connection_goes_on_with_a_small_buffer() {
        let (mut connection, mut server) = connected().await;
        exchange(&mut connection, &mut server).await;
        assert!(exchange(&mut connection, &mut server).await[0] > SMALL_READ_BUFFER);
        let mut connection = connection.shrunk().unwrap();
        let sizes = exchange(&mut connection, &mut server).await;
        assert!(sizes[0] <= 8 << 10, "{sizes:?}");
        assert!(sizes.iter().all(|&it| it <= 2 * SMALL_READ_BUFFER), "{sizes:?}");
    }

    #[tokio::test]
    async fn a_shrunk_connection_notices_a_close_or_stray_bytes() {
        for stray in [&b""[..], b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n"] {
            let (mut connection, mut server) = connected().await;
            exchange(&mut connection, &mut server).await;
            let mut connection = connection.shrunk().unwrap();
            server.write_all(stray).await.unwrap();
            let _still_open = (!stray.is_empty()).then_some(server);
            assert!(!connection.is_usable().await);
        }
    }

    #[tokio::test]
    async fn only_the_socket_wakes_the_task() {
        #[derive(Default)]
        struct Wakes(AtomicUsize);
        impl Wake for Wakes {
            fn wake(self: Arc<Self>) {
                self.0.fetch_add(1, SeqCst);
            }
        }
        let ((mut connection, mut server), wakes) = (connected().await, Arc::<Wakes>::default());
        let (waker, answer) =
            (wakes.clone().into(), connection.sender.send_request(<_>::default()));
        let mut answer = pin!(connection.drive(answer));
        assert!(answer.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
        assert_eq!(wakes.0.load(SeqCst), 0);
        server.write_all(b"HTTP/1.1 204 No Content\r\n\r\n").await.unwrap();
        assert!(answer.poll(&mut Context::from_waker(&waker)).is_ready());
        assert_eq!(wakes.0.load(SeqCst), 1);
    }
}
