//! Fetches the wanted elements, and writes them over their groups.
//!
//! A BLOB file holds its rows in order, so bodies stay in their stages until the whole group has
//! answered or a checkpoint comes. A group therefore gets at most one patch in a commit.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{RecordBatch, StringArray};
use arrow_schema::DataType;
use blobflow_runtime::{Load, SinkWriter, Snapshot, TaskContext, TaskError, async_trait};
use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};
use tokio::sync::mpsc;

use super::columns::{Plan, Target};
use super::committer::{Sealed, Tally};
use super::groups::{Cell, Group, Slot, Work};
use crate::batch::cast_strictly;
use crate::blob::BlobValue;
use crate::fetch::rows::{Body, Failure, Origin, admit, in_turn};
use crate::fetch::{NullPolicy, Outcome, Reason, Session};
use crate::inspect::is_blob_file;
use crate::sink::{Patch, Patcher, Piece};

const PATCHES_AT_ONCE: usize = 8;

/// A cell after its fetches.
struct Answer {
    row: usize,
    target: usize,
    /// `None` if no fetch succeeded, so that the old value stays.
    value: Option<BlobValue<Piece>>,
    error: Option<String>,
    failed: Vec<Reason>,
}

struct OpenGroup {
    group: Arc<Group>,
    /// The group's notes with all patches so far.
    notes: RecordBatch,
    /// The BLOB columns that have a file over these rows.
    covered: HashSet<String>,
    unanswered: usize,
    answers: Vec<Answer>,
}

pub(super) struct MendWriter {
    plan: Arc<Plan>,
    patcher: Arc<Patcher>,
    context: TaskContext,
    session: Session,
    /// By order of arrival.
    open: BTreeMap<u64, OpenGroup>,
    arrived: u64,
    queued: VecDeque<(u64, Cell)>,
    fetching: usize,
    report: mpsc::UnboundedSender<(u64, Answer)>,
    reports: mpsc::UnboundedReceiver<(u64, Answer)>,
    received: Vec<(u64, Answer)>,
    patches: Vec<Patch>,
    tally: Tally,
}

impl MendWriter {
    pub(super) fn new(plan: Arc<Plan>, file_tag: &str, context: &TaskContext) -> Self {
        let (report, reports) = mpsc::unbounded_channel();
        Self {
            patcher: Patcher::new(plan.scan.address(), &plan.table, file_tag, context),
            session: plan.fetcher.session(context, NullPolicy::new(true, true)),
            context: context.clone(),
            plan,
            open: BTreeMap::new(),
            arrived: 0,
            queued: VecDeque::new(),
            fetching: 0,
            report,
            reports,
            received: Vec::new(),
            patches: Vec::new(),
            tally: Tally::default(),
        }
    }

    fn start_fetches(&mut self) {
        while self.fetching < self.plan.fetcher.look_ahead()
            && let Some((group, cell)) = self.queued.pop_front()
        {
            let (session, report) = (self.session.clone(), self.report.clone());
            let wants_sha256 = self.plan.targets[cell.target].sha256.is_some();
            self.fetching += 1;
            self.context.spawn(async move {
                let _ = report.send((group, fetch_cell(&session, cell, wants_sha256).await?));
                Ok(())
            });
        }
    }

    fn take_answers(&mut self) {
        self.received.extend(std::iter::from_fn(|| self.reports.try_recv().ok()));
        self.context.counter("written.rows").add(self.received.len() as u64);
        for (group, answer) in self.received.drain(..) {
            self.fetching -= 1;
            self.tally.add(answer.value.iter().flat_map(BlobValue::elements), &answer.failed);
            if let Some(open) = self.open.get_mut(&group) {
                open.unanswered -= 1;
                open.answers.push(answer);
            }
        }
        self.start_fetches();
    }

    async fn write_patches(&mut self, unfinished_too: bool) -> Result<(), TaskError> {
        let is_due = |open: &&mut OpenGroup| {
            !open.answers.is_empty() && (unfinished_too || open.unanswered == 0)
        };
        let due = self.open.values_mut().filter(is_due);
        let work: Vec<_> = due.map(|open| open.patch(&self.plan, &self.patcher)).collect();
        let patches: Vec<_> =
            stream::iter(work).buffer_unordered(PATCHES_AT_ONCE).try_collect().await?;
        self.patches.extend(patches.into_iter().filter(|patch| !patch.is_empty()));
        self.open.retain(|_, open| open.unanswered > 0);
        Ok(())
    }
}

