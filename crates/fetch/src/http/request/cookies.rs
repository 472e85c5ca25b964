//! The cookies of one chain of redirects (RFC 6265). Some sites set one, and then redirect to a URL
//! that needs it. They are forgotten with the chain, so no two objects share any.

use std::borrow::Cow;

use cookie_store::{Cookie, CookieDomain};
use http::header::{COOKIE, SET_COOKIE};
use http::{HeaderMap, HeaderValue};
use url::Url;

/// The limits that RFC 6265 asks clients to support, in section 6.1.
const MOST_COOKIES: usize = 50;
const LARGEST_COOKIE: usize = 4096;

/// Each byte beyond ASCII is parsed as a private-use character from here on, so that a value in any
/// encoding goes back as it came. In Latin-1, some would be trimmed as white space.
const RAW_BYTES: u32 = 0xe000;

#[derive(Default)]
pub(crate) struct Cookies(Vec<Kept>);

struct Kept {
    cookie: Cookie<'static>,
    /// It was given for credentials, and may stand in for them.
    is_secret: bool,
}

impl Cookies {
    /// Takes the cookies that a response from `url` sets or deletes. A host that has not received
    /// a secret cookie may not choose where it goes next.
    pub fn store(&mut self, url: &Url, response: &HeaderMap, had_credentials: bool) {
        self.0.retain(|old| !old.is_secret || old.cookie.domain.matches(url));
        let is_secret = had_credentials || self.0.iter().any(|old| old.is_secret);
        let lines = response.get_all(SET_COOKIE).iter().filter(|line| line.len() <= LARGEST_COOKIE);
        for cookie in lines.filter_map(|line| parse(line, url)) {
            self.0.retain(|old| identity(&old.cookie) != identity(&cookie));
            if !cookie.is_expired() {
                self.0.push(Kept { cookie, is_secret });
            }
            if self.0.len() > MOST_COOKIES {
                self.0.remove(0);
            }
        }
    }

    /// `headers`, and a `Cookie` header if any cookie belongs to `url`.
    pub fn added_to<'a>(&self, headers: &'a HeaderMap, url: &Url) -> Cow<'a, HeaderMap> {
        let mut sent: Vec<_> =
            self.0.iter().map(|it| &it.cookie).filter(|it| belongs_to(it, url)).collect();
        sent.sort_by_key(|cookie| std::cmp::Reverse(cookie.path.len()));
        let pairs: Vec<_> = sent.iter().map(|it| format!("{}={}", it.name(), it.value())).collect();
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

fn parse(line: &HeaderValue, url: &Url) -> Option<Cookie<'static>> {
    let character = |&byte: &u8| match byte.is_ascii() {
        true => Some(char::from(byte)),
        false => char::from_u32(RAW_BYTES + u32::from(byte)),
    };
    let text: String = line.as_bytes().iter().filter_map(character).collect();
    let mut cookie = Cookie::parse(text, url).ok()?;
    // No host speaks for a whole top-level domain.
    if let CookieDomain::Suffix(name) = &cookie.domain
        && !name.contains('.')
    {
        cookie.domain = CookieDomain::HostOnly(name.clone());
    }
    cookie.domain.matches(url).then_some(cookie)
}

fn identity<'a>(cookie: &'a Cookie) -> (&'a str, Option<Cow<'a, str>>, &'a str) {
    (cookie.name(), cookie.domain.as_cow(), &cookie.path)
}

/// The library would also send a `Secure` cookie to localhost without TLS.
fn belongs_to(cookie: &Cookie, url: &Url) -> bool {
    cookie.matches(url) && (cookie.secure() != Some(true) || url.scheme() == "https")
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
    fn localhost_may_name_itself_and_needs_tls_for_a_secure_cookie() {
        let url = Url::parse("http://localhost/").unwrap();
        for (line, goes) in [("a=1; Domain=localhost", true), ("a=1; Secure", false)] {
            let cookie = parse(&HeaderValue::from_static(line), &url).unwrap();
            assert_eq!(belongs_to(&cookie, &url), goes, "{line}");
        }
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
