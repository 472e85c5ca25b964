//! Claims the lists that a job reads, and keeps the log up to date.

mod verdict;

use std::collections::HashSet;
use std::path::Path;
use std::sync::{Arc, Mutex};

use blobflow_runtime::{CancellationToken, StateDir, lock};
use blobflow_storage::Folder;
use xxhash_rust::xxh3::xxh3_64;

pub(crate) use self::verdict::{Share, Verdict};
use super::claim::{Claim, Claimant, Reach, Reaches};
use super::content::Content;
use super::earlier::claims_in;
use super::log::{Changes, Log};
use super::position::{FilesPosition, SharedPosition};
use super::{Dataset, StoredJob};
use crate::ListError;
use crate::choosing::{ListSettings, SavedChoice};
use crate::finding::ListFile;

/// One run of one shard, as the log sees it. Its methods block.
pub(crate) struct Taker {
    dataset: Arc<dyn Dataset>,
    settings: ListSettings,
    position: SharedPosition,
    state: StateDir,
    me: Claimant,
    shard: u64,
    /// Whether claims under the job's name are its own, wherever they say that its state is.
    trusts_its_name: bool,
    /// The order of the first claim that the job had begun and not stored when this run started.
    resumed_order: Option<u64>,
    log: Mutex<Log>,
}

impl Taker {
    /// `is_known` says that the job resumes, or that another has handed over to it.
    pub fn open(
        dataset: Arc<dyn Dataset>,
        settings: &ListSettings,
        position: &SharedPosition,
        is_known: bool,
        state: &StateDir,
    ) -> Result<Self, ListError> {
        let (folder, stop) = (dataset.log_folder(), &settings.stop);
        let home = folder.root().parent().filter(|_| !dataset.has_one_job()).map(Path::to_owned);
        let (shard, mut log) = (settings.own_shard(), Log::read(folder, stop)?);
        let me = Claimant::new(state.path(), home.as_deref(), shard, &SavedChoice::new(settings));
        if let Some(home) = home.as_deref().filter(|_| settings.skips_taken) {
            for root in [None, me.root.clone()] {
                if !log.has_searched(&root) {
                    let (folder, storage) =
                        (root.as_deref().map_or(home, Path::new), &settings.inputs.storage);
                    let jobs = dataset.jobs_in(folder, storage, stop).map_err(ListError::log)?;
                    while !log.has_searched(&root) {
                        log.append(Self::enter(&jobs, root.clone(), home, &log), stop)?;
                    }
                }
            }
        }
        // A shard that is new to its job has no position that could tell it so.
        let is_namesake = |by: &&Claimant| by.job == me.job && !by.splits_like(&me);
        if let Some(by) =
            log.claims().map(|it| &it.1.by).find(is_namesake).filter(|_| settings.skips_taken)
        {
            return Err(ListError::SplitChanged { job: by.job.clone(), was: by.describe_split() });
        }
        let earlier = claims_in(&position.lock(), &me);
        let unknown = |log: &Log| {
            let unknown = earlier.iter().filter(|(id, ..)| log.claim(*id).is_none());
            let claims = unknown.map(|(id, claim, _)| (*id, claim.clone())).collect();
            Changes { claims, ..Changes::default() }
        };
        while !log.append(unknown(&log), stop)? {}
        let claims = earlier.into_iter().map(|(id, _, reach)| (id, reach)).collect();
        let reaches = Reaches { claims, ..Reaches::default() };
        position.lock().reaches.get_or_insert_default().advance(reaches);

        let is_open = |(id, _): &(u64, &Claim)| {
            position.reach(*id).is_some() && log.done_size(*id, shard.index).is_none()
        };
        let resumed_order = log.claims().filter(is_open).map(|(_, claim)| claim.order).min();
        Ok(Self {
            trusts_its_name: is_known || shard.count > 1 || !settings.skips_taken,
            resumed_order,
            dataset,
            settings: settings.clone(),
            position: position.clone(),
            state: state.clone(),
            me,
            shard: shard.index,
            log: Mutex::new(log),
        })
    }

    /// The entry for the jobs from before the log.
    fn enter(jobs: &[StoredJob], root: Option<String>, home: &Path, log: &Log) -> Changes {
        let (mut changes, mut entered) = (Changes::default(), HashSet::new());
        for StoredJob { state, position, has_stored_all } in jobs {
            let shard = position.own_shard();
            let by = Claimant::new(state, Some(home), shard, &position.choice);
            if position.choice.matches_nothing(shard) {
                continue;
            }
            for (id, claim, reach) in claims_in(position, &by) {
                if *has_stored_all && reach >= claim.end() {
                    changes.done.push((id, shard.index, claim.size()));
                }
                if log.claim(id).is_none() && entered.insert(id) {
                    changes.claims.push((id, claim));
                }
            }
        }
        Changes { searched: vec![root], ..changes }
    }

    /// The folder of the log, and the job's name without the suffix of a shard.
    pub fn home(&self) -> (Folder, &str) {
        (self.dataset.log_folder(), &self.me.job)
    }

    fn owns(&self, claim: &Claim) -> bool {
        claim.by.job == self.me.job
            && claim.by.splits_like(&self.me)
            && (self.trusts_its_name || claim.by.root == self.me.root)
    }

