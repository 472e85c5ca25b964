//! `blobflow download`

use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Instant;

use blobflow::download::Download;
use blobflow::export::OutputFormat;
use blobflow::source::Files;

use crate::cli::flags::fetch::FetchFlags;
use crate::cli::flags::image::ImageFlags;
use crate::cli::flags::input::{InputFlags, resolved};
use crate::cli::flags::media::MediaFlags;
use crate::cli::flags::run::{RunFlags, parse_parallelism};
use crate::cli::flags::sample::{FormatFlag, SampleFlags};
use crate::cli::flags::table::{DetailFlag, STORAGE, fetch_pairs, hash_pairs, storage_with};
use crate::cli::output::summary::JobReport;
use crate::cli::output::terminal::Terminal;
use crate::cli::{Exit, Given};

pub(super) const EXAMPLES: &str = "\
Examples:
  blobflow download urls.csv --output shards
  blobflow download 'lists/*.parquet' --output s3://lake/shards --fetch URL --caption TEXT \\
      --resize 256
  blobflow download urls.csv --output shards --retry-failed
  blobflow download photos --format files --output shards --resize 256

Dead links are skipped. Parquet files in the output list every row, with the reason for each
failure. The same command resumes, and adds the rows of new lists. The folder remembers its
columns, guards and kind of samples.";

#[derive(clap::Args)]
// Most links that are tried again are expected to fail, so the outage guard is then off by default.
#[command(mut_arg("max_failure_ratio", |it| it.default_value_if("retry_failed", "true", "1")))]
pub(crate) struct Flags {
    /// A new or empty folder, or s3://BUCKET/FOLDER
    #[arg(long, value_name = "DIR|URL")]
    output: PathBuf,
    /// What to write [default: the folder's, else webdataset]
    #[arg(long, value_name = "FORMAT")]
    output_format: Option<FormatFlag>,
    /// Fetch this column under that name. A list or map of URLs gives several files. It may be a path,
    /// as image.url, or a template, as 'https://host/{id}.jpg'. Repeatable
    /// [default: the folder's, else url:blob]
    #[arg(long, value_name = "URL_COLUMN[:BLOB_COLUMN]")]
    fetch: Vec<String>,
    /// Add columns with these facts about each BLOB. The size is always there
    #[arg(long, value_delimiter = ',', value_name = "A,B")]
    details: Vec<DetailFlag>,
    /// A body must have the MD5, SHA-256 or SHA-512 in this column. '' for none. Repeatable [default:
    /// the folder's]
    #[arg(long, value_name = "COLUMN[:BLOB_COLUMN]")]
    verify_hash: Vec<String>,
    /// Also try the dead links of earlier runs again, and add those that work as new shards
    #[arg(long)]
    retry_failed: bool,
    #[command(flatten)]
    samples: SampleFlags,
    #[command(flatten)]
    input: InputFlags,
    #[command(flatten)]
    fetching: FetchFlags,
    #[command(flatten)]
    images: ImageFlags,
    #[command(flatten)]
    media: MediaFlags,
    /// A setting of the object store, such as endpoint=http://minio:9000. Repeatable
    #[arg(long, value_name = "KEY=VALUE", help_heading = STORAGE)]
    storage_option: Vec<String>,
    /// The name under which the job resumes [default: download]
    #[arg(long, value_name = "NAME", help_heading = "Job")]
    job: Option<String>,
    /// The folder or URL for jobs' checkpoints [default: a hidden folder in the output]
    #[arg(long, value_name = "DIR|URL", help_heading = "Job")]
    state_dir: Option<PathBuf>,
    /// Tasks that write. Each leaves a last shard that is not full [default: 1]
    #[arg(long, value_name = "N", help_heading = "Job", value_parser = parse_parallelism)]
    parallelism: Option<usize>,
    #[command(flatten)]
    run: RunFlags,
}

