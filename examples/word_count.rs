//! Counts words with its own source, stateful operator and two-phase sink.
//!
//! The job runs on two tasks, stops halfway through the text, and resumes on three. Each word is
//! counted once all the same.
//!
//! ```text
//! cargo run --example word_count
//! ```

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use blobflow::prelude::*;
use tokio::sync::Notify;

const TEXT: [&str; 6] = [
    "the river runs to the sea",
    "the sea gives the rain",
    "the rain runs down the hill",
    "the hill feeds the river",
    "and the river runs",
    "to the sea",
];

/// Reads the text line by line. Its position is the number of lines read.
struct Lines {
    read: usize,
    /// Stands in for slow input: at this line the source notifies `main` and stalls.
    pause: Option<(usize, Arc<Notify>)>,
}

#[async_trait]
impl Source for Lines {
    type Item = &'static str;
    type Position = usize;

    async fn open(&mut self, _: &TaskContext, position: Option<usize>) -> Result<(), TaskError> {
        self.read = position.unwrap_or(0);
        Ok(())
    }

    async fn next(&mut self) -> Result<Option<Vec<&'static str>>, TaskError> {
        if let Some((line, paused)) = &self.pause
            && *line == self.read
        {
            paused.notify_one();
            std::future::pending::<()>().await;
        }
        let Some(line) = TEXT.get(self.read) else { return Ok(None) };
        self.read += 1;
        Ok(Some(vec![line]))
    }

    fn position(&self) -> usize {
        self.read
    }
}

/// Counts the words that are routed to its task, and emits the totals when input ends.
#[derive(Default)]
struct Count(HashMap<String, u64>);

#[async_trait]
impl Operator for Count {
    type In = String;
    type Out = (String, u64);

    async fn open(&mut self, context: &TaskContext, saved: &Saved) -> Result<(), TaskError> {
        // The last run may have had another parallelism, so each task picks the words it now owns.
        let totals = saved.all::<HashMap<String, u64>>()?.into_iter().flatten();
        self.0 = totals.filter(|(word, _)| context.owns(word)).collect();
        Ok(())
    }

    async fn process(&mut self, words: Vec<String>) -> Result<Vec<Self::Out>, TaskError> {
        words.into_iter().for_each(|word| *self.0.entry(word).or_default() += 1);
        Ok(Vec::new())
    }

    fn save(&mut self, snapshot: &mut Snapshot) -> Result<(), TaskError> {
        Ok(snapshot.put(&self.0)?)
    }

    async fn finish(&mut self) -> Result<Vec<Self::Out>, TaskError> {
        Ok(self.0.drain().collect())
    }
}

/// Publishes text files in a folder. A writer seals a `.draft`, and the commit renames it.
struct Report(PathBuf);

#[async_trait]
impl Sink for Report {
    type Writer = ReportWriter;

    async fn writer(
        &mut self,
        context: &TaskContext,
        _: &Saved,
    ) -> Result<ReportWriter, TaskError> {
        Ok(ReportWriter { context: context.clone(), folder: self.0.clone(), text: String::new() })
    }

    async fn commit(&mut self, _epoch: u64, drafts: Vec<PathBuf>) -> Result<(), TaskError> {
        for draft in drafts {
            // A commit is repeated after a crash, so the file may be published already.
            let published = draft.with_extension("txt");
            if !published.try_exists()? {
                fs::rename(draft, published)?;
            }
        }
        Ok(File::open(&self.0)?.sync_all()?)
    }
}

struct ReportWriter {
    context: TaskContext,
    folder: PathBuf,
    text: String,
}

#[async_trait]
impl SinkWriter for ReportWriter {
    type In = (String, u64);
    type Sealed = PathBuf;

    async fn write(&mut self, totals: Vec<(String, u64)>) -> Result<(), TaskError> {
        self.text.extend(totals.iter().map(|(word, total)| format!("{total:>3} {word}\n")));
        Ok(())
    }

    async fn seal(&mut self, snapshot: &mut Snapshot) -> Result<Vec<PathBuf>, TaskError> {
        if self.text.is_empty() {
            return Ok(Vec::new());
        }
        let draft =
            self.folder.join(format!("{}-{}.draft", snapshot.epoch(), self.context.index()));
        let (folder, text) = (self.folder.clone(), std::mem::take(&mut self.text));
        let write = move || -> io::Result<PathBuf> {
            let mut file = File::create(&draft)?;
            file.write_all(text.as_bytes())?;
            file.sync_all()?;
            File::open(folder)?.sync_all()?;
            Ok(draft)
        };
        Ok(vec![self.context.blocking(write).await??])
    }
}

fn word_count(state: &Path, report: &Path, lines: Lines, tasks: usize) -> Job {
    let job = Job::builder(state).build();
    job.source("lines", lines)
        .flat_map(|line| line.split_whitespace().map(str::to_owned))
        .route("by-word", Router::hash(String::clone), tasks)
        .apply("count", Count::default)
        .sink("report", Report(report.to_owned()));
    job
}

async fn wait_and_tell(handle: JobHandle, tasks: usize) -> Result<(), blobflow::runtime::JobError> {
    let words = handle.metrics().counter("count.records");
    let outcome = handle.wait().await?;
    println!("{outcome:?} after {} words on {tasks} tasks", words.get());
    Ok(())
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let (state, report) = (tempfile::tempdir()?, tempfile::tempdir()?);
    let (state, report) = (state.path(), report.path());

    let paused = Arc::new(Notify::new());
    let first_half = Lines { read: 0, pause: Some((TEXT.len() / 2, paused.clone())) };
    let handle = word_count(state, report, first_half, 2).start().await?;
    tokio::select! {
        () = paused.notified() => handle.stop(),
        () = handle.ended() => {}
    }
    wait_and_tell(handle, 2).await?;

    let handle = word_count(state, report, Lines { read: 0, pause: None }, 3).start().await?;
    wait_and_tell(handle, 3).await?;

    let mut totals = Vec::new();
    for entry in fs::read_dir(report)? {
        let path = entry?.path();
        if path.extension() == Some("txt".as_ref()) {
            totals.extend(fs::read_to_string(path)?.lines().map(str::to_owned));
        }
    }
    totals.sort_by(|a, b| b.cmp(a));
    println!("{}", totals.join("\n"));
    Ok(())
}
