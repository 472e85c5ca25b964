//! Fetches one element. The result is a whole body, a NULL, or an error that fails the task.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Instant;

use blobflow_blob::takedown::Takedowns;
use blobflow_runtime::{TaskError, lock};
use bytes::Bytes;
use tokio::sync::mpsc::Sender;

use super::inputs::InputPlaces;
use super::location::{ParsedLocation, taken_down};
use super::state::TaskState;
use super::stream;
use crate::base::{ByteRange, Fault, FetchError, LinkError, LocalFault, Reason};
use crate::hosts::{Holding, Outage, Release, Slot};
use crate::http::{Requester, Site, download};
use crate::setting::ALLOW_FILES;
use crate::staging::{Destination, Digests, Frame, Output, Stage, Staged, Traits, parse_digest};
use crate::transform::Call;

/// The result of a fetch that did not fail the task.
#[derive(Debug)]
pub(crate) enum Outcome<T> {
    Body(T),
    Null(LinkError),
}

/// An element that may start fetching. It holds its slots until its body has arrived.
pub(crate) struct Admitted {
    task: Arc<TaskState>,
    target: ParsedLocation,
    range: Option<ByteRange>,
    slot: Slot<Site>,
    wants_sha256: bool,
    pub wants_final_url: bool,
    /// Set if the target is an attachment that lies there.
    pub inputs: Option<Box<InputPlaces>>,
    /// The digest that the body must have, or nothing.
    expected: Box<[u8]>,
    transform: Option<Call>,
    /// Why the body fails even if the transform takes it.
    objection: Option<Box<LinkError>>,
    /// Set if they include bodies.
    takedowns: Option<Arc<Takedowns>>,
}

impl Admitted {
    pub fn new(
        task: Arc<TaskState>,
        target: ParsedLocation,
        range: Option<ByteRange>,
        slot: Slot<Site>,
    ) -> Self {
        let (wants_final_url, inputs, expected, transform, objection, takedowns) =
            Default::default();
        let wants_sha256 = task.shared.settings.denied.has_bodies();
        Self {
            task,
            target,
            range,
            slot,
            wants_sha256,
            wants_final_url,
            inputs,
            expected,
            transform,
            objection,
            takedowns,
        }
    }

    /// Asks for [`Staged::sha256`].
    pub fn with_sha256(mut self) -> Self {
        self.wants_sha256 = true;
        self
    }

    /// Leaves out a body that is among `takedowns`, as served or as its transform would store it.
    pub fn unless_taken_down(mut self, takedowns: Arc<Takedowns>) -> Self {
        self.takedowns = Some(takedowns);
        self.with_sha256()
    }

    fn check_takedowns(&self, sha256: impl FnOnce() -> Option<[u8; 32]>) -> Result<(), LinkError> {
        let has_body = |all: &Arc<Takedowns>| sha256().is_some_and(|it| all.has_body(&it));
        if self.takedowns.as_ref().is_some_and(has_body) { Err(taken_down()) } else { Ok(()) }
    }

    /// Makes any body without this MD5, SHA-256 or SHA-512 a fetch failure.
    pub fn expect_digest(mut self, text: &str) -> Self {
        match parse_digest(text) {
            Ok(digest) => self.expected = digest,
            Err(error) => {
                self.target = ParsedLocation::Invalid { shown: self.target.redacted(), error }
            }
        }
        self
    }

    /// Waits while many bodies are queued for a transform, since more would only spill.
    pub async fn with_transform(mut self, call: Call) -> Self {
        self.task.shared.transforms.backlog.room().await;
        self.transform = Some(call);
        self
    }

    /// Fetches the whole body into a stage.
    pub fn stage(mut self) -> impl Future<Output = Result<Outcome<Staged>, TaskError>> + Send {
        Box::pin(async move {
            let started = Instant::now();
            let mut staged = self.fill_stage().await;
            let timed_out =
                matches!(&staged, Err(Fault::Link(error)) if error.reason() == Reason::Timeout);
            let is_late_news = timed_out && Box::pin(self.is_late_news()).await;
            let mut outage = if is_late_news { None } else { self.tell_outage_guard(&staged) };
            if let Some(holding) = self.task.holding.get() {
                holding.note_first_result();
                if outage.is_none() && !is_late_news && self.task.may_be_outage(&staged) {
                    (staged, outage) =
                        Box::pin(self.wait_out_outage(holding.clone(), staged)).await;
                }
            }
            self.settle(staged.map(|staged| (staged.len(), staged)), started, false, outage)
        })
    }

