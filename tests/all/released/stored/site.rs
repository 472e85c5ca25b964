//! The folder of one case, with its origin and its table `t`.

use std::collections::HashMap;
use std::fs;
use std::io::{self, BufRead, BufReader};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use blobflow::blob::Descriptor;
use blobflow::prelude::*;
use blobflow::runtime::{JobBuilder, StateDir};
use blobflow::testing::FailPoints;
use futures::TryStreamExt;
use paimon::Catalog;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tokio::task::block_in_place;

use super::origin::{Origin, url};
use crate::support::{Cell, Row, eventually, files_in, finish, in_time, rows_of};

pub struct Site {
    pub folder: PathBuf,
    pub origin: Origin,
    pub faults: FailPoints,
    temporary: Option<tempfile::TempDir>,
}

impl Site {
    pub async fn temporary() -> Self {
        let temporary = tempfile::tempdir().unwrap();
        Self::new(temporary.path().to_owned(), Some(temporary)).await
    }

    /// A folder that is kept, if `tests/fixtures/write` asks for one.
    pub async fn for_fixture(case: &str) -> Self {
        match std::env::var_os("BLOBFLOW_FIXTURES") {
            Some(root) => Self::new(Path::new(&root).join(case), None).await,
            None => Self::temporary().await,
        }
    }

    async fn new(folder: PathBuf, temporary: Option<tempfile::TempDir>) -> Self {
        fs::create_dir_all(&folder).unwrap();
        Self { folder, origin: Origin::start().await, faults: FailPoints::default(), temporary }
    }

    pub fn is_kept(&self) -> bool {
        self.temporary.is_none()
    }

