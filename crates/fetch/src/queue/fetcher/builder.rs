//! Sets a fetcher up, and checks its settings once.

use std::fmt::Display;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use blobflow_storage::{SCHEMES, Storage};

use super::handle::Fetcher;
use super::objects::Objects;
use crate::base::{
    FetcherConfig, KEEP_ENCODING_RULE, MAX_SIZE_RULE, Opener, PUBLIC_ONLY_RULE, ProxyChoice,
    ROBOTS_TAGS_RULE, ROBOTS_TXT_RULE, SettingError,
};
use crate::setting::{
    ALLOW_FILES, BANDWIDTH, CONCURRENCY, CONNECT_TIMEOUT, DENY_HOSTS, HOST_CONCURRENCY, HOST_RATE,
    IDLE_TIMEOUT, MAX_FAILURE_RATIO, RATE, TIMEOUT,
};

/// Stands for "no limit", and can still be added to an instant.
const A_CENTURY: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

/// Sets up a [`Fetcher`].
#[derive(Default)]
#[must_use]
pub struct FetcherBuilder(pub(crate) FetcherConfig);

impl Fetcher {
    /// Starts from the defaults.
    pub fn builder() -> FetcherBuilder {
        FetcherBuilder::default()
    }
}

impl FetcherBuilder {
    /// The most fetches in flight at once. It is lowered to fit the limit on open files.
    ///
    /// The default is one for each 128 KiB of [`memory`](Self::memory), from 512 to 2,048.
    pub fn concurrency(mut self, fetches: usize) -> Self {
        self.0.concurrency = Some(fetches);
        self
    }

    /// The most fetches in flight for one scheme, host and port (64).
    pub fn host_concurrency(mut self, fetches: usize) -> Self {
        self.0.host_concurrency = fetches;
        self
    }

