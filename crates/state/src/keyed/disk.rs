//! The keys that a task has moved out of memory.
//!
//! A value's row is `VALUE` and its key. A deadline's is `DEADLINE`, its time and its key.

use std::fmt::Debug;
use std::io;
use std::path::Path;
use std::sync::Arc;

use serde::Serialize;

use crate::{Error, Host, State};

const DEADLINE: u8 = 0;
const VALUE: u8 = 1;
/// Flipping it makes times sort as their bytes do.
const SIGN: i64 = i64::MIN;

/// Where keyed state goes when memory is full. `JobBuilder::keyed_state` takes one.
pub trait StateBackend: Debug + Send + Sync + 'static {
    /// How many keys each task of a node keeps in memory.
    fn cached_keys(&self) -> usize;

    /// Makes an empty store in `folder`. It need not be durable, since a restore fills a new one.
    fn create(&self, folder: &Path) -> io::Result<Arc<dyn SortedStore>>;
}

/// A map of bytes to bytes. Its methods may block.
pub trait SortedStore: Send + Sync {
    /// The key's value.
    fn get(&self, key: &[u8]) -> io::Result<Option<Vec<u8>>>;

    /// Sets each key, or removes it if it has no value. The keys ascend, and none comes twice.
    fn write(&self, changes: Vec<(Vec<u8>, Option<Vec<u8>>)>) -> io::Result<()>;

    /// The first `limit` keys from `start` on, with their values.
    fn scan(&self, start: &[u8], limit: usize) -> io::Result<Vec<(Vec<u8>, Vec<u8>)>>;
}

pub(super) struct Disk {
    store: Arc<dyn SortedStore>,
    host: Arc<dyn Host>,
    /// Written before the next read. A key's last change counts.
    changes: Vec<(Vec<u8>, Option<Vec<u8>>)>,
    wanted: Vec<Vec<u8>>,
    error: Option<postcard::Error>,
    /// No deadline's row comes before this one.
    first_deadline: Option<Vec<u8>>,
}

fn decode<T: State>(bytes: &[u8]) -> Result<T, Error> {
    postcard::from_bytes(bytes).map_err(|error| Error::Encoding(error.to_string()))
}

fn time_of(row: &[u8]) -> Option<i64> {
    Some(i64::from_be_bytes(*row.strip_prefix(&[DEADLINE])?.first_chunk()?) ^ SIGN)
}

impl Disk {
    pub(super) async fn create(
        backend: Arc<dyn StateBackend>,
        host: Arc<dyn Host>,
    ) -> Result<Self, Error> {
        let folder = host.spill_dir().join(uuid::Uuid::new_v4().simple().to_string());
        let store = host.blocking(move || backend.create(&folder)).await?;
        let (changes, wanted, error, first_deadline) = Default::default();
        Ok(Self { store, host, changes, wanted, error, first_deadline })
    }

    fn encode(&mut self, prefix: &[u8], value: &impl Serialize) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(64);
        bytes.extend(prefix);
        postcard::to_extend(value, bytes).map_err(|it| self.error = Some(it)).unwrap_or_default()
    }

    pub(super) fn want(&mut self, key: &impl Serialize) {
        let row = self.encode(&[VALUE], key);
        self.wanted.push(row);
    }

    pub(super) fn set(&mut self, key: &impl Serialize, value: Option<&impl Serialize>) {
        let change = (self.encode(&[VALUE], key), value.map(|value| self.encode(&[], value)));
        self.changes.push(change);
    }

    fn deadline_row(&mut self, key: &impl Serialize, time: i64) -> Vec<u8> {
        self.encode(&[&[DEADLINE][..], &(time ^ SIGN).to_be_bytes()].concat(), key)
    }

    pub(super) fn remove_deadline(&mut self, key: &impl Serialize, time: i64) {
        let row = self.deadline_row(key, time);
        self.changes.push((row, None));
    }

    pub(super) fn set_deadline(&mut self, key: &impl Serialize, time: i64) {
        let row = self.deadline_row(key, time);
        if self.first_deadline.as_ref().is_none_or(|first| row < *first) {
            self.first_deadline = Some(row.clone());
        }
        self.changes.push((row, Some(Vec::new())));
    }

    pub(super) fn first_deadline(&self) -> Option<i64> {
        time_of(self.first_deadline.as_ref()?)
    }

    /// Writes the changes, and then reads.
    async fn read<R: Send + 'static>(
        &mut self,
        read: impl FnOnce(&dyn SortedStore) -> io::Result<R> + Send + 'static,
    ) -> Result<R, Error> {
        self.error.take().map_or(Ok(()), |it| Err(Error::Encoding(it.to_string())))?;
        let (store, mut changes) = (self.store.clone(), std::mem::take(&mut self.changes));
        let work = move || {
            changes.reverse();
            changes.sort_by(|one, other| one.0.cmp(&other.0));
            changes.dedup_by(|one, other| one.0 == other.0);
            store.write(changes).and_then(|()| read(&*store))
        };
        self.host.blocking(work).await
    }

    pub(super) async fn get_wanted<K: State, V: State>(&mut self) -> Result<Vec<(K, V)>, Error> {
        let mut rows = std::mem::take(&mut self.wanted);
        let found = self.read(move |store| {
            rows.sort_unstable();
            rows.dedup();
            let get = |row: Vec<u8>| Some(store.get(&row).transpose()?.map(|value| (row, value)));
            rows.into_iter().filter_map(get).collect()
        });
        entries(found.await?)
    }

    /// The next values after `cursor`, which starts empty. None are left if it gives none.
    pub(super) async fn scan<K: State, V: State>(
        &mut self,
        cursor: &mut Vec<u8>,
        limit: usize,
    ) -> Result<Vec<(K, V)>, Error> {
        let start = std::mem::take(cursor).max(vec![VALUE]);
        let rows = self.read(move |store| store.scan(&start, limit)).await?;
        *cursor = rows.last().map(|(row, _)| [row, &[0][..]].concat()).unwrap_or_default();
        entries(rows)
    }

    /// Removes up to `limit` deadlines that have come, and gives their keys.
    pub(super) async fn take_due<K: State>(
        &mut self,
        now: i64,
        limit: usize,
    ) -> Result<Vec<K>, Error> {
        let Some(start) = self.first_deadline.take() else { return Ok(Vec::new()) };
        let mut keys = Vec::new();
        for (row, _) in self.read(move |store| store.scan(&start, limit + 1)).await? {
            let Some(time) = time_of(&row) else { break };
            if time > now || keys.len() == limit {
                self.first_deadline = Some(row);
                break;
            }
            keys.push(decode(&row[1 + size_of::<i64>()..])?);
            self.changes.push((row, None));
        }
        Ok(keys)
    }
}

fn entries<K: State, V: State>(rows: Vec<(Vec<u8>, Vec<u8>)>) -> Result<Vec<(K, V)>, Error> {
    rows.iter().map(|(row, value)| Ok((decode(&row[1..])?, decode(value)?))).collect()
}
