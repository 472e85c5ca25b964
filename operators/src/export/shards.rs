//! WebDataset shards, through a two-phase commit.
//!
//! A shard grows under a hidden name. A checkpoint records its length and leaves it open, so shard
//! sizes do not depend on when checkpoints come. A full shard is sealed, and the commit renames it.

use std::fs::{self, File};
use std::io::{self, BufWriter, Seek, Write};
use std::path::{Path, PathBuf};

use blobflow_runtime::{
    Recovery, Saved, Sink, SinkWriter, Snapshot, TaskContext, TaskError, async_trait,
};
use serde::{Deserialize, Serialize};

use super::{ExportError, Sample, new_draft, prepare};

const BLOCK: u64 = 512;
/// Two empty blocks end an archive.
const ZEROS: [u8; 1024] = [0; 1024];
const BUFFER: usize = 256 << 10;

/// Writes each [`Sample`] exactly once into `shard-000000.tar`, `shard-000001.tar` and so on.
///
/// A file under such a name is always a whole archive. The folder is for this sink alone, and no
/// shard is ever replaced. The [module's example](super) uses one.
///
/// It keeps the counters `written.rows`, `committed.rows`, `committed.bytes` and `committed.shards`.
#[must_use]
pub struct TarSink {
    limits: Limits,
    /// The number of the next shard.
    next: u64,
    context: Option<TaskContext>,
    /// `next` as the last checkpoint saved it, before its commit. The first writer recomputes
    /// `next` from it.
    next_at_checkpoint: Option<u64>,
}

#[derive(Clone)]
struct Limits {
    folder: PathBuf,
    samples: u64,
    bytes: u64,
}

#[derive(Serialize, Deserialize)]
enum Stored {
    V1 { next: u64 },
}

/// What a writer saves: its open shard, and how many it sealed in that checkpoint.
#[derive(Serialize, Deserialize)]
enum Progress {
    V1 { open: Option<Draft>, sealed: u64 },
}

impl Progress {
    fn drafts(all: Vec<Self>) -> Vec<Draft> {
        all.into_iter().filter_map(|Self::V1 { open, .. }| open).collect()
    }
}

/// A full shard under its hidden name. Only the runtime uses it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Shard(Versioned);

#[derive(Clone, Debug, Serialize, Deserialize)]
enum Versioned {
    V1(Draft),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Draft {
    name: String,
    samples: u64,
    bytes: u64,
    last_key: String,
}

impl TarSink {
    /// Writes into `folder`, which is made if it is missing.
    pub fn new(folder: impl Into<PathBuf>) -> Self {
        let limits = Limits { folder: folder.into(), samples: 10_000, bytes: 1 << 30 };
        Self { limits, next: 0, context: None, next_at_checkpoint: None }
    }

    /// Ends a shard at this many samples. The default is 10,000.
    pub fn shard_samples(mut self, samples: u64) -> Self {
        self.limits.samples = samples;
        self
    }

    /// Ends a shard with the sample that takes it to this size. The default is 1 GiB.
    pub fn shard_size(mut self, bytes: u64) -> Self {
        self.limits.bytes = bytes;
        self
    }
}

fn shard_path(folder: &Path, number: u64) -> PathBuf {
    folder.join(format!("shard-{number:06}.tar"))
}

fn taken(path: &Path) -> ExportError {
    ExportError::Refused(format!("{} is not from this job; use an empty folder", path.display()))
}

#[async_trait]
impl Sink for TarSink {
    type Writer = TarWriter;

    async fn open(&mut self, recovery: &Recovery) -> Result<(), TaskError> {
        self.next = recovery.saved().all()?.pop().map_or(0, |Stored::V1 { next }| next);
        self.context = Some(recovery.context().clone());
        self.next_at_checkpoint = Some(self.next);
        let first = shard_path(&self.limits.folder, 0);
        if recovery.epoch() == 0 && first.exists() {
            return Err(taken(&first).into());
        }
        Ok(())
    }

