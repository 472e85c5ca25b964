//! `blobflow ingest kafka://HOST:PORT/TOPIC`

use std::time::SystemTime;

use blobflow::Ingest;
use blobflow::kafka::{Kafka, KafkaError, Start};
use blobflow::runtime::JobError;
use blobflow::sink::BlobSink;
use blobflow::table::Table;

use super::Flags;
use crate::cli::Exit;

/// The job that reads the topic at `url`, and its name.
pub(super) async fn job(
    flags: &Flags,
    url: &str,
    table: &Table,
    sink: BlobSink,
) -> Result<(Ingest, String), Exit> {
    let kafka = Kafka::from_url(url).map_err(Exit::usage)?;
    // The brokers are left out. Under a new list of them, a new job would repeat every row.
    let derived = || {
        let hash = xxhash_rust::xxh3::xxh3_64(kafka.topic().as_bytes());
        format!("kafka-{:.24}-{hash:016x}", kafka.topic().replace('.', "-"))
    };
    let name = flags.job.clone().unwrap_or_else(derived);
    let job = flags.job.as_deref().unwrap_or(kafka.topic());
    let group = format!("blobflow-{}-{job}", table.name());
    let mut kafka = flags.kafka.apply(kafka.option("group.id", group))?;
    if flags.kafka.starts_at_latest() && table.load().await.map_err(Exit::failed)?.is_none() {
        kafka = save_start(flags, kafka, table, &name).await?;
    }
    let rows = flags.input.rows(kafka);
    Ok((Ingest::from_kafka(rows, sink), name))
}

/// Saves the topic's end as the job's first checkpoint. The job itself starts only once a record
/// has given the new table's columns, and by then the end may have moved on.
async fn save_start(flags: &Flags, kafka: Kafka, table: &Table, name: &str) -> Result<Kafka, Exit> {
    let state = match &flags.state_dir {
        Some(dir) => flags.table.storage()?.state_dir(dir.join(name)).map_err(Exit::usage)?,
        None if table.has_folder() => table.state_dir(name),
        None => return Ok(kafka),
    };
    if state.inspect(false).await.map_err(Exit::failed)?.is_none_or(|it| it.epoch() == 0) {
        let job = flags.run.job(state).name(name).build();
        job.parallel_source("kafka", 1, || kafka.clone().until_end(true).records()).for_each(drop);
        async { job.start().await?.wait().await }.await.map_err(|error| match error {
            JobError::Task { cause, .. } => match cause.downcast_ref() {
                Some(KafkaError::Setting { .. }) => Exit::usage(cause),
                _ => Exit::failed(cause),
            },
            error => Exit::failed(error),
        })?;
    }
    // The job has its offsets, so this only says where the columns are sampled.
    Ok(kafka.start(Start::At(SystemTime::now())))
}
