//! The output formats, and the names of the files in an output folder.

/// Where the index files lie if they would get in a loader's way. Hugging Face `datasets` and
/// pyarrow both pass over a folder with such a name.
pub const INDEX_FOLDER: &str = "__index__";
/// The index of an export of plain files, in which users take each visible entry for a sample's file.
pub(crate) const HIDDEN_INDEX: &str = ".blobflow-index";
pub(crate) const SKIPPED_FOLDER: &str = "__skipped__";
/// The Ray driver leaves such a file, by which its workers see that they share the folder.
const DRIVER_MARKER: &str = ".blobflow-driver-";
/// The file in which a download records its rules.
pub const RULES: &str = ".blobflow-rules.json";
/// The samples in each tar.
pub(crate) const SIZES: &str = "sizes.json";
/// The dataset card beside tars.
pub(crate) const CARD: &str = "README.md";
pub(crate) const METADATA: &str = "metadata.jsonl";
/// The folder with the pieces of a flat folder's `metadata.jsonl`.
pub(crate) const PIECES: &str = ".blobflow-metadata";

/// How a [`ShardSink`](crate::ShardSink) stores samples.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum OutputFormat {
    /// Tar files named `shard-000000.tar` and so on.
    #[default]
    WebDataset,
    /// Files named `shard-000000.parquet` and so on, with each BLOB's bytes in a column.
    Parquet,
    /// Plain files in one folder. A `metadata.jsonl` is added when the input ends.
    Files,
    /// Plain files in folders named `shard-000000` and so on, each with its `metadata.jsonl`.
    Folders,
}

/// Names the files of one process's output.
#[derive(Clone, Debug, Default)]
pub struct Layout {
    pub format: OutputFormat,
    /// This process's index and the number of processes, if several share the folder.
    pub share: Option<(usize, usize)>,
    /// Whether those processes split the rows by host. Their names say so, so that one which
    /// splits them another way finds files that are not its siblings'.
    pub is_by_host: bool,
    /// Whether the index lists every row, or only those that were skipped.
    pub lists_every_row: bool,
}

impl Layout {
    /// Processes cannot share one `metadata.jsonl`, so each gets folders of its own.
    pub(crate) fn format(&self) -> OutputFormat {
        match (self.format, self.share) {
            (OutputFormat::Files, Some(_)) => OutputFormat::Folders,
            (format, _) => format,
        }
    }

    /// The part of each name that tells this process's files from the others', such as `3of16-`.
    pub fn tag(&self) -> String {
        let tag = |(index, count)| format!("{index}{}-", self.of(count));
        self.share.map(tag).unwrap_or_default()
    }

    /// The end of the tag, which all the processes have in common.
    fn of(&self, count: usize) -> String {
        format!("of{count}{}", if self.is_by_host { "h" } else { "" })
    }

    pub(crate) fn stem(&self, number: u64) -> String {
        format!("shard-{}{number:06}", self.tag())
    }

    /// The stem for an index whose rows were all skipped, and which so belongs to no shard.
    pub(crate) fn stem_without_shard(&self, epoch: u64, nth: usize) -> String {
        format!("skipped-{}{epoch:06}-{nth}", self.tag())
    }

    /// The file or folder that holds a shard's samples.
    pub(crate) fn shard(&self, number: u64) -> String {
        match self.format() {
            OutputFormat::WebDataset => self.stem(number) + ".tar",
            OutputFormat::Parquet => self.stem(number) + ".parquet",
            OutputFormat::Files => ".".to_owned(),
            OutputFormat::Folders => self.stem(number),
        }
    }

    /// The file that is written last of a shard's samples. If it exists, the shard is published.
    pub(crate) fn last_file(&self, number: u64) -> String {
        match self.format() {
            OutputFormat::WebDataset | OutputFormat::Parquet => self.shard(number),
            OutputFormat::Files => format!("{PIECES}/{number:06}.jsonl"),
            OutputFormat::Folders => format!("{}/{METADATA}", self.shard(number)),
        }
    }

    pub fn index_folder(&self) -> &'static str {
        match (self.lists_every_row, self.format) {
            (false, _) => SKIPPED_FOLDER,
            (true, OutputFormat::WebDataset) => "",
            (true, _) => INDEX_FOLDER,
        }
    }

    pub(crate) fn index(&self, stem: &str) -> String {
        self.in_index_folder(&format!("{stem}.parquet"))
    }

    /// The index of a shard's samples. An export lists its skipped rows apart from them.
    pub(crate) fn sample_index(&self, stem: &str) -> String {
        match self.format() {
            _ if self.lists_every_row => self.index(stem),
            OutputFormat::Files => format!("{HIDDEN_INDEX}/{stem}.parquet"),
            _ => format!("{INDEX_FOLDER}/{stem}.parquet"),
        }
    }

    pub fn in_index_folder(&self, name: &str) -> String {
        format!("{}/{name}", self.index_folder()).trim_start_matches('/').to_owned()
    }

    /// Whether a name in the index folder is that of one of this process's index files.
    pub fn is_own_index(&self, name: &str) -> bool {
        let rest = name.strip_prefix("shard-").or(name.strip_prefix("skipped-"));
        let numbers = rest.and_then(|it| it.strip_prefix(&self.tag())?.strip_suffix(".parquet"));
        numbers.is_some_and(|it| it.bytes().all(|byte| byte.is_ascii_digit() || byte == b'-'))
    }

    /// The number in the name of an index file, if it is that of one of this process's shards.
    pub fn own_shard_number(&self, index: &str) -> Option<u64> {
        let rest = index.strip_prefix("shard-")?.strip_prefix(&self.tag())?;
        rest.strip_suffix(".parquet")?.parse().ok()
    }

    /// Whether a new job may find this name in its folder.
    pub(crate) fn tolerates(&self, name: &str) -> bool {
        let is_siblings = |(_, count)| {
            let tag = name.split('-').find_map(|part| part.strip_suffix(&self.of(count)));
            [INDEX_FOLDER, SIZES, CARD].contains(&name)
                || tag.is_some_and(|index| index.parse::<usize>().is_ok())
        };
        // The root of a new file system has `lost+found`, and still counts as empty.
        name == "lost+found"
            || name.starts_with(DRIVER_MARKER)
            || name.starts_with(RULES)
            || name == crate::takedowns::FOLDER
            || self.share.is_some_and(is_siblings)
    }
}
