//! Operators with state per key.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::hash::Hash;
use std::marker::PhantomData;
use std::sync::Arc;

use async_trait::async_trait;

use crate::{
    Operator, Route, Saved, Snapshot, State, Stream, TaskContext, TaskError, task_for_key,
};

type Table<K, S> = HashMap<K, S, ahash::RandomState>;

impl<T: Send + 'static> Stream<T> {
    /// Sends all records with the same key to the same one of `parallelism` new tasks, for an
    /// operator with state per key.
    pub fn key_by<K, F>(self, parallelism: usize, key: F) -> KeyedStream<T, F>
    where
        K: Hash + Eq + State,
        F: Fn(&T) -> K + Send + Sync + 'static,
    {
        let key = Arc::new(key);
        let stream = Self::exchange(None, vec![self], ByKey(key.clone()), parallelism);
        KeyedStream { stream, key }
    }
}

/// A stream whose records are grouped by a key. [`Stream::key_by`] makes one.
///
/// The state lives in memory, is saved whole in each checkpoint, and follows its key when the
/// parallelism changes.
#[must_use = "a keyed stream needs `process` or `fold`"]
pub struct KeyedStream<T, F> {
    stream: Stream<T>,
    key: Arc<F>,
}

impl<T, K, F> KeyedStream<T, F>
where
    T: Send + 'static,
    K: Hash + Eq + State,
    F: Fn(&T) -> K + Send + Sync + 'static,
{
    /// Calls `f` with each record and its key's state, and emits what `f` returns. The state starts
    /// as `None`, and setting it to `None` frees the key.
    ///
    /// ```
    /// # use blobflow_runtime::Stream;
    /// fn first_sightings(words: Stream<String>) -> Stream<String> {
    ///     words.key_by(4, String::clone).process("seen", |seen: &mut Option<()>, word| {
    ///         seen.replace(()).is_none().then_some(word)
    ///     })
    /// }
    /// ```
    pub fn process<S, I>(
        self,
        name: &str,
        f: impl Fn(&mut Option<S>, T) -> I + Send + Sync + 'static,
    ) -> Stream<I::Item>
    where
        S: State,
        I: IntoIterator<Item: Send + 'static>,
    {
        let update = move |table: &mut Table<K, Option<S>>, key, record, out: &mut Vec<_>| {
            let mut slot = match table.entry(key) {
                Entry::Occupied(slot) => slot,
                Entry::Vacant(slot) => slot.insert_entry(None),
            };
            out.extend(f(slot.get_mut(), record));
            if slot.get().is_none() {
                slot.remove();
            }
        };
        self.keyed(name, update, |_| Vec::new())
    }

    /// Folds each key's records into a state, and emits every key with its state when input ends.
    pub fn fold<S: State + Default>(
        self,
        name: &str,
        f: impl Fn(&mut S, T) + Send + Sync + 'static,
    ) -> Stream<(K, S)> {
        let update = move |table: &mut Table<K, S>, key, record, _: &mut Vec<_>| {
            f(table.entry(key).or_default(), record);
        };
        self.keyed(name, update, |table| table.drain().collect())
    }

    /// Adds your own operator. `make` gets the key function, and is called as in [`Stream::apply`].
    pub fn apply<O: Operator<In = T>>(
        self,
        name: &str,
        make: impl Fn(Arc<F>) -> O + Send + Sync + 'static,
    ) -> Stream<O::Out> {
        self.stream.apply(name, move || make(self.key.clone()))
    }

    fn keyed<S: State, U: Send + 'static>(
        self,
        name: &str,
        update: impl Fn(&mut Table<K, S>, K, T, &mut Vec<U>) + Send + Sync + 'static,
        finish: fn(&mut Table<K, S>) -> Vec<U>,
    ) -> Stream<U> {
        let update = Arc::new(update);
        self.apply(name, move |key| Keyed {
            table: Table::default(),
            key,
            update: update.clone(),
            finish,
            input: PhantomData,
        })
    }
}

struct ByKey<F>(Arc<F>);

impl<F> Clone for ByKey<F> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T, K: Hash, F: Fn(&T) -> K + Send + Sync + 'static> Route<T> for ByKey<F> {
    fn route(&mut self, _: usize, records: Vec<T>, to: &mut [Vec<T>]) -> Result<(), TaskError> {
        // Reserve a little more than an even share, so that the lists seldom reallocate.
        let expected = records.len() / to.len() + records.len() / 16;
        to.iter_mut().for_each(|target| target.reserve(expected));
        for record in records {
            to[task_for_key(&(self.0)(&record), to.len())].push(record);
        }
        Ok(())
    }
}

struct Keyed<T, K, S, U, F, G> {
    table: Table<K, S>,
    key: Arc<F>,
    update: Arc<G>,
    finish: fn(&mut Table<K, S>) -> Vec<U>,
    input: PhantomData<fn(T)>,
}

#[async_trait]
impl<T, K, S, U, F, G> Operator for Keyed<T, K, S, U, F, G>
where
    T: Send + 'static,
    K: Hash + Eq + State,
    S: State,
    U: Send + 'static,
    F: Fn(&T) -> K + Send + Sync + 'static,
    G: Fn(&mut Table<K, S>, K, T, &mut Vec<U>) + Send + Sync + 'static,
{
    type In = T;
    type Out = U;

    async fn open(&mut self, context: &TaskContext, saved: &Saved) -> Result<(), TaskError> {
        let entries = saved.all::<Vec<(K, S)>>()?.into_iter().flatten();
        self.table = entries.filter(|(key, _)| context.owns(key)).collect();
        Ok(())
    }

    async fn process(&mut self, records: Vec<T>) -> Result<Vec<U>, TaskError> {
        let mut out = Vec::new();
        for record in records {
            (self.update)(&mut self.table, (self.key)(&record), record, &mut out);
        }
        Ok(out)
    }

    fn save(&mut self, snapshot: &mut Snapshot) -> Result<(), TaskError> {
        let entries: Vec<_> = self.table.iter().collect();
        if entries.is_empty() { Ok(()) } else { Ok(snapshot.put(&entries)?) }
    }

    async fn finish(&mut self) -> Result<Vec<U>, TaskError> {
        Ok((self.finish)(&mut self.table))
    }
}
