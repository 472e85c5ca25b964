//! Jobs that a release began, resumed by this build in another folder.
//!
//! Each case has a `write`, which interrupts a job, and a `resume`, which checks how it ends.
//! `tests/fixtures/README.md` says what each one holds.

mod choosing;
mod download;
mod export;
mod export_draft;
mod finished;
#[cfg(feature = "image")]
mod images;
mod ingest;
#[cfg(feature = "kafka")]
mod kafka;
mod keyed_upkeep;
mod lists;
mod lookup;
mod moved;
mod operators;
mod origin;
mod pause;
mod primary_key;
mod retry;
mod shared_state;
mod site;
mod table_source;
mod timers;
mod upkeep;
mod versioned;

use site::Site;

/// A module for each case. It has a test for each release, which resumes that release's archive,
/// and one that resumes what this build writes.
macro_rules! resume {
    ($releases:tt: $($(#[$feature:meta])* $case:ident),*) => {
        $($(#[$feature])* resume!($case, $releases);)*
    };
    ($case:ident, [$($test:ident = $release:literal),*]) => {
        pub mod $case {
            use crate::released::stored::{Site, $case as case};

            $(#[tokio::test(flavor = "multi_thread")]
            async fn $test() {
                let resumed = Site::temporary().await;
                crate::released::unpack($release, stringify!($case), &resumed.folder);
                case::resume(&resumed).await;
            })*

            #[tokio::test(flavor = "multi_thread")]
            async fn by_this_build() {
                let begun = Site::for_fixture(stringify!($case)).await;
                case::write(&begun).await;
                let resumed = Site::temporary().await;
                begun.copy_to(&resumed);
                case::resume(&resumed).await;
            }
        }
    };
}

mod resumes {
    resume!([by_0_1_0 = "0.1.0", by_0cc9945 = "0cc9945"]:
        export, ingest, lists, lookup, operators, primary_key, retry, shared_state, table_source
    );
    resume!([by_0cc9945 = "0cc9945"]:
        choosing, download, export_draft, finished, keyed_upkeep, moved, timers, upkeep, versioned,
        #[cfg(feature = "image")] images,
        #[cfg(feature = "kafka")] kafka
    );
}