    async fn writer(
        &mut self,
        context: &TaskContext,
        saved: &Saved,
    ) -> Result<TarWriter, TaskError> {
        // The first writer opens after the recovery commit, and before any new draft exists.
        let mut needed = None;
        if let Some(next) = self.next_at_checkpoint.take() {
            let all: Vec<Progress> = saved.all()?;
            self.next = next + all.iter().map(|Progress::V1 { sealed, .. }| sealed).sum::<u64>();
            needed = Some(Progress::drafts(all));
        }
        let (limits, mine) = (self.limits.clone(), Progress::drafts(saved.share()?));
        let mut shards = Shards { limits, context: context.clone(), open: None, full: Vec::new() };
        let restore = context.blocking(move || {
            let folder = shards.limits.folder.clone();
            if let Some(needed) = needed {
                let is_needed = |name: &str| needed.iter().any(|draft| draft.name == name);
                prepare(&folder, is_needed).map_err(ExportError::output(&folder))?;
            }
            for draft in mine {
                shards.close()?;
                shards.reopen(draft)?;
            }
            Ok::<_, TaskError>(shards)
        });
        Ok(TarWriter(Some(restore.await??)))
    }

    fn save(&mut self, snapshot: &mut Snapshot) -> Result<(), TaskError> {
        Ok(snapshot.put(&Stored::V1 { next: self.next })?)
    }

    async fn commit(&mut self, _: u64, sealed: Vec<Shard>) -> Result<(), TaskError> {
        let Some(context) = self.context.clone().filter(|_| !sealed.is_empty()) else {
            return Ok(());
        };
        let (folder, first, task) = (self.limits.folder.clone(), self.next, context.clone());
        self.next += sealed.len() as u64;
        let publish = context.blocking(move || {
            for (number, Shard(Versioned::V1(draft))) in (first..).zip(sealed) {
                let (from, to) = (folder.join(&draft.name), shard_path(&folder, number));
                task.fail_point("export.rename")?;
                match (from.exists(), to.exists()) {
                    (false, true) => continue,
                    (true, true) => return Err(taken(&to).into()),
                    _ => fs::rename(&from, &to).map_err(ExportError::output(&to))?,
                }
                task.counter("committed.rows").add(draft.samples);
                task.counter("committed.bytes").add(draft.bytes);
                task.counter("committed.shards").add(1);
            }
            Ok(sync_folder(&folder)?)
        });
        publish.await?
    }
}

fn sync_folder(folder: &Path) -> Result<(), ExportError> {
    File::open(folder).and_then(|it| it.sync_all()).map_err(ExportError::output(folder))
}

/// One task of a [`TarSink`]. Only the runtime uses it.
pub struct TarWriter(Option<Shards>);

impl TarWriter {
    async fn on_disk<T: Send + 'static>(
        &mut self,
        work: impl FnOnce(&mut Shards) -> Result<T, TaskError> + Send + 'static,
    ) -> Result<T, TaskError> {
        let mut shards = self.0.take().ok_or(TaskError::Cancelled)?;
        let context = shards.context.clone();
        let (result, shards) = context.blocking(move || (work(&mut shards), shards)).await?;
        self.0 = Some(shards);
        result
    }
}

#[async_trait]
impl SinkWriter for TarWriter {
    type In = Sample;
    type Sealed = Shard;

    async fn write(&mut self, samples: Vec<Sample>) -> Result<(), TaskError> {
        self.on_disk(move |shards| samples.iter().try_for_each(|it| shards.append(it))).await
    }

    async fn finish(&mut self) -> Result<(), TaskError> {
        self.on_disk(|shards| Ok(shards.close()?)).await
    }

    async fn seal(&mut self, unfinished: &mut Snapshot) -> Result<Vec<Shard>, TaskError> {
        let (open, full) = self.on_disk(|shards| Ok(shards.sync()?)).await?;
        unfinished.put(&Progress::V1 { open, sealed: full.len() as u64 })?;
        Ok(full.into_iter().map(|draft| Shard(Versioned::V1(draft))).collect())
    }
}

