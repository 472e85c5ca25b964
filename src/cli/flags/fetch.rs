//! The flags that set up the fetcher.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use blobflow::fetch::{Fetcher, FetcherBuilder};
use blobflow::storage::Storage;
use bytesize::ByteSize;
use clap::builder::{OsStringValueParser, TypedValueParser};
use humantime::parse_duration;

use super::secrets;
use super::table::{STORAGE, storage_with};
use crate::cli::{Exit, Given};

#[derive(clap::Args)]
#[command(next_help_heading = "Fetching")]
pub(crate) struct FetchFlags {
    /// Fetches in flight, for the whole process [default: 2048, or down to 512 with less --memory]
    #[arg(long, value_name = "N")]
    concurrency: Option<usize>,
    /// Fetches in flight to one host
    #[arg(long, default_value_t = 64, value_name = "N")]
    host_concurrency: usize,
    /// Requests a second to one host [default: no limit]
    #[arg(long, value_name = "N")]
    host_rate: Option<f64>,
    /// Requests a second over all hosts [default: no limit]
    #[arg(long, value_name = "N")]
    rate: Option<f64>,
    /// Bytes a second over all hosts, such as 50MB [default: no limit]
    #[arg(long, value_name = "SIZE")]
    bandwidth: Option<ByteSize>,
    /// One object's deadline from its first request, retries included
    #[arg(long, default_value = "10m", value_parser = parse_duration, value_name = "TIME")]
    timeout: Duration,
    /// The time to connect, with the TLS handshake
    #[arg(long, default_value = "10s", value_parser = parse_duration, value_name = "TIME")]
    connect_timeout: Duration,
    /// The longest silence in a response
    #[arg(long, default_value = "30s", value_parser = parse_duration, value_name = "TIME")]
    idle_timeout: Duration,
    /// Further tries after a connection error, 408, 429 or a transient 5xx
    #[arg(long, default_value_t = 3, value_name = "N")]
    retries: u32,
    /// A larger object is a fetch failure [default: 16GiB]
    #[arg(long, value_name = "SIZE")]
    max_size: Option<ByteSize>,
    /// Stop when more than this share of the last 1,000 fetches were fetch failures
    #[arg(long, default_value_t = 0.9, value_name = "SHARE")]
    max_failure_ratio: f64,
    /// Memory for bodies not yet written. --distinct and --skip-existing take a quarter
    #[arg(long, default_value = "256MiB", value_name = "SIZE")]
    pub memory: ByteSize,
    /// A larger body goes to a spill file
    #[arg(long, default_value = "1MiB", value_name = "SIZE")]
    spill_threshold: ByteSize,

    /// Let lists name files under this folder. Repeatable
    #[arg(long, value_name = "DIR", help_heading = "Network")]
    allow_files: Vec<PathBuf>,
    /// Let lists name objects in s3://BUCKET or under s3://BUCKET/FOLDER. Repeatable
    #[arg(long, value_name = "URL", help_heading = STORAGE)]
    allow_bucket: Vec<String>,
    /// A setting for fetched objects, which then take no --storage-option. Repeatable
    #[arg(long, value_name = "KEY=VALUE", help_heading = STORAGE)]
    fetch_storage_option: Vec<String>,
    /// Refuse loopback and private addresses [default: if the dataset's first hosts are public]
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    #[arg(value_name = "BOOL", hide_possible_values = true, help_heading = "Network")]
    public_only: Option<bool>,
    /// Refuse the names, addresses, ranges, url:URLs and SHA-256s in this file, one on each line. '' for none. Repeatable
    #[arg(long, value_name = "FILE", help_heading = "Network")]
    #[arg(value_parser = OsStringValueParser::new().map(PathBuf::from))]
    deny_hosts: Vec<PathBuf>,
    /// Ask this server instead of the system's. Repeatable
    #[arg(long, value_name = "IP[:PORT]", value_parser = parse_dns_server, help_heading = "Network")]
    dns_server: Vec<SocketAddr>,
    /// [default: blobflow/VERSION]
    #[arg(long, value_name = "TEXT", help_heading = "Network")]
    user_agent: Option<String>,
    /// Send a header to one host, such as 'cdn.example.com=Authorization: Bearer x', or to
    /// all, such as '*=Referer: URL'. Repeatable
    #[arg(long, value_name = "HOST=NAME:VALUE", help_heading = "Network")]
    header: Vec<String>,
    /// Also trust the certificates in this PEM file. Repeatable
    #[arg(long, value_name = "FILE", help_heading = "Network")]
    ca_cert: Vec<PathBuf>,
    /// Accept any TLS certificate
    #[arg(long, help_heading = "Network")]
    insecure: bool,
    /// The X-Robots-Tag directives that opt an object out. '' for none [default: noai,noimageai]
    #[arg(long, value_name = "A,B", help_heading = "Network")]
    robots_tags: Option<String>,
    /// Obey each host's robots.txt
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    #[arg(value_name = "BOOL", hide_possible_values = true, help_heading = "Network")]
    robots_txt: Option<bool>,
    /// Store bodies as sent, without undoing their Content-Encoding
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    #[arg(value_name = "BOOL", hide_possible_values = true, help_heading = "Network")]
    keep_encoding: Option<bool>,
}

