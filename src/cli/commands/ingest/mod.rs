//! `blobflow ingest`

mod job_name;
#[cfg(feature = "kafka")]
mod topic;

use std::path::PathBuf;

use blobflow::runtime::Outcome;
use blobflow::sink::BlobSink;
use blobflow::source::Files;
use blobflow::{Ingest, upkeep};

use self::job_name::Relay;
use crate::cli::flags::fetch::FetchFlags;
use crate::cli::flags::image::ImageFlags;
use crate::cli::flags::input::InputFlags;
use crate::cli::flags::kafka::KafkaFlags;
use crate::cli::flags::media::MediaFlags;
use crate::cli::flags::run::{RunFlags, parse_parallelism, unless_signal};
use crate::cli::flags::table::{SinkFlags, TableFlags};
use crate::cli::output::summary::JobReport;
use crate::cli::output::terminal::Terminal;
use crate::cli::{Exit, Given};

pub(super) const EXAMPLES: &str = "\
Examples:
  blobflow ingest urls.csv --warehouse lake --table images
  blobflow ingest 'lists/*.parquet' --fetch image_url:image --warehouse lake --table images \\
      --null-on-missing --null-on-fetch-failure
  blobflow ingest urls.csv --resize 256 --min-side 64 --warehouse lake --table thumbnails
  blobflow ingest week-2.csv --where \"width >= 256\" --skip-existing url \\
      --warehouse lake --table images
  blobflow ingest inbox --follow --partition-by day --partition-retention 7d \\
      --warehouse lake --table photos
  blobflow ingest photos --format files --warehouse lake --table photos
  blobflow ingest clips.csv --expect video --max-duration 5m --warehouse lake --table clips
  blobflow ingest kafka://broker:9092/uploads --warehouse lake --table uploads

The first Ctrl-C stops the job and commits what is done. The second cancels it.";

#[derive(clap::Args)]
#[command(mut_arg("inputs", |lists| {
    let help = lists.get_help().map(ToString::to_string).unwrap_or_default();
    lists.help(format!("{help}. Or one topic, as kafka://HOST:PORT/TOPIC"))
}))]
pub(crate) struct Flags {
    #[command(flatten)]
    table: TableFlags,
    #[command(flatten)]
    pub sink: SinkFlags,
    #[command(flatten)]
    input: InputFlags,
    #[command(flatten)]
    kafka: KafkaFlags,
    #[command(flatten)]
    fetch: FetchFlags,
    #[command(flatten)]
    images: ImageFlags,
    #[command(flatten)]
    media: MediaFlags,
    /// The name under which the job resumes. A new name also adds the lists that the table has
    /// taken before [default: from the input paths and the shard]
    #[arg(long, value_name = "NAME", help_heading = "Job")]
    job: Option<String>,
    /// The folder or URL for jobs' checkpoints [default: blobflow/ in the table's folder]
    #[arg(long, value_name = "DIR|URL", help_heading = "Job")]
    state_dir: Option<PathBuf>,
    /// Sink tasks [default: one per core, up to 8]
    #[arg(long, value_name = "N", help_heading = "Job", value_parser = parse_parallelism)]
    parallelism: Option<usize>,
    #[command(flatten)]
    run: RunFlags,
}

pub(super) async fn run(flags: Flags, terminal: &Terminal) -> Result<(), Exit> {
    let mut relay = Relay::new(&flags);
    while run_job(&flags, &mut relay, terminal).await? {}
    Ok(())
}

