//! A scratch warehouse with an origin, and ways to write to it and read it back.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::sync::Arc;
use std::time::Duration;

use blobflow::arrow::array::cast::AsArray;
use blobflow::arrow::array::{Array, ArrayRef, StringArray};
use blobflow::blob::BlobFileReader;
use blobflow::fetch::FetcherBuilder;
use blobflow::prelude::*;
use blobflow::runtime::{JobBuilder, JobError};
use blobflow::testing::{Behaviour, FailPoints, Origin};
use futures::TryStreamExt;
use paimon::Catalog;
use tokio::sync::watch;

use crate::pauses::Remote;

/// Only a bug makes a test wait this long.
pub const PATIENCE: Duration = Duration::from_secs(90);

pub async fn in_time<T>(work: impl Future<Output = T>) -> T {
    tokio::time::timeout(PATIENCE, work).await.expect("timed out")
}

/// A value read back from a table. All but bytes and collections are shown as text.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cell {
    Null,
    Text(String),
    Bytes(Vec<u8>),
    List(Vec<Cell>),
    Map(Vec<(Cell, Cell)>),
}

impl Cell {
    pub fn of(column: &dyn Array, row: usize) -> Self {
        let all =
            |array: &dyn Array| (0..array.len()).map(|at| Self::of(array, at)).collect::<Vec<_>>();
        if column.is_null(row) {
            Self::Null
        } else if let Some(bytes) = column.as_binary_opt::<i64>() {
            Self::Bytes(bytes.value(row).to_vec())
        } else if let Some(bytes) = column.as_binary_opt::<i32>() {
            Self::Bytes(bytes.value(row).to_vec())
        } else if let Some(list) = column.as_list_opt::<i32>() {
            Self::List(all(&list.value(row)))
        } else if let Some(map) = column.as_map_opt() {
            let entries = map.value(row);
            Self::Map(all(entries.column(0)).into_iter().zip(all(entries.column(1))).collect())
        } else {
            Self::Text(arrow_cast::display::array_value_to_string(column, row).unwrap())
        }
    }

    /// What the origin serves under this name.
    pub fn body(name: impl ToString, size: u64) -> Self {
        Self::Bytes(Origin::body(&name.to_string(), size))
    }

    pub fn text(&self) -> &str {
        match self {
            Self::Text(text) => text,
            other => panic!("{other:?} is no text"),
        }
    }
}

impl From<&str> for Cell {
    fn from(text: &str) -> Self {
        Self::Text(text.to_owned())
    }
}

impl std::fmt::Debug for Cell {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Null => write!(out, "NULL"),
            Self::Text(text) => text.fmt(out),
            Self::Bytes(all) => write!(out, "{} bytes {:x?}", all.len(), &all[..all.len().min(6)]),
            Self::List(cells) => cells.fmt(out),
            Self::Map(entries) => entries.fmt(out),
        }
    }
}

pub type Row = BTreeMap<String, Cell>;

pub fn rows_of(batch: &RecordBatch) -> Vec<Row> {
    let columns = || batch.schema_ref().fields().iter().zip(batch.columns());
    let row =
        |row| columns().map(|(it, values)| (it.name().clone(), Cell::of(values, row))).collect();
    (0..batch.num_rows()).map(row).collect()
}

pub fn text<T: ToString>(values: impl IntoIterator<Item = T>) -> ArrayRef {
    Arc::new(StringArray::from_iter_values(values.into_iter().map(|it| it.to_string())))
}

pub fn batch<const N: usize>(columns: [(&str, ArrayRef); N]) -> RecordBatch {
    RecordBatch::try_from_iter_with_nullable(columns.map(|(name, it)| (name, it, true))).unwrap()
}

/// Every file below `folder`.
pub fn files_in(folder: impl AsRef<Path>) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().map(|it| it.unwrap().path());
    entries.flat_map(|path| if path.is_dir() { files_in(path) } else { vec![path] }).collect()
}

/// The committed rows of the table `t`, as the `paimon` crate's own reader gives them.
pub async fn rows_in(warehouse: &Path) -> Vec<Row> {
    let mut options = paimon::Options::new();
    options.set("warehouse", warehouse.to_str().unwrap());
    let catalog = paimon::FileSystemCatalog::new(options).unwrap();
    let table = match catalog.get_table(&paimon::catalog::Identifier::new("default", "t")).await {
        Err(paimon::Error::TableNotExist { .. }) => return Vec::new(),
        table => table.unwrap(),
    };
    let reader = table.new_read_builder();
    let plan = reader.new_scan().plan().await.unwrap();
    for split in plan.splits() {
        for file in split.data_files().iter().filter(|it| it.file_name.ends_with(".blob")) {
            let opened = std::fs::File::open(split.data_file_path(file)).unwrap();
            let mut blobs = BlobFileReader::open(opened).unwrap();
            blobs.verify(blobflow::blob::Layout::Scalar).unwrap();
            assert_eq!(blobs.rows() as i64, file.row_count);
        }
    }
    let batches = reader.new_read().unwrap().to_arrow(plan.splits()).unwrap();
    batches.try_collect::<Vec<_>>().await.unwrap().iter().flat_map(rows_of).collect()
}

