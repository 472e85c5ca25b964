//! A loopback HTTP server on threads of its own.

use std::io::{self, BufReader};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::ops::Range;
use std::sync::{Arc, Weak};
use std::thread;
use std::time::Duration;

use super::behaviour::{self, Behaviour};
use super::body;
use super::exchange::Exchange;
use super::record::Traffic;

type Handler = dyn Fn(&mut Exchange<'_>) -> io::Result<()> + Send + Sync;

/// A server that misbehaves as each URL asks. It needs no async runtime, and stops on drop.
///
/// ```
/// use blobflow_fetch::testing::{Behaviour, Origin};
///
/// let origin = Origin::start()?;
/// let url = origin.url(Behaviour::CutOnce, 5000, "a.jpg");
/// assert!(url.ends_with("/cut-once/5000/a.jpg"));
/// let what_a_table_should_hold = Origin::body("a.jpg", 5000);
/// # Ok::<(), std::io::Error>(())
/// ```
pub struct Origin {
    address: SocketAddr,
    record: Arc<Traffic>,
}

impl Origin {
    /// Listens on a free port of 127.0.0.1.
    pub fn start() -> io::Result<Self> {
        Self::scripted(behaviour::serve)
    }

    pub(crate) fn scripted(
        handler: impl Fn(&mut Exchange<'_>) -> io::Result<()> + Send + Sync + 'static,
    ) -> io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        socket2::SockRef::from(&listener).listen(4096)?;
        let origin = Self { address: listener.local_addr()?, record: Arc::default() };
        origin.hold();
        let (record, handler) = (origin.record.clone(), Arc::new(handler));
        thread::Builder::new().spawn(move || accept(&listener, &record, handler))?;
        Ok(origin)
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// The URL at which `behaviour` serves [`Origin::body`] of this name and size.
    pub fn url(&self, behaviour: Behaviour, size: u64, name: &str) -> String {
        format!("http://{}/{}/{size}/{name}", self.address, behaviour.name())
    }

    /// The object of this name and size.
    pub fn body(name: &str, size: u64) -> Vec<u8> {
        body::slice(name, 0..size)
    }

    /// Part of an object, to check one that is too large for memory.
    pub fn body_range(name: &str, range: Range<u64>) -> Vec<u8> {
        body::slice(name, range)
    }

    /// All requests so far.
    pub fn requests(&self) -> u64 {
        self.record.state().requests
    }

    /// The requests so far for one of its URLs.
    pub fn requests_for(&self, url: &str) -> u64 {
        let path = url.strip_prefix(&format!("http://{}", self.address)).unwrap_or(url);
        self.record.state().by_path.get(path).copied().unwrap_or(0)
    }

    /// The bytes of all bodies so far.
    pub fn body_bytes(&self) -> u64 {
        self.record.state().body_bytes
    }

    /// The connections accepted so far.
    pub fn connections(&self) -> u64 {
        self.record.state().connections
    }

    /// Resolves once a response has stalled.
    pub async fn stalled(&self) {
        self.record.until(|state| state.stalled).await;
    }

    /// Resolves once there have been `count` requests.
    pub async fn requested(&self, count: u64) {
        self.record.until(|state| state.requests >= count).await;
    }

    /// Blocks until a response has stalled. Returns false if `limit` passes first.
    #[must_use]
    pub fn wait_stalled(&self, limit: Duration) -> bool {
        self.record.wait(limit, |state| state.stalled)
    }

    /// Blocks until there have been `count` requests. Returns false if `limit` passes first.
    #[must_use]
    pub fn wait_requested(&self, count: u64, limit: Duration) -> bool {
        self.record.wait(limit, |state| state.requests >= count)
    }

    /// Lets stalled responses go on, and later ones pass without stalling.
    pub fn release(&self) {
        self.record.change(|state| (state.held, state.releases) = (false, state.releases + 1));
    }

    /// Makes responses stall again, and forgets the earlier stalls.
    pub fn hold(&self) {
        self.record.change(|state| (state.held, state.stalled) = (true, false));
    }
}

impl Drop for Origin {
    fn drop(&mut self) {
        let sockets = self.record.change(|state| {
            state.stopped = true;
            std::mem::take(&mut state.sockets)
        });
        for socket in sockets.iter().filter_map(Weak::upgrade) {
            let _ = socket.shutdown(Shutdown::Both);
        }
        self.release();
        // Wakes the thread that accepts.
        let _ = TcpStream::connect(self.address);
    }
}

impl std::fmt::Debug for Origin {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Origin").field(&self.address).finish()
    }
}

fn accept(listener: &TcpListener, record: &Arc<Traffic>, handler: Arc<Handler>) {
    loop {
        let accepted = listener.accept();
        let mut state = record.state();
        if state.stopped {
            return;
        }
        let Ok((socket, _)) = accepted else { continue };
        let socket = Arc::new(socket);
        state.connections += 1;
        state.sockets.retain(|socket| socket.strong_count() > 0);
        state.sockets.push(Arc::downgrade(&socket));
        drop(state);
        let (record, handler) = (record.clone(), handler.clone());
        // Without a thread the socket closes, which a client takes as any broken connection.
        let _ = thread::Builder::new().spawn(move || {
            let _ = socket.set_nodelay(true);
            let mut input = BufReader::new(&*socket);
            while Exchange::read(&mut input, &socket, &record)
                .is_some_and(|mut exchange| handler(&mut exchange).is_ok())
            {}
        });
    }
}
