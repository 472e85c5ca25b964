//! Nexmark's queries.

use std::time::Duration;

use blobflow::prelude::*;
use blobflow::timers::Window;

use crate::TASKS;
use crate::events::Event;
use crate::rows::{AuctionPrice, HotItem, LocalItem, NewSeller, Offer, Seller, Session};

const DISORDER: Duration = Duration::from_secs(4);
const WINDOW: Duration = Duration::from_secs(10);
const SLIDE: Duration = Duration::from_secs(2);

/// Pass through: every bid.
pub fn q0(events: Stream<Event>) -> Stream<Offer> {
    events.flat_map(|event| event.bid().map(Offer::from))
}

/// Currency conversion: every bid at 0.908 euros to the dollar, in thousandths to stay exact.
pub fn q1(events: Stream<Event>) -> Stream<Offer> {
    events.flat_map(|event| event.bid().map(|bid| Offer { price: bid.price * 908, ..bid.into() }))
}

/// Selection: the bids in a few auctions.
pub fn q2(events: Stream<Event>) -> Stream<AuctionPrice> {
    events.flat_map(|event| {
        let bid = event.bid().filter(|bid| bid.auction % 123 == 0)?;
        Some(AuctionPrice { auction: bid.auction, price: bid.price })
    })
}

/// Local item suggestion: who sells in category 10 in Oregon, Idaho or California?
pub fn q3(events: Stream<Event>) -> Stream<LocalItem> {
    enum Side {
        Seller(Seller),
        Auction(u64),
    }
    events
        .flat_map(|event| match event {
            Event::Person(it) if matches!(&*it.state, "or" | "id" | "ca") => {
                Some((it.id, Side::Seller(it.into())))
            }
            Event::Auction(it) if it.category == 10 => Some((it.seller, Side::Auction(it.id))),
            _ => None,
        })
        .key_by(TASKS, |(person, _)| *person)
        .process("join", |state: &mut Option<(Option<Seller>, Vec<u64>)>, (_, side)| {
            // An auction can arrive before its seller, and then waits.
            let (seller, waiting) = state.get_or_insert_default();
            match side {
                Side::Seller(person) => *seller = Some(person),
                Side::Auction(id) => waiting.push(id),
            }
            let Some(seller) = seller else { return Vec::new() };
            let item = |auction| LocalItem { seller: seller.clone(), auction };
            std::mem::take(waiting).into_iter().map(item).collect()
        })
}

/// Hot items: every 2 seconds, the auctions with the most bids in the last 10.
pub fn q5(events: Stream<Event>) -> Stream<HotItem> {
    in_time(events)
        .flat_map(|event| event.bid().map(|bid| (bid.auction, bid.time)))
        .key_by(TASKS, |(auction, _)| *auction)
        .event_time(|(_, time)| *time)
        .sliding_window("count", WINDOW, SLIDE, |bids, _| *bids += 1, |bids, more| *bids += more)
        .key_by(TASKS, |count| count.end)
        .event_time(Window::time)
        .tumbling_window("most", SLIDE, |most, count| {
            keep_highest(most, HotItem { auction: count.key, bids: count.value }, |it| it.bids);
        })
        .flat_map(|most| most.value)
}

/// Highest bid: the bids with the highest price in each 10 seconds.
pub fn q7(events: Stream<Event>) -> Stream<Offer> {
    let keep = |highest: &mut Vec<Offer>, offer| keep_highest(highest, offer, |it| it.price);
    // One key for all bids would leave the work to one task.
    in_time(events)
        .flat_map(|event| event.bid().map(Offer::from))
        .key_by(TASKS, |offer| offer.price % 64)
        .event_time(|offer| offer.time)
        .tumbling_window("some", WINDOW, keep)
        .key_by(1, |_| ())
        .event_time(Window::time)
        .tumbling_window("all", WINDOW, move |highest, some| {
            some.value.into_iter().for_each(|offer| keep(highest, offer));
        })
        .flat_map(|all| all.value)
}

/// New users: who opened an auction in the 10 seconds in which they signed up?
pub fn q8(events: Stream<Event>) -> Stream<NewSeller> {
    in_time(events)
        .flat_map(|event| match event {
            Event::Person(person) => Some((person.id, person.time, Some(person.name))),
            Event::Auction(auction) => Some((auction.seller, auction.time, None)),
            Event::Bid(_) => None,
        })
        .key_by(TASKS, |(person, ..)| *person)
        .event_time(|(_, time, _)| *time)
        .tumbling_window("both", WINDOW, |(name, sells): &mut (Option<String>, bool), event| {
            match event.2 {
                Some(new_name) => *name = Some(new_name),
                None => *sells = true,
            }
        })
        .flat_map(|window| {
            let (window_start, (name, sells)) = (window.start_millis() as u64, window.value);
            Some(NewSeller { id: window.key, name: name.filter(|_| sells)?, window_start })
        })
}

/// User sessions: how many bids did each bidder make with no pause of over 10 seconds?
pub fn q11(events: Stream<Event>) -> Stream<Session> {
    in_time(events)
        .flat_map(|event| event.bid().map(|bid| (bid.bidder, bid.time)))
        .key_by(TASKS, |(bidder, _)| *bidder)
        .event_time(|(_, time)| *time)
        .session_window("count", WINDOW, |bids, _| *bids += 1, |bids, more| *bids += more)
        .map(|it| {
            let (start, end) = (it.start_millis() as u64, it.end_millis() as u64);
            Session { bidder: it.key, bids: it.value, start, end }
        })
}

fn in_time(events: Stream<Event>) -> Stream<Event> {
    events.watermarks("time", Watermarks::new(Event::time, DISORDER))
}

/// Keeps the items that tie for the highest score.
fn keep_highest<T>(highest: &mut Vec<T>, item: T, score: impl Fn(&T) -> u64) {
    highest.retain(|it| score(it) >= score(&item));
    if highest.first().is_none_or(|it| score(it) == score(&item)) {
        highest.push(item);
    }
}
