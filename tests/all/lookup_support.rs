//! Tables, streams and expected rows for the tests of lookups and the table source.

use std::collections::BTreeSet;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use arrow_array::builder::{LargeBinaryBuilder, ListBuilder, MapBuilder, StringBuilder};
use arrow_array::cast::AsArray;
use arrow_array::types::Int64Type;
use arrow_array::{Array, ArrayRef, Int64Array, LargeBinaryArray, RecordBatch, StringArray};
use blobflow::blob::Descriptor;
use blobflow::lookup::{LookupJoin, ReadError};
use blobflow::router::Router;
use blobflow::runtime::{
    Job, JobError, JobHandle, Outcome, Source, Stream, TaskContext, TaskError, async_trait,
};
use blobflow::sink::BlobSink;
use blobflow::source::{Iter, TableSource};
use blobflow::table::Table;
use tempfile::TempDir;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

pub const OFTEN: Duration = Duration::from_millis(10);
const PATIENCE: Duration = Duration::from_secs(120);

type Blob = Option<Vec<u8>>;

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Row {
    pub id: i64,
    pub tag: Option<String>,
    pub image: Blob,
    pub frames: Option<Vec<Blob>>,
    pub sizes: Option<Vec<(String, Blob)>>,
}

/// Rows in all three layouts, with NULL, empty and large values. tests/python/lookup_table.py
/// writes the same.
pub fn expected(ids: Range<i64>, tag: &str) -> Vec<Row> {
    let row = |id| {
        let bare = Row { id, tag: Some(tag.to_owned()), ..Row::default() };
        let image = Some(format!("{tag}{id};").repeat(if id == 1 { 50_000 } else { 1 }).into());
        match id % 5 {
            3 => bare,
            4 => Row { image: Some(vec![]), frames: Some(vec![]), sizes: Some(vec![]), ..bare },
            _ => Row {
                frames: Some(vec![Some("first".into()), None, image.clone()]),
                sizes: Some(vec![("small".into(), image.clone()), ("none".into(), None)]),
                image,
                ..bare
            },
        }
    };
    ids.map(row).collect()
}

pub fn unmatched(id: i64) -> Row {
    Row { id, ..Row::default() }
}

pub fn without_blobs(rows: Vec<Row>) -> Vec<Row> {
    rows.into_iter().map(|row| Row { id: row.id, tag: row.tag, ..Row::default() }).collect()
}

pub fn sorted(parts: impl IntoIterator<Item = Vec<Row>>) -> Vec<Row> {
    let mut rows: Vec<_> = parts.into_iter().flatten().collect();
    rows.sort();
    rows
}

pub fn to_batch(rows: &[Row]) -> RecordBatch {
    let mut frames = ListBuilder::new(LargeBinaryBuilder::new());
    let mut sizes = MapBuilder::new(None, StringBuilder::new(), LargeBinaryBuilder::new());
    for row in rows {
        frames.append_option(row.frames.clone());
        for (key, value) in row.sizes.iter().flatten() {
            sizes.keys().append_value(key);
            sizes.values().append_option(value.as_ref());
        }
        sizes.append(row.sizes.is_some()).unwrap();
    }
    batch([
        ("id", Arc::new(Int64Array::from_iter_values(rows.iter().map(|row| row.id)))),
        ("tag", Arc::new(StringArray::from_iter(rows.iter().map(|row| row.tag.as_ref())))),
        ("image", Arc::new(LargeBinaryArray::from_iter(rows.iter().map(|row| row.image.as_ref())))),
        ("frames", Arc::new(frames.finish())),
        ("sizes", Arc::new(sizes.finish())),
    ])
}

pub fn batch<const N: usize>(columns: [(&str, ArrayRef); N]) -> RecordBatch {
    RecordBatch::try_from_iter_with_nullable(columns.map(|(name, array)| (name, array, true)))
        .unwrap()
}

pub fn ids(ids: impl IntoIterator<Item = i64>) -> RecordBatch {
    batch([("id", Arc::new(Int64Array::from_iter_values(ids)))])
}

