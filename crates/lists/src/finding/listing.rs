//! Turns paths, folders and globs into files.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{fs, io};

use blobflow_fetch::Fetcher;
use blobflow_runtime::lock;
use blobflow_storage::{Storage, as_url};
use tokio_util::sync::CancellationToken;

use super::folders::FolderColumns;
use super::list_file::{ListFile, Stat, is_pipe};
use super::object_listing;
use super::web::{self, is_web};
use crate::ListError;
use crate::error::check_stop;
use crate::setting::BAD_RECORDS;

/// Where a job's lists are.
#[derive(Clone, Debug, Default)]
pub(crate) struct Inputs {
    pub paths: Vec<PathBuf>,
    pub storage: Storage,
    pub follow: Option<Duration>,
    /// The file for bad records, which is never an input.
    pub bad_records: Option<PathBuf>,
    /// The dataset's own folder, whose files are never stored in it.
    pub output: Option<PathBuf>,
    /// Reads lists at URLs, and says where links may lead.
    pub fetcher: Option<Fetcher>,
    /// The default is the temp directory.
    pub spill_root: Option<PathBuf>,
    /// The lists at URLs, each of which is looked up once.
    pub on_the_web: Arc<Mutex<HashMap<String, ListFile>>>,
}

/// Tells whether a file that was found in a folder is a list.
type IsList<'a> = &'a dyn Fn(&ListFile) -> io::Result<bool>;

#[derive(Default)]
pub(crate) struct Listing {
    /// Each file once: inputs in the order given, and by name within each.
    pub files: Vec<ListFile>,
    /// Files in folders that are no lists.
    pub passed_over: Vec<PathBuf>,
}

impl Inputs {
    pub fn pipes(&self) -> impl Iterator<Item = &PathBuf> {
        self.paths.iter().filter(|path| is_pipe(path))
    }

    pub fn spill_root(&self) -> PathBuf {
        let root = self.spill_root.clone().unwrap_or_else(std::env::temp_dir);
        // The first file in it reports any fault.
        let _ = fs::create_dir_all(&root);
        root
    }

    fn find_on_the_web(&self, url: &str, stop: &CancellationToken) -> io::Result<ListFile> {
        let mut known = lock(&self.on_the_web);
        let mut file = match known.get(url) {
            Some(file) => file.clone(),
            None => {
                let fetcher = self.fetcher.clone().map_or_else(|| Fetcher::builder().build(), Ok);
                web::find(url, &fetcher.map_err(io::Error::other)?, &self.spill_root(), stop)?
            }
        };
        file.object.iter_mut().for_each(|object| object.stop = stop.clone());
        known.insert(url.to_owned(), file.clone());
        Ok(file)
    }

    /// The file or the object at `path`, if there is one.
    pub fn file_at(&self, path: &str, stop: &CancellationToken) -> Option<ListFile> {
        if let Some(url) = as_url(Path::new(path)) {
            return object_listing::find(&self.storage.object(url).ok()?, stop).ok()?;
        }
        let stat = Stat::of(&fs::metadata(path).ok().filter(fs::Metadata::is_file)?);
        Some(ListFile::local(path.into(), stat, Default::default()))
    }

    pub fn list(&self, is_list: IsList, stop: &CancellationToken) -> Result<Listing, ListError> {
        let bad_records = self.bad_records.as_deref().and_then(|path| resolve(path).ok());
        let (found, visited) = Default::default();
        let mut walk = Walk { inputs: self, is_list, stop, bad_records, found, visited };
        for input in self.paths.iter().filter(|input| !is_pipe(input)) {
            walk.visited.clear();
            let before = walk.found.files.len();
            let awaited = walk.add_input(input)? && self.follow.is_some();
            if walk.found.files.len() == before && !awaited {
                return Err(ListError::NoFiles { input: input.display().to_string() });
            }
        }
        let mut seen = HashSet::new();
        walk.found.files.retain(|file| seen.insert(file.path.clone()));
        Ok(walk.found)
    }
}

struct Walk<'a> {
    inputs: &'a Inputs,
    is_list: IsList<'a>,
    stop: &'a CancellationToken,
    bad_records: Option<PathBuf>,
    found: Listing,
    visited: HashSet<PathBuf>,
}

