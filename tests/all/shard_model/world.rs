//! A shard folder, the rows that go into it, and runs that follow a script.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use blobflow::download::Download;
use blobflow::export::{Export, OutputFormat, ShardSink};
use blobflow::fetch::{ByteRange, ByteStream, Opener, StreamError};
use blobflow::prelude::*;
use blobflow::runtime::BoxError;
use blobflow::testing::Behaviour::{NotFound, Ok as Good};
use blobflow::testing::{FailPoints, Origin};
use bytes::Bytes;
use tokio::sync::Semaphore;
use tokio::task::JoinHandle;

use super::script::{Fate, POINTS, Script};
pub use crate::download::FORMATS;
use crate::download::{assert_complete, files_of, listed_in, names_in};
use crate::s3::mock::{Act, Mock, Response};
use crate::support::{Scratch, in_time};

/// The rows of the table that is exported.
const TABLE_ROWS: usize = 12;
/// More than a seed has. Each signs its requests with a key of its own.
const RUNS: usize = 9;

fn is_dead(id: usize, is_revived: bool) -> bool {
    id % 5 == 4 || (id % 3 == 1 && !is_revived)
}

/// One body is large enough to spill.
fn size(id: usize) -> u64 {
    if id == 2 { 5000 } else { 90 }
}

/// Serves `web://ID`. Each checkpoint lets a few fetches through, so that drafts span checkpoints.
struct Web {
    turns: Mutex<Arc<Semaphore>>,
    is_revived: AtomicBool,
    held_from: AtomicUsize,
}

struct Links(Arc<Web>);
struct Body(Option<Bytes>);

#[async_trait]
impl Opener for Links {
    async fn open(
        &self,
        uri: &str,
        _: Option<ByteRange>,
    ) -> Result<Box<dyn ByteStream>, StreamError> {
        let (id, turns) = (&uri["web://".len()..], self.0.turns.lock().unwrap().clone());
        if id.parse::<usize>().unwrap() >= self.0.held_from.load(SeqCst) {
            std::future::pending::<()>().await;
        }
        turns.acquire().await.unwrap().forget();
        match is_dead(id.parse().unwrap(), self.0.is_revived.load(SeqCst)) {
            true => Err(StreamError::Missing),
            false => Ok(Box::new(Body(Some(Origin::body(id, size(id.parse().unwrap())).into())))),
        }
    }
}

#[async_trait]
impl ByteStream for Body {
    async fn chunk(&mut self) -> Result<Option<Bytes>, StreamError> {
        Ok(self.0.take())
    }
}

/// What takes long to set up, and serves one world after another.
pub struct Rig {
    table: Scratch,
    pub mock: Mock,
    storages: Vec<Storage>,
    scripts: Arc<Mutex<BTreeMap<String, Arc<Script>>>>,
    fetcher: Fetcher,
    web: Arc<Web>,
}