/// A column that the batches lack reads as NULL.
pub fn to_rows(batches: &[RecordBatch]) -> Vec<Row> {
    let blobs = |all: &ArrayRef| -> Vec<Blob> {
        all.as_binary::<i64>().iter().map(|blob| blob.map(Vec::from)).collect()
    };
    let row = |batch: &RecordBatch, at| {
        let cell = |name| batch.column_by_name(name).filter(|column| column.is_valid(at));
        Row {
            id: cell("id").map_or(-1, |it| it.as_primitive::<Int64Type>().value(at)),
            tag: cell("tag").map(|it| it.as_string::<i32>().value(at).to_owned()),
            image: cell("image").map(|it| it.as_binary::<i64>().value(at).to_vec()),
            frames: cell("frames").map(|it| blobs(&it.as_list::<i32>().value(at))),
            sizes: cell("sizes").map(|it| {
                let entries = it.as_map().value(at);
                let keys = entries.column(0).as_string::<i32>().iter().flatten();
                keys.map(str::to_owned).zip(blobs(entries.column(1))).collect()
            }),
        }
    };
    batches.iter().flat_map(|batch| (0..batch.num_rows()).map(|at| row(batch, at))).collect()
}

/// Follows every descriptor with plain file reads, if the rows hold descriptors.
pub fn with_bytes(mut rows: Vec<Row>, as_descriptor: bool) -> Vec<Row> {
    for row in rows.iter_mut().filter(|_| as_descriptor) {
        let sizes = row.sizes.iter_mut().flatten().map(|entry| &mut entry.1);
        let cells = row.frames.iter_mut().flatten().chain(sizes).chain([&mut row.image]);
        for cell in cells.flatten() {
            let blob = Descriptor::from_bytes(cell).unwrap();
            *cell = vec![0; blob.length().unwrap() as usize];
            let file = std::fs::File::open(blob.uri().trim_start_matches("file:")).unwrap();
            file.read_exact_at(cell, blob.offset()).unwrap();
        }
    }
    rows
}

pub fn inline_all(table: &Table) -> BlobSink {
    let names = ["image", "frames", "sizes"];
    names.into_iter().fold(BlobSink::new(table.clone()), |sink, name| sink.inline(name, name))
}

/// A scratch warehouse with the one table `t`.
pub struct Warehouse {
    pub dir: TempDir,
    pub table: Table,
}

impl Warehouse {
    pub fn new() -> Self {
        let dir = tempfile::tempdir().unwrap();
        Self { table: Table::new(dir.path().join("warehouse"), "t").unwrap(), dir }
    }

    /// A job with no earlier state.
    pub fn job(&self) -> Job {
        self.job_in(tempfile::tempdir_in(&self.dir).unwrap().keep())
    }

    pub fn job_in(&self, state: impl AsRef<Path>) -> Job {
        Job::builder(self.dir.path().join(state)).spill_root(self.spill_root()).build()
    }

    pub fn spill_root(&self) -> PathBuf {
        self.dir.path().join("spill")
    }

    /// Commits one snapshot with the BLOB sink.
    pub async fn write(&self, ids: Range<i64>, tag: &str) {
        self.write_with(inline_all(&self.table), to_batch(&expected(ids, tag))).await;
    }

    pub async fn write_with(&self, sink: BlobSink, rows: RecordBatch) {
        let job = self.job();
        job.source("rows", Iter::new([rows]))
            .route("spread", Router::spread_rows(), 1)
            .sink("table", sink);
        assert_eq!(job.start().await.unwrap().wait().await.unwrap(), Outcome::Finished);
    }

    /// Commits one snapshot of this row kind to a table whose primary key is `id`.
    pub async fn change(&self, kind: &str, ids: Range<i64>, tag: &str) {
        let rows = to_batch(&expected(ids, tag));
        let kinds: ArrayRef = Arc::new(StringArray::new_repeated(kind, rows.num_rows()));
        let names = rows.schema_ref().fields().iter().map(|field| field.name().as_str());
        let columns = names.zip(rows.columns().iter().cloned()).chain([("kind", kinds)]);
        let sink = inline_all(&self.table).primary_key(["id"]).row_kind("kind");
        let rows = RecordBatch::try_from_iter(columns).unwrap();
        self.write_with(sink.table_option("bucket", "2"), rows).await;
    }

    /// Runs steps of tests/python/lookup_table.py.
    pub fn pypaimon(&self, steps: &[&str]) {
        let python = std::env::var_os("BLOBFLOW_PYTHON").expect("BLOBFLOW_PYTHON has pypaimon");
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/python/lookup_table.py");
        let mut command = Command::new(python);
        command.arg(script).arg(self.dir.path().join("warehouse")).args(steps);
        let output = command.env("AWS_EC2_METADATA_DISABLED", "true").output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }

    /// The table's data files with this extension.
    pub fn files(&self, extension: &str) -> Vec<PathBuf> {
        let mut files = files_under(Path::new(self.table.location()));
        files.retain(|file| file.extension().is_some_and(|it| it == extension));
        files
    }

