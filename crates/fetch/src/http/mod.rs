//! HTTP and HTTPS: from a URL to a whole body.
//!
//! `recovery` resumes or repeats a download until the body is complete. Each of its requests goes
//! through `request`, which retries and follows redirects. `transport` sends one request and reads
//! its response.

mod connect;
mod decode;
mod dns;
mod downtime;
mod first_contact;
mod http1;
mod lookup_limit;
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
mod tries;
mod web;
mod witness;

pub(super) use recovery::download;
pub(super) use site::Site;
pub(super) use web::Web;
