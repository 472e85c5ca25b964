//! The cookies of one chain of redirects (RFC 6265). Some sites set one, and then redirect to a URL
//! that needs it. They are forgotten with the chain, so no two objects share any.

use std::borrow::Cow;
use std::time::SystemTime;

use http::header::{COOKIE, SET_COOKIE};
use http::{HeaderMap, HeaderValue};
use url::Url;

/// The limits that RFC 6265 asks clients to support, in section 6.1.
const MOST_COOKIES: usize = 50;
const LARGEST_COOKIE: usize = 4096;

#[derive(Default)]
pub(crate) struct Cookies(Vec<Cookie>);

struct Cookie {
    name: String,
    value: String,
    domain: String,
    covers_subdomains: bool,
    path: String,
    needs_tls: bool,
    has_expired: bool,
    /// It was given for credentials, and may stand in for them.
    is_secret: bool,
}

impl Cookies {
    /// Takes the cookies that a response from `url` sets or deletes. A host that has not received
    /// a secret cookie may not choose where it goes next.
    pub fn store(&mut self, url: &Url, response: &HeaderMap, had_credentials: bool) {
        self.0.retain(|old| !old.is_secret || old.covers_host(url));
        let is_secret = had_credentials || self.0.iter().any(|old| old.is_secret);
        let lines = response.get_all(SET_COOKIE).iter().filter(|line| line.len() <= LARGEST_COOKIE);
        // One character for each byte, so that a value in any encoding goes back as it came.
        let lines =
            lines.map(|line| String::from_iter(line.as_bytes().iter().map(|&it| it as char)));
        for new in lines.filter_map(|line| Cookie::parse(&line, url)) {
            self.0.retain(|old| {
                (&old.name, &old.domain, &old.path) != (&new.name, &new.domain, &new.path)
            });
            if !new.has_expired {
                self.0.push(Cookie { is_secret, ..new });
            }
            if self.0.len() > MOST_COOKIES {
                self.0.remove(0);
            }
        }
    }

    /// `headers`, and a `Cookie` header if any cookie belongs to `url`.
    pub fn added_to<'a>(&self, headers: &'a HeaderMap, url: &Url) -> Cow<'a, HeaderMap> {
        let mut sent: Vec<_> = self.0.iter().filter(|cookie| cookie.belongs_to(url)).collect();
        sent.sort_by_key(|cookie| std::cmp::Reverse(cookie.path.len()));
        let pairs: Vec<_> = sent.iter().map(|it| format!("{}={}", it.name, it.value)).collect();
        let mut headers = Cow::Borrowed(headers);
        if !pairs.is_empty()
            && let bytes = Vec::from_iter(pairs.join("; ").chars().map(|it| it as u8))
            && let Ok(value) = HeaderValue::try_from(bytes)
        {
            headers.to_mut().insert(COOKIE, value);
        }
        headers
    }
}

impl Cookie {
    fn parse(line: &str, url: &Url) -> Option<Self> {
        let mut parts = line.split(';');
        let (name, value) = parts.next()?.split_once('=')?;
        let folder =
            url.path().rsplit_once('/').map(|(folder, _)| folder).filter(|it| !it.is_empty());
        let mut cookie = Self {
            name: name.trim_ascii().to_owned(),
            value: value.trim_ascii().to_owned(),
            domain: url.host_str()?.to_owned(),
            covers_subdomains: false,
            path: folder.unwrap_or("/").to_owned(),
            needs_tls: false,
            has_expired: false,
            is_secret: false,
        };
        let mut max_age = None;
        for (key, value) in parts.map(|part| part.split_once('=').unwrap_or((part, ""))) {
            let value = value.trim();
            match key.trim().to_ascii_lowercase().as_str() {
                "domain" if !value.is_empty() => {
                    cookie.domain = value.trim_start_matches('.').to_ascii_lowercase();
                    cookie.covers_subdomains = cookie.domain.contains('.');
                }
                "path" if value.starts_with('/') => cookie.path = value.to_owned(),
                "secure" => cookie.needs_tls = true,
                "max-age" => max_age = value.parse::<i64>().ok(),
                "expires" => {
                    // Many servers write the day as 01-Jan-1970.
                    let date = httpdate::parse_http_date(value)
                        .or_else(|_| httpdate::parse_http_date(&value.replace('-', " ")));
                    cookie.has_expired = date.is_ok_and(|date| date < SystemTime::now());
                }
                _ => {}
            }
        }
        cookie.has_expired = max_age.map_or(cookie.has_expired, |seconds| seconds <= 0);
        cookie.covers_host(url).then_some(cookie)
    }

