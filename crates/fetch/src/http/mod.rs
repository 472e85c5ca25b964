//! HTTP and HTTPS: from a URL to a whole body.
//!
//! `recovery` resumes or repeats a download until the body is complete. Each of its requests goes
//! through `request`, which retries and follows redirects. `transport` sends one request and reads
//! its response.

mod causes;
mod connect;
mod cookies;
mod decode;
mod dial;
mod dns;
mod downtime;
mod first_contact;
mod framing;
mod http1;
mod issuer_cache;
mod issuers;
mod lookup_limit;
mod media;
mod pool;
mod proxy;
mod proxy_health;
mod reader;
mod recovery;
mod request;
mod resolver;
mod robots;
mod robots_txt;
mod route;
mod setback;
mod site;
pub(super) mod survey;
mod tls;
mod transport;
mod tries;
mod trust;
mod verifier;
mod web;
mod witness;
mod x509;

pub(super) use recovery::download;
pub(super) use site::Site;
pub(super) use web::Web;
