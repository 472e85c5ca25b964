//! From a column of URLs, descriptors or bytes to each row's bodies.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;

use arrow_array::ArrayRef;
use arrow_array::cast::AsArray;
use arrow_buffer::Buffer;
use arrow_cast::display::array_value_to_string;
use arrow_schema::{ArrowError, DataType, Field};
use blobflow_runtime::TaskError;
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use tokio::task::coop::has_budget_remaining;

use super::{Admitted, LinkError, Location, Outcome, Reason, Session, Staged};
use crate::batch::cast_strictly;
use crate::blob::{BlobValue, Descriptor, Layout, arrays};

/// How many elements of one row are fetched at once. It is above the outage guard's window, so that
/// held elements cannot keep the others from settling whether there is an outage.
const ELEMENTS_AT_ONCE: usize = 2048;

/// Reads one column's values.
#[derive(Clone, Debug)]
pub(crate) struct ColumnReader {
    /// The column is cast to this, with `Utf8` or `LargeBinary` elements.
    data_type: DataType,
    key_type: Option<Arc<DataType>>,
    inline: bool,
}

impl ColumnReader {
    /// Reads `source` into the layout and keys of `target`. With `inline` the elements are the
    /// bytes themselves. Otherwise text is a URL and binary is a descriptor: nothing is guessed.
    pub(crate) fn new(source: &Field, target: &Field, inline: bool) -> Result<Self, String> {
        let ((layout, _, element), (wanted, key_type, _)) =
            (arrays::shape(source), arrays::shape(target));
        let element = match element.data_type() {
            DataType::Dictionary(_, values) => values,
            plain => plain,
        };
        let is_text = element.is_string() || element.is_null();
        if !is_text && !element.is_binary() {
            let expected = if inline { "bytes" } else { "URLs or descriptors" };
            return Err(format!("it holds {}, not {expected}", source.data_type()));
        }
        if layout != wanted {
            return Err(format!(
                "its layout is {layout:?} and `{}`'s is {wanted:?}",
                target.name()
            ));
        }
        if let Some(key) = key_type.filter(|key| !arrays::is_key_type(key)) {
            return Err(format!("Paimon has no MAP of BLOBs with {key} keys"));
        }
        let element = if is_text && !inline { DataType::Utf8 } else { DataType::LargeBinary };
        let data_type = arrays::with_elements(target, element);
        Ok(Self { data_type, key_type: key_type.cloned().map(Arc::new), inline })
    }

    /// Each row's value. A NULL or blank URL is NULL.
    pub(crate) fn read(&self, column: &ArrayRef) -> Result<Vec<BlobValue<Element>>, ArrowError> {
        let column = cast_strictly(column, &self.data_type)?;
        let elements = arrays::elements(&column);
        let read_row = |row| {
            let positions = arrays::positions(&column, row)?;
            let labels = self.labels(&positions)?;
            Ok(positions.filter_map(|nth, at| {
                let label = labels.get(nth).cloned();
                Some(Element { origin: self.origin(elements, at)?, label, digest: None })
            }))
        };
        (0..column.len()).map(read_row).collect()
    }

    fn origin(&self, elements: &ArrayRef, at: usize) -> Option<Origin> {
        if let Some(urls) = elements.as_string_opt::<i32>() {
            let url = urls.value(at).trim_matches(is_invisible);
            return (!url.is_empty()).then(|| Origin::Remote(Location::Url(url.to_owned())));
        }
        let binary = elements.as_binary::<i64>();
        Some(if self.inline {
            let start = binary.value_offsets()[at] as usize;
            let shared = binary.values().slice_with_length(start, binary.value(at).len());
            Origin::Inline(Bytes::from_owner(ArrowBytes(shared)))
        } else {
            Origin::Remote(match Descriptor::from_bytes(binary.value(at)) {
                Ok(descriptor) => Location::Descriptor(descriptor),
                Err(error) => Location::Malformed(error.to_string()),
            })
        })
    }

    /// What the error column calls each element of a collection.
    fn labels(&self, value: &BlobValue<usize>) -> Result<Vec<Box<str>>, ArrowError> {
        let (entries, key_type) = match (value, &self.key_type) {
            (BlobValue::Map(entries), Some(key_type)) => (entries, key_type),
            (BlobValue::Array(all), _) => {
                return Ok((0..all.len()).map(|nth| nth.to_string().into()).collect());
            }
            _ => return Ok(Vec::new()),
        };
        let keys: Vec<_> = entries.iter().map(|it| it.0.as_deref().unwrap_or_default()).collect();
        let shown = arrays::decode_keys(&keys, key_type)?;
        let mut seen = std::collections::HashSet::new();
        let label = |nth| match array_value_to_string(&shown, nth)? {
            key if seen.insert(keys[nth]) => Ok(format!("{key:?}").into()),
            key => {
                Err(ArrowError::InvalidArgumentError(format!("a MAP has the key {key:?} twice")))
            }
        };
        (0..keys.len()).map(label).collect()
    }

    pub(crate) fn layout(&self) -> Layout {
        arrays::shape(&Field::new("", self.data_type.clone(), true)).0
    }
}

/// White space, and the marks of direction, joining and byte order that come with pasted text.
fn is_invisible(letter: char) -> bool {
    letter.is_whitespace()
        || matches!(letter, '\u{ad}' | '\u{61c}' | '\u{200b}'..='\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{2060}'..='\u{2069}' | '\u{feff}')
}

