//! `blobflow export`

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Instant;

use blobflow::export::{Export, FileSink, OutputFormat, Parts, ShardSink};
use blobflow::runtime::Outcome;
use blobflow::source::RowFilter;
use bytesize::ByteSize;

use crate::cli::flags::dataset::{TableOrFolder, VersionFlags};
use crate::cli::flags::image::ImageFlags;
use crate::cli::flags::one_of;
use crate::cli::flags::run::RunFlags;
use crate::cli::flags::sample::{FormatFlag, SampleFlags};
use crate::cli::flags::table::DetailFlag;
use crate::cli::output::summary::JobReport;
use crate::cli::output::terminal::Terminal;
use crate::cli::{Exit, Given};

pub(super) const EXAMPLES: &str = "\
Examples:
  blobflow export photos --warehouse lake --table images --key id
  blobflow export shards --warehouse lake --table images --format webdataset --caption alt_text \\
      --resize 256
  blobflow export sets --source shards --format webdataset --shuffle 1 --split train=98,val=2

Rows with no BLOB are left out, and listed in __skipped__/. Erased rows appear nowhere. The same
command resumes.";

/// Where version 0.1 kept the state of an export to plain files, which only `FileSink` can resume.
const OLD_FILES_STATE: &str = ".blobflow-files";

#[derive(clap::Args)]
pub(crate) struct Flags {
    /// A new or empty folder, or s3://BUCKET/FOLDER
    #[arg(value_name = "FOLDER")]
    folder: PathBuf,
    /// Read the output of a download or an export, in place of a table
    #[arg(long, value_name = "FOLDER")]
    source: Option<PathBuf>,
    /// What to write
    #[arg(long, visible_alias = "output-format", default_value = "files")]
    format: FormatFlag,
    /// Export only these columns. With no BLOB column among them, all are added
    #[arg(long, visible_alias = "select", value_delimiter = ',', value_name = "A,B")]
    columns: Option<Vec<String>>,
    /// Export the rows that match a SQL condition, such as "blob_size > 1000 AND lang = 'en'"
    #[arg(long = "where", value_name = "EXPR")]
    filter: Option<RowFilter>,
    /// Of the rows with a BLOB, export only the first with each value in this column
    #[arg(long, value_name = "COLUMN")]
    distinct: Option<String>,
    /// Write the samples in the random order that this number stands for
    #[arg(long, value_name = "SEED")]
    shuffle: Option<u64>,
    /// Write a folder for each part, such as train=98,val=2. A row keeps its part as the table grows
    #[arg(long, value_name = "NAME=WEIGHT,...")]
    split: Option<Parts>,
    /// Keep the rows with the same value in this column in one part
    #[arg(long, value_name = "COLUMN", requires = "split")]
    split_by: Option<String>,
    /// Add columns with these facts about each image
    #[arg(long, value_delimiter = ',', value_name = "A,B")]
    #[arg(value_parser = one_of([("exif", DetailFlag::Exif), ("phash", DetailFlag::Phash)]))]
    details: Vec<DetailFlag>,
    /// Stop after this many samples
    #[arg(long, value_name = "N")]
    limit: Option<u64>,
    /// Memory for images, for checking keys and for a shuffle
    #[arg(long, default_value = "256MiB", value_name = "SIZE")]
    memory: ByteSize,
    #[command(flatten)]
    samples: SampleFlags,
    #[command(flatten)]
    images: ImageFlags,
    #[command(flatten)]
    table: TableOrFolder,
    #[command(flatten)]
    version: VersionFlags,
    #[command(flatten)]
    run: RunFlags,
}

pub(super) async fn run(flags: Flags, terminal: &Terminal) -> Result<(), Exit> {
    let (started, storage) = (Instant::now(), flags.table.place.storage()?);
    let dataset = flags.table.dataset(flags.source.as_deref(), &storage)?;
    let format = flags.samples.output_format(flags.format);
    let sink_in = |folder: &Path| {
        let sink = flags.samples.sink(folder, Some(format), &storage)?;
        Ok::<_, Exit>(sink.given(dataset.table().cloned(), ShardSink::takedowns_of))
    };
    let parts = flags.split.clone().map(|parts| parts.given(&flags.split_by, Parts::by));
    let is_old = format == OutputFormat::Files && flags.folder.join(OLD_FILES_STATE).exists();
    let mut state = String::from(match flags.format {
        FormatFlag::Files if is_old => OLD_FILES_STATE,
        FormatFlag::Files => ".blobflow-folder",
        FormatFlag::Webdataset => ".blobflow-webdataset",
        FormatFlag::Parquet => ".blobflow-parquet",
    });
    // Another split is another job, which then finds the folder taken.
    state.extend(
        parts.iter().map(|it| format!("-{:08x}", crc32fast::hash(it.to_string().as_bytes()))),
    );
    let state = storage.state_dir(flags.folder.join(state)).map_err(Exit::usage)?;
    let is_resumed = state.exists().await.map_err(Exit::usage)?;
    if !is_resumed {
        sink_in(&flags.folder)?.expect_empty().await?;
    }
    let mut export = Export::new(dataset.clone())
        .given(flags.version.snapshot, Export::snapshot)
        .given(&flags.version.tag, Export::tag)
        .given(&flags.distinct, Export::distinct)
        .given(flags.shuffle, Export::shuffle)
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
    let exports = parts
        .as_ref()
        .map_or_else(|| vec![(String::new(), export.clone())], |parts| export.clone().split(parts));
    let names: Vec<_> = exports.iter().map(|it| it.0.clone()).collect();
    let node = |kind: &str, part: &str| {
        if part.is_empty() { kind.to_owned() } else { format!("{kind}-{part}") }
    };
    let start = async {
        for (part, export) in exports {
            let (samples, name) =
                (export.source(&node("input", &part), &job).await?, node("sink", &part));
            match (is_old, &*part) {
                (true, _) => samples.sink(&name, FileSink::new(&flags.folder)),
                (_, "") => samples.sink(&name, sink_in(&flags.folder)?),
                _ => samples.sink(&name, sink_in(&flags.folder.join(&part))?),
            }
        }
        job.start().await.map_err(Exit::failed)
    };
    let ended = flags.run.supervise(start, terminal).await?;

    let counter =
        |kind, part, name| ended.metrics.counter(&format!("{}.{name}", node(kind, part))).get();
    let [snapshot, latest] =
        ["snapshot", "latest_snapshot"].map(|name| counter("input", &names[0], name));
    let by_part: BTreeMap<_, _> = names
        .iter()
        .map(|part| (part.clone(), counter("sink", part, "committed.samples")))
        .collect();
    let is_finished = matches!(ended.result, Ok(Outcome::Finished));
    let kind = if dataset.table().is_some() { "table" } else { "source" };
    let mut report = JobReport::new(ended, kind, dataset.name(), started).format(format);
    report.json["snapshot"] = (snapshot > 0).then_some(snapshot).into();
    report.json["latest_snapshot"] = (latest > 0).then_some(latest).into();
    report.text.extend(dataset.table().map(|_| format!("\nsnapshot  {snapshot}")));
    if parts.is_some() {
        report
            .text
            .extend(names.iter().map(|part| format!("\npart      {part}: {}", by_part[part])));
        report.json["parts"] = serde_json::json!(by_part);
    }
    if !is_old && report.summary.samples.as_ref().is_some_and(|it| it.skipped > 0) {
        report.text += "\nThe skipped rows are listed in __skipped__/.";
    }
    if is_finished && is_resumed && report.summary.rows == 0 {
        report.text += "\nThe folder holds this snapshot already.";
    }
    report.print(flags.run.json, terminal)
}
