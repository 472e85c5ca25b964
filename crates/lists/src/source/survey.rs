//! Compares the current input files with those that the job has read, to find new, changed, moved
//! and removed ones.

use std::collections::{HashMap, HashSet, VecDeque};
use std::io;
use std::path::Path;

use crate::ListError;
use crate::choosing::ListSettings;
use crate::finding::{Fingerprint, ListFile};
use crate::taken::{Entry, SharedPosition, Stage};

pub(crate) struct Survey<'a> {
    pub settings: &'a ListSettings,
    pub position: &'a SharedPosition,
}

impl Survey<'_> {
    pub fn fingerprint(&self, file: &ListFile) -> io::Result<Fingerprint> {
        let stamp = file.stat.settled_stamp();
        Ok(Fingerprint::of(file, self.settings.opener().digest(file)?, stamp))
    }

    /// The file's fingerprint, if its content is still `known`.
    pub fn confirm(
        &self,
        file: &ListFile,
        known: Fingerprint,
    ) -> Result<Option<Fingerprint>, ListError> {
        if known.stamp == Some(file.stat.stamp) {
            return Ok(Some(known));
        }
        if known.size != file.stat.size {
            return Ok(None);
        }
        match self.fingerprint(file) {
            Ok(found) => Ok((found.digest == known.digest).then_some(found)),
            // The file was removed just now. The next listing handles that.
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(Some(known)),
            // The file was valid Parquet when first read, so it has changed.
            Err(cause) if cause.kind() == io::ErrorKind::InvalidData => Ok(None),
            Err(cause) => Err(ListError::unreadable(&file.name())(cause)),
        }
    }

    /// The files that have rows left to read, starting with those that are partly read. Also the
    /// partly read ones that are absent, if they may yet turn up in another form.
    pub fn unread(
        &self,
        files: Vec<ListFile>,
        at_start: bool,
    ) -> Result<(VecDeque<ListFile>, Vec<String>), ListError> {
        let mut absent = self.absent(&files);
        let (mut begun, mut unread) = (VecDeque::new(), VecDeque::new());
        for file in files {
            let stage = match self.position.get(&file.name()) {
                Some(entry) => self.revisit(&file, entry)?,
                None => self.trace_move(&file, &mut absent, at_start)?,
            };
            match stage {
                Some(Stage::Reading(_)) => begun.push_back(file),
                None if self.settings.is_ready(&file) => unread.push_back(file),
                _ => {}
            }
        }
        let mut absent: Vec<_> = absent.into_values().flatten().collect();
        absent.retain(|(_, entry)| !matches!(entry.stage, Stage::Removed(_)));
        absent.sort_by(|(left, _), (right, _)| left.cmp(right));
        let vanished = absent.extract_if(.., |(_, entry)| entry.stage != Stage::Finished);
        let vanished: Vec<_> = vanished.map(|(name, _)| name).collect();
        if let Some(file) = vanished.first().filter(|_| !self.settings.skips_taken) {
            return Err(ListError::Vanished { file: file.clone() });
        }
        if !absent.is_empty() {
            self.position.mark_removed(absent.into_iter().map(|(name, _)| name));
        }
        begun.append(&mut unread);
        Ok((begun, vanished))
    }

    /// The files in the position that are no longer among the inputs, grouped by size.
    fn absent(&self, files: &[ListFile]) -> HashMap<u64, Vec<(String, Entry)>> {
        let present: HashSet<_> = files.iter().map(ListFile::name).collect();
        let mut absent = HashMap::<_, Vec<_>>::new();
        for (name, entry) in self.position.files().iter() {
            if !present.contains(name) {
                absent.entry(entry.fingerprint.size).or_default().push((name.clone(), *entry));
            }
        }
        absent
    }

    /// The stage of a file whose name is known, or `None` if it is a new file of that name.
    fn revisit(&self, file: &ListFile, entry: Entry) -> Result<Option<Stage>, ListError> {
        let was_removed = matches!(entry.stage, Stage::Removed(_));
        let Some(fingerprint) = self.confirm(file, entry.fingerprint)? else {
            return if was_removed { Ok(None) } else { self.accept_append(file, entry) };
        };
        let now =
            Entry { fingerprint, stage: if was_removed { Stage::Finished } else { entry.stage } };
        if now != entry {
            self.position.set(file.name(), now);
        }
        Ok(Some(now.stage))
    }

    /// The stage of a file that has changed, if it has only gained records at its end.
    fn accept_append(&self, file: &ListFile, entry: Entry) -> Result<Option<Stage>, ListError> {
        let (name, known) = (file.name(), entry.fingerprint);
        if file.stat.size <= known.size {
            return Err(ListError::Changed { file: name });
        }
        if !self.settings.is_ready(file) {
            // Nothing to read until its writer pauses.
            return Ok(Some(Stage::Finished));
        }
        let end = match self.settings.opener().end_before_append(file, known) {
            Err(cause) if cause.kind() == io::ErrorKind::InvalidData => None,
            end => end.map_err(ListError::unreadable(&name))?,
        };
        let cursor = match (end, entry.stage) {
            (None, _) => return Err(ListError::Changed { file: name }),
            // A file's digest decides which shard gets which record. Appending changes the digest,
            // so shards could disagree.
            _ if self.settings.shard.count > 1 => {
                return Err(ListError::GrewUnderShards { file: name, size: known.size });
            }
            (Some(end), _) if end.records == 0 => return Ok(None),
            (Some(end), Stage::Reading(cursor)) if cursor.records < end.records => cursor,
            (Some(end), _) => end,
        };
        let fingerprint = self.fingerprint(file).map_err(ListError::unreadable(&name))?;
        self.position.set(name, Entry { fingerprint, stage: Stage::Reading(cursor) });
        Ok(Some(Stage::Reading(cursor)))
    }

    /// The stage of a file with a new name, if it is an absent file that has moved.
    ///
    /// At the start of a run, equal content is enough, because the input may have been copied
    /// elsewhere. Later the modification time must match too, because a producer may publish the
    /// same list twice on purpose.
    fn trace_move(
        &self,
        file: &ListFile,
        absent: &mut HashMap<u64, Vec<(String, Entry)>>,
        at_start: bool,
    ) -> Result<Option<Stage>, ListError> {
        let was_removed = |entry: &Entry| matches!(entry.stage, Stage::Removed(_));
        let may_be = |(name, entry): &(String, Entry)| {
            (entry.fingerprint.modified == file.stat.modified
                || at_start && !was_removed(entry)
                || matches!(entry.stage, Stage::Reading(_)))
                && !file.folders.contradict(Path::new(name))
        };
        let Some(alike) = absent.get_mut(&file.stat.size).filter(|all| all.iter().any(may_be))
        else {
            return Ok(None);
        };
        let fingerprint = match self.fingerprint(file) {
            Ok(fingerprint) => fingerprint,
            Err(cause)
                if matches!(cause.kind(), io::ErrorKind::NotFound | io::ErrorKind::InvalidData) =>
            {
                return Ok(None);
            }
            Err(cause) => return Err(ListError::unreadable(&file.name())(cause)),
        };
        let is_same = |known: &(String, Entry)| {
            known.1.fingerprint.digest == fingerprint.digest && may_be(known)
        };
        Ok(alike.iter().position(is_same).map(|index| {
            let (from, entry) = alike.remove(index);
            let stage = if was_removed(&entry) { Stage::Finished } else { entry.stage };
            self.position.rename(&from, file.name(), Entry { fingerprint, stage });
            stage
        }))
    }
}
