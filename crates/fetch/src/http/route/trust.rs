//! What a request may reach and carry. A host that names the next URL, by a redirect or in a
//! certificate, must gain nothing that it lacks itself: neither a private network nor a secret.

use http::{HeaderName, HeaderValue};
use url::{Position, Url};

use crate::base::Reach;

/// One of the user's headers for a host.
pub(crate) type Secret = (HeaderName, HeaderValue);

#[derive(Clone)]
pub(crate) struct Trust {
    pub reach: Reach,
    /// The secrets that every host on the way has received. `None` while the list's URL stands.
    shared: Option<Vec<Secret>>,
}

impl Trust {
    /// For a URL that the list names.
    pub fn of_list(reach: Reach) -> Self {
        Self { reach, shared: None }
    }

    pub fn without_secrets(reach: Reach) -> Self {
        Self { reach, shared: Some(Vec::new()) }
    }

    pub fn may_send(&self, secret: &Secret) -> bool {
        self.shared.as_ref().is_none_or(|shared| shared.contains(secret))
    }

    /// `from`, whose host has these `secrets`, has redirected.
    pub fn follow(&mut self, from: &Url, to: &Url, secrets: &[Secret]) {
        let is_same_object = from.host() == to.host()
            && from[Position::BeforePath..] == to[Position::BeforePath..]
            && to.port().is_none();
        self.shared = match (from.scheme(), to.scheme()) {
            ("http", "https") if is_same_object => return,
            ("https", "http") => Some(Vec::new()),
            _ => Some(secrets.iter().filter(|it| self.may_send(it)).cloned().collect()),
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_plain_upgrade_to_https_gets_a_secret_that_the_redirecting_host_lacks() {
        let secret = (HeaderName::from_static("key"), HeaderValue::from_static("1"));
        for (to, is_sent) in [
            ("https://a.test/x?y", true),
            ("https://a.test/x?z", false),
            ("https://a.test:8443/x?y", false),
            ("https://b.test/x?y", false),
        ] {
            let mut trust = Trust::of_list(Reach::Anywhere);
            trust.follow(&"http://a.test/x?y".parse().unwrap(), &to.parse().unwrap(), &[]);
            assert_eq!(trust.may_send(&secret), is_sent, "{to}");
        }
    }
}