    /// Timeouts end last, so those of scattered dead hosts bunch up at the end of a job and look
    /// like an outage. They are none while a host that has served us can still be reached.
    async fn is_late_news(&mut self) -> bool {
        let shared = &self.task.shared;
        let is_scattered = {
            let health = self.slot.host.health();
            !health.has_answered() && !health.was_dead()
        };
        self.slot.release();
        is_scattered
            && shared.outage.suspects_outage()
            && shared.web.witnesses.any_is_reachable(&shared.settings).await
    }

    /// Whether a failure that no later fetch can explain is the network's, and not the link's.
    async fn is_network_down(&self, error: &LinkError) -> bool {
        use Reason::{Connect, Dns, Http5xx, Resolver, Timeout};
        let shared = &self.task.shared;
        matches!(self.target, ParsedLocation::Http(_))
            && matches!(error.reason(), Dns | Resolver | Connect | Timeout | Http5xx)
            && !shared.web.witnesses.any_is_reachable(&shared.settings).await
    }

    /// Holds a failed element while an outage is suspected, and then fetches it again.
    async fn wait_out_outage(
        &mut self,
        holding: Arc<Holding>,
        mut result: Result<Staged, Fault>,
    ) -> (Result<Staged, Fault>, Option<Outage>) {
        let task = self.task.clone();
        let guard = &task.shared.outage;
        let is_suspect = |error: &LinkError| {
            guard.suspects_outage()
                || guard.doubts_column(error)
                || (error.is_resolver_down && task.shared.web.names.is_down())
        };
        while let Some(error) = task.possible_outage(&result).cloned()
            && (error.is_resolver_down || is_suspect(&error))
        {
            self.slot.release();
            let probes = async {
                loop {
                    let probed = guard.probe(self.fetch_again(), |it| task.may_be_outage(it)).await;
                    if !task.may_be_outage(&probed) {
                        return probed;
                    }
                }
            };
            let release = tokio::select! {
                biased;
                release = holding.hold(|| is_suspect(&error)) => release,
                probed = probes => {
                    self.tell_outage_guard(&probed);
                    return (probed, None);
                }
            };
            match release {
                Release::Recovered => result = self.fetch_again().await,
                Release::Undecided => {
                    let mut outage = guard.fault_behind(&error);
                    if outage.is_none()
                        && guard.suspects_outage()
                        && self.is_network_down(&error).await
                    {
                        outage = Some(Outage::NothingReachable);
                    }
                    return (result, outage);
                }
            }
        }
        (result, None)
    }

    async fn fetch_again(&mut self) -> Result<Staged, Fault> {
        let hosts = &self.task.shared.web.hosts;
        self.slot = hosts.admit(self.target.host(hosts), None).await?;
        let staged = self.fill_stage().await;
        self.slot.release();
        staged
    }

    /// Returns an outage if this result makes the failures among the last 1,000 fetches too many.
    fn tell_outage_guard<T>(&self, result: &Result<T, Fault>) -> Option<Outage> {
        let guard = &self.task.shared.outage;
        match (self.task.possible_outage(result), result) {
            (Some(error), _) => {
                let failures = guard.record(Some(error))?;
                Some(guard.fault_behind(error).unwrap_or(Outage::Failures(failures)))
            }
            (_, Ok(_) | Err(Fault::Link(_))) => guard.record(None).and(None),
            (_, Err(_)) => None,
        }
    }

    /// Sends the body as it arrives, and gives its length. It is NULL only if nothing was sent.
    pub fn stream(
        mut self,
        chunks: Sender<Bytes>,
    ) -> impl Future<Output = Result<Outcome<u64>, TaskError>> + Send {
        Box::pin(async move {
            let started = Instant::now();
            // Keep the slot during pauses: elements that wait for the output could hold all the others.
            self.slot.keep_while_waiting();
            let (sent, result) = match self.target {
                _ if self.takedowns.is_some() || self.task.shared.settings.denied.has_bodies() => {
                    (0, self.stage_then_send(&chunks).await)
                }
                ParsedLocation::Custom(..) => (0, self.stage_then_send(&chunks).await),
                _ => {
                    let (sent, result) = self.transfer(Output::Direct(&chunks)).await;
                    (sent, result.map(|_| sent))
                }
            };
            // Nothing is held back here, so a fault of the set-up ends the job once it shows.
            let outage = self.tell_outage_guard(&result).or_else(|| {
                self.task.shared.outage.fault_behind(self.task.possible_outage(&result)?)
            });
            self.settle(result.map(|len| (len, len)), started, sent > 0, outage)
        })
    }