/// A folder with a warehouse, whose table is `t`.
#[derive(Clone)]
pub struct Scratch {
    folder: Arc<tempfile::TempDir>,
    pub origin: Arc<Origin>,
    pub faults: FailPoints,
    /// Set if the jobs' state, and perhaps the table, is in a bucket.
    pub remote: Option<Remote>,
}

impl Scratch {
    pub fn new() -> Self {
        Self::with_origin(Origin::start().unwrap().into())
    }

    pub fn with_origin(origin: Arc<Origin>) -> Self {
        let folder = Arc::new(tempfile::tempdir().unwrap());
        Self { folder, origin, faults: FailPoints::default(), remote: None }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(&path, content).unwrap();
        path
    }

    pub fn table(&self) -> Table {
        let remote = self.remote.as_ref().and_then(Remote::table);
        remote.unwrap_or_else(|| Table::new(self.path("warehouse"), "t").unwrap())
    }

    /// `id,url` rows. Row N's object is named N.
    pub fn urls(&self, objects: &[(Behaviour, u64)]) -> RecordBatch {
        let urls =
            objects.iter().enumerate().map(|(n, it)| self.origin.url(it.0, it.1, &n.to_string()));
        batch([("id", text(0..objects.len())), ("url", text(urls))])
    }

    /// The same rows as the file `urls.csv`.
    pub fn url_list(&self, objects: &[(Behaviour, u64)]) -> PathBuf {
        let rows = rows_of(&self.urls(objects));
        let lines = rows.iter().map(|row| format!("{},{}\n", row["id"].text(), row["url"].text()));
        self.write("urls.csv", "id,url\n".to_owned() + &lines.collect::<String>())
    }

    /// A job that takes checkpoints only when asked.
    pub fn job(&self) -> JobBuilder {
        Job::builder(self.remote.as_ref().map_or(self.path("state").into(), Remote::state))
            .name("test")
            .checkpoint_every(Duration::MAX)
            .spill_root(self.path("spill"))
            .fail_points(self.faults.clone())
    }

    /// A fetcher that backs off briefly and spills above 4 KiB.
    pub fn fetcher(&self) -> FetcherBuilder {
        Fetcher::builder().no_proxy().backoff(Duration::from_millis(1)).spill_threshold(4096)
    }

    /// A sink with no columns yet.
    pub fn sink(&self) -> BlobSink {
        BlobSink::new(self.table()).fetcher(self.fetcher().build().unwrap())
    }

    pub async fn start(&self, feed: &Feed, sink: BlobSink, parallelism: usize) -> JobHandle {
        let job = self.job().build();
        job.source("rows", feed.source())
            .route("spread", Router::spread_rows(), parallelism)
            .sink("sink", sink);
        job.start().await.unwrap()
    }

    /// Writes all of `batches`, or what an earlier call left.
    pub async fn ingest(
        &self,
        batches: &[RecordBatch],
        sink: BlobSink,
    ) -> Result<Outcome, JobError> {
        self.wait(self.start(&Feed::of(batches), sink, 2).await).await
    }

    /// However a job ends, it leaves no spill directory.
    pub async fn wait(&self, job: JobHandle) -> Result<Outcome, JobError> {
        let ending = in_time(job.wait()).await;
        self.assert_no_spill();
        ending
    }

    pub fn assert_no_spill(&self) {
        let left: Vec<_> = std::fs::read_dir(self.path("spill")).into_iter().flatten().collect();
        assert!(left.is_empty(), "{left:?}");
    }

    /// The table's files with this ending, committed or not.
    pub fn files(&self, ending: &str) -> Vec<PathBuf> {
        let all = files_in(self.table().location()).into_iter();
        all.filter(|path| path.to_string_lossy().ends_with(ending)).collect()
    }

    /// A file or folder of the table.
    pub fn in_table(&self, name: &str) -> PathBuf {
        Path::new(self.table().location()).join(name)
    }

    /// The committed rows.
    pub async fn rows(&self) -> Vec<Row> {
        match self.remote.as_ref().filter(|remote| remote.table().is_some()) {
            Some(remote) => remote.rows(self).await,
            None => rows_in(&self.path("warehouse")).await,
        }
    }