/// Returns whether another job is to go on with the input.
async fn run_job(flags: &Flags, relay: &mut Relay, terminal: &Terminal) -> Result<bool, Exit> {
    let (started, table) = (relay.started, flags.table.table()?);
    let value_memory = flags.input.value_memory(flags.fetch.memory.0);
    let fetcher = flags.fetch.fetcher(flags.table.storage()?, value_memory)?;
    let mut sink = flags.sink.sink(table.clone()).await?.fetcher(fetcher.clone());
    if flags.input.shard.is_some_and(|(_, count)| count > 1) && sink.upserts().0 {
        let reason = match flags.input.topic()? {
            Some(_) => "a table with a primary key takes one job at a time",
            None => "shards split a list by position, which would put a key's rows out of order",
        };
        let remedy = "drop --shard, or use a table with no --primary-key";
        return Err(Exit::usage(format!("{reason}; {remedy}")));
    }
    let blobs: Vec<_> = sink.blob_columns().map(str::to_owned).collect();
    let images = flags.images.transforms(&blobs, &flags.sink.details)?;
    for (blob, transform) in flags.media.transforms(&blobs, &images)?.into_iter().chain(images) {
        sink = sink.transform(blob, transform);
    }
    let (ingest, name) = match flags.input.topic()? {
        #[cfg(feature = "kafka")]
        Some(url) => topic::job(flags, url, &table, sink).await?,
        #[cfg(not(feature = "kafka"))]
        Some(_) => {
            let reason = "this blobflow cannot read Kafka; install the wheel, or build with `--features kafka`";
            return Err(Exit::usage(reason));
        }
        None => flags.ingest_lists(relay, sink, value_memory)?,
    };
    let mut ingest = ingest.given(flags.parallelism, Ingest::parallelism);
    if flags.state_dir.is_none() && !table.has_folder() {
        ingest = ingest.create_table().await?;
    }
    let state_dir = relay.state_dir(flags, &table, &name).await?;
    let verb =
        if state_dir.exists().await.map_err(Exit::failed)? { "resuming" } else { "starting" };
    tracing::info!("{verb} job {name} into {}", table.name());

    let job = flags.run.job(state_dir).name(&name).build();
    let start = async {
        let running = ingest.start(job).await.inspect(|job| relay.count_in(job.metrics()));
        running.map_err(|error| flags.run.report_lock(error, terminal))
    };
    let ended = flags.run.supervise(start, terminal).await?;
    if matches!(ended.result, Ok(Outcome::Finished)) && relay.pass_on(flags) {
        return Ok(true);
    }
    // A short job ends before its background upkeep has done anything.
    if flags.sink.upkeep
        && matches!(ended.result, Ok(Outcome::Finished))
        && let Ok(Err(error)) = unless_signal(upkeep::tidy(&table)).await
    {
        tracing::warn!(%error, "all rows are committed, but the last upkeep failed");
    }
    let mut report = JobReport::new(ended, "table", table.name(), started).hosts_of(&fetcher);
    report.json["job"] = name.into();
    if report.summary.skipped_lists > 0 && report.summary.rows == 0 {
        report.text += "\nTo add such lists again, pass a new --job.";
    }
    report.print(flags.run.json, terminal).map(|()| false)
}

impl Flags {
    /// The job that reads the lists, and its name.
    fn ingest_lists(
        &self,
        relay: &mut Relay,
        mut sink: BlobSink,
        value_memory: u64,
    ) -> Result<(Ingest, String), Exit> {
        self.kafka.expect_none()?;
        let urls: Vec<_> = sink.required_columns().map(str::to_owned).collect();
        let files = self.input.files().memory(value_memory).storage(self.table.storage()?);
        let files = files.given(self.run.spill_dir.first(), Files::spill_root);
        let mut files = files.given(&urls, Files::require);
        let (shard, shards) = self.input.shard.unwrap_or((0, 1));
        if self.input.shard_by_host && shards > 1 {
            let no_urls = || Exit::usage("--shard-by-host needs a column of URLs; give --fetch");
            let urls = urls.first().ok_or_else(no_urls)?;
            (files, sink) = (files.shard_by_host(shard, shards, urls), sink.sharded_by_host(urls));
        }
        if shards > 1 && self.table.single_writer {
            return Err(Exit::usage("shards are several writers; drop --shard or --single-writer"));
        }
        let (files, mut name) = relay.job(self, files);
        // Without `--job`, the table's record of its lists keeps the shards alike.
        if files.can_resume() && self.job.is_some() {
            sink = sink.one_of_shards(&name, shards);
        }
        if shards > 1 {
            name = format!("{name}-shard-{shard}");
        }
        Ok((Ingest::new(files, sink), name))
    }
}
