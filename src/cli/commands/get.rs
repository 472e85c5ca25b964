//! `blobflow get`

use std::io::{self, IsTerminal};

use blobflow::scan::Scan;
use blobflow::source::RowFilter;
use futures::TryStreamExt;

use crate::cli::flags::dataset::{DatasetFlags, VersionFlags};
use crate::cli::flags::run::unless_signal;
use crate::cli::output::stdout::Stdout;
use crate::cli::{Exit, Given};

pub(super) const EXAMPLES: &str = "\
Examples:
  blobflow get --warehouse lake --table images --column id --value 7 > 7.jpg
  blobflow get shards --column __key__ --value 000000012 | file -

If several rows match, it takes the first that has a BLOB. It exits with 1 if there is none.";

#[derive(clap::Args)]
pub(crate) struct Flags {
    /// The column to look in, such as id, url or _ROW_ID
    #[arg(long, value_name = "NAME")]
    column: String,
    /// The value to look for
    #[arg(long, value_name = "V", allow_hyphen_values = true)]
    value: String,
    /// The BLOB column to write [default: the only one]
    #[arg(long, value_name = "BLOB_COLUMN")]
    select: Option<String>,
    #[command(flatten)]
    dataset: DatasetFlags,
    #[command(flatten)]
    version: VersionFlags,
}

pub(super) async fn run(flags: Flags) -> Result<(), Exit> {
    if io::stdout().is_terminal() {
        return Err(Exit::usage(
            "a BLOB could garble the terminal; send it to a file or a pipe, as with `> out.jpg`",
        ));
    }
    let scan = Scan::new(flags.dataset.dataset()?)
        .filter(RowFilter::equals(flags.column.trim(), &flags.value))
        .given(flags.select.map(|name| [name]), Scan::select)
        .given(flags.version.snapshot, Scan::snapshot)
        .given(flags.version.tag, Scan::tag);
    let copy = async {
        let (mut chunks, mut out) = (scan.first_blob().await?, Stdout::open()?);
        while let Some(chunk) = chunks.try_next().await? {
            out.write(vec![chunk]).await?;
        }
        Ok(())
    };
    unless_signal(copy).await?
}
