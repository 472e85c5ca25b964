//! What a command prints when its job has ended.

use std::time::Instant;

use blobflow::Summary;
use blobflow::export::OutputFormat;
use blobflow::fetch::Fetcher;
use blobflow::runtime::Outcome;
use serde_json::Value;

use super::Exit;
use super::run::Ended;
use super::terminal::Terminal;

/// The summary as text and as JSON. A command adds what only it knows to both.
pub(super) struct Report {
    pub summary: Summary,
    pub text: String,
    pub json: Value,
    /// The last line, if the job was interrupted.
    pub go_on: &'static str,
    is_interrupted: bool,
}

impl Report {
    /// `name` is the dataset's, and `kind` is its key in JSON.
    pub(super) fn new(ended: &Ended, kind: &str, name: String, started: Instant) -> Self {
        let (summary, seconds) =
            (Summary::of(&ended.metrics), started.elapsed().as_millis() as f64 / 1e3);
        let outcome = match ended.result {
            Ok(Outcome::Finished) => "finished",
            Ok(Outcome::Stopped) => "stopped",
            Ok(_) => "cancelled",
            Err(_) => "failed",
        };
        let text = format!("{name}: {outcome} after {seconds:.1} s\n{summary}");
        let mut json = serde_json::json!(summary);
        json["outcome"] = outcome.into();
        json["error"] = ended.result.as_ref().err().map(ToString::to_string).into();
        json["seconds"] = seconds.into();
        json[kind] = name.into();
        let is_interrupted = matches!(ended.result, Ok(Outcome::Stopped | Outcome::Cancelled));
        Self { summary, text, json, go_on: "Run the same command to go on.", is_interrupted }
    }

    pub(super) fn format(mut self, format: OutputFormat) -> Self {
        let name = match format {
            OutputFormat::WebDataset => "webdataset",
            OutputFormat::Parquet => "parquet",
            _ => "files",
        };
        self.text += &format!("\nformat    {name}");
        self.json["format"] = name.into();
        self
    }

    pub(super) fn hosts_of(mut self, fetcher: &Fetcher) -> Self {
        let hosts = fetcher.top_failing_hosts(5);
        self.text += &failing_hosts(hosts.iter().map(|(host, failures)| (host, failures)));
        self.json["failing_hosts"] = hosts.into_iter().collect();
        self
    }

    pub(super) fn print(self, as_json: bool, terminal: &Terminal) -> Result<(), Exit> {
        match (as_json, self.is_interrupted) {
            (true, _) => terminal.result(self.json),
            (_, true) => terminal.result(format!("{}\n{}", self.text, self.go_on)),
            _ => terminal.result(self.text),
        }
    }
}

/// A new line for each host, the worst first.
pub(super) fn failing_hosts<'a>(hosts: impl IntoIterator<Item = (&'a String, &'a u64)>) -> String {
    let mut hosts: Vec<_> = hosts.into_iter().collect();
    hosts.sort_by_key(|(_, failures)| std::cmp::Reverse(**failures));
    let titles = ["failures"].into_iter().chain(std::iter::repeat(""));
    titles
        .zip(hosts)
        .map(|(title, (host, count))| format!("\n{title:10}{count} at {host}"))
        .collect()
}

pub(super) fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