impl Walk<'_> {
    /// Returns whether files could appear there later.
    fn add_input(&mut self, input: &Path) -> Result<bool, ListError> {
        if let Some(url) = input.to_str().filter(|_| is_web(input)) {
            let file = self.inputs.find_on_the_web(url, self.stop);
            self.found.files.push(file.map_err(ListError::unreadable(&web::name_of(url)))?);
            return Ok(false);
        }
        if let Some(url) = as_url(input) {
            return self.add_objects(url).map(|()| true);
        }
        let text = input.to_string_lossy();
        // A file may have brackets in its name, so what exists is never taken for a pattern.
        match fs::metadata(input) {
            Ok(found) if found.is_dir() => self.add_folder(input, &columns_around(input))?,
            Ok(found) => {
                let path = resolve(input).map_err(ListError::unreadable(&text))?;
                if self.bad_records.as_ref() == Some(&path) {
                    let problem = format!("{text} is an input; give {BAD_RECORDS} another file");
                    return Err(ListError::Setting { problem });
                }
                let folders = columns_around(parent(input));
                self.found.files.push(ListFile::local(path, Stat::of(&found), folders));
            }
            Err(_) if text.contains(['*', '?', '[']) => self.add_matches(&text)?,
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(false),
            Err(cause) => return Err(ListError::unreadable(&text)(cause)),
        }
        Ok(true)
    }

    /// Tries the URL as an object, then as a folder, then as a glob, as for a local path.
    fn add_objects(&mut self, url: &str) -> Result<(), ListError> {
        let setting = |problem: String| ListError::Setting { problem };
        let input = self.inputs.storage.object(url);
        let input = input.map_err(|cause| setting(format!("cannot use an input: {cause}")))?;
        let unreadable = ListError::unreadable(url);
        if let Some(file) = object_listing::find(&input, self.stop).map_err(&unreadable)? {
            let folders = FolderColumns::around(parent(Path::new(&input.key)));
            self.found.files.push(ListFile { folders, ..file });
            return Ok(());
        }
        let mut found = object_listing::below(&input, self.stop).map_err(&unreadable)?;
        let (mut root, mut pattern) = (input.key.as_str(), "");
        if let (true, Some(wild)) = (found.is_empty(), input.key.find(['*', '?', '['])) {
            let (folder, rest) =
                input.key.split_at(input.key[..wild].rfind('/').map_or(0, |at| at + 1));
            found = object_listing::below(&input.bucket.object(folder), self.stop)
                .map_err(&unreadable)?;
            (root, pattern) = (folder, rest.trim_end_matches('/'));
        }
        let matcher = glob::Pattern::new(pattern).map_err(|cause| {
            setting(format!("{url} is neither an object nor a valid pattern: {}", cause.msg))
        })?;
        let options =
            glob::MatchOptions { require_literal_separator: true, ..glob::MatchOptions::new() };
        let is_spelled_out = |part: &str| pattern.split('/').any(|it| it == part);
        let outer = FolderColumns::around(Path::new(root));
        for (key, file) in found {
            let mut paths = Path::new(&key).ancestors();
            let Some(matched) = paths.find(|path| matcher.matches_path_with(path, options)) else {
                continue;
            };
            if key.split('/').any(|part| is_ignored(part) && !is_spelled_out(part)) {
                continue;
            }
            let folders = outer.enter(parent(Path::new(&key)));
            self.add_file(ListFile { folders, ..file }, matched == Path::new(&key))?;
        }
        Ok(())
    }

    fn add_matches(&mut self, pattern: &str) -> Result<(), ListError> {
        let matches = glob::glob(pattern).map_err(|cause| ListError::Setting {
            problem: format!("{pattern} is neither a file nor a valid pattern: {}", cause.msg),
        })?;
        let spelled_out: HashSet<_> = Path::new(pattern).iter().collect();
        let is_fixed = |folder: &&Path| !folder.to_string_lossy().contains(['*', '?', '[']);
        let root = Path::new(pattern).ancestors().find(is_fixed).unwrap_or(Path::new(""));
        let outer = columns_around(root);
        for path in matches {
            let path = path.map_err(|cause| ListError::unreadable(pattern)(cause.into()))?;
            let mut wild = path.iter().filter(|part| !spelled_out.contains(part));
            if !wild.any(|part| is_ignored(&part.to_string_lossy())) {
                let below = path.strip_prefix(root.strip_prefix(".").unwrap_or(root));
                let folders = outer.enter(parent(below.unwrap_or(&path)));
                self.add_entry(resolve(&path).unwrap_or(path), true, &folders)?;
            }
        }
        Ok(())
    }

    fn add_folder(&mut self, folder: &Path, columns: &FolderColumns) -> Result<(), ListError> {
        let read = |folder: &Path| -> io::Result<_> {
            let folder = folder.canonicalize()?;
            let names = fs::read_dir(&folder)?.map(|entry| Ok(entry?.file_name()));
            Ok((folder, names.collect::<io::Result<Vec<_>>>()?))
        };
        let (folder, mut names) = match read(folder) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(()),
            other => other.map_err(ListError::unreadable(&folder.to_string_lossy()))?,
        };
        // Links can lead back to a folder above.
        if !self.visited.insert(folder.clone()) {
            return Ok(());
        }
        names.retain(|name| !is_ignored(&name.to_string_lossy()));
        names.sort();
        names.iter().try_for_each(|name| self.add_entry(folder.join(name), false, columns))
    }

    fn add_entry(
        &mut self,
        path: PathBuf,
        is_named: bool,
        folders: &FolderColumns,
    ) -> Result<(), ListError> {
        let found = match check_stop(self.stop).and_then(|()| fs::metadata(&path)) {
            // The file was removed after its folder was listed. A dangling link is an error
            // instead.
            Err(cause) if cause.kind() == io::ErrorKind::NotFound && !path.is_symlink() => {
                return Ok(());
            }
            other => other.map_err(ListError::unreadable(&path.to_string_lossy()))?,
        };
        if found.is_dir() {
            self.add_folder(&path, &folders.enter(path.file_name().unwrap_or_default()))?;
        } else if found.is_file() && self.bad_records.as_ref() != Some(&path) {
            self.add_file(ListFile::local(path, Stat::of(&found), folders.clone()), is_named)?;
        }
        Ok(())
    }

    /// A file that a pattern names is a list, whatever it holds.
    fn add_file(&mut self, file: ListFile, is_named: bool) -> Result<(), ListError> {
        match if is_named { Ok(true) } else { (self.is_list)(&file) } {
            Ok(true) => self.found.files.push(file),
            Ok(false) => self.found.passed_over.push(file.path),
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => {}
            // A followed file may be only half written.
            Err(_) if self.inputs.follow.is_some() && file.object.is_none() => {}
            Err(cause) => return Err(ListError::unreadable(&file.name())(cause)),
        }
        Ok(())
    }
}