struct ArrowBytes(Buffer);

impl AsRef<[u8]> for ArrowBytes {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

pub(crate) struct Element {
    pub origin: Origin,
    pub label: Option<Box<str>>,
    /// The hash, in hex or base64, that the body must have.
    pub digest: Option<Box<str>>,
}

impl Element {
    pub(crate) fn with_http_parsed(self) -> Self {
        let Origin::Remote(location) = self.origin else { return self };
        Self { origin: Origin::Remote(location.with_http_parsed()), ..self }
    }
}

pub(crate) enum Origin {
    Inline(Bytes),
    Remote(Location),
}

/// An element that has ended without ending its task.
pub(crate) enum Body {
    Inline(Bytes),
    Staged(Staged),
    Null(Failure),
}

impl Body {
    pub(crate) fn len(&self) -> u64 {
        match self {
            Self::Inline(bytes) => bytes.len() as u64,
            Self::Staged(staged) => staged.len(),
            Self::Null(_) => 0,
        }
    }
}

/// Why an element is NULL.
#[derive(Clone, Debug)]
pub(crate) struct Failure {
    pub reason: Reason,
    /// `CODE: detail`, after `[LABEL] ` in a collection.
    line: String,
}

impl Failure {
    pub(crate) fn new(label: Option<&str>, error: &LinkError) -> Self {
        let line = label.map_or_else(|| error.to_string(), |label| format!("[{label}] {error}"));
        Self { reason: error.reason(), line }
    }

    /// An error column's value: one line for each failed element.
    pub(crate) fn describe(failures: &[Self]) -> Option<String> {
        let lines: Vec<_> = failures.iter().map(|failure| failure.line.as_str()).collect();
        (!lines.is_empty()).then(|| lines.join("\n"))
    }
}

/// How an operator fetches elements.
pub(crate) trait Fetching: Sync {
    fn session(&self) -> &Session;

    /// Called once an element has its slots, just before its first request.
    fn before_request(&self, admitted: Admitted) -> impl Future<Output = Admitted> + Send {
        async { admitted }
    }
}

impl Fetching for Session {
    fn session(&self) -> &Session {
        self
    }
}

pub(crate) async fn admit(
    how: &impl Fetching,
    location: Location,
    digest: Option<Box<str>>,
) -> Result<Admitted, TaskError> {
    let admitted = how.session().admit(location).await?;
    let admitted = match digest {
        Some(digest) => admitted.expect_digest(&digest),
        None => admitted,
    };
    Ok(how.before_request(admitted).await)
}

async fn fetch_element(how: &impl Fetching, element: Element) -> Result<Body, TaskError> {
    let location = match element.origin {
        Origin::Inline(bytes) => return Ok(Body::Inline(bytes)),
        Origin::Remote(location) => location,
    };
    let staging = admit(how, location, element.digest).await?.stage();
    Ok(match staging.await? {
        Outcome::Body(staged) => Body::Staged(staged),
        Outcome::Null(error) => Body::Null(Failure::new(element.label.as_deref(), &error)),
    })
}

pub(crate) fn remote_elements(values: &[BlobValue<Element>]) -> usize {
    let elements = values.iter().flat_map(BlobValue::elements);
    elements.filter(|element| matches!(element.origin, Origin::Remote(_))).count()
}

/// Makes `FuturesUnordered` yield once tokio's budget for the task is spent. It would otherwise
/// poll every ready future in vain, which takes quadratic time.
pub(crate) async fn in_turn<T>(work: impl Future<Output = T>) -> T {
    let mut work = pin!(work);
    poll_fn(|context| {
        if has_budget_remaining() {
            return work.as_mut().poll(context);
        }
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await
}

/// Fetches the elements of a row's values side by side.
pub(crate) async fn fetch_row(
    how: &impl Fetching,
    mut values: Vec<BlobValue<Element>>,
) -> Result<Vec<BlobValue<Body>>, TaskError> {
    let is_single = matches!(values[..], [BlobValue::Scalar(_)]);
    if let Some(BlobValue::Scalar(element)) = values.pop_if(|_| is_single) {
        return Ok(vec![BlobValue::Scalar(fetch_element(how, element).await?)]);
    }
    // Many rows wait in this future at once, so the rare case stays out of its size.
    Box::pin(fetch_together(how, values)).await
}

async fn fetch_together(
    how: &impl Fetching,
    values: Vec<BlobValue<Element>>,
) -> Result<Vec<BlobValue<Body>>, TaskError> {
    let mut elements = Vec::new();
    let shapes: Vec<_> =
        values.into_iter().map(|value| value.map(|it| elements.push(it))).collect();
    let fetch = |(nth, element)| {
        in_turn(async move { fetch_element(how, element).await.map(|body| (nth, body)) })
    };
    let fetches = stream::iter(elements.into_iter().enumerate()).map(fetch);
    let mut bodies: Vec<_> = fetches.buffer_unordered(ELEMENTS_AT_ONCE).try_collect().await?;
    bodies.sort_unstable_by_key(|(nth, _)| *nth);
    let mut bodies = bodies.into_iter().map(|(_, body)| body);
    Ok(shapes.into_iter().map(|shape| shape.filter_map(|_, ()| bodies.next())).collect())
}
