//! Turns the files of a folder into lists that are taken once each.
//!
//! A run compares its inventory with the dataset's manifests, and adds manifests of the files that
//! none has. They are numbered from 1 and created only if absent, so all processes come to the same.

use std::collections::{BTreeSet, HashMap};
use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use blobflow_columns::sorter::{RUN_BYTES, Sorter};
use blobflow_runtime::job_setting::JOB_NAME;
use blobflow_storage::Folder;

use crate::ListError;
use crate::choosing::ListSettings;
use crate::error::check_stop;
use crate::finding::list_file::Stat;
use crate::finding::manifest::{self, Entries, Entry, Header};
use crate::finding::{Inventory, ListFile, Root};

const PREFIX: &str = "files-";
/// A manifest is built in memory, and a resumed job reads one from its start.
const MOST_BYTES: usize = 16 << 20;

/// Where a record in the comparison comes from. A manifest's number follows.
const KNOWN: u8 = 0;
const FOUND: u8 = 1;

pub(crate) struct Manifests<'a> {
    pub folder: Folder,
    /// Unless the settings skip what other jobs have taken, only this job's manifests count.
    pub job: &'a str,
    pub settings: &'a ListSettings,
}

/// Another process has added a manifest first.
struct Overtaken;

impl Manifests<'_> {
    /// The manifests that have any of the inputs' files.
    pub fn of_inputs(&self) -> Result<Vec<ListFile>, ListError> {
        let ListSettings { inputs, inventories, stop, .. } = self.settings;
        let (mut lists, mut numbers) = (Vec::new(), BTreeSet::new());
        for inventory in inventories.get(inputs, stop)?.iter() {
            let found = loop {
                if let Ok(found) = self.compare(inventory)? {
                    break found;
                }
            };
            for (number, root) in found.into_iter().filter(|it| numbers.insert(it.0)) {
                lists.push(self.list(number, &root)?);
            }
        }
        Ok(lists)
    }

    fn folder(&self) -> Folder {
        self.folder.with_draft_prefix(".new-".to_owned()).until(&self.settings.stop)
    }

    fn list(&self, number: u64, root: &Root) -> Result<ListFile, ListError> {
        let (folder, name) = (self.folder(), name_of(number));
        let path = folder.root().join(&name);
        let size = folder.size_of(&name).map_err(ListError::log)?;
        let size =
            size.ok_or_else(|| ListError::log(format!("{} is gone; restore it", path.display())))?;
        Ok(manifest::as_list((path, size), (folder, name), root, &self.settings.stop))
    }

    /// Adds manifests of the new files. Gives each that has a file of `inventory`, with its root.
    fn compare(
        &self,
        inventory: &Inventory,
    ) -> Result<Result<Vec<(u64, Root)>, Overtaken>, ListError> {
        let names = self.folder().list("").map_err(ListError::log)?;
        let numbers = names.iter().filter_map(|name| name.strip_prefix(PREFIX)?.parse().ok());
        let (last, root) = (numbers.max().unwrap_or(0), &inventory.root);
        let mut comparison = Comparison::new(self.settings);
        let mut additions =
            Additions { manifests: self, root, last, entries: Vec::new(), count: 0 };
        // From the last, so that a manifest's moves are known before it.
        let (mut roots, mut moves) = (HashMap::new(), HashMap::<_, Vec<_>>::new());
        for number in (1..=last).rev() {
            let file = self.list(number, root)?;
            let unreadable = |cause| ListError::unreadable(&file.name())(cause);
            let (own, entries) = match manifest::open(&file).map_err(unreadable)? {
                (Header::V1 { root, job, .. }, entries)
                    if self.settings.skips_taken || job == self.job =>
                {
                    (root, entries)
                }
                (Header::Moved { of, root }, _) => {
                    moves.entry(of).or_default().push(root);
                    continue;
                }
                _ => continue,
            };
            // A header has lost any bytes that are not UTF-8.
            let as_path = |it: String| {
                if it == root.path.to_string_lossy() { root.path.clone() } else { it.into() }
            };
            let places: Vec<_> =
                moves.remove(&number).into_iter().flatten().chain([own]).map(as_path).collect();
            let moved = found_at(&places, &file, &root.path).map_err(unreadable)?;
            if let Some(moved) = moved.as_ref().filter(|it| !places.contains(it)) {
                // A file's stamp lasts only until its owner or its mode is changed.
                match additions
                    .create(&Header::Moved { of: number, root: moved.to_string_lossy().into() })
                {
                    Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => {
                        return Ok(Err(Overtaken));
                    }
                    created => created.map_err(ListError::log)?,
                }
            }
            let overlaps = |it: &PathBuf| it.starts_with(&root.path) || root.path.starts_with(it);
            if let Some(own) = moved.or(places.into_iter().find(overlaps)) {
                let own = self.add_known(&mut comparison, (number, entries), own, root);
                roots.insert(number, own.map_err(unreadable)?);
            }
        }
        let last = additions.last;
        inventory
            .for_each(|entry| comparison.push(&entry.path, FOUND, 0, &entry))
            .map_err(ListError::Spill)?;

        let (mut known, mut used, mut rewritten) = (Vec::<(u64, Entry)>::new(), BTreeSet::new(), 0);
        let mut key = Vec::new();
        let drained = comparison.sorter.drain(|next, value| {
            check_stop(&self.settings.stop)?;
            if key != next {
                next.clone_into(&mut key);
                known.clear();
            }
            let Some((&[origin, ref number @ ..], mut rest)) = value.split_first_chunk::<9>()
            else {
                return Ok(());
            };
            let entry = Entry::read(&mut rest)?.unwrap_or_default();
            if origin != FOUND {
                known.push((u64::from_le_bytes(*number), entry));
                return Ok(());
            }
            let is_same = |(_, old): &&(u64, Entry)| old.size == entry.size;
            let Some((.., old)) = known.iter().rfind(is_same) else { return additions.add(&entry) };
            rewritten += u64::from(old.modified != entry.modified);
            used.extend(known.iter().filter(is_same).map(|it| it.0));
            Ok(())
        });
        match drained.and_then(|()| additions.publish()) {
            Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => {
                return Ok(Err(Overtaken));
            }
            published => published.map_err(ListError::log)?,
        }
        if rewritten > 0 && self.settings.inputs.follow.is_none() {
            tracing::warn!(
                "{rewritten} of the files in {} have been written since they were taken, and are not \
                 added again because they have kept their sizes; another {JOB_NAME} adds all files again",
                root.path.display()
            );
        }
        let earlier = used.into_iter().filter_map(|number| roots.remove_entry(&number));
        let new = (last + 1..=additions.last).map(|number| (number, root.clone()));
        Ok(Ok(earlier.chain(new).collect()))
    }

    /// Adds those of a manifest's files that lie below `root`, and gives its `own` root.
    fn add_known(
        &self,
        to: &mut Comparison,
        (number, mut entries): (u64, Entries),
        own: PathBuf,
        root: &Root,
    ) -> io::Result<Root> {
        while let Some(entry) = Entry::read(&mut entries)? {
            if let Ok(path) = own.join(OsStr::from_bytes(&entry.path)).strip_prefix(&root.path) {
                to.push(path.as_os_str().as_bytes(), KNOWN, number, &entry)?;
            }
        }
        let url = blobflow_storage::as_url(&own);
        let object = url.map(|url| self.settings.inputs.storage.object(url)).transpose();
        Ok(Root { object: object.map_err(io::Error::other)?, path: own, ..root.clone() })
    }
}