fn parent(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

/// The columns in a folder's path, independent of the working directory. A link counts under its
/// own name.
fn columns_around(folder: &Path) -> FolderColumns {
    FolderColumns::around(&resolve(&Path::new(".").join(folder)).unwrap_or_default())
}

/// The canonical path of a file. The last part is kept even if it is a link, because its extension
/// gives the format.
pub(super) fn resolve(path: &Path) -> io::Result<PathBuf> {
    let path = std::path::absolute(path)?;
    match (path.parent(), path.file_name()) {
        (Some(folder), Some(name)) => Ok(folder.canonicalize()?.join(name)),
        _ => path.canonicalize(),
    }
}

/// Hidden files, editors' leftovers and unfinished downloads.
pub(super) fn is_temporary(name: &[u8]) -> bool {
    const UNFINISHED: [&str; 6] = ["~", ".tmp", ".part", ".partial", ".crdownload", ".crc"];
    let ends_with = |ending: &&str| {
        name[name.len().saturating_sub(ending.len())..].eq_ignore_ascii_case(ending.as_bytes())
    };
    name.starts_with(b".") || name.starts_with(b"~$") || UNFINISHED.iter().any(ends_with)
}

/// Those, and markers such as `_SUCCESS`. As in Spark, `_year=2024` is a partition.
fn is_ignored(name: &str) -> bool {
    is_temporary(name.as_bytes()) || (name.starts_with('_') && !name.contains('='))
}
