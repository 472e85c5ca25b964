//! The public items of 0.1.0, listed from rustdoc's JSON of that release.
//!
//! Each function passes its arguments on to the released one, so it compiles as long as every call
//! that compiled then still does. Never edit a line to follow a change.

use super::*;

pub mod runtime {
    use super::*;

    paths!(blobflow::runtime, blobflow_runtime, {BoxError, CancellationToken, Cancelled, Counter,
        FailPoints, Job, JobBuilder, JobError, JobHandle, JobState, KeyedStream, Latency,
        LatencySummary, Load, Metrics, Operator, Outcome, Recovery, RestartPolicy, Route, Saved,
        Sink, SinkWriter, Snapshot, Source, State, StateDir, StateError, StateStore, Stream,
        TaskContext, TaskError, async_trait, task_for_key});

    fn box_error(it: BoxError) -> Box<dyn Error + Send + Sync> { it }

    implements!(Cancelled: Clone + Copy + Debug + Display + Eq + Error + PartialEq + Send + Sync +
        Unpin);
    const _: Cancelled = Cancelled;

    implements!(Counter: Clone + Debug + Default + Send + Sync + Unpin);
    fn counter_add(it: &Counter, amount: u64) { Counter::add(it, amount) }
    fn counter_set(it: &Counter, value: u64) { Counter::set(it, value) }
    fn counter_get(it: &Counter) -> u64 { Counter::get(it) }

    implements!(FailPoints: Clone + Debug + Default + Send + Sync + Unpin);
    fn fail_points_on(it: &FailPoints, name: &str, action: impl Fn() -> io::Result<()> + Send + Sync
            + 'static) {
        FailPoints::on(it, name, action)
    }
    fn fail_points_fail_nth(it: &FailPoints, name: &str, nth: u64) {
        FailPoints::fail_nth(it, name, nth)
    }

    implements!(Job: Send + Sync + Unpin);
    fn job_builder(state_dir: impl Into<StateDir>) -> JobBuilder { Job::builder(state_dir) }
    fn job_source<S: Source>(it: &Job, name: &str, source: S) -> Stream<S::Item> {
        Job::source(it, name, source)
    }
    fn job_start(it: Job) -> impl Future<Output = Result<JobHandle, JobError>> + Send {
        Job::start(it)
    }

    implements!(JobBuilder: Debug + Send + Sync + Unpin);
    fn job_builder_name(it: JobBuilder, name: impl Into<String>) -> JobBuilder {
        JobBuilder::name(it, name)
    }
    fn job_builder_checkpoint_every(it: JobBuilder, interval: Duration) -> JobBuilder {
        JobBuilder::checkpoint_every(it, interval)
    }
    fn job_builder_channel_capacity(it: JobBuilder, batches: usize) -> JobBuilder {
        JobBuilder::channel_capacity(it, batches)
    }
    fn job_builder_spill_root(it: JobBuilder, root: impl Into<PathBuf>) -> JobBuilder {
        JobBuilder::spill_root(it, root)
    }
    fn job_builder_restart(it: JobBuilder, policy: RestartPolicy) -> JobBuilder {
        JobBuilder::restart(it, policy)
    }
    fn job_builder_cancel_on(it: JobBuilder, token: CancellationToken) -> JobBuilder {
        JobBuilder::cancel_on(it, token)
    }
    fn job_builder_fail_points(it: JobBuilder, faults: FailPoints) -> JobBuilder {
        JobBuilder::fail_points(it, faults)
    }
    fn job_builder_build(it: JobBuilder) -> Job { JobBuilder::build(it) }

    implements!(JobError: Debug + Display + Error + From<StateError> + Send + Sync + Unpin);
    fn job_error_variants(it: &JobError) {
        match it {
            JobError::Invalid(a) => is::<String>(a),
            JobError::State(a) => is::<StateError>(a),
            JobError::Spill { root, cause, .. } => { is::<PathBuf>(root); is::<io::Error>(cause); }
            JobError::Task { task, cause, .. } => { is::<String>(task); is::<BoxError>(cause); }
            JobError::Ended => {}
            _ => {}
        }
    }

    implements!(JobHandle: Debug + Send + Sync + Unpin);
    fn job_handle_checkpoint(it: &JobHandle) -> impl Future<Output = Result<u64, JobError>> + Send {
        JobHandle::checkpoint(it)
    }
    fn job_handle_stop(it: &JobHandle) { JobHandle::stop(it) }
    fn job_handle_cancel(it: &JobHandle) { JobHandle::cancel(it) }
    fn job_handle_metrics(it: &JobHandle) -> &Metrics { JobHandle::metrics(it) }
    fn job_handle_ended(it: &JobHandle) -> impl Future<Output = ()> + Send { JobHandle::ended(it) }
    fn job_handle_wait(it: JobHandle) -> impl Future<Output = Result<Outcome, JobError>> + Send {
        JobHandle::wait(it)
    }

    implements!(JobState: Debug + Send + Sync + Unpin);
    fn job_state_read(dir: impl AsRef<Path>) -> Result<Option<JobState>, StateError> {
        JobState::read(dir)
    }
    fn job_state_is_live(it: &JobState) -> bool { JobState::is_live(it) }
    fn job_state_is_finished(it: &JobState) -> bool { JobState::is_finished(it) }
    fn job_state_epoch(it: &JobState) -> u64 { JobState::epoch(it) }
    fn job_state_has_pending_commit(it: &JobState) -> bool { JobState::has_pending_commit(it) }
    fn job_state_ids(it: &JobState) -> &[String] { JobState::ids(it) }
    fn job_state_saved(it: &JobState, node: &str) -> Saved { JobState::saved(it, node) }

    implements!(KeyedStream<String, fn(&String) -> u8>: Send + Sync + Unpin);
    fn keyed_stream_process<T, K, F, S, I>(it: KeyedStream<T, F>, name: &str, f: impl Fn(&mut
            Option<S>, T) -> I + Send + Sync + 'static) -> Stream<I::Item> where T: Send + 'static,
            K: Hash + Eq + State, F: Fn(&T) -> K + Send + Sync + 'static, S: State, I:
            IntoIterator<Item: Send + 'static> {
        KeyedStream::process(it, name, f)
    }
    fn keyed_stream_fold<T, K, F, S: State + Default>(it: KeyedStream<T, F>, name: &str, f: impl
            Fn(&mut S, T) + Send + Sync + 'static) -> Stream<(K, S)> where T: Send + 'static, K:
            Hash + Eq + State, F: Fn(&T) -> K + Send + Sync + 'static {
        KeyedStream::fold(it, name, f)
    }

    implements!(Latency: Clone + Debug + Default + Send + Sync + Unpin);
    fn latency_record(it: &Latency, duration: Duration) { Latency::record(it, duration) }
    fn latency_summary(it: &Latency) -> LatencySummary { Latency::summary(it) }

    implements!(LatencySummary: Clone + Copy + Debug + Eq + PartialEq + Send + Sync + Unpin);
    fn latency_summary_fields(it: &LatencySummary) {
        let LatencySummary { count, p50, p90, p99, max, .. } = it;
        is::<u64>(count); is::<Duration>(p50); is::<Duration>(p90); is::<Duration>(p99);
        is::<Duration>(max);
    }

    implements!(Load: Clone + Copy + Debug + Eq + PartialEq + Send + Sync + Unpin);
    fn load_variants(it: &Load) {
        match it {
            Load::Idle | Load::Busy | Load::Full => {}
            _ => {}
        }
    }
    fn load_of(held: usize, limit: usize) -> Load { Load::of(held, limit) }

    implements!(Metrics: Clone + Debug + Default + Send + Sync + Unpin);
    fn metrics_counter(it: &Metrics, name: &str) -> Counter { Metrics::counter(it, name) }
    fn metrics_latency(it: &Metrics, name: &str) -> Latency { Metrics::latency(it, name) }
    fn metrics_counters(it: &Metrics) -> BTreeMap<String, u64> { Metrics::counters(it) }
    fn metrics_latencies(it: &Metrics) -> BTreeMap<String, LatencySummary> {
        Metrics::latencies(it)
    }

    implements!(Outcome: Clone + Copy + Debug + Eq + PartialEq + Send + Sync + Unpin);
    fn outcome_variants(it: &Outcome) {
        match it {
            Outcome::Finished | Outcome::Stopped | Outcome::Cancelled => {}
            _ => {}
        }
    }

