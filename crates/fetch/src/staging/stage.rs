//! Staging: buffers one body, in memory and then on disk, until it has arrived whole.
//!
//! Only whole bodies reach the table, so a download that fails halfway can still become NULL.

use std::fs::File;
use std::mem::take;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use blobflow_runtime::{Counter, TaskContext};
use bytes::Bytes;
use sha2::{Digest, Sha256};
use tokio::sync::Semaphore;

use super::budget::{Budget, Charge};
use super::digest::Sha256Sum;
use super::spill::{OWN_FILE_SIZE, SpillFile};
use crate::base::{Fault, LocalFault, Threads};

/// A chunk keeps the connection's whole read buffer alive. Chunks below this size are packed into
/// a buffer of our own. Larger ones are kept, and count double against the budget, since the read
/// buffer can be twice their size.
const PACK_BELOW: usize = 16 << 10;
/// The memory of a connection that is receiving a body, apart from the two chunks that it reads ahead.
const CONNECTION: u64 = 64 << 10;
/// How much a spilled body gathers for one write, while the budget allows.
const BATCH: u64 = 1 << 20;

/// Where one task's bodies are staged.
pub(crate) struct StagingArea {
    pub context: TaskContext,
    pub budget: Arc<Budget>,
    pub spill_threshold: u64,
    /// Limits how many spill files the process writes at once.
    pub spill_writes: Arc<Semaphore>,
    pub spills: Counter,
    /// Whether huge spill files will be renamed into BLOB files.
    pub adopts_spills: AtomicBool,
}

impl StagingArea {
    pub fn new(
        context: &TaskContext,
        budget: Arc<Budget>,
        spill_threshold: u64,
        spill_writes: Arc<Semaphore>,
    ) -> Self {
        let (spills, adopts_spills) = (context.counter("fetch.spills"), AtomicBool::new(false));
        Self {
            context: context.clone(),
            budget,
            spill_threshold,
            spill_writes,
            spills,
            adopts_spills,
        }
    }

    /// Spills a transform's output, if the budget is spent and its input was `charged` less.
    pub async fn fit(&self, output: Staged, charged: u64) -> Result<Staged, Fault> {
        if output.charged() <= charged || !self.budget.is_spent() {
            return Ok(output);
        }
        let Staged { chunks, charge, len, traits, .. } = output;
        Box::pin(Stage { chunks, charge, ..Stage::new(self) }.finish(len, traits)).await
    }
}

pub(crate) struct Stage<'a> {
    area: &'a StagingArea,
    chunks: Vec<Bytes>,
    packed: Vec<u8>,
    /// The bytes in `chunks` and `packed`, which follow those in `spill`.
    buffered: u64,
    charge: Charge,
    /// Covers what the connection reads ahead while this body is arriving.
    read_ahead: Charge,
    spill: Option<SpillFile>,
    is_huge: bool,
}

impl<'a> Stage<'a> {
    pub fn new(area: &'a StagingArea) -> Self {
        Self {
            area,
            chunks: Vec::new(),
            packed: Vec::new(),
            buffered: 0,
            charge: Charge::new(&area.budget),
            read_ahead: Charge::new(&area.budget),
            spill: None,
            is_huge: false,
        }
    }

    /// `to_come` counts this chunk and all after it, if that is known.
    pub async fn push(&mut self, chunk: Bytes, to_come: Option<u64>) -> Result<(), Fault> {
        self.is_huge |= to_come >= Some(OWN_FILE_SIZE);
        self.buffered += chunk.len() as u64;
        if to_come != Some(chunk.len() as u64) {
            self.read_ahead.raise_to(CONNECTION + 2 * chunk.len() as u64);
        }
        if chunk.len() < PACK_BELOW {
            self.pack(&chunk, to_come);
        } else {
            self.seal_packed();
            self.charge.add(2 * chunk.len() as u64);
            self.chunks.push(chunk);
        }

        let room = if self.spill.is_some() { BATCH } else { self.area.spill_threshold };
        if self.buffered > room
            || (self.buffered >= PACK_BELOW as u64 && self.area.budget.is_spent())
        {
            Box::pin(self.flush(false)).await?;
        }
        Ok(())
    }

