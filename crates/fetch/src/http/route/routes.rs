//! Whether a host may be asked, and which proxy and extra headers its requests get.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use blobflow_runtime::lock;
use http::header::{
    ACCEPT_ENCODING, AUTHORIZATION, CONTENT_LENGTH, COOKIE, IF_RANGE, PROXY_AUTHORIZATION, RANGE,
    TRANSFER_ENCODING,
};
use http::{HeaderMap, HeaderName, HeaderValue, Uri};
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use url::Url;

use super::proxy::{Protocol, Proxy};
use super::proxy_health::{ProxyHealth, proxy_fault};
use super::trust::{Secret, Trust};
use crate::base::{
    DenyList, Fault, FetcherConfig, LocalFault, ProxyChoice, SettingError, split_port,
};
use crate::setting::{HEADER, USER_AGENT};

const SOCKS_PORT: u16 = 1080;

pub(crate) struct Routes {
    proxies: Matcher,
    /// By the proxy's address.
    health: Mutex<HashMap<Url, Arc<ProxyHealth>>>,
    backoff: Duration,
    /// A header without a scope goes to every host.
    headers: Vec<(Option<Scope>, HeaderName, HeaderValue)>,
    denied: Arc<DenyList>,
}

pub(crate) struct Route {
    pub proxy: Option<Proxy>,
    /// The user's headers for every host.
    pub public_headers: HeaderMap,
    /// The user's headers for this host, which may be secrets.
    pub secrets: Vec<Secret>,
    /// The host's name has passed this list. Its addresses have yet to.
    pub denied: Arc<DenyList>,
}

impl Route {
    /// The user's cookies go in front of any that a redirect has set.
    pub fn add_secrets(&self, headers: &mut HeaderMap, trust: &Trust) {
        if self.secrets.is_empty() {
            return;
        }
        let from_redirect = headers.remove(COOKIE);
        headers.extend(self.secrets.iter().filter(|it| trust.may_send(it)).cloned());
        if let Some(from_redirect) = from_redirect {
            let all = headers.get_all(COOKIE).iter().chain([&from_redirect]);
            let joined = all.map(HeaderValue::as_bytes).collect::<Vec<_>>().join(&b"; "[..]);
            headers.insert(COOKIE, HeaderValue::try_from(joined).unwrap_or(from_redirect));
        }
    }
}

impl Routes {
    pub fn new(settings: &FetcherConfig) -> Result<Self, SettingError> {
        HeaderValue::from_str(&settings.user_agent)
            .map_err(|_| SettingError::new(USER_AGENT, "it holds a control character"))?;
        let proxies = match &settings.proxy {
            ProxyChoice::Environment => Matcher::from_env(),
            ProxyChoice::None => Matcher::builder().build(),
            ProxyChoice::Url(url) => {
                let proxies = Matcher::builder().all(url).build();
                let any_host = Uri::from_static("http://host.invalid/");
                let problem = "it must be like http://HOST:PORT or socks5://HOST:PORT";
                proxies.intercept(&any_host).ok_or_else(|| SettingError::new("proxy", problem))?;
                proxies
            }
        };
        let headers = settings.headers.iter().map(scoped_header).collect::<Result<_, _>>()?;
        let (health, denied) = (Mutex::default(), settings.denied.clone());
        Ok(Self { proxies, health, backoff: settings.backoff, headers, denied })
    }

    /// `origin` is the scheme, host and port of `url`.
    pub fn to(&self, url: &Url, origin: &str) -> Result<Route, Fault> {
        self.denied.check(url)?;
        let intercept = origin.parse().ok().and_then(|origin| self.proxies.intercept(&origin));
        let proxy = intercept.map(|intercept| self.proxy(&intercept)).transpose()?;
        let (mut public_headers, mut secrets) = (HeaderMap::new(), Vec::new());
        for (scope, name, value) in &self.headers {
            match scope {
                None => drop(public_headers.append(name, value.clone())),
                Some(scope) if scope.covers(url) => secrets.push((name.clone(), value.clone())),
                Some(_) => {}
            }
        }
        Ok(Route { proxy, public_headers, secrets, denied: self.denied.clone() })
    }

    fn proxy(&self, intercept: &Intercept) -> Result<Proxy, LocalFault> {
        let uri = intercept.uri();
        let (url, protocol) = match uri.scheme_str() {
            Some("http" | "https") => {
                (uri.to_string(), Protocol::Http(intercept.basic_auth().cloned()))
            }
            Some("socks5" | "socks5h") => {
                let (host, port) =
                    (uri.host().unwrap_or_default(), uri.port_u16().unwrap_or(SOCKS_PORT));
                let login =
                    intercept.raw_auth().map(|(user, password)| (user.into(), password.into()));
                (format!("http://{host}:{port}"), Protocol::Socks5(login))
            }
            _ => return Err(proxy_fault("only http, https and socks5 proxies are supported")),
        };
        let url = Url::parse(&url).map_err(proxy_fault)?;
        let new_health = || ProxyHealth::new(self.backoff).into();
        let health = lock(&self.health).entry(url.clone()).or_insert_with(new_health).clone();
        Ok(Proxy { url, protocol, health })
    }
}

/// The messages leave the value out, since it is often a secret.
fn scoped_header(
    [host, name, value]: &[String; 3],
) -> Result<(Option<Scope>, HeaderName, HeaderValue), SettingError> {
    let invalid = |problem: &str| SettingError::new(HEADER, problem);
    let scope = Scope::parse(host);
    if scope.is_none() && host != "*" {
        return Err(invalid("the host must be NAME, NAME:PORT, *.DOMAIN or *"));
    }
    let name = HeaderName::try_from(name).map_err(|_| invalid("the name is not a header name"))?;
    if [RANGE, IF_RANGE, ACCEPT_ENCODING, CONTENT_LENGTH, TRANSFER_ENCODING].contains(&name) {
        return Err(invalid(&format!("`{name}` would change which bytes arrive")));
    }
    if scope.is_none() && [AUTHORIZATION, PROXY_AUTHORIZATION, COOKIE].contains(&name) {
        return Err(invalid(&format!("`{name}` would give a secret to every host; name the host")));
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
        let (host, port) = split_port(subdomains.unwrap_or(pattern))?;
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
