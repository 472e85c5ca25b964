//! Processes that share a scratch table, and that can be paused at a fail point, at a poll or at a
//! request to their bucket.

use std::collections::HashMap;
use std::fs::{self, File};
use std::sync::atomic::{AtomicI64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use blobflow::blob::Descriptor;
use blobflow::prelude::*;
use blobflow::runtime::StateDir;
use blobflow::testing::FailPoints;
use blobflow_table::TableScan;
use futures::{FutureExt, TryStreamExt};
use tokio::sync::{Semaphore, watch};

use crate::s3::mock::{Act, Mock, Request};
use crate::support::{Cell, Row, Scratch, rows_of};

/// How many processes of one table can be paused at once.
pub const DEPTH: usize = 2;

#[derive(Clone, Copy, Default, PartialEq)]
enum Stage {
    #[default]
    Ahead,
    Reached,
    Over,
}

#[derive(Clone, Default)]
pub struct Pause {
    steps: Arc<AtomicI64>,
    stage: watch::Sender<Stage>,
}

impl Pause {
    /// It lets this many steps pass.
    pub fn after(steps: u32) -> Self {
        Self { steps: Arc::new(i64::from(steps).into()), ..Self::default() }
    }

    fn is_due(&self) -> bool {
        self.steps.fetch_sub(1, SeqCst) <= 0
    }

    fn begin(&self) {
        self.stage.send_modify(|it| *it = if *it == Stage::Ahead { Stage::Reached } else { *it });
    }

    /// Waits while the pause lasts.
    pub async fn pass(&self) {
        self.stage.subscribe().wait_for(|it| *it != Stage::Reached).await.unwrap();
    }

    fn block(&self) {
        tokio::task::block_in_place(|| futures::executor::block_on(self.pass()));
    }

    /// Counts each visit of `point` as a step. Only two wait at once, since the other processes of a
    /// test need the same few threads.
    pub fn at(&self, faults: &FailPoints, point: &str) {
        let (this, room) = (self.clone(), Semaphore::new(2));
        faults.on(point, move || {
            this.is_due().then(|| this.begin());
            let _ = room.try_acquire().map(|_place| this.block());
            Ok(())
        });
    }

    /// Counts each poll of `work` as a step. It never begins under the table's commit lock, for
    /// which all others would wait.
    pub async fn polling<T>(&self, scratch: &Scratch, work: impl Future<Output = T>) -> T {
        let (mut work, lock) = (Box::pin(work), scratch.in_table("blobflow/.commit-lock"));
        let is_free =
            || File::open(&lock).is_ok_and(|it| it.try_lock().and(Ok(it.unlock())).is_ok());
        let until_due = std::future::poll_fn(|context| match self.is_due() && is_free() {
            true => None.into(),
            false => work.poll_unpin(context).map(Some),
        });
        if let Some(done) = until_due.await {
            return done;
        }
        self.begin();
        self.pass().await;
        work.await
    }

    /// Like [`Pause::around`], but it ends early if it seems to hold `meanwhile` up.
    pub async fn briefly(
        &self,
        work: impl Future<Output = ()>,
        meanwhile: impl Future<Output = ()>,
    ) {
        let others = async {
            let mut meanwhile = Box::pin(meanwhile);
            if tokio::time::timeout(Duration::from_secs(10), &mut meanwhile).await.is_err() {
                self.end();
                meanwhile.await;
            }
        };
        self.around(work, others).await;
    }

    fn end(&self) {
        self.stage.send_replace(Stage::Over);
    }

    /// Runs `work`, and `meanwhile` if that reaches the pause.
    pub async fn around<T>(
        &self,
        work: impl Future<Output = T>,
        meanwhile: impl Future<Output = ()>,
    ) -> T {
        let others = async {
            let stage = *self.stage.subscribe().wait_for(|it| *it != Stage::Ahead).await.unwrap();
            if stage == Stage::Reached {
                Box::pin(meanwhile).await;
                self.end();
            }
        };
        // A failed test must not leave a thread blocked.
        struct Ending<'a>(&'a Pause);
        impl Drop for Ending<'_> {
            fn drop(&mut self) {
                self.0.end();
            }
        }
        let _ending = Ending(self);
        tokio::join!(Box::pin(work).inspect(|_| self.end()), others).0
    }
}

/// The pause of each access key and folder, and the requests that count as its steps.
type Gates = Mutex<HashMap<(String, String), (Pause, fn(&Request) -> bool)>>;

/// An S3 server for many tables. Their processes share its clients, which are slow to set up.
pub struct Lake {
    mock: Mock,
    /// The first is never paused.
    clients: Vec<Storage>,
    gates: Arc<Gates>,
}