    fn pack(&mut self, chunk: &[u8], to_come: Option<u64>) {
        if self.packed.capacity() - self.packed.len() < chunk.len() {
            self.seal_packed();
            let size = to_come.unwrap_or(u64::MAX).clamp(chunk.len() as u64, PACK_BELOW as u64);
            self.packed.reserve_exact(size as usize);
            self.charge.add(size);
        }
        self.packed.extend_from_slice(chunk);
    }

    fn seal_packed(&mut self) {
        if !self.packed.is_empty() {
            self.chunks.push(take(&mut self.packed).into());
        }
    }

    async fn flush(&mut self, last: bool) -> Result<(), Fault> {
        self.seal_packed();
        let StagingArea { context, spill_writes, spills, .. } = self.area;
        // Take the file only after this wait, so that a stop during the wait deletes it with the stage.
        let _turn = spill_writes.acquire().await;
        let mut file = self.spill.take().unwrap_or_else(|| {
            spills.add(1);
            SpillFile::new(context)
        });
        file.will_be_kept = self.is_huge && self.area.adopts_spills.load(Relaxed);
        let chunks = take(&mut self.chunks);
        let write = move || -> Result<SpillFile, Fault> {
            file.append(&chunks)?;
            if last {
                file.close()?;
            }
            Ok(file)
        };
        self.spill = Some(Threads::Spilling.run(context, write).await??);
        self.buffered = 0;
        self.charge.clear();
        Ok(())
    }

    /// Hashes the first `len` bytes of what is staged.
    pub async fn sha256(&mut self, len: u64) -> Result<Sha256Sum, Fault> {
        let mut hash = Sha256::new();
        let mut position = 0;
        while let Some(file) = self.spill.take_if(|file| position < file.len().min(len)) {
            let _turn = self.area.spill_writes.acquire().await;
            let hash_piece = move || -> Result<_, Fault> {
                let mut piece = file.read(position)?;
                piece.truncate((len - position) as usize);
                Ok((Some(file), hash.chain_update(&piece), position + piece.len() as u64))
            };
            (self.spill, hash, position) = self.area.context.blocking(hash_piece).await??;
        }
        for chunk in self.chunks.iter().map(|it| &it[..]).chain([&self.packed[..]]) {
            let part = &chunk[..chunk.len().min((len - position) as usize)];
            hash.update(part);
            position += part.len() as u64;
        }
        Ok(hash.finalize().into())
    }

    pub async fn clear(&mut self) -> Result<(), Fault> {
        let empty = Self::new(self.area);
        std::mem::replace(self, empty).discard().await
    }

    pub async fn finish(mut self, len: u64, traits: Traits) -> Result<Staged, Fault> {
        self.read_ahead.clear();
        if self.spill.is_some() || (len > 0 && self.area.budget.is_spent()) {
            Box::pin(self.flush(true)).await?;
        }
        self.seal_packed();
        let Self { chunks, spill, charge, .. } = self;
        let spill = spill.map(Box::new);
        Ok(Staged { chunks, spill, charge, len, traits })
    }

    pub async fn discard(self) -> Result<(), Fault> {
        if let Some(file) = self.spill {
            self.area.context.blocking(move || file.delete()).await??;
        }
        Ok(())
    }
}

