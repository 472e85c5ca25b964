//! The dataset's log of claims, which any number of processes append to.
//!
//! Its entries are files named by their number, from 1, and each is created only if it is absent. So
//! a process that appends has seen all earlier entries. An entry is a line with a checksum, and JSON.
//!
//! Entry N also repeats the entries before it, as many as make the largest power of two that divides
//! N: 12 holds 9 to 12, and 8 holds 1 to 8. A reader thus needs one entry for each bit of the last
//! number, and nothing is ever replaced or deleted.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use blobflow_runtime::CancellationToken;
use blobflow_storage::Folder;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::claim::Claim;
use crate::ListError;
use crate::formats::{Outline, Part};

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Changes {
    /// By id. A claim replaces an earlier one with its id.
    pub claims: Vec<(u64, Claim)>,
    /// A claim's id, a shard, and the claim's size when that shard had stored all of it.
    pub done: Vec<(u64, u64, u64)>,
    /// The folders whose jobs from before the log have been entered.
    pub searched: Vec<Option<String>>,
}

#[derive(Serialize, Deserialize)]
enum Stored {
    V1(Changes),
}

/// Each value is kept with the number of the entry that gave it.
pub(super) struct Log {
    folder: Folder,
    pub last: u64,
    claims: HashMap<u64, (u64, Claim)>,
    done: BTreeMap<(u64, u64), (u64, u64)>,
    searched: HashMap<Option<String>, u64>,
    /// The marks, the size, the digest and the id of each text. Related texts lie together.
    by_marks: BTreeSet<(Vec<u64>, u64, u64, u64)>,
    /// The stored size and digest, and the id, of each file.
    by_stored: BTreeSet<((u64, u64), u64)>,
    /// What the digests of the files of each size cover. `None` is all of a text.
    parts: HashMap<u64, HashSet<Option<Part>>>,
    by_stamp: HashMap<u64, u64>,
}

fn span(number: u64) -> u64 {
    1 << number.trailing_zeros()
}

fn name(number: u64) -> String {
    format!("{number:08}")
}

impl Log {
    pub fn read(folder: Folder, stop: &CancellationToken) -> Result<Self, ListError> {
        let names = folder.until(stop).list("").map_err(ListError::log)?;
        let last = names.iter().filter_map(|name| name.parse::<u64>().ok()).max();
        let (claims, done, searched, by_marks, by_stored, parts, by_stamp) = Default::default();
        let folder = folder.with_draft_prefix(".new-".to_owned());
        let mut log =
            Self { folder, last: 0, claims, done, searched, by_marks, by_stored, parts, by_stamp };
        let mut needed = Vec::new();
        let mut number = last.unwrap_or(0);
        while number > 0 {
            needed.push(number);
            number -= span(number);
        }
        for number in needed.into_iter().rev() {
            if !log.read_entry(number, stop)? {
                return Err(log.damaged(number, "is gone"));
            }
        }
        Ok(log)
    }

    /// Reads what others have appended, and returns whether there was anything.
    pub fn catch_up(&mut self, stop: &CancellationToken) -> Result<bool, ListError> {
        let before = self.last;
        while self.read_entry(self.last + 1, stop)? {}
        Ok(self.last > before)
    }

    /// Returns false, having caught up instead, if the log has entries that the caller had not seen.
    pub fn append(
        &mut self,
        changes: Changes,
        stop: &CancellationToken,
    ) -> Result<bool, ListError> {
        if changes.claims.is_empty() && changes.done.is_empty() && changes.searched.is_empty() {
            return Ok(true);
        }
        if self.catch_up(stop)? {
            return Ok(false);
        }
        let (number, mut all) = (self.last + 1, Changes::default());
        if span(number) > 1 {
            let is_repeated = |entry: &u64| *entry > number - span(number);
            let claims = self.claims.iter().filter(|(_, it)| is_repeated(&it.0));
            all.claims.extend(claims.map(|(id, it)| (*id, it.1.clone())));
            let done = self.done.iter().filter(|(_, it)| is_repeated(&it.0));
            all.done.extend(done.map(|((id, shard), it)| (*id, *shard, it.1)));
            let searched = self.searched.iter().filter(|(_, entry)| is_repeated(entry));
            all.searched.extend(searched.map(|(root, _)| root.clone()));
        }
        all.claims.extend(changes.claims);
        all.done.extend(changes.done);
        all.searched.extend(changes.searched);
        let stored = Stored::V1(all);
        let json = serde_json::to_string(&stored).map_err(ListError::log)?;
        let bytes = format!("{:016x}\n{json}", xxh3_64(json.as_bytes())).into();
        if !self.folder.until(stop).create_new(&name(number), bytes).map_err(ListError::log)? {
            return self.catch_up(stop).map(|_| false);
        }
        self.apply(number, stored);
        Ok(true)
    }

    fn read_entry(&mut self, number: u64, stop: &CancellationToken) -> Result<bool, ListError> {
        let read = self.folder.until(stop).read_if_present(&name(number));
        let Some(bytes) = read.map_err(ListError::log)? else { return Ok(false) };
        let (checksum, json) = bytes.split_at_checked(17).unwrap_or_default();
        if checksum != format!("{:016x}\n", xxh3_64(json)).as_bytes() {
            return Err(self.damaged(number, "is damaged"));
        }
        let stored = serde_json::from_slice(json);
        self.apply(number, stored.map_err(|_| self.damaged(number, "needs a later release"))?);
        Ok(true)
    }

