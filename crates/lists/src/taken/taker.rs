//! Decides how much of each list a job reads, and keeps the log up to date.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use blobflow_runtime::{CancellationToken, StateDir, lock};
use xxhash_rust::xxh3::xxh3_64;

use super::claim::{Claim, Claimant};
use super::content::Kinship;
use super::earlier::claims_in;
use super::log::{Changes, Log};
use super::{Content, Dataset, Outline, Reach, Reaches, StoredJob};
use crate::choice::SavedChoice;
use crate::list_file::ListFile;
use crate::progress::ReadProgress;
use crate::settings::Settings;
use crate::{FilesPosition, ListError};

/// As an offset in a list: beyond all of its records.
const WHOLE: u64 = u64::MAX;

pub(crate) enum Verdict {
    Read(Share),
    /// Another job has begun the list, and only it can finish it.
    Begun {
        job: String,
        root: Option<PathBuf>,
    },
}

/// What a job reads of one list.
#[derive(Default)]
pub(crate) struct Share {
    /// The records up to this offset in the text are taken already.
    pub from: u64,
    /// Who took them from where, for the user.
    pub taken_by: String,
    /// In place of the file's digest, to deal records to shards as the claim's first reader did.
    pub deal: Option<u64>,
    /// The stored size and digest of earlier versions of the list that the job has begun.
    pub replaces: Vec<(u64, u64)>,
    /// The job's claims that this list advances, each with its end.
    claims: Vec<(u64, Kinship, Reach)>,
    text_size: u64,
    /// The claim that grows with a pipe.
    pipe: Option<u64>,
}

impl Share {
    pub fn is_none(&self) -> bool {
        self.from == WHOLE
    }

    /// The progress once the records up to `offset` are emitted, or all for `None`.
    pub fn reaches(&self, offset: Option<u64>, piped: Option<Outline>) -> Reaches {
        let size = piped.as_ref().map_or(self.text_size, |text| text.size);
        let reach = offset.map_or(Reach::end(size), |offset| Reach { offset, has_ended: false });
        let reach = |&(id, kinship, end): &(u64, Kinship, Reach)| match kinship {
            Kinship::SameFile => reach.has_ended.then_some((id, end)),
            Kinship::Start => Some((id, reach.min(end))),
            _ => Some((id, reach)),
        };
        let claims = self.claims.iter().filter_map(reach).collect();
        Reaches { claims, pipes: self.pipe.zip(piped).into_iter().collect() }
    }
}

/// One run of one shard, as the log sees it. Its methods block.
pub(crate) struct Taker {
    dataset: Arc<dyn Dataset>,
    settings: Settings,
    progress: ReadProgress,
    state: StateDir,
    me: Claimant,
    shard: u64,
    /// Whether claims under the job's name are its own, wherever they say that its state is.
    trusts_its_name: bool,
    log: Mutex<Log>,
}

