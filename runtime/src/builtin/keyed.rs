//! Operators with state per key.

use std::hash::Hash;
use std::marker::PhantomData;
use std::sync::Arc;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use crate::{
    KeyedState, Load, Operator, Route, Saved, Snapshot, State, StateError, Stream, TaskContext,
    TaskError, task_for_key,
};

const EMITTED_AT_ONCE: usize = 4096;

impl<T: Send + 'static> Stream<T> {
    /// Sends all records with the same key to the same one of `parallelism` new tasks, for an
    /// operator with state per key.
    pub fn key_by<K, F>(self, parallelism: usize, key: F) -> KeyedStream<T, F>
    where
        K: Hash + Eq + State,
        F: Fn(&T) -> K + Send + Sync + 'static,
    {
        KeyedStream { inputs: vec![self], parallelism, key: Arc::new(key) }
    }
}

/// A stream whose records are grouped by a key. [`Stream::key_by`] makes one.
///
/// A checkpoint saves the keys that have had a record since the last one. State follows its key when
/// the parallelism changes.
#[must_use = "a keyed stream needs `process` or `fold`"]
pub struct KeyedStream<T, F> {
    inputs: Vec<Stream<T>>,
    parallelism: usize,
    key: Arc<F>,
}

/// A record of one of two streams that [`KeyedStream::connect`] has merged.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Side<L, R> {
    /// A record of the stream on which it was called.
    Left(L),
    /// A record of the other.
    Right(R),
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
        let update = move |state: &mut _, record, out: &mut Vec<_>| out.extend(f(state, record));
        self.keyed(name, update, |saved| saved.all::<Vec<_>>(), None)
    }

    /// Folds each key's records into a state, and emits every key with its state when input ends.
    pub fn fold<S: State + Default>(
        self,
        name: &str,
        f: impl Fn(&mut S, T) + Send + Sync + 'static,
    ) -> Stream<(K, S)> {
        let update = move |state: &mut Option<S>, record, _: &mut Vec<_>| {
            f(state.get_or_insert_default(), record);
        };
        let whole = |saved: &Saved| {
            let wrap = |task: Vec<(K, S)>| task.into_iter().map(|it| (it.0, Some(it.1))).collect();
            Ok(saved.all()?.into_iter().map(wrap).collect())
        };
        self.keyed(name, update, whole, Some(|entries| entries))
    }

    /// Merges two streams with keys of one type, so that equal keys share their state. The result
    /// has the greater of their parallelisms.
    pub fn connect<R: Send + 'static, G: Fn(&R) -> K + Send + Sync + 'static>(
        self,
        other: KeyedStream<R, G>,
    ) -> KeyedStream<Side<T, R>, impl Fn(&Side<T, R>) -> K + Send + Sync + 'static> {
        let left = self.inputs.into_iter().map(|input| input.map(Side::Left));
        let inputs = left.chain(other.inputs.into_iter().map(|it| it.map(Side::Right))).collect();
        let key = move |record: &Side<T, R>| match record {
            Side::Left(record) => (self.key)(record),
            Side::Right(record) => (other.key)(record),
        };
        KeyedStream {
            inputs,
            parallelism: self.parallelism.max(other.parallelism),
            key: key.into(),
        }
    }

    /// Keeps the job from starting unless watermarks reach this stream, for the node `name`.
    pub fn require_watermarks(self, name: &str) -> Self {
        if let Some(input) = self.inputs.iter().find(|input| !input.has_watermarks) {
            input.graph.refuse(format!(
                "`{name}` works on event time, which would never move; call `watermarks` on each \
                 stream that leads to it"
            ));
        }
        self
    }

    /// Adds your own operator. `make` gets the key function, and is called as in [`Stream::apply`].
    pub fn apply<O: Operator<In = T>>(
        self,
        name: &str,
        make: impl Fn(Arc<F>) -> O + Send + Sync + 'static,
    ) -> Stream<O::Out> {
        let stream = Stream::exchange(None, self.inputs, ByKey(self.key.clone()), self.parallelism);
        stream.apply(name, move || make(self.key.clone()))
    }

    fn keyed<S: State, U: Send + 'static>(
        self,
        name: &str,
        update: impl Fn(&mut Option<S>, T, &mut Vec<U>) + Send + Sync + 'static,
        read_whole: ReadWhole<K, S>,
        at_end: Option<AtEnd<K, S, U>>,
    ) -> Stream<U> {
        let update = Arc::new(update);
        self.apply(name, move |key| Keyed {
            state: KeyedState::default(),
            key,
            update: update.clone(),
            read_whole,
            at_end,
            input_ended: false,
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
        if let [only] = to {
            *only = records;
            return Ok(());
        }
        // Reserve a little more than an even share, so that the lists seldom reallocate.
        let expected = records.len() / to.len() + records.len() / 16;
        to.iter_mut().for_each(|target| target.reserve(expected));
        for record in records {
            to[task_for_key(&(self.0)(&record), to.len())].push(record);
        }
        Ok(())
    }
}

/// Reads a checkpoint of version 3 or earlier, in which each task saved all its keys as one value.
type ReadWhole<K, S> = fn(&Saved) -> Result<Vec<Vec<(K, Option<S>)>>, StateError>;
/// Turns keys into output when input ends.
type AtEnd<K, S, U> = fn(Vec<(K, S)>) -> Vec<U>;

struct Keyed<T, K, S, U, F, G> {
    state: KeyedState<K, S>,
    key: Arc<F>,
    update: Arc<G>,
    read_whole: ReadWhole<K, S>,
    at_end: Option<AtEnd<K, S, U>>,
    input_ended: bool,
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
    G: Fn(&mut Option<S>, T, &mut Vec<U>) + Send + Sync + 'static,
{
    type In = T;
    type Out = U;

    async fn open(&mut self, context: &TaskContext, saved: &Saved) -> Result<(), TaskError> {
        let saved = self.state.open(context, saved).await?;
        for entries in (self.read_whole)(&saved)? {
            self.state.adopt(entries).await?;
        }
        Ok(())
    }

    async fn process(&mut self, records: Vec<T>) -> Result<Vec<U>, TaskError> {
        let loading = self.state.load(records.iter().map(&*self.key));
        let (keys, update, mut out) = (loading.await?, &*self.update, Vec::new());
        for (key, record) in keys.into_iter().zip(records) {
            self.state.update(key, |_, state| update(state, record, &mut out));
        }
        self.state.trim().await.map(|()| out)
    }

    async fn flush(&mut self) -> Result<(), TaskError> {
        self.state.flush().await
    }

    fn save(&mut self, snapshot: &mut Snapshot) -> Result<(), TaskError> {
        self.state.save(snapshot);
        Ok(())
    }

    fn end_of_input(&mut self) {
        self.input_ended = true;
    }

    fn load(&self) -> Load {
        let has_output = self.input_ended && self.at_end.is_some() && !self.state.is_empty();
        if has_output { Load::Busy } else { Load::Idle }
    }

    async fn ready(&mut self) {
        if self.load() == Load::Idle {
            std::future::pending().await
        }
    }

    async fn advance(&mut self) -> Result<Vec<U>, TaskError> {
        let Some(at_end) = self.at_end else { return Ok(Vec::new()) };
        self.state.take(EMITTED_AT_ONCE).await.map(at_end)
    }
}
