//! The settings that this crate's messages name. None is ever stored, since each interface spells
//! them its own way.

blobflow_runtime::settings! {
    ALLOW_BUCKET = "FetcherBuilder::allow_bucket", "allow-bucket";
    ALLOW_FILES = "FetcherBuilder::allow_files", "allow-files";
    BANDWIDTH = "FetcherBuilder::bandwidth", "bandwidth";
    CA_CERT = "FetcherBuilder::ca_cert", "ca-cert";
    CONCURRENCY = "FetcherBuilder::concurrency", "concurrency";
    CONNECT_TIMEOUT = "FetcherBuilder::connect_timeout", "connect-timeout";
    DENY_HOSTS = "FetcherBuilder::deny_hosts", "deny-hosts";
    DNS_SERVER = "FetcherBuilder::dns_server", "dns-server";
    HEADER = "FetcherBuilder::header", "header";
    HOST_CONCURRENCY = "FetcherBuilder::host_concurrency", "host-concurrency";
    HOST_RATE = "FetcherBuilder::host_rate", "host-rate";
    IDLE_TIMEOUT = "FetcherBuilder::idle_timeout", "idle-timeout";
    MAX_FAILURE_RATIO = "FetcherBuilder::max_failure_ratio", "max-failure-ratio";
    MAX_SIZE = "FetcherBuilder::max_size", "max-size";
    MEMORY = "FetcherBuilder::memory", "memory";
    PUBLIC_ONLY = "FetcherBuilder::public_only", "public-only";
    RATE = "FetcherBuilder::rate", "rate";
    TIMEOUT = "FetcherBuilder::timeout", "timeout";
    USER_AGENT = "FetcherBuilder::user_agent", "user-agent";

    // These belong to the jobs that fetch or transform.
    ADD_COLUMNS = "add_columns", "add-columns";
    FETCH = "fetch", "fetch";
    NULL_ON_FETCH_FAILURE = "null_on_fetch_failure", "null-on-fetch-failure";
    NULL_ON_MISSING = "null_on_missing", "null-on-missing";
    STAGING = "staging", "staging";
    VERIFY_HASH = "verify_hash", "verify-hash";
    JOB_MEMORY = "memory", "memory";
}