impl Flags {
    fn job_name(&self) -> String {
        let name = match (&self.job, &self.state_dir) {
            (Some(name), _) => name.clone(),
            (None, None) => "download".to_owned(),
            // Downloads into other folders may keep their state in the same place.
            (None, Some(_)) => {
                let output = resolved(&self.output);
                format!(
                    "download-{:016x}",
                    xxhash_rust::xxh3::xxh3_64(output.as_os_str().as_bytes())
                )
            }
        };
        // The tag is that of the shards' names, by which the other processes know a sibling.
        let by_host = if self.input.shard_by_host { "h" } else { "" };
        match self.input.shard {
            Some((index, count @ 2..)) => format!("{name}-{index}of{count}{by_host}"),
            _ => name,
        }
    }

    fn format(&self) -> Option<OutputFormat> {
        Some(match self.samples.output_format(self.output_format?) {
            // A flat folder gets its `metadata.jsonl` when the input ends, which this one never does.
            OutputFormat::Files if self.input.follow => OutputFormat::Folders,
            format => format,
        })
    }

    async fn configure(&self, download: Download) -> Result<(Download, OutputFormat), Exit> {
        let mut download = download
            .given(fetch_pairs(&self.fetch)?, |it, (source, target)| it.fetch(source, target))
            .given(hash_pairs(&self.verify_hash), |it, (hash, blob)| it.verify_hash(blob, hash))
            .given(self.details.iter().filter_map(|it| it.of_blob()), Download::detail)
            .given(&self.samples.key, Download::key)
            .given(&self.samples.caption, Download::caption)
            .given(&self.samples.extension, Download::extension)
            .given(self.parallelism, Download::parallelism);
        let (blobs, format) = download.inherit().await?;
        let images = self.images.transforms(&blobs, &self.details)?;
        for (blob, transform) in self.media.transforms(&blobs, &images)? {
            download = download.transform(blob, transform);
        }
        for (blob, transform) in images {
            if let Some(extension) = self.images.extension(format) {
                download = download.extension_of(&blob, extension);
            }
            download = download.transform(blob, transform).require_every_blob(true);
        }
        Ok((download.retry_failed(self.retry_failed), format))
    }
}

pub(super) async fn run(flags: Flags, terminal: &Terminal) -> Result<(), Exit> {
    let (started, name) = (Instant::now(), flags.job_name());
    let storage = storage_with("storage-option", &flags.storage_option)?;
    let value_memory = flags.input.value_memory(flags.fetching.memory.0);
    let fetcher = flags.fetching.fetcher(storage.clone(), value_memory)?;
    let (index, count) = flags.input.shard.unwrap_or((0, 1));
    let sink = flags.samples.sink(&flags.output, flags.format(), &storage)?;
    let sink = match flags.input.shard_by_host {
        true => sink.shard_by_host(index, count),
        false => sink.shard(index, count),
    };
    let state = match &flags.state_dir {
        Some(folder) => folder.join(&name),
        None => flags.output.join(format!(".blobflow-{name}")),
    };
    let state = storage.state_dir(state).map_err(Exit::usage)?;
    let is_resumed = state.exists().await.map_err(Exit::failed)?;
    if !is_resumed {
        sink.expect_empty().await?;
    }
    let lists = flags.input.files().memory(value_memory).storage(storage);
    let lists = lists.given(flags.run.spill_dir.first(), Files::spill_root);
    let (download, format) = flags.configure(Download::new(lists, fetcher.clone(), sink)).await?;
    let verb = if is_resumed { "resuming" } else { "starting" };
    tracing::info!("{verb} the download into {}", flags.output.display());

    let job = flags.run.job(state).name(&name).build();
    let start =
        async { download.start(job).await.map_err(|it| flags.run.report_lock(it, terminal)) };
    let ended = flags.run.supervise(start, terminal).await?;
    let report = JobReport::new(ended, "output", flags.output.display().to_string(), started);
    let mut report = report.format(format).hosts_of(&fetcher);
    report.json["job"] = name.into();
    report.go_on = "Run the same command to go on. It keeps the shard that is not full yet.";
    report.print(flags.run.json, terminal)
}
