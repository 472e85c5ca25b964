//! A checksum for the Avro files in `manifest/`, which have none and can be cut between two blocks.
//!
//! An Avro file repeats 16 bytes of its writer's choice after its header and after each block. Ours
//! are [`MAGIC`] and the XXH3 of all the other bytes. So the file keeps its size, which a manifest
//! list records, and other engines read it as any other.

use memchr::memmem;
use xxhash_rust::xxh3::Xxh3Default;

const MAGIC: [u8; 8] = *b"\xb1\x0b\xf1\x0e\x5e\xa1\xed\x01";

type Marker = [u8; 16];

/// The marker that seals `file`, and the places at which that has the marker `now`.
fn seal_of(file: &[u8], now: &Marker) -> (Vec<u8>, Vec<usize>) {
    let (places, mut hash) = (Vec::from_iter(memmem::find_iter(file, now)), Xxh3Default::new());
    let mut start = 0;
    for &place in &places {
        hash.update(&file[start..place]);
        start = place + now.len();
    }
    ([MAGIC, hash.digest().to_le_bytes()].concat(), places)
}

/// Seals `file`, if it is an Avro file.
pub(crate) fn apply(file: &mut [u8]) {
    let Some(random) = file.last_chunk().filter(|_| file.starts_with(b"Obj\x01")) else { return };
    let (seal, places) = seal_of(file, random);
    for place in places {
        file[place..][..seal.len()].copy_from_slice(&seal);
    }
}

pub(crate) fn is_sealed(file: &[u8]) -> bool {
    memmem::find(file, &MAGIC).is_some()
}

/// Whether `file` was sealed, and has changed since.
pub(crate) fn is_broken(file: &[u8]) -> bool {
    is_sealed(file) && file.last_chunk().is_none_or(|last| seal_of(file, last).0 != last)
}
