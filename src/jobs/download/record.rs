//! What a shard folder remembers of its downloads, in a JSON file of options.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::io::{self, Write};
use std::path::Path;

use blobflow_blob::SOURCE_OPTION;
use blobflow_fetch::{Detail, FetchSettings, Guards, Record};
use blobflow_runtime::TaskError;
use blobflow_shards::error::until_settled;
use blobflow_shards::format::layout::RULES;
use blobflow_shards::sample::naming::SampleSettings;
use blobflow_shards::{ExportError, OutputFormat, ShardSettings, ShardSink, takedowns};
use blobflow_storage::Folder;

const PREFIX: &str = "blobflow.sample.";
/// The option that tells damage from an edit, whose author removes it.
const CHECKSUM: &str = "blobflow.checksum";
const FORMATS: [(&str, OutputFormat); 4] = [
    ("webdataset", OutputFormat::WebDataset),
    ("parquet", OutputFormat::Parquet),
    ("files", OutputFormat::Files),
    ("folders", OutputFormat::Folders),
];
const DETAILS: [(&str, Detail); 3] = [
    ("content-type", Detail::ContentType),
    ("sha256", Detail::Sha256),
    ("final-url", Detail::FinalUrl),
];

pub(super) type Options = BTreeMap<String, String>;

/// The file. All methods block.
#[derive(Clone)]
pub(super) struct RecordFile(Folder);

impl RecordFile {
    pub(super) fn of(sink: &ShardSink) -> Self {
        // A draft with the sink's prefix would count as rows.
        Self(sink.folder().with_draft_prefix(format!("{RULES}-")))
    }

    pub(super) fn folder(&self) -> &Path {
        self.0.root()
    }

    pub(super) fn read(&self) -> Result<Record, ExportError> {
        let holds_rows = |name: &String| match name.strip_prefix(".blobflow-") {
            Some(hidden) => hidden.contains("draft-"),
            None => name != "lost+found",
        };
        Ok(Record { options: self.options()?, has_rows: self.0.list("")?.iter().any(holds_rows) })
    }

    /// Has `guards` obey the folder's takedowns as they are now.
    pub(super) fn follow_takedowns(&self, guards: &Guards) -> Result<(), ExportError> {
        let newer = takedowns::newer(&self.0, &guards.known_takedowns())?;
        newer.into_iter().for_each(|newer| guards.obey(newer));
        Ok(())
    }

    fn options(&self) -> Result<Options, ExportError> {
        // In one request, because another process may replace the file between two.
        let Some(json) = self.0.read_if_present(RULES)? else { return Ok(BTreeMap::new()) };
        let damaged = |why: &dyn Display| {
            ExportError::Refused(format!(
                "{} is damaged ({why}); restore it, or put `{{}}` in it and give all the folder's settings again",
                self.0.root().join(RULES).display()
            ))
        };
        let mut options: BTreeMap<_, _> =
            serde_json::from_slice(&json).map_err(|it| damaged(&it))?;
        match options.remove(CHECKSUM) {
            Some(stored) if stored != checksum(&options) => Err(damaged(&format!(
                "its checksum is wrong; after an edit, delete the line {CHECKSUM:?}"
            ))),
            _ => Ok(options),
        }
    }

    /// Reads the options again, since the processes of a sharded download share them. `change` is
    /// called anew if one of them replaces the file meanwhile.
    pub(super) fn update(
        &self,
        change: impl Fn(Options) -> Result<Options, TaskError>,
    ) -> Result<(), TaskError> {
        let write = |folder: &Folder, mut options: BTreeMap<_, _>| {
            options.insert(CHECKSUM.to_owned(), checksum(&options));
            let mut file = folder.create(RULES)?;
            let written =
                serde_json::to_writer_pretty(&mut file, &options).map_err(io::Error::from);
            written
                .and_then(|()| writeln!(file))
                .map_err(ExportError::output(&self.0.root().join(RULES)))?;
            Ok::<_, ExportError>(file.finish()?)
        };
        until_settled(|| {
            let unchanged = self.0.if_unchanged(RULES).map_err(ExportError::from)?;
            let old = self.options()?;
            let new = change(old.clone())?;
            if new == old { Ok(()) } else { Ok(write(&unchanged, new)?) }
        })
    }
}

fn checksum(options: &Options) -> String {
    format!("{:08x}", crc32fast::hash(serde_json::json!(options).to_string().as_bytes()))
}