impl Taker {
    /// `resumed` is the position that the job starts from, if it has one.
    pub fn open(
        dataset: Arc<dyn Dataset>,
        settings: &Settings,
        progress: &ReadProgress,
        resumed: Option<&FilesPosition>,
        state: &StateDir,
        stop: &CancellationToken,
    ) -> Result<Self, ListError> {
        let folder = dataset.log_folder();
        let home = folder.root().parent().filter(|_| !dataset.has_one_job()).map(Path::to_owned);
        let (shard, mut log) = (settings.own_shard(), Log::read(folder, stop)?);
        let me = Claimant::new(state.path(), home.as_deref(), shard, &SavedChoice::new(settings));
        if let Some(home) = home.as_deref().filter(|_| settings.skips_taken) {
            for root in [None, me.root.clone()] {
                let search = || {
                    dataset.jobs_in(
                        root.as_deref().map_or(home, Path::new),
                        &settings.storage,
                        stop,
                    )
                };
                if !log.has_searched(&root) {
                    let jobs = search().map_err(ListError::log)?;
                    while !log.has_searched(&root) {
                        log.append(Self::enter(&jobs, root.clone(), home, &log), stop)?;
                    }
                }
            }
        }
        // A shard that is new to its job has no position that could tell it so.
        let is_namesake = |by: &&Claimant| by.job == me.job && !by.splits_like(&me);
        if let Some(by) = log.claimants().find(is_namesake).filter(|_| settings.skips_taken) {
            return Err(ListError::SplitChanged { job: by.job.clone(), was: by.describe_split() });
        }
        let earlier = resumed.map(|position| claims_in(position, &me)).unwrap_or_default();
        let unknown = |log: &Log| {
            let unknown = earlier.iter().filter(|(id, ..)| log.claim(*id).is_none());
            let claims = unknown.map(|(id, claim, _)| (*id, claim.clone())).collect();
            Changes { claims, ..Changes::default() }
        };
        while !log.append(unknown(&log), stop)? {}
        let claims = earlier.into_iter().map(|(id, _, reach)| (id, reach)).collect();
        progress.advance(Reaches { claims, ..Reaches::default() });

        let is_guest = !settings.handover.lock().passed.is_empty();
        Ok(Self {
            trusts_its_name: resumed.is_some()
                || is_guest
                || shard.count > 1
                || !settings.skips_taken,
            dataset,
            settings: settings.clone(),
            progress: progress.clone(),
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
            let by = Claimant::new(state, Some(home), shard, &position.choice());
            for (id, claim, reach) in claims_in(position, &by) {
                if *has_stored_all
                    && reach >= claim.end()
                    && !position.choice().matches_nothing(shard)
                {
                    changes.done.push((id, shard.index, claim.size()));
                }
                if log.claim(id).is_none() && entered.insert(id) {
                    changes.claims.push((id, claim));
                }
            }
        }
        Changes { searched: vec![root], ..changes }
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
        stop: &CancellationToken,
    ) -> Result<Verdict, ListError> {
        let log = &mut *lock(&self.log);
        // The log may lag behind a pipe that this job has read, in this run or in one that died.
        let pipes = Reaches { pipes: self.progress.pipes(), ..Reaches::default() };
        self.record(log, &pipes, false, stop)?;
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
                let Some(claim) = self.claim_if_unrelated(file, log, &claims, stop) else { break };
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
        stop: &CancellationToken,
    ) -> Option<Claim> {
        let mut content = Content::of_file(file, None, &self.settings, stop).ok()?;
        let is_new =
            content.same_files(log).ok()?.is_empty() && content.kin(log, |_| true).ok()?.is_empty();
        let claim = content.claim(self.me.clone()).ok()?;
        let is_related = |(_, other): &(u64, Claim)| match (&claim.text, &other.text) {
            (Some(one), Some(other)) => one.marks.iter().zip(&other.marks).all(|(a, b)| a == b),
            _ => claim.stored == other.stored,
        };
        (is_new && !others.iter().any(is_related)).then_some(claim)
    }

    /// The claims that bear on a list, those that cover least of it first.
    fn kin<'a>(
        &self,
        content: &mut Content,
        log: &'a Log,
    ) -> std::io::Result<Vec<(u64, &'a Claim, Kinship)>> {
        let with_claim = |(id, kinship)| Some((id, log.claim(id)?, kinship));
        let counts = |claim: &Claim| self.settings.skips_taken || self.owns(claim);
        let mut all: Vec<_> = content.same_files(log)?.into_iter().filter_map(with_claim).collect();
        all.retain(|(_, claim, _)| counts(claim));
        if !all.iter().any(|(id, claim, _)| log.is_done_by_all(*id, claim) && self.accepts(claim)) {
            // The job's own claim on this file has taken account of all other jobs.
            let is_own = all.iter().any(|(_, claim, _)| self.owns(claim));
            let kin =
                content.kin(log, |claim| if is_own { self.owns(claim) } else { counts(claim) })?;
            all.retain(|(id, ..)| kin.iter().all(|other| other.0 != *id));
            let is_settled = |it: &(u64, Kinship)| is_own && it.1 == Kinship::MaybeLonger;
            all.extend(kin.into_iter().filter(|it| !is_settled(it)).filter_map(with_claim));
        }
        all.sort_by_key(|(_, claim, kinship)| (*kinship != Kinship::Start, claim.size()));
        Ok(all)
    }

    /// Whether the claim's rows include all that this job would choose.
    fn accepts(&self, claim: &Claim) -> bool {
        claim.by.choice.is_empty() || claim.by.choice == self.me.choice
    }

