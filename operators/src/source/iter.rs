//! A source over anything iterable.

use blobflow_runtime::async_trait;
use blobflow_runtime::{Source, TaskContext, TaskError};
use serde::{Deserialize, Serialize};

const BATCH: usize = 4096;

/// Streams the items of an iterable.
///
/// A resumed job iterates afresh and skips what it has sent, so the iterable must give the same
/// items every time. It runs on an async thread and must not block.
///
/// ```
/// let numbers = blobflow::source::Iter::new(0..1_000_000_u64);
/// ```
pub struct Iter<I: IntoIterator> {
    iterable: I,
    rest: Option<std::iter::Fuse<I::IntoIter>>,
    sent: u64,
}

/// How many items an [`Iter`] has sent.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct IterPosition(Stored);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
enum Stored {
    V1 { sent: u64 },
}

impl<I: IntoIterator + Clone> Iter<I> {
    /// A source of the items of `iterable`.
    pub fn new(iterable: I) -> Self {
        Self { iterable, rest: None, sent: 0 }
    }
}

#[async_trait]
impl<I> Source for Iter<I>
where
    I: IntoIterator + Clone + Send + 'static,
    I::IntoIter: Send,
    I::Item: Send + 'static,
{
    type Item = I::Item;
    type Position = IterPosition;

    async fn open(
        &mut self,
        _: &TaskContext,
        position: Option<IterPosition>,
    ) -> Result<(), TaskError> {
        self.sent = position.map_or(0, |IterPosition(Stored::V1 { sent })| sent);
        let mut rest = self.iterable.clone().into_iter().fuse();
        let mut unskipped = self.sent;
        while unskipped > 0 {
            let step = unskipped.min(1 << 20);
            if rest.nth(step as usize - 1).is_none() {
                break;
            }
            unskipped -= step;
            tokio::task::yield_now().await;
        }
        self.rest = Some(rest);
        Ok(())
    }

    async fn next(&mut self) -> Result<Option<Vec<I::Item>>, TaskError> {
        let rest = self.rest.get_or_insert_with(|| self.iterable.clone().into_iter().fuse());
        let items: Vec<_> = rest.take(BATCH).collect();
        self.sent += items.len() as u64;
        Ok((!items.is_empty()).then_some(items))
    }

    fn position(&self) -> IterPosition {
        IterPosition(Stored::V1 { sent: self.sent })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn an_iterator_resumes_from_every_position() {
        let spill = tempfile::TempDir::new().unwrap();
        let (context, mut source) =
            (TaskContext::for_test(spill.path(), Default::default()), Iter::new(0..10_000));
        let (mut all, mut position) = (Vec::new(), None);
        loop {
            source.open(&context, position).await.unwrap();
            let Some(items) = source.next().await.unwrap() else { break };
            all.extend(items);
            position = Some(source.position());
            source.next().await.unwrap();
        }
        assert_eq!(all, Vec::from_iter(0..10_000));
    }
}