    implements!(Recovery: Debug + Send + Sync + Unpin);
    fn recovery_context(it: &Recovery) -> &TaskContext { Recovery::context(it) }
    fn recovery_commit_user(it: &Recovery) -> &str { Recovery::commit_user(it) }
    fn recovery_is_namesake(it: &Recovery, commit_user: &str) -> bool {
        Recovery::is_namesake(it, commit_user)
    }
    fn recovery_epoch(it: &Recovery) -> u64 { Recovery::epoch(it) }
    fn recovery_saved(it: &Recovery) -> &Saved { Recovery::saved(it) }

    implements!(RestartPolicy: Clone + Copy + Debug + Send + Sync + Unpin);
    fn restart_policy_up_to(restarts: u32) -> RestartPolicy { RestartPolicy::up_to(restarts) }
    fn restart_policy_backoff(it: RestartPolicy, first: Duration, longest: Duration) ->
            RestartPolicy {
        RestartPolicy::backoff(it, first, longest)
    }

    implements!(Saved: Clone + Debug + Send + Sync + Unpin);
    fn saved_all<T: State>(it: &Saved) -> Result<Vec<T>, StateError> { Saved::all(it) }
    fn saved_share<T: State>(it: &Saved) -> Result<Vec<T>, StateError> { Saved::share(it) }

    implements!(Snapshot: Debug + Send + Sync + Unpin);
    fn snapshot_epoch(it: &Snapshot) -> u64 { Snapshot::epoch(it) }
    fn snapshot_put(it: &mut Snapshot, value: &impl Serialize) -> Result<(), StateError> {
        Snapshot::put(it, value)
    }

    implements!(StateDir: Clone + Debug + Send + Sync + Unpin);
    fn state_dir_shared(url: impl Into<String>, store: impl StateStore) -> StateDir {
        StateDir::shared(url, store)
    }
    fn state_dir_path(it: &StateDir) -> &Path { StateDir::path(it) }
    fn state_dir_exists(it: &StateDir) -> impl Future<Output = Result<bool, StateError>> + Send {
        StateDir::exists(it)
    }

    implements!(StateError: Debug + Display + Error + Send + Sync + Unpin);
    fn state_error_variants(it: &StateError) {
        match it {
            StateError::Busy(a) => is::<PathBuf>(a),
            StateError::Superseded(a) => is::<PathBuf>(a),
            StateError::Corrupt { path, reason, .. } => {
                is::<PathBuf>(path); is::<String>(reason);
            }
            StateError::TooNew { path, version, .. } => { is::<PathBuf>(path); is::<u32>(version); }
            StateError::UnknownNode(a) => is::<String>(a),
            StateError::Encoding(a) => is::<String>(a),
            StateError::Io { path, cause, .. } => { is::<PathBuf>(path); is::<io::Error>(cause); }
            _ => {}
        }
    }

    implements!(Stream<String>: Send + Sync + Unpin);
    fn stream_parallelism<T: Send + 'static>(it: &Stream<T>) -> usize { Stream::parallelism(it) }
    fn stream_map<T: Send + 'static, U: Send + 'static>(it: Stream<T>, f: impl Fn(T) -> U + Send +
            Sync + 'static) -> Stream<U> {
        Stream::map(it, f)
    }
    fn stream_filter<T: Send + 'static>(it: Stream<T>, keep: impl Fn(&T) -> bool + Send + Sync +
            'static) -> Stream<T> {
        Stream::filter(it, keep)
    }
    fn stream_flat_map<T: Send + 'static, I>(it: Stream<T>, f: impl Fn(T) -> I + Send + Sync +
            'static) -> Stream<I::Item> where I: IntoIterator<Item: Send + 'static> {
        Stream::flat_map(it, f)
    }
    fn stream_map_async<T: Send + 'static, U, F, Work>(it: Stream<T>, name: &str, limit: usize, f:
            F) -> Stream<U> where T: State + Clone, U: Send + 'static, F: Fn(T) -> Work + Send +
            Sync + 'static, Work: Future<Output = Result<U, TaskError>> + Send + 'static {
        Stream::map_async(it, name, limit, f)
    }
    fn stream_map_async_unordered<T: Send + 'static, U, F, Work>(it: Stream<T>, name: &str, limit:
            usize, f: F) -> Stream<U> where T: State + Clone, U: Send + 'static, F: Fn(T) -> Work +
            Send + Sync + 'static, Work: Future<Output = Result<U, TaskError>> + Send + 'static {
        Stream::map_async_unordered(it, name, limit, f)
    }
    fn stream_apply<T: Send + 'static, O: Operator<In = T>>(it: Stream<T>, name: &str, make: impl
            Fn() -> O + Send + Sync + 'static) -> Stream<O::Out> {
        Stream::apply(it, name, make)
    }
    fn stream_route<T: Send + 'static>(it: Stream<T>, name: &str, router: impl Route<T>,
            parallelism: usize) -> Stream<T> {
        Stream::route(it, name, router, parallelism)
    }
    fn stream_union<T: Send + 'static>(it: Stream<T>, other: Stream<T>) -> Stream<T> {
        Stream::union(it, other)
    }
    fn stream_fork<T: Send + 'static>(it: Stream<T>) -> (Stream<T>, Stream<T>) where T: Clone {
        Stream::fork(it)
    }
    fn stream_key_by<T: Send + 'static, K, F>(it: Stream<T>, parallelism: usize, key: F) ->
            KeyedStream<T, F> where K: Hash + Eq + State, F: Fn(&T) -> K + Send + Sync + 'static {
        Stream::key_by(it, parallelism, key)
    }
    fn stream_sink<T: Send + 'static, S: Sink<Writer: SinkWriter<In = T>>>(it: Stream<T>, name:
            &str, sink: S) {
        Stream::sink(it, name, sink)
    }
    fn stream_for_each<T: Send + 'static>(it: Stream<T>, f: impl Fn(T) + Send + Sync + 'static) {
        Stream::for_each(it, f)
    }

    implements!(TaskContext: Clone + Debug + Send + Sync + Unpin);
    fn task_context_for_test(spill_root: impl AsRef<Path>, faults: FailPoints) -> TaskContext {
        TaskContext::for_test(spill_root, faults)
    }
    fn task_context_node(it: &TaskContext) -> &str { TaskContext::node(it) }
    fn task_context_index(it: &TaskContext) -> usize { TaskContext::index(it) }
    fn task_context_parallelism(it: &TaskContext) -> usize { TaskContext::parallelism(it) }
    fn task_context_owns(it: &TaskContext, key: &impl Hash) -> bool { TaskContext::owns(it, key) }
    fn task_context_token(it: &TaskContext) -> &CancellationToken { TaskContext::token(it) }
    fn task_context_stopping(it: &TaskContext) -> impl Future<Output = ()> + Send {
        TaskContext::stopping(it)
    }
    fn task_context_spill_dir(it: &TaskContext) -> &Path { TaskContext::spill_dir(it) }
    fn task_context_metrics(it: &TaskContext) -> &Metrics { TaskContext::metrics(it) }
    fn task_context_counter(it: &TaskContext, name: &str) -> Counter {
        TaskContext::counter(it, name)
    }
    fn task_context_latency(it: &TaskContext, name: &str) -> Latency {
        TaskContext::latency(it, name)
    }
    fn task_context_fail_point(it: &TaskContext, name: &str) -> io::Result<()> {
        TaskContext::fail_point(it, name)
    }
    fn task_context_spawn(it: &TaskContext, work: impl Future<Output = Result<(), TaskError>> + Send
            + 'static) {
        TaskContext::spawn(it, work)
    }
    fn task_context_blocking<R: Send + 'static>(it: &TaskContext, work: impl FnOnce() -> R + Send +
            'static) -> impl Future<Output = Result<R, Cancelled>> {
        TaskContext::blocking(it, work)
    }

    implements!(TaskError: Debug + Send + Sync + Unpin);
    fn task_error_variants(it: &TaskError) {
        match it {
            TaskError::Failed(a) => is::<BoxError>(a),
            TaskError::Cancelled => {}
            _ => {}
        }
    }
    fn task_error_failed(cause: impl Into<BoxError>) -> TaskError { TaskError::failed(cause) }

    fn call_task_for_key(key: &impl Hash, tasks: usize) -> usize { task_for_key(key, tasks) }
}

pub mod blob {
    use super::*;

    paths!(blobflow::blob, blobflow_operators::blob, {BlobError, BlobFileReader, BlobFileWriter,
        BlobValue, Descriptor, Layout});

