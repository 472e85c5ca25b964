//! [`Files`], the source that streams list files as Arrow batches.

use std::collections::VecDeque;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use arrow_array::RecordBatch;
use arrow_schema::{Schema, SchemaRef};
use async_trait::async_trait;
use blobflow_fetch::{FetchSettings, Fetcher, InputPlaces, Record};
use blobflow_runtime::{Cancelled, Counter, Source, TaskContext, TaskError};
use blobflow_storage::Storage;
use futures::future::BoxFuture;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::reader::{Reader, Step};
use super::schema::Prepared;
use crate::ListError;
use crate::choosing::{Choice, ExistingValues, HostShard, ListSettings};
use crate::filter::RowFilter;
use crate::finding::pipe_name;
use crate::formats::{Format, List, Shard};
use crate::names::same_name;
use crate::taken::{Dataset, FilesPosition, SharedPosition, Taker, Taking};

/// Streams lists as Arrow batches of at most 1,024 rows, all with one schema.
///
/// Text formats give nullable string columns, JSON also lists and maps of strings, and Parquet
/// keeps its types. A folder such as `lang=en` gives a string column too. A resumed job reads new
/// files and appended lines, and refuses a file that has changed in any other way.
///
/// Rows from [tars](Format::WebDataset) and [files](Format::Files) have a further column with their
/// bodies, which whatever fetches takes in place of the URLs. For an `Ingest` or a `Download`, so
/// have those of Parquet that holds bodies.
///
/// | Counter | Holds |
/// |---|---|
/// | `NODE.bytes_total` | The size of the files as stored. A pipe adds nothing |
/// | `NODE.bytes_read` | How much of that lies behind, earlier runs included |
/// | `NODE.bytes_skipped` | How much of that earlier runs had read |
/// | `NODE.rows` | Rows sent by this run |
/// | `NODE.bad_records` | Records set aside by this run |
/// | `NODE.left_out.REASON` | Rows that this run left out, for `where`, `distinct`, `existing` or `taken` |
/// | `NODE.skipped_lists` | Lists that this run left out whole, because the dataset had taken them |
///
/// ```
/// use blobflow_lists::Files;
///
/// let lists = Files::new("lists/*.parquet").and("extra.csv.gz").require("url").shard(0, 4);
/// ```
pub struct Files {
    pub(crate) settings: ListSettings,
    taking: Taking,
    /// The columns that are read, which may be more than those emitted.
    schema: Option<SchemaRef>,
    /// Pipes that [`Files::schema`] has begun to read.
    pipes: VecDeque<List>,
    has_types: bool,
    /// `None` until it has been opened.
    position: Option<SharedPosition>,
    run: Option<Run>,
}

type Stepped = Result<(Box<Reader>, Result<Step, ListError>), Cancelled>;

struct Run {
    context: TaskContext,
    position: SharedPosition,
    /// The reader's next step. It is stored here so that no rows are lost if the future of `next`
    /// is dropped. It starts when first polled.
    step: Option<BoxFuture<'static, Stepped>>,
    rows: Counter,
    taker: Option<Arc<Taker>>,
    /// Whether it is waiting for new files, and has sent no row since.
    is_idle: bool,
    _stop_reading: DropGuard,
}

impl Files {
    /// Reads a file, a folder and its subfolders, a glob, or `-` for standard input. All but the
    /// last may be in a bucket, as `s3://bucket/lists/*.csv` is, and a file may be at an HTTP URL.
    pub fn new(input: impl Into<PathBuf>) -> Self {
        Self::with(ListSettings::default(), Taking::default()).and(input)
    }

    fn with(settings: ListSettings, taking: Taking) -> Self {
        let (schema, pipes, has_types, position, run) = Default::default();
        Self { settings, taking, schema, pipes, has_types, position, run }
    }

