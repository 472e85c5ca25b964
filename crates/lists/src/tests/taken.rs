use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use std::path::Path;

use blobflow_runtime::{BoxError, CancellationToken, StateDir};

use super::*;

/// A table whose jobs store each row as they read it, and have their state in `jobs/`.
#[derive(Clone, Debug)]
struct Table {
    home: PathBuf,
    /// By the name of the job's state folder.
    positions: HashMap<String, FilesPosition>,
}

impl Dataset for Table {
    fn log_folder(&self) -> blobflow_storage::Folder {
        blobflow_storage::Folder::local(self.home.join(".lists"))
    }

    fn has_one_job(&self) -> bool {
        false
    }

    fn has_all_rows_of(&self, _: &StateDir, _: &CancellationToken) -> Result<bool, BoxError> {
        Ok(true)
    }

    fn jobs_in(
        &self,
        _: &Path,
        _: &blobflow_storage::Storage,
        _: &CancellationToken,
    ) -> Result<Vec<StoredJob>, BoxError> {
        let stored = |(name, position): (&String, &FilesPosition)| StoredJob {
            state: self.home.join(name),
            position: position.clone(),
            has_stored_all: true,
        };
        Ok(self.positions.iter().map(stored).collect())
    }
}

impl Table {
    fn new(folder: &Folder) -> Self {
        Self { home: folder.path("jobs"), positions: HashMap::new() }
    }

    /// Runs `job` and those that it hands over to, and gives the rows. It is killed after a
    /// checkpoint that follows `batches` batches.
    async fn run(
        &mut self,
        job: &str,
        files: Files,
        mut batches: usize,
    ) -> Result<Vec<String>, String> {
        let (mut job, mut files, mut rows) = (job.to_owned(), files.skip_taken(true), Vec::new());
        loop {
            let (mut successor, shard) = (files.successor(), files.settings.own_shard());
            let name = if shard.count > 1 { format!("{job}-shard-{}", shard.index) } else { job };
            let context = TaskContext::for_test(self.home.join(&name), FailPoints::default());
            files = files.dataset(self.clone());
            files.open(&context, self.positions.get(&name).cloned()).await.map_err(message)?;
            while batches > 0
                && let Some(read) = files.next().await.map_err(message)?
            {
                rows.extend(read.iter().flat_map(show));
                batches -= 1;
            }
            self.positions.insert(name, files.position());
            if batches == 0 {
                return Ok(rows);
            }
            context.token().cancel();
            files.committed(files.position()).await.unwrap();
            let Some((next, _)) = successor.next_job() else { return Ok(rows) };
            (job, files) = (next, successor);
        }
    }

    async fn finish(&mut self, job: &str, files: Files) -> Vec<String> {
        self.run(job, files, usize::MAX).await.unwrap()
    }
}

fn list_of(ids: Range<usize>) -> String {
    ids.fold("id,url\n".to_owned(), |all, n| all + &format!("{n},u{n}\n"))
}

fn rows_of(ids: Range<usize>) -> Vec<String> {
    ids.map(|n| format!("{n}|u{n}")).collect()
}

#[tokio::test]
async fn any_order_of_copies_versions_pipes_kills_and_shards_gives_each_row_once() {
    for seed in 0..std::env::var("BLOBFLOW_SEEDS").map_or(12, |count| count.parse().unwrap()) {
        let (folder, mut random) = (Folder::new(), fastrand::Rng::with_seed(seed));
        let (mut table, shards) = (Table::new(&folder), random.usize(1..3));
        let (mut stored, mut wanted) = (Vec::new(), BTreeSet::new());
        let mut sizes = [2, 2];
        for run in 0..9 {
            let (mut paths, mut ids) = (Vec::new(), Vec::new());
            let mut piped = None;
            sizes = sizes.map(|size| size + random.choice([0, 0, 3, 1100]).unwrap());
            // The last run has the longest version of both lists.
            for nth in 0..if run == 8 { 2 } else { random.usize(1..4) } {
                let family = if run == 8 { nth } else { random.usize(..2) };
                let range = family * 100_000..family * 100_000 + sizes[family];
                let (content, name) = (list_of(range.clone()), format!("{run}/{nth}.csv"));
                ids.extend(rows_of(range));
                match random.u8(..4) {
                    0 if piped.is_none() => piped = Some(content),
                    1 => paths.push(folder.write(&format!("{name}.gz"), gzip(&content))),
                    _ => paths.push(folder.write(&name, content)),
                }
            }
            let is_killed = run < 8 && random.bool();
            for index in 0..shards {
                let mut inputs = paths.clone();
                if let Some(content) = piped.clone() {
                    let fifo = folder.path(&format!("pipe-{run}-{index}"));
                    assert!(
                        std::process::Command::new("mkfifo").arg(&fifo).status().unwrap().success()
                    );
                    inputs.push(fifo.clone());
                    std::thread::spawn(move || fs::write(fifo, content));
                }
                let files = inputs[1..].iter().fold(Files::new(&inputs[0]), Files::and);
                let batches = if is_killed { random.usize(..3) } else { usize::MAX };
                let rows =
                    table.run(&format!("job{run}"), files.shard(index, shards), batches).await;
                stored.extend(rows.unwrap_or_else(|error| panic!("seed {seed}: {error}")));
            }
            wanted.extend(ids.into_iter().filter(|_| !is_killed));
            let distinct = BTreeSet::from_iter(stored.iter().cloned());
            assert_eq!(distinct.len(), stored.len(), "seed {seed} repeats rows in run {run}");
            assert!(distinct.is_superset(&wanted), "seed {seed} loses rows in run {run}");
        }
    }
}

