//! The operator that turns columns of descriptors into bytes.

use std::sync::Arc;

use arrow_array::RecordBatch;
use blobflow_columns::backlog::Backlog;
use blobflow_runtime::{Load, Operator, Saved, Snapshot, TaskContext, TaskError, async_trait};
use futures::FutureExt;
use futures::future::BoxFuture;

use crate::{ReadError, Resolver, find_column};

impl Resolver {
    /// Makes one task's operator, for [`Stream::apply`](blobflow_runtime::Stream::apply). It
    /// replaces the descriptors in `columns` by their bytes.
    ///
    /// Rows keep their order, in batches of about 8 MiB. A checkpoint saves the rows that wait, as
    /// descriptors, and does not wait for a read.
    pub fn operator<C: IntoIterator<Item: Into<String>>>(
        &self,
        columns: C,
    ) -> impl Operator<In = RecordBatch, Out = RecordBatch> + use<C> {
        let mut columns: Vec<String> = columns.into_iter().map(Into::into).collect();
        columns.sort();
        columns.dedup();
        let plan = Arc::new((self.clone(), columns));
        Resolve { plan, backlog: Backlog::default(), reading: None, read: None }
    }
}

struct Resolve {
    plan: Arc<(Resolver, Vec<String>)>,
    /// Includes the rows being read.
    backlog: Backlog,
    reading: Option<BoxFuture<'static, Result<RecordBatch, ReadError>>>,
    read: Option<Result<RecordBatch, ReadError>>,
}

#[async_trait]
impl Operator for Resolve {
    type In = RecordBatch;
    type Out = RecordBatch;

    async fn open(&mut self, _: &TaskContext, saved: &Saved) -> Result<(), TaskError> {
        self.backlog.extend(Backlog::restore(saved.share()?)?);
        Ok(())
    }

    async fn process(&mut self, batches: Vec<RecordBatch>) -> Result<Vec<RecordBatch>, TaskError> {
        self.backlog.extend(batches);
        Ok(Vec::new())
    }

    fn save(&mut self, snapshot: &mut Snapshot) -> Result<(), TaskError> {
        self.backlog.save(snapshot)
    }

    fn load(&self) -> Load {
        self.backlog.load()
    }

    async fn ready(&mut self) {
        let Some(batch) = self.backlog.oldest() else { return std::future::pending().await };
        if self.read.is_none() {
            let start = || read(self.plan.clone(), batch.clone()).boxed();
            self.read = Some(self.reading.get_or_insert_with(start).await);
            self.reading = None;
        }
    }

    async fn advance(&mut self) -> Result<Vec<RecordBatch>, TaskError> {
        let Some(batch) = self.read.take().transpose()? else { return Ok(Vec::new()) };
        self.backlog.consume(batch.num_rows());
        Ok(vec![batch])
    }
}

async fn read(
    plan: Arc<(Resolver, Vec<String>)>,
    batch: RecordBatch,
) -> Result<RecordBatch, ReadError> {
    let (resolver, names) = &*plan;
    let columns = names.iter().map(|name| find_column("stream", batch.schema_ref(), name));
    resolver.resolve_some(&batch, &columns.collect::<Result<Vec<_>, _>>()?).await
}