    async fn stage_then_send(&mut self, chunks: &Sender<Bytes>) -> Result<u64, Fault> {
        let staged = self.fill_stage().await?;
        let len = staged.len();
        self.task.cancellable(staged.send(&self.task.context, chunks)).await.map(|()| len)
    }

    async fn fill_stage(&mut self) -> Result<Staged, Fault> {
        let task = self.task.clone();
        let mut stage = Stage::new(&task.staging);
        let transferred = tokio::select! {
            biased;
            () = task.context.stopping() => None,
            transferred = self.transfer(Output::Stage(&mut stage)) => Some(transferred),
        };
        let Some(transferred) = transferred else { return Err(self.abandon(stage).await) };
        match transferred {
            (len, Ok(traits)) => {
                let mut staged = stage.finish(len, traits).await?;
                let repeats = &task.shared.repeats;
                let glimpse = repeats.glimpse(&staged);
                if let Some(call) = self.transform.clone() {
                    staged = Box::pin(self.transformed(call, staged)).await?;
                }
                glimpse.into_iter().for_each(|it| repeats.count(it, || self.target.redacted()));
                Ok(staged)
            }
            (_, Err(Fault::Link(error))) => stage.discard().await.and(Err(error.into())),
            (_, Err(fault)) => Err(fault),
        }
    }

    async fn transformed(&mut self, call: Call, staged: Staged) -> Result<Staged, Fault> {
        let (task, charged) = (self.task.clone(), staged.charged());
        self.slot.release();
        tokio::select! {
            biased;
            () = task.context.stopping() => Err(self.abandon(Stage::new(&task.staging)).await),
            transformed = task.cancellable(task.shared.transforms.run(call, staged)) => {
                let staged = transformed?;
                self.objection.take().map_or(Ok(()), |objection| Err(*objection))?;
                self.check_takedowns(|| staged.sha256_in_memory())?;
                task.staging.fit(staged, charged).await
            }
        }
    }

    /// Drops the fetch because the job is stopping, and waits for the task to end. The row stays unfinished, so
    /// the last checkpoint saves it.
    async fn abandon(&mut self, stage: Stage<'_>) -> Fault {
        // Other jobs may share the fetcher.
        self.slot.release();
        // Delete the spill file now, so that the last checkpoint's sync need not flush it.
        drop(stage);
        self.task.context.token().cancelled().await;
        Fault::Cancelled
    }

    /// Reads the target into `output`. Also returns how many bytes were written, even after a failure.
    async fn transfer(&mut self, output: Output<'_, '_>) -> (u64, Result<Traits, Fault>) {
        let (task, mut range) = (&*self.task, self.range);
        let settings = &task.shared.settings;
        let digests = Digests::new(self.wants_sha256, &self.expected);
        let largest = self.transform.as_ref().map_or(u64::MAX, |it| it.transform.largest_input());
        let mut destination = Destination::new(output, digests, settings.max_size.min(largest));
        destination.is_transformed = self.transform.is_some();
        destination.final_url = self.wants_final_url.then(Box::default);
        let _active = self.target.is_remote().then(|| task.metrics.active.enter());
        let (to, inputs) = (&mut destination, self.inputs.as_deref());
        let result = match &self.target {
            ParsedLocation::Http(url) => {
                let TaskState { shared, metrics, public_only, .. } = task;
                // The user has typed the URL of an input, so it may be a private one.
                let public_only =
                    if inputs.is_some() { &AtomicBool::new(false) } else { public_only };
                let mut requester =
                    Requester::new(&shared.web, metrics, public_only, &mut self.slot);
                task.cancellable(std::pin::pin!(download(&mut requester, url, range, to))).await
            }
            ParsedLocation::File(path) => {
                to.frame = range.and_then(|_| Frame::around(path.to_str()?, &mut range));
                task.cancellable(Box::pin(task.files.read(
                    (path, inputs.map(|it| it.dirs.clone())),
                    range,
                    to,
                )))
                .await
            }
            ParsedLocation::Custom(url, uri) => {
                let opener = inputs.and_then(|inputs| inputs.opener_for(uri));
                let opener = opener.unwrap_or_else(|| &*settings.openers[url.scheme()]);
                to.frame = Frame::around(uri, &mut range);
                Box::pin(stream::read(task, opener, uri, range, to)).await
            }
            ParsedLocation::Inline(bytes, content_type) => {
                to.content_type.clone_from(content_type);
                Box::pin(to.push_whole(bytes.clone())).await
            }
            ParsedLocation::Invalid { error, .. } => Err(error.clone().into()),
        };
        let result = match result {
            // An earlier run has left the row in its checkpoint, and a NULL would lose it.
            Err(Fault::Link(error)) if inputs.is_some() && error.reason() == Reason::Refused => {
                let remedy = format!(
                    "Name its folder as an input or in {ALLOW_FILES}, as it was when the job began"
                );
                Err(LocalFault::new("read it", "it is outside this run's inputs", remedy).into())
            }
            // Nor is an input that cannot be read a dead link, and no retry would come back to it.
            Err(Fault::Link(error)) if inputs.is_some() && !is_about_the_file(error.reason()) => {
                let remedy = "Make it readable, and run the job again".to_owned();
                Err(LocalFault::new("read it", error.to_string(), remedy).into())
            }
            result => result,
        };
        self.objection = destination.objection.take().map(Box::new);
        let traits = result.and_then(|()| Ok(destination.finish()?));
        let is_allowed = |traits: Traits| {
            self.check_takedowns(|| traits.sha256)?;
            Ok(settings.denied.check_body(traits.sha256).map(|()| traits)?)
        };
        (destination.len(), traits.and_then(is_allowed))
    }

