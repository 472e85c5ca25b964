//! `blobflow ingest kafka://HOST:PORT/TOPIC`

use blobflow::Ingest;
use blobflow::sink::BlobSink;
use blobflow::table::Table;

use super::Flags;
use crate::cli::Exit;

impl Flags {
    /// The job that reads the topic at `url`, and its name.
    #[cfg(feature = "kafka")]
    pub(super) fn ingest_topic(
        &self,
        url: &str,
        table: &Table,
        sink: BlobSink,
    ) -> Result<(Ingest, String), Exit> {
        let kafka = blobflow::kafka::Kafka::from_url(url).map_err(Exit::usage)?;
        // The brokers are left out. Under a new list of them, a new job would repeat every row.
        let derived = || {
            let hash = xxhash_rust::xxh3::xxh3_64(kafka.topic().as_bytes());
            format!("kafka-{:.24}-{hash:016x}", kafka.topic().replace('.', "-"))
        };
        let name = self.job.clone().unwrap_or_else(derived);
        let job = self.job.as_deref().unwrap_or(kafka.topic());
        let group = format!("blobflow-{}-{job}", table.name());
        let rows = self.input.rows(self.kafka.apply(kafka.option("group.id", group))?);
        let columns = self.sink.columns()?;
        let rows = columns.iter().fold(rows, |rows, (source, _)| rows.require(*source));
        Ok((Ingest::from_kafka(rows, sink), name))
    }

    #[cfg(not(feature = "kafka"))]
    pub(super) fn ingest_topic(
        &self,
        _: &str,
        _: &Table,
        _: BlobSink,
    ) -> Result<(Ingest, String), Exit> {
        Err(Exit::usage(
            "this blobflow cannot read Kafka; install the wheel, or build with `--features kafka`",
        ))
    }
}
