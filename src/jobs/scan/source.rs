//! A scan as the source of a job.

use arrow_array::RecordBatch;
use blobflow_runtime::{Counter, Source, TaskContext, TaskError, async_trait};
use blobflow_table::place_of;
use serde::{Deserialize, Serialize};

use super::chosen::Cursor;
use super::lease::{self, Holder};
use super::view::Version;
use super::{Scan, ScanReader, ScanSettings};
use crate::jobs::error::Error;

/// Where a [`Scan`] goes on. Only the runtime uses it.
#[derive(Clone, Serialize, Deserialize)]
pub struct ScanPosition(Position);

#[derive(Clone, Default, Serialize, Deserialize)]
enum Position {
    #[default]
    Start,
    V1 {
        settings: String,
        version: Version,
        cursor: Cursor,
        is_complete: bool,
    },
}

#[derive(Default)]
pub(super) struct Running {
    reader: Option<(ScanReader, Counter)>,
    position: Position,
}

impl ScanSettings {
    /// What decides which row stands at a position, as text.
    fn order(&self) -> String {
        let choice = &self.choice;
        let filter = choice.filter.as_ref().map(ToString::to_string);
        let limit = choice.limit.filter(|_| choice.shard.is_some());
        serde_json::json!([filter, choice.shuffle, choice.block.max(1), choice.shard, limit])
            .to_string()
    }
}

#[async_trait]
impl Source for Scan {
    type Item = RecordBatch;
    type Position = ScanPosition;

    async fn open(
        &mut self,
        context: &TaskContext,
        at: Option<ScanPosition>,
    ) -> Result<(), TaskError> {
        let (settings, position) = (self.settings.order(), at.map(|it| it.0).unwrap_or_default());
        self.settings.holder =
            Holder::Named(format!("{} in {}", context.node(), place_of(context.state_dir())));
        self.settings.spill_dir = context.spill_dir().into();
        self.running = Running { reader: None, position: position.clone() };
        let (version, cursor) = match position {
            Position::Start => (None, Cursor::default()),
            Position::V1 { settings: earlier, .. } if earlier != settings => {
                return Err(Error::OtherRows.into());
            }
            Position::V1 { is_complete: true, .. } => return Ok(()),
            Position::V1 { version, cursor, .. } => (Some(version), cursor),
        };
        let reader = ScanReader::resume(&self.settings, version.as_ref(), cursor.clone()).await?;
        let position = Position::V1 {
            settings,
            version: reader.version().clone(),
            cursor,
            is_complete: false,
        };
        self.running = Running { reader: Some((reader, context.counter("rows"))), position };
        Ok(())
    }

    async fn next(&mut self) -> Result<Option<Vec<RecordBatch>>, TaskError> {
        let Running {
            reader: Some((reader, rows)),
            position: Position::V1 { cursor, is_complete, .. },
        } = &mut self.running
        else {
            return Ok(None);
        };
        let Some(step) = reader.next_step().await? else {
            // A higher limit may go on from here.
            *is_complete = self.settings.choice.limit.is_none();
            return Ok(None);
        };
        *cursor = step.cursor.clone();
        let batch = reader.rows_of(step)?;
        rows.add(batch.num_rows() as u64);
        Ok(Some(Vec::from_iter((batch.num_rows() > 0).then_some(batch))))
    }

    fn resumes_when_dropped(&self) -> bool {
        true
    }

    fn position(&self) -> ScanPosition {
        ScanPosition(self.running.position.clone())
    }

    async fn committed(&mut self, position: ScanPosition) -> Result<(), TaskError> {
        if let (Position::V1 { is_complete: true, .. }, Holder::Named(name)) =
            (position.0, &self.settings.holder)
        {
            lease::release(&self.settings.dataset, name).await;
        }
        Ok(())
    }
}
