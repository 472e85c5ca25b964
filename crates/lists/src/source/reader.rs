//! Works through the inputs one blocking step at a time.

mod opening;

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use arrow_array::RecordBatch;
use arrow_schema::{Schema, SchemaRef};
use blobflow_runtime::{Counter, TaskContext};

use super::bad_records::BadRecords;
use super::schema::Prepared;
use super::survey::Survey;
use crate::ListError;
use crate::choosing::{Chooser, Chosen, ListSettings, quota};
use crate::error::check_stop;
use crate::finding::{Fingerprint, ListFile};
use crate::formats::{Arrangement, List};
use crate::names::same_name;
use crate::taken::{
    Advance, Entry, Manifests, Reaches, Share, SharedPosition, Stage, Taker, Taking,
};

pub(crate) enum Step {
    /// A batch, which is empty at the end of a list, and the progress to record once it is emitted.
    Rows(RecordBatch, Advance),
    /// The schema has been learnt.
    Schema(SchemaRef),
    /// Something was done that gave no rows.
    Busy,
    Idle(Duration),
    End,
}

struct Open {
    list: List,
    arrangement: Arrangement,
    /// `None` for a pipe.
    file: Option<(ListFile, Fingerprint)>,
    share: Share,
}

pub(crate) struct Reader {
    settings: ListSettings,
    taking: Taking,
    position: SharedPosition,
    prepared: Option<Prepared>,
    bad_records: BadRecords,
    context: TaskContext,
    pub taker: Option<Arc<Taker>>,
    /// Whether another job is to go on with the input.
    has_handed_over: bool,
    /// How many files this run has opened.
    opened: usize,
    /// The partly read files that are not among the inputs.
    vanished: Vec<String>,
    /// Made before the first list is opened, so that a job with nothing left loads no values.
    chooser: Option<Chooser>,
    /// The first listing, until the chooser is made.
    listed: Vec<ListFile>,
    queue: VecDeque<ListFile>,
    open: Option<Open>,
    surveyed: bool,
    /// Whether the queue is from the first listing. If so, a partly read file in it was begun by an
    /// earlier run.
    is_first_round: bool,
    /// Folder columns that were left out, so that each is warned about only once.
    left_out: HashSet<String>,
    /// The size of the files that are finished.
    bytes_behind: u64,
    bytes_read: Counter,
    bytes_total: Counter,
    bytes_skipped: Counter,
}

impl Reader {
    pub fn new(
        settings: ListSettings,
        taking: Taking,
        position: SharedPosition,
        is_resumed: bool,
        prepared: Option<Prepared>,
        context: &TaskContext,
    ) -> Result<Self, ListError> {
        // List the inputs before opening the file for bad records: listing fails if that file is an
        // input.
        let files = settings.list()?.files;
        let is_known = is_resumed || taking.is_guest();
        let open =
            |dataset| Taker::open(dataset, &settings, &position, is_known, context.state_dir());
        let mut reader = Self {
            taker: taking.dataset.clone().map(open).transpose()?.map(Arc::new),
            has_handed_over: false,
            opened: 0,
            vanished: Vec::new(),
            bad_records: BadRecords::open(settings.inputs.bad_records.as_deref(), context)?,
            context: context.clone(),
            chooser: None,
            listed: Vec::new(),
            settings,
            taking,
            position,
            prepared,
            queue: VecDeque::new(),
            open: None,
            surveyed: false,
            is_first_round: true,
            left_out: HashSet::new(),
            bytes_behind: 0,
            bytes_read: context.counter("bytes_read").gauge(),
            bytes_total: context.counter("bytes_total").gauge(),
            bytes_skipped: context.counter("bytes_skipped").gauge(),
        };
        reader.listed = if reader.settings.stores_files() { reader.list()? } else { files };
        reader.enqueue(reader.listed.clone(), true)?;
        let finished = reader.position.files();
        let finished = finished.values().filter(|entry| entry.stage == Stage::Finished);
        reader.bytes_behind = finished.map(|entry| entry.fingerprint.size).sum();
        reader.bytes_skipped.set(reader.bytes_behind);
        reader.count_bytes();
        Ok(reader)
    }

    fn list(&self) -> Result<Vec<ListFile>, ListError> {
        let settings = &self.settings;
        let (folder, job) = match &self.taker {
            _ if !settings.stores_files() => return Ok(settings.list()?.files),
            Some(taker) => taker.home(),
            None => {
                let own = self.context.state_dir().path().join("manifests");
                (settings.inputs.storage.folder(own).map_err(ListError::log)?, "")
            }
        };
        Manifests { folder, job, settings }.of_inputs()
    }