#[tokio::test]
async fn lists_that_only_begin_alike_are_other_lists() {
    let folder = Folder::new();
    let mut table = Table::new(&folder);
    table
        .run(
            "header",
            folder.list("header.csv", list_of(0..0)).filter("id > 0".parse().unwrap()),
            1,
        )
        .await
        .unwrap();
    for (job, content, rows) in [
        ("first", list_of(0..40), 40),
        ("edited", list_of(0..40).replace("u39", "v39"), 40),
        ("shorter", list_of(0..39).replace("u38", "v38"), 39),
        // The line that was cut comes again, whole.
        ("cut", "id,url\n50,u50\n51,u5".to_owned(), 2),
        ("whole", list_of(50..53), 2),
    ] {
        assert_eq!(
            table.finish(job, folder.list(&format!("{job}.csv"), content)).await.len(),
            rows,
            "{job}"
        );
    }
}

#[tokio::test]
async fn the_lists_of_jobs_from_before_the_log_count_as_taken() {
    for shards in [1, 2] {
        let folder = Folder::new();
        let mut table = Table::new(&folder);
        for name in ["old", "new"] {
            folder.write(&format!("{name}/a.csv.gz"), gzip(&list_of(5000..5005)));
            folder.write(&format!("{name}/b.parquet"), parquet(7, 2));
            folder.write(
                &format!("{name}/c.csv"),
                list_of(10..if name == "old" { 3000 } else { 3003 }),
            );
        }
        let files = |name, index| {
            Files::new(folder.path(name)).require("url").select(["id"]).shard(index, shards)
        };
        let mut stored = Vec::new();
        for index in 0..shards {
            let mut reading = Reading::open(files("old", index), None).await.unwrap();
            let before = stored.len();
            while stored.len() - before < BATCH_ROWS {
                stored.extend(reading.next().await.unwrap().unwrap());
            }
            let name = if shards > 1 { format!("old-shard-{index}") } else { "old".to_owned() };
            table.positions.insert(name, reading.files.position());
        }
        fs::remove_dir_all(folder.path("old")).unwrap();
        for index in 0..shards {
            stored.extend(table.finish("new", files("new", index)).await);
        }
        let mut wanted = [rows_of(0..7), rows_of(10..3003), rows_of(5000..5005)].concat();
        wanted.sort();
        stored.sort();
        assert!(stored == wanted, "{} rows of {} with {shards} shards", stored.len(), wanted.len());
    }
}

#[tokio::test]
async fn many_lists_take_few_entries_and_a_start_needs_fewer_still() {
    let folder = Folder::new();
    let mut table = Table::new(&folder);
    for n in 0..1000 {
        folder.write(&format!("in/{n:03}.csv"), list_of(n..n + 1));
    }
    assert_eq!(table.finish("first", Files::new(folder.path("in"))).await, rows_of(0..1000));
    let entry = |number: usize| folder.path(&format!("jobs/.lists/{number:08}"));
    let last = fs::read_dir(folder.path("jobs/.lists")).unwrap().count();
    assert_eq!(last, 13);
    for number in (1..last).filter(|number| ![8, 12].contains(number)) {
        fs::remove_file(entry(number)).unwrap();
    }
    let again = || Files::new(folder.path("in"));
    assert!(table.finish("second", again()).await.is_empty());

    let altered = fs::read_to_string(entry(12)).unwrap().replacen("first", "First", 1);
    fs::write(entry(12), altered).unwrap();
    assert_refused(table.run("third", again(), 1).await, &["00000012 is damaged"]);
    fs::remove_file(entry(8)).unwrap();
    assert_refused(table.run("third", again(), 1).await, &["00000008 is gone"]);
}
