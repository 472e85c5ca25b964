//! Splits the limit among shards, so that their rows add up to it however unevenly they lie.
//!
//! Every shard counts the same rows, and so comes to the same parts. Lists that lie within the limit
//! are taken whole, and the list in which it falls is split as evenly as the shares allow. So no
//! part shrinks when the limit rises or a later list appears.

use arrow_schema::SchemaRef;
use blobflow_runtime::TaskContext;

use super::chooser::Chooser;
use super::list_settings::ListSettings;
use super::position;
use crate::ListError;
use crate::error::check_stop;
use crate::finding::ListFile;
use crate::formats::{Opener, Shard};

/// This shard's part of the limit.
pub(crate) fn quota(
    settings: &ListSettings,
    files: &[ListFile],
    schema: &SchemaRef,
    context: &TaskContext,
) -> Result<Option<u64>, ListError> {
    let Some(mut left) = settings.choice.limit else { return Ok(None) };
    let (shard, mut own) = (settings.own_shard(), 0);
    let is_endless = settings.inputs.follow.is_some() || settings.inputs.pipes().next().is_some();
    if shard.count > 1 && !is_endless {
        let mut whole = ListSettings { target: None, shard: Shard::WHOLE, ..settings.clone() };
        if !whole.syntax.required.is_empty() {
            whole.choice.select = whole.syntax.required.clone();
        }
        let chooser = Chooser::new(&whole, schema, None, None, context);
        let mut census = Census { settings, opener: whole.opener(), schema, chooser };
        for file in files.iter().filter(|file| settings.is_ready(file)) {
            let counts = census.count(file, left.div_ceil(shard.count))?;
            match left.checked_sub(counts.iter().sum()) {
                Some(rest @ 1..) => (left, own) = (rest, own + counts[shard.index as usize]),
                _ => return Ok(Some(own + even_part(left, &counts, shard.index))),
            }
        }
    }
    Ok(Some(own + left / shard.count + u64::from(shard.index < left % shard.count)))
}

/// How many of `rows` go to shard `index` if they are dealt in turn, each shard having room for its
/// count.
fn even_part(rows: u64, counts: &[u64], index: u64) -> u64 {
    let dealt = |rounds: u64| counts.iter().map(|count| rounds.min(*count)).sum::<u64>();
    let bits = (0..u64::BITS).rev().map(|bit| 1 << bit);
    let rounds = bits.fold(0, |low, bit| if dealt(low | bit) <= rows { low | bit } else { low });
    let ahead = counts[..index as usize].iter().filter(|count| **count > rounds).count();
    let has_one_more = (ahead as u64) < rows - dealt(rounds);
    counts[index as usize].min(rounds.saturating_add(has_one_more.into()))
}

struct Census<'a> {
    settings: &'a ListSettings,
    /// Opens the rows of all shards.
    opener: Opener<'a>,
    schema: &'a SchemaRef,
    chooser: Chooser,
}

impl Census<'_> {
    /// The chosen rows of each shard in `file`. It stops counting once all have `enough`.
    fn count(&mut self, file: &ListFile, enough: u64) -> Result<Vec<u64>, ListError> {
        let (settings, stop, name) = (self.settings, self.opener.stop, file.name());
        let (shards, unreadable) = (settings.own_shard().count, ListError::unreadable(&name));
        let mut list = self.opener.file(file)?;
        list.folders.0.retain(|(name, _)| position(self.schema, name).is_some());
        let arrangement = list.arrange(self.schema, stop)?;
        let is_by_position = settings.file_shard().count > 1;
        let runs = list.rows.runs_of_shards(shards).filter(|_| is_by_position);
        if let (Some(runs), None) = (&runs, &settings.choice.filter) {
            return Ok(runs.iter().map(|run| run.end - run.start).collect());
        }
        let mut digest = None;
        let mut counts = vec![0; shards as usize];
        while counts.iter().any(|count| *count < enough)
            && let Some((batch, _)) = list.read(&arrangement, usize::MAX)?
        {
            check_stop(stop).map_err(&unreadable)?;
            let hosts = settings.host_shard.as_ref().map(|it| it.hashes(&batch)).transpose()?;
            for (row, value) in self.chooser.recall(&list, &batch)? {
                let record = list.rows.cursor_after(row).1 - 1;
                let owner = match (&hosts, &runs) {
                    (Some(hosts), _) => hosts[row],
                    (_, Some(runs)) => {
                        runs.iter().take_while(|run| !run.contains(&record)).count() as u64
                    }
                    _ if is_by_position && let Some(deal) = list.rows.deal_of(row) => deal,
                    _ if is_by_position => {
                        let hash = || file.digest(std::iter::once(0..file.stat.size), stop);
                        let digest =
                            *digest.insert(digest.map_or_else(hash, Ok).map_err(&unreadable)?);
                        record + shards - digest % shards
                    }
                    _ => value.unwrap_or_default().short(),
                };
                counts[(owner % shards) as usize] += 1;
            }
        }
        Ok(counts)
    }
}
