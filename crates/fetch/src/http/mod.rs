//! HTTP and HTTPS: from a URL to a whole body.
//!
//! `recovery` asks for bodies until one is whole, `request` retries and follows redirects until
//! it has a response, and `transport` makes one exchange.

mod connect;
mod decode;
mod dns;
mod http1;
mod pool;
mod recovery;
mod request;
mod resolver;
mod robots;
mod robots_txt;
mod route;
mod setback;
mod site;
mod tls;
mod transport;
mod web;

pub(super) use recovery::download;
pub(super) use site::Site;
pub(super) use web::Web;
