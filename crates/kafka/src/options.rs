//! The properties that librdkafka is given, and the secrets among them.

use std::collections::BTreeMap;
use std::fmt;

use rdkafka::ClientConfig;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::error::KafkaError as ClientError;

use crate::setting::{OPTION, START};
use crate::{Kafka, KafkaError};

/// The checkpoint alone decides what is read, so a user cannot change these.
const FIXED: [(&str, &str); 6] = [
    ("allow.auto.create.topics", "false"),
    ("auto.offset.reset", "error"),
    ("enable.auto.commit", "false"),
    ("enable.auto.offset.store", "false"),
    ("enable.partition.eof", "true"),
    ("isolation.level", "read_committed"),
];
const ADDRESS: [&str; 2] = ["bootstrap.servers", "metadata.broker.list"];

/// For every client.
const COMMON: [(&str, &str); 3] = [
    ("allow.auto.create.topics", "false"),
    ("client.id", "blobflow"),
    ("enable.metrics.push", "false"),
];

const DEFAULTS: [(&str, &str); 4] = [
    ("check.crcs", "true"),
    // What one task reads ahead while the sink is slow.
    ("queued.max.messages.kbytes", "16384"),
    // With the default of a second, that buffer would run dry each time it has been full.
    ("fetch.queue.backoff.ms", "10"),
    // Every other request to a broker waits behind a fetch.
    ("fetch.wait.max.ms", "100"),
];

#[derive(Clone, Default)]
pub(crate) struct Options(pub BTreeMap<String, String>);

impl Options {
    /// The parts of librdkafka whose debug log the user has asked for.
    pub fn debug(&self) -> Option<&str> {
        self.0.get("debug").map(String::as_str).filter(|parts| !parts.is_empty())
    }

    /// Hides the value of every secret option in a message from librdkafka.
    pub fn redact(&self, message: &str) -> String {
        const SECRET: [&str; 7] =
            ["password", "passphrase", "secret", "key.pem", "token", "jaas", "oauthbearer.config"];
        let is_secret = |key: &str| SECRET.iter().any(|word| key.contains(word));
        let secrets = self.0.iter().filter(|(key, value)| is_secret(key) && !value.is_empty());
        secrets.fold(message.to_owned(), |message, (_, value)| message.replace(value, "[hidden]"))
    }

    /// Why librdkafka refuses these options. The error's own text would show the value.
    pub fn refusal(&self, error: ClientError) -> KafkaError {
        let cause = match error {
            ClientError::ClientConfig(_, cause, ..) | ClientError::ClientCreation(cause) => cause,
            _ => "a key or a value holds a NUL character".to_owned(),
        };
        // A secret in Base64 that was given without its key is a key whose value is padding.
        let keys = self.0.iter().filter(|(_, value)| value.trim_matches('=').is_empty());
        let cause =
            keys.fold(cause, |cause, (key, _)| cause.replace(&format!("\"{key}\""), "[hidden]"));
        let lacks_tls =
            !cfg!(feature = "tls") && (cause.contains("OpenSSL") || cause.contains("SCRAM"));
        let hint = if lacks_tls { "; build blobflow with the feature `kafka-tls`" } else { "" };
        KafkaError::setting(format!("{OPTION} is refused: {}{hint}", self.redact(&cause)))
    }
}

impl fmt::Debug for Options {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.debug_set().entries(self.0.keys()).finish()
    }
}

impl Kafka {
    /// The properties of the source's consumer.
    pub(crate) fn config(&self) -> Result<ClientConfig, KafkaError> {
        let group = format!("blobflow-{}", self.topic);
        let mut config =
            self.client_config(&[&DEFAULTS[..], &FIXED, &[("group.id", &*group)]].concat())?;
        // The client learns from this log that the topic has a new id.
        let debug: Vec<_> = self.options.debug().into_iter().chain(["metadata"]).collect();
        config.set("debug", debug.join(","));
        Ok(config)
    }

    /// The user's options on top of `defaults`.
    pub(crate) fn client_config(
        &self,
        defaults: &[(&str, &str)],
    ) -> Result<ClientConfig, KafkaError> {
        self.check_address()?;
        let mut config = ClientConfig::new();
        config.set_log_level(RDKafkaLogLevel::Debug);
        config.set(ADDRESS[0], &self.brokers);
        config.extend(COMMON.iter().chain(defaults).map(|it| (it.0.to_owned(), it.1.to_owned())));
        // An OpenSSL that is linked in does not know where this system keeps its certificates.
        if cfg!(feature = "tls") && !self.options.0.keys().any(|key| key.starts_with("ssl.ca.")) {
            config.set("ssl.ca.location", "probe");
        }
        for (key, value) in &self.options.0 {
            let name = key.strip_prefix("topic.").unwrap_or(key);
            // A mistyped `=` leaves the value in the key, and librdkafka's refusal would show it.
            if !key.chars().all(|it| it.is_ascii_alphanumeric() || "._-".contains(it)) {
                return Err(KafkaError::setting(format!(
                    "a key of {OPTION} is no property's name; is it joined to its value?"
                )));
            }
            let problem = match FIXED.iter().find(|it| it.0 == name) {
                _ if ADDRESS.contains(&name) => {
                    "the brokers are a part of the topic's address".into()
                }
                Some((_, fixed)) if fixed != value => format!(
                    "blobflow keeps the offsets itself, and reads only committed transactions; \
                     {START} says where a new job begins"
                ),
                _ => {
                    config.set(key, value);
                    continue;
                }
            };
            return Err(KafkaError::setting(format!("{OPTION} cannot set {key}: {problem}")));
        }
        Ok(config)
    }
}