    /// Records the element in the metrics, and decides whether a failure is NULL or fails the task.
    fn settle<T>(
        &self,
        result: Result<(u64, T), Fault>,
        started: Instant,
        partly_sent: bool,
        outage: Option<Outage>,
    ) -> Result<Outcome<T>, TaskError> {
        let TaskState { context, metrics, .. } = &*self.task;
        let settled = match result {
            Ok((len, body)) => {
                metrics.success.add(1);
                metrics.bytes.add(len);
                Ok(Outcome::Body(body))
            }
            Err(Fault::Cancelled) => return Err(TaskError::Cancelled),
            // What breaks while a job is being torn down says nothing about the link.
            Err(_) if context.token().is_cancelled() => return Err(TaskError::Cancelled),
            Err(Fault::Local(fault)) => {
                Err(FetchError::Local { url: self.target.redacted(), fault })
            }
            Err(Fault::Link(error)) => {
                self.null_or_fatal(error, partly_sent, outage).map(Outcome::Null)
            }
        };
        metrics.total.add(1);
        metrics.latency.record(started.elapsed());
        settled.map_err(|error| {
            metrics.fatal.add(1);
            TaskError::Failed(Box::new(error))
        })
    }

    fn null_or_fatal(
        &self,
        error: LinkError,
        partly_sent: bool,
        outage: Option<Outage>,
    ) -> Result<LinkError, FetchError> {
        let TaskState { shared, context, metrics, policy, .. } = &*self.task;
        context.counter(&format!("fetch.failed.{}", error.reason())).add(1);
        if error.reason().is_filter() {
            metrics.null_filtered.add(1);
            return Ok(error);
        }
        if let ParsedLocation::Http(url) | ParsedLocation::Custom(url, _) = &self.target {
            shared.web.hosts.count_failure(url);
        }
        let url = self.target.redacted();
        if partly_sent {
            return Err(FetchError::Partial { url, error });
        }
        if !policy.covers(&error) {
            return Err(FetchError::Link { url, error, policy: *policy });
        }
        match outage {
            _ if error.is_missing() => metrics.null_missing.add(1),
            None => metrics.null_failure.add(1),
            Some(Outage::NothingReachable) => {
                return Err(FetchError::NothingReachable { url, error });
            }
            Some(Outage::ResolverDown) => return Err(FetchError::ResolverDown { url, error }),
            Some(Outage::NoUrls) => return Err(FetchError::NoUrls { url, error }),
            Some(Outage::Failures(failures)) => {
                let ratio = shared.settings.max_failure_ratio;
                return Err(FetchError::Outage { failures, ratio, url, error });
            }
        }
        if let Some(remedy) = error.remedy_for_value()
            && lock(&shared.hints).insert(remedy.clone())
        {
            tracing::warn!("not fetching {url} ({error}). {}", remedy.trim_end());
        }
        tracing::debug!(%url, %error, "storing NULL");
        Ok(error)
    }
}

fn is_about_the_file(reason: Reason) -> bool {
    matches!(reason, Reason::NotFound | Reason::TooLarge | Reason::NotMedia | Reason::OptedOut)
}
