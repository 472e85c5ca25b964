//! Keeps a followed list waiting while its writer may be in the middle of a line.
//!
//! A whole list may lack its last line end too, so the bytes alone cannot tell.

use std::collections::HashSet;
use std::fs;
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use blobflow_runtime::lock;

use super::list_file::ListFile;

/// For how many intervals an unended line must rest. It covers a writer that cannot be seen.
const PATIENCE: u32 = 8;

#[derive(Clone, Debug, Default)]
pub(crate) struct Writers(Arc<Mutex<Seen>>);

#[derive(Debug, Default)]
struct Seen {
    at: Option<Instant>,
    open: HashSet<PathBuf>,
    /// The open files that the log has named.
    reported: HashSet<PathBuf>,
}

impl Writers {
    /// `file` is not compressed, and has rested for one `interval`.
    pub fn is_in_mid_line(&self, file: &ListFile, is_json: bool, interval: Duration) -> bool {
        if file.object.is_some() {
            return false;
        }
        let mut end = Vec::new();
        let start = file.stat.size.saturating_sub(4);
        // Reading the list reports any error.
        let _ = file.open_at(start).and_then(|rest| rest.take(4).read_to_end(&mut end));
        match end[..] {
            [] | [.., b'\n' | b'\r'] | [.., b'\n' | b'\r', 0] | [b'P', b'A', b'R', b'1'] => false,
            [.., b'}' | b']'] if is_json => self.is_open(file, interval),
            _ => {
                !file.stat.has_rested(interval.saturating_mul(PATIENCE))
                    || self.is_open(file, interval)
            }
        }
    }

    fn is_open(&self, file: &ListFile, interval: Duration) -> bool {
        let Seen { at, open, reported } = &mut *lock(&self.0);
        if at.is_none_or(|at| at.elapsed() >= interval) {
            (*at, *open) = (Some(Instant::now()), open_for_writing());
            reported.retain(|path| open.contains(path));
        }
        let path = file.path.canonicalize().unwrap_or_default();
        let is_open = open.contains(&path);
        if is_open && reported.insert(path) {
            tracing::info!("{} ends in half a line; waiting for its writer", file.name());
        }
        is_open
    }
}

/// The files that this user's processes on this machine can write to now.
fn open_for_writing() -> HashSet<PathBuf> {
    let entries = |folder| fs::read_dir(folder).into_iter().flatten().flatten().map(|it| it.path());
    let descriptors =
        entries("/proc".into()).flat_map(|process: PathBuf| entries(process.join("fd")));
    let is_writable =
        |link: &PathBuf| link.symlink_metadata().is_ok_and(|it| it.mode() & 0o200 != 0);
    descriptors.filter(is_writable).filter_map(|link| link.read_link().ok()).collect()
}