impl FetchFlags {
    /// `storage` serves fetched objects, unless they have options of their own. `reserved` is the
    /// part of `--memory` that is not for bodies.
    pub(crate) fn fetcher(&self, mut storage: Storage, reserved: u64) -> Result<Fetcher, Exit> {
        if !secrets::options("fetch-storage-option", &self.fetch_storage_option)?.is_empty() {
            storage = storage_with("fetch-storage-option", &self.fetch_storage_option)?;
        }
        let fetcher = Fetcher::builder()
            .given(self.concurrency, FetcherBuilder::concurrency)
            .storage(storage)
            .host_concurrency(self.host_concurrency)
            .timeout(self.timeout)
            .connect_timeout(self.connect_timeout)
            .idle_timeout(self.idle_timeout)
            .retries(self.retries)
            .max_failure_ratio(self.max_failure_ratio)
            .memory(self.memory.0 - reserved)
            .spill_threshold(self.spill_threshold.0)
            .insecure(self.insecure)
            // These have no default here, so that a job can take them from its dataset.
            .given(self.max_size.iter().map(|size| size.0), FetcherBuilder::max_size)
            .given(self.public_only, FetcherBuilder::public_only)
            .given(self.robots_txt, FetcherBuilder::robots_txt)
            .given(self.robots_tags.iter().map(|it| it.split(',')), FetcherBuilder::robots_tags)
            .given(self.keep_encoding, FetcherBuilder::keep_encoding)
            .given(self.host_rate, FetcherBuilder::host_rate)
            .given(self.rate, FetcherBuilder::rate)
            .given(self.bandwidth.iter().map(|size| size.0), FetcherBuilder::bandwidth)
            .given(&self.allow_files, FetcherBuilder::allow_files)
            .given(&self.allow_bucket, FetcherBuilder::allow_bucket)
            .given(&self.deny_hosts, FetcherBuilder::deny_hosts)
            .given(self.dns_server.iter().copied(), FetcherBuilder::dns_server)
            .given(&self.user_agent, FetcherBuilder::user_agent)
            .given(&self.ca_cert, FetcherBuilder::ca_cert);
        let form = "HOST=NAME:VALUE, as in 'example.com=Name: value', with * for all hosts";
        let headers = secrets::parsed("header", &self.header, form, |host, rest| {
            // With no value, the shell has split it off, and it would be taken for an input.
            let (name, value) = rest.split_once(':').filter(|(_, value)| !value.is_empty())?;
            Some(([host, name.trim()].map(str::to_ascii_lowercase), value.to_owned()))
        })?;
        let fetcher =
            fetcher.given(&headers, |it, ([host, name], value)| it.header(host, name, value));
        fetcher.build().map_err(Exit::usage)
    }
}

fn parse_dns_server(text: &str) -> Result<SocketAddr, std::net::AddrParseError> {
    text.parse::<IpAddr>().map(|ip| (ip, 53).into()).or_else(|_| text.parse())
}
