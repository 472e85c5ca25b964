//! Small operations on files, which every other part needs.

use paimon::io::FileIO;

/// How many small files are read or deleted at once.
pub const AT_ONCE: usize = 16;

pub(crate) async fn read_if_present(
    io: &FileIO,
    path: &str,
) -> paimon::Result<Option<bytes::Bytes>> {
    match io.new_input(path)?.read().await {
        Err(paimon::Error::IoUnexpected { source, .. })
            if source.kind() == opendal::ErrorKind::NotFound =>
        {
            Ok(None)
        }
        read => read.map(Some),
    }
}

/// Makes the names of new files in a local folder survive a power cut. Closing a file has synced
/// its bytes, and a bucket needs nothing more.
pub(crate) async fn sync_folder(folder: &str) -> std::io::Result<()> {
    if folder.starts_with('/') {
        tokio::fs::File::open(folder).await?.sync_all().await?;
    }
    Ok(())
}