    /// Removes the snapshots before `earliest`, as Paimon's expiry does.
    pub fn expire_before(&self, earliest: i64) {
        let folder = Path::new(self.table.location()).join("snapshot");
        (1..earliest)
            .for_each(|id| _ = std::fs::remove_file(folder.join(format!("snapshot-{id}"))));
        std::fs::write(folder.join("EARLIEST"), earliest.to_string()).unwrap();
    }

    pub async fn read(&self, source: TableSource) -> Result<Vec<RecordBatch>, JobError> {
        let job = self.job();
        let rows = job.source("table", source);
        run(job, rows).await
    }

    pub async fn join(
        &self,
        join: LookupJoin,
        input: RecordBatch,
    ) -> Result<Vec<RecordBatch>, JobError> {
        let job = self.job();
        let joined = join.apply("join", job.source("keys", Iter::new([input]))).await.unwrap();
        run(job, joined).await
    }
}

pub fn files_under(dir: &Path) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(dir).into_iter().flatten().map(|entry| entry.unwrap().path());
    entries.flat_map(|path| if path.is_dir() { files_under(&path) } else { vec![path] }).collect()
}

pub fn collect(rows: Stream<RecordBatch>) -> UnboundedReceiver<RecordBatch> {
    let (sender, output) = unbounded_channel();
    rows.for_each(move |batch| _ = sender.send(batch));
    output
}

/// Runs a job to its end, and returns the batches of `rows`.
pub async fn run(job: Job, rows: Stream<RecordBatch>) -> Result<Vec<RecordBatch>, JobError> {
    let mut output = collect(rows);
    patiently(job.start().await?.wait()).await?;
    Ok(std::iter::from_fn(|| output.try_recv().ok()).collect())
}

pub fn cause<T: std::fmt::Debug>(failed: Result<T, JobError>) -> ReadError {
    match failed {
        Err(JobError::Task { cause, .. }) => *cause.downcast().unwrap(),
        other => panic!("expected a task to fail, not {other:?}"),
    }
}

pub async fn patiently<T>(work: impl Future<Output = T>) -> T {
    tokio::time::timeout(PATIENCE, work).await.expect("the wait ends")
}

/// Waits until a counter of a running job has reached `value`.
pub async fn reach(job: &JobHandle, counter: &str, value: u64) {
    let watch = async {
        while job.metrics().counter(counter).get() < value {
            tokio::time::sleep(OFTEN).await;
        }
    };
    tokio::select! {
        () = patiently(watch) => {}
        () = job.ended() => panic!("the job ended before {counter} reached {value}"),
    }
}

/// A source of whatever the test sends.
pub struct Feed(UnboundedReceiver<RecordBatch>);

#[async_trait]
impl Source for Feed {
    type Item = RecordBatch;
    type Position = ();

    async fn open(&mut self, _: &TaskContext, _: Option<()>) -> Result<(), TaskError> {
        Ok(())
    }

    async fn next(&mut self) -> Result<Option<Vec<RecordBatch>>, TaskError> {
        Ok(self.0.recv().await.map(|batch| vec![batch]))
    }

    fn position(&self) {}
}

/// A running left join on `id`, named `join`.
pub struct LiveJoin {
    pub job: JobHandle,
    pub input: UnboundedSender<RecordBatch>,
    output: UnboundedReceiver<RecordBatch>,
}

impl LiveJoin {
    pub async fn start(job: Job, join: LookupJoin) -> Self {
        let (input, fed) = unbounded_channel();
        let join = join.on("id", "id").refresh_every(OFTEN);
        let output = collect(join.apply("join", job.source("keys", Feed(fed))).await.unwrap());
        Self { job: job.start().await.unwrap(), input, output }
    }

    /// Joins `keys` once the one task has seen `snapshot`.
    pub async fn probe_at(&mut self, snapshot: u64, keys: Range<i64>) -> Vec<Row> {
        reach(&self.job, "join.snapshot.0", snapshot).await;
        self.input.send(ids(keys.clone())).unwrap();
        self.answers(keys).await
    }

    pub async fn answers(&mut self, keys: Range<i64>) -> Vec<Row> {
        let (mut waiting, mut rows) = (keys.collect::<BTreeSet<_>>(), Vec::new());
        while !waiting.is_empty() {
            let more = to_rows(&[patiently(self.output.recv()).await.unwrap()]);
            more.iter().for_each(|row| _ = waiting.remove(&row.id));
            rows.push(more);
        }
        sorted(rows)
    }

    pub fn counter(&self, name: &str) -> u64 {
        self.job.metrics().counter(&format!("join.{name}")).get()
    }
}
