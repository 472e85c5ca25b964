//! The guards that can change while a job runs.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use blobflow_blob::takedown::Takedowns;
use blobflow_columns::secrets::is_masked;
use blobflow_runtime::{TaskError, lock};
use url::Url;

use super::element::Element;
use super::fetcher::{Fetcher, InputPlaces, Location, taken_down};
use crate::base::{LinkError, NOT_PUBLIC, Network, Reason, SettingError, is_http, unescaped};
use crate::setting::PUBLIC_ONLY;

/// Fewer URLs than this may be strays, as may one in this many.
const MANY: usize = 10;

/// What is known of the hosts in a job's lists.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum ListKind {
    #[default]
    Unknown,
    /// The dataset's are public, and this job has yet to show that it belongs there.
    ExpectedPublic,
    Public,
    Internal,
}

/// What the columns and the queues of one job obey, besides its fetcher's settings.
#[derive(Default)]
pub struct Guards {
    /// The lock lets one task find out, while the others wait.
    hosts: tokio::sync::Mutex<ListKind>,
    is_public: AtomicBool,
    /// The names look public, though none has resolved. Only what is plainly private is refused.
    is_wary: AtomicBool,
    /// Spares the fetches of most datasets the lock.
    has_takedowns: AtomicBool,
    takedowns: Mutex<Arc<Takedowns>>,
    pub(crate) inputs: InputPlaces,
}

impl Guards {
    pub(crate) fn new(hosts: ListKind, inputs: InputPlaces) -> Self {
        let is_public = matches!(hosts, ListKind::ExpectedPublic | ListKind::Public).into();
        Self { hosts: hosts.into(), is_public, inputs, ..Self::default() }
    }

    /// Keeps these rows, URLs and bodies out from now on, in place of the earlier ones.
    pub fn obey(&self, takedowns: Takedowns) {
        let has_any = !takedowns.is_empty();
        *lock(&self.takedowns) = takedowns.into();
        self.has_takedowns.store(has_any, SeqCst);
    }

    /// The record that is being obeyed.
    pub fn known_takedowns(&self) -> Arc<Takedowns> {
        lock(&self.takedowns).clone()
    }

    pub(crate) fn takedowns(&self) -> Option<Arc<Takedowns>> {
        self.has_takedowns.load(SeqCst).then(|| self.known_takedowns())
    }

    pub(crate) fn is_public(&self) -> bool {
        self.is_public.load(SeqCst)
    }

    /// Why `element` may not even be asked for.
    pub(crate) fn objection(&self, element: &Element) -> Option<LinkError> {
        let url = match &element.location {
            Location::Url(url) => Some(url.as_str()),
            Location::Http(url, None) => Some(url.as_str()),
            _ => None,
        };
        let is_listed = self.takedowns().zip(url).is_some_and(|(all, url)| {
            all.has_url(url) || unescaped(url).is_some_and(|it| all.has_url(&it))
        });
        if is_listed || element.is_erased == Some(true) {
            return Some(taken_down());
        }
        if url.is_some_and(is_masked) {
            return Some(LinkError::new(Reason::InvalidUri, "its password or signature is masked"));
        }
        let is_stray = self.is_wary.load(SeqCst) && url.is_some_and(looks_private);
        is_stray.then(|| LinkError::denied(format!("its host {NOT_PUBLIC}")))
    }

    /// Whether [`Guards::judge`] has yet to reach a verdict, and `urls` could give it one.
    pub(crate) async fn could_judge(&self, urls: impl FnOnce() -> Vec<String>) -> bool {
        !matches!(*self.hosts.lock().await, ListKind::Public | ListKind::Internal)
            && urls().iter().any(|url| Url::parse(url).is_ok_and(|url| is_http(&url)))
    }

    /// Judges the job's lists by `urls`, unless that has been done, and gives a new verdict on the
    /// dataset. One whose `stored` URLs are public never becomes internal.
    pub(crate) async fn judge(
        &self,
        fetcher: &Fetcher,
        urls: impl FnOnce() -> Vec<String>,
        stored: impl Future<Output = Result<Vec<String>, TaskError>>,
    ) -> Result<Option<bool>, TaskError> {
        let mut hosts = self.hosts.lock().await;
        let is_known = matches!(*hosts, ListKind::Public | ListKind::Internal);
        let urls = if is_known { Vec::new() } else { urls() };
        if urls.is_empty() {
            return Ok(None);
        }
        let (own, is_recorded) =
            (fetcher.are_hosts_public(&urls).await, *hosts == ListKind::ExpectedPublic);
        let is_public = is_recorded
            || own == Some(false) && fetcher.are_hosts_public(&stored.await?).await == Some(true);
        // Every row would become NULL, for a fault of the set-up.
        if is_public && own == Some(false) && urls.len() >= MANY {
            let problem = "the dataset's lists are public, and these rows have private hosts; check \
                           the name server, or set it to false to fetch them, or to true to refuse each";
            return Err(SettingError::new(PUBLIC_ONLY, problem).into());
        }
        let verdict = if is_public { Some(true) } else { own };
        let strays = || urls.iter().filter(|url| looks_private(url)).count();
        self.is_wary.store(verdict.is_none() && strays() * MANY <= urls.len(), SeqCst);
        if let Some(is_public) = verdict {
            self.is_public.store(is_public, SeqCst);
            *hosts = if is_public { ListKind::Public } else { ListKind::Internal };
        }
        Ok(verdict.filter(|_| !is_recorded))
    }
}

fn looks_private(url: &str) -> bool {
    let url = Url::parse(url).ok().filter(is_http);
    url.as_ref()
        .and_then(Url::host)
        .is_some_and(|it| Network::by_spelling(it) == Ok(Network::Private))
}