/// What shapes the samples, as options. An empty value stands for none.
pub(super) fn sample_options(
    fetch: &FetchSettings,
    samples: &SampleSettings,
    shards: &ShardSettings,
) -> Options {
    let format = FORMATS.iter().find(|it| it.1 == shards.layout.format).map(|it| it.0.to_owned());
    let details = DETAILS.iter().filter(|it| fetch.details.contains(&it.1)).map(|it| it.0);
    // A column's first extension counts, and its own comes before the folder's.
    let mut extensions = BTreeMap::new();
    for (blob, extension) in &samples.column_extensions {
        extensions.entry(blob.to_lowercase()).or_insert(extension);
    }
    let extensions = extensions.iter().map(|(blob, extension)| format!("{blob}.{extension}"));
    let all = [
        ("format", format),
        ("blob-columns", Some(fetch.pairs().map(|it| it.1).collect::<Vec<_>>().join("\n"))),
        ("key", samples.key.as_ref().map(|name| name.trim().to_lowercase())),
        ("caption", samples.caption.as_ref().map(|name| name.trim().to_lowercase())),
        ("extension", samples.extension.as_ref().map(|it| it.trim_start_matches('.').to_owned())),
        ("column-extensions", Some(extensions.collect::<Vec<_>>().join("\n"))),
        ("every-blob", samples.needs_every_blob.then(|| "true".to_owned())),
        ("details", Some(details.collect::<Vec<_>>().join(","))),
        ("shard-samples", shards.most_samples.map(|count| count.to_string())),
        ("shard-size", shards.most_bytes.map(|bytes| bytes.to_string())),
    ];
    all.into_iter()
        .map(|(name, value)| (format!("{PREFIX}{name}"), value.unwrap_or_default()))
        .collect()
}

/// Gives a download the settings of the folder's samples, wherever it has none itself.
pub(super) fn inherit(
    record: &Record,
    fetch: &mut FetchSettings,
    samples: &mut SampleSettings,
    shards: &mut ShardSettings,
) {
    let recorded = |name: &str| {
        let value = record.options.get(&format!("{PREFIX}{name}"));
        value.filter(|value| record.has_rows && !value.is_empty()).cloned()
    };
    let format = FORMATS.iter().find(|it| recorded("format").as_deref() == Some(it.0));
    if let Some(&(_, format)) = format
        && (!shards.has_format
            || (shards.layout.format, format) == (OutputFormat::Files, OutputFormat::Folders))
    {
        shards.layout.format = format;
    }
    shards.most_samples = shards.most_samples.or_else(|| recorded("shard-samples")?.parse().ok());
    shards.most_bytes = shards.most_bytes.or_else(|| recorded("shard-size")?.parse().ok());
    // The order of the columns is part of the samples' shape.
    let blobs = recorded("blob-columns").filter(|_| fetch.pairs().next().is_none());
    for blob in blobs.iter().flat_map(|all| all.lines()) {
        fetch.add_column(record.of_column(SOURCE_OPTION, blob).unwrap_or(blob), blob, false);
    }
    for (name, own) in [
        ("key", &mut samples.key),
        ("caption", &mut samples.caption),
        ("extension", &mut samples.extension),
    ] {
        *own = own.take().or_else(|| recorded(name));
    }
    for line in recorded("column-extensions").unwrap_or_default().lines() {
        let pair = line.rsplit_once('.').map(|(blob, it)| (blob.to_owned(), it.to_owned()));
        samples.column_extensions.extend(pair);
    }
    samples.needs_every_blob |= recorded("every-blob").is_some();
    let details = recorded("details").unwrap_or_default();
    fetch.details.extend(DETAILS.iter().filter(|it| details.contains(it.0)).map(|it| it.1));
}

/// Refuses samples of another shape than those in the folder. Only the size of shards may change.
pub(super) fn check(record: &Record, options: &Options, folder: &Path) -> Result<(), ExportError> {
    let shown =
        |value: &str| if value.is_empty() { "none".to_owned() } else { format!("{value:?}") };
    for (key, value) in
        options.iter().filter(|(key, _)| record.has_rows && !key.contains(".shard-"))
    {
        if let Some(recorded) = record.options.get(key).filter(|recorded| *recorded != value) {
            return Err(ExportError::Refused(format!(
                "{} began with other settings: its {} is {}, and this run has {}; leave that out, or use a new folder",
                folder.display(),
                key.trim_start_matches(PREFIX),
                shown(recorded),
                shown(value),
            )));
        }
    }
    Ok(())
}

/// Whether a stopped download can go on with other settings. The rows in its checkpoint have their keys.
pub(super) fn may_start_over(record: &Record, options: &Options) -> bool {
    let key = format!("{PREFIX}key");
    !record.has_rows && record.options.get(&key) == options.get(&key)
}
