//! Requests to a web service beside the store, such as a table catalog.

use std::io;

use http::{Request, Response};
use opendal::{Buffer, HttpTransport};

use super::config;
use crate::requests::transport::Transport;
use crate::requests::verdict::Verdict;
use crate::{Storage, StorageError, io_error};

/// An HTTP client with a bucket's TLS, proxy and retry settings.
#[derive(Clone)]
pub struct Service(Transport);

impl Storage {
    /// Returns a client for the server that messages call `role`, as in "the catalog".
    #[doc(hidden)]
    pub fn service(&self, role: &'static str) -> Result<Service, StorageError> {
        let retry_for = config::take_retry_for(&mut self.options.clone(), None)?;
        let transport = Transport::new(retry_for, false, false)?;
        Ok(Service(transport.for_service(role, Verdict::by_status)))
    }
}

impl Service {
    /// Sends `request` again and again while the server is down or overloaded, so the server may
    /// act on it more than once. Redirects are not followed.
    pub async fn send(&self, request: Request<Vec<u8>>) -> io::Result<Response<Vec<u8>>> {
        let response = self.0.fetch(request.map(Buffer::from)).await.map_err(io_error)?;
        let (head, mut body) = response.into_parts();
        Ok(Response::from_parts(head, body.to_buffer().await.map_err(io_error)?.to_vec()))
    }
}