    fn check(&self) -> Result<(), ListError> {
        self.settings.check()?;
        if self.settings.skips_taken && self.taking.dataset.is_none() {
            let problem = "`Files::skip_taken` needs an `Ingest` or a `Download`".to_owned();
            return Err(ListError::Setting { problem });
        }
        Ok(())
    }

    /// Reads another input too. A file that several inputs name is read once.
    #[must_use]
    pub fn and(mut self, input: impl Into<PathBuf>) -> Self {
        self.settings.inputs.paths.push(input.into());
        self
    }

    /// Names the columns of files without a header. For JSON, names keys that the sample may miss.
    #[must_use]
    pub fn columns(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.settings.syntax.columns = names.into_iter().map(Into::into).collect();
        self
    }

    /// Requires a column. Its name matches in any letter case or padding, and batches spell it as
    /// given here. The header is the first row that has the required columns, or `url` if none are
    /// required.
    ///
    /// If the lists have no column of this name, it may say how to make a column of URLs:
    ///
    /// | Text | Column | Holds |
    /// |---|---|---|
    /// | `image.url` | `image_url` | What lies under these keys, and a list if a list is on the way |
    /// | `media[]` | `media_list` | A list of the URLs in a cell that has several |
    /// | `https://host/{id}.jpg` | `url` | The text, with each cell escaped |
    /// | `NAME=` and one of those | `NAME` | The same |
    #[must_use]
    pub fn require(mut self, column: impl Into<String>) -> Self {
        let column = column.into();
        if !self.settings.syntax.required.contains(&column) {
            self.settings.syntax.required.push(column);
        }
        self
    }

    /// Appends malformed records to a JSON Lines file, each once, instead of failing.
    #[must_use]
    pub fn bad_records(mut self, path: impl Into<PathBuf>) -> Self {
        self.settings.inputs.bad_records = Some(path.into());
        self
    }

    /// Reads every input in this format, whatever its name.
    #[must_use]
    pub fn format(mut self, format: Format) -> Self {
        self.settings.syntax.format = Some(format);
        self
    }

    /// Whether double quotes enclose cells in TSV, as they do in CSV. By default they do in a
    /// record that is quoted as pandas and Excel write it, and are text in any other.
    #[must_use]
    pub fn tsv_quotes(mut self, enclose: bool) -> Self {
        self.settings.syntax.tsv_quotes = Some(enclose);
        self
    }

    /// Sets the character that escapes a quote, or itself, inside a quoted cell. Spark writes `\`.
    /// Setting it also turns on quoting for TSV.
    #[must_use]
    pub fn escape(mut self, escape: char) -> Self {
        self.settings.syntax.escape = Some(escape);
        self
    }

    /// Declares the columns that the rows are headed for, such as those of an existing table.
    ///
    /// A row with a value that its column there cannot hold exactly is a bad record. A column in
    /// folder names that `target` lacks is refused. Batches keep the lists' own types.
    ///
    /// ```
    /// use std::sync::Arc;
    /// use arrow_schema::{DataType, Field, Schema};
    /// use blobflow_lists::Files;
    ///
    /// let target = Schema::new(vec![Field::new("id", DataType::Int64, false)]);
    /// let lists = Files::new("urls.csv").fit_to(Arc::new(target)).bad_records("bad.jsonl");
    /// ```
    #[must_use]
    pub fn fit_to(mut self, target: SchemaRef) -> Self {
        (self.settings.target, self.settings.syntax.has_target) = (Some(target), true);
        // The schema depends on the target, but a pipe's header cannot be read again.
        if self.pipes.is_empty() {
            self.schema = None;
        }
        self
    }

    /// Emits only these columns, in this order, and after them any other [required](Self::require)
    /// ones. Parquet reads no column that the settings do not name.
    ///
    /// ```
    /// use blobflow_lists::Files;
    ///
    /// let lists = Files::new("laion/*.parquet").select(["url", "text"]);
    /// let lists = lists.filter("similarity >= 0.3".parse()?).distinct("url").limit(1000);
    /// # Ok::<(), blobflow_lists::FilterError>(())
    /// ```
    #[must_use]
    pub fn select(mut self, columns: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.settings.choice.select = columns.into_iter().map(Into::into).collect();
        self
    }