    pub fn copy_to(self, other: &Self) {
        for file in files_in(&self.folder) {
            let name = file.strip_prefix(&self.folder).unwrap().to_str().unwrap();
            other.write(name, fs::read(&file).unwrap());
        }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    /// Adds a list of `id,url` rows to the folder `lists`.
    pub fn write_list(&self, ids: Range<u32>) {
        let lines: String = ids.clone().map(|id| format!("{id},{}\n", url(id))).collect();
        self.write(&format!("lists/{:02}.csv", ids.start), format!("id,url\n{lines}"));
    }

    pub fn table(&self) -> Table {
        Table::new(self.path("warehouse"), "t").unwrap()
    }

    pub fn fetcher(&self) -> Fetcher {
        Fetcher::builder().proxy(&self.origin.proxy).build().unwrap()
    }

    /// A job that takes checkpoints only when asked.
    pub fn job(&self, state: impl Into<StateDir>) -> JobBuilder {
        Job::builder(state).checkpoint_every(Duration::MAX).fail_points(self.faults.clone())
    }

    /// Takes a checkpoint, and ends the job at `point` of it.
    pub async fn crash(&self, job: JobHandle, point: &str) {
        self.faults.fail_nth(point, 1);
        in_time(job.checkpoint()).await.unwrap_err();
        assert!(in_time(job.wait()).await.unwrap_err().to_string().contains(point));
    }

    /// The command, on the table unless it is a download.
    pub fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_blobflow"));
        command.args(arguments.split(' ')).arg("--json");
        if !arguments.starts_with("download") {
            // A primary-key table stores this path, which stays right wherever it is unpacked.
            command.args(["--warehouse", "/proc/self/cwd/warehouse", "--table", "t"]);
        }
        command.current_dir(&self.folder).env_clear().env("HTTP_PROXY", &self.origin.proxy);
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    /// The sorted ids in a folder of shards, each of whose samples must have its row's bytes.
    pub async fn scanned(&self, folder: &str) -> Vec<u32> {
        let rows = crate::scan::rows_of_folder(&self.path(folder)).await;
        assert!(
            rows.iter().all(|row| row["blob"]
                == crate::support::Cell::Bytes(super::origin::body(id_of(row)).into())),
            "{rows:?}"
        );
        let mut ids: Vec<_> = rows.iter().map(id_of).collect();
        ids.sort_unstable();
        ids
    }

    /// Runs the command, and gives its JSON report.
    pub async fn run(&self, arguments: &str) -> Value {
        serde_json::from_str(&finish(self.command(arguments).spawn().unwrap(), 0).await.0).unwrap()
    }

    /// Stops the command once it has written `rows`, and `waiting` more wait for the origin.
    pub async fn interrupt(&self, arguments: &str, rows: usize, waiting: usize) {
        let requests = self.origin.requests().len() + rows + waiting;
        let flags = format!("--checkpoint-interval 1h --driver {}", std::process::id());
        let mut child = self.command(&format!("{arguments} {flags}")).spawn().unwrap();
        let mut reports = BufReader::new(child.stdout.take().unwrap()).lines();
        let has_written = |line: io::Result<String>| {
            serde_json::from_str::<Value>(&line.unwrap()).unwrap()["written_rows"] == rows
        };
        if block_in_place(|| reports.any(has_written)) {
            eventually(|| self.origin.requests().len() >= requests).await;
            kill_process(Pid::from_child(&child), Signal::TERM).unwrap();
        }
        finish(child, 143).await;
    }

    /// The name that a job without `--job` has for the list folder `lists`.
    pub fn job_name(&self, lists: &str) -> String {
        let path = self.folder.canonicalize().unwrap().join(lists);
        format!("{lists}-{:016x}", xxhash_rust::xxh3::xxh3_64(path.as_os_str().as_bytes()))
    }

    /// Renames what the table keeps under the job name in the file `job-name`, as if the job had
    /// begun in this folder.
    pub fn adopt_job(&self, lists: &str) {
        let (old, new) = (fs::read_to_string(self.path("job-name")).unwrap(), self.job_name(lists));
        let own = self.path("warehouse/default.db/t/blobflow");
        for entry in Vec::from_iter(fs::read_dir(&own).unwrap()) {
            let name = entry.unwrap().file_name().into_string().unwrap();
            fs::rename(own.join(&name), own.join(name.replace(&old, &new))).unwrap();
        }
    }

    /// Commits these rows as one snapshot with one data file.
    pub async fn append(&self, ids: Range<u32>) {
        self.write_list(ids);
        let flags = "--null-on-missing --parallelism 1 --checkpoint-interval 1h";
        self.run(&format!("ingest lists --job crawl {flags}")).await;
    }

    /// The committed rows by `id`, as the `paimon` crate's own reader gives them.
    pub async fn rows(&self, blob_as_descriptor: bool) -> Vec<Row> {
        let mut options = paimon::Options::new();
        options.set("warehouse", self.path("warehouse").to_str().unwrap());
        let catalog = paimon::FileSystemCatalog::new(options).unwrap();
        let name = paimon::catalog::Identifier::new("default", "t");
        let option = HashMap::from([("blob-as-descriptor".into(), blob_as_descriptor.to_string())]);
        let table = catalog.get_table(&name).await.unwrap().copy_with_options(option);
        let reader = table.new_read_builder();
        let plan = reader.new_scan().plan().await.unwrap();
        let batches = reader.new_read().unwrap().to_arrow(plan.splits()).unwrap();
        let batches: Vec<_> = batches.try_collect().await.unwrap();
        let mut rows: Vec<_> = batches.iter().flat_map(rows_of).collect();
        rows.sort_by_key(id_of);
        rows
    }

    /// The bytes of a descriptor, from the file of that name wherever it is here.
    pub fn resolve(&self, cell: &Cell) -> Cell {
        let Cell::Bytes(bytes) = cell else { return cell.clone() };
        let at = Descriptor::from_bytes(bytes).unwrap();
        let name = Path::new(at.uri()).file_name().unwrap();
        let file = files_in(&self.folder).into_iter().find(|file| file.ends_with(name)).unwrap();
        let (offset, length) = (at.offset() as usize, at.length().unwrap() as usize);
        Cell::Bytes(fs::read(file).unwrap()[offset..][..length].to_vec())
    }
}

pub fn id_of(row: &Row) -> u32 {
    row["id"].text().parse().unwrap()
}

pub fn column(rows: &[Row], name: &str) -> Vec<Cell> {
    rows.iter().map(|row| row[name].clone()).collect()
}

pub fn rows(batches: Stream<RecordBatch>) -> Stream<Row> {
    batches.flat_map(|batch| rows_of(&batch))
}

pub fn ids(batches: Stream<RecordBatch>) -> Stream<u32> {
    rows(batches).map(|row| id_of(&row))
}

pub async fn stop(job: JobHandle) {
    job.stop();
    assert_eq!(in_time(job.wait()).await.unwrap(), Outcome::Stopped);
}

pub async fn run_to_end(job: Job) {
    assert_eq!(in_time(job.start().await.unwrap().wait()).await.unwrap(), Outcome::Finished);
}
