//! Joins what a job asks for with what its dataset remembers.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_schema::Schema;
use blobflow_blob::{BlobValue, HASH_OPTION, SOURCE_OPTION, SideColumn, TRANSFORM_OPTION};
use blobflow_columns::column::{self, ColumnError};
use blobflow_columns::url_source::{Recipe, UrlSource, is_column_of, position_of};
use blobflow_runtime::{BoxError, TaskContext, TaskError};
use futures::future::BoxFuture;

use super::attachment;
use super::column::FetchedColumn;
use super::facts::Detail;
use super::record::{Record, option};
use super::rules;
use super::rules::recorded;
use crate::base::{NullPolicy, PUBLIC_ONLY_RULE, SettingError};
use crate::queue::{
    Element, Fetcher, Guards, InputPlaces, ListKind, Location, QueueSettings, Session,
};
use crate::setting::{ADD_COLUMNS, FETCH};
use crate::transform::{ColumnTransform, Transform};

/// How many of a job's first values say whether its lists are public.
const JUDGED_VALUES: usize = 2048;
const NULL_ON_MISSING_RULE: &str = "null-on-missing";
const NULL_ON_FETCH_FAILURE_RULE: &str = "null-on-fetch-failure";

/// Why a job's settings and its dataset's rules do not go together.
#[derive(Debug, thiserror::Error)]
pub enum RuleError {
    /// A named column does not fit.
    #[error(transparent)]
    Column(#[from] ColumnError),
    /// A recorded guard cannot be used.
    #[error(transparent)]
    Setting(#[from] SettingError),
}

/// Makes a transform from its recipe.
type Rebuild = dyn Fn(&str) -> Option<ColumnTransform> + Send + Sync;

type StoredRows = dyn Fn() -> BoxFuture<'static, Result<Vec<RecordBatch>, BoxError>> + Send + Sync;

/// What a job asks for. An empty name of a BLOB column stands for the obvious one.
#[derive(Clone, Default)]
pub struct FetchSettings {
    /// The default is one with no settings.
    pub fetcher: Option<Fetcher>,
    /// The column to fetch if neither the job nor the rows of its dataset name one.
    pub default_source: Option<String>,
    /// Pairs of a BLOB column and the column of its expected hashes, which is empty for none.
    pub hashes: Vec<(String, String)>,
    /// Pairs of a BLOB column and its transform.
    pub transforms: Vec<(String, ColumnTransform)>,
    /// The details of every BLOB column.
    pub details: Vec<Detail>,
    /// `None` follows the dataset.
    pub null_on_missing: Option<bool>,
    /// `None` follows the dataset.
    pub null_on_fetch_failure: Option<bool>,
    /// The first rows of all shards, by which they judge their hosts alike.
    pub first_rows: Vec<RecordBatch>,
    /// Where the rows' attachments may lie.
    pub inputs: InputPlaces,
    columns: Vec<FetchedColumn>,
    rebuilders: Vec<Arc<Rebuild>>,
}

impl FetchSettings {
    /// Fills the BLOB column `target` from `source`, which holds URLs or the bytes themselves.
    pub fn add_column(&mut self, source: &str, target: &str, is_inline: bool) {
        self.columns.push(FetchedColumn::new(source, target, is_inline));
    }

    /// Has `rebuild` make the transform of a column from the recipe that its dataset records, unless
    /// an earlier one knows that recipe.
    pub fn rebuild_transforms<T: Transform>(
        &mut self,
        rebuild: impl Fn(&str) -> Option<T> + Send + Sync + 'static,
    ) {
        self.rebuilders.push(Arc::new(move |recipe| rebuild(recipe).map(ColumnTransform::new)));
    }

    /// Pairs of a source column and its BLOB column.
    pub fn pairs(&self) -> impl Iterator<Item = (&str, &str)> {
        self.columns.iter().map(|column| (column.source.as_str(), column.name()))
    }

    /// The columns of URLs that an input must have: those that the job names, or else the dataset's
    /// main one.
    pub fn required_sources(&self) -> impl Iterator<Item = &str> {
        self.columns
            .iter()
            .filter(|column| !column.is_optional)
            .map(|column| column.source.as_str())
    }

    /// Those of them that do not hold the bytes themselves.
    pub fn required_urls(&self) -> impl Iterator<Item = &str> {
        let fetched = self.columns.iter().filter(|column| !column.is_optional && !column.is_inline);
        fetched.map(|column| column.source.as_str())
    }

    /// The names of the BLOB columns, and of those beside them.
    pub fn filled_columns(&self, record: &Record) -> Result<Vec<String>, ColumnError> {
        let columns = self.columns(record)?.into_iter();
        let fields = columns.flat_map(|it| {
            // An earlier size may be untrue of the bytes that are stored now.
            it.beside().into_iter().chain([SideColumn::Size.field(it.name()), it.field])
        });
        Ok(fields.map(|field| field.name().clone()).collect())
    }

    /// Takes the columns of `record` if it has none, and names each BLOB column.
    pub fn settle_columns(&mut self, record: &Record) -> Result<(), ColumnError> {
        self.columns = self.named_columns(record)?;
        self.columns(record).map(drop)
    }

    /// The columns to fill, each with the recorded hash and transform where the job gives none.
    pub fn columns(&self, record: &Record) -> Result<Vec<FetchedColumn>, ColumnError> {
        let mut columns = self.named_columns(record)?;
        let names: Vec<_> = columns.iter().map(FetchedColumn::name).collect();
        let find = |blob: &str| {
            let found = names.iter().position(|name| column::is_same(name, blob));
            let problem = format!("nothing is fetched into it, only into {}", names.join(", "));
            found.ok_or_else(|| ColumnError::new(blob, problem))
        };
        let (mut hashes, mut transforms) = (BTreeMap::new(), BTreeMap::new());
        for (blob, hash) in &self.hashes {
            let nth = match (blob.as_str(), names.len()) {
                ("", 1) => 0,
                ("", _) if hash.is_empty() => {
                    hashes.extend((0..names.len()).map(|nth| (nth, "")));
                    continue;
                }
                ("", _) => {
                    return Err(ColumnError::new(
                        hash,
                        "name its BLOB column too, as in HASHES:BLOB",
                    ));
                }
                _ => find(blob)?,
            };
            if hashes.insert(nth, hash.as_str()).is_some() {
                return Err(ColumnError::new(names[nth], "it can be verified only once"));
            }
        }
        for (blob, transform) in &self.transforms {
            transforms.insert(find(blob)?, transform.clone());
        }
        for (nth, column) in columns.iter_mut().enumerate() {
            let hashes = hashes.remove(&nth).or(record.last_given(HASH_OPTION, column.name()));
            column.hashes = hashes.unwrap_or_default().lines().map(str::to_owned).collect();
            let recipe = record.of_column(TRANSFORM_OPTION, column.name());
            let rebuilt = || self.rebuilders.iter().find_map(|rebuild| rebuild(recipe?));
            column.transform = transforms.remove(&nth).or_else(rebuilt);
            for detail in &self.details {
                let wanted = detail.side().field(column.name());
                column.add_details(|field| *field == wanted);
            }
        }
        Ok(columns)
    }

    fn named_columns(&self, record: &Record) -> Result<Vec<FetchedColumn>, ColumnError> {
        let mut recorded: Vec<_> = record.sources().collect();
        recorded.retain(|_| record.has_rows || self.default_source.is_none());
        let mut columns = self.columns.clone();
        if columns.is_empty() {
            let default = self.default_source.as_deref().filter(|_| recorded.is_empty());
            let pairs = recorded.iter().copied().chain(default.map(|source| ("", source)));
            columns.extend(pairs.map(|(blob, source)| FetchedColumn::new(source, blob, false)));
            columns.sort_by_key(|column| Some(&column.source) != self.default_source.as_ref());
            columns.iter_mut().skip(1).for_each(|column| column.is_optional = true);
        }
        for nth in 0..columns.len() {
            if columns[nth].name().is_empty() {
                let source = &columns[nth].source;
                let known = recorded.iter().find(|it| is_column_of(source, it.1));
                let name = match (known, &recorded[..], columns.len()) {
                    (Some((blob, _)), ..) | (None, [(blob, _)], 1) => (*blob).to_owned(),
                    (None, _, 1) => "blob".to_owned(),
                    _ => match UrlSource::parse(source) {
                        Some(it) if it.recipe != Recipe::Path(source) => {
                            format!("{}_blob", it.name)
                        }
                        _ => format!("{source}_blob"),
                    },
                };
                columns[nth].field.set_name(name);
            }
            if columns[..nth].iter().any(|it| column::is_same(it.name(), columns[nth].name())) {
                return Err(ColumnError::new(columns[nth].name(), "two inputs would fill it"));
            }
        }
        Ok(columns)
    }
}

/// The BLOB columns of one job, and the guards that they share.
#[derive(Clone)]
pub struct FetchedColumns {
    /// In the order of each row's values.
    pub columns: Vec<FetchedColumn>,
    /// The job's fetcher, with the recorded guards.
    pub fetcher: Fetcher,
    /// Which failures become NULL.
    pub policy: NullPolicy,
    /// Takedowns, and whether the lists are public.
    pub guards: Arc<Guards>,
    settings: FetchSettings,
    stored_rows: Option<Arc<StoredRows>>,
}

impl FetchedColumns {
    /// Follows `record` wherever `settings` say nothing.
    pub fn new(settings: &FetchSettings, record: &Record) -> Result<Self, RuleError> {
        let own = settings.fetcher.clone().map_or_else(|| Fetcher::builder().build(), Ok)?;
        let fetcher = rules::obeying(&own, record)?;
        let given = own
            .0
            .settings
            .rules
            .contains_key(PUBLIC_ONLY_RULE)
            .then_some(own.0.settings.public_only);
        let hosts = match (given, recorded(record, PUBLIC_ONLY_RULE)?) {
            (Some(true), _) => ListKind::Public,
            (Some(false), _) => ListKind::Internal,
            (None, Some(true)) => ListKind::ExpectedPublic,
            // Lists that gave no row do not show that the next will be internal too.
            (None, Some(false)) if record.has_rows => ListKind::Internal,
            (None, _) => ListKind::Unknown,
        };
        let guards = Arc::new(Guards::new(hosts, settings.inputs.clone()));
        let mut columns = settings.columns(record)?;
        for column in &mut columns {
            column.guards = guards.clone();
            column.obeys_robots_txt = fetcher.0.settings.robots_txt;
        }
        let allows = |own: Option<bool>, rule, paimons| -> Result<_, SettingError> {
            let paimons = record.options.get(paimons).map(|it| it.eq_ignore_ascii_case("true"));
            Ok(own.or(recorded(record, rule)?).or(paimons).unwrap_or(false))
        };
        let FetchSettings { null_on_missing, null_on_fetch_failure, .. } = *settings;
        let policy = NullPolicy::new(
            allows(null_on_missing, NULL_ON_MISSING_RULE, "blob-write-null-on-missing-file")?,
            allows(
                null_on_fetch_failure,
                NULL_ON_FETCH_FAILURE_RULE,
                "blob-write-null-on-fetch-failure",
            )?,
        );
        Ok(Self { columns, fetcher, policy, guards, settings: settings.clone(), stored_rows: None })
    }

    /// Leaves out the columns that only the dataset asks for, if `input` lacks their sources.
    pub fn within(mut self, input: &Schema) -> Self {
        self.columns.retain(|it| !it.is_optional || position_of(input, &it.source).is_some());
        self
    }

    /// The options that `record` should have once this job writes to its dataset.
    pub fn to_record(&self, record: &Record) -> Result<BTreeMap<String, String>, SettingError> {
        let (mut options, settings) = (record.lasting(), &self.settings);
        for column in &self.columns {
            let earlier = |prefix| record.of_column(prefix, column.name());
            let is_stored = !column.is_inline
                && column.source != column.name()
                && !attachment::is_column(&column.source);
            let source = is_stored.then(|| earlier(SOURCE_OPTION).unwrap_or(&column.source));
            let hashes = earlier(HASH_OPTION).unwrap_or_default().lines();
            let hashes = rules::union(hashes.chain(column.hashes.iter().map(|it| &**it)), "\n");
            let recipe = column.transform.as_ref().map(|transform| transform.recipe());
            let hashes = Some(&*hashes).filter(|hashes| !hashes.is_empty());
            let all = [
                (SOURCE_OPTION, source),
                (HASH_OPTION, hashes),
                (TRANSFORM_OPTION, recipe.as_deref()),
            ];
            for (prefix, value) in all {
                options
                    .extend(value.map(|it| (format!("{prefix}{}", column.name()), it.to_owned())));
            }
        }
        for (rule, allows) in [
            (NULL_ON_MISSING_RULE, settings.null_on_missing),
            (NULL_ON_FETCH_FAILURE_RULE, settings.null_on_fetch_failure),
        ] {
            match allows {
                Some(true) => options.insert(option(rule), true.to_string()),
                Some(false) => options.remove(&option(rule)),
                None => None,
            };
        }
        settings.fetcher.iter().try_for_each(|own| rules::note(own, record, &mut options))?;
        Ok(options)
    }

    /// For a dataset that has rows and no verdict on them. `read` gives the first of them, and is
    /// called only if the job's own rows look internal.
    pub fn judge_by_stored<F>(&mut self, read: impl Fn() -> F + Send + Sync + 'static)
    where
        F: Future<Output = Result<Vec<RecordBatch>, BoxError>> + Send + 'static,
    {
        self.stored_rows = Some(Arc::new(move || Box::pin(read())));
    }

    /// Decides from the first rows that show it whether the lists are public, and so may not reach
    /// private addresses. Call it before `batches` are split or queued. Gives a new verdict, for the record.
    pub async fn judge_hosts(
        &self,
        batches: &[RecordBatch],
        context: &TaskContext,
    ) -> Result<Option<bool>, TaskError> {
        let own = || self.urls_in(self.settings.first_rows.iter().chain(batches));
        let stored = async {
            let Some(read) = &self.stored_rows else { return Ok(Vec::new()) };
            Ok(self.urls_in(read().await.map_err(TaskError::Failed)?.iter()))
        };
        let verdict = self.guards.judge(&self.fetcher, own, stored);
        context.token().run_until_cancelled(verdict).await.ok_or(TaskError::Cancelled)?
    }

    /// Whether `batches` could still decide that the lists are public or private.
    pub async fn could_judge(&self, batches: &[RecordBatch]) -> bool {
        self.guards.could_judge(|| self.urls_in(batches.iter())).await
    }

    fn urls_in<'a>(&self, batches: impl Iterator<Item = &'a RecordBatch>) -> Vec<String> {
        let pairs = batches.flat_map(|rows| self.columns.iter().map(move |column| (column, rows)));
        let values = pairs.filter_map(|(column, rows)| column.locations(rows).ok());
        let mut urls = Vec::new();
        for value in values.flatten().take(JUDGED_VALUES) {
            value.map(|element| match element.location {
                Location::Url(url) => urls.push(url),
                Location::Descriptor(descriptor) => urls.push(descriptor.uri().to_owned()),
                _ => {}
            });
        }
        urls
    }

    /// What to fetch, by row and then by column.
    pub fn elements(
        &self,
        rows: &RecordBatch,
    ) -> Result<Vec<Vec<BlobValue<Element>>>, ColumnError> {
        let mut all: Vec<_> =
            (0..rows.num_rows()).map(|_| Vec::with_capacity(self.columns.len())).collect();
        for column in &self.columns {
            all.iter_mut().zip(column.elements(rows)?).for_each(|(row, value)| row.push(value));
        }
        Ok(all)
    }

    /// Whether a column of SHA-256 hashes is filled.
    pub fn wants_sha256(&self) -> bool {
        self.columns.iter().any(|column| column.fills(SideColumn::Sha256))
    }

    /// One task's handle on the fetcher.
    pub fn session(&self, context: &TaskContext) -> Session {
        self.fetcher.session(context, self.policy)
    }

    /// Staged fetching under these guards, with no backlog, for up to `rows` rows.
    pub fn queue_with_room_for(&self, rows: usize) -> QueueSettings {
        let (wants_sha256, guards) = (self.wants_sha256(), self.guards.clone());
        let wants_final_url = self.columns.iter().any(|it| it.fills(SideColumn::FinalUrl));
        QueueSettings {
            wants_sha256,
            wants_final_url,
            guards,
            ..QueueSettings::with_room_for(rows)
        }
    }
}

impl FetchedColumn {
    /// Refuses to mix bodies from two columns of URLs.
    pub fn check_source(&self, record: &Record) -> Result<(), ColumnError> {
        let (blob, source) = (self.name(), &self.source);
        match record.of_column(SOURCE_OPTION, blob) {
            Some(earlier) if !is_column_of(source, earlier) && !attachment::is_column(source) => {
                Err(ColumnError::new(
                    blob,
                    format!(
                        "it is filled from `{earlier}`, and `{source}` would mix two sources in one \
                     column; go on with {FETCH} {earlier}:{blob}, or use a new table or folder. To fill \
                     only a table's NULLs from `{source}`, run a retry with that column"
                    ),
                ))
            }
            _ => Ok(()),
        }
    }

    /// Refuses to mix bodies that were transformed in different ways. If `may_extend`, a transform
    /// can take over from one that stored the same bytes.
    pub fn check_recipe(&self, record: &Record, may_extend: bool) -> Result<(), ColumnError> {
        let earlier = record.of_column(TRANSFORM_OPTION, self.name());
        let recipe = self.transform.as_ref().map(|transform| transform.recipe());
        let extends = self.transform.as_ref().is_some_and(|transform| transform.extends(earlier));
        if !record.has_rows || recipe.as_deref() == earlier || (extends && may_extend) {
            return Ok(());
        }
        let show = |recipe: Option<&str>| {
            recipe.map_or("no transform".to_owned(), |it| format!("the transform `{it}`"))
        };
        let remedy = match extends {
            true => &format!("add its columns with {ADD_COLUMNS}"),
            false => "use a new table or folder",
        };
        let (earlier, given) = (show(earlier), show(recipe.as_deref()));
        let problem = format!(
            "it is filled with {earlier}, and this job has {given}; match that, or {remedy}"
        );
        Err(ColumnError::new(self.name(), problem))
    }
}
