//! The fetcher's settings.

use std::collections::{BTreeMap, HashMap};
use std::fmt::Display;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use super::deny_list::DenyList;
use super::opener::Opener;
use blobflow_storage::Storage;

/// A setting that a [`FetcherBuilder`](super::FetcherBuilder) cannot use.
#[derive(Debug, thiserror::Error)]
#[error("invalid {setting}: {problem}")]
pub struct SettingError {
    setting: &'static str,
    problem: String,
}

impl SettingError {
    pub(super) fn new(setting: &'static str, problem: impl Display) -> Self {
        Self { setting, problem: problem.to_string() }
    }
}

#[derive(Clone)]
pub(super) enum ProxyChoice {
    Environment,
    None,
    Url(String),
}

#[derive(Clone)]
pub(super) struct Settings {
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

// The names of the rules.
pub(super) const MAX_SIZE: &str = "max-size";
pub(super) const PUBLIC_ONLY: &str = "public-only";
pub(super) const ROBOTS_TXT: &str = "robots-txt";
pub(super) const ROBOTS_TAGS: &str = "robots-tags";
pub(super) const KEEP_ENCODING: &str = "keep-encoding";
