//! The two event loops on which the sink's HTTP fetches run.
//!
//! In one runtime over all cores, whichever thread is idle polls the sockets and wakes the others,
//! which costs more than a small object's fetch. So each loop has half of the cores and a poller of
//! its own, and a host's connections stay in one. They live as long as the process, since a kept
//! connection must outlive the job that opened it.

use std::io;
use std::sync::LazyLock;

use tokio::runtime::{Builder, Handle, Runtime};
use xxhash_rust::xxh3::xxh3_64;

use super::error::LocalFault;
use super::rows::{Element, Origin};
use super::target::Location;

pub(crate) type Loops = [&'static Handle; 2];

/// Starts them at the first call.
pub(crate) fn shared() -> Result<Loops, LocalFault> {
    static LOOPS: LazyLock<[io::Result<Runtime>; 2]> = LazyLock::new(|| {
        let threads = std::thread::available_parallelism().map_or(1, usize::from).div_ceil(2);
        let mut builder = Builder::new_multi_thread();
        builder.worker_threads(threads).thread_name("fetch").enable_all();
        [builder.build(), builder.build()]
    });
    let [first, second] = LOOPS.each_ref().map(|started| {
        started.as_ref().map(Runtime::handle).map_err(|error| {
            LocalFault::new("start an event loop", error.to_string(), "Raise `ulimit -n`")
        })
    });
    Ok([first?, second?])
}

/// Which loop has the element's host. `None` if it is no HTTP URL.
///
/// It only glances at the text. A wrong answer costs wake-ups and nothing else.
pub(crate) fn of(element: &Element) -> Option<usize> {
    let url = match &element.origin {
        Origin::Remote(Location::Url(url)) => url,
        Origin::Remote(Location::Descriptor(descriptor)) => descriptor.uri(),
        _ => return None,
    };
    let rest = url.strip_prefix("https://").or_else(|| url.strip_prefix("http://"))?;
    let host = rest.split_once('/').map_or(rest, |(host, _)| host);
    Some(xxh3_64(host.as_bytes()) as usize % 2)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn loop_of(url: &str) -> Option<usize> {
        of(&Element {
            origin: Origin::Remote(Location::Url(url.into())),
            label: None,
            digest: None,
        })
    }

    #[test]
    fn a_host_has_one_loop_and_the_hosts_share_both() {
        let on_second = (0..1000).filter(|n| {
            let first = loop_of(&format!("https://h{n}.example")).unwrap();
            assert_eq!(loop_of(&format!("https://h{n}.example/{n}.jpg")), Some(first));
            first == 1
        });
        assert!((400..600).contains(&on_second.count()));
        assert_eq!(["/photos/a.jpg", "s3://bucket/a", "mine://a"].map(loop_of), [None; 3]);
    }
}