    /// The committed rows in the order of their `id`, which must be unique.
    pub async fn rows_by_id(&self) -> Vec<Row> {
        let mut rows = self.rows().await;
        rows.sort_by_key(|row| row["id"].text().parse::<i64>().unwrap());
        assert!(rows.windows(2).all(|pair| pair[0]["id"] != pair[1]["id"]), "a row is there twice");
        rows
    }

    pub async fn column(&self, name: &str) -> Vec<Cell> {
        self.rows_by_id().await.into_iter().map(|mut row| row.remove(name).unwrap()).collect()
    }

    /// Each object is in the column `blob` once and whole.
    pub async fn assert_whole(&self, objects: &[(Behaviour, u64)]) {
        let bodies: Vec<_> =
            objects.iter().enumerate().map(|(n, it)| Cell::body(n, it.1)).collect();
        assert_eq!(self.column("blob").await, bodies);
    }

    /// `blobflow ARGUMENTS --warehouse warehouse --table t`, in this folder.
    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_blobflow"));
        command.args(arguments).args(["--warehouse", "warehouse", "--table", "t"]);
        std::fs::create_dir_all(self.path("spill")).unwrap();
        command.current_dir(self.path("")).env("TMPDIR", self.path("spill")).env("NO_PROXY", "*");
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    /// Runs the command, expects this exit code, and gives standard output and standard error.
    pub async fn run(&self, arguments: &[&str], code: i32) -> (String, String) {
        finish(self.command(arguments).spawn().unwrap(), code).await
    }
}

pub async fn finish(child: Child, code: i32) -> (String, String) {
    let output = in_time(tokio::task::spawn_blocking(|| child.wait_with_output())).await;
    let Output { status, stdout, stderr } = output.unwrap().unwrap();
    let [stdout, stderr] = [stdout, stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert_eq!(status.code(), Some(code), "{stdout}{stderr}");
    (stdout, stderr)
}

/// Runs a script of `tests/python` with the interpreter in `BLOBFLOW_PYTHON`, and gives its output.
pub fn python(script: &str, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> String {
    let interpreter = std::env::var_os("BLOBFLOW_PYTHON").expect("set BLOBFLOW_PYTHON");
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/python").join(script);
    let output = Command::new(interpreter).arg("-B").arg(script).args(arguments).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Waits for a counter, which has no wake-up of its own.
pub async fn until(job: &JobHandle, counter: &str, value: u64) {
    let counter = job.metrics().counter(counter);
    eventually(|| counter.get() >= value).await;
}

pub async fn eventually(holds: impl Fn() -> bool) {
    let mut looks = tokio::time::interval(Duration::from_millis(2));
    in_time(async {
        while !holds() {
            looks.tick().await;
        }
    })
    .await;
}

/// Takes checkpoints until the counter has reached `value`.
pub async fn checkpoint_until(job: &JobHandle, counter: &str, value: u64) {
    in_time(async {
        while job.metrics().counter(counter).get() < value {
            job.checkpoint().await.unwrap();
        }
    })
    .await;
}

/// A replayable input that a test extends while its job runs. `None` ends it.
#[derive(Clone, Default)]
pub struct Feed(watch::Sender<Vec<Option<RecordBatch>>>);

impl Feed {
    pub fn of(batches: &[RecordBatch]) -> Self {
        Self(watch::Sender::new(batches.iter().cloned().map(Some).chain([None]).collect()))
    }

    pub fn push(&self, batch: RecordBatch) {
        self.0.send_modify(|batches| batches.push(Some(batch)));
    }

    pub fn end(&self) {
        self.0.send_modify(|batches| batches.push(None));
    }

    pub fn source(&self) -> impl Source<Item = RecordBatch> + use<> {
        FeedSource(self.clone(), 0)
    }
}

struct FeedSource(Feed, usize);

#[async_trait]
impl Source for FeedSource {
    type Item = RecordBatch;
    type Position = usize;

    async fn open(&mut self, _: &TaskContext, position: Option<usize>) -> Result<(), TaskError> {
        self.1 = position.unwrap_or(0);
        Ok(())
    }

    async fn next(&mut self) -> Result<Option<Vec<RecordBatch>>, TaskError> {
        let mut batches = self.0.0.subscribe();
        let batch = batches.wait_for(|all| all.len() > self.1).await?[self.1].clone();
        self.1 += usize::from(batch.is_some());
        Ok(batch.map(|batch| vec![batch]))
    }

    fn position(&self) -> usize {
        self.1
    }
}
