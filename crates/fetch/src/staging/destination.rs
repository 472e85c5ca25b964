//! Receives a body's bytes from any source, and checks their size and expected hash.

use bytes::Bytes;
use bytesize::ByteSize;
use tokio::sync::mpsc::Sender;

use super::digest::{Digests, Sha256Sum};
use super::frame::Frame;
use super::stage::{Stage, Traits};
use crate::base::{Fault, LinkError, Reason, cut_short};

/// Where accepted bytes go.
pub(crate) enum Output<'a, 'task> {
    Stage(&'a mut Stage<'task>),
    /// Bytes sent here cannot be read back, so a resumed download is compared with their running hash.
    Direct(&'a Sender<Bytes>),
}

pub(crate) struct Destination<'a, 'task> {
    output: Output<'a, 'task>,
    digests: Digests,
    max_size: u64,
    len: u64,
    declared: Option<u64>,
    /// Set if the bytes come with the record around them.
    pub frame: Option<Box<Frame>>,
    pub content_type: Option<Box<str>>,
    /// It starts as an empty text if it is wanted.
    pub final_url: Option<Box<str>>,
    /// Whether a transform will judge the body, and may know a more exact reason than `objection`.
    pub is_transformed: bool,
    pub objection: Option<LinkError>,
}

impl<'a, 'task> Destination<'a, 'task> {
    pub fn new(output: Output<'a, 'task>, mut digests: Digests, max_size: u64) -> Self {
        if matches!(output, Output::Direct(_)) {
            digests.enable_sha256();
        }
        let (len, declared, content_type, is_transformed, objection) = Default::default();
        Self {
            output,
            digests,
            max_size,
            len,
            declared,
            frame: None,
            final_url: None,
            content_type,
            is_transformed,
            objection,
        }
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    pub fn declared(&self) -> Option<u64> {
        self.declared
    }

    /// Sets the length that the body must have.
    pub fn declare(&mut self, length: u64) -> Result<(), LinkError> {
        let length = self.frame.as_ref().map_or(length, |frame| frame.length);
        self.declared = Some(length);
        check_size(length, self.max_size)
    }

    /// Takes a body that is in memory already.
    pub async fn push_whole(&mut self, body: Bytes) -> Result<(), Fault> {
        self.declare(body.len() as u64)?;
        self.push(body).await
    }

    pub async fn push(&mut self, mut chunk: Bytes) -> Result<(), Fault> {
        if let Some(frame) = &mut self.frame {
            chunk = frame.strip(chunk);
        }
        if chunk.is_empty() {
            return Ok(());
        }
        let len = self.len + chunk.len() as u64;
        check_size(len, self.max_size)?;
        if let Some(declared) = self.declared.filter(|&declared| len > declared) {
            let detail = format!("expected {declared} bytes, received more");
            return Err(Fault::link(Reason::Body, detail));
        }
        self.digests.update(&chunk);
        let to_come = self.declared.map(|declared| declared - self.len);
        self.len = len;
        match &mut self.output {
            Output::Stage(stage) => stage.push(chunk, to_come).await,
            // The receiver goes away only when its task is ending, for a cause that it reports.
            Output::Direct(output) => output.send(chunk).await.map_err(|_| Fault::Cancelled),
        }
    }

    /// The body does not look like what was asked for. An expected hash knows better.
    pub fn object(&mut self, objection: LinkError) -> Result<(), LinkError> {
        match (self.digests.expects_one(), self.is_transformed) {
            (true, _) => {}
            (_, true) => self.objection = Some(objection),
            _ => return Err(objection),
        }
        Ok(())
    }

    /// The hash of the first `len` bytes, unless they cannot be read back.
    pub async fn sha256(&mut self, len: u64) -> Result<Option<Sha256Sum>, Fault> {
        match (self.digests.sha256().filter(|_| len == self.len), &mut self.output) {
            (None, Output::Stage(stage)) => stage.sha256(len).await.map(Some),
            (running, _) => Ok(running),
        }
    }

    /// Takes back the bytes so far, and tells whether it could.
    pub async fn clear(&mut self) -> Result<bool, Fault> {
        match &mut self.output {
            Output::Stage(stage) => stage.clear().await?,
            Output::Direct(_) if self.len > 0 => return Ok(false),
            Output::Direct(_) => {}
        }
        self.digests.reset();
        (self.len, self.declared, self.objection) = (0, None, None);
        Ok(true)
    }

    pub fn check_length(&self) -> Result<(), LinkError> {
        match self.declared {
            Some(declared) if declared != self.len => Err(cut_short(declared, self.len)),
            _ => Ok(()),
        }
    }

    /// Checks a body that has ended.
    pub fn finish(&mut self) -> Result<Traits, LinkError> {
        self.check_length()?;
        self.frame.take().map_or(Ok(()), |frame| frame.finish())?;
        self.digests.verify()?;
        Ok(Traits {
            content_type: self.content_type.take(),
            final_url: self.final_url.take().filter(|url| !url.is_empty()),
            sha256: self.digests.sha256(),
            ..Traits::default()
        })
    }
}

pub(crate) fn check_size(size: u64, most: u64) -> Result<(), LinkError> {
    if size <= most {
        return Ok(());
    }
    Err(LinkError::new(Reason::TooLarge, format!("larger than the limit of {}", ByteSize(most))))
}
