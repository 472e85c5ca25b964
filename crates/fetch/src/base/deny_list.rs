//! The hosts, URLs and bodies that the user has forbidden, read from files with one on each line.

use std::collections::HashSet;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use encoding_rs::UTF_8;
use ipnet::IpNet;
use url::{Host, Position, Url};

use super::addresses::unwrap_v4;
use super::error::LinkError;
use super::urls::{is_http, port, split_port};

#[derive(Clone, Default)]
pub(crate) struct DenyList {
    /// Each is `HOST` or `HOST:PORT`. A name also covers its subdomains.
    hosts: HashSet<Box<str>>,
    ranges: Vec<IpNet>,
    /// Each is without its scheme.
    urls: HashSet<Box<str>>,
    bodies: HashSet<[u8; 32]>,
}

impl DenyList {
    /// An error names the file and the line. An empty path names no file.
    pub fn add_files(&mut self, files: &[PathBuf]) -> Result<(), String> {
        for path in files.iter().filter(|path| !path.as_os_str().is_empty()) {
            self.add_file(path).map_err(|problem| format!("{}: {problem}", path.display()))?;
        }
        Ok(())
    }

    fn add_file(&mut self, path: &Path) -> Result<(), String> {
        let bytes = std::fs::read(path).map_err(|error| error.to_string())?;
        // A byte order mark overrides the encoding.
        let text = UTF_8.decode(&bytes).0.replace("\r\n", "\n");
        for (index, line) in text.split(['\n', '\r']).enumerate() {
            self.add_line(line).ok_or_else(|| {
                let shown: String = line.chars().take(80).collect();
                format!(
                    "line {} is {shown:?}; give one name, address, range, URL or SHA-256 on each line, \
                     and start a comment with #",
                    index + 1
                )
            })?;
        }
        Ok(())
    }

    fn add_line(&mut self, line: &str) -> Option<()> {
        let is_padding = |it: char| "\"',;\u{feff}\u{200b}".contains(it);
        let words =
            line.split('#').next()?.split_whitespace().map(|it| it.trim_matches(is_padding));
        let is_address =
            |word: &&str| word.split('%').next().is_some_and(|it| it.parse::<IpAddr>().is_ok());
        match &words.filter(|word| !word.is_empty()).collect::<Vec<_>>()[..] {
            [] => Some(()),
            // `sha256sum` writes the file's name behind it.
            [first, ..] if let Ok(hash) = hex::FromHex::from_hex(first) => {
                self.bodies.insert(hash);
                Some(())
            }
            &["url:", url] => self.add_url(url),
            [entry]
                if let Some(url) = entry.strip_prefix("url:").filter(|it| it.contains("://")) =>
            {
                self.add_url(url)
            }
            [entry] => self.add(entry),
            // Block lists often have the form of a hosts file: `0.0.0.0 NAME...`.
            [address, names @ ..] if is_address(address) => {
                // Such a file starts with `0.0.0.0 0.0.0.0`. Two other addresses are a mistake.
                let mut names = names.iter().filter(|name| *name != address);
                names.try_for_each(|name| self.add(name).filter(|()| !is_address(name)))
            }
            _ => None,
        }
    }

    fn add_url(&mut self, text: &str) -> Option<()> {
        self.urls.insert(without_scheme(&Url::parse(text).ok().filter(is_http)?).into());
        Some(())
    }

    /// Refuses a URL that is listed itself.
    pub fn check_whole(&self, url: &Url) -> Result<(), LinkError> {
        let is_denied = !self.urls.is_empty() && self.urls.contains(without_scheme(url));
        if is_denied {
            Err(LinkError::denied("the URL is on the deny list".into()))
        } else {
            Ok(())
        }
    }

    pub fn has_bodies(&self) -> bool {
        !self.bodies.is_empty()
    }

    pub fn check_body(&self, sha256: Option<[u8; 32]>) -> Result<(), LinkError> {
        let is_denied = sha256.is_some_and(|hash| self.bodies.contains(&hash));
        if is_denied {
            Err(LinkError::denied("the body is on the deny list".into()))
        } else {
            Ok(())
        }
    }

    fn add(&mut self, entry: &str) -> Option<()> {
        if let Ok(range) = entry.parse() {
            self.ranges.push(range);
            return Some(());
        }
        let key = if let Ok(address) = entry.parse() {
            address_key(address)
        } else {
            // A slash after no scheme may be a mistyped range, or a path that was meant to narrow.
            let (is_url, rest) = entry.split_once("://").map_or((false, entry), |it| (true, it.1));
            let authority =
                if is_url { rest.split(['/', '?']).next()? } else { rest.trim_end_matches('/') };
            let authority = authority.trim_start_matches("*.").trim_start_matches('.');
            let (host, port) = split_port(authority)?;
            let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
            let host = match Host::parse(host).ok()? {
                Host::Domain(name) => {
                    name.bytes().all(is_plain).then(|| name.trim_end_matches('.').to_owned())?
                }
                Host::Ipv4(address) => address_key(address.into()),
                Host::Ipv6(address) => address_key(address.into()),
            };
            host + &port.map(|port| format!(":{port}")).unwrap_or_default()
        };
        self.hosts.insert(key.into());
        Some(())
    }

