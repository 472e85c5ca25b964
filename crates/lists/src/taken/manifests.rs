//! Turns the files of a folder into lists that are taken once each.
//!
//! A run compares its inventory with the dataset's manifests, and adds manifests of the files that
//! none has. They are numbered from 1 and created only if absent, so all processes come to the same.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use blobflow_columns::sorter::{RUN_BYTES, Sorter};
use blobflow_runtime::job_setting::JOB_NAME;
use blobflow_storage::Folder;

use crate::ListError;
use crate::choosing::ListSettings;
use crate::error::check_stop;
use crate::finding::list_file::Stat;
use crate::finding::manifest::{self, Entry, Header};
use crate::finding::{Inventory, ListFile, Root};

const PREFIX: &str = "files-";
/// A manifest is built in memory, and a resumed job reads one from its start.
const MOST_BYTES: usize = 16 << 20;

/// Where a record in the comparison comes from. A manifest's number follows the first two.
const SAME_PATH: u8 = 0;
/// The same path below the place to which its root may have been moved.
const OTHER_ROOT: u8 = 1;
const FOUND: u8 = 2;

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
        let mut roots = Vec::new();
        for number in 1..=last {
            let file = self.list(number, root)?;
            let added = self.add_known(&mut comparison, (number, &file), root);
            roots.push(added.map_err(ListError::unreadable(&file.name()))?);
        }
        inventory
            .for_each(|entry| comparison.push(&entry.path, FOUND, 0, &entry))
            .map_err(ListError::Spill)?;

        let mut additions =
            Additions { manifests: self, root, last, entries: Vec::new(), count: 0 };
        let (mut known, mut used, mut rewritten) =
            (Vec::<(u8, u64, Entry)>::new(), BTreeSet::new(), 0);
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
                known.push((origin, u64::from_le_bytes(*number), entry));
                return Ok(());
            }
            let is_same = |(origin, _, old): &&(u8, u64, Entry)| match *origin {
                SAME_PATH => old.size == entry.size,
                _ => old.stamp == entry.stamp,
            };
            let Some((.., old)) = known.iter().rfind(is_same) else { return additions.add(&entry) };
            rewritten += u64::from(old.modified != entry.modified);
            used.extend(known.iter().filter(is_same).map(|it| (it.1, it.0)));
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
        let earlier = used.into_iter().map(|(number, origin)| match origin {
            SAME_PATH => (number, roots[number as usize - 1].0.clone()),
            _ => (number, roots[number as usize - 1].1.clone()),
        });
        let new = (last + 1..=additions.last).map(|number| (number, root.clone()));
        Ok(Ok(earlier.chain(new).collect()))
    }

    /// Returns the manifest's own root, and where that is if it has been moved.
    fn add_known(
        &self,
        to: &mut Comparison,
        (number, file): (u64, &ListFile),
        root: &Root,
    ) -> io::Result<(Root, Root)> {
        let (Header::V1 { root: own, job, .. }, mut entries) = manifest::open(file)? else {
            return Ok((root.clone(), root.clone()));
        };
        // The header has lost any bytes that are not UTF-8.
        let own = if own == root.path.to_string_lossy() { root.path.clone() } else { own.into() };
        let moved = Root { path: moved_to(&own, file, &root.path)?, ..root.clone() };
        while (self.settings.skips_taken || job == self.job)
            && let Some(entry) = Entry::read(&mut entries)?
        {
            for (folder, origin) in [(&own, SAME_PATH), (&moved.path, OTHER_ROOT)] {
                let whole = folder.join(OsStr::from_bytes(&entry.path));
                if let Ok(path) = whole.strip_prefix(&root.path)
                    && (origin == SAME_PATH || entry.stamp != 0)
                {
                    to.push(path.as_os_str().as_bytes(), origin, number, &entry)?;
                    break;
                }
            }
        }
        let url = blobflow_storage::as_url(Path::new(&own));
        let object = url.map(|url| self.settings.inputs.storage.object(url)).transpose();
        let object = object.map_err(io::Error::other)?;
        Ok((Root { object, path: own, allowed: root.allowed.clone() }, moved))
    }
}

/// Where a manifest's root `own` is now: at the input's `root`, above it or below it. Its first files tell.
fn moved_to(own: &Path, file: &ListFile, root: &Path) -> io::Result<PathBuf> {
    const WITNESSES: usize = 16;
    let parts: Vec<_> = own.iter().skip(1).collect();
    let below = (0..parts.len()).map(|from| root.join(PathBuf::from_iter(&parts[from..])));
    let places: Vec<_> =
        root.ancestors().map(PathBuf::from).chain(below).filter(|it| it.is_absolute()).collect();
    let mut entries = manifest::open(file)?.1;
    for entry in std::iter::from_fn(|| Entry::read(&mut entries).transpose()).take(WITNESSES) {
        let Entry { path, stamp, .. } = entry?;
        let has_it = |place: &&PathBuf| {
            place
                .join(OsStr::from_bytes(&path))
                .metadata()
                .is_ok_and(|it| Stat::of(&it).stamp == stamp)
        };
        if let Some(place) = places.iter().find(has_it) {
            return Ok(place.clone());
        }
    }
    Ok(root.into())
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
        let header = Header::V1 { number: self.last + 1, root, job, entries };
        let bytes = manifest::encode(&header, &self.entries)?;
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