    implements!(BlobError: Debug + Display + Error + From<io::Error> + Send + Sync + Unpin);
    fn blob_error_variants(it: &BlobError) {
        match it {
            BlobError::Corrupt(a) => is::<&'static str>(a),
            BlobError::NotADescriptor(a) => is::<&'static str>(a),
            BlobError::NoSuchRow(a) => is::<usize>(a),
            BlobError::Unrepresentable(a) => is::<&'static str>(a),
            BlobError::Io(a) => is::<io::Error>(a),
            _ => {}
        }
    }

    implements!(BlobFileReader<File>: Debug + Send + Sync + Unpin);
    fn blob_file_reader_open<R: Read + Seek>(input: R) -> Result<BlobFileReader<R>, BlobError> {
        BlobFileReader::open(input)
    }
    fn blob_file_reader_rows<R: Read + Seek>(it: &BlobFileReader<R>) -> usize {
        BlobFileReader::rows(it)
    }
    fn blob_file_reader_read<R: Read + Seek>(it: &mut BlobFileReader<R>, row: usize, layout: Layout)
            -> Result<BlobValue, BlobError> {
        BlobFileReader::read(it, row, layout)
    }
    fn blob_file_reader_locate<R: Read + Seek>(it: &mut BlobFileReader<R>, row: usize, layout:
            Layout) -> Result<BlobValue<Range<u64>>, BlobError> {
        BlobFileReader::locate(it, row, layout)
    }
    fn blob_file_reader_verify<R: Read + Seek>(it: &mut BlobFileReader<R>, layout: Layout) ->
            Result<(), BlobError> {
        BlobFileReader::verify(it, layout)
    }

    implements!(BlobFileWriter<File>: Debug + Send + Sync + Unpin);
    fn blob_file_writer_new<W: Write>(out: W) -> BlobFileWriter<W> { BlobFileWriter::new(out) }
    fn blob_file_writer_rows<W: Write>(it: &BlobFileWriter<W>) -> usize { BlobFileWriter::rows(it) }
    fn blob_file_writer_size<W: Write>(it: &BlobFileWriter<W>) -> u64 { BlobFileWriter::size(it) }
    fn blob_file_writer_append<W: Write>(it: &mut BlobFileWriter<W>, value: BlobValue) ->
            Result<BlobValue<Range<u64>>, BlobError> {
        BlobFileWriter::append(it, value)
    }
    fn blob_file_writer_flush<W: Write>(it: &mut BlobFileWriter<W>) -> Result<(), BlobError> {
        BlobFileWriter::flush(it)
    }
    fn blob_file_writer_finish<W: Write>(it: BlobFileWriter<W>) -> Result<W, BlobError> {
        BlobFileWriter::finish(it)
    }

    implements!(BlobValue<String>: Clone + Debug + Eq + PartialEq + Send + Sync + Unpin);
    fn blob_value_variants(it: &BlobValue<String>) {
        match it {
            BlobValue::Scalar(a) => is::<String>(a),
            BlobValue::Array(a) => is::<Vec<Option<String>>>(a),
            BlobValue::Map(a) => is::<Vec<(Option<Bytes>, Option<String>)>>(a),
            BlobValue::Null | BlobValue::Placeholder => {}
            _ => {}
        }
    }
    fn blob_value_elements<T>(it: &BlobValue<T>) -> impl Iterator<Item = &T> {
        BlobValue::elements(it)
    }
    fn blob_value_map<T, U>(it: BlobValue<T>, convert: impl FnMut(T) -> U) -> BlobValue<U> {
        BlobValue::map(it, convert)
    }

    implements!(Descriptor: Clone + Debug + Eq + Hash + PartialEq + Send + Sync + Unpin);
    fn descriptor_new(uri: impl Into<String>, offset: u64, length: Option<u64>) -> Descriptor {
        Descriptor::new(uri, offset, length)
    }
    fn descriptor_uri(it: &Descriptor) -> &str { Descriptor::uri(it) }
    fn descriptor_offset(it: &Descriptor) -> u64 { Descriptor::offset(it) }
    fn descriptor_length(it: &Descriptor) -> Option<u64> { Descriptor::length(it) }
    fn descriptor_to_bytes(it: &Descriptor) -> Vec<u8> { Descriptor::to_bytes(it) }
    fn descriptor_from_bytes(bytes: &[u8]) -> Result<Descriptor, BlobError> {
        Descriptor::from_bytes(bytes)
    }

    implements!(Layout: Clone + Copy + Debug + Eq + PartialEq + Send + Sync + Unpin);
    fn layout_variants(it: &Layout) {
        match it {
            Layout::Scalar | Layout::Array | Layout::Map => {}
            _ => {}
        }
    }
}

pub mod export {
    use super::*;

    paths!(blobflow::export, blobflow_operators::export, {Export, ExportError, FileSink, FileWriter,
        Sample, Shard, TarSink, TarWriter});

    implements!(Export: Clone + Debug + Send + Sync + Unpin);
    fn export_new(table: table::Table) -> Export { Export::new(table) }
    fn export_columns(it: Export, names: impl IntoIterator<Item = impl Into<String>>) -> Export {
        Export::columns(it, names)
    }
    fn export_key(it: Export, column: impl Into<String>) -> Export { Export::key(it, column) }
    fn export_caption(it: Export, column: impl Into<String>) -> Export {
        Export::caption(it, column)
    }
    fn export_extension(it: Export, extension: impl Into<String>) -> Export {
        Export::extension(it, extension)
    }
    fn export_source(it: Export, name: &str, job: &runtime::Job) -> impl Future<Output =
            Result<runtime::Stream<Sample>, ExportError>> + Send {
        Export::source(it, name, job)
    }

    implements!(ExportError: Debug + Display + Error + From<lookup::ReadError> +
        From<root::ColumnError> + Send + Sync + Unpin);
    fn export_error_variants(it: &ExportError) {
        match it {
            ExportError::Read(a) => is::<lookup::ReadError>(a),
            ExportError::Column(a) => is::<root::ColumnError>(a),
            ExportError::Refused(a) => is::<String>(a),
            ExportError::Output { path, cause, .. } => {
                is::<PathBuf>(path); is::<io::Error>(cause);
            }
            _ => {}
        }
    }

    implements!(FileSink: Send + Sync + Unpin + runtime::Sink<Writer = FileWriter>);
    fn file_sink_new(folder: impl Into<PathBuf>) -> FileSink { FileSink::new(folder) }

    implements!(FileWriter: Send + runtime::SinkWriter<In = Sample, Sealed = (u64, u64)>);

    implements!(Sample: Clone + Debug + Send + Sync + Unpin);
    fn sample_new(key: &str) -> Sample { Sample::new(key) }
    fn sample_with(it: Sample, extension: impl Into<String>, bytes: impl Into<Bytes>) -> Sample {
        Sample::with(it, extension, bytes)
    }

    implements!(Shard: Clone + Debug + DeserializeOwned + Send + Serialize);

    implements!(TarSink: Send + Sync + Unpin + runtime::Sink<Writer = TarWriter>);
    fn tar_sink_new(folder: impl Into<PathBuf>) -> TarSink { TarSink::new(folder) }
    fn tar_sink_shard_samples(it: TarSink, samples: u64) -> TarSink {
        TarSink::shard_samples(it, samples)
    }
    fn tar_sink_shard_size(it: TarSink, bytes: u64) -> TarSink { TarSink::shard_size(it, bytes) }

    implements!(TarWriter: Send + runtime::SinkWriter<In = Sample, Sealed = Shard>);
}

pub mod fetch {
    use super::*;

    paths!(blobflow::fetch, blobflow_operators::fetch, {ByteRange, ByteStream, Fetch, FetchError,
        Fetcher, FetcherBuilder, LinkError, LocalFault, NullPolicy, Opener, Reason, SettingError,
        StreamError});

    implements!(ByteRange: Clone + Copy + Debug + Default + Eq + PartialEq + Send + Sync + Unpin);
    fn byte_range_fields(it: &ByteRange) {
        let ByteRange { offset, length, .. } = it;
        is::<u64>(offset); is::<Option<u64>>(length);
    }

    implements!(Fetch: Clone + Send + Sync + Unpin);
    fn fetch_new(fetcher: Fetcher) -> Fetch { Fetch::new(fetcher) }
    fn fetch_column(it: Fetch, source: impl Into<String>, target: impl Into<String>) -> Fetch {
        Fetch::column(it, source, target)
    }
    fn fetch_nulls(it: Fetch, policy: NullPolicy) -> Fetch { Fetch::nulls(it, policy) }
    fn fetch_keep_order(it: Fetch, keep: bool) -> Fetch { Fetch::keep_order(it, keep) }
    fn fetch_operator(it: &Fetch) -> impl runtime::Operator<In = RecordBatch, Out = RecordBatch> +
            use<> {
        Fetch::operator(it)
    }

