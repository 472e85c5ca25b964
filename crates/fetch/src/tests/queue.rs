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