impl Rig {
    pub async fn new() -> Arc<Self> {
        let scripts = Arc::<Mutex<BTreeMap<String, Arc<Script>>>>::default();
        let known = scripts.clone();
        let mock = Mock::start(move |request| {
            let script = known.lock().unwrap().get(request.key()).cloned();
            let key = request.path.trim_start_matches("lake").trim_start_matches('/');
            let key = format!("{key}{}", request.parameter("prefix"));
            let event =
                format!("{} {}", request.method, key.replace("out/.blobflow-state", "state"));
            match script.is_some_and(|script| script.meet(&event)) {
                true => Act::Serve,
                false => Act::Answer(Response::error(403, "AccessDenied", "killed")),
            }
        });
        let storage = Storage::default().option("endpoint", &mock.endpoint).option("region", "r");
        let storage = |key: usize| {
            storage
                .clone()
                .option("access_key_id", key.to_string())
                .option("secret_access_key", "s")
        };
        let turns = Mutex::new(Arc::new(Semaphore::new(0)));
        let (table, web) = (
            Scratch::new(),
            Arc::new(Web { turns, is_revived: false.into(), held_from: 0.into() }),
        );
        let fetcher = table.fetcher().scheme("web", Links(web.clone())).max_failure_ratio(1.);
        let fetcher = fetcher.host_concurrency(100).build().unwrap();
        let object = |id| (if is_dead(id, true) { NotFound } else { Good }, size(id));
        let rows = table.urls(&Vec::from_iter((0..TABLE_ROWS).map(object)));
        let sink = table.sink().fetch("url", "blob").null_on_missing(true);
        table.ingest(&[rows], sink).await.unwrap();
        let storages = (0..RUNS).map(storage).collect();
        Arc::new(Self { table, mock, storages, scripts, fetcher, web })
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Place {
    Folder,
    Bucket,
    FolderWithStateInBucket,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Task {
    pub retries: bool,
    pub skips_existing: bool,
    /// At least one is used.
    pub tasks: usize,
    /// Whether it does without checkpoints on the way.
    pub is_hurried: bool,
    /// It fetches nothing from this row on, and is stopped once it has written two rows.
    pub stops_at: Option<usize>,
}

#[derive(Clone)]
pub struct World {
    pub rig: Arc<Rig>,
    pub scratch: Arc<Scratch>,
    pub place: Place,
    pub format: OutputFormat,
    pub is_export: bool,
    pub has_key: bool,
    rows: Arc<AtomicUsize>,
    runs: Arc<AtomicUsize>,
}

impl World {
    pub fn new(rig: Arc<Rig>, place: Place, format: OutputFormat) -> Self {
        rig.mock.clear();
        rig.scripts.lock().unwrap().clear();
        rig.web.is_revived.store(false, SeqCst);
        *rig.web.turns.lock().unwrap() = Arc::new(Semaphore::new(0));
        let scratch = Arc::new(Scratch::with_origin(rig.table.origin.clone()));
        fs::create_dir(scratch.path("disk")).unwrap();
        let (is_export, has_key, rows, runs) = Default::default();
        let world = Self { rig, scratch, place, format, is_export, has_key, rows, runs };
        world.mount("disk");
        world
    }

    /// Runs reach the disk through a link, which a kill points at what is no folder.
    fn mount(&self, target: &str) {
        let new = self.scratch.path(&format!("link-{}", fastrand::u64(..)));
        std::os::unix::fs::symlink(target, &new).unwrap();
        fs::rename(new, self.scratch.path("mount")).unwrap();
    }

    /// Makes the input this long, if it can be.
    pub fn offer(&self, rows: usize) -> usize {
        let rows = if self.is_export { rows.min(TABLE_ROWS) } else { rows };
        if self.rows.swap(rows, SeqCst) != rows {
            let lines: String = (0..rows).map(|id| format!("{id},web://{id}\n")).collect();
            let list = self.scratch.write("next.csv", format!("id,url\n{lines}"));
            fs::rename(list, self.scratch.path("urls.csv")).unwrap();
        }
        rows
    }

    pub fn revive(&self) {
        self.rig.web.is_revived.store(true, SeqCst);
    }

    pub async fn run(&self, task: Task) -> Result<Outcome, String> {
        self.spawn(task, &Script::new("nowhere", 0, Fate::Stop)).await.unwrap()
    }

    pub fn spawn(&self, task: Task, script: &Arc<Script>) -> JoinHandle<Result<Outcome, String>> {
        let (world, script) = (self.clone(), script.clone());
        tokio::spawn(async move {
            let ending = in_time(world.follow(task, &script)).await;
            world.mount("disk");
            script.ended.raise();
            ending.map_err(|error| error.to_string())
        })
    }

    async fn follow(&self, task: Task, script: &Arc<Script>) -> Result<Outcome, BoxError> {
        let (rig, key) = (&self.rig, self.runs.fetch_add(1, SeqCst) % RUNS);
        rig.scripts.lock().unwrap().insert(key.to_string(), script.clone());
        let (faults, turns) = (FailPoints::default(), rig.web.turns.lock().unwrap().clone());
        turns.forget_permits(usize::MAX);
        turns.add_permits(if task.is_hurried { 999 } else { 2 });
        rig.web.held_from.store(task.stops_at.unwrap_or(usize::MAX), SeqCst);
        for point in POINTS {
            let (world, script, turns) = (self.clone(), script.clone(), turns.clone());
            faults.on(point, move || {
                if !script.meet(point) {
                    world.mount("urls.csv");
                    return Err(std::io::Error::other("killed"));
                }
                turns.add_permits(if point == "commit.after" { 4 } else { 0 });
                Ok(())
            });
        }
        let (local, storage) = (self.scratch.path("mount/out"), &rig.storages[key]);
        let out = if self.place == Place::Bucket { "s3://lake/out".into() } else { local.clone() };
        let state = if self.place == Place::Folder { local } else { "s3://lake/out".into() };
        let job = Job::builder(storage.state_dir(state.join(".blobflow-state"))?).name("job");
        let pause = if task.is_hurried { Duration::MAX } else { Duration::from_millis(8) };
        let job = job.checkpoint_every(pause).spill_root(self.scratch.path("spill"));
        let job = job.fail_points(faults).build();
        let sink = ShardSink::with_storage(out, storage)?.format(self.format).shard_samples(3);
        let job = if self.is_export {
            let samples = (0..self.rows.load(SeqCst)).filter(|id| !is_dead(*id, true)).count();
            let export = Export::new(rig.table.table()).key("id").keep_skipped(true);
            let limit = if task.is_hurried { u64::MAX } else { samples as u64 };
            export.limit(limit).source("input", &job).await?.sink("sink", sink);
            job.start().await?
        } else {
            let mut lists = Files::new(self.scratch.path("urls.csv"));
            if task.skips_existing {
                lists = lists.skip_existing("url");
            }
            let mut download = Download::new(lists, rig.fetcher.clone(), sink);
            if self.has_key {
                download = download.key("id");
            }
            download.retry_failed(task.retries).parallelism(task.tasks.max(1)).start(job).await?
        };
        if task.stops_at.is_some() {
            crate::support::until(&job, "sink.written.rows", 2).await;
            job.stop();
        }
        tokio::select! {
            () = job.ended() => {}
            () = script.struck.2.cancelled() => match script.fate {
                Fate::Kill => job.cancel(),
                Fate::Stop => job.stop(),
                _ => {}
            }
        }
        Ok(job.wait().await?)
    }

    /// The output folder, or a copy of it.
    pub fn output(&self) -> PathBuf {
        if self.place != Place::Bucket {
            return self.scratch.path("disk/out");
        }
        let _ = fs::remove_dir_all(self.scratch.path("out"));
        self.rig.mock.download(&self.scratch);
        self.scratch.path("out")
    }

    pub fn assert_complete(&self, rows: usize, is_revived: bool) {
        let out = self.output();
        if !self.is_export {
            let object = |id| (if is_dead(id, is_revived) { NotFound } else { Good }, size(id));
            assert_complete(&out, &Vec::from_iter((0..rows).map(object)), &[NotFound]);
            return;
        }
        let (dead, alive): (Vec<_>, Vec<_>) = (0..TABLE_ROWS).partition(|id| is_dead(*id, true));
        let mut shards = names_in(&out, "");
        shards.retain(|name| name.starts_with("shard-"));
        shards.extend((self.format == OutputFormat::Files).then(String::new));
        let mut files: Vec<_> = shards.iter().flat_map(|it| files_of(&out.join(it))).collect();
        let lines = files
            .iter()
            .filter(|it| it.0 == "metadata.jsonl")
            .flat_map(|it| it.1.split_inclusive(|it| *it == b'\n'));
        let lines = lines
            .inspect(|it| drop(serde_json::from_slice::<serde_json::Value>(it).unwrap()))
            .count();
        let has_lines = matches!(self.format, OutputFormat::Files | OutputFormat::Folders);
        assert_eq!(lines, if has_lines { alive.len() } else { 0 });
        files.retain(|(name, _)| name.ends_with(".bin"));
        files.sort_by_key(|(name, _)| name.trim_end_matches(".bin").parse::<usize>().unwrap());
        let body = |id: &usize| (format!("{id}.bin"), Origin::body(&id.to_string(), size(*id)));
        assert!(files.into_iter().eq(alive.iter().map(body)));
        let skipped = listed_in(&out.join("__skipped__"));
        let mut skipped: Vec<usize> =
            skipped.iter().map(|it| it["id"].text().parse().unwrap()).collect();
        skipped.sort_unstable();
        assert_eq!(skipped, dead);
        assert!(
            !crate::support::files_in(out).iter().any(|it| it.to_string_lossy().contains("draft-"))
        );
    }
}