    implements!(FetchError: Debug + Display + Error + Send + Sync + Unpin);
    fn fetch_error_variants(it: &FetchError) {
        match it {
            FetchError::Link { url, error, .. } => { is::<String>(url); is::<LinkError>(error); }
            FetchError::Partial { url, error, .. } => { is::<String>(url); is::<LinkError>(error); }
            FetchError::Local { url, fault, .. } => { is::<String>(url); is::<LocalFault>(fault); }
            FetchError::Outage { failures, ratio, url, error, .. } => {
                is::<usize>(failures); is::<f64>(ratio); is::<String>(url); is::<LinkError>(error);
            }
            _ => {}
        }
    }

    implements!(Fetcher: Clone + Debug + Send + Sync + Unpin);
    fn fetcher_builder() -> FetcherBuilder { Fetcher::builder() }
    fn fetcher_top_failing_hosts(it: &Fetcher, count: usize) -> Vec<(String, u64)> {
        Fetcher::top_failing_hosts(it, count)
    }

    implements!(FetcherBuilder: Default + Send + Sync + Unpin);
    fn fetcher_builder_concurrency(it: FetcherBuilder, fetches: usize) -> FetcherBuilder {
        FetcherBuilder::concurrency(it, fetches)
    }
    fn fetcher_builder_host_concurrency(it: FetcherBuilder, fetches: usize) -> FetcherBuilder {
        FetcherBuilder::host_concurrency(it, fetches)
    }
    fn fetcher_builder_timeout(it: FetcherBuilder, timeout: Duration) -> FetcherBuilder {
        FetcherBuilder::timeout(it, timeout)
    }
    fn fetcher_builder_connect_timeout(it: FetcherBuilder, timeout: Duration) -> FetcherBuilder {
        FetcherBuilder::connect_timeout(it, timeout)
    }
    fn fetcher_builder_idle_timeout(it: FetcherBuilder, timeout: Duration) -> FetcherBuilder {
        FetcherBuilder::idle_timeout(it, timeout)
    }
    fn fetcher_builder_retries(it: FetcherBuilder, retries: u32) -> FetcherBuilder {
        FetcherBuilder::retries(it, retries)
    }
    fn fetcher_builder_backoff(it: FetcherBuilder, delay: Duration) -> FetcherBuilder {
        FetcherBuilder::backoff(it, delay)
    }
    fn fetcher_builder_max_size(it: FetcherBuilder, bytes: u64) -> FetcherBuilder {
        FetcherBuilder::max_size(it, bytes)
    }
    fn fetcher_builder_max_failure_ratio(it: FetcherBuilder, ratio: f64) -> FetcherBuilder {
        FetcherBuilder::max_failure_ratio(it, ratio)
    }
    fn fetcher_builder_memory(it: FetcherBuilder, bytes: u64) -> FetcherBuilder {
        FetcherBuilder::memory(it, bytes)
    }
    fn fetcher_builder_spill_threshold(it: FetcherBuilder, bytes: u64) -> FetcherBuilder {
        FetcherBuilder::spill_threshold(it, bytes)
    }
    fn fetcher_builder_allow_files(it: FetcherBuilder, dir: impl Into<PathBuf>) -> FetcherBuilder {
        FetcherBuilder::allow_files(it, dir)
    }
    fn fetcher_builder_allow_bucket(it: FetcherBuilder, url: impl Into<String>) -> FetcherBuilder {
        FetcherBuilder::allow_bucket(it, url)
    }
    fn fetcher_builder_storage(it: FetcherBuilder, storage: storage::Storage) -> FetcherBuilder {
        FetcherBuilder::storage(it, storage)
    }
    fn fetcher_builder_public_only(it: FetcherBuilder, public_only: bool) -> FetcherBuilder {
        FetcherBuilder::public_only(it, public_only)
    }
    fn fetcher_builder_scheme(it: FetcherBuilder, name: &str, opener: impl Opener) -> FetcherBuilder
            {
        FetcherBuilder::scheme(it, name, opener)
    }
    fn fetcher_builder_host_rate(it: FetcherBuilder, requests_per_second: f64) -> FetcherBuilder {
        FetcherBuilder::host_rate(it, requests_per_second)
    }
    fn fetcher_builder_bandwidth(it: FetcherBuilder, bytes_per_second: u64) -> FetcherBuilder {
        FetcherBuilder::bandwidth(it, bytes_per_second)
    }
    fn fetcher_builder_dns_server(it: FetcherBuilder, server: SocketAddr) -> FetcherBuilder {
        FetcherBuilder::dns_server(it, server)
    }
    fn fetcher_builder_user_agent(it: FetcherBuilder, user_agent: impl Into<String>) ->
            FetcherBuilder {
        FetcherBuilder::user_agent(it, user_agent)
    }
    fn fetcher_builder_header(it: FetcherBuilder, host: &str, name: &str, value: &str) ->
            FetcherBuilder {
        FetcherBuilder::header(it, host, name, value)
    }
    fn fetcher_builder_proxy(it: FetcherBuilder, url: impl Into<String>) -> FetcherBuilder {
        FetcherBuilder::proxy(it, url)
    }
    fn fetcher_builder_no_proxy(it: FetcherBuilder) -> FetcherBuilder {
        FetcherBuilder::no_proxy(it)
    }
    fn fetcher_builder_ca_cert(it: FetcherBuilder, file: impl Into<PathBuf>) -> FetcherBuilder {
        FetcherBuilder::ca_cert(it, file)
    }
    fn fetcher_builder_insecure(it: FetcherBuilder, insecure: bool) -> FetcherBuilder {
        FetcherBuilder::insecure(it, insecure)
    }
    fn fetcher_builder_robots_tags(it: FetcherBuilder, tags: impl IntoIterator<Item = impl
            AsRef<str>>) -> FetcherBuilder {
        FetcherBuilder::robots_tags(it, tags)
    }
    fn fetcher_builder_robots_txt(it: FetcherBuilder, obey: bool) -> FetcherBuilder {
        FetcherBuilder::robots_txt(it, obey)
    }
    fn fetcher_builder_build(it: FetcherBuilder) -> Result<Fetcher, SettingError> {
        FetcherBuilder::build(it)
    }

    implements!(LinkError: Clone + Debug + Display + Eq + Error + PartialEq + Send + Sync + Unpin);
    fn link_error_reason(it: &LinkError) -> Reason { LinkError::reason(it) }
    fn link_error_is_missing(it: &LinkError) -> bool { LinkError::is_missing(it) }

    implements!(LocalFault: Debug + Display + Error + Send + Sync + Unpin);

    implements!(NullPolicy: Clone + Copy + Debug + Default + Eq + PartialEq + Send + Sync + Unpin);
    fn null_policy_new(missing: bool, fetch_failure: bool) -> NullPolicy {
        NullPolicy::new(missing, fetch_failure)
    }
    fn null_policy_covers(it: NullPolicy, error: &LinkError) -> bool {
        NullPolicy::covers(it, error)
    }

    implements!(Reason: Clone + Copy + Debug + Display + Eq + Hash + Ord + PartialEq + PartialOrd +
        Send + Sync + Unpin);
    fn reason_variants(it: &Reason) {
        match it {
            Reason::NotFound | Reason::Http4xx | Reason::Http5xx | Reason::InvalidUri | Reason::Dns
            | Reason::Resolver | Reason::Tls | Reason::Connect | Reason::Timeout | Reason::Protocol
            | Reason::Body | Reason::Changed | Reason::TooLarge | Reason::Redirect | Reason::Refused
            | Reason::Unreadable | Reason::OptedOut | Reason::RobotsTxt | Reason::HashMismatch => {}
            _ => {}
        }
    }
    const _: &[Reason] = Reason::ALL;
    fn reason_as_str(it: Reason) -> &'static str { Reason::as_str(it) }

    implements!(SettingError: Debug + Display + Error + Send + Sync + Unpin);

    implements!(StreamError: Debug + Display + Error + From<io::Error> + Send + Sync + Unpin);
    fn stream_error_variants(it: &StreamError) {
        match it {
            StreamError::Failed(a) => is::<Box<dyn Error + Send + Sync>>(a),
            StreamError::Local(a) => is::<Box<dyn Error + Send + Sync>>(a),
            StreamError::Missing | StreamError::Interrupted => {}
            _ => {}
        }
    }
}

pub mod inspect {
    use super::*;

