//! A small table that has every kind of stored file, and what each command must do with it.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use blobflow::lookup::Resolver;
use blobflow::source::TableSource;

use crate::lookup_support;
use crate::support::{Cell, Scratch, files_in, in_time, rows_of};

/// In the order in which they run. The first four change nothing.
pub const COMMANDS: [&str; 10] = [
    "verify",
    "status --json",
    "export out --key id",
    "report",
    "clean",
    "ingest a.csv b.csv c.csv d.csv --job j --parallelism 1 --allow-files BODIES",
    "retry --reason not_found --allow-files BODIES",
    "erase --column id --values five.txt",
    "compact --blobs",
    "expire --keep 1 --retain 0s",
];

pub fn command(name: &str) -> &'static str {
    COMMANDS.into_iter().find(|it| it.starts_with(name)).unwrap()
}

fn body(id: usize) -> Vec<u8> {
    format!("body {id};").repeat(40).into()
}

/// Rows 0 to 9 in the snapshots 2 to 4. Row 1 is erased, and row 2 was missing. A tag keeps
/// snapshot 1, and a consumer snapshot 3.
pub struct Fixture {
    pub scratch: Scratch,
    bodies: PathBuf,
}

impl Fixture {
    pub async fn new(is_keyed: bool) -> Self {
        let scratch = Scratch::new();
        let this = Self { bodies: scratch.path("bodies"), scratch };
        let scratch = &this.scratch;
        for (name, ids) in [("a", 0..4), ("b", 4..7), ("c", 7..10), ("d", 10..12)] {
            let line = |id| {
                format!("{id},{}\n", scratch.write(&format!("bodies/{id}"), body(id)).display())
            };
            scratch.write(
                &format!("{name}.csv"),
                "id,url\n".to_owned() + &ids.map(line).collect::<String>(),
            );
        }
        fs::remove_file(scratch.path("bodies/2")).unwrap();
        scratch.write("one.txt", "1\n");
        scratch.write("five.txt", "5\n");
        let ingest = "ingest --job j --parallelism 1 --allow-files BODIES --null-on-missing";
        let key = if is_keyed { " --primary-key id" } else { "" };
        this.run(&format!("{ingest} a.csv{key}")).await.unwrap();
        fs::create_dir(scratch.in_table("tag")).unwrap();
        fs::copy(scratch.in_table("snapshot/snapshot-1"), scratch.in_table("tag/tag-first"))
            .unwrap();
        for line in [
            &format!("{ingest} a.csv b.csv"),
            "erase --column id --values one.txt",
            "expire --keep 2 --retain 0s",
            &format!("{ingest} a.csv b.csv c.csv --table-option compaction.min.file-num=2"),
        ] {
            this.run(line).await.unwrap();
        }
        scratch.table().set_consumer("reader", Some(3)).await.unwrap();
        scratch.write("bodies/2", body(2));
        this
    }

    pub fn copy(&self) -> Self {
        let scratch = Scratch::with_origin(self.scratch.origin.clone());
        for file in files_in(self.scratch.path("")) {
            let name = file.strip_prefix(self.scratch.path("")).unwrap().to_str().unwrap();
            scratch.write(name, fs::read(&file).unwrap());
        }
        Self { scratch, bodies: self.bodies.clone() }
    }

    /// The table's files, by their paths in its folder.
    pub fn files(&self) -> Vec<String> {
        let root = self.scratch.in_table("");
        let name = |file: &PathBuf| file.strip_prefix(&root).unwrap().to_str().unwrap().to_owned();
        let mut files = files_in(&root);
        // Names are random, and a seed should pick the same file each time.
        files.sort_by_cached_key(|file| file.metadata().unwrap().modified().unwrap());
        files.iter().map(name).collect()
    }

    /// The manifests and lists get markers that say nothing, as other writers' have.
    pub fn unseal(&self) {
        for file in files_in(self.scratch.in_table("manifest")) {
            let mut bytes = fs::read(&file).unwrap();
            block_ends(&bytes)
                .into_iter()
                .for_each(|end| bytes[end - 16..end].copy_from_slice(b"0123456789abcdef"));
            fs::write(file, bytes).unwrap();
        }
    }

    /// Gives what it printed: standard output, or after a failure all of it.
    pub async fn run(&self, line: &str) -> Result<String, String> {
        let bodies = self.bodies.to_str().unwrap();
        let words: Vec<_> =
            line.split(' ').map(|it| if it == "BODIES" { bodies } else { it }).collect();
        let child = self.scratch.command(&words).spawn().unwrap();
        let output = in_time(tokio::task::spawn_blocking(|| child.wait_with_output())).await;
        let output = output.unwrap().unwrap();
        let [out, error] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
        match output.status.code() {
            Some(0) => Ok(out),
            Some(1 | 2) => Err(out + &error),
            _ => panic!("{line}: {}: {error}", output.status),
        }
    }

    /// The name and content of each BLOB that `export` wrote.
    pub fn exported(&self) -> BTreeMap<PathBuf, Vec<u8>> {
        let files = files_in(self.scratch.path("out")).into_iter();
        let blobs = files.filter(|it| it.extension().is_some_and(|it| it == "bin"));
        blobs.map(|it| (it.file_name().unwrap().into(), fs::read(it).unwrap())).collect()
    }

    /// Whether the rows are what these commands make of them. One that failed may have done its work.
    pub async fn check_rows(&self, ran: &[(&str, bool)]) -> Result<(), String> {
        let job = self.scratch.job().build();
        let resolver = Resolver::open(&self.scratch.table()).await.unwrap();
        let rows = job.source("rows", TableSource::new(self.scratch.table()).resolver(resolver));
        let batches = lookup_support::run(job, rows).await.map_err(|it| it.to_string())?;
        let rows: Vec<_> = batches.iter().flat_map(rows_of).collect();
        for id in 0..12 {
            let found = rows.iter().filter(|row| row["id"].text() == id.to_string());
            let found: Vec<_> = found.map(|row| row["blob"].clone()).collect();
            let (whole, null) = (vec![Cell::Bytes(body(id))], vec![Cell::Null]);
            let (name, before, after) = match id {
                1 => ("", null.clone(), null),
                2 => ("retry", null, whole),
                5 => ("erase", whole, null),
                10.. => ("ingest", vec![], whole),
                _ => ("", whole.clone(), whole),
            };
            let is_right = match ran.iter().find(|it| it.0.starts_with(name)) {
                Some((_, true)) => found == after,
                Some((_, false)) => found == after || found == before,
                None => found == before,
            };
            if !is_right {
                return Err(format!("row {id} is {found:?}"));
            }
        }
        Ok(())
    }
}

/// Where an Avro file's header and each of its blocks end.
pub fn block_ends(file: &[u8]) -> Vec<usize> {
    (16..=file.len()).filter(|end| file[..*end].ends_with(&file[file.len() - 16..])).collect()
}

pub fn name_of(path: &(impl AsRef<Path> + ?Sized)) -> &str {
    path.as_ref().file_name().unwrap().to_str().unwrap()
}
