//! The SOCKS5 handshake (RFC 1928 and 1929).
//!
//! tokio-socks gives one error for a bad greeting and for a reply code that it does not know, so a
//! proxy's fault could not be told from a dead host. It also refuses an empty password.

use std::io;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use url::Host;

use super::tunnel_error::{TunnelError, declined};
use crate::http::wire::Socket;

const SOCKS_VERSION: u8 = 5;
const NO_LOGIN: u8 = 0;
const PASSWORD: u8 = 2;
const IPV4: u8 = 1;
const DOMAIN: u8 = 3;
const IPV6: u8 = 4;

pub(super) async fn greet(
    socket: &mut Box<dyn Socket>,
    login: Option<&(String, String)>,
) -> Result<(), TunnelError> {
    let methods = if login.is_some() { &[2, NO_LOGIN, PASSWORD][..] } else { &[1, NO_LOGIN] };
    let wrong_login = TunnelError::Unusable("it wants another user name or password (SOCKS5)");
    match (exchange(socket, &[&[SOCKS_VERSION], methods]).await?, login) {
        ([SOCKS_VERSION, NO_LOGIN], _) => Ok(()),
        ([SOCKS_VERSION, PASSWORD], Some((user, password))) => {
            let Some((user, password)) = with_length(user).zip(with_length(password)) else {
                return Err(TunnelError::Unusable(
                    "SOCKS5 allows 255 bytes in a user name or password",
                ));
            };
            let [_, status] = exchange(socket, &[&[1], &user, &password]).await?;
            if status == 0 { Ok(()) } else { Err(wrong_login) }
        }
        ([SOCKS_VERSION, _], _) => Err(wrong_login),
        _ => Err(TunnelError::Unusable("it does not speak SOCKS5")),
    }
}

pub(super) async fn connect(
    socket: &mut Box<dyn Socket>,
    host: Host<&str>,
    port: u16,
) -> Result<(), TunnelError> {
    const CONNECT: u8 = 1;
    let (kind, address) = match host {
        Host::Ipv4(address) => (IPV4, address.octets().to_vec()),
        Host::Ipv6(address) => (IPV6, address.octets().to_vec()),
        Host::Domain(name) => {
            (DOMAIN, with_length(name).ok_or_else(|| declined("the name is too long"))?)
        }
    };
    let request = [&[SOCKS_VERSION, CONNECT, 0, kind][..], &address, &port.to_be_bytes()];
    let [_, reply] = exchange(socket, &request).await?;
    if reply != 0 {
        return Err(declined(&format!("SOCKS5 reply {reply}")));
    }
    // Skip the rest of the reply: a reserved byte, and the address and port that the proxy uses.
    let address_length = match socket.read_u16().await?.to_be_bytes() {
        [_, IPV4] => 4,
        [_, IPV6] => 16,
        [_, DOMAIN] => socket.read_u8().await?.into(),
        _ => return Err(TunnelError::Unusable("it does not speak SOCKS5")),
    };
    socket.read_exact(&mut vec![0; address_length + 2]).await?;
    Ok(())
}

/// Sends a SOCKS message, and reads the first two bytes of the answer.
async fn exchange(socket: &mut Box<dyn Socket>, parts: &[&[u8]]) -> io::Result<[u8; 2]> {
    socket.write_all(&parts.concat()).await?;
    Ok(socket.read_u16().await?.to_be_bytes())
}

fn with_length(text: &str) -> Option<Vec<u8>> {
    Some([&[u8::try_from(text.len()).ok()?], text.as_bytes()].concat())
}