    /// Keeps only the rows that match. The filter may read columns that are not selected.
    #[must_use]
    pub fn filter(mut self, filter: RowFilter) -> Self {
        self.settings.choice.filter = Some(filter);
        self
    }

    /// Keeps the first matching row of each value in this column, and every row with NULL there.
    ///
    /// [Shards](Self::shard) then split the input by this value. A resumed job reads the finished
    /// lists again for their values, so they must stay.
    #[must_use]
    pub fn distinct(mut self, column: impl Into<String>) -> Self {
        self.settings.choice.distinct = Some(column.into());
        self
    }

    /// Leaves out the rows whose value in this column the destination held when the job began.
    ///
    /// `Ingest` looks in its table. Other pipelines must call [`existing`](Self::existing).
    #[must_use]
    pub fn skip_existing(mut self, column: impl Into<String>) -> Self {
        self.settings.choice.skip_existing = Some(column.into());
        self
    }

    /// Whether [`skip_existing`](Self::skip_existing) is set.
    #[doc(hidden)]
    pub fn skips_existing(&self) -> bool {
        self.settings.choice.skip_existing.is_some()
    }

    /// Where [`skip_existing`](Self::skip_existing) finds the destination's values. Without that
    /// setting they are never read.
    #[must_use]
    pub fn existing(mut self, values: impl ExistingValues) -> Self {
        self.settings.choice.existing = Some(Arc::new(values));
        self
    }

    /// Ends after this many rows, counted over all runs of the job. It is the total of all shards.
    /// A job that resumes with a higher limit, or none, goes on with the next row.
    ///
    /// With a pipe or `follow`, the limit is split evenly over the shards, so a shard with too few
    /// rows leaves the total short.
    #[must_use]
    pub fn limit(mut self, rows: u64) -> Self {
        self.settings.choice.limit = Some(rows);
        self
    }

    /// The memory for the values of [`distinct`](Self::distinct) and
    /// [`skip_existing`](Self::skip_existing) together (64 MiB). More go to the spill directory.
    #[must_use]
    pub fn memory(mut self, bytes: u64) -> Self {
        self.settings.choice.memory = bytes;
        self
    }

    /// Never ends, and looks for new files at this interval.
    ///
    /// A file is read once it has been left alone for one interval. If it ends in the middle of a
    /// line, it waits for eight, and for as long as a process has it open for writing.
    ///
    /// A checkpoint holds a path and about 50 bytes for each list that is still there, and for the
    /// last 10,000 that were removed.
    #[must_use]
    pub fn follow(mut self, interval: Duration) -> Self {
        self.settings.inputs.follow = Some(interval);
        self
    }

    /// Takes only share `index`, from 0, of `count` even shares of every file.
    #[must_use]
    pub fn shard(mut self, index: usize, count: usize) -> Self {
        self.settings.shard = Shard { index: index as u64, count: count as u64 };
        self.settings.host_shard = None;
        self
    }

    /// Takes only the rows of the hosts that belong to shard `index`, from 0, of `count`. Use it in
    /// place of [`shard`](Self::shard), so that limits for one host hold over all shards.
    ///
    /// A row's host is that of the first URL in `column`. Every shard reads the whole input.
    ///
    /// ```
    /// let lists = blobflow_lists::Files::new("lists/*.parquet").shard_by_host(0, 16, "url");
    /// ```
    #[must_use]
    pub fn shard_by_host(mut self, index: usize, count: usize, column: impl Into<String>) -> Self {
        let (shard, column) = (Shard { index: index as u64, count: count as u64 }, column.into());
        self.settings.shard = Shard::WHOLE;
        self.settings.host_shard = Some(HostShard { shard, column: column.clone() });
        self.require(column)
    }

