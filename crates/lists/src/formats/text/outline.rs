//! A few hashes of a list's text, by which a longer or a shorter version of it is recognised.
//!
//! The log stores them, so the choice of lines must never change.

use std::collections::{BTreeSet, HashMap};
use std::io::{self, Read};

use memchr::memchr_iter;
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;
use xxhash_rust::xxh3::Xxh3;

use crate::error::check_stop;

/// Each of this many first lines gets a mark. After them, each mark lies half as far again.
pub(crate) const DENSE_MARKS: u64 = 16;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Outline {
    pub size: u64,
    pub digest: u64,
    /// The digests of the text up to the ends of some lines.
    pub marks: Vec<u64>,
}

impl Outline {
    pub fn ends_at_a_mark(&self) -> bool {
        self.marks.last() == Some(&self.digest)
    }
}

/// Makes an [`Outline`] of the text that passes through it.
#[derive(Default)]
pub(crate) struct Outliner {
    hasher: Box<Xxh3>,
    size: u64,
    lines: u64,
    marks: Vec<u64>,
    last_marked_line: u64,
    /// The sizes ahead at which a digest is wanted.
    wanted: BTreeSet<u64>,
    /// The digest at each of those sizes that has been passed.
    pub digests: HashMap<u64, u64>,
}

impl Outliner {
    pub fn of(
        mut text: impl Read,
        wanted: BTreeSet<u64>,
        stop: &CancellationToken,
    ) -> io::Result<Self> {
        let (mut outliner, mut chunk) = (Self { wanted, ..Self::default() }, vec![0; 1 << 16]);
        while let length @ 1.. = text.read(&mut chunk)? {
            check_stop(stop)?;
            outliner.add(&chunk[..length]);
        }
        Ok(outliner)
    }

    pub fn add(&mut self, mut text: &[u8]) {
        while !text.is_empty() {
            let room = self.wanted.first().map_or(u64::MAX, |size| size - self.size);
            let mut part = &text[..room.min(text.len() as u64) as usize];
            let last = self.last_marked_line;
            let next = last + if last < DENSE_MARKS { 1 } else { last / 2 };
            let mut lines = memchr_iter(b'\n', part).count() as u64;
            if self.lines + lines >= next {
                lines = next - self.lines;
                let end = memchr_iter(b'\n', part).nth(lines as usize - 1);
                part = end.map_or(part, |end| &part[..=end]);
            }
            self.hasher.update(part);
            (self.size, self.lines) = (self.size + part.len() as u64, self.lines + lines);
            if self.lines == next {
                self.marks.push(self.hasher.digest());
                self.last_marked_line = next;
            }
            if self.wanted.remove(&self.size) {
                self.digests.insert(self.size, self.hasher.digest());
            }
            text = &text[part.len()..];
        }
    }

    pub fn outline(&self) -> Outline {
        Outline { size: self.size, digest: self.hasher.digest(), marks: self.marks.clone() }
    }
}
