//! All the files that a run's inputs name, each with its notes. They are kept on disk.

use std::collections::{BTreeMap, BinaryHeap, HashMap};
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Seek, Write};
use std::os::unix::ffi::OsStrExt;
use std::sync::{Arc, Mutex};

use blobflow_columns::sorter::{RUN_BYTES, Sorter};
use blobflow_runtime::lock;
use bytes::Bytes;
use tokio_util::sync::CancellationToken;
use xxhash_rust::xxh3::xxh3_64;

use super::list_file::ListFile;
use super::listing::Inputs;
use super::manifest::{self, Entry, Header};
use super::siblings::{family_of, names_of_media, note_kind, split_extension, subject_of};
use super::tree::{Root, Tree};
use crate::ListError;
use crate::error::check_stop;

/// How many JSON files decide the columns.
const JSON_EXAMPLES: usize = 1000;

/// The files below one root.
#[derive(Debug)]
pub(crate) struct Inventory {
    pub root: Root,
    entries: Mutex<File>,
    /// A manifest of files that show all the columns. `None` if there is no file.
    examples: Option<Bytes>,
}

/// The inventories of a run, which all its passes over the input share.
#[derive(Clone, Debug, Default)]
pub(crate) struct Inventories(Arc<Mutex<Option<Arc<[Inventory]>>>>);

impl Inventories {
    /// Walks the inputs, unless that has been done and they are not followed.
    pub fn get(
        &self,
        inputs: &Inputs,
        stop: &CancellationToken,
    ) -> Result<Arc<[Inventory]>, ListError> {
        let mut known = lock(&self.0);
        if let Some(all) = known.as_ref().filter(|_| inputs.follow.is_none()) {
            return Ok(all.clone());
        }
        let trees = inputs.trees(stop)?;
        let all = trees.into_iter().map(|tree| Inventory::take(tree, inputs, stop));
        Ok(known.insert(all.collect::<Result<_, _>>()?).clone())
    }
}

/// How a file came to be in the walk.
const NAMED: u8 = 0;
const ONLY_A_NOTE: u8 = 1;
/// It is followed, and may be half written.
const BUSY: u8 = 2;

impl Inventory {
    fn take(tree: Tree, inputs: &Inputs, stop: &CancellationToken) -> Result<Self, ListError> {
        let (mut sorter, mut value) = (Sorter::new(inputs.spill_root(), RUN_BYTES), Vec::new());
        tree.walk(inputs, stop, &mut |path, stat, is_named| {
            let is_busy = inputs.follow.is_some_and(|interval| !stat.has_rested(interval));
            let state = if is_busy {
                BUSY
            } else if is_named {
                NAMED
            } else {
                ONLY_A_NOTE
            };
            let (path, notes) = (path.as_os_str().as_bytes().to_vec(), Vec::new());
            let entry =
                Entry { path, size: stat.size, modified: stat.modified, stamp: stat.stamp, notes };
            value.clear();
            entry.write(&mut value)?;
            sorter.push(&[family_of(&entry.path)], &[&[state], &value]);
            if sorter.is_full() { sorter.spill() } else { Ok(()) }
        })?;
        let write = || {
            let mut file = BufWriter::new(tempfile::tempfile_in(inputs.spill_root())?);
            let (mut examples, mut key, mut family) = (Examples::default(), Vec::new(), Vec::new());
            let mut end_family = |family: &mut Vec<_>| {
                check_stop(stop)?;
                pair(std::mem::take(family))
                    .into_iter()
                    .try_for_each(|entry| entry.write(&mut file).map(|()| examples.offer(entry)))
            };
            sorter.drain(|next, value| {
                if key != next {
                    end_family(&mut family)?;
                    next.clone_into(&mut key);
                }
                family.extend(Entry::read(&mut &value[1..])?.map(|entry| (entry, value[0])));
                io::Result::Ok(())
            })?;
            end_family(&mut family)?;
            file.flush()?;
            Ok((file.into_parts().0.into(), examples.into_manifest()?))
        };
        let (entries, examples) = write().map_err(ListError::Spill)?;
        if examples.is_none() && inputs.follow.is_none() {
            return Err(ListError::NothingToStore { input: tree.input });
        }
        Ok(Self { root: tree.root, entries, examples })
    }

    pub fn examples(&self, stop: &CancellationToken) -> Option<ListFile> {
        let bytes = self.examples.clone()?;
        Some(manifest::as_list(
            (self.root.path.clone(), bytes.len() as u64),
            bytes,
            &self.root,
            stop,
        ))
    }

    pub fn for_each(&self, mut visit: impl FnMut(Entry) -> io::Result<()>) -> io::Result<()> {
        let mut file = lock(&self.entries);
        file.rewind()?;
        let mut entries = BufReader::new(&*file);
        while let Some(entry) = Entry::read(&mut entries)? {
            visit(entry)?;
        }
        Ok(())
    }
}

/// Gives each media file of a family its notes. A note that describes none is a file like any other.
fn pair(mut family: Vec<(Entry, u8)>) -> Vec<Entry> {
    if family.iter().any(|(_, state)| *state == BUSY) {
        return Vec::new();
    }
    family.sort();
    let mut rows = Vec::new();
    // A text that stands alone may still have JSON about it.
    let ranks: [fn(Option<&str>) -> bool; 3] =
        [|it| it.is_none(), |it| it != Some("json"), |_| true];
    for is_media in ranks {
        let media =
            family.extract_if(.., |(it, state)| *state == NAMED && is_media(note_kind(&it.path)));
        let mut media: Vec<_> = media.map(|(entry, _)| entry).collect();
        let mut by_name = HashMap::<_, Vec<_>>::new();
        for (at, entry) in media.iter().enumerate().filter(|_| !family.is_empty()) {
            let [stem, whole] = names_of_media(&entry.path);
            by_name.entry(whole.to_vec()).or_default().push(at);
            if stem != whole {
                by_name.entry(stem.to_vec()).or_default().push(at);
            }
        }
        family.retain(|(note, _)| {
            let described = by_name.get(subject_of(&note.path));
            for &at in described.into_iter().flatten() {
                let stem = split_extension(&media[at].path).0.len();
                media[at].notes.push(note.path[stem..].to_vec());
            }
            described.is_none()
        });
        rows.append(&mut media);
    }
    rows
}

/// The first file with each kind of note, and a sample of those with JSON that more files hardly change.
#[derive(Default)]
struct Examples {
    firsts: BTreeMap<Option<&'static str>, Entry>,
    with_json: BinaryHeap<(u64, Entry)>,
}

impl Examples {
    fn offer(&mut self, entry: Entry) {
        let kinds = || entry.notes.iter().map(|note| note_kind(note));
        for kind in kinds().chain([None]) {
            self.firsts.entry(kind).or_insert_with(|| entry.clone());
        }
        if kinds().any(|kind| kind == Some("json")) {
            self.with_json.push((xxh3_64(&entry.path), entry));
            if self.with_json.len() > JSON_EXAMPLES {
                self.with_json.pop();
            }
        }
    }

    fn into_manifest(self) -> io::Result<Option<Bytes>> {
        let mut all: Vec<_> = self.with_json.into_iter().map(|(_, entry)| entry).collect();
        all.sort();
        all.extend(self.firsts.into_values());
        let mut entries = Vec::new();
        all.iter().try_for_each(|entry| entry.write(&mut entries))?;
        (!all.is_empty()).then(|| manifest::encode(&Header::Examples, &entries)).transpose()
    }
}
