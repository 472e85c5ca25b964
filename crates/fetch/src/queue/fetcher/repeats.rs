//! Finds the body that a job fetches most often, in fixed memory and without hashing every byte.

use std::sync::Mutex;

use blobflow_runtime::lock;
use bytes::Bytes;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::staging::{Content, Staged};

const SLOTS: usize = 8192;
/// Fewer copies than this are no sign of a placeholder.
const MANY: u64 = 20;
/// A body is known by its size, and by this many bytes at its start, middle and end.
const GLIMPSE: usize = 128;

/// A body that came many times.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct RepeatedBody {
    /// How often.
    pub count: u64,
    /// Its hash as served, in hex.
    pub sha256: String,
    /// One of the URLs that gave it, without the query.
    pub url: String,
}

/// Each slot holds the body that has a majority among those that fall on it.
pub(crate) struct Repeats(Box<[Mutex<Slot>]>);

#[derive(Default)]
struct Slot {
    key: u64,
    lead: u64,
    count: u64,
    /// Its whole hash and a URL, once it has been repeated.
    known: Option<Box<([u8; 32], String)>>,
}

/// A body that is to be counted if it is stored.
pub(crate) struct Glimpse {
    key: u64,
    sha256: Option<[u8; 32]>,
}

impl Default for Repeats {
    fn default() -> Self {
        Self(std::iter::repeat_with(Mutex::default).take(SLOTS).collect())
    }
}

impl Repeats {
    fn slot(&self, key: u64) -> &Mutex<Slot> {
        &self.0[key as usize % SLOTS]
    }

    pub fn glimpse(&self, body: &Staged) -> Option<Glimpse> {
        let (Content::Memory(chunks), size) = (body.content(), body.len() as usize) else {
            return None;
        };
        let starts = [0, size / 2, size.saturating_sub(GLIMPSE)];
        let hash = |seed, start| xxh3_64_with_seed(&bytes_at(chunks, start), seed);
        let key = starts.into_iter().fold(size as u64, hash);
        // Bodies that only look alike are found out by a whole hash, which is taken ever more rarely.
        let is_due =
            |slot: &Slot| slot.key == key && (slot.known.is_none() || slot.count.is_power_of_two());
        let is_due = is_due(&lock(self.slot(key)));
        Some(Glimpse { key, sha256: is_due.then(|| body.sha256_in_memory()).flatten() })
    }

    pub fn count(&self, Glimpse { key, sha256 }: Glimpse, url: impl FnOnce() -> String) {
        let slot = &mut *lock(self.slot(key));
        if slot.key != key && slot.lead > 1 {
            slot.lead -= 1;
            return;
        }
        let is_other = slot.known.as_ref().zip(sha256).is_some_and(|(known, new)| known.0 != new);
        if slot.key != key || is_other {
            *slot = Slot { key, ..Slot::default() };
        }
        (slot.lead, slot.count) = (slot.lead + 1, slot.count + 1);
        if let (None, Some(sha256)) = (&slot.known, sha256) {
            slot.known = Some((sha256, url()).into());
        }
    }

    pub fn most(&self) -> Option<RepeatedBody> {
        let repeated = self.0.iter().filter_map(|slot| {
            let slot = lock(slot);
            let (sha256, url) = slot.known.as_deref().filter(|_| slot.count >= MANY)?;
            Some(RepeatedBody { count: slot.count, sha256: hex::encode(sha256), url: url.clone() })
        });
        repeated.max_by_key(|body| body.count)
    }
}

/// The same bytes wherever the chunks were cut, with zeros past the end.
fn bytes_at(chunks: &[Bytes], mut start: usize) -> [u8; GLIMPSE] {
    let (mut bytes, mut filled) = ([0; GLIMPSE], 0);
    for chunk in chunks {
        let part = chunk.get(start..).unwrap_or_default();
        let length = part.len().min(GLIMPSE - filled);
        bytes[filled..][..length].copy_from_slice(&part[..length]);
        (start, filled) = (start.saturating_sub(chunk.len()), filled + length);
    }
    bytes
}