    /// Judges a list, and claims what the job is to read of it. To save entries, the claim also takes
    /// in the files `ahead`, up to the first that is related to any other list.
    pub fn take<'a>(
        &self,
        content: &mut Content,
        ahead: impl Iterator<Item = &'a ListFile> + Clone,
    ) -> Result<Verdict, ListError> {
        let (log, stop) = (&mut *lock(&self.log), &self.settings.stop);
        // The log may lag behind a pipe that this job has read, in this run or in one that died.
        let pipes = self.position.lock().reaches.as_ref().map(|it| it.pipes.clone());
        self.record(
            log,
            &Reaches { pipes: pipes.unwrap_or_default(), ..Reaches::default() },
            false,
            stop,
        )?;
        loop {
            let (verdict, mut claims) = match self.judge(content, log) {
                Ok(read @ (Verdict::Read(_), _)) => read,
                _ if log.catch_up(stop)? => continue,
                obstacle => return obstacle.map(|it| it.0),
            };
            if claims.is_empty() {
                return Ok(verdict);
            }
            if log.catch_up(stop)? {
                continue;
            }
            for file in ahead.clone() {
                let Some(claim) = self.claim_if_unrelated(file, log, &claims) else { break };
                claims.push((new_id(log, &claim), claim));
            }
            if log.append(Changes { claims, ..Changes::default() }, stop)? {
                return Ok(verdict);
            }
        }
    }

    /// Any error comes again when it is the file's turn.
    fn claim_if_unrelated(
        &self,
        file: &ListFile,
        log: &Log,
        others: &[(u64, Claim)],
    ) -> Option<Claim> {
        let mut content = Content::of_file(file, None, &self.settings).ok()?;
        let is_new =
            content.same_files(log).ok()?.is_empty() && content.kin(log, |_| true).ok()?.is_empty();
        let claim = content.claim(self.me.clone(), new_order(log, others.len())).ok()?;
        let is_related = |(_, other): &(u64, Claim)| match (&claim.text, &other.text) {
            (Some(one), Some(other)) if one.marks.len() + other.marks.len() == 0 => one == other,
            (Some(one), Some(other)) => one.marks.iter().zip(&other.marks).all(|(a, b)| a == b),
            _ => claim.stored == other.stored,
        };
        (is_new && !others.iter().any(is_related)).then_some(claim)
    }

    /// Enters what a committed checkpoint holds. Only if `is_at_rest` does it look whether lists are
    /// done, since that reads the checkpoint.
    pub fn committed(
        &self,
        position: &FilesPosition,
        is_at_rest: bool,
        stop: &CancellationToken,
    ) -> Result<(), ListError> {
        // The reader may hold the log while it waits for a pipe. The next commit makes up for this one.
        let (Ok(mut log), Some(reaches)) = (self.log.try_lock(), &position.reaches) else {
            return Ok(());
        };
        let has_ended =
            |(id, reach): (&u64, &Reach)| log.claim(*id).is_some_and(|it| *reach >= it.end());
        let is_stored = is_at_rest
            && reaches.claims.iter().any(has_ended)
            && self.dataset.has_all_rows_of(&self.state, stop).map_err(ListError::log)?;
        while is_stored && position.choice.matches_nothing(position.own_shard()) {
            let void = |(id, reach): (&u64, &Reach)| {
                let claim = log.claim(*id).filter(|it| !it.is_void && *reach >= it.end())?;
                Some((*id, Claim { is_void: true, ..claim.clone() }))
            };
            let claims = reaches.claims.iter().filter_map(void).collect();
            if log.append(Changes { claims, ..Changes::default() }, stop)? {
                break;
            }
        }
        self.record(&mut log, reaches, is_stored, stop)
    }

    fn record(
        &self,
        log: &mut Log,
        reaches: &Reaches,
        is_stored: bool,
        stop: &CancellationToken,
    ) -> Result<(), ListError> {
        loop {
            let (mut changes, mut ended) = (Changes::default(), Vec::new());
            let grown =
                |id, claim: &Claim| reaches.pipes.get(id).filter(|text| text.size > claim.size());
            for id in reaches.pipes.keys() {
                if let Some(claim) = log.claim(*id)
                    && let Some(text) = grown(id, claim)
                {
                    changes.claims.push((*id, Claim { text: Some(text.clone()), ..claim.clone() }));
                }
            }
            for (id, &reach) in reaches.claims.iter().filter(|_| is_stored) {
                let Some(claim) = log.claim(*id) else { continue };
                let size = grown(id, claim).map_or(claim.size(), |text| text.size);
                if reach >= Reach::end(size) {
                    ended.push((*id, reach));
                    if log.done_size(*id, self.shard) < Some(size) {
                        changes.done.push((*id, self.shard, size));
                    }
                }
            }
            if log.append(changes, stop)? {
                self.position.forget(ended);
                return Ok(());
            }
        }
    }
}

/// An id that no other claim has, since only one process writes the next entry.
fn new_id(log: &Log, claim: &Claim) -> u64 {
    xxh3_64(format!("{} {}", log.last, claim.file).as_bytes())
}

/// The order of the `nth` claim in the next entry.
fn new_order(log: &Log, nth: usize) -> u64 {
    ((log.last + 1) << 16) + nth as u64
}
