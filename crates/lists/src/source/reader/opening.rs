//! Opens the next list, at the row from which the dataset still needs it.

use std::io;

use arrow_schema::SchemaRef;

use super::{Open, Reader, Step};
use crate::ListError;
use crate::finding::{Fingerprint, ListFile};
use crate::formats::List;
use crate::taken::{Content, Share, Stage, Verdict};

/// The most files, and the most bytes of them, that are claimed along with the one at hand.
const CLAIM_AHEAD: (usize, u64) = (256, 16 << 20);
/// How many skipped lists the log names.
const SKIPS_NAMED: u64 = 10;

impl Reader {
    /// A partly read list may be left for later, unless it was this job's input and is gone.
    pub(super) fn check_vanished(&mut self) -> Result<(), ListError> {
        let is_guest = self.taking.is_guest();
        for file in std::mem::take(&mut self.vanished) {
            if !is_guest && self.settings.inputs.file_at(&file, &self.settings.stop).is_none() {
                return Err(ListError::Vanished { file });
            }
            if self.is_first_round {
                tracing::warn!("{file} is only partly read; name it as an input to add the rest");
            }
        }
        Ok(())
    }

    /// The job's share of a list, or `None` if the job ends here so that another can go on.
    fn share(&mut self, name: &str, verdict: Verdict) -> Result<Option<Share>, ListError> {
        let mut handover = self.taking.handover();
        let share = match verdict {
            Verdict::Read(share) => share,
            Verdict::Begun { job, root } => {
                if !self.taking.has_successor
                    || !handover.passed.insert((job.clone(), name.to_owned()))
                {
                    let problem = format!("job {job} has begun the same list; let it finish first");
                    return Err(ListError::Taken { file: name.to_owned(), problem });
                }
                tracing::info!(
                    "job {job} has begun the list in {name}, so this run goes on with it"
                );
                handover.next_job = Some((job, root));
                handover.pipes = self.prepared.as_mut().map(|it| std::mem::take(&mut it.pipes));
                handover.seen.push(self.position.files());
                let rows = self.position.tally().rows.unwrap_or(0);
                handover.rows.insert(self.context.state_dir().path().to_owned(), rows);
                self.has_handed_over = true;
                return Ok(None);
            }
        };
        for earlier in std::mem::take(&mut self.vanished) {
            let stored =
                self.position.get(&earlier).map(|it| (it.fingerprint.size, it.fingerprint.digest));
            match stored.is_some_and(|stored| share.replaces.contains(&stored)) {
                true => self.position.remove(&earlier),
                false => self.vanished.push(earlier),
            }
        }
        let is_news = self.position.get(name).is_none()
            && !handover.seen.iter().any(|it| it.contains_key(name));
        if share.from > 0 && is_news && self.settings.skips_taken {
            let (skipped, start) = (self.context.counter("skipped_lists"), !share.is_none());
            if skipped.get() < SKIPS_NAMED || start {
                let part = if start { "the start of " } else { "" };
                tracing::info!("skipping {part}{name}, since {}", share.taken_by);
            }
            skipped.add(u64::from(!start));
        }
        Ok(Some(share))
    }

    pub(super) fn open_pipe(&mut self, list: List, schema: &SchemaRef) -> Result<(), ListError> {
        let (name, mut open) = (list.name.clone(), self.arrange(list, schema)?);
        if !self.settings.skips_taken {
            tracing::warn!("{name} cannot resume: if this run ends early, it must start again");
        }
        if let Some(taker) = &self.taker {
            let spill = self.context.spill_dir();
            let content = Content::of_pipe(&mut open.list, spill, &self.settings);
            let mut content = content.map_err(ListError::unreadable(&name))?;
            let verdict = taker.take(&mut content, std::iter::empty())?;
            let Some(share) = self.share(&name, verdict)? else {
                self.taking.handover().pipes.get_or_insert_default().push_front(open.list);
                return Ok(());
            };
            open.share = share;
        }
        open.list.rows.begin(open.share.deal.unwrap_or(0), open.share.from);
        self.open = Some(open);
        Ok(())
    }

    /// The file's fingerprint, and the log's verdict on it.
    fn identify(
        &self,
        file: &ListFile,
        known: Option<Fingerprint>,
    ) -> Result<(Fingerprint, Verdict), ListError> {
        let (name, stamp) = (file.name(), file.stat.settled_stamp());
        let unreadable = ListError::unreadable(&name);
        let Some(taker) = &self.taker else {
            let fingerprint = known.map_or_else(|| self.survey().fingerprint(file), Ok);
            return Ok((fingerprint.map_err(unreadable)?, Verdict::Read(Share::default())));
        };
        // A job claims little that it may never read: no more than it has read, and none past a limit.
        let most =
            if self.settings.choice.limit.is_some() { 0 } else { self.opened.min(CLAIM_AHEAD.0) };
        let ahead = self.queue.iter().take(most).scan(0, |bytes, file| {
            *bytes += file.stat.size;
            (*bytes <= CLAIM_AHEAD.1).then_some(file)
        });
        let mut content = Content::of_file(file, known, &self.settings).map_err(&unreadable)?;
        let verdict = taker.take(&mut content, ahead)?;
        let digest = content.own_digest().map_err(&unreadable)?;
        Ok((known.unwrap_or(Fingerprint::of(file, digest, stamp)), verdict))
    }

    pub(super) fn open_file(
        &mut self,
        mut file: ListFile,
        schema: &SchemaRef,
    ) -> Result<Step, ListError> {
        let name = file.name();
        let unreadable = ListError::unreadable(&name);
        let begun = self.position.get(&name).and_then(|entry| match entry.stage {
            Stage::Reading(cursor) => Some((entry.fingerprint, cursor)),
            _ => None,
        });
        if begun.is_none() {
            // Check the file again, as it may have been queued for hours. If it is skipped here, a
            // later listing finds it.
            let following = self.settings.inputs.follow.is_some();
            match file.stat_now() {
                Err(cause) if following && cause.kind() == io::ErrorKind::NotFound => {
                    return Ok(Step::Busy);
                }
                stat => file.stat = stat.map_err(&unreadable)?,
            }
            if !self.settings.is_ready(&file) {
                return Ok(Step::Busy);
            }
        }
        let (fingerprint, verdict) = self.identify(&file, begun.map(|it| it.0))?;
        let Some(share) = self.share(&name, verdict)? else { return Ok(Step::Busy) };
        // `distinct` needs the values of a list that is skipped.
        if share.is_none() && self.settings.choice.distinct.is_none() {
            self.bytes_skipped.add(fingerprint.size);
            return Ok(self.end_of(name.clone(), Some(fingerprint), share.reaches(None, None)));
        }
        self.opened += 1;
        let mut open = self.arrange(self.settings.opener().file(&file)?, schema)?;
        open.list.rows.begin(share.deal.unwrap_or(fingerprint.digest), share.from);
        if let Some((_, cursor)) = begun {
            open.list.rows.seek(&file, cursor).map_err(unreadable)?;
            if self.is_first_round {
                self.bytes_skipped.add(open.list.rows.stored_bytes_read());
            }
        }
        self.open = Some(Open { file: Some((file, fingerprint)), share, ..open });
        Ok(Step::Busy)
    }
}
