//! Nexmark's queries.

use blobflow::prelude::*;

use crate::TASKS;
use crate::events::Event;
use crate::rows::{AuctionPrice, LocalItem, Offer, Seller};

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

// The queries on event time go here, with watermarks 4 s behind. `main.rs` names each.
//
// pub fn q5(events: Stream<Event>) -> Stream<HotItem>
// pub fn q7(events: Stream<Event>) -> Stream<Offer>
// pub fn q8(events: Stream<Event>) -> Stream<NewSeller>
// pub fn q11(events: Stream<Event>) -> Stream<Session>
