//! `blobflow export`

use std::path::PathBuf;
use std::time::Instant;

use blobflow::export::{Export, FileSink, OutputFormat};
use blobflow::runtime::Outcome;
use blobflow::source::RowFilter;
use bytesize::ByteSize;

use crate::cli::flags::image::ImageFlags;
use crate::cli::flags::one_of;
use crate::cli::flags::run::RunFlags;
use crate::cli::flags::sample::{FormatFlag, SampleFlags};
use crate::cli::flags::table::{DetailFlag, TableFlags};
use crate::cli::output::summary::JobReport;
use crate::cli::output::terminal::Terminal;
use crate::cli::{Exit, Given};

pub(super) const EXAMPLES: &str = "\
Examples:
  blobflow export photos --warehouse lake --table images --key id
  blobflow export shards --warehouse lake --table images --format webdataset --caption alt_text \\
      --resize 256

Rows with no BLOB are left out, and listed in __skipped__/. Erased rows appear nowhere. The same
command resumes.";

/// Where version 0.1 kept the state of an export to plain files, which only `FileSink` can resume.
const OLD_FILES_STATE: &str = ".blobflow-files";

#[derive(clap::Args)]
pub(crate) struct Flags {
    /// A new or empty folder, or s3://BUCKET/FOLDER
    #[arg(value_name = "FOLDER")]
    folder: PathBuf,
    /// What to write
    #[arg(long, visible_alias = "output-format", default_value = "files")]
    format: FormatFlag,
    /// Export only these columns. With no BLOB column among them, all are added
    #[arg(long, visible_alias = "select", value_delimiter = ',', value_name = "A,B")]
    columns: Option<Vec<String>>,
    /// Export the rows that match a SQL condition, such as "blob_size > 1000 AND lang = 'en'"
    #[arg(long = "where", value_name = "EXPR")]
    filter: Option<RowFilter>,
    /// Add columns with these facts about each image
    #[arg(long, value_delimiter = ',', value_name = "A,B")]
    #[arg(value_parser = one_of([("exif", DetailFlag::Exif), ("phash", DetailFlag::Phash)]))]
    details: Vec<DetailFlag>,
    /// Stop after this many samples
    #[arg(long, value_name = "N")]
    limit: Option<u64>,
    /// Memory for images and for checking keys
    #[arg(long, default_value = "256MiB", value_name = "SIZE")]
    memory: ByteSize,
    #[command(flatten)]
    samples: SampleFlags,
    #[command(flatten)]
    images: ImageFlags,
    #[command(flatten)]
    table: TableFlags,
    #[command(flatten)]
    run: RunFlags,
}

pub(super) async fn run(flags: Flags, terminal: &Terminal) -> Result<(), Exit> {
    let (started, table, storage) = (Instant::now(), flags.table.table()?, flags.table.storage()?);
    let format = flags.samples.output_format(flags.format);
    let sink =
        flags.samples.sink(&flags.folder, Some(format), &storage)?.takedowns_of(table.clone());
    let is_old = format == OutputFormat::Files && flags.folder.join(OLD_FILES_STATE).exists();
    let state = flags.folder.join(match flags.format {
        FormatFlag::Files if is_old => OLD_FILES_STATE,
        FormatFlag::Files => ".blobflow-folder",
        FormatFlag::Webdataset => ".blobflow-webdataset",
        FormatFlag::Parquet => ".blobflow-parquet",
    });
    let state = storage.state_dir(state).map_err(Exit::usage)?;
    let is_resumed = state.exists().await.map_err(Exit::usage)?;
    if !is_resumed {
        sink.expect_empty().await?;
    }
    let mut export = Export::new(table.clone())
        .given(&flags.columns, Export::columns)
        .given(flags.limit, Export::limit)
        .keep_skipped(!is_old)
        .memory(flags.memory.0)
        .given(&flags.samples.key, Export::key)
        .given(&flags.samples.caption, Export::caption)
        .given(&flags.samples.extension, Export::extension)
        .given(flags.filter.iter().cloned(), Export::filter);
    if flags.images.are_given(&flags.details) {
        let blobs = export.blob_columns().await?;
        for (blob, transform) in flags.images.transforms(&blobs, &flags.details)? {
            if let Some(extension) = flags.images.extension(format) {
                export = export.extension_of(&blob, extension);
            }
            export = export.transform(blob, transform).require_every_blob(true);
        }
    }

    let job = flags.run.job(state).build();
    let start = async {
        let samples = export.source("input", &job).await?;
        match is_old {
            true => samples.sink("sink", FileSink::new(&flags.folder)),
            false => samples.sink("sink", sink),
        }
        job.start().await.map_err(Exit::failed)
    };
    let ended = flags.run.supervise(start, terminal).await?;

    let [snapshot, latest] =
        ["input.snapshot", "input.latest_snapshot"].map(|name| ended.metrics.counter(name).get());
    let is_finished = matches!(ended.result, Ok(Outcome::Finished));
    let mut report = JobReport::new(ended, "table", table.name(), started).format(format);
    report.json["snapshot"] = (snapshot > 0).then_some(snapshot).into();
    report.json["latest_snapshot"] = (latest > 0).then_some(latest).into();
    report.text += &format!("\nsnapshot  {snapshot}");
    if !is_old && report.summary.samples.as_ref().is_some_and(|it| it.skipped > 0) {
        report.text += "\nThe skipped rows are listed in __skipped__/.";
    }
    if is_finished && is_resumed && report.summary.rows == 0 {
        report.text += "\nThe folder holds this snapshot already.";
    }
    report.print(flags.run.json, terminal)
}
