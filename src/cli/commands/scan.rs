//! `blobflow scan`

use std::io::{self, IsTerminal};
use std::num::NonZeroU64;
use std::path::PathBuf;

use blobflow::scan::{Dataset, Scan, ScanReader};
use blobflow::source::RowFilter;
use bytesize::ByteSize;
use clap::ValueEnum;

use crate::cli::flags::dataset::{DatasetFlags, VersionFlags};
use crate::cli::flags::image::{ImageFlags, PixelFlags};
use crate::cli::flags::input::parse_shard;
use crate::cli::flags::one_of;
use crate::cli::flags::run::unless_signal;
use crate::cli::flags::table::DetailFlag;
use crate::cli::output::arrow_stream::ArrowStream;
use crate::cli::output::grid::Grid;
use crate::cli::output::json_rows::json_lines;
use crate::cli::output::stdout::Stdout;
use crate::cli::{Exit, Given};

pub(super) const EXAMPLES: &str = "\
Examples:
  blobflow scan --warehouse lake --table images
  blobflow scan shards --select caption,blob --where \"length(caption) > 20\" --shuffle 1 --limit 5
  blobflow scan shards --output-format arrow --resize 224 --shard 0/8 | python train.py

An append table also has the column _ROW_ID, and a folder has __key__ and __shard__.";

/// How many rows a table shows unless there is a limit.
const GLANCE: u64 = 20;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum OutputFlag {
    /// Aligned text, with each BLOB's size. It shows 20 rows unless there is a --limit
    Table,
    /// An Arrow IPC stream
    Arrow,
    /// A JSON object on each line, with each BLOB in base64
    Jsonl,
}

// What `scan` and a loader share.
#[derive(clap::Args)]
pub(crate) struct ScanFlags {
    /// Give only these columns
    #[arg(long, value_delimiter = ',', value_name = "A,B")]
    select: Option<Vec<String>>,
    /// Give the rows that match a SQL condition, such as "length(blob) > 1000 AND _ROW_ID % 10 = 0"
    #[arg(long = "where", value_name = "EXPR")]
    filter: Option<RowFilter>,
    /// End after this many rows, over all shards
    #[arg(long, value_name = "N")]
    limit: Option<u64>,
    /// Give the rows in the random order that this number stands for
    #[arg(long, value_name = "SEED")]
    shuffle: Option<u64>,
    /// Keep runs of this many neighbours together, for fewer requests to a bucket [default: 1]
    #[arg(long, value_name = "ROWS", requires = "shuffle")]
    shuffle_block: Option<NonZeroU64>,
    /// Add columns with these facts about each image
    #[arg(long, value_delimiter = ',', value_name = "A,B")]
    #[arg(value_parser = one_of([("exif", DetailFlag::Exif), ("phash", DetailFlag::Phash)]))]
    details: Vec<DetailFlag>,
    /// Memory for the list of rows, for reading ahead and for images [default: 512MiB]
    #[arg(long, value_name = "SIZE")]
    memory: Option<ByteSize>,
    /// A folder for a list of rows that outgrows the memory [default: the temp directory]
    #[arg(long, value_name = "DIR")]
    spill_dir: Option<PathBuf>,
    #[command(flatten)]
    images: ImageFlags,
    #[command(flatten)]
    pub pixels: PixelFlags,
    #[command(flatten)]
    pub dataset: DatasetFlags,
    #[command(flatten)]
    version: VersionFlags,
}

#[derive(clap::Args)]
pub(crate) struct Flags {
    /// What to write to standard output
    #[arg(long, default_value = "table", value_name = "FORMAT")]
    output_format: OutputFlag,
    /// Give share K (from 0) of the rows, as one of N processes
    #[arg(long, value_name = "K/N", value_parser = parse_shard)]
    shard: Option<(usize, usize)>,
    #[command(flatten)]
    scan: ScanFlags,
}

