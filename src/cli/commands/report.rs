//! `blobflow report`

use std::num::NonZeroU64;
use std::path::PathBuf;

use blobflow::report::Report;

use crate::cli::flags::dataset::DatasetFlags;
use crate::cli::output::terminal::Terminal;
use crate::cli::{Exit, Given};

pub(super) const EXAMPLES: &str = "\
Examples:
  blobflow report --warehouse lake --table images
  blobflow report shards --caption alt_text --output shards.html

The page is one file, which loads nothing from the network.";

#[derive(clap::Args)]
pub(crate) struct Flags {
    /// The page to write
    #[arg(long, default_value = "report.html", value_name = "FILE")]
    output: PathBuf,
    /// The BLOB column [default: the first]
    #[arg(long, value_name = "COLUMN")]
    column: Option<String>,
    /// Show this column under each thumbnail [default: caption, text, alt or the like]
    #[arg(long, value_name = "COLUMN")]
    caption: Option<String>,
    /// Count at most this many rows [default: 1000000]
    #[arg(long, value_name = "N")]
    max_rows: Option<NonZeroU64>,
    /// Read at most this many bodies, within 512 MiB [default: 2000]
    #[arg(long, value_name = "N")]
    max_bodies: Option<usize>,
    #[command(flatten)]
    dataset: DatasetFlags,
}

impl Flags {
    fn report(&self) -> Result<Report, Exit> {
        Ok(Report::new(self.dataset.dataset()?)
            .given(&self.column, Report::column)
            .given(&self.caption, Report::caption)
            .given(self.max_rows.map(NonZeroU64::get), Report::max_rows)
            .given(self.max_bodies, Report::max_bodies))
    }
}

pub(super) async fn run(flags: Flags, terminal: &Terminal) -> Result<(), Exit> {
    let report = flags.report()?;
    #[cfg(feature = "image")]
    let report = {
        use blobflow::image::{Encode, Images, ResizeMode};
        let images = Images::builder().resize(160, ResizeMode::Longest);
        report.thumbnails(images.encode(Encode::Jpeg).quality(80).build().map_err(Exit::failed)?)
    };
    let page = report.html().await?;
    let path = flags.output.display();
    std::fs::write(&flags.output, page).map_err(|cause| {
        Exit::failed(format!("cannot write {path}: {cause}; give --output a local file"))
    })?;
    terminal.result(format!("wrote {path}"))
}
