//! The flags that say how to read a Kafka topic.

use std::time::SystemTime;

use crate::cli::Exit;

#[derive(Clone, Copy, PartialEq)]
enum StartFlag {
    Earliest,
    Latest,
    At(SystemTime),
}

#[derive(Default, PartialEq, clap::Args)]
#[command(next_help_heading = "Kafka")]
pub(crate) struct KafkaFlags {
    /// A property of librdkafka, such as security.protocol=SASL_SSL or group.id=NAME. Repeatable
    #[arg(long, value_name = "KEY=VALUE")]
    kafka_option: Vec<String>,
    /// The URL of a schema registry, to read Avro
    #[arg(long, value_name = "URL")]
    kafka_registry: Option<String>,
    /// The registry's login: user=NAME and password=SECRET, or token=SECRET. Repeatable
    #[arg(long, value_name = "KEY=VALUE", requires = "kafka_registry")]
    kafka_registry_auth: Vec<String>,
    /// Where a new job begins: earliest, latest or a time such as 2026-05-01T12:00:00Z [default:
    /// earliest]
    #[arg(long, value_name = "WHERE", value_parser = parse_start)]
    kafka_start: Option<StartFlag>,
    /// Finish at the end that the topic has when this run starts, instead of following it
    #[arg(long, conflicts_with = "follow")]
    kafka_until_end: bool,
    /// Go on when Kafka has deleted records that the job had not read
    #[arg(long)]
    kafka_skip_deleted: bool,
}

impl KafkaFlags {
    pub(crate) fn expect_none(&self) -> Result<(), Exit> {
        let refusal = || Exit::usage("the --kafka flags need an input kafka://HOST:PORT/TOPIC");
        (*self == Self::default()).then_some(()).ok_or_else(refusal)
    }

    #[cfg(feature = "kafka")]
    pub(crate) fn starts_at_latest(&self) -> bool {
        self.kafka_start == Some(StartFlag::Latest)
    }

    #[cfg(feature = "kafka")]
    pub(crate) fn registry(&self) -> Result<Option<blobflow::kafka::SchemaRegistry>, Exit> {
        let Some(url) = &self.kafka_registry else { return Ok(None) };
        let registry = blobflow::kafka::SchemaRegistry::new(url);
        let login = super::secrets::options("kafka-registry-auth", &self.kafka_registry_auth)?;
        let login =
            std::collections::BTreeMap::from_iter(login.iter().map(|(key, it)| (&**key, it)));
        match Vec::from_iter(login)[..] {
            [] => Ok(Some(registry)),
            [("password", password), ("user", user)] => {
                Ok(Some(registry.basic_auth(user, password)))
            }
            [("token", token)] => Ok(Some(registry.token(token))),
            _ => Err(Exit::usage(
                "--kafka-registry-auth takes user=NAME and password=SECRET, or token=SECRET",
            )),
        }
    }

    /// Adds these settings to `kafka`.
    #[cfg(feature = "kafka")]
    pub(crate) fn apply(
        &self,
        mut kafka: blobflow::kafka::Kafka,
    ) -> Result<blobflow::kafka::Kafka, Exit> {
        use blobflow::kafka::Start;

        for (key, value) in super::secrets::options("kafka-option", &self.kafka_option)? {
            kafka = kafka.option(key, value);
        }
        let start = match self.kafka_start.unwrap_or(StartFlag::Earliest) {
            StartFlag::Earliest => Start::Earliest,
            StartFlag::Latest => Start::Latest,
            StartFlag::At(time) => Start::At(time),
        };
        Ok(kafka.start(start).until_end(self.kafka_until_end).skip_deleted(self.kafka_skip_deleted))
    }
}

fn parse_start(text: &str) -> Result<StartFlag, &'static str> {
    let time = |text: &str| humantime::parse_rfc3339_weak(text).map(StartFlag::At);
    match text {
        "earliest" => Ok(StartFlag::Earliest),
        "latest" => Ok(StartFlag::Latest),
        _ => time(text)
            .or_else(|_| time(&format!("{text} 00:00:00")))
            .map_err(|_| "use earliest, latest, or a UTC time such as 2026-05-01T12:00:00Z"),
    }
}
