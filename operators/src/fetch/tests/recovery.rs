//! Retries, cut bodies, encodings and limits.

use futures::future::join_all;

use super::*;

#[tokio::test]
async fn every_behaviour_ends_whole_or_null() {
    let (origin, rig) = (Origin::start().unwrap(), Rig::new(quick()));
    origin.release();
    let kinds = Behaviour::ALL.iter().filter(|kind| **kind != Behaviour::Drip);
    let cases = kinds.flat_map(|&kind| SIZES.map(|size| (kind, size)));
    let (origin, rig) = (&origin, &rig);
    join_all(cases.map(|(kind, size)| async move {
        let fetched = rig.get(&origin.url(kind, size, "a")).await;
        let right = match (&fetched, kind.expected()) {
            (Ok(Outcome::Body(bytes)), Expected::Whole | Expected::WholeOrFailed) => {
                *bytes == Origin::body("a", size)
            }
            (Ok(Outcome::Null(error)), Expected::Missing) => error.is_missing(),
            (Ok(Outcome::Null(error)), Expected::Failed | Expected::WholeOrFailed) => {
                !error.is_missing()
            }
            _ => false,
        };
        assert!(right, "{kind:?} of {size}: {}", summary(&fetched));
    }))
    .await;
    rig.assert_clean();
}