    /// One object's deadline from its first request, retries included (10 minutes).
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.0.timeout = timeout.min(A_CENTURY);
        self
    }

    /// The time to connect, with the TLS handshake (10 seconds).
    pub fn connect_timeout(mut self, timeout: Duration) -> Self {
        self.0.connect_timeout = timeout.min(A_CENTURY);
        self
    }

    /// The longest silence in a response (30 seconds).
    pub fn idle_timeout(mut self, timeout: Duration) -> Self {
        self.0.idle_timeout = timeout.min(A_CENTURY);
        self
    }

    /// Further tries after a connection error, 408, 429 or a transient 5xx (3).
    /// Apart from these, a body that breaks off is resumed up to five times.
    pub fn retries(mut self, retries: u32) -> Self {
        self.0.retries = retries;
        self
    }

    /// The delay before the first retry (250 ms). It doubles up to 32 times this, with jitter.
    pub fn backoff(mut self, delay: Duration) -> Self {
        self.0.backoff = delay.min(Duration::from_secs(3600));
        self
    }

    /// The largest object in decoded bytes (16 GiB). A larger one is a fetch failure.
    pub fn max_size(mut self, bytes: u64) -> Self {
        self.0.max_size = bytes;
        self.with_rule(MAX_SIZE_RULE, bytes)
    }

    /// Fails the job when more than this share of the last 1,000 fetches were fetch failures
    /// (0.9). A ratio of 1 never does, not even if the name server is down or no value is a URL.
    pub fn max_failure_ratio(mut self, ratio: f64) -> Self {
        self.0.max_failure_ratio = ratio;
        self
    }

    /// The memory for all downloaded bodies together (256 MiB). Beyond it they spill to disk.
    pub fn memory(mut self, bytes: u64) -> Self {
        self.0.memory = bytes;
        self
    }

    /// The largest body that is kept in memory (1 MiB). A larger one spills to disk.
    pub fn spill_threshold(mut self, bytes: u64) -> Self {
        self.0.spill_threshold = bytes;
        self
    }

    /// Lets paths and `file:` URLs be read under `dir`, with symlinks resolved. Repeatable.
    ///
    /// From Linux 5.6, a read stays under the folder even if someone swaps folders in it during the
    /// run.
    pub fn allow_files(mut self, dir: impl Into<PathBuf>) -> Self {
        self.0.allowed_dirs.push(dir.into());
        self
    }

    /// Lets objects be read in `s3://BUCKET`, or only under `s3://BUCKET/FOLDER`. Repeatable.
    pub fn allow_bucket(mut self, url: impl Into<String>) -> Self {
        self.0.allowed_buckets.push(url.into());
        self
    }

    /// The endpoint and the credentials for the allowed buckets.
    pub fn storage(mut self, storage: Storage) -> Self {
        self.0.storage = storage;
        self
    }

    /// Whether to refuse loopback and private addresses. Link-local ones are always refused.
    ///
    /// By default they are refused if the hosts of a dataset's first rows are public.
    pub fn public_only(mut self, public_only: bool) -> Self {
        self.0.public_only = public_only;
        self.with_rule(PUBLIC_ONLY_RULE, public_only)
    }

    /// Refuses the hosts in this file, on redirects too. Repeatable.
    ///
    /// Each line has a name, which covers its subdomains, an IP address or a range such as
    /// `192.0.2.0/24`. URLs, the lines of a hosts file and `#` comments are understood too.
    /// A line `url:URL` refuses that URL alone, and a SHA-256 in hex refuses that body.
    /// The lists that a dataset records apply as well, unless the only path given is empty.
    pub fn deny_hosts(mut self, file: impl Into<PathBuf>) -> Self {
        self.0.deny_files.push(file.into());
        self
    }

    /// Has `opener` read the URIs that start with `name:`.
    pub fn scheme(mut self, name: &str, opener: impl Opener) -> Self {
        self.0.openers.insert(name.to_ascii_lowercase(), Arc::new(opener));
        self
    }

    /// The most requests per second to each host. There is no limit by default.
    pub fn host_rate(mut self, requests_per_second: f64) -> Self {
        self.0.host_rate = Some(requests_per_second);
        self
    }

    /// Requests a second at most, over all hosts. There is no limit by default.
    pub fn rate(mut self, requests_per_second: f64) -> Self {
        self.0.rate = Some(requests_per_second);
        self
    }

    /// The most body bytes per second, over all hosts. There is no limit by default.
    pub fn bandwidth(mut self, bytes_per_second: u64) -> Self {
        self.0.bandwidth = Some(bytes_per_second);
        self
    }

    /// Asks this name server in place of the system's. Repeatable.
    pub fn dns_server(mut self, server: SocketAddr) -> Self {
        self.0.dns_servers.push(server);
        self
    }

    /// The `User-Agent` (`blobflow/VERSION`). Its first word is our name in robots rules.
    pub fn user_agent(mut self, user_agent: impl Into<String>) -> Self {
        self.0.user_agent = user_agent.into();
        self
    }

    /// Sends a header to `host` alone, which is `NAME`, `NAME:PORT` or `*.DOMAIN`. Repeatable.
    ///
    /// `*` sends it to every host that has no header of that name. It is refused for credentials.
    /// Any other header follows only the redirects of hosts that have received it.
    pub fn header(mut self, host: &str, name: &str, value: &str) -> Self {
        self.0.headers.push([host, name, value].map(|part| part.trim().to_owned()));
        self
    }

    /// Sends every request through this HTTP or SOCKS5 proxy, whatever the proxy variables say.
    pub fn proxy(mut self, url: impl Into<String>) -> Self {
        self.0.proxy = ProxyChoice::Url(url.into());
        self
    }

    /// Ignores `HTTP_PROXY`, `HTTPS_PROXY` and `ALL_PROXY`.
    pub fn no_proxy(mut self) -> Self {
        self.0.proxy = ProxyChoice::None;
        self
    }

    /// Trusts the certificates in this PEM file, besides the system's. Repeatable.
    pub fn ca_cert(mut self, file: impl Into<PathBuf>) -> Self {
        self.0.ca_certs.push(file.into());
        self
    }

    /// Accepts any certificate, so that anyone on the network path can pose as any host.
    pub fn insecure(mut self, insecure: bool) -> Self {
        self.0.insecure = insecure;
        self
    }

    /// The `X-Robots-Tag` directives that opt out (`noai` and `noimageai`). Empty means none.
    pub fn robots_tags(mut self, tags: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        let tags = tags.into_iter().map(|tag| tag.as_ref().trim().to_ascii_lowercase());
        self.0.robots_tags = tags.filter(|tag| !tag.is_empty()).collect();
        let tags = self.0.robots_tags.join(",");
        self.with_rule(ROBOTS_TAGS_RULE, tags)
    }

    /// Reads each host's `robots.txt` and obeys it. Off by default.
    ///
    /// The file is read again after a day. While it cannot be read, the earlier rules stand.
    /// Without any, the host's rows wait up to 30 s, and then fail as `robots_unreachable` until a
    /// later try succeeds.
    pub fn robots_txt(mut self, obey: bool) -> Self {
        self.0.robots_txt = obey;
        self.with_rule(ROBOTS_TXT_RULE, obey)
    }

    /// Stores a body as it was sent, without undoing its `Content-Encoding`. Off by default.
    ///
    /// A compressed file that its server labels as encoded, such as a `.tar.gz`, is kept either way.
    pub fn keep_encoding(mut self, keep: bool) -> Self {
        self.0.keep_encoding = keep;
        self.with_rule(KEEP_ENCODING_RULE, keep)
    }

    fn with_rule(mut self, name: &'static str, value: impl Display) -> Self {
        self.0.rules.insert(name, value.to_string());
        self
    }

    /// Checks the settings. It needs no runtime and opens no connection.
    pub fn build(self) -> Result<Fetcher, SettingError> {
        let mut settings = self.0;
        let denied = Arc::make_mut(&mut settings.denied).add_files(&settings.deny_files);
        denied.map_err(|problem| SettingError::new(DENY_HOSTS, problem))?;
        let positive = [
            (CONCURRENCY, settings.concurrency != Some(0)),
            (HOST_CONCURRENCY, settings.host_concurrency > 0),
            (TIMEOUT, !settings.timeout.is_zero()),
            (CONNECT_TIMEOUT, !settings.connect_timeout.is_zero()),
            (IDLE_TIMEOUT, !settings.idle_timeout.is_zero()),
            (HOST_RATE, settings.host_rate.is_none_or(|rate| rate > 0.0)),
            (RATE, settings.rate.is_none_or(|rate| rate > 0.0)),
            (BANDWIDTH, settings.bandwidth != Some(0)),
        ];
        if let Some((setting, _)) = positive.into_iter().find(|(_, holds)| !holds) {
            return Err(SettingError::new(setting, "it must be more than zero"));
        }
        if !(0.0..=1.0).contains(&settings.max_failure_ratio) {
            return Err(SettingError::new(MAX_FAILURE_RATIO, "it must be from 0 to 1"));
        }
        for name in settings.openers.keys() {
            let parsed = url::Url::parse(&format!("{name}://host/"));
            let is_scheme = parsed.is_ok_and(|url| url.scheme() == name);
            if !is_scheme || matches!(name.as_str(), "http" | "https" | "file") {
                let problem = format!("`{name}` is built in, or is no name for a URL scheme");
                return Err(SettingError::new("scheme", problem));
            }
        }
        let objects = Objects::new(&settings.storage, &settings.allowed_buckets)?;
        for scheme in SCHEMES {
            settings.openers.entry((*scheme).into()).or_insert_with(|| Arc::new(objects.clone()));
        }
        for dir in &mut settings.allowed_dirs {
            *dir = dir.canonicalize().map_err(|error| {
                SettingError::new(ALLOW_FILES, format!("{}: {error}", dir.display()))
            })?;
        }
        Fetcher::new(settings, None)
    }
}
