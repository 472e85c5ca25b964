//! What a checkpoint holds of a task's keyed state: the changes that rebuild it, oldest first.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::{Error, Host};

/// Blocks divide the range of the keys' hashes into this many groups.
pub(super) const GROUPS: usize = 64;

/// A group, and changes of its keys as a saved `Vec<(K, Option<V>)>`. `None` removes a key.
pub(super) type Block = (u8, ByteBuf);

/// One task's keyed state in a checkpoint.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Log {
    /// The files that must be stored before the checkpoint is.
    pub files: Vec<StateFile>,
    /// The newest changes, while they are too few for a file.
    pub(super) tail: Vec<Block>,
    /// The least and the greatest hash of a key.
    pub(super) hashes: Option<(u64, u64)>,
    /// About how many of the bytes a later change has replaced.
    pub(super) garbage: u64,
    pub(super) is_being_swept: bool,
}

impl Log {
    pub(super) fn tail_size(&self) -> u64 {
        self.tail.iter().map(|(_, bytes)| bytes.len() as u64).sum()
    }

    /// The bytes of all its changes.
    pub fn size(&self) -> u64 {
        self.files.iter().map(|file| file.size).sum::<u64>() + self.tail_size()
    }
}

/// A nameless file, and an offset in it.
type Place = (Arc<File>, u64);

/// A row of blocks in postcard, which one checkpoint stores and later ones share.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StateFile {
    id: [u8; 16],
    size: u64,
    crc: u32,
    /// Where its bytes wait until a checkpoint stores them.
    #[serde(skip)]
    unstored: Arc<Mutex<Option<Place>>>,
}

impl StateFile {
    /// Starts the name of every such file.
    pub const PREFIX: &str = "keys-";

    /// Blocks.
    pub(super) fn append(spill: Arc<File>, blocks: &[Block]) -> io::Result<Self> {
        let (id, offset) = (uuid::Uuid::new_v4().into_bytes(), spill.metadata()?.len());
        let (mut size, mut crc) = (0, crc32fast::Hasher::new());
        for (group, bytes) in blocks {
            let head = postcard::to_stdvec(&(group, bytes.len())).map_err(io::Error::other)?;
            for part in [&head[..], bytes] {
                spill.write_all_at(part, offset + size)?;
                crc.update(part);
                size += part.len() as u64;
            }
        }
        let unstored = Arc::new(Mutex::new(Some((spill, offset))));
        Ok(Self { id, size, crc: crc.finalize(), unstored })
    }

    /// Its name, which no other file has.
    pub fn name(&self) -> String {
        format!("{}{:032x}", Self::PREFIX, u128::from_be_bytes(self.id))
    }

    /// Whether `bytes` are its own.
    pub fn holds(&self, bytes: &[u8]) -> bool {
        bytes.len() as u64 == self.size && crc32fast::hash(bytes) == self.crc
    }

    /// A call that blocks and gives its bytes, unless a checkpoint has stored them.
    pub fn read_unstored(&self) -> Option<impl FnOnce() -> io::Result<Vec<u8>> + use<>> {
        let (spill, offset) = self.unstored().clone()?;
        // Made here, or each thread that may block would keep a heap of this size.
        let mut bytes = vec![0; self.size as usize];
        Some(move || spill.read_exact_at(&mut bytes, offset).map(|()| bytes))
    }

    /// Whether a checkpoint has stored it.
    pub fn is_stored(&self) -> bool {
        self.unstored().is_none()
    }

    /// Frees its place in the spill directory, for all its clones.
    pub fn set_stored(&self) {
        *self.unstored() = None;
    }

    fn unstored(&self) -> MutexGuard<'_, Option<Place>> {
        self.unstored.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) async fn blocks(&self, host: &dyn Host) -> Result<Vec<Block>, Error> {
        let bytes = host.read(self).await?;
        let (mut blocks, mut rest) = (Vec::new(), &bytes[..]);
        while !rest.is_empty() {
            let taken = postcard::take_from_bytes(rest);
            let (block, after) = taken.map_err(|it| Error::Encoding(it.to_string()))?;
            blocks.push(block);
            rest = after;
        }
        Ok(blocks)
    }
}
