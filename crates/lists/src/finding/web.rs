//! Lists at HTTP URLs. Everything here blocks.

use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use blobflow_fetch::{Fetcher, ServedList};
use blobflow_storage::wait;
use bytes::Bytes;
use tokio_util::sync::CancellationToken;
use url::{Position, Url};
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use super::list_file::{ListFile, Stat};
use super::objects::{Ranges, replaced};
use crate::error::invalid;

/// A list of up to this size takes one request.
const FIRST_RANGE: u64 = 64 << 10;
/// How often a range is asked for whose body breaks off.
const TRIES: usize = 4;

pub(crate) fn is_web(input: &Path) -> bool {
    let scheme = input.to_str().and_then(|text| Some(text.split_once("://")?.0));
    scheme.is_some_and(|it| it.eq_ignore_ascii_case("http") || it.eq_ignore_ascii_case("https"))
}

/// Names the list in messages and records. A query may hold a secret, so only its hash is shown.
pub(super) fn name_of(input: &str) -> String {
    let Ok(url) = Url::parse(input) else { return "the URL of a list".to_owned() };
    let query = url.query().map(|query| format!("?{:016x}", xxh3_64(query.as_bytes())));
    let place = &url[Position::BeforeHost..Position::AfterPath];
    format!("{}://{place}{}", url.scheme(), query.unwrap_or_default())
}

#[derive(Debug)]
struct OnTheWeb {
    url: Url,
    fetcher: Fetcher,
    served: ServedList,
    /// What the first request has brought. It is all of the list if the server gives no ranges.
    start: File,
    start_size: u64,
}

pub(super) fn find(
    input: &str,
    fetcher: &Fetcher,
    spill_root: &Path,
    stop: &CancellationToken,
) -> io::Result<ListFile> {
    let url = Url::parse(input).map_err(invalid)?;
    let (served, start, start_size, digest) = persist(|| {
        let (mut file, mut hasher) = (tempfile::tempfile_in(spill_root)?, Box::new(Xxh3::new()));
        let keep = &mut |chunk: Bytes| {
            hasher.update(&chunk);
            file.write_all(&chunk)
        };
        let served = wait(stop, fetcher.read_list(&url, 0..FIRST_RANGE, keep))??;
        let size = file.metadata()?.len();
        Ok((served, file, size, hasher.digest()))
    })?;
    let version = match &served.version {
        _ if start_size == served.size => format!("{digest}"),
        Some(version) => format!("{digest} {version}"),
        // Nothing shows that it is unchanged, so each run hashes it again.
        None => format!("{:?}", std::time::SystemTime::now()),
    };
    let stat = Stat::of_object(served.size, &version, None);
    let content = OnTheWeb { url, fetcher: fetcher.clone(), served, start, start_size };
    Ok(ListFile::remote(name_of(input).into(), stat, content, stop))
}

impl Ranges for OnTheWeb {
    fn read(&self, range: Range<u64>, stop: &CancellationToken) -> io::Result<Bytes> {
        let mut bytes =
            vec![0; range.end.min(self.start_size).saturating_sub(range.start) as usize];
        self.start.read_exact_at(&mut bytes, range.start)?;
        let wanted = (range.end - range.start) as usize;
        // A server may send less than the range.
        while let before = bytes.len()
            && before < wanted
        {
            let served = persist(|| {
                bytes.truncate(before);
                let keep = &mut |chunk: Bytes| match bytes.len() + chunk.len() > wanted {
                    true => Err(io::Error::other("the server sent more than the range")),
                    false => bytes.write_all(&chunk),
                };
                let rest = range.start + before as u64..range.end;
                wait(stop, self.fetcher.read_list(&self.url, rest, keep))?
            })?;
            if served != self.served {
                return Err(replaced());
            }
        }
        Ok(bytes.into())
    }

    fn url(&self) -> Option<String> {
        Some(self.url.to_string())
    }
}

/// Asks again for a body that has broken off.
fn persist<T>(mut ask: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    let is_final = |it: &io::Result<T>| !matches!(it, Err(cause) if cause.kind() == io::ErrorKind::UnexpectedEof);
    (1..TRIES).map(|_| ask()).find(is_final).unwrap_or_else(ask)
}