impl Lake {
    pub fn start() -> Arc<Self> {
        let gates = Arc::<Gates>::default();
        let known = gates.clone();
        let mock = Mock::start(move |request| {
            let path = format!("{}{}", request.path, request.parameter("prefix"));
            let folder = path.split('/').find(|it| it.starts_with("folder-")).unwrap_or_default();
            let gate = known.lock().unwrap().get(&(request.key().into(), folder.into())).cloned();
            if let Some((pause, is_step)) = gate {
                (is_step(request) && pause.is_due()).then(|| pause.begin());
                pause.block();
            }
            Act::Serve
        });
        let client = |key: usize| {
            let storage = Storage::default().option("disable_config_load", "true");
            let storage = storage.option("endpoint", &mock.endpoint).option("region", "us-east-1");
            storage.option("access_key_id", key.to_string()).option("secret_access_key", "secret")
        };
        Arc::new(Self { clients: (0..=DEPTH).map(client).collect(), mock, gates })
    }

    /// A folder for the jobs' state, and with `has_table` for the table too.
    pub fn folder(self: &Arc<Self>, has_table: bool) -> Option<Remote> {
        let folder = Arc::new(Folder(self.clone(), format!("folder-{:x}", fastrand::u64(..))));
        Some(Remote { folder, has_table, client: 0 })
    }
}

struct Folder(Arc<Lake>, String);

impl Drop for Folder {
    fn drop(&mut self) {
        self.0.mock.objects(|all| all.retain(|path, _| !path.contains(&self.1)));
        self.0.gates.lock().unwrap().retain(|(_, folder), _| *folder != self.1);
    }
}

/// One process's way to a folder of the lake.
#[derive(Clone)]
pub struct Remote {
    folder: Arc<Folder>,
    has_table: bool,
    client: usize,
}

impl Remote {
    fn place(&self, name: &str) -> (String, &Storage) {
        (format!("s3://lake/{}/{name}", self.folder.1), &self.folder.0.clients[self.client])
    }

    pub fn table(&self) -> Option<Table> {
        let (url, storage) = self.place("warehouse");
        self.has_table.then(|| Table::with_storage(url, "t", storage).unwrap())
    }

    pub fn state(&self) -> StateDir {
        let (url, storage) = self.place("state");
        storage.state_dir(url).unwrap()
    }

    /// Makes every run and every rewrite seem to have been silent for years.
    pub fn silence(&self) {
        let is_sign = |path: &str| path.contains("/run-") || path.contains("/.upkeep/");
        self.folder.0.mock.objects(|all| {
            for (_, text) in
                all.iter_mut().filter(|it| it.0.contains(&self.folder.1) && is_sign(it.0))
            {
                text.first().is_some_and(u8::is_ascii_digit).then(|| *text = "1700000000".into());
            }
        });
    }

    /// Copies the table into the scratch folder.
    pub fn download(&self, scratch: &Scratch) {
        let _ = fs::remove_dir_all(scratch.path("warehouse"));
        let prefix = format!("lake/{}/", self.folder.1);
        let own = |(path, bytes): (&String, &Vec<u8>)| {
            Some((path.strip_prefix(&prefix)?.to_owned(), bytes.clone()))
        };
        let all: Vec<_> = self.folder.0.mock.objects(|all| all.iter().filter_map(own).collect());
        all.into_iter().for_each(|(path, bytes)| drop(scratch.write(&path, bytes)));
    }

    /// The `paimon` crate alone would look for a primary-key table's packs in the bucket.
    pub async fn rows(&self, scratch: &Scratch) -> Vec<Row> {
        self.download(scratch);
        let Ok(scan) = TableScan::open(&Table::new(scratch.path("warehouse"), "t").unwrap()).await
        else {
            return Vec::new();
        };
        let mut rows = Vec::new();
        for part in scan.plan_whole(scan.latest().await.unwrap().id).await.unwrap() {
            let chunks: Vec<_> = scan.read(&part).unwrap().try_collect().await.unwrap();
            rows.extend(chunks.iter().flat_map(|(batch, _)| rows_of(batch)));
        }
        for cell in rows.iter_mut().flat_map(Row::values_mut) {
            if let Cell::Bytes(bytes) = cell {
                let blob = Descriptor::from_bytes(bytes).unwrap();
                let file = fs::read(blob.uri()).unwrap();
                *bytes = file[blob.offset() as usize..][..blob.length().unwrap() as usize].into();
            }
        }
        rows
    }
}

impl Scratch {
    /// Another process, with no fault armed.
    pub fn process(&self) -> Self {
        let mut process = self.clone();
        process.faults = FailPoints::default();
        process
    }

    /// A process that sends no request during `pause`, whose steps are the requests that `is_step`.
    /// Those that are paused at once need different `nth`s, from 1 to [`DEPTH`].
    pub fn paused(&self, nth: usize, pause: &Pause, is_step: fn(&Request) -> bool) -> Self {
        let mut process = self.process();
        if let Some(Remote { folder, client, .. }) = &mut process.remote {
            *client = nth;
            let name = (nth.to_string(), folder.1.clone());
            folder.0.gates.lock().unwrap().insert(name, (pause.clone(), is_step));
        }
        process
    }
}