async fn fetch_cell(session: &Session, cell: Cell, sha256: bool) -> Result<Answer, TaskError> {
    let mut wanted = Vec::new();
    let shape = cell.slots.map(|slot| match slot {
        Slot::Wanted(element) => {
            wanted.push(element);
            None
        }
        settled => Some(settled),
    });
    let fetches = wanted.into_iter().map(|element| {
        in_turn(async move {
            let location = match element.origin {
                Origin::Remote(location) => location,
                Origin::Inline(bytes) => return Ok(Body::Inline(bytes)),
            };
            let admitted = admit(session, location, element.digest).await?;
            let staging = if sha256 { admitted.with_sha256() } else { admitted }.stage();
            Ok::<_, TaskError>(match staging.await? {
                Outcome::Body(staged) => Body::Staged(staged),
                Outcome::Null(error) => Body::Null(Failure::new(element.label.as_deref(), &error)),
            })
        })
    });
    let bodies = try_join_all(fetches).await?;
    let is_better = bodies.iter().any(|body| !matches!(body, Body::Null(_)));
    let (mut bodies, mut lines, mut failed) = (bodies.into_iter(), Vec::new(), Vec::new());
    let value = shape.filter_map(|_, slot| match slot {
        Some(Slot::Good(descriptor)) => Some(Piece::Kept(descriptor)),
        Some(Slot::Skipped(line)) => {
            lines.extend(line);
            None
        }
        _ => match bodies.next()? {
            Body::Null(failure) => {
                failed.push(failure.reason);
                lines.extend(Failure::describe(&[failure]));
                None
            }
            body => Some(Piece::Fetched(body)),
        },
    });
    let error = (!lines.is_empty()).then(|| lines.join("\n"));
    let value = is_better.then_some(value);
    Ok(Answer { row: cell.row, target: cell.target, value, error, failed })
}

/// New values as text, by column and row.
type Edits = BTreeMap<usize, Vec<(usize, Option<String>)>>;

impl OpenGroup {
    async fn patch(&mut self, plan: &Plan, patcher: &Arc<Patcher>) -> Result<Patch, TaskError> {
        let (mut patch, mut edits) =
            (patcher.over(&self.group.part, &self.group.base), Edits::new());
        let mut edit = |column: Option<usize>, row, text| {
            column.into_iter().zip([text]).for_each(|(at, text)| {
                edits.entry(at).or_default().push((row, text));
            });
        };
        let mut values = BTreeMap::<usize, BTreeMap<_, _>>::new();
        for Answer { row, target, value, error, .. } in std::mem::take(&mut self.answers) {
            edit(plan.targets[target].error, row, error);
            if let Some(value) = value {
                values.entry(target).or_default().insert(row, value);
            }
        }
        for (target, values) in values {
            let Target { name, size, content_type, sha256, .. } = &plan.targets[target];
            for (row, details) in
                patch.put_blobs(name, values, !self.covered.insert(name.clone())).await?
            {
                edit(*size, row, details.size.map(|size| size.to_string()));
                edit(*content_type, row, details.content_type.map(String::from));
                edit(*sha256, row, details.sha256);
            }
        }
        let notes = edited(&self.notes, edits)?;
        if notes.columns() != self.notes.columns() {
            patch.put_columns(&notes).await?;
            self.notes = notes;
        }
        if !patch.is_empty() {
            patch.sync().await?;
        }
        Ok(patch)
    }
}

fn edited(notes: &RecordBatch, edits: Edits) -> Result<RecordBatch, TaskError> {
    if edits.is_empty() {
        return Ok(notes.clone());
    }
    let mut columns = notes.columns().to_vec();
    for (at, edits) in edits {
        let old = cast_strictly(&columns[at], &DataType::Utf8)?;
        let mut texts: Vec<_> = old.as_string::<i32>().iter().collect();
        edits.iter().for_each(|(row, text)| texts[*row] = text.as_deref());
        columns[at] =
            cast_strictly(&(Arc::new(StringArray::from(texts)) as _), columns[at].data_type())?;
    }
    Ok(RecordBatch::try_new(notes.schema(), columns)?)
}

#[async_trait]
impl SinkWriter for MendWriter {
    type In = Work;
    type Sealed = Sealed;

    async fn write(&mut self, work: Vec<Work>) -> Result<(), TaskError> {
        for (group, cells) in work {
            self.arrived += 1;
            let (notes, unanswered) = (group.notes.clone(), cells.len());
            let blob_files = group.part.data_files().iter().filter(|file| is_blob_file(file));
            let covered =
                blob_files.flat_map(|file| file.write_cols.iter().flatten().cloned()).collect();
            let open = OpenGroup { group, notes, covered, unanswered, answers: Vec::new() };
            self.open.insert(self.arrived, open);
            self.queued.extend(cells.into_iter().map(|cell| (self.arrived, cell)));
        }
        self.start_fetches();
        Ok(())
    }

    /// Unanswered cells need no saving, since the next run finds them in the table.
    async fn seal(&mut self, _: &mut Snapshot) -> Result<Vec<Sealed>, TaskError> {
        self.take_answers();
        self.write_patches(true).await?;
        let messages = self.patches.drain(..).map(Patch::keep);
        Ok(vec![Sealed::new(messages, std::mem::take(&mut self.tally))?])
    }

    fn load(&self) -> Load {
        // Each open group holds its notes in memory, however few of its cells are left.
        let noted: usize = self.open.values().map(|open| open.notes.num_rows()).sum();
        if noted > 256 * self.plan.fetcher.look_ahead() {
            return Load::Full;
        }
        Load::of(self.fetching + self.queued.len(), self.plan.fetcher.look_ahead())
    }

    async fn ready(&mut self) {
        if self.received.is_empty() {
            self.received.extend(self.reports.recv().await);
        }
    }

    async fn advance(&mut self) -> Result<(), TaskError> {
        self.take_answers();
        self.write_patches(false).await
    }
}