    fn survey(&self) -> Survey<'_> {
        Survey { settings: &self.settings, position: &self.position }
    }

    fn enqueue(&mut self, files: Vec<ListFile>, at_start: bool) -> Result<(), ListError> {
        (self.queue, self.vanished) = self.survey().unread(files, at_start)?;
        (self.surveyed, self.is_first_round) = (true, at_start);
        Ok(())
    }

    fn count_bytes(&self) {
        let queued: u64 = self.queue.iter().map(|file| file.stat.size).sum();
        self.bytes_total.set(self.bytes_behind + queued);
        self.bytes_read.set(self.bytes_behind);
    }

    pub fn step(&mut self) -> Result<Step, ListError> {
        let limit = self.settings.choice.limit;
        if limit.is_some() && self.position.tally().rows >= limit
            || self.chooser.as_ref().is_some_and(Chooser::is_at_limit)
            || self.has_handed_over
        {
            return Ok(Step::End);
        }
        if let Some(open) = self.open.take() {
            return self.read(open);
        }
        let Some(Prepared { schema, pipes, .. }) = &mut self.prepared else {
            self.prepared = Prepared::new(&self.settings, &self.taking)?;
            return Ok(match &self.prepared {
                Some(prepared) => Step::Schema(prepared.schema.clone()),
                None => Step::Idle(self.settings.inputs.follow.unwrap_or_default()),
            });
        };
        let schema = schema.clone();
        let has_input =
            !pipes.is_empty() || !self.queue.is_empty() || self.settings.inputs.follow.is_some();
        if has_input && self.chooser.is_none() {
            self.chooser = Some(self.start_choosing(&schema)?);
        } else if let Some(list) = pipes.pop_front() {
            self.open_pipe(list, &schema)?;
        } else if let Some(file) = self.queue.pop_front() {
            return self.open_file(file, &schema);
        } else {
            self.check_vanished()?;
            let Some(interval) = self.settings.inputs.follow else { return Ok(Step::End) };
            if std::mem::take(&mut self.surveyed) {
                return Ok(Step::Idle(interval));
            }
            let before = self.position.files();
            self.enqueue(self.list()?, false)?;
            // A finished file that has grown is counted again, at its new size.
            let again = self.queue.iter().filter_map(|file| before.get(&file.name()));
            for entry in again.filter(|entry| entry.stage == Stage::Finished) {
                self.bytes_behind = self.bytes_behind.saturating_sub(entry.fingerprint.size);
            }
            self.count_bytes();
        }
        Ok(Step::Busy)
    }

    /// Loads the values that the choice depends on: those of earlier runs, and the destination's.
    fn start_choosing(&mut self, schema: &SchemaRef) -> Result<Chooser, ListError> {
        let saved = self.position.lock().choice.clone();
        let (files, context) = (std::mem::take(&mut self.listed), &self.context);
        let mut earlier = self.taking.handover().rows.clone();
        earlier.remove(context.state_dir().path());
        let limit = quota(&self.settings, &files, schema, context)?;
        let limit = limit.map(|rows| rows.saturating_sub(earlier.values().sum()));
        let mut chooser = Chooser::new(&self.settings, schema, saved.tally.rows, limit, context);
        if saved.tally.distinct_values > 0 {
            tracing::info!("reading the earlier rows again, for their distinct values");
        }
        if self.settings.choice.distinct.is_some() {
            files.iter().try_for_each(|file| self.recall(file, schema, &mut chooser))?;
        }
        // The values of a pipe come again with the pipe.
        if chooser.tally != saved.tally && !self.position.has_read_a_pipe() {
            let files = self.position.files();
            let removed = files.iter().find(|(_, entry)| matches!(entry.stage, Stage::Removed(_)));
            return Err(ListError::DistinctValuesLost { removed: removed.map(|it| it.0.clone()) });
        }
        let version = chooser.load_existing(&self.settings, schema, saved.existing_version)?;
        self.position.lock().choice.existing_version = version;
        Ok(chooser)
    }

    /// Shows `chooser` the rows of `file` that earlier runs have read.
    fn recall(
        &mut self,
        file: &ListFile,
        schema: &SchemaRef,
        chooser: &mut Chooser,
    ) -> Result<(), ListError> {
        let Some(Entry { fingerprint, stage }) = self.position.get(&file.name()) else {
            return Ok(());
        };
        let end = match stage {
            Stage::Reading(cursor) => cursor.records,
            Stage::Finished => u64::MAX,
            // This is a new file under the name of a removed one.
            Stage::Removed(_) => return Ok(()),
        };
        let list = self.settings.opener().first_bytes(file, fingerprint.size)?;
        let Open { mut list, arrangement, .. } = self.arrange(list, schema)?;
        while let left @ 1.. = end.saturating_sub(list.rows.cursor().records)
            && let Some((batch, _)) =
                list.read(&arrangement, left.try_into().unwrap_or(usize::MAX))?
        {
            check_stop(&self.settings.stop).map_err(ListError::unreadable(&list.name))?;
            chooser.recall(&list, &batch)?;
        }
        Ok(())
    }

    fn arrange(&mut self, mut list: List, schema: &SchemaRef) -> Result<Open, ListError> {
        let is_known = |name: &str| schema.fields().iter().any(|it| same_name(it.name(), name));
        let is_lost = |name: &&str| {
            !is_known(name)
                || self.settings.emits(name) && self.settings.target_takes(name) == Some(false)
        };
        if let Some(column) = list.folders.names().find(is_lost).map(str::to_owned) {
            // What an earlier release began without the column, it finishes without.
            let is_begun = self.position.get(&list.name).is_some();
            if !self.settings.omits_folder_columns && !is_begun {
                return Err(ListError::FolderColumn { file: list.name, column });
            }
            if self.left_out.insert(column.clone()) {
                tracing::warn!(
                    "leaving out the column {column:?} in the folder names of {}",
                    list.name
                );
            }
        }
        list.folders.0.retain(|(name, _)| is_known(name));
        let arrangement = list.arrange(schema, &self.settings.stop)?;
        Ok(Open { list, arrangement, file: None, share: Share::default() })
    }

    fn end_of(&mut self, name: String, fingerprint: Option<Fingerprint>, reaches: Reaches) -> Step {
        self.bytes_behind += fingerprint.map_or(0, |it| it.size);
        self.bytes_read.set(self.bytes_behind);
        let entry = fingerprint.map(|fingerprint| Entry { fingerprint, stage: Stage::Finished });
        let (tally, reaches) = (self.position.tally(), self.taker.is_some().then_some(reaches));
        Step::Rows(
            RecordBatch::new_empty(Schema::empty().into()),
            Advance { name, entry, tally, reaches },
        )
    }

    fn read(&mut self, mut open: Open) -> Result<Step, ListError> {
        let batch = open.list.read(&open.arrangement, usize::MAX);
        // Check whether the file changed during the read. If so, report the change instead of any
        // read error, and emit none of these rows.
        if let Some((file, fingerprint)) = &mut open.file
            && let Ok(stat) = file.stat_now()
            && stat.stamp != std::mem::replace(&mut file.stat, stat).stamp
        {
            if self.settings.inputs.follow.is_some() && stat.size > fingerprint.size {
                // Drop this batch. The next listing checks that lines were only appended, and
                // resumes after the last emitted batch.
                return Ok(Step::Busy);
            }
            let confirmed = self.survey().confirm(file, *fingerprint)?;
            *fingerprint = confirmed.ok_or_else(|| ListError::Changed { file: file.name() })?;
        }
        let name = open.list.name.clone();
        let fingerprint = open.file.as_ref().map(|(_, fingerprint)| *fingerprint);
        let piped = open.list.pipe().map(|pipe| pipe.outline());
        let Some((batch, bad)) = batch? else {
            if piped.is_some() && open.list.rows.cursor().records == 0 {
                // A pipe without a record leaves no trace, so that its job can run again.
                return Ok(Step::Busy);
            }
            return Ok(self.end_of(name, fingerprint, open.share.reaches(None, piped)));
        };
        let chooser = self.chooser.as_mut().expect("it is made before any list is opened");
        let Chosen { batch, bad, cursor } = chooser.choose(&open.list, &batch, bad)?;
        self.bad_records.set_aside(&open.list.shown, bad)?;
        self.bytes_read.set(self.bytes_behind + open.list.rows.stored_bytes_read());
        let entry =
            fingerprint.map(|fingerprint| Entry { fingerprint, stage: Stage::Reading(cursor) });
        let reaches =
            self.taker.is_some().then(|| open.share.reaches(Some(cursor.place.offset), piped));
        self.open = Some(open);
        Ok(Step::Rows(batch, Advance { name, entry, tally: chooser.tally, reaches }))
    }
}