    fn damaged(&self, number: u64, problem: &str) -> ListError {
        let folder = self.folder.root().display();
        ListError::log(format!(
            "{folder}/{} {problem}. Restore it, or remove its folder to forget which lists were taken",
            name(number)
        ))
    }

    fn apply(&mut self, number: u64, Stored::V1(changes): Stored) {
        for (id, claim) in changes.claims {
            if let Some((_, old)) = self.claims.remove(&id) {
                old.text
                    .map(|text| self.by_marks.remove(&(text.marks, text.size, text.digest, id)));
                old.stored.map(|stored| self.by_stored.remove(&(stored, id)));
                old.stamp.map(|stamp| self.by_stamp.remove(&stamp));
            }
            if claim.is_void {
                self.claims.insert(id, (number, claim));
                continue;
            }
            self.by_marks.extend(claim.text.clone().map(|it| (it.marks, it.size, it.digest, id)));
            if let Some(stored) = claim.stored {
                self.by_stored.insert((stored, id));
                let parts = self.parts.entry(stored.0).or_default();
                parts.extend(claim.part.clone().map(Some));
                parts.extend(claim.text.as_ref().map(|_| None));
            }
            self.by_stamp.extend(claim.stamp.map(|stamp| (stamp, id)));
            self.claims.insert(id, (number, claim));
        }
        self.done.extend(
            changes.done.into_iter().map(|(id, shard, size)| ((id, shard), (number, size))),
        );
        self.searched.extend(changes.searched.into_iter().map(|root| (root, number)));
        self.last = number;
    }

    pub fn claim(&self, id: u64) -> Option<&Claim> {
        self.claims.get(&id).map(|it| &it.1)
    }

    /// All that hold, by id.
    pub fn claims(&self) -> impl Iterator<Item = (u64, &Claim)> {
        self.claims.iter().map(|(id, it)| (*id, &it.1)).filter(|(_, claim)| !claim.is_void)
    }

    fn with_claims(&self, ids: impl Iterator<Item = u64>) -> impl Iterator<Item = (u64, &Claim)> {
        ids.filter_map(|id| Some((id, self.claim(id)?)))
    }

    pub fn has_searched(&self, root: &Option<String>) -> bool {
        self.searched.contains_key(root)
    }

    /// The size of the claim when this shard was last done with it.
    pub fn done_size(&self, id: u64, shard: u64) -> Option<u64> {
        self.done.get(&(id, shard)).map(|it| it.1)
    }

    pub fn is_done_by_all(&self, id: u64, claim: &Claim) -> bool {
        (0..claim.by.shards).all(|shard| self.done_size(id, shard) >= Some(claim.size()))
    }

    pub fn with_stamp(&self, stamp: u64) -> Option<&Claim> {
        self.claim(*self.by_stamp.get(&stamp)?)
    }

    pub fn parts_of_size(&self, size: u64) -> impl Iterator<Item = &Option<Part>> {
        self.parts.get(&size).into_iter().flatten()
    }

    pub fn with_stored(&self, stored: (u64, u64)) -> impl Iterator<Item = (u64, &Claim)> {
        self.with_claims(self.by_stored.range((stored, 0)..=(stored, u64::MAX)).map(|it| it.1))
    }

    /// The sizes of the texts that have these `marks` and no more, in order and each once.
    pub fn sizes_with<'a>(&'a self, marks: &'a [u64]) -> impl Iterator<Item = u64> {
        let after = move |size: &u64| {
            let next = self.by_marks.range((marks.to_vec(), size + 1, 0, 0)..).next();
            next.filter(|it| it.0 == marks).map(|it| it.1)
        };
        std::iter::successors(after(&0), after)
    }

    /// The number of marks and the size of each text that may be the start of `text`, or all of it.
    pub fn starts_of<'a>(&'a self, text: &'a Outline) -> impl Iterator<Item = (usize, u64)> {
        (0..=text.marks.len()).flat_map(|count| {
            let sizes = self.sizes_with(&text.marks[..count]).take_while(|size| *size <= text.size);
            sizes.map(move |size| (count, size))
        })
    }

    pub fn with_text(
        &self,
        marks: &[u64],
        size: u64,
        digest: u64,
    ) -> impl Iterator<Item = (u64, &Claim)> {
        let key = |id| (marks.to_vec(), size, digest, id);
        self.with_claims(self.by_marks.range(key(0)..=key(u64::MAX)).map(|it| it.3))
    }

    /// The texts of over `size` bytes whose marks start with `marks`.
    pub fn extensions_of<'a>(
        &'a self,
        marks: &'a [u64],
        size: u64,
    ) -> impl Iterator<Item = (u64, &'a Claim)> {
        let related = self.by_marks.range((marks.to_vec(), 0, 0, 0)..);
        let related = related.take_while(|it| it.0.starts_with(marks));
        self.with_claims(related.filter(move |it| it.1 > size).map(|it| it.3))
    }
}
