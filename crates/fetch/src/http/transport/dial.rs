//! Opens a TCP connection to whichever of a name's addresses answers first (RFC 8305).

use std::io;
use std::net::IpAddr;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::net::TcpStream;

use crate::base::is_out_of_descriptors;

/// How long an attempt runs alone before the next address is tried beside it.
const STAGGER: Duration = Duration::from_millis(250);

/// Tries the addresses in order, and keeps earlier attempts running. If all fail, the error is the
/// first one.
pub(crate) async fn dial(addresses: &[IpAddr], port: u16) -> io::Result<(TcpStream, IpAddr)> {
    let (mut untried, mut attempts, mut first_error) =
        (addresses.iter(), FuturesUnordered::new(), None);
    loop {
        if let Some(&address) = untried.next() {
            attempts.push(attempt(address, port));
        }
        tokio::select! {
            ended = attempts.next() => match ended {
                Some(Err(error)) if !is_out_of_descriptors(&error) => {
                    first_error.get_or_insert(error);
                }
                Some(ended) => return ended,
                None => return Err(first_error.unwrap_or_else(|| io::Error::other("no address"))),
            },
            () = tokio::time::sleep(STAGGER), if untried.len() > 0 => {}
        }
    }
}

async fn attempt(address: IpAddr, port: u16) -> io::Result<(TcpStream, IpAddr)> {
    let stream = TcpStream::connect((address, port)).await?;
    stream.set_nodelay(true)?;
    Ok((stream, address))
}
