//! What every other folder stands on: the classes of failure, the fetcher's configuration, the
//! rules for addresses, and the process's limits, threads and timers.

mod addresses;
mod config;
mod deny_list;
mod error;
mod limits;
mod metrics;
mod opener;
mod threads;
mod urls;
mod watch;

pub(crate) use addresses::{Network, Reach, is_public, refuse_link_local};
pub use config::SettingError;
pub(crate) use config::{
    FetcherConfig, KEEP_ENCODING_RULE, MAX_SIZE_RULE, PUBLIC_ONLY_RULE, ProxyChoice,
    ROBOTS_TAGS_RULE, ROBOTS_TXT_RULE,
};
pub(crate) use deny_list::DenyList;
pub(crate) use error::{
    BUCKET_NOT_ALLOWED, BoxError, FOLDER_NOT_ALLOWED, Fault, NO_SCHEME, NOT_PUBLIC, OVER_BUDGET,
    SEVERAL_URLS, cut_short,
};
pub use error::{FetchError, LinkError, LocalFault, NullPolicy, Reason};
pub(crate) use limits::{
    Limits, MOST_SPILL_WRITES, Shortage, default_concurrency, is_out_of_descriptors,
};
pub(crate) use metrics::{Metrics, Waiting};
pub use opener::{ByteRange, ByteStream, Opener, StreamError};
#[cfg(test)]
pub(crate) use threads::MOST_FILE_READS;
pub(crate) use threads::{Threads, event_loops};
pub use urls::split_urls;
pub(crate) use urls::{
    authority, is_http, port, redact, redact_message, redact_text, split_port, unescaped,
};
pub(crate) use watch::{Watch, jittered};
