//! Whole rows, through the queue.

use blobflow_blob::BlobValue;
use tokio::sync::mpsc;

use super::*;

/// Fetches `urls` through a queue with room for 20, until `wanted` rows are delivered or it fails.
async fn deliver(rig: &Rig, urls: Vec<String>, wanted: usize) -> Vec<usize> {
    let (sender, mut events) = mpsc::unbounded_channel();
    let settings = QueueSettings::with_room_for(20);
    let mut queue =
        RowQueue::new(rig.session.clone(), settings, move |event| drop(sender.send(event)))
            .unwrap();
    let row = |(ticket, url)| {
        let values = vec![BlobValue::Scalar(Element::new(Location::Url(url), None))];
        Row { ticket, values, key: None }
    };
    queue.push(&(), urls.into_iter().enumerate().map(row));
    let mut delivered = Vec::new();
    while delivered.len() < wanted {
        queue.start_rows(true);
        let event = rig.context.token().run_until_cancelled(events.recv());
        match tokio::time::timeout(Duration::from_secs(40), event)
            .await
            .expect("the queue is stuck")
        {
            Some(Some(Event::Fetched(row))) => {
                delivered.push(row.ticket);
                queue.finish(1);
            }
            Some(Some(_)) => {}
            _ => break,
        }
    }
    delivered
}

#[tokio::test]
async fn a_healthy_host_is_reached_behind_more_throttled_rows_than_the_queue_holds() {
    let (_throttled, url) = scripted(|x| x.reply(429, b"", &["Retry-After: 55"]));
    let (healthy, rig) = (Origin::start().unwrap(), Rig::new(quick().host_concurrency(4)));
    let urls = [vec![url; 80], vec![healthy.url(Behaviour::Ok, 9, "a")]].concat();
    assert_eq!(deliver(&rig, urls, 1).await, [80]);
}

#[tokio::test]
async fn a_small_list_that_ends_in_failures_is_null_only_if_the_network_works() {
    let ((_socket, closed), origin) = (closed_port(), Origin::start().unwrap());
    let dead = vec![format!("http://{closed}/"); 100];

    let rig = Rig::new(quick());
    assert_body(rig.get(&origin.url(Behaviour::Ok, 0, "a")).await, b"");
    assert_eq!(deliver(&rig, dead.clone(), 100).await.len(), 100);

    let rig = Rig::new(quick());
    assert!(deliver(&rig, dead, 100).await.len() < 50);
    assert!(rig.count("fatal") > 0);
}

fn named(origin: &Origin, name: &str, count: usize) -> Vec<String> {
    let url = origin.url(Behaviour::Ok, 0, "a");
    (0..count).map(|n| url.replace("127.0.0.1", &name.replace('#', &n.to_string()))).collect()
}

/// How many rows became NULL, and whether the job failed.
async fn nulls_and_failure(builder: FetcherBuilder, urls: Vec<String>) -> (u64, bool) {
    let rig = Rig::new(builder);
    deliver(&rig, urls.clone(), urls.len()).await;
    (rig.count("null_failure"), rig.count("fatal") > 0)
}

#[tokio::test]
async fn a_name_server_that_is_down_fails_the_smallest_list_and_broken_names_do_not() {
    let (origin, dns) = (Origin::start().unwrap(), names::NameServer::start().await);
    let builder = || quick().dns_server(dns.address);
    assert_eq!(
        nulls_and_failure(builder(), named(&origin, "broken.h#.test", 30)).await,
        (30, false)
    );

    dns.is_down.store(true, SeqCst);
    let beside_addresses =
        |count| [named(&origin, "127.0.0.1", 30), named(&origin, "h#.test", count)].concat();
    for urls in [named(&origin, "a.test", 1), named(&origin, "a.test", 40), beside_addresses(12)] {
        assert_eq!(nulls_and_failure(builder(), urls).await, (0, true));
    }
    assert_eq!(nulls_and_failure(builder(), beside_addresses(2)).await, (2, false));
    let patient = builder().max_failure_ratio(1.0);
    assert_eq!(nulls_and_failure(patient, named(&origin, "h#.test", 40)).await, (40, false));

    let direct = Rig::new(builder()).direct(&named(&origin, "a.test", 1)[0]).await.0;
    assert!(matches!(assert_fatal(direct), FetchError::ResolverDown { .. }));
}

#[tokio::test]
async fn rows_outlast_a_name_server_that_comes_back() {
    let (origin, dns) = (Origin::start().unwrap(), names::NameServer::start().await);
    dns.is_down.store(true, SeqCst);
    let rig = Rig::new(quick().dns_server(dns.address));
    let urls = [named(&origin, "a.test", 15), vec![origin.url(Behaviour::Held, 9, "a")]].concat();
    let repair = async {
        until(|| rig.count("held") == 15).await;
        dns.is_down.store(false, SeqCst);
        until(|| rig.count("total") == 15).await;
        origin.release();
    };
    tokio::join!(deliver(&rig, urls, 16), repair);
    assert_eq!(rig.count("success"), 16);
}

#[tokio::test]
async fn many_values_of_which_none_is_a_url_fail_and_a_few_are_null() {
    let (origin, words) = (Origin::start().unwrap(), |count| vec!["a cat".to_owned(); count]);
    assert_eq!(nulls_and_failure(quick(), words(30)).await, (0, true));
    assert_eq!(nulls_and_failure(quick(), words(9)).await, (9, false));
    let one_url_last = [words(30), named(&origin, "127.0.0.1", 1)].concat();
    assert_eq!(nulls_and_failure(quick(), one_url_last).await, (30, false));
    assert_eq!(nulls_and_failure(quick().max_failure_ratio(1.0), words(30)).await, (30, false));
}
