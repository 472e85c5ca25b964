//! The fetcher's settings.

use std::collections::{BTreeMap, HashMap};
use std::fmt::Display;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use blobflow_storage::Storage;

use super::deny_list::DenyList;
use super::opener::Opener;

/// A setting that a [`FetcherBuilder`](crate::FetcherBuilder) cannot use.
#[derive(Debug, thiserror::Error)]
#[error("invalid {setting}: {problem}")]
pub struct SettingError {
    setting: String,
    problem: String,
}

impl SettingError {
    pub(crate) fn new(setting: impl Display, problem: impl Display) -> Self {
        Self { setting: setting.to_string(), problem: problem.to_string() }
    }
}

#[derive(Clone)]
pub(crate) enum ProxyChoice {
    Environment,
    None,
    Url(String),
}

#[derive(Clone)]
pub(crate) struct FetcherConfig {
    /// `None` follows `memory`.
    pub concurrency: Option<usize>,
    pub host_concurrency: usize,
    pub timeout: Duration,
    pub connect_timeout: Duration,
    pub idle_timeout: Duration,
    pub retries: u32,
    pub backoff: Duration,
    pub max_size: u64,
    pub max_failure_ratio: f64,
    pub memory: u64,
    pub spill_threshold: u64,
    pub allowed_dirs: Vec<PathBuf>,
    pub allowed_buckets: Vec<String>,
    pub storage: Storage,
    pub public_only: bool,
    pub deny_files: Vec<PathBuf>,
    /// What `deny_files` hold, once they have been read.
    pub denied: Arc<DenyList>,
    pub openers: HashMap<String, Arc<dyn Opener>>,
    pub rate: Option<f64>,
    pub host_rate: Option<f64>,
    pub bandwidth: Option<u64>,
    pub dns_servers: Vec<SocketAddr>,
    pub user_agent: String,
    /// Host pattern, name and value.
    pub headers: Vec<[String; 3]>,
    pub proxy: ProxyChoice,
    pub ca_certs: Vec<PathBuf>,
    pub insecure: bool,
    pub robots_tags: Vec<String>,
    pub robots_txt: bool,
    pub robots_lifetime: Duration,
    pub keep_encoding: bool,
    /// The rules that the user has set, by name.
    pub rules: BTreeMap<&'static str, String>,
}

impl Default for FetcherConfig {
    fn default() -> Self {
        Self {
            concurrency: None,
            host_concurrency: 64,
            timeout: Duration::from_secs(600),
            connect_timeout: Duration::from_secs(10),
            idle_timeout: Duration::from_secs(30),
            retries: 3,
            backoff: Duration::from_millis(250),
            max_size: 16 << 30,
            max_failure_ratio: 0.9,
            memory: 256 << 20,
            spill_threshold: 1 << 20,
            allowed_dirs: Vec::new(),
            allowed_buckets: Vec::new(),
            storage: Storage::default(),
            public_only: false,
            deny_files: Vec::new(),
            denied: Arc::default(),
            openers: HashMap::new(),
            rate: None,
            host_rate: None,
            bandwidth: None,
            dns_servers: Vec::new(),
            user_agent: concat!("blobflow/", env!("CARGO_PKG_VERSION")).into(),
            headers: Vec::new(),
            proxy: ProxyChoice::Environment,
            ca_certs: Vec::new(),
            insecure: false,
            robots_tags: vec!["noai".into(), "noimageai".into()],
            robots_txt: false,
            robots_lifetime: Duration::from_secs(24 * 3600),
            keep_encoding: false,
            rules: BTreeMap::new(),
        }
    }
}

// The names under which a dataset stores the rules.
pub(crate) const MAX_SIZE_RULE: &str = "max-size";
pub(crate) const PUBLIC_ONLY_RULE: &str = "public-only";
pub(crate) const ROBOTS_TXT_RULE: &str = "robots-txt";
pub(crate) const ROBOTS_TAGS_RULE: &str = "robots-tags";
pub(crate) const KEEP_ENCODING_RULE: &str = "keep-encoding";
