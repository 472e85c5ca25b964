//! The rows that the queries give. Each digests its fields in the same order as on Flink's side.

#![expect(missing_docs, reason = "the fields are Nexmark's")]

use serde::{Deserialize, Serialize};

use crate::events::{Auction, Bid, Event, Person};
use crate::tally::{Digest, Row};

/// Queries 0, 1 and 7: a bid without its channel and URL.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Offer {
    pub auction: u64,
    pub bidder: u64,
    pub price: u64,
    pub time: u64,
    pub extra: String,
}

impl From<Bid> for Offer {
    fn from(Bid { auction, bidder, price, time, extra, .. }: Bid) -> Self {
        Self { auction, bidder, price, time, extra }
    }
}

/// Query 2.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct AuctionPrice {
    pub auction: u64,
    pub price: u64,
}

/// Who sells in query 3.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Seller {
    pub name: String,
    pub city: String,
    pub state: String,
}

impl From<Person> for Seller {
    fn from(Person { name, city, state, .. }: Person) -> Self {
        Self { name, city, state }
    }
}

/// Query 3.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct LocalItem {
    pub seller: Seller,
    pub auction: u64,
}

/// Query 5: an auction with the most bids in a window.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct HotItem {
    pub auction: u64,
    pub bids: u64,
}

/// Query 8: a person who opened an auction in the window in which they signed up.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct NewSeller {
    pub id: u64,
    pub name: String,
    pub window_start: u64,
}

/// Query 11. It starts at its first bid, and ends one gap after its last.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Session {
    pub bidder: u64,
    pub bids: u64,
    pub start: u64,
    pub end: u64,
}

macro_rules! digests {
    ($($row:ty: $($field:ident),+;)+) => {$(
        impl Row for $row {
            fn add_to(&self, digest: &mut Digest) {
                $(self.$field.add_to(digest);)+
            }
        }
    )+};
}

digests! {
    Person: id, time, name, email, credit_card, city, state, extra;
    Auction: id, initial_bid, reserve, time, expires, seller, category, item, description, extra;
    Bid: auction, bidder, price, time, channel, url, extra;
    Offer: auction, bidder, price, time, extra;
    AuctionPrice: auction, price;
    Seller: name, city, state;
    LocalItem: seller, auction;
    HotItem: auction, bids;
    NewSeller: id, name, window_start;
    Session: bidder, bids, start, end;
}

impl Row for Event {
    fn add_to(&self, digest: &mut Digest) {
        match self {
            Self::Person(person) => person.add_to(digest),
            Self::Auction(auction) => auction.add_to(digest),
            Self::Bid(bid) => bid.add_to(digest),
        }
    }
}