impl ScanFlags {
    /// With `needs_sides`, a selection also gets the width and height of pixels.
    pub(super) async fn scan(&self, dataset: Dataset, needs_sides: bool) -> Result<Scan, Exit> {
        // A loader selects no plain column with an empty name.
        let mut select = self.select.clone().map(|mut names| {
            names.retain(|name| !name.trim().is_empty());
            names
        });
        let mut scan = Scan::new(dataset)
            .given(select.clone(), Scan::select)
            .given(self.filter.clone(), Scan::filter)
            .given(self.limit, Scan::limit)
            .given(self.shuffle, Scan::shuffle)
            .given(self.shuffle_block.map(NonZeroU64::get), Scan::shuffle_block)
            .given(self.version.snapshot, Scan::snapshot)
            .given(&self.version.tag, Scan::tag)
            .given(self.memory.map(|size| size.0), Scan::memory)
            .given(&self.spill_dir, Scan::spill_dir);
        if self.images.are_given(&self.details) {
            let blobs = scan.blob_columns().await?;
            for (blob, transform) in
                self.images.transforms_to(&blobs, &self.details, &self.pixels)?
            {
                if let Some(names) = select.as_mut().filter(|_| needs_sides && self.pixels.pixels) {
                    names.extend(["width", "height"].map(|side| format!("{blob}_{side}")));
                }
                scan = scan.transform(blob, transform);
            }
        }
        // The selection may have gained the sides.
        Ok(scan.given(select, Scan::select))
    }
}

pub(super) async fn run(flags: Flags) -> Result<(), Exit> {
    let Flags { output_format: format, shard, scan: choice } = flags;
    if format == OutputFlag::Arrow && io::stdout().is_terminal() {
        return Err(Exit::usage("an Arrow stream is no text; send it to a pipe or a file"));
    }
    let scan = choice.scan(choice.dataset.dataset()?, false).await?;
    let scan = scan.given(shard, |scan, (index, count)| scan.shard(index, count));
    let mut rows = unless_signal(scan.blob_sizes(format == OutputFlag::Table).open()).await??;
    let written = unless_signal(async {
        match format {
            OutputFlag::Table => show(&mut rows, choice.limit.is_none().then_some(GLANCE)).await,
            OutputFlag::Arrow => write_arrow(&mut rows).await,
            OutputFlag::Jsonl => write_json(&mut rows).await,
        }
    });
    let written = written.await;
    rows.close().await;
    written?
}

async fn show(rows: &mut ScanReader, most: Option<u64>) -> Result<(), Exit> {
    let (mut grid, mut out) = (Grid::new(rows.schema(), rows.blob_columns()), Stdout::open()?);
    let (mut shown, mut has_more) = (0, false);
    while !has_more && let Some(batch) = rows.next().await? {
        let count = batch.num_rows().min(most.map_or(usize::MAX, |most| (most - shown) as usize));
        (shown, has_more) = (shown + count as u64, count < batch.num_rows());
        out.write(vec![grid.add(&batch.slice(0, count)).map_err(Exit::failed)?.into()]).await?;
    }
    out.write(vec![grid.finish(shown, has_more).into()]).await
}

async fn write_arrow(rows: &mut ScanReader) -> Result<(), Exit> {
    let mut out = ArrowStream::start(Stdout::file()?, rows.schema()).map_err(Stdout::fault)?;
    while let Some(batch) = rows.next().await? {
        let write = move || out.write(&batch).map(|()| out);
        out = tokio::task::spawn_blocking(write)
            .await
            .map_err(Exit::failed)?
            .map_err(Stdout::fault)?;
    }
    out.finish().map_err(Stdout::fault)
}

async fn write_json(rows: &mut ScanReader) -> Result<(), Exit> {
    let (blobs, mut out): (Vec<_>, _) = (rows.blob_columns().cloned().collect(), Stdout::open()?);
    while let Some(batch) = rows.next().await? {
        out.write(vec![json_lines(&batch, &blobs).map_err(Exit::failed)?]).await?;
    }
    Ok(())
}
