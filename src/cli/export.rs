//! `blobflow export`

use std::num::NonZeroU64;
use std::path::{Path, PathBuf};
use std::time::Instant;

use blobflow::Summary;
use blobflow::export::{Export, ExportError, FileSink, TarSink};
use blobflow::runtime::Outcome;
use bytesize::ByteSize;
use clap::ValueEnum;

use super::Exit;
use super::report::json_of;
use super::run::RunFlags;
use super::table_flags::TableFlags;
use super::terminal::Terminal;

pub(super) const EXAMPLES: &str = "\
Examples:
  blobflow export photos --warehouse lake --table images --key id
  blobflow export shards --warehouse lake --table images --format webdataset --caption alt_text

Rows with no BLOB are left out. The same command resumes.";

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Format {
    /// KEY.jpg and KEY.json for each row
    Files,
    /// The same files in shard-000000.tar, shard-000001.tar and so on
    Webdataset,
}

impl Format {
    /// Where in the output folder the job keeps its state.
    fn state_folder(self) -> &'static str {
        match self {
            Self::Files => ".blobflow-files",
            Self::Webdataset => ".blobflow-webdataset",
        }
    }
}

#[derive(clap::Args)]
pub(super) struct Flags {
    /// A new or empty folder
    #[arg(value_name = "FOLDER")]
    folder: PathBuf,
    /// What to write
    #[arg(long, default_value = "files")]
    format: Format,
    /// Export only these columns. With no BLOB column among them, all are added
    #[arg(long, value_delimiter = ',', value_name = "A,B")]
    columns: Option<Vec<String>>,
    /// Name each row's files after this column, which must be unique [default: the row's number]
    #[arg(long, value_name = "COLUMN")]
    key: Option<String>,
    /// Also write this column as KEY.txt
    #[arg(long, value_name = "COLUMN")]
    caption: Option<String>,
    /// Give every BLOB this extension [default: from its first bytes, else from its URL]
    #[arg(long, value_name = "EXT")]
    extension: Option<String>,
    /// End a shard at this many rows [default: 10000]
    #[arg(long, value_name = "N")]
    shard_samples: Option<NonZeroU64>,
    /// End a shard once it has this size [default: 1GiB]
    #[arg(long, value_name = "SIZE")]
    shard_size: Option<ByteSize>,
    #[command(flatten)]
    table: TableFlags,
    #[command(flatten)]
    run: RunFlags,
}

pub(super) async fn run(flags: Flags, terminal: &Terminal) -> Result<(), Exit> {
    let (started, table) = (Instant::now(), flags.table.table()?);
    if flags.format == Format::Files
        && (flags.shard_samples.is_some() || flags.shard_size.is_some())
    {
        return Err(Exit::usage("only --format webdataset has shards"));
    }
    let state = flags.folder.join(flags.format.state_folder());
    let is_resumed = state.exists();
    if !is_resumed {
        expect_empty(&flags.folder)?;
    }
    let mut export = flags.columns.iter().fold(Export::new(table.clone()), Export::columns);
    export = flags.key.iter().fold(export, Export::key);
    export = flags.caption.iter().fold(export, Export::caption);
    export = flags.extension.iter().fold(export, Export::extension);

    let job = flags.run.job(state.into()).build();
    let start = async {
        let samples = export.source("input", &job).await.map_err(|error| match error {
            ExportError::Read(_) => Exit::failed(error),
            _ => Exit::usage(error),
        })?;
        if flags.format == Format::Files {
            samples.sink("sink", FileSink::new(&flags.folder));
        } else {
            let mut sink = TarSink::new(&flags.folder);
            sink = flags.shard_samples.iter().map(|it| it.get()).fold(sink, TarSink::shard_samples);
            sink = flags.shard_size.iter().map(|size| size.0).fold(sink, TarSink::shard_size);
            samples.sink("sink", sink);
        }
        job.start().await.map_err(Exit::failed)
    };
    let ended = flags.run.supervise(start, terminal).await?;

    let Summary { rows, bytes, .. } = Summary::of(&ended.metrics);
    let [skipped, shards, snapshot] = ["input.skipped", "sink.committed.shards", "input.snapshot"]
        .map(|name| ended.metrics.counter(name).get());
    let text = if flags.run.json {
        let fields = serde_json::json!({
            "samples": rows, "bytes": bytes, "skipped": skipped, "shards": shards,
            "snapshot": (snapshot > 0).then_some(snapshot),
        });
        json_of(fields, &ended, &table, started)
    } else {
        let seconds = started.elapsed().as_secs_f64();
        let mut text = format!("{}: {} after {seconds:.1} s", table.name(), ended.word());
        text += &format!("\nsamples   {rows} ({})", ByteSize(bytes));
        if flags.format == Format::Webdataset {
            text += &format!("\nshards    {shards}");
        }
        text += &format!("\nskipped   {skipped} with no BLOB\nsnapshot  {snapshot}");
        text += match ended.result {
            Ok(Outcome::Finished) if is_resumed && rows == 0 => {
                "\nThe folder holds this snapshot already. Use a new folder for a newer one."
            }
            Ok(Outcome::Stopped | Outcome::Cancelled) => "\nRun the same command to go on.",
            _ => "",
        };
        text
    };
    terminal.result(text)?;
    ended.into_exit()
}

fn expect_empty(folder: &Path) -> Result<(), Exit> {
    let shown = folder.display();
    if shown.to_string().contains("://") {
        return Err(Exit::usage("export writes to a local folder, and not to a URL"));
    }
    match std::fs::read_dir(folder) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(()),
        Err(error) => Err(Exit::usage(format!("cannot export into {shown}: {error}"))),
        // The root of a new file system has `lost+found`, and still counts as empty.
        Ok(entries) => match entries.flatten().find(|it| it.file_name() != "lost+found") {
            Some(_) => Err(Exit::usage(format!("{shown} is not empty; export into a new folder"))),
            None => Ok(()),
        },
    }
}