    paths!(blobflow::inspect, blobflow_operators::inspect, {ColumnStatus, InspectError, Inspector,
        JobStatus, Leftover, Phase, Problem, Status, Verification});

    implements!(ColumnStatus: Clone + Debug + Default + Send + Serialize + Sync + Unpin);
    fn column_status_fields(it: &ColumnStatus) {
        let ColumnStatus { name, objects, bytes, nulls, .. } = it;
        is::<String>(name); is::<u64>(objects); is::<u64>(bytes); is::<BTreeMap<String,
        u64>>(nulls);
    }

    implements!(InspectError: Debug + Display + Error + From<lookup::ReadError> +
        From<table::TableError> + Send + Sync + Unpin);
    fn inspect_error_variants(it: &InspectError) {
        match it {
            InspectError::Read(a) => is::<lookup::ReadError>(a),
            InspectError::StateDir { path, cause, .. } => {
                is::<PathBuf>(path); is::<io::Error>(cause);
            }
            _ => {}
        }
    }

    implements!(Inspector: Clone + Debug + Send + Sync + Unpin);
    fn inspector_leftovers(it: &Inspector) -> impl Future<Output = Result<Vec<Leftover>,
            InspectError>> + Send {
        Inspector::leftovers(it)
    }
    fn inspector_clean(it: &Inspector) -> impl Future<Output = Result<Vec<Leftover>, InspectError>>
            + Send {
        Inspector::clean(it)
    }
    fn inspector_status(it: &Inspector) -> impl Future<Output = Result<Status, InspectError>> + Send
            {
        Inspector::status(it)
    }
    fn inspector_verify(it: &Inspector, progress: impl Fn(u64, u64)) -> impl Future<Output =
            Result<Verification, InspectError>> {
        Inspector::verify(it, progress)
    }
    fn inspector_new(table: table::Table) -> Inspector { Inspector::new(table) }
    fn inspector_state_dir(it: Inspector, folder: impl Into<PathBuf>) -> Inspector {
        Inspector::state_dir(it, folder)
    }

    implements!(JobStatus: Clone + Debug + Default + Send + Serialize + Sync + Unpin);
    fn job_status_fields(it: &JobStatus) {
        let JobStatus { name, phase, rows, snapshot, committed_at, lists_done, rows_waiting,
            problem, .. } = it;
        is::<String>(name); is::<Phase>(phase); is::<u64>(rows); is::<Option<i64>>(snapshot);
        is::<Option<u64>>(committed_at); is::<Option<usize>>(lists_done);
        is::<Option<usize>>(rows_waiting); is::<Option<String>>(problem);
    }

    implements!(Leftover: Clone + Debug + Send + Serialize + Sync + Unpin);
    fn leftover_fields(it: &Leftover) {
        let Leftover { path, bytes, job, phase, .. } = it;
        is::<String>(path); is::<u64>(bytes); is::<Option<String>>(job); is::<Phase>(phase);
    }
    fn leftover_is_garbage(it: &Leftover) -> bool { Leftover::is_garbage(it) }

    implements!(Phase: Clone + Copy + Debug + Default + Eq + PartialEq + Send + Serialize + Sync +
        Unpin);
    fn phase_variants(it: &Phase) {
        match it {
            Phase::Running | Phase::Finished | Phase::Interrupted | Phase::CommitPending
            | Phase::Unknown => {}
            _ => {}
        }
    }

    implements!(Problem: Clone + Debug + Eq + Ord + PartialEq + PartialOrd + Send + Serialize + Sync
        + Unpin);
    fn problem_fields(it: &Problem) {
        let Problem { path, reason, .. } = it;
        is::<String>(path); is::<String>(reason);
    }

    implements!(Status: Clone + Debug + Send + Serialize + Sync + Unpin);
    fn status_fields(it: &Status) {
        let Status { snapshot, rows, columns, jobs, .. } = it;
        is::<Option<i64>>(snapshot); is::<u64>(rows); is::<Vec<ColumnStatus>>(columns);
        is::<Vec<JobStatus>>(jobs);
    }

    implements!(Verification: Clone + Debug + Default + Send + Serialize + Sync + Unpin);
    fn verification_fields(it: &Verification) {
        let Verification { snapshot, rows, files, bytes, problems, .. } = it;
        is::<Option<i64>>(snapshot); is::<u64>(rows); is::<u64>(files); is::<u64>(bytes);
        is::<Vec<Problem>>(problems);
    }
}

pub mod lookup {
    use super::*;

    paths!(blobflow::lookup, blobflow_operators::lookup, {LookupJoin, ReadError, ResolveError,
        Resolver});

    implements!(LookupJoin: Clone + Debug + Send + Sync + Unpin);
    fn lookup_join_inner(table: table::Table) -> LookupJoin { LookupJoin::inner(table) }
    fn lookup_join_left(table: table::Table) -> LookupJoin { LookupJoin::left(table) }
    fn lookup_join_on(it: LookupJoin, stream_column: impl Into<String>, table_column: impl
            Into<String>) -> LookupJoin {
        LookupJoin::on(it, stream_column, table_column)
    }
    fn lookup_join_columns(it: LookupJoin, names: impl IntoIterator<Item = impl Into<String>>) ->
            LookupJoin {
        LookupJoin::columns(it, names)
    }
    fn lookup_join_prefix(it: LookupJoin, prefix: impl Into<String>) -> LookupJoin {
        LookupJoin::prefix(it, prefix)
    }
    fn lookup_join_blob_as_descriptor(it: LookupJoin, enabled: bool) -> LookupJoin {
        LookupJoin::blob_as_descriptor(it, enabled)
    }
    fn lookup_join_resolver(it: LookupJoin, resolver: Resolver) -> LookupJoin {
        LookupJoin::resolver(it, resolver)
    }
    fn lookup_join_route_by_key(it: LookupJoin, tasks: usize) -> LookupJoin {
        LookupJoin::route_by_key(it, tasks)
    }
    fn lookup_join_refresh_every(it: LookupJoin, interval: Duration) -> LookupJoin {
        LookupJoin::refresh_every(it, interval)
    }
    fn lookup_join_cache_memory(it: LookupJoin, bytes: usize) -> LookupJoin {
        LookupJoin::cache_memory(it, bytes)
    }
    fn lookup_join_apply(it: LookupJoin, name: &str, rows: runtime::Stream<RecordBatch>) -> impl
            Future<Output = Result<runtime::Stream<RecordBatch>, ReadError>> + Send {
        LookupJoin::apply(it, name, rows)
    }

    implements!(ReadError: Debug + Display + Error + From<ArrowError> + From<ResolveError> +
        From<table::TableError> + Send + Sync + Unpin);
    fn read_error_variants(it: &ReadError) {
        match it {
            ReadError::Table(a) => is::<table::TableError>(a),
            ReadError::Resolve(a) => is::<ResolveError>(a),
            ReadError::Invalid(a) => is::<String>(a),
            ReadError::MissingColumn { side, column, found, .. } => {
                is::<&'static str>(side); is::<String>(column); is::<Vec<String>>(found);
            }
            ReadError::KeyType { column, found, wanted, .. } => {
                is::<String>(column); is::<DataType>(found); is::<DataType>(wanted);
            }
            ReadError::Rewritten { table, snapshot, change, .. } => {
                is::<String>(table); is::<i64>(snapshot); is::<&'static str>(change);
            }
            ReadError::Expired { table, snapshot, .. } => {
                is::<String>(table); is::<i64>(snapshot);
            }
            ReadError::Replaced(a) => is::<String>(a),
            ReadError::Cache { dir, cause, .. } => {
                is::<PathBuf>(dir); is::<runtime::BoxError>(cause);
            }
            ReadError::Arrow(a) => is::<ArrowError>(a),
            _ => {}
        }
    }

    implements!(ResolveError: Debug + Display + Error + From<blob::BlobError> + Send + Sync +
        Unpin);
    fn resolve_error_variants(it: &ResolveError) {
        match it {
            ResolveError::Missing(a) => is::<String>(a),
            ResolveError::Refused(a) => is::<String>(a),
            ResolveError::OutOfRange { range, length, .. } => {
                is::<Range<u64>>(range); is::<u64>(length);
            }
            ResolveError::Malformed(a) => is::<blob::BlobError>(a),
            ResolveError::Unreadable { uri, cause, .. } => {
                is::<String>(uri); is::<runtime::BoxError>(cause);
            }
            _ => {}
        }
    }

