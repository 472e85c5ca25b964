//! What a command prints when its job has ended.

use std::time::Instant;

use blobflow::Summary;
use blobflow::export::OutputFormat;
use blobflow::fetch::{Fetcher, RepeatedBody};
use blobflow::runtime::{JobError, Metrics, Outcome};
use bytesize::ByteSize;
use serde_json::Value;

use super::limit::Limit;
use super::terminal::Terminal;
use crate::cli::Exit;

/// A job that ran, however it ended.
pub(crate) struct Ended {
    pub result: Result<Outcome, JobError>,
    pub metrics: Metrics,
    pub signal: Option<u8>,
    pub limit: Option<Limit>,
}

/// The summary as text and as JSON. A command adds what only it knows to both.
pub(crate) struct JobReport {
    pub summary: Summary,
    pub text: String,
    pub json: Value,
    /// The last line, if the job was interrupted.
    pub go_on: &'static str,
    ended: Ended,
}

impl JobReport {
    /// `name` is the dataset's, and `kind` is its key in JSON.
    pub(crate) fn new(ended: Ended, kind: &str, name: String, started: Instant) -> Self {
        let (summary, seconds) =
            (Summary::of(&ended.metrics), started.elapsed().as_millis() as f64 / 1e3);
        let outcome = match ended.result {
            Ok(Outcome::Finished) => "finished",
            Ok(Outcome::Stopped) => "stopped",
            Ok(_) => "cancelled",
            Err(_) => "failed",
        };
        // Beside the time, so that all other lines are the same from run to run.
        let limit = ended.limit.map(|it| format!(", limited by {}", it.in_words()));
        let limit = limit.unwrap_or_default();
        let text = format!("{name}: {outcome} after {seconds:.1} s{limit}\n{summary}");
        let mut json = serde_json::json!(summary);
        json["outcome"] = outcome.into();
        json["error"] = ended.result.as_ref().err().map(ToString::to_string).into();
        json["seconds"] = seconds.into();
        json["limited_by"] = serde_json::json!(ended.limit);
        json[kind] = name.into();
        Self { summary, text, json, go_on: "Run the same command to go on.", ended }
    }

    pub(crate) fn format(mut self, format: OutputFormat) -> Self {
        let name = match format {
            OutputFormat::WebDataset => "webdataset",
            OutputFormat::Parquet => "parquet",
            _ => "files",
        };
        self.text += &format!("\nformat    {name}");
        self.json["format"] = name.into();
        self
    }

    pub(crate) fn hosts_of(mut self, fetcher: &Fetcher) -> Self {
        let hosts = fetcher.top_failing_hosts(5);
        self.text += &failing_hosts(hosts.iter().map(|(host, failures)| (host, failures)));
        self.json["failing_hosts"] = hosts.into_iter().collect();
        let repeated = fetcher.most_repeated_body();
        if let Some(RepeatedBody { count, sha256, url, .. }) = &repeated {
            self.text += &format!("\nrepeated  {count} times {sha256}\n{:10}as from {url}", "");
            tracing::warn!(
                "one body came {count} times. If it is a placeholder, put its hash in the file of --deny-hosts"
            );
        }
        self.json["most_repeated"] = serde_json::json!(repeated);
        self
    }

    /// Prints it, and ends the command as the job ended.
    pub(crate) fn print(self, as_json: bool, terminal: &Terminal) -> Result<(), Exit> {
        terminal.result(match self.ended.result {
            _ if as_json => self.json.to_string(),
            Ok(Outcome::Stopped | Outcome::Cancelled) => format!("{}\n{}", self.text, self.go_on),
            _ => self.text,
        })?;
        match (self.ended.result, self.ended.signal) {
            (Ok(Outcome::Finished), _) => Ok(()),
            (Ok(_), Some(number)) => Err(Exit::Signal(number)),
            (Ok(_), None) => Err(Exit::failed("the job was interrupted; run it again to go on")),
            (Err(JobError::Task { cause, .. }), _) => Err(Exit::failed(cause)),
            (Err(error), _) => Err(Exit::failed(error)),
        }
    }
}

/// A new line for each host, the worst first.
pub(crate) fn failing_hosts<'a>(hosts: impl IntoIterator<Item = (&'a String, &'a u64)>) -> String {
    let mut hosts: Vec<_> = hosts.into_iter().collect();
    hosts.sort_by_key(|(_, failures)| std::cmp::Reverse(**failures));
    let titles = ["failures"].into_iter().chain(std::iter::repeat(""));
    titles
        .zip(hosts)
        .map(|(title, (host, count))| format!("\n{title:10}{count} at {host}"))
        .collect()
}

pub(crate) fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

pub(crate) fn removal(snapshots: u64, files: u64, bytes: u64) -> String {
    format!("{} and {} ({})", count(snapshots, "snapshot"), count(files, "file"), ByteSize(bytes))
}

/// The first of some values, one on each line.
pub(crate) fn listed(values: &[String]) -> String {
    const MOST_NAMED: usize = 20;
    let shown = |value: &String| value.replace(char::is_control, " ");
    let more = (values.len() > MOST_NAMED).then(|| "and more, which --json lists".to_owned());
    let lines = values.iter().take(MOST_NAMED).map(shown).chain(more);
    lines.map(|line| format!("\n            {line}")).collect()
}

/// A line about the values or keys that match no row, if there are any.
pub(crate) fn no_match(number: u64, noun: &str, values: &[String]) -> String {
    if number == 0 {
        String::new()
    } else {
        format!("\nno match  {}{}", count(number, noun), listed(values))
    }
}