/// Where a manifest's files are now, if that is the input's `root`, above it or below it. The stamps of
/// its first files tell. They have been in the `earlier` places.
fn found_at(earlier: &[PathBuf], file: &ListFile, root: &Path) -> io::Result<Option<PathBuf>> {
    const WITNESSES: usize = 16;
    let endings = |place: &PathBuf| {
        let parts: Vec<_> = place.iter().skip(1).collect();
        (0..parts.len())
            .map(|from| root.join(PathBuf::from_iter(&parts[from..])))
            .collect::<Vec<_>>()
    };
    let places = root.ancestors().map(PathBuf::from).chain(earlier.iter().flat_map(endings));
    let places: Vec<_> = places.filter(|it| it.is_absolute()).collect();
    let mut entries = manifest::open(file)?.1;
    for entry in std::iter::from_fn(|| Entry::read(&mut entries).transpose()).take(WITNESSES) {
        let Entry { path, stamp, .. } = entry?;
        // A link may lead to the same file from a folder that is otherwise another.
        let has_it = |place: &&PathBuf| {
            let file = place.join(OsStr::from_bytes(&path));
            file.symlink_metadata().is_ok_and(|it| Stat::of(&it).stamp == stamp && it.nlink() == 1)
        };
        if let Some(place) = places.iter().find(has_it) {
            return Ok(Some(place.clone()));
        }
    }
    Ok(None)
}

fn name_of(number: u64) -> String {
    format!("{PREFIX}{number:06}")
}

/// Brings the records of each path together, the manifests' first.
struct Comparison<'a> {
    sorter: Sorter,
    value: Vec<u8>,
    settings: &'a ListSettings,
}

impl<'a> Comparison<'a> {
    fn new(settings: &'a ListSettings) -> Self {
        let sorter = Sorter::new(settings.inputs.spill_root(), RUN_BYTES);
        Self { sorter, value: Vec::new(), settings }
    }

    fn push(&mut self, path: &[u8], origin: u8, number: u64, entry: &Entry) -> io::Result<()> {
        check_stop(&self.settings.stop)?;
        self.value.clear();
        entry.write(&mut self.value)?;
        self.sorter.push(&[path], &[&[origin], &number.to_le_bytes(), &self.value]);
        if self.sorter.is_full() { self.sorter.spill() } else { Ok(()) }
    }
}

/// The manifests that one comparison adds.
struct Additions<'a> {
    manifests: &'a Manifests<'a>,
    root: &'a Root,
    /// The number of the last one that exists.
    last: u64,
    /// Those of the next one.
    entries: Vec<u8>,
    count: u64,
}

impl Additions<'_> {
    fn add(&mut self, entry: &Entry) -> io::Result<()> {
        entry.write(&mut self.entries)?;
        self.count += 1;
        if self.entries.len() >= MOST_BYTES { self.publish() } else { Ok(()) }
    }

    /// Fails with `AlreadyExists` if another manifest has the number.
    fn publish(&mut self) -> io::Result<()> {
        let entries @ 1.. = std::mem::take(&mut self.count) else { return Ok(()) };
        let (root, job) = (self.root.path.to_string_lossy().into(), self.manifests.job.into());
        self.create(&Header::V1 { number: self.last + 1, root, job, entries })
    }

    fn create(&mut self, header: &Header) -> io::Result<()> {
        let bytes = manifest::encode(header, &self.entries)?;
        self.entries.clear();
        let (folder, name) = (self.manifests.folder(), name_of(self.last + 1));
        // The shards of a job write the same bytes.
        if !folder.create_new(&name, bytes.clone()).map_err(io::Error::other)?
            && folder.read_if_present(&name).map_err(io::Error::other)? != Some(bytes)
        {
            return Err(io::ErrorKind::AlreadyExists.into());
        }
        self.last += 1;
        Ok(())
    }
}