    implements!(Resolver: Clone + Debug + Send + Sync + Unpin);
    fn resolver_resolve(it: &Resolver, name: &str, rows: runtime::Stream<RecordBatch>, columns: impl
            IntoIterator<Item = impl Into<String>>) -> runtime::Stream<RecordBatch> {
        Resolver::resolve(it, name, rows, columns)
    }
    fn resolver_open(table: &table::Table) -> impl Future<Output = Result<Resolver, ReadError>> +
            Send {
        Resolver::open(table)
    }
    fn resolver_allow(it: Resolver, folder: impl AsRef<Path>) -> Resolver {
        Resolver::allow(it, folder)
    }
    fn resolver_null_on_missing(it: Resolver, enabled: bool) -> Resolver {
        Resolver::null_on_missing(it, enabled)
    }
    fn resolver_read(it: &Resolver, blob: &blob::Descriptor) -> impl Future<Output = Result<Bytes,
            ResolveError>> + Send {
        Resolver::read(it, blob)
    }
    fn resolver_read_range(it: &Resolver, blob: &blob::Descriptor, range: Range<u64>) -> impl
            Future<Output = Result<Bytes, ResolveError>> + Send {
        Resolver::read_range(it, blob, range)
    }
    fn resolver_stream(it: &Resolver, blob: &blob::Descriptor) -> impl Future<Output =
            Result<BoxStream<'static, Result<Bytes, ResolveError>>, ResolveError>> + Send {
        Resolver::stream(it, blob)
    }
    fn resolver_read_all(it: &Resolver, blobs: &[blob::Descriptor]) -> impl Future<Output =
            Result<Vec<Option<Bytes>>, ResolveError>> + Send {
        Resolver::read_all(it, blobs)
    }
}

pub mod mend {
    use super::*;

    paths!(blobflow::mend, blobflow_operators::mend, {Retry, RetryError});

    implements!(Retry: Send + Sync + Unpin);
    fn retry_new(table: table::Table, fetcher: fetch::Fetcher) -> Retry {
        Retry::new(table, fetcher)
    }
    fn retry_reason(it: Retry, reason: fetch::Reason) -> Retry { Retry::reason(it, reason) }
    fn retry_fetch(it: Retry, source: impl Into<String>, target: impl Into<String>) -> Retry {
        Retry::fetch(it, source, target)
    }
    fn retry_verify_hash(it: Retry, target: Option<&str>, hashes: impl Into<String>) -> Retry {
        Retry::verify_hash(it, target, hashes)
    }
    fn retry_state_dir(it: &Retry) -> runtime::StateDir { Retry::state_dir(it) }
    fn retry_start(it: Retry, job: runtime::Job) -> impl Future<Output = Result<runtime::JobHandle,
            RetryError>> + Send {
        Retry::start(it, job)
    }

    implements!(RetryError: Debug + Display + Error + From<lookup::ReadError> +
        From<root::ColumnError> + From<runtime::JobError> + Send + Sync + Unpin);
    fn retry_error_variants(it: &RetryError) {
        match it {
            RetryError::Read(a) => is::<lookup::ReadError>(a),
            RetryError::Column(a) => is::<root::ColumnError>(a),
            RetryError::Unsupported(a) => is::<&'static str>(a),
            RetryError::Conflict(a) => is::<i64>(a),
            RetryError::Job(a) => is::<runtime::JobError>(a),
            _ => {}
        }
    }
}

pub mod router {
    use super::*;

    paths!(blobflow::router, blobflow_operators::router, {RouteError, Router});

    implements!(RouteError: Debug + Display + Error + From<ArrowError> + Send + Sync + Unpin);
    fn route_error_variants(it: &RouteError) {
        match it {
            RouteError::OutOfRange { index, tasks, .. } => {
                is::<usize>(index); is::<usize>(tasks);
            }
            RouteError::MissingColumn { column, found, .. } => {
                is::<String>(column); is::<Vec<String>>(found);
            }
            RouteError::Arrow(a) => is::<ArrowError>(a),
            RouteError::NoColumns => {}
            _ => {}
        }
    }

    implements!(Router<String>: Clone + Debug + Send + Sync + Unpin + runtime::Route<String>);
    fn router_spread_rows() -> Router<RecordBatch> { Router::spread_rows() }
    fn router_hash_columns(names: impl IntoIterator<Item = impl Into<String>>) ->
            Router<RecordBatch> {
        Router::hash_columns(names)
    }
    fn router_hash_rows<K: Hash>(key: impl Fn(&RecordBatch, usize) -> K + Send + Sync + 'static) ->
            Router<RecordBatch> {
        Router::hash_rows(key)
    }
    fn router_forward<T: 'static>() -> Router<T> { Router::forward() }
    fn router_round_robin<T: 'static>() -> Router<T> { Router::round_robin() }
    fn router_hash<T: 'static, K: Hash>(key: impl Fn(&T) -> K + Send + Sync + 'static) -> Router<T>
            {
        Router::hash(key)
    }
    fn router_broadcast<T: 'static>() -> Router<T> where T: Clone { Router::broadcast() }
    fn router_by<T: 'static>(target: impl Fn(&T) -> usize + Send + Sync + 'static) -> Router<T> {
        Router::by(target)
    }
}

pub mod sink {
    use super::*;

    paths!(blobflow::sink, blobflow_operators::sink, {BlobSink, BlobWriter, Detail, Overlay,
        OverlayError, Retention, SealedFiles, SinkError, Staging, TimeUnit});

    implements!(BlobSink: Send + Sync + Unpin + runtime::Sink<Writer = BlobWriter>);
    fn blob_sink_new(table: table::Table) -> BlobSink { BlobSink::new(table) }
    fn blob_sink_one_of_shards(it: BlobSink, job: impl Into<String>, count: usize) -> BlobSink {
        BlobSink::one_of_shards(it, job, count)
    }
    fn blob_sink_fetch(it: BlobSink, source: impl Into<String>, target: impl Into<String>) ->
            BlobSink {
        BlobSink::fetch(it, source, target)
    }
    fn blob_sink_inline(it: BlobSink, source: impl Into<String>, target: impl Into<String>) ->
            BlobSink {
        BlobSink::inline(it, source, target)
    }
    fn blob_sink_input_schema(it: BlobSink, schema: SchemaRef) -> BlobSink {
        BlobSink::input_schema(it, schema)
    }
    fn blob_sink_fetcher(it: BlobSink, fetcher: fetch::Fetcher) -> BlobSink {
        BlobSink::fetcher(it, fetcher)
    }
    fn blob_sink_null_on_missing(it: BlobSink, allow: bool) -> BlobSink {
        BlobSink::null_on_missing(it, allow)
    }
    fn blob_sink_null_on_fetch_failure(it: BlobSink, allow: bool) -> BlobSink {
        BlobSink::null_on_fetch_failure(it, allow)
    }
    fn blob_sink_staging(it: BlobSink, staging: Staging) -> BlobSink {
        BlobSink::staging(it, staging)
    }
    fn blob_sink_detail(it: BlobSink, detail: Detail) -> BlobSink { BlobSink::detail(it, detail) }
    fn blob_sink_verify_hash(it: BlobSink, target: impl Into<String>, hashes: impl Into<String>) ->
            BlobSink {
        BlobSink::verify_hash(it, target, hashes)
    }
    fn blob_sink_on_written(it: BlobSink, consumer: impl Fn(&str, &blob::Descriptor) -> Result<(),
            runtime::BoxError> + Send + Sync + 'static) -> BlobSink {
        BlobSink::on_written(it, consumer)
    }
    fn blob_sink_table_option(it: BlobSink, key: impl Into<String>, value: impl Into<String>) ->
            BlobSink {
        BlobSink::table_option(it, key, value)
    }
    fn blob_sink_partition_by(it: BlobSink, columns: impl IntoIterator<Item = impl Into<String>>) ->
            BlobSink {
        BlobSink::partition_by(it, columns)
    }
    fn blob_sink_primary_key(it: BlobSink, columns: impl IntoIterator<Item = impl Into<String>>) ->
            BlobSink {
        BlobSink::primary_key(it, columns)
    }
    fn blob_sink_row_kind(it: BlobSink, column: impl Into<String>) -> BlobSink {
        BlobSink::row_kind(it, column)
    }
    fn blob_sink_retention(it: BlobSink, retention: Retention) -> BlobSink {
        BlobSink::retention(it, retention)
    }
    fn blob_sink_open_writers(it: BlobSink, partitions: usize) -> BlobSink {
        BlobSink::open_writers(it, partitions)
    }
    fn blob_sink_overlay(it: &mut BlobSink) -> Overlay { BlobSink::overlay(it) }
    fn blob_sink_attach(it: BlobSink, name: &str, stream: runtime::Stream<RecordBatch>, parallelism:
            usize) {
        BlobSink::attach(it, name, stream, parallelism)
    }