    /// The endpoint and the credentials for inputs in a bucket.
    #[must_use]
    pub fn storage(mut self, storage: Storage) -> Self {
        self.settings.inputs.storage = storage;
        self
    }

    /// Reads the lists at HTTP URLs, with its headers, proxy and certificates. Links among
    /// [files](Format::Files) may lead into the folders that it allows.
    #[must_use]
    pub fn fetcher(mut self, fetcher: Fetcher) -> Self {
        self.settings.inputs.fetcher = Some(fetcher);
        self
    }

    /// A folder for the names of many [files](Format::Files), and for a list whose server gives no
    /// ranges. The default is the temp directory.
    #[must_use]
    pub fn spill_root(mut self, folder: impl Into<PathBuf>) -> Self {
        self.settings.inputs.spill_root = Some(folder.into());
        self
    }

    /// Fits it to a job that fetches as `fetch` says into the dataset in `output`, and lets that job
    /// read the bodies which the rows bring.
    #[doc(hidden)]
    pub fn feeding(
        mut self,
        fetch: &mut FetchSettings,
        record: &Record,
        output: &Path,
    ) -> Result<Self, ListError> {
        let ListSettings { inputs, syntax, .. } = &mut self.settings;
        let setting = |cause: &dyn fmt::Display| ListError::Setting { problem: cause.to_string() };
        syntax.filled = fetch.filled_columns(record).map_err(|cause| setting(&cause))?;
        syntax.fetched = fetch.required_urls().map(str::to_owned).collect();
        inputs.output = Some(output.to_owned());
        inputs.fetcher = inputs.fetcher.take().or(fetch.fetcher.clone());
        fetch.inputs = InputPlaces::new(inputs.places(), &inputs.storage);
        Ok(self)
    }

    /// Like [`Self::fit_to`], and samples' JSON then has the target's types.
    #[doc(hidden)]
    #[must_use]
    pub fn typed_like(mut self, target: SchemaRef) -> Self {
        self.settings.syntax.types = Some(target.clone());
        self.fit_to(target)
    }

    /// Leaves the required columns as the lists spell them.
    #[doc(hidden)]
    #[must_use]
    pub fn keep_spelling(mut self, keeps: bool) -> Self {
        self.settings.syntax.keeps_spelling = keeps;
        self
    }

    /// Records the lists in `dataset`, as `Ingest` and `Download` do.
    #[doc(hidden)]
    #[must_use]
    pub fn dataset(mut self, dataset: impl Dataset) -> Self {
        self.settings.target_adds_columns = dataset.adds_columns();
        self.taking.dataset = Some(Arc::new(dataset));
        self
    }

    /// Leaves out every list, and every start of one, that the table has taken before, whatever its
    /// path and whichever job took it. An `Ingest` records its lists either way, and a `Download`
    /// always skips.
    ///
    /// A list that another job has begun and not finished is an error.
    ///
    /// To recognise the start of a longer list, it reads that list. If that has gone, a shorter
    /// list that agrees with it for 16 lines and two thirds of its own length is refused, unless
    /// `skip_existing` is set.
    #[must_use]
    pub fn skip_taken(mut self, skip: bool) -> Self {
        self.settings.skips_taken = skip;
        self
    }

    /// The same input, for another job to go on with. Call it after the other settings.
    ///
    /// This source then ends at the first list that another job has begun and not finished. Once its
    /// own job has finished, run the successor as the job that [`next_job`](Self::next_job) names.
    #[doc(hidden)]
    pub fn successor(&mut self) -> Self {
        let successor = Self::with(self.settings.clone(), self.taking.clone());
        self.taking.has_successor = true;
        successor
    }

