//! Checks by content whether an earlier job read these same lists, even from another path.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::path::Path;

use tokio_util::sync::CancellationToken;

use super::folders::are_in_different_partitions;
use super::list::digest;
use super::list_file::ListFile;
use super::listing::Listing;
use super::progress::Stage;
use super::settings::Settings;
use super::shard::Shard;
use super::{Files, FilesPosition, Format, ListError};

/// How an earlier job's position relates to the current inputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Overlap {
    /// The job has not started on any list.
    Empty,
    /// The job has read from a list that is not among the inputs.
    OtherLists,
    /// The job has read only from these lists, and may not have finished them.
    PartlyRead,
    /// The job has read all of these lists, and no others.
    WhollyRead,
}

/// Compares positions with one listing of the inputs.
pub struct Comparison {
    settings: Settings,
    files: Option<Vec<ListFile>>,
    /// By index in `files`. `None` is a file that is not valid in its format.
    digests: HashMap<(usize, Shard), Option<u64>>,
}

impl Comparison {
    /// Compares the lists of earlier jobs with `files`.
    pub fn new(files: &Files) -> Self {
        Self { settings: files.settings.clone(), files: None, digests: HashMap::new() }
    }

    /// Compares `position` with the inputs. This blocks while it hashes each input that has the
    /// size of a file in `position`.
    pub fn overlap(&mut self, position: &FilesPosition) -> Result<Overlap, ListError> {
        let stop = CancellationToken::new();
        let files = match &mut self.files {
            Some(files) => files,
            unlisted => unlisted.insert(Listing::of(&self.settings, &stop)?.files),
        };
        let mut unmatched = HashMap::<u64, VecDeque<usize>>::new();
        for (index, file) in files.iter().enumerate().filter(|(_, file)| file.stat.size > 0) {
            unmatched.entry(file.stat.size).or_default().push_back(index);
        }
        let begun: Vec<_> = position.present_files().collect();
        if begun.is_empty() {
            return Ok(Overlap::Empty);
        }
        if begun.iter().any(|(_, entry)| !unmatched.contains_key(&entry.fingerprint.size)) {
            return Ok(Overlap::OtherLists);
        }
        'begun: for (name, entry) in &begun {
            let alike = unmatched.entry(entry.fingerprint.size).or_default();
            for (at, &index) in alike.iter().enumerate() {
                let file = &files[index];
                if are_in_different_partitions(Path::new(name), &file.path) {
                    continue;
                }
                // Every shard hashes all of a text file, but only its own part of Parquet.
                let format = self.settings.format.or(Format::of_path(&file.path));
                let is_text = format.is_some_and(|format| format != Format::Parquet);
                let shard = if is_text { Shard::WHOLE } else { position.file_shard() };
                let found = match self.digests.get(&(index, shard)) {
                    Some(known) => *known,
                    None => match digest(file, &self.settings.reading(shard), &stop) {
                        Err(cause) if cause.kind() == io::ErrorKind::InvalidData => None,
                        found => Some(found.map_err(ListError::unreadable(&file.name()))?),
                    },
                };
                self.digests.insert((index, shard), found);
                if found == Some(entry.fingerprint.digest) {
                    alike.remove(at);
                    continue 'begun;
                }
            }
            return Ok(Overlap::OtherLists);
        }
        let has_read_all = self.settings.follow.is_none()
            && unmatched.values().all(VecDeque::is_empty)
            && begun.iter().all(|(_, entry)| entry.stage == Stage::Finished);
        Ok(if has_read_all { Overlap::WhollyRead } else { Overlap::PartlyRead })
    }
}