/// One task's open shard and its full ones. All methods block.
struct Shards {
    limits: Limits,
    context: TaskContext,
    open: Option<(Draft, BufWriter<File>)>,
    full: Vec<Draft>,
}

impl Shards {
    fn append(&mut self, sample: &Sample) -> Result<(), TaskError> {
        let files = sample.files()?;
        let (draft, out) = match &mut self.open {
            Some(open) => open,
            none => {
                let draft = Draft { name: new_draft(), samples: 0, bytes: 0, last_key: "".into() };
                let path = self.limits.folder.join(&draft.name);
                let file = File::create_new(&path).map_err(ExportError::output(&path))?;
                none.insert((draft, BufWriter::with_capacity(BUFFER, file)))
            }
        };
        // WebDataset readers would merge neighbours with the same key into one sample.
        if draft.last_key == sample.key {
            let reason = format!("two samples have the key `{}`; make keys unique", sample.key);
            return Err(ExportError::Refused(reason).into());
        }
        let path = self.limits.folder.join(&draft.name);
        for (name, content) in files {
            let head = head(&name, content.len()).map_err(ExportError::output(&path))?;
            let padding = content.len().next_multiple_of(BLOCK) - content.len();
            out.write_all(&head).map_err(ExportError::output(&path))?;
            content.write_to(out, &path, &self.context)?;
            out.write_all(&ZEROS[..padding as usize]).map_err(ExportError::output(&path))?;
            draft.bytes += head.len() as u64 + content.len() + padding;
        }
        draft.samples += 1;
        draft.last_key.clone_from(&sample.key);
        self.context.counter("written.rows").add(1);
        if draft.samples >= self.limits.samples || draft.bytes >= self.limits.bytes {
            self.close()?;
        }
        Ok(())
    }

    /// Reopens a shard, and cuts off what was written after its checkpoint.
    fn reopen(&mut self, draft: Draft) -> Result<(), ExportError> {
        let path = self.limits.folder.join(&draft.name);
        let open = || {
            let mut file = File::options().write(true).open(&path)?;
            if file.metadata()?.len() < draft.bytes {
                return Err(io::Error::other("it is shorter than at the last checkpoint"));
            }
            file.set_len(draft.bytes)?;
            file.seek(io::SeekFrom::End(0)).map(|_| file)
        };
        let file = open().map_err(ExportError::output(&path))?;
        self.open = Some((draft, BufWriter::with_capacity(BUFFER, file)));
        Ok(())
    }

    fn close(&mut self) -> Result<(), ExportError> {
        let Some((mut draft, mut out)) = self.open.take() else { return Ok(()) };
        let ended = out.write_all(&ZEROS).and_then(|()| make_durable(&mut out));
        ended.map_err(ExportError::output(&self.limits.folder.join(&draft.name)))?;
        draft.bytes += ZEROS.len() as u64;
        self.full.push(draft);
        Ok(())
    }

    /// Syncs to disk. Returns the open shard, and takes the full ones.
    fn sync(&mut self) -> Result<(Option<Draft>, Vec<Draft>), ExportError> {
        if let Some((draft, out)) = &mut self.open {
            make_durable(out)
                .map_err(ExportError::output(&self.limits.folder.join(&draft.name)))?;
        }
        sync_folder(&self.limits.folder)?;
        Ok((self.open.as_ref().map(|open| open.0.clone()), std::mem::take(&mut self.full)))
    }
}

fn make_durable(out: &mut BufWriter<File>) -> io::Result<()> {
    out.flush()?;
    out.get_ref().sync_all()
}

/// The tar header for one file. A long name takes more than one block.
fn head(name: &str, size: u64) -> io::Result<Vec<u8>> {
    let (mut header, mut builder) = (tar::Header::new_gnu(), tar::Builder::new(Vec::new()));
    header.set_size(size);
    header.set_mode(0o644);
    header.set_entry_type(tar::EntryType::Regular);
    builder.append_data(&mut header, name, io::empty())?;
    Ok(std::mem::take(builder.get_mut()))
}
