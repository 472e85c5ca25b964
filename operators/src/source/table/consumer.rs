//! Keeps this reader's Paimon consumer at its last committed position, which holds back expiry.

use std::time::{Duration, Instant};

use blobflow_runtime::TaskContext;
use xxhash_rust::xxh3::xxh3_64;

use super::SourceSettings;
use super::reader::Position;

/// Paimon's `consumer.expiration-time` goes by the file's age, so an idle reader renews it.
const RENEW_AFTER: Duration = Duration::from_secs(60);

pub(super) struct Consumer {
    settings: SourceSettings,
    id: String,
    written: Option<(Option<i64>, Instant)>,
}

impl Consumer {
    pub fn new(settings: &SourceSettings, context: &TaskContext) -> Self {
        // The id comes from the state's path. The job's id is new after a crash before the first
        // checkpoint, which would strand a consumer file.
        let state = context.state_dir().path();
        let state = state.canonicalize().unwrap_or_else(|_| state.to_owned());
        let id = format!(
            "blobflow-{}-{:016x}",
            context.node(),
            xxh3_64(state.as_os_str().as_encoded_bytes())
        );
        Self { settings: settings.clone(), id, written: None }
    }

    pub async fn move_to(&mut self, position: &Position) {
        let next = position
            .next_snapshot(self.settings.follow.is_some())
            .filter(|_| self.settings.holds_back_expiry);
        if self.written.is_some_and(|(last, at)| last == next && at.elapsed() < RENEW_AFTER) {
            return;
        }
        self.written = Some((next, Instant::now()));
        // A reader may lack the right to write.
        if let Err(error) = self.settings.table.set_consumer(&self.id, next).await
            && next.is_some()
        {
            tracing::warn!(%error, "expiry will not wait for this job");
        }
    }
}
