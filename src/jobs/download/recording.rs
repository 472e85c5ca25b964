//! The operator that keeps the folder's record up to date and follows its takedowns. It passes its
//! rows on as they are.
//!
//! It comes before the rows are dealt to tasks, since one task's share may be only a stray row.

use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow_array::RecordBatch;
use blobflow_blob::SOURCE_OPTION;
use blobflow_fetch::Record;
use blobflow_fetch::attachment;
use blobflow_runtime::{Operator, Saved, TaskContext, TaskError, async_trait};

use super::plan::DownloadPlan;
use super::record::{self, RecordFile};

const LOOK_EVERY: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub(super) struct RecordRules {
    plan: Arc<DownloadPlan>,
    file: RecordFile,
    context: Option<TaskContext>,
    looked: Instant,
}

impl RecordRules {
    pub(super) fn new(plan: Arc<DownloadPlan>, file: RecordFile) -> Self {
        Self { plan, file, context: None, looked: Instant::now() }
    }

    async fn write(&self, is_public: Option<bool>, task: &TaskContext) -> Result<(), TaskError> {
        let (file, plan, context) = (self.file.clone(), self.plan.clone(), task.clone());
        let folder = file.folder().to_owned();
        let change = move |options| {
            let mut record = Record { options, has_rows: plan.record.has_rows };
            // Another process may have started since.
            if record.options != plan.record.options && !record.options.is_empty() {
                record.has_rows = true;
                record::check(&record, &plan.sample_options, &folder)?;
                plan.fetched.columns.iter().try_for_each(|it| {
                    it.check_source(&record).and(it.check_recipe(&record, false))
                })?;
            }
            record.options = plan.fetched.to_record(&record)?;
            // A later run takes its sources from here, also where the rows bring their bodies.
            for column in &plan.fetched.columns {
                if let Some(source) = attachment::source_of(&column.source) {
                    record
                        .options
                        .insert(format!("{SOURCE_OPTION}{}", column.name()), source.into());
                }
            }
            record.options.extend(plan.sample_options.clone());
            is_public.into_iter().for_each(|is_public| record.add_verdict(is_public));
            context.fail_point("download.record")?;
            Ok(record.options)
        };
        task.blocking(move || file.update(change)).await?
    }
}

#[async_trait]
impl Operator for RecordRules {
    type In = RecordBatch;
    type Out = RecordBatch;

    /// The sink has accepted the settings by now.
    async fn open(&mut self, context: &TaskContext, _: &Saved) -> Result<(), TaskError> {
        self.context = Some(context.clone());
        self.write(None, context).await
    }

    async fn process(&mut self, batches: Vec<RecordBatch>) -> Result<Vec<RecordBatch>, TaskError> {
        let context = self.context.as_ref().ok_or(TaskError::Cancelled)?;
        if self.looked.elapsed() > LOOK_EVERY {
            let (file, plan) = (self.file.clone(), self.plan.clone());
            context.blocking(move || file.follow_takedowns(&plan.fetched.guards)).await??;
            self.looked = Instant::now();
        }
        if let Some(is_public) = self.plan.fetched.judge_hosts(&batches, context).await? {
            self.write(Some(is_public), context).await?;
        }
        Ok(batches)
    }
}
