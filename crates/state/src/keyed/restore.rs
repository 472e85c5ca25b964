//! Rebuilds a task's keyed state from the logs of the tasks that had its keys.

use std::hash::Hash;

use super::changelog::Amount;
use super::log::{Block, GROUPS, Log};
use super::{Deadline, KeyedMap};
use crate::encoding::{decode, versioned};
use crate::hash::{hash_of, task_for_hash};
use crate::{Error, Host, State};

type Changes<K, V> = Vec<(K, Option<V>)>;

fn decode_block<K: State, V: State>(bytes: &[u8]) -> Result<Changes<K, V>, Error> {
    decode(bytes, true).map_err(Error::Encoding)
}

fn is_in_group<K: Hash, V>(changes: &Changes<K, V>, group: u8, log: &Log) -> bool {
    changes.iter().map(|(key, _)| hash_of(key)).all(|hash| {
        task_for_hash(hash, GROUPS) == usize::from(group)
            && log.hashes.is_some_and(|(least, greatest)| (least..=greatest).contains(&hash))
    })
}

/// Another build or processor may hash keys in another way. One file tells that for all.
async fn hashes_alike<K: State + Hash, V: State>(
    log: &Log,
    host: &dyn Host,
) -> Result<bool, Error> {
    let Some(file) = log.files.last() else { return Ok(false) };
    let fits = |(group, bytes): &Block| Ok(is_in_group::<K, V>(&decode_block(bytes)?, *group, log));
    let blocks = file.blocks(host).await?;
    blocks.iter().take(8).try_fold(true, |all_fit, block| Ok(all_fit && fits(block)?))
}

impl<K: State + Hash + Eq, V: State, D: Deadline<V>> KeyedMap<K, V, D> {
    /// Takes the keys that it `owns` from the logs of all tasks of the last run.
    pub async fn restore(
        &mut self,
        mut logs: Vec<&Log>,
        owns: impl Fn(&K) -> bool + Sync,
    ) -> Result<(), Error> {
        let (host, (index, tasks)) = (self.host.clone(), self.host.task());
        let owners =
            |(least, greatest)| task_for_hash(least, tasks)..=task_for_hash(greatest, tasks);
        let is_shared = |hashes| owners(hashes).contains(&index);
        // Where no log has a file, there is so little state that each task reads it all.
        let sample = logs.iter().max_by_key(|it| (!it.files.is_empty(), it.hashes.map(is_shared)));
        let Some(sample) = sample else { return Ok(()) };
        let is_sorted = hashes_alike::<K, V>(sample, &*host).await?;
        logs.retain(|log| !is_sorted || log.hashes.is_some_and(is_shared));

        let is_wanted = |group: u8| {
            let step = u64::MAX / GROUPS as u64 + 1;
            !is_sorted || is_shared((u64::from(group) * step, u64::from(group) * step + (step - 1)))
        };
        let (mut replayed, mut has_migrated) = (0, false);
        self.changelog.is_muted = true;
        for log in &logs {
            for file in log.files.iter().map(Some).chain([None]) {
                let blocks = match file {
                    Some(file) => file.blocks(&*host).await?,
                    None => log.tail.clone(),
                };
                for (group, bytes) in blocks.into_iter().filter(|(group, _)| is_wanted(*group)) {
                    versioned::HAS_MIGRATED.set(false);
                    let changes = decode_block(&bytes)?;
                    has_migrated |= versioned::HAS_MIGRATED.get();
                    if is_sorted && !is_in_group(&changes, group, log) {
                        return Err(Error::Encoding("some keys have a new hash".into()));
                    }
                    replayed += changes.len() as u64;
                    self.adopt(changes, &owns).await?;
                }
            }
        }
        self.log_changes().await?;
        self.changelog.is_muted = false;

        let is_own = |log: &Log| log.hashes.is_some_and(|it| owners(it).count() == 1);
        let is_current = is_sorted && !has_migrated && host.keeps_files();
        // A sweep that was under way is done at once, or short runs would never finish one.
        match logs[..] {
            [log] if is_current && is_own(log) && !log.is_being_swept => {
                self.changelog.log = log.clone();
                self.changelog.kept = Amount { changes: replayed, bytes: log.size() };
            }
            _ => self.begin_sweep(true),
        }
        Ok(())
    }

    /// Sets or removes those of the keys that it `owns`.
    pub async fn adopt(
        &mut self,
        changes: Vec<(K, Option<V>)>,
        owns: impl Fn(&K) -> bool,
    ) -> Result<(), Error> {
        let mut changes = changes.into_iter();
        while changes.len() > 0 {
            let part = changes.by_ref().take(4096).filter(|(key, _)| owns(key));
            let (keys, values): (Vec<_>, Vec<_>) = part.unzip();
            let keys = self.look_up(keys.into_iter());
            self.load().await?;
            for (key, value) in keys.into_iter().zip(values) {
                self.update(key, |_, place| *place = value);
            }
            self.trim().await?;
        }
        Ok(())
    }
}
