//! Which proxy and which extra headers a host's requests get.

use http::header::{ACCEPT_ENCODING, CONTENT_LENGTH, IF_RANGE, RANGE, TRANSFER_ENCODING};
use http::{HeaderMap, HeaderName, HeaderValue, Uri};
use hyper_util::client::proxy::matcher::Matcher;
use url::Url;

use crate::error::{BoxError, LocalFault};
use crate::settings::{ProxyChoice, SettingError, Settings};
use crate::target::is_http;

pub(super) struct Routes {
    proxies: Matcher,
    headers: Vec<(Scope, HeaderName, HeaderValue)>,
}

pub(super) struct Route {
    pub proxy: Option<Proxy>,
    pub headers: HeaderMap,
}

pub(super) struct Proxy {
    pub url: Url,
    pub credentials: Option<HeaderValue>,
}

impl Routes {
    pub fn new(settings: &Settings) -> Result<Self, SettingError> {
        HeaderValue::from_str(&settings.user_agent).map_err(|_| {
            SettingError::new("`FetcherBuilder::user_agent`", "it holds a control character")
        })?;
        let proxies = match &settings.proxy {
            ProxyChoice::Environment => Matcher::from_env(),
            ProxyChoice::None => Matcher::builder().build(),
            ProxyChoice::Url(url) => {
                let proxies = Matcher::builder().all(url).build();
                let any_host = Uri::from_static("http://host.invalid/");
                let problem = "it must be like http://HOST:PORT";
                proxies.intercept(&any_host).ok_or_else(|| SettingError::new("proxy", problem))?;
                proxies
            }
        };
        let headers = settings.headers.iter().map(scoped_header).collect::<Result<_, _>>()?;
        Ok(Self { proxies, headers })
    }

    /// `origin` is the scheme, host and port of `url`.
    pub fn to(&self, url: &Url, origin: &str) -> Result<Route, LocalFault> {
        let intercept = origin.parse().ok().and_then(|origin| self.proxies.intercept(&origin));
        let proxy = intercept.map(|proxy| {
            let url = Url::parse(&proxy.uri().to_string()).ok().filter(is_http);
            let url =
                url.ok_or_else(|| proxy_fault("only http and https proxies are supported"))?;
            Ok(Proxy { url, credentials: proxy.basic_auth().cloned() })
        });
        let mut headers = HeaderMap::new();
        for (_, name, value) in self.headers.iter().filter(|(scope, ..)| scope.covers(url)) {
            headers.append(name, value.clone());
        }
        Ok(Route { proxy: proxy.transpose()?, headers })
    }
}

pub(super) fn proxy_fault(cause: impl Into<BoxError>) -> LocalFault {
    let remedy = "Check the proxy, and HTTP_PROXY, HTTPS_PROXY, ALL_PROXY and NO_PROXY";
    LocalFault::new("use the proxy", cause, remedy)
}

/// The messages leave the value out, since it is often a secret.
fn scoped_header(
    [host, name, value]: &[String; 3],
) -> Result<(Scope, HeaderName, HeaderValue), SettingError> {
    let invalid = |problem: &str| SettingError::new("`FetcherBuilder::header`", problem);
    let scope = Scope::parse(host)
        .ok_or_else(|| invalid("the host must be NAME, NAME:PORT or *.DOMAIN"))?;
    let name = HeaderName::try_from(name).map_err(|_| invalid("the name is not a header name"))?;
    if [RANGE, IF_RANGE, ACCEPT_ENCODING, CONTENT_LENGTH, TRANSFER_ENCODING].contains(&name) {
        return Err(invalid(&format!("`{name}` would change which bytes arrive")));
    }
    let mut value = HeaderValue::try_from(value)
        .map_err(|_| invalid(&format!("the value of `{name}` holds a control character")))?;
    value.set_sensitive(true);
    Ok((scope, name, value))
}

struct Scope {
    host: String,
    subdomains: bool,
    port: Option<u16>,
}

impl Scope {
    fn parse(pattern: &str) -> Option<Self> {
        let subdomains = pattern.strip_prefix("*.");
        let rest = subdomains.unwrap_or(pattern);
        let (host, port) = match rest.rsplit_once(':').filter(|_| !rest.ends_with(']')) {
            Some((host, port)) => (host, Some(port.parse().ok()?)),
            None => (rest, None),
        };
        let host = url::Host::parse(host).ok()?.to_string();
        (!host.contains('*')).then_some(Self { host, subdomains: subdomains.is_some(), port })
    }

    fn covers(&self, url: &Url) -> bool {
        let before = url.host_str().and_then(|host| host.strip_suffix(&self.host));
        before
            .is_some_and(|rest| if self.subdomains { rest.ends_with('.') } else { rest.is_empty() })
            && self.port.is_none_or(|port| url.port_or_known_default() == Some(port))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_scope_covers_its_host_and_no_lookalike() {
        for (pattern, url, covered) in [
            ("Img.Example", "https://img.example:8443/a", true),
            ("img.example", "https://bigimg.example/", false),
            ("img.example", "https://a.img.example/", false),
            ("img.example", "https://img.example.test/", false),
            ("*.img.example", "https://a.b.img.example/", true),
            ("*.img.example", "https://bigimg.example/", false),
            ("img.example:443", "https://img.example/", true),
            ("img.example:443", "http://img.example/", false),
            ("[::1]", "http://[::1]:81/", true),
        ] {
            let covers = Scope::parse(pattern).unwrap().covers(&url.parse().unwrap());
            assert_eq!(covers, covered, "{pattern} and {url}");
        }
        assert!(
            ["", "*", "https://a.example", "a/b"].iter().all(|bad| Scope::parse(bad).is_none())
        );
    }
}