    implements!(BlobWriter: Send + runtime::SinkWriter<In = RecordBatch, Sealed = SealedFiles>);

    implements!(Detail: Clone + Copy + Debug + Eq + PartialEq + Send + Sync + Unpin);
    fn detail_variants(it: &Detail) {
        match it {
            Detail::Size | Detail::ContentType | Detail::Sha256 => {}
            _ => {}
        }
    }

    implements!(Overlay: Clone + Send + Sync + Unpin);
    fn overlay_lookup(it: &Overlay, keys: &RecordBatch) -> impl Future<Output =
            Result<Vec<Option<RecordBatch>>, OverlayError>> + Send {
        Overlay::lookup(it, keys)
    }
    fn overlay_entries(it: &Overlay) -> usize { Overlay::entries(it) }

    implements!(OverlayError: Debug + Display + Error + From<lookup::ReadError> +
        From<root::ColumnError> + Send + Sync + Unpin);
    fn overlay_error_variants(it: &OverlayError) {
        match it {
            OverlayError::Column(a) => is::<root::ColumnError>(a),
            OverlayError::Read(a) => is::<lookup::ReadError>(a),
            OverlayError::Ended => {}
            _ => {}
        }
    }

    implements!(Retention: Clone + Send + Sync + Unpin);
    fn retention_new(period: Duration) -> Retention { Retention::new(period) }
    fn retention_unit(it: Retention, unit: TimeUnit) -> Retention { Retention::unit(it, unit) }
    fn retention_time_zone(it: Retention, name: impl Into<String>) -> Retention {
        Retention::time_zone(it, name)
    }
    fn retention_column(it: Retention, name: impl Into<String>) -> Retention {
        Retention::column(it, name)
    }
    fn retention_queue_rows(it: Retention, rows: usize) -> Retention {
        Retention::queue_rows(it, rows)
    }
    fn retention_clock(it: Retention, now: impl Fn() -> SystemTime + Send + Sync + 'static) ->
            Retention {
        Retention::clock(it, now)
    }

    implements!(SealedFiles: Debug + DeserializeOwned + Send + Serialize);

    implements!(SinkError: Debug + Display + Error + Send + Sync + Unpin);
    fn sink_error_variants(it: &SinkError) {
        match it {
            SinkError::Refused(a) => is::<String>(a),
            SinkError::Output { path, cause, .. } => {
                is::<String>(path); is::<runtime::BoxError>(cause);
            }
            SinkError::Consumer(a) => is::<runtime::BoxError>(a),
            SinkError::Gap { target, expected, received, .. } => {
                is::<String>(target); is::<u64>(expected); is::<u64>(received);
            }
            _ => {}
        }
    }

    implements!(Staging: Clone + Copy + Debug + Default + Eq + PartialEq + Send + Sync + Unpin);
    fn staging_variants(it: &Staging) {
        match it {
            Staging::Staged | Staging::Direct => {}
            _ => {}
        }
    }

    implements!(TimeUnit: Clone + Copy + Debug + Default + Eq + PartialEq + Send + Sync + Unpin);
    fn time_unit_variants(it: &TimeUnit) {
        match it {
            TimeUnit::Hour | TimeUnit::Day | TimeUnit::Month | TimeUnit::Quarter | TimeUnit::Year =>
            {}
            _ => {}
        }
    }
}

pub mod source {
    use super::*;

    paths!(blobflow::source, blobflow_operators::source, {Files, FilesPosition, Format, Iter,
        IterPosition, ListError, TablePosition, TableSource});

    implements!(Files: Debug + Send + Unpin + runtime::Source<Item = RecordBatch, Position =
        FilesPosition>);
    fn files_new(input: impl Into<PathBuf>) -> Files { Files::new(input) }
    fn files_and(it: Files, input: impl Into<PathBuf>) -> Files { Files::and(it, input) }
    fn files_columns(it: Files, names: impl IntoIterator<Item = impl Into<String>>) -> Files {
        Files::columns(it, names)
    }
    fn files_require(it: Files, column: impl Into<String>) -> Files { Files::require(it, column) }
    fn files_bad_records(it: Files, path: impl Into<PathBuf>) -> Files {
        Files::bad_records(it, path)
    }
    fn files_format(it: Files, format: Format) -> Files { Files::format(it, format) }
    fn files_tsv_quotes(it: Files, enclose: bool) -> Files { Files::tsv_quotes(it, enclose) }
    fn files_follow(it: Files, interval: Duration) -> Files { Files::follow(it, interval) }
    fn files_shard(it: Files, index: usize, count: usize) -> Files {
        Files::shard(it, index, count)
    }
    fn files_storage(it: Files, storage: storage::Storage) -> Files { Files::storage(it, storage) }
    fn files_can_resume(it: &Files) -> bool { Files::can_resume(it) }
    fn files_schema(it: &mut Files) -> Result<SchemaRef, ListError> { Files::schema(it) }

    implements!(FilesPosition: Clone + Debug + DeserializeOwned + Eq + PartialEq + Send + Serialize
        + Sync + Unpin);

    implements!(Format: Clone + Copy + Debug + Eq + FromStr<Err = ListError> + PartialEq + Send +
        Sync + Unpin);
    fn format_variants(it: &Format) {
        match it {
            Format::Txt | Format::Csv | Format::Tsv | Format::Json | Format::JsonLines
            | Format::Parquet => {}
            _ => {}
        }
    }

    implements!(Iter<Vec<u8>>: Send + Sync + Unpin + runtime::Source<Item = u8, Position =
        IterPosition>);
    fn iter_new<I: IntoIterator + Clone>(iterable: I) -> Iter<I> { Iter::new(iterable) }

    implements!(IterPosition: Clone + Debug + DeserializeOwned + Eq + PartialEq + Send + Serialize +
        Sync + Unpin);

    implements!(ListError: Debug + Display + Error + Send + Sync + Unpin);
    fn list_error_variants(it: &ListError) {
        match it {
            ListError::Setting { problem, .. } => is::<String>(problem),
            ListError::NoFiles { input, .. } => is::<String>(input),
            ListError::Unreadable { file, cause, .. } => {
                is::<String>(file); is::<io::Error>(cause);
            }
            ListError::MissingColumn { file, column, found, .. } => {
                is::<String>(file); is::<String>(column); is::<Vec<String>>(found);
            }
            ListError::DuplicateColumn { file, column, .. } => {
                is::<String>(file); is::<String>(column);
            }
            ListError::NewColumn { file, column, .. } => {
                is::<String>(file); is::<String>(column);
            }
            ListError::ColumnType { file, column, expected, problem, .. } => {
                is::<String>(file); is::<String>(column); is::<String>(expected);
                is::<String>(problem);
            }
            ListError::BadRecord { file, line, problem, .. } => {
                is::<String>(file); is::<u64>(line); is::<String>(problem);
            }
            ListError::BadRecordsFile { file, cause, .. } => {
                is::<String>(file); is::<io::Error>(cause);
            }
            ListError::Changed { file, .. } => is::<String>(file),
            ListError::Vanished { file, .. } => is::<String>(file),
            ListError::ShardChanged { was, now, .. } => { is::<String>(was); is::<String>(now); }
            ListError::CannotResume { file, .. } => is::<String>(file),
            _ => {}
        }
    }

    implements!(TablePosition: Clone + Debug + DeserializeOwned + Send + Serialize + Sync + Unpin);

    implements!(TableSource: Send + Unpin + runtime::Source<Item = RecordBatch, Position =
        TablePosition>);
    const _: &str = TableSource::ROW_KIND;
    fn table_source_new(table: table::Table) -> TableSource { TableSource::new(table) }
    fn table_source_columns(it: TableSource, names: impl IntoIterator<Item = impl Into<String>>) ->
            TableSource {
        TableSource::columns(it, names)
    }
    fn table_source_blob_as_descriptor(it: TableSource, enabled: bool) -> TableSource {
        TableSource::blob_as_descriptor(it, enabled)
    }
    fn table_source_resolver(it: TableSource, resolver: lookup::Resolver) -> TableSource {
        TableSource::resolver(it, resolver)
    }
    fn table_source_snapshot(it: TableSource, id: i64) -> TableSource {
        TableSource::snapshot(it, id)
    }
    fn table_source_follow(it: TableSource, interval: Duration) -> TableSource {
        TableSource::follow(it, interval)
    }
    fn table_source_changes_only(it: TableSource, enabled: bool) -> TableSource {
        TableSource::changes_only(it, enabled)
    }
    fn table_source_skip_rewrites(it: TableSource, enabled: bool) -> TableSource {
        TableSource::skip_rewrites(it, enabled)
    }
}

pub mod storage {
    use super::*;

