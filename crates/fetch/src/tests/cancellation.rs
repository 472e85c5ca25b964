//! A token that fires ends a fetch as cancelled, wherever the fetch is.

use super::*;

/// Fires the token once `event` has come, under both NULL policies.
async fn cancel_at(rig: &Rig, url: &str, event: impl Future<Output = ()>) {
    let cancel = event.map(|()| rig.context.token().cancel());
    let (fetched, ()) = tokio::join!(rig.get(url), cancel);
    assert!(matches!(fetched, Err(TaskError::Cancelled)), "{}", summary(&fetched));
    assert_eq!(rig.count("total"), 0);
    until(|| rig.spill_files() == 0).await;
    rig.assert_clean();
}

#[tokio::test]
async fn while_connecting() {
    let mute = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("https://{}/", mute.local_addr().unwrap());
    let mut accepted = None;
    let accept = async { accepted = Some(mute.accept().await) };
    cancel_at(&Rig::new(quick().insecure(true)), &url, accept).await;
}

#[tokio::test]
async fn while_waiting_for_the_head() {
    let origin = Origin::start().unwrap();
    let url = origin.url(Behaviour::StallHeaders, 9, "a");
    cancel_at(&Rig::new(quick()), &url, origin.stalled()).await;
}

#[tokio::test]
async fn in_mid_body_in_memory_and_spilled() {
    let (origin, rig) = (Origin::start().unwrap(), Rig::new(quick()));
    let url = origin.url(Behaviour::Held, SIZES[0], "a");
    cancel_at(&rig, &url, until(|| rig.fetcher.0.budget.used() > 0)).await;
    let (url, rig) = (origin.url(Behaviour::Held, SIZES[1], "a"), Rig::new(quick()));
    cancel_at(&rig, &url, until(|| rig.spill_files() > 0)).await;
}

#[tokio::test]
async fn in_backoff() {
    let (origin, rig) =
        (Origin::start().unwrap(), Rig::new(quick().backoff(Duration::from_secs(300))));
    cancel_at(&rig, &origin.url(Behaviour::Down, 9, "a"), until(|| rig.count("retries") > 0)).await;
    assert_eq!(origin.requests(), 1);
}

#[tokio::test]
async fn in_a_spill_even_if_the_spill_then_fails() {
    let (origin, rig) = (Origin::start().unwrap(), Rig::new(quick()));
    let token = rig.context.token().clone();
    rig.faults.on("stage.write", move || {
        token.cancel();
        Err(io::Error::other("disk gone"))
    });
    let url = origin.url(Behaviour::Ok, SIZES[1], "a");
    cancel_at(&rig, &url, rig.context.token().cancelled()).await;
}

#[tokio::test]
async fn while_waiting_for_a_slot() {
    let rig = Rig::new(quick().concurrency(1));
    let _only_slot = rig.admit("a").await;
    cancel_at(&rig, "b", async {}).await;
}

#[tokio::test]
async fn a_dropped_fetch_frees_its_slot_memory_and_file() {
    let (origin, rig) = (Origin::start().unwrap(), Rig::new(quick().concurrency(1)));
    let url = origin.url(Behaviour::Held, SIZES[1], "a");
    tokio::select! {
        fetched = rig.get(&url) => panic!("{}", summary(&fetched)),
        () = until(|| rig.spill_files() > 0) => {}
    }
    until(|| rig.spill_files() == 0).await;
    rig.assert_clean();
    assert_body(rig.get(&origin.url(Behaviour::Ok, 0, "a")).await, b"");
}

#[test]
fn an_ending_task_deletes_its_spill_files_off_the_event_loop() {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.max_blocking_threads(1).enable_all().build().unwrap().block_on(async {
        let (origin, rig) = (Origin::start().unwrap(), Rig::new(quick()));
        let staged = rig.staged(&origin.url(Behaviour::Ok, SIZES[1], "a")).await;
        let (only_thread, freed) = std::sync::mpsc::channel::<()>();
        tokio::task::spawn_blocking(move || freed.recv());
        rig.context.token().cancel();
        drop(staged);
        assert_eq!(rig.spill_files(), 1);
        drop(only_thread);
        until(|| rig.spill_files() == 0).await;
    });
}