    /// The job that is to read this [`successor`](Self::successor), if any. It gives the job's name
    /// without a shard's suffix, and the folder of its state folder if that is not the table's own.
    #[doc(hidden)]
    pub fn next_job(&mut self) -> Option<(String, Option<PathBuf>)> {
        self.taking.handover().next_job.take()
    }

    /// False if an input is standard input or a pipe, which a job can read only once.
    pub fn can_resume(&self) -> bool {
        self.settings.inputs.pipes().next().is_none()
    }

    /// A second reader of the lists, with the rows of all shards, which claims none. `None` for a pipe or a followed
    /// folder, which cannot be read to its end beforehand.
    #[doc(hidden)]
    pub fn reread(&self) -> Option<Self> {
        let mut whole = self.settings.clone();
        (whole.shard, whole.host_shard, whole.target, whole.skips_taken) = Default::default();
        (self.can_resume() && whole.inputs.follow.is_none())
            .then(|| Self::with(whole, Taking::default()))
    }

    /// The same, if it takes only a share of the rows.
    #[doc(hidden)]
    pub fn all_shards(&self) -> Option<Self> {
        self.reread().filter(|_| self.settings.own_shard().count > 1)
    }

    /// Keeps this column too, if only some are [selected](Self::select).
    #[doc(hidden)]
    #[must_use]
    pub fn also_select(mut self, column: impl AsRef<str>) -> Self {
        let (select, column) = (&mut self.settings.choice.select, column.as_ref().trim());
        if !select.is_empty() && !select.iter().any(|name| same_name(name, column)) {
            select.push(column.to_owned());
        }
        self
    }

    /// Gives every row, whatever was to be left out.
    #[doc(hidden)]
    #[must_use]
    pub fn unchosen(mut self) -> Self {
        self.settings.choice = Choice { select: self.settings.choice.select, ..Choice::default() };
        self
    }

    /// Whether the [schema](Self::schema) has come from a format with types, and not from text alone.
    #[doc(hidden)]
    pub fn has_types(&self) -> bool {
        self.has_types
    }

    /// The schema of every batch, from the first 32 files. Call it after the other settings.
    ///
    /// This blocks: on a pipe until its header or JSON sample has arrived, and when following
    /// until there is a first list, unless [`columns`](Self::columns) names them. No row is lost.
    pub fn schema(&mut self) -> Result<SchemaRef, ListError> {
        self.check()?;
        loop {
            if let Some(schema) = &self.schema {
                let emitted = self.settings.emitted_columns(schema).into_iter();
                let fields: Vec<_> = emitted.map(|at| schema.field(at).clone()).collect();
                return Ok(Arc::new(Schema::new(fields)));
            }
            match Prepared::new(&self.settings, &self.taking)? {
                Some(Prepared { schema, pipes, has_types }) => {
                    (self.schema, self.pipes, self.has_types) = (Some(schema), pipes, has_types)
                }
                None => std::thread::sleep(self.settings.inputs.follow.unwrap_or_default()),
            }
        }
    }
}

impl Run {
    fn schedule(&mut self, mut reader: Box<Reader>, after: Option<Duration>) {
        let context = self.context.clone();
        self.step = Some(Box::pin(async move {
            if let Some(pause) = after {
                let paused = context.token().run_until_cancelled(tokio::time::sleep(pause)).await;
                paused.ok_or(Cancelled)?;
            }
            context
                .blocking(move || {
                    let step = reader.step();
                    (reader, step)
                })
                .await
        }));
    }
}

/// Reports an error as a cancellation if the task was cancelled, since that interrupts reads.
fn unless_cancelled<T>(
    result: Result<T, ListError>,
    context: &TaskContext,
) -> Result<T, TaskError> {
    match result {
        Err(_) if context.token().is_cancelled() => Err(Cancelled.into()),
        other => Ok(other?),
    }
}

#[async_trait]
impl Source for Files {
    type Item = RecordBatch;
    type Position = FilesPosition;

