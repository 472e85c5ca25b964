//! blobflow's side of the Nexmark race. `benches/nexmark.py` runs it against `flink/`.
//!
//! [`files`] writes and reads the [`events`], the [`queries`] turn them into [`rows`], and a
//! [`Tally`] counts those.

pub mod events;
pub mod files;
pub mod queries;
pub mod rows;
pub mod tally;

use std::sync::Arc;

use blobflow::runtime::{BoxError, Stream};

use crate::events::Event;
use crate::tally::Tally;

/// How many tasks run each stage, on both sides.
pub const TASKS: usize = 2;

/// The process's peak memory. A run can be too short for the driver to sample its memory.
pub fn peak_kib() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    status.split_once("VmHWM:")?.1.split_whitespace().next()?.parse().ok()
}

/// Sends the rows of the query with this name to `tally`.
pub fn connect(query: &str, events: Stream<Event>, tally: &Arc<Tally>) -> Result<(), BoxError> {
    match query {
        "read" => tally.take(events),
        "q0" => tally.take(queries::q0(events)),
        "q1" => tally.take(queries::q1(events)),
        "q2" => tally.take(queries::q2(events)),
        "q3" => tally.take(queries::q3(events)),
        "q5" => tally.take(queries::q5(events)),
        "q7" => tally.take(queries::q7(events)),
        "q8" => tally.take(queries::q8(events)),
        "q11" => tally.take(queries::q11(events)),
        _ => return Err(format!("there is no query `{query}`").into()),
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use blobflow::runtime::Job;

    use super::*;

    /// What `benches/run nexmark --only flink --events 200000` reports.
    const FLINKS_ROWS_AND_DIGESTS: [(&str, u64, u64); 8] = [
        ("q0", 184_000, 0x51da_17cd_eaf6_e63e),
        ("q1", 184_000, 0xd1a5_c742_7e78_cd6f),
        ("q2", 1_496, 0x42eb_e7be_6c97_e584),
        ("q3", 1_158, 0x22b6_a393_66df_7a61),
        ("q5", 15, 0x2958_d8ba_009d_2b8b),
        ("q7", 3, 0xbde2_2408_51e3_acd2),
        ("q8", 1_750, 0xdc39_bdbf_a4b5_08b4),
        ("q11", 3_925, 0xb636_4ec2_2c84_4f91),
    ];

    #[tokio::test]
    async fn each_query_gives_flinks_rows() {
        let folder = tempfile::tempdir().unwrap();
        files::generate(folder.path(), 200_000).unwrap();
        for (query, rows, digest) in FLINKS_ROWS_AND_DIGESTS {
            let (job, tally) = (Job::builder(folder.path().join(query)).build(), Tally::new(true));
            connect(query, files::read(&job, folder.path()), &tally).unwrap();
            job.start().await.unwrap().wait().await.unwrap();
            assert_eq!((tally.rows(), tally.digest()), (rows, Some(digest)), "{query}");
        }
    }
}
