//! Jobs that a release began, resumed by this build in another folder.
//!
//! Each case has a `write`, which interrupts a job, and a `resume`, which checks how it ends.
//! `tests/fixtures/README.md` says what each one holds.

mod export;
mod ingest;
mod lists;
mod lookup;
mod operators;
mod origin;
mod pause;
mod primary_key;
mod retry;
mod shared_state;
mod site;
mod table_source;

/// One test for each case, which resumes it from `$release`'s archive or, given `None`, from what
/// this build writes.
macro_rules! resume {
    ($name:ident, $release:expr, [$($case:ident),*]) => {
        mod $name {
            use super::site::Site;
            $(
                #[tokio::test(flavor = "multi_thread")]
                async fn $case() {
                    let (case, resumed) = (stringify!($case), Site::temporary().await);
                    match $release {
                        Some(release) => super::super::unpack(release, case, &resumed.folder),
                        None => {
                            let begun = Site::for_fixture(case).await;
                            super::$case::write(&begun).await;
                            begun.copy_to(&resumed);
                        }
                    }
                    super::$case::resume(&resumed).await;
                }
            )*
        }
    };
}

resume!(
    by_0_1_0,
    Some("0.1.0"),
    [export, ingest, lists, lookup, operators, primary_key, retry, shared_state, table_source]
);

resume!(
    by_this_build,
    None,
    [export, ingest, lists, lookup, operators, primary_key, retry, shared_state, table_source]
);