    async fn open(
        &mut self,
        context: &TaskContext,
        saved: Option<FilesPosition>,
    ) -> Result<(), TaskError> {
        self.run = None;
        self.check()?;
        let resumed = saved.map(|it| it.resume(&self.settings)).transpose()?.flatten();
        let is_resumed = resumed.is_some();
        let position = resumed.unwrap_or_else(|| FilesPosition::new(&self.settings));
        self.settings.omits_folder_columns = !position.has_folder_columns;
        let position = SharedPosition::new(position);
        let is_restart = self.position.replace(position.clone()).is_some();
        let pipes = std::mem::take(&mut self.pipes);
        let prepared =
            self.schema.clone().map(|schema| Prepared { schema, pipes, has_types: self.has_types });
        let stop = context.token().child_token();
        let mut run = Run {
            context: context.clone(),
            position: position.clone(),
            step: None,
            rows: context.counter("rows"),
            taker: None,
            is_idle: false,
            _stop_reading: stop.clone().drop_guard(),
        };
        let settings = ListSettings { stop, ..self.settings.clone() };
        let (taking, task) = (self.taking.clone(), context.clone());
        let start = move || {
            if let Some(pipe) = settings.inputs.pipes().find(|_| is_restart) {
                return Err(ListError::CannotResume { file: pipe_name(pipe) });
            }
            Reader::new(settings, taking, position, is_resumed, prepared, &task)
        };
        let reader = unless_cancelled(context.blocking(start).await?, context)?;
        run.taker = reader.taker.clone();
        run.schedule(Box::new(reader), None);
        self.run = Some(run);
        Ok(())
    }

    async fn next(&mut self) -> Result<Option<Vec<RecordBatch>>, TaskError> {
        loop {
            let closed = || ListError::Setting { problem: "the source is not open".to_owned() };
            let run = self.run.as_mut().ok_or_else(closed)?;
            let stepped = run.step.as_mut().ok_or_else(closed)?.await;
            run.step = None;
            let (reader, step) = stepped?;
            let step = unless_cancelled(step, &run.context)?;
            run.schedule(reader, if let Step::Idle(pause) = step { Some(pause) } else { None });
            match step {
                Step::Rows(batch, advance) => {
                    run.is_idle = false;
                    run.position.advance(advance);
                    if batch.num_rows() > 0 {
                        run.rows.add(batch.num_rows() as u64);
                        return Ok(Some(vec![batch]));
                    }
                }
                Step::Schema(schema) => self.schema = Some(schema),
                Step::Idle(_) => run.is_idle = true,
                Step::Busy => {}
                Step::End => {
                    // A later run has new input, and compares it with the destination as it is then.
                    run.position.lock().choice.existing_version = None;
                    return Ok(None);
                }
            }
        }
    }

    fn resumes_when_dropped(&self) -> bool {
        true
    }

    fn position(&self) -> FilesPosition {
        self.position
            .as_ref()
            .map_or_else(|| FilesPosition::new(&self.settings), |it| it.lock().clone())
    }

    async fn committed(&mut self, position: FilesPosition) -> Result<(), TaskError> {
        let Some(Run { taker: Some(taker), context, is_idle, .. }) = &self.run else {
            return Ok(());
        };
        // The last call comes after the task has ended, and so cannot use its token.
        let (taker, is_at_rest) = (taker.clone(), *is_idle || context.token().is_cancelled());
        let stop = CancellationToken::new();
        let _stop_writing = stop.clone().drop_guard();
        let record = move || taker.committed(&position, is_at_rest, &stop);
        if let Err(error) = tokio::task::spawn_blocking(record).await? {
            tracing::warn!(
                "the rows are committed, and the next run will record their lists: {error}"
            );
        }
        Ok(())
    }
}

impl fmt::Debug for Files {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Files").field("settings", &self.settings).finish_non_exhaustive()
    }
}