    paths!(blobflow::storage, blobflow_operators::storage, {Storage, StorageError});

    implements!(Storage: Clone + Debug + Default + Send + Sync + Unpin);
    fn storage_option(it: Storage, key: impl AsRef<str>, value: impl Into<String>) -> Storage {
        Storage::option(it, key, value)
    }
    fn storage_single_writer(it: Storage, single_writer: bool) -> Storage {
        Storage::single_writer(it, single_writer)
    }
    fn storage_state_dir(it: &Storage, location: impl AsRef<Path>) -> Result<runtime::StateDir,
            StorageError> {
        Storage::state_dir(it, location)
    }

    implements!(StorageError: Debug + Display + Error + From<io::Error> + Send + Sync + Unpin);
    fn storage_error_variants(it: &StorageError) {
        match it {
            StorageError::Scheme(a) => is::<String>(a),
            StorageError::Url(a) => is::<&'static str>(a),
            StorageError::Option(a) => is::<String>(a),
            StorageError::NotExclusive(a) => is::<String>(a),
            StorageError::Io(a) => is::<io::Error>(a),
            _ => {}
        }
    }
}

pub mod table {
    use super::*;

    paths!(blobflow::table, blobflow_operators::table, {Table, TableError});

    implements!(Table: Clone + Debug + Send + Sync + Unpin);
    fn table_new(warehouse: impl AsRef<Path>, name: &str) -> Result<Table, TableError> {
        Table::new(warehouse, name)
    }
    fn table_with_storage(warehouse: impl AsRef<Path>, name: &str, storage: &storage::Storage) ->
            Result<Table, TableError> {
        Table::with_storage(warehouse, name, storage)
    }
    fn table_name(it: &Table) -> String { Table::name(it) }
    fn table_location(it: &Table) -> &str { Table::location(it) }
    fn table_state_dir(it: &Table, job: &str) -> runtime::StateDir { Table::state_dir(it, job) }

    implements!(TableError: Debug + Display + Error + From<storage::StorageError> + Send + Sync +
        Unpin);
    fn table_error_variants(it: &TableError) {
        match it {
            TableError::Name(a) => is::<String>(a),
            TableError::Warehouse { path, reason, .. } => {
                is::<PathBuf>(path); is::<String>(reason);
            }
            TableError::Store(a) => is::<storage::StorageError>(a),
            TableError::Superseded(a) => is::<String>(a),
            TableError::ShardsChanged { job, was, now, .. } => {
                is::<String>(job); is::<String>(was); is::<usize>(now);
            }
            TableError::NotFound(a) => is::<String>(a),
            TableError::AheadOfState { table, snapshot, .. } => {
                is::<String>(table); is::<i64>(snapshot);
            }
            TableError::Replaced(a) => is::<String>(a),
            TableError::Storage { action, table, cause, .. } => {
                is::<&'static str>(action); is::<String>(table); is::<runtime::BoxError>(cause);
            }
            _ => {}
        }
    }
}

pub mod testing {
    use super::*;

    paths!(blobflow::testing, blobflow_operators::testing, {Behaviour, Expected, FailPoints,
        Origin});

    implements!(Behaviour: Clone + Copy + Debug + Eq + Hash + PartialEq + Send + Sync + Unpin);
    fn behaviour_variants(it: &Behaviour) {
        match it {
            Behaviour::Ok | Behaviour::Ranged | Behaviour::Slow | Behaviour::Chunked
            | Behaviour::UntilClose | Behaviour::Gzipped | Behaviour::Redirect | Behaviour::BusyOnce
            | Behaviour::DownOnce | Behaviour::ResetOnce | Behaviour::CutStrongEtag
            | Behaviour::CutOnce | Behaviour::CutWeakEtag | Behaviour::CutThenChanged
            | Behaviour::CutWrongRange | Behaviour::CutAlways | Behaviour::CutChunked
            | Behaviour::UnaskedPartial | Behaviour::RedirectLoop | Behaviour::BadRequest
            | Behaviour::Forbidden | Behaviour::Down | Behaviour::StallHeaders
            | Behaviour::StallBody | Behaviour::Drip | Behaviour::Held | Behaviour::NotFound
            | Behaviour::RedirectNotFound => {}
            _ => {}
        }
    }
    const _: &[Behaviour] = Behaviour::ALL;
    fn behaviour_name(it: Behaviour) -> &'static str { Behaviour::name(it) }
    fn behaviour_expected(it: Behaviour) -> Expected { Behaviour::expected(it) }

    implements!(Expected: Clone + Copy + Debug + Eq + PartialEq + Send + Sync + Unpin);
    fn expected_variants(it: &Expected) {
        match it {
            Expected::Whole | Expected::WholeOrFailed | Expected::Failed | Expected::Missing => {}
            _ => {}
        }
    }

    implements!(Origin: Debug + Send + Sync + Unpin);
    fn origin_start() -> io::Result<Origin> { Origin::start() }
    fn origin_address(it: &Origin) -> SocketAddr { Origin::address(it) }
    fn origin_url(it: &Origin, behaviour: Behaviour, size: u64, name: &str) -> String {
        Origin::url(it, behaviour, size, name)
    }
    fn origin_body(name: &str, size: u64) -> Vec<u8> { Origin::body(name, size) }
    fn origin_body_range(name: &str, range: Range<u64>) -> Vec<u8> {
        Origin::body_range(name, range)
    }
    fn origin_requests(it: &Origin) -> u64 { Origin::requests(it) }
    fn origin_requests_for(it: &Origin, url: &str) -> u64 { Origin::requests_for(it, url) }
    fn origin_body_bytes(it: &Origin) -> u64 { Origin::body_bytes(it) }
    fn origin_connections(it: &Origin) -> u64 { Origin::connections(it) }
    fn origin_stalled(it: &Origin) -> impl Future<Output = ()> + Send { Origin::stalled(it) }
    fn origin_requested(it: &Origin, count: u64) -> impl Future<Output = ()> + Send {
        Origin::requested(it, count)
    }
    fn origin_wait_stalled(it: &Origin, limit: Duration) -> bool { Origin::wait_stalled(it, limit) }
    fn origin_wait_requested(it: &Origin, count: u64, limit: Duration) -> bool {
        Origin::wait_requested(it, count, limit)
    }
    fn origin_release(it: &Origin) { Origin::release(it) }
    fn origin_hold(it: &Origin) { Origin::hold(it) }
}

pub mod root {
    use super::*;

    paths!(blobflow, blobflow_operators, {ColumnError});

    implements!(ColumnError: Debug + Display + Error + Send + Sync + Unpin);
    fn column_error_column(it: &ColumnError) -> &str { ColumnError::column(it) }
}

pub mod ingest {
    use super::*;

    paths!(blobflow, blobflow, {Ingest, IngestError, Summary});

    implements!(Ingest: Send + Unpin);
    fn ingest_new(files: source::Files, sink: sink::BlobSink) -> Ingest { Ingest::new(files, sink) }
    fn ingest_parallelism(it: Ingest, tasks: usize) -> Ingest { Ingest::parallelism(it, tasks) }
    fn ingest_start(it: Ingest, job: runtime::Job) -> impl Future<Output =
            Result<runtime::JobHandle, IngestError>> + Send {
        Ingest::start(it, job)
    }

    implements!(IngestError: Debug + Display + Error + From<runtime::JobError> +
        From<source::ListError> + Send + Sync + Unpin);
    fn ingest_error_variants(it: &IngestError) {
        match it {
            IngestError::List(a) => is::<source::ListError>(a),
            IngestError::Job(a) => is::<runtime::JobError>(a),
            _ => {}
        }
    }

    implements!(Summary: Clone + Debug + Default + Display + Eq + PartialEq + Send + Serialize +
        Sync + Unpin);
    fn summary_fields(it: &Summary) {
        let Summary { rows, bytes, nulls, snapshot, bad_records, .. } = it;
        is::<u64>(rows); is::<u64>(bytes); is::<BTreeMap<String, u64>>(nulls);
        is::<Option<u64>>(snapshot); is::<u64>(bad_records);
    }
    fn summary_of(metrics: &runtime::Metrics) -> Summary { Summary::of(metrics) }
}
