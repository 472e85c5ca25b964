//! Memory, spill files, and their faults.

use std::task::Poll;

use super::*;

#[tokio::test]
async fn a_body_spills_just_above_the_threshold() {
    let (origin, rig) = (Origin::start().unwrap(), Rig::new(quick()));
    for size in [0, 1, THRESHOLD, THRESHOLD + 1, 3 << 20] {
        let url = origin.url(Behaviour::Ok, size, "a");
        match rig.staged(&url).await.content() {
            Content::Memory(_) => assert!(size <= THRESHOLD),
            Content::Spilled { path, .. } => {
                assert!(size > THRESHOLD && path.starts_with(rig.context.spill_dir()));
                assert_eq!(std::fs::read(path).unwrap()[..4], 1_481_511_375_i32.to_le_bytes());
            }
        }
        assert_body(rig.get(&url).await, &Origin::body("a", size));
        rig.assert_clean();
    }
}

#[tokio::test]
async fn a_spent_budget_makes_small_bodies_spill_and_not_wait() {
    let (origin, rig) = (Origin::start().unwrap(), Rig::new(quick().memory(10_000)));
    let (url, mut held) = (origin.url(Behaviour::Ok, 3000, "a"), Vec::new());
    for _ in 0..10 {
        held.push(rig.staged(&url).await);
    }
    assert_eq!((rig.fetcher.0.budget.used(), rig.spill_files()), (9000, 7));
    held.clear();
    rig.assert_clean();
    assert!(matches!(rig.staged(&url).await.content(), Content::Memory(_)));
}

#[tokio::test]
async fn a_connection_is_charged_while_its_body_trickles_in() {
    let (origin, url) = scripted(|x| {
        x.promise(200, 2000, &[]).and(x.send(&[0; 1000]))?;
        x.stall();
        x.send(&[0; 1000])
    });
    let rig = Rig::new(quick());
    let (budget, mut staging) = (&rig.fetcher.0.budget, Box::pin(rig.staged(&url)));
    let half_way = std::future::poll_fn(|context| {
        assert!(staging.poll_unpin(context).is_pending());
        if budget.used() > 0 { Poll::Ready(budget.used()) } else { Poll::Pending }
    });
    assert!(half_way.await > 48 << 10);
    origin.release();
    let _staged = staging.await;
    assert_eq!(budget.used(), 2000);
}

#[tokio::test]
async fn tiny_chunks_are_packed_and_do_not_keep_read_buffers() {
    let (_origin, url) = scripted(|x| {
        x.head(200, &["Transfer-Encoding: chunked"])?;
        x.send((("1\r\nx\r\n").repeat(5000) + "0\r\n\r\n").as_bytes())
    });
    let rig = Rig::new(quick());
    let staged = rig.staged(&url).await;
    let Content::Memory([only]) = staged.content() else { panic!("not one piece") };
    assert!(only.is_unique() && *only == [b'x'; 5000][..]);
}

#[tokio::test]
async fn every_staging_fault_is_fatal_under_both_policies() {
    let origin = Origin::start().unwrap();
    for (verb, kind) in [
        ("create", Behaviour::Ok),
        ("write", Behaviour::Ok),
        ("close", Behaviour::Ok),
        ("read", Behaviour::CutOnce),
        ("delete", Behaviour::CutAlways),
    ] {
        let rig = Rig::new(quick());
        rig.faults.fail_nth(&format!("stage.{verb}"), 1);
        let small = rig.get(&origin.url(Behaviour::CutOnce, 900, verb)).await;
        assert_body(small, &Origin::body(verb, 900));
        let fetched = rig.get(&origin.url(kind, 400_000, verb)).await;
        assert_local(fetched, &format!("cannot {verb} the spill file"));
        assert_eq!((rig.count("fatal"), rig.count("null_failure")), (1, 0));
        rig.assert_clean();
    }
}

#[tokio::test]
async fn a_spill_directory_that_is_gone_is_a_local_fault_and_not_a_missing_object() {
    let (origin, rig) = (Origin::start().unwrap(), Rig::new(quick()));
    std::fs::remove_dir_all(rig.context.spill_dir()).unwrap();
    assert_local(
        rig.get(&origin.url(Behaviour::Ok, 400_000, "a")).await,
        "`JobBuilder::spill_root`",
    );
}

#[tokio::test]
async fn release_reports_a_failed_delete_and_allows_adoption() {
    let (origin, rig) = (Origin::start().unwrap(), Rig::new(quick()));
    let url = origin.url(Behaviour::Ok, 400_000, "a");
    rig.faults.fail_nth("stage.delete", 1);
    assert!(rig.staged(&url).await.release().is_err());

    let (staged, adopted) = (rig.staged(&url).await, rig.context.spill_dir().join("adopted"));
    let Content::Spilled { path, .. } = staged.content() else { panic!("not spilled") };
    std::fs::rename(path, &adopted).unwrap();
    staged.release().unwrap();
    assert!(adopted.exists());
    rig.assert_clean();
}

#[tokio::test]
async fn a_spill_waits_for_a_descriptor() {
    let (origin, rig) = (Origin::start().unwrap(), Rig::new(quick()));
    let visits = AtomicU64::new(0);
    rig.faults.on("stage.create", move || match visits.fetch_add(1, SeqCst) {
        0..3 => Err(rustix::io::Errno::MFILE.into()),
        _ => Ok(()),
    });
    let fetched = rig.get(&origin.url(Behaviour::Ok, 400_000, "a")).await;
    assert_body(fetched, &Origin::body("a", 400_000));
}

#[tokio::test]
#[ignore = "writes 2 GiB to the temporary directory"]
async fn an_object_past_two_gibibytes_is_staged_exactly() {
    const SIZE: u64 = (2 << 30) + 1;
    let (origin, rig) = (Origin::start().unwrap(), Rig::new(quick()));
    let staged = rig.staged(&origin.url(Behaviour::CutStrongEtag, SIZE, "a")).await;
    let mut crc = crc32fast::Hasher::new();
    for start in (0..SIZE).step_by(1 << 20) {
        crc.update(&Origin::body_range("a", start..SIZE.min(start + (1 << 20))));
    }
    let Content::Spilled { crc: staged_crc, .. } = staged.content() else { panic!("not spilled") };
    assert_eq!((staged.len(), staged_crc), (SIZE, crc.finalize()));
}