    /// The verdict, and the claims that must be in the log before it holds.
    fn judge(
        &self,
        content: &mut Content,
        log: &Log,
    ) -> Result<(Verdict, Vec<(u64, Claim)>), ListError> {
        let name = content.name.clone();
        let kin = self.kin(content, log).map_err(ListError::unreadable(&name))?;
        let (mut share, mut updates) = (Share::default(), Vec::new());
        // `common` is the part of `share.from` that holds for every shard.
        let (mut common, mut own, mut growing, mut obstacles) = (0, None, None, Vec::new());
        for (id, claim, kinship) in kin {
            let covered = if kinship == Kinship::Start { claim.size() } else { WHOLE };
            let (is_own, is_done) = (self.owns(claim), log.is_done_by_all(id, claim));
            let is_same = matches!(kinship, Kinship::Same | Kinship::SameFile);
            let done_here = log
                .done_size(id, self.shard)
                .map(Reach::end)
                .filter(|_| claim.by.splits_like(&self.me));
            let reach =
                done_here.max(self.progress.reach(id).filter(|_| is_own)).unwrap_or_default();
            let is_pipe_again =
                content.file().is_none() && claim.stored.is_none() && reach < claim.end();
            let is_followed =
                self.settings.follow.is_some() && claim.file == name && content.file().is_some();
            // These grow in place, or each checkpoint and each appended line would add a claim.
            if is_own && kinship == Kinship::Start && (is_pipe_again || is_followed) {
                growing = Some((id, claim));
            }
            let is_open = is_own && !is_done;
            let taken = match kinship {
                _ if is_done || reach >= claim.end() && (is_own || covered == WHOLE) => covered,
                _ if !is_own => {
                    obstacles.push((covered, claim, Obstacle::Unfinished));
                    continue;
                }
                Kinship::SameFile => claim.from,
                _ => reach.offset.max(claim.from).min(covered),
            };
            if is_own && is_same {
                own = Some(id);
            }
            if is_open && kinship != Kinship::MaybeLonger {
                share.claims.push((id, kinship, claim.end()));
                share.replaces.extend(claim.stored.filter(|_| kinship != Kinship::Longer));
                // A first attempt that stored nothing may have had other settings.
                let root = if self.me.shards > 1 { &claim.by.root } else { &self.me.root };
                let by = Claimant { root: root.clone(), ..self.me.clone() };
                if by != claim.by {
                    updates.push((id, Claim { by, ..claim.clone() }));
                }
            }
            if !self.settings.skips_taken {
                // A job that is to read everything goes on with a list as it began it.
                if is_same && is_open && reach < claim.end() {
                    (share.from, share.deal) = (claim.from, Some(claim.deal));
                }
            } else if !is_open && !self.accepts(claim) {
                obstacles.push((taken, claim, Obstacle::OtherChoice));
            } else if kinship == Kinship::MaybeLonger {
                obstacles.push((taken, claim, Obstacle::Doubt));
            } else {
                common = if is_done { common.max(taken) } else { common };
                if is_open && (is_same || own.is_none()) {
                    share.deal = Some(claim.deal);
                }
                if taken > share.from {
                    share.from = taken;
                    share.taken_by = format!("{} took it from {}", claim.by.describe(), claim.file);
                }
            }
        }
        if let Some((_, claim, obstacle)) = obstacles.into_iter().rfind(|it| it.0 > share.from) {
            return Ok((self.verdict_on(obstacle, claim, name)?, Vec::new()));
        }
        share.text_size = content.text.as_ref().map_or(0, |text| text.size);
        if own.is_none() && !share.is_none() {
            let mut claim = content.claim(self.me.clone()).map_err(ListError::unreadable(&name))?;
            (claim.from, claim.deal) = (common, share.deal.unwrap_or(claim.deal));
            if let Some((_, old)) = growing.filter(|_| share.deal.is_some()) {
                claim.from = claim.from.max(old.from);
            }
            let id = growing.map_or_else(|| new_id(log, &claim), |(id, _)| id);
            let kinship = if claim.text.is_some() { Kinship::Same } else { Kinship::SameFile };
            share.claims.push((id, kinship, claim.end()));
            // A pipe that has brought nothing beyond its claim needs no entry.
            if log.claim(id) != Some(&claim) {
                updates.push((id, claim));
            }
            own = Some(id);
        }
        share.pipe = own.filter(|_| content.file().is_none());
        Ok((Verdict::Read(share), updates))
    }

    fn verdict_on(
        &self,
        obstacle: Obstacle,
        claim: &Claim,
        file: String,
    ) -> Result<Verdict, ListError> {
        let (other, source) = (claim.by.describe(), &claim.file);
        let again = match self.dataset.has_one_job() {
            true => "use a new folder",
            false => {
                "set a new `JobBuilder::name` to read it again; `Files::skip_existing` then leaves \
                 out the rows that are stored"
            }
        };
        let problem = match obstacle {
            Obstacle::Unfinished if claim.by.splits_like(&self.me) => {
                let (job, root) = (claim.by.job.clone(), claim.by.root.clone().map(PathBuf::from));
                return Ok(Verdict::Begun { job, root });
            }
            Obstacle::Unfinished => format!(
                "{other} started with {} on the same list, {source}, and has not finished it. Go on with \
                 the same `Files::shard`, or {again}",
                claim.by.describe_split()
            ),
            Obstacle::OtherChoice => format!(
                "{other} took the same list, {source}, {}, and another choice of its rows may repeat \
                 some. Choose as it did, or {again}",
                claim.by.choice
            ),
            Obstacle::Doubt => format!(
                "most or all of it is the start of a longer list, which {other} took from {source}. \
                 Leave it out, or {again}"
            ),
        };
        Err(ListError::Taken { file, problem })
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
        let (Ok(mut log), Some(reaches)) = (self.log.try_lock(), position.reaches()) else {
            return Ok(());
        };
        let has_ended =
            |(id, reach): (&u64, &Reach)| log.claim(*id).is_some_and(|it| *reach >= it.end());
        let is_stored = is_at_rest
            && reaches.claims.iter().any(has_ended)
            && !position.choice().matches_nothing(position.own_shard())
            && self.dataset.has_all_rows_of(&self.state, stop).map_err(ListError::log)?;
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
                self.progress.forget(ended);
                return Ok(());
            }
        }
    }
}

#[derive(Clone, Copy)]
enum Obstacle {
    Unfinished,
    OtherChoice,
    Doubt,
}

/// An id that no other claim has, since only one process writes the next entry.
fn new_id(log: &Log, claim: &Claim) -> u64 {
    xxh3_64(format!("{} {}", log.last, claim.file).as_bytes())
}