    fn covers_host(&self, url: &Url) -> bool {
        let subdomain = url.domain().and_then(|name| name.strip_suffix(&self.domain));
        url.host_str() == Some(&self.domain)
            || (self.covers_subdomains && subdomain.is_some_and(|it| it.ends_with('.')))
    }

    fn belongs_to(&self, url: &Url) -> bool {
        let is_below =
            |rest: &str| rest.is_empty() || rest.starts_with('/') || self.path.ends_with('/');
        self.covers_host(url)
            && url.path().strip_prefix(&self.path).is_some_and(is_below)
            && (!self.needs_tls || url.scheme() == "https")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sent(lines: &[&str], to: &str) -> String {
        let response = lines.iter().map(|line| (SET_COOKIE, line.parse().unwrap())).collect();
        let (mut cookies, none) = (Cookies::default(), HeaderMap::new());
        cookies.store(&"https://www.site.test/a/b".parse().unwrap(), &response, false);
        let headers = cookies.added_to(&none, &to.parse().unwrap());
        headers.get(COOKIE).map_or("", |value| value.to_str().unwrap()).to_owned()
    }

    #[test]
    fn a_cookie_goes_only_where_it_belongs() {
        for (attributes, to, goes) in [
            ("", "http://www.site.test:81/a/c", true),
            ("", "https://www.site.test/ab", false),
            ("", "https://x.www.site.test/a/c", false),
            ("Path=/", "https://www.site.test/z", true),
            ("Secure", "http://www.site.test/a", false),
            ("Domain=.Site.test", "https://img.site.test/a", true),
            ("Domain=site.test", "https://mysite.test/a", false),
            ("Domain=other.test", "https://other.test/a", false),
            ("Domain=test", "https://other.test/a", false),
            ("Expires=Thu, 01-Jan-1970 00:00:01 GMT", "https://www.site.test/a", false),
            ("Max-Age=5; Expires=Thu, 01 Jan 1970 00:00:01 GMT", "https://www.site.test/a", true),
        ] {
            let line = format!("k = v; {attributes}");
            assert_eq!(sent(&[&line], to), if goes { "k=v" } else { "" }, "{attributes} and {to}");
        }
    }

    #[test]
    fn a_later_cookie_replaces_or_deletes_and_their_number_is_bounded() {
        let url = "https://www.site.test/a/";
        assert_eq!(sent(&["c=0; Path=/", "a=1", "b=2", "a=3", "b=; Max-Age=0"], url), "a=3; c=0");
        let many: Vec<_> = (0..500).map(|n| format!("k{n}=v")).collect();
        let many: Vec<_> = many.iter().map(String::as_str).collect();
        assert_eq!(sent(&many, url).split("; ").count(), MOST_COOKIES);
    }

    #[test]
    fn a_value_goes_back_byte_for_byte() {
        let (url, none) = (Url::parse("http://a.test/").unwrap(), HeaderMap::new());
        for line in [&b"a=caf\xe9"[..], "a=voilà".as_bytes()] {
            let (mut cookies, line) = (Cookies::default(), HeaderValue::from_bytes(line).unwrap());
            cookies.store(&url, &HeaderMap::from_iter([(SET_COOKIE, line.clone())]), false);
            assert_eq!(cookies.added_to(&none, &url)[COOKIE], line);
        }
    }
}
