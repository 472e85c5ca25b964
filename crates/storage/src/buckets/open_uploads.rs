//! Finds and aborts the multipart uploads that killed processes left in an S3 bucket.
//!
//! Their parts are stored and billed, and no listing of objects shows them. opendal has no call for
//! either step, so the requests go straight to the bucket's transport, which signs and retries them.

use std::io;
use std::time::Duration;

use http::{Method, Request, Response, StatusCode};
use opendal::Buffer;
use opendal::raw::percent_encode_path;
use serde::Deserialize;

use crate::{Bucket, Object, io_error};

/// A multipart upload that is neither complete nor aborted.
#[derive(Clone, Debug)]
pub struct OpenUpload {
    /// The object that it would become.
    pub object: Object,
    id: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Page {
    is_truncated: bool,
    next_key_marker: String,
    next_upload_id_marker: String,
    upload: Vec<Listed>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Listed {
    key: String,
    upload_id: String,
}

impl Object {
    /// The open uploads below the folder that this object names. Only S3 has any.
    pub async fn open_uploads(&self) -> io::Result<Vec<OpenUpload>> {
        if !self.url().starts_with("s3://") {
            return Ok(Vec::new());
        }
        let (folder, mut found) = (self.join("").key, Vec::new());
        let (mut prefix, mut markers) = (format!("&prefix={}", escape(&folder)), String::new());
        loop {
            let response =
                send(&self.bucket, Method::GET, &format!("?uploads={prefix}{markers}")).await?;
            let response = expect_success(response, "s3:ListBucketMultipartUploads")?;
            // MinIO takes a prefix for one whole key.
            let is_minio = response.headers().get("server").is_some_and(|it| it == "MinIO");
            if is_minio && !std::mem::take(&mut prefix).is_empty() {
                continue;
            }
            let page: Page = quick_xml::de::from_reader(&*response.into_body().to_bytes())
                .map_err(io::Error::other)?;
            for listed in page.upload.into_iter().filter(|it| it.key.starts_with(&folder)) {
                found.push(OpenUpload {
                    object: self.bucket.object(listed.key),
                    id: listed.upload_id,
                });
            }
            let (key, id) = (escape(&page.next_key_marker), escape(&page.next_upload_id_marker));
            let next = format!("&key-marker={key}&upload-id-marker={id}");
            if !page.is_truncated || next == markers {
                return Ok(found);
            }
            markers = next;
        }
    }
}

impl OpenUpload {
    /// Deletes the upload's parts. One that has ended is no error.
    pub async fn abort(&self) -> io::Result<()> {
        let (key, id) = (percent_encode_path(&self.object.key), escape(&self.id));
        let response =
            send(&self.object.bucket, Method::DELETE, &format!("{key}?uploadId={id}")).await?;
        match response {
            gone if gone.status() == StatusCode::NOT_FOUND => Ok(()),
            response => expect_success(response, "s3:AbortMultipartUpload").map(drop),
        }
    }
}

fn escape(text: &str) -> String {
    percent_encode_path(text).replace('/', "%2F")
}

/// Sends a request to `rest`, a key and a query that follow the bucket's address.
async fn send(bucket: &Bucket, method: Method, rest: &str) -> io::Result<Response<Buffer>> {
    let operator = bucket.object("").operator().clone();
    // opendal does not sign for us, so this is the plain address of the key `x`.
    let address = operator.presign_stat("x", Duration::from_secs(1)).await.map_err(io_error)?;
    let address = format!("{}{rest}", address.uri().to_string().trim_end_matches('x'));
    let request = Request::builder().method(method).uri(address).body(Buffer::new());
    let request = request.map_err(io::Error::other)?;
    operator.context().http_transport().send(request).await.map_err(io_error)
}

fn expect_success(response: Response<Buffer>, permission: &str) -> io::Result<Response<Buffer>> {
    match response.status() {
        status if status.is_success() => Ok(response),
        status => Err(io::Error::other(format!(
            "the store answered {status} to a request that needs the permission {permission}"
        ))),
    }
}
