//! Decides how much of one list a job reads, from the claims that bear on it.

use std::path::PathBuf;

use blobflow_runtime::job_setting::JOB_NAME;

use super::{Taker, new_id, new_order};
use crate::ListError;
use crate::choosing::spell_rows;
use crate::formats::Outline;
use crate::setting::{SHARD, SKIP_EXISTING};
use crate::taken::claim::{Claim, Claimant, Reach, Reaches};
use crate::taken::content::{Content, Kinship};
use crate::taken::log::Log;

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

/// Why a job cannot simply read on behind a claim.
#[derive(Clone, Copy)]
enum Obstacle {
    Unfinished,
    OtherChoice,
    Doubt,
    /// The lists share their start, and others have changed keys since.
    Overtaken,
}

impl Taker {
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
        let is_begun = all.iter().any(|(id, it, _)| self.owns(it) && !log.is_done_by_all(*id, it));
        let holds = |&(id, claim, kinship): &(u64, &Claim, Kinship)| {
            // The rest of an older list undoes a newer one's changes, so that one is read again.
            let is_undone = self.dataset.upserts()
                && !self.owns(claim)
                && kinship != Kinship::Start
                && (is_begun || self.resumed_order.is_some_and(|order| order < claim.order));
            // The destination itself then says which rows it has.
            let is_moot = self.settings.choice.skip_existing.is_some()
                && (kinship == Kinship::MaybeLonger || !self.accepts(claim));
            !(log.is_done_by_all(id, claim) && (is_undone || is_moot))
        };
        all.retain(holds);
        if !all.iter().any(|(id, claim, _)| log.is_done_by_all(*id, claim) && self.accepts(claim)) {
            // The job's own claim on this file has taken account of all other jobs.
            let is_own = all.iter().any(|(_, claim, _)| self.owns(claim));
            let kin =
                content.kin(log, |claim| if is_own { self.owns(claim) } else { counts(claim) })?;
            all.retain(|(id, ..)| kin.iter().all(|other| other.0 != *id));
            let is_settled = |it: &(u64, Kinship)| is_own && it.1 == Kinship::MaybeLonger;
            all.extend(
                kin.into_iter().filter(|it| !is_settled(it)).filter_map(with_claim).filter(holds),
            );
        }
        all.sort_by_key(|(_, claim, kinship)| (*kinship != Kinship::Start, claim.size()));
        Ok(all)
    }

    /// Whether the claim's rows include all that this job would choose.
    fn accepts(&self, claim: &Claim) -> bool {
        claim.by.choice.is_empty() || claim.by.choice == self.me.choice
    }

    /// The verdict, and the claims that must be in the log before it holds.
    pub(super) fn judge(
        &self,
        content: &mut Content,
        log: &Log,
    ) -> Result<(Verdict, Vec<(u64, Claim)>), ListError> {
        let name = content.name.clone();
        let kin = self.kin(content, log).map_err(ListError::unreadable(&name))?;
        let (mut share, mut updates) = (Share::default(), Vec::new());
        // `common` is the part of `share.from` that holds for every shard.
        let (mut common, mut own, mut growing, mut obstacles) = (0, None, None, Vec::new());
        let mut longest = None;
        for &(id, claim, kinship) in &kin {
            let covered = if kinship == Kinship::Start { claim.size() } else { WHOLE };
            let (is_own, is_done) = (self.owns(claim), log.is_done_by_all(id, claim));
            let is_same = matches!(kinship, Kinship::Same | Kinship::SameFile);
            let done_here = log
                .done_size(id, self.shard)
                .map(Reach::end)
                .filter(|_| claim.by.splits_like(&self.me));
            let reach =
                done_here.max(self.position.reach(id).filter(|_| is_own)).unwrap_or_default();
            let is_pipe_again =
                content.file().is_none() && claim.stored.is_none() && reach < claim.end();
            let is_followed = self.settings.inputs.follow.is_some()
                && claim.file == name
                && content.file().is_some();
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
                    longest = Some(claim).filter(|_| is_done && !is_same);
                    share.taken_by = format!("{} took it from {}", claim.by.describe(), claim.file);
                }
            }
        }
        if let Some((_, claim, obstacle)) = obstacles.into_iter().rfind(|it| it.0 > share.from) {
            return Ok((self.verdict_on(obstacle, claim, name)?, Vec::new()));
        }
        // With keys, the same rows may as well be new changes, unless the very file has grown.
        if let Some(claim) = longest.filter(|it| it.file != name || content.file().is_none())
            && own.is_none()
            && self.dataset.upserts()
            && self.settings.choice.skip_existing.is_none()
            && log
                .claims()
                .any(|(id, it)| it.order >= claim.order && kin.iter().all(|it| it.0 != id))
        {
            return Ok((self.verdict_on(Obstacle::Overtaken, claim, name)?, Vec::new()));
        }
        share.text_size = content.text.as_ref().map_or(0, |text| text.size);
        if own.is_none() && !share.is_none() {
            let claim = content.claim(self.me.clone(), new_order(log, 0));
            let mut claim = claim.map_err(ListError::unreadable(&name))?;
            (claim.from, claim.deal) = (common, share.deal.unwrap_or(claim.deal));
            if let Some((_, old)) = growing.filter(|_| share.deal.is_some()) {
                (claim.from, claim.order) = (claim.from.max(old.from), old.order);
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
            true => "use a new folder".to_owned(),
            false => format!(
                "set a new {JOB_NAME} to read it again; {SKIP_EXISTING} then leaves \
                 out the rows that are stored"
            ),
        };
        let problem = match obstacle {
            Obstacle::Unfinished if claim.by.splits_like(&self.me) => {
                let (job, root) = (claim.by.job.clone(), claim.by.root.clone().map(PathBuf::from));
                return Ok(Verdict::Begun { job, root });
            }
            Obstacle::Unfinished => format!(
                "{other} started with {} on the same list, {source}, and has not finished it. Go on with \
                 the same {SHARD}, or {again}",
                claim.by.describe_split()
            ),
            Obstacle::OtherChoice => format!(
                "{other} took the same list, {source}, {}, and another choice of its rows may repeat \
                 some. Choose as it did, or set {SKIP_EXISTING}",
                spell_rows(&claim.by.choice)
            ),
            Obstacle::Doubt => format!(
                "most or all of it is the start of a longer list, which {other} took from {source}. \
                 Leave it out, or set {SKIP_EXISTING} to add only its new rows"
            ),
            Obstacle::Overtaken => format!(
                "it starts with the same rows as {source}, which {other} took, and later lists may \
                 have changed their keys. To apply those rows again, set a new {JOB_NAME}. \
                 Otherwise remove them from it"
            ),
        };
        Err(ListError::Taken { file, problem })
    }
}
