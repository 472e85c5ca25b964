//! `blobflow ingest kafka://HOST:PORT/TOPIC`

use std::time::SystemTime;

use blobflow::Ingest;
use blobflow::kafka::{Kafka, KafkaError, KafkaRows, Start};
use blobflow::runtime::{JobError, StateDir};
use blobflow::sink::BlobSink;
use blobflow::table::Table;

use super::Flags;
use crate::cli::{Exit, Given};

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
    let (mut name, registry) = (flags.job.clone().unwrap_or_else(derived), flags.kafka.registry()?);
    let (shard, shards) = flags.input.shard.unwrap_or((0, 1));
    let sink = sink.one_of_shards(&name, shards);
    if shards > 1 {
        check_sharding(flags, table, &name).await?;
        name = format!("{name}-shard-{shard}");
    }
    let job = flags.job.as_deref().unwrap_or(kafka.topic());
    let group = format!("blobflow-{}-{job}", table.name());
    let mut kafka = flags.kafka.apply(kafka.option("group.id", group).shard(shard, shards))?;
    if flags.kafka.starts_at_latest() && table.load().await.map_err(Exit::failed)?.is_none() {
        kafka = save_start(flags, kafka, table, &name).await?;
    }
    let rows = flags.input.rows(kafka).given(registry, KafkaRows::registry);
    Ok((Ingest::from_kafka(rows, sink), name))
}

async fn check_sharding(flags: &Flags, table: &Table, name: &str) -> Result<(), Exit> {
    if flags.table.single_writer {
        return Err(Exit::usage("shards are several writers; drop --shard or --single-writer"));
    }
    // The table knows nothing of the shards of a job that an earlier release began.
    match state_dir(flags, table, name)? {
        Some(state) if has_checkpoint(&state).await? => Err(Exit::failed(format!(
            "the job {name} was started without shards, and with them it would repeat rows; drop \
             --shard, or choose another --job to write the rows again"
        ))),
        _ => Ok(()),
    }
}

/// A table in a catalog has no place for state before it exists.
fn state_dir(flags: &Flags, table: &Table, name: &str) -> Result<Option<StateDir>, Exit> {
    match &flags.state_dir {
        Some(dir) => {
            flags.table.storage()?.state_dir(dir.join(name)).map(Some).map_err(Exit::usage)
        }
        None => Ok(table.has_folder().then(|| table.state_dir(name))),
    }
}

async fn has_checkpoint(state: &StateDir) -> Result<bool, Exit> {
    Ok(state.inspect(false).await.map_err(Exit::failed)?.is_some_and(|it| it.epoch() > 0))
}

/// Saves the topic's end as the job's first checkpoint. The job itself starts only once a record
/// has given the new table's columns, and by then the end may have moved on.
async fn save_start(flags: &Flags, kafka: Kafka, table: &Table, name: &str) -> Result<Kafka, Exit> {
    let Some(state) = state_dir(flags, table, name)? else { return Ok(kafka) };
    if !has_checkpoint(&state).await? {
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