    /// Checks what the URL spells out. Call it before the name is looked up.
    pub fn check(&self, url: &Url) -> Result<(), LinkError> {
        let port = port(url);
        let is_denied = match url.host() {
            Some(Host::Domain(name)) => {
                let name = Some(name.trim_end_matches('.'));
                let mut domains = std::iter::successors(name, |it| Some(it.split_once('.')?.1));
                domains.any(|domain| self.has(domain, port))
            }
            Some(Host::Ipv4(address)) => self.has_address(address.into(), port),
            Some(Host::Ipv6(address)) => self.has_address(address.into(), port),
            None => false,
        };
        if is_denied { Err(denied(url.host_str().unwrap_or_default())) } else { Ok(()) }
    }

    /// Drops the denied ones from a name's addresses. It is an error if that leaves none.
    pub fn allowed(&self, mut addresses: Vec<IpAddr>, port: u16) -> Result<Vec<IpAddr>, LinkError> {
        let first = addresses.first().copied();
        addresses.retain(|&address| !self.has_address(address, port));
        match first {
            Some(first) if addresses.is_empty() => Err(denied(&first.to_string())),
            _ => Ok(addresses),
        }
    }

    fn has_address(&self, address: IpAddr, port: u16) -> bool {
        let covers =
            |range: &IpNet| range.contains(&address) || range.contains(&unwrap_v4(address));
        self.has(&address_key(address), port) || self.ranges.iter().any(covers)
    }

    fn has(&self, host: &str, port: u16) -> bool {
        !self.hosts.is_empty()
            && (self.hosts.contains(host) || self.hosts.contains(&*format!("{host}:{port}")))
    }
}

fn without_scheme(url: &Url) -> &str {
    &url[Position::BeforeHost..Position::AfterQuery]
}

fn address_key(address: IpAddr) -> String {
    match unwrap_v4(address) {
        IpAddr::V4(address) => address.to_string(),
        IpAddr::V6(address) => format!("[{address}]"),
    }
}

fn denied(host: &str) -> LinkError {
    LinkError::denied(format!("{host} is on the list of denied hosts"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::Reason;

    fn list(bytes: impl AsRef<[u8]>) -> Result<DenyList, String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        let mut list = DenyList::default();
        list.add_files(&[file.path().into()]).map(|()| list)
    }

    fn denies(list: &DenyList, host: &str) -> bool {
        list.check(&format!("http://{host}/a").parse().unwrap()).is_err()
    }

    #[test]
    fn a_name_is_found_however_it_was_typed_or_saved() {
        let lines = [
            "bad.test",
            "\u{feff} BAD.Test.\t# why\r\n\r\n",
            "# title\r*.bad.test\r",
            "\".bad.test\",",
            "0.0.0.0 0.0.0.0\nfe80::1%lo0 localhost\n0.0.0.0 a.test bad.test",
            "https://bad.test/some/path?x",
            "bad.test:80",
        ];
        let utf16: Vec<_> =
            "\u{feff}bad.test\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
        for list in lines.map(list).into_iter().chain([list(utf16)]).map(Result::unwrap) {
            assert!(
                ["bad.test", "me@Bad.test.", "a.b.bad.test"].iter().all(|it| denies(&list, it))
            );
            assert!(!["notbad.test", "bad.test.org", "0.0.0.0"].iter().any(|it| denies(&list, it)));
        }
    }

    #[test]
    fn addresses_ranges_ports_and_international_names() {
        let list =
            list("192.0.2.1\n2001:db8::1\n198.51.100.0/24\nbücher.test\nport.test:81").unwrap();
        let hosts = "192.0.2.1 0xc0000201 [::ffff:192.0.2.1] [2001:db8:0::1] 198.51.100.9 \
                     xn--bcher-kva.test port.test:81";
        hosts.split(' ').for_each(|host| assert!(denies(&list, host), "{host}"));
        assert!(!["192.0.2.2", "198.51.101.9", "port.test"].iter().any(|it| denies(&list, it)));
        let [denied, other] = ["192.0.2.1", "192.0.2.2"].map(|it| it.parse().unwrap());
        assert_eq!(list.allowed(vec![denied, other], 80), Ok(vec![other]));
        assert_eq!(list.allowed(vec![denied], 80).unwrap_err().reason(), Reason::Refused);
    }

    #[test]
    fn an_unclear_line_is_refused_with_its_number() {
        for line in [
            "a.test b.test",
            "a.test,b.test",
            "||a.test^",
            "a*.test",
            "192.0.2.0/33",
            "192.0.2.1 192.0.2.2",
        ] {
            let problem = list(format!("ok.test\r\n{line}")).err().unwrap();
            assert!(problem.contains(&format!("line 2 is {line:?}")), "{problem}");
        }
    }
}