/// A transform's values for one element: each column's name, and the value as text.
pub type Values = Vec<(&'static str, String)>;

/// What is known of a body besides its bytes.
#[derive(Default)]
pub(crate) struct Traits {
    pub content_type: Option<Box<str>>,
    pub final_url: Option<Box<str>>,
    pub sha256: Option<Sha256Sum>,
    pub values: Values,
}

/// A whole body. Dropping it frees its memory and tries to delete its spill file.
pub struct Staged {
    chunks: Vec<Bytes>,
    spill: Option<Box<SpillFile>>,
    charge: Charge,
    len: u64,
    traits: Traits,
}

/// Where a staged body is.
pub enum Content<'a> {
    /// In memory, as these chunks in order.
    Memory(&'a [Bytes]),
    /// A closed file, whose payload starts at [`SPILL_HEADER`](super::SPILL_HEADER). It may be
    /// renamed away.
    Spilled {
        /// The file.
        path: &'a Path,
        /// The payload's CRC-32.
        crc: u32,
    },
}

impl Staged {
    /// The size in bytes.
    pub fn len(&self) -> u64 {
        self.len
    }

    /// Whether the body has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Where the bytes are.
    pub fn content(&self) -> Content<'_> {
        match &self.spill {
            Some(file) => Content::Spilled { path: file.path(), crc: file.crc() },
            None => Content::Memory(&self.chunks),
        }
    }

    /// The response's `Content-Type`.
    pub fn content_type(&self) -> Option<&str> {
        self.traits.content_type.as_deref()
    }

    pub(crate) fn final_url(&self) -> Option<&str> {
        self.traits.final_url.as_deref()
    }

    /// Present if it was asked for before the fetch.
    pub fn sha256(&self) -> Option<[u8; 32]> {
        self.traits.sha256
    }

    /// The hash of the bytes as they are now, unless they are in a file.
    pub(crate) fn sha256_in_memory(&self) -> Option<Sha256Sum> {
        let hash =
            || self.chunks.iter().fold(Sha256::new(), Sha256::chain_update).finalize().into();
        self.spill.is_none().then(hash)
    }

    pub(crate) fn charged(&self) -> u64 {
        self.charge.bytes()
    }

    /// The values that a transform gave for its columns.
    pub fn values(&self) -> &Values {
        &self.traits.values
    }

    /// The whole body in one piece. Blocks.
    pub fn read(&self) -> Result<Bytes, LocalFault> {
        match (&self.spill, &self.chunks[..]) {
            (Some(file), _) => file.read_all(),
            (None, [chunk]) => Ok(chunk.clone()),
            (None, chunks) => Ok(chunks.concat().into()),
        }
    }

    /// Its spill file, if it has one. Blocks.
    pub(crate) fn open_spilled(&self) -> Result<Option<File>, Fault> {
        self.spill.as_ref().map(|file| file.open_to_read()).transpose()
    }

    /// Takes a transform's output. The hash stays that of the bytes as served. Blocks.
    pub(crate) fn replace(
        &mut self,
        bytes: Option<Bytes>,
        values: Values,
    ) -> Result<(), LocalFault> {
        self.traits.values = values;
        let Some(bytes) = bytes else { return Ok(()) };
        self.len = bytes.len() as u64;
        self.charge.clear();
        self.charge.add(self.len);
        self.chunks = vec![bytes];
        self.spill.take().map_or(Ok(()), |file| file.delete())
    }

    /// Deletes the spill file and returns the memory to the budget. Blocks.
    pub fn release(self) -> Result<(), LocalFault> {
        self.spill.map_or(Ok(()), |file| file.delete())
    }

    /// Sends the body piece by piece, and releases it.
    pub(crate) async fn send(
        mut self,
        context: &TaskContext,
        output: &tokio::sync::mpsc::Sender<Bytes>,
    ) -> Result<(), Fault> {
        for chunk in take(&mut self.chunks) {
            output.send(chunk).await.map_err(|_| Fault::Cancelled)?;
        }
        let Some(mut file) = self.spill else { return Ok(()) };
        let mut position = 0;
        while position < self.len {
            let read = move || file.read(position).map(|piece| (file, piece));
            let piece;
            (file, piece) = context.blocking(read).await??;
            position += piece.len() as u64;
            output.send(piece).await.map_err(|_| Fault::Cancelled)?;
        }
        Ok(context.blocking(move || file.delete()).await??)
    }
}

impl std::fmt::Debug for Staged {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let spilled = self.spill.is_some();
        f.debug_struct("Staged").field("len", &self.len).field("spilled", &spilled).finish()
    }
}
