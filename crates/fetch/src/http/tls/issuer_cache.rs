//! The intermediate certificates that servers left out, by the URL that they were fetched from.

use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex};

use blobflow_runtime::lock;
use lru::LruCache;
use rustls::pki_types::CertificateDer;
use tokio::sync::OnceCell;
use tokio::time::Instant;
use url::Url;

use crate::base::LinkError;

const REMEMBERED: NonZeroUsize = NonZeroUsize::new(512).unwrap();
/// The most certificates that are fetched to complete one chain.
pub(crate) const MOST_MISSING: usize = 3;

#[derive(Debug)]
pub(crate) struct Fetched {
    pub certificates: Result<Vec<CertificateDer<'static>>, LinkError>,
    pub expires: Instant,
}

#[derive(Debug)]
pub(crate) struct IssuerCache(Mutex<LruCache<Url, Arc<OnceCell<Fetched>>>>);

impl IssuerCache {
    pub fn new() -> Self {
        Self(Mutex::new(LruCache::new(REMEMBERED)))
    }

    /// The place for what `url` gives. It is empty until one fetch fills it, and once that expires.
    pub fn entry(&self, url: &Url) -> Arc<OnceCell<Fetched>> {
        let mut entries = lock(&self.0);
        let entry = entries.get_or_insert_mut(url.clone(), Arc::default);
        if entry.get().is_some_and(|fetched| fetched.expires < Instant::now()) {
            *entry = Arc::default();
        }
        entry.clone()
    }

    pub fn certificates(&self, url: &Url) -> Option<Vec<CertificateDer<'static>>> {
        self.entry(url).get()?.certificates.clone().ok()
    }
}
