//! What happens on Nexmark's auction site. Times are Unix milliseconds, and prices are cents.

#![expect(missing_docs, reason = "the fields are Nexmark's")]

use serde::{Deserialize, Serialize};

/// Of every 50 events, 1 is a person, 3 are auctions and 46 are bids.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub enum Event {
    Person(Person),
    Auction(Auction),
    Bid(Bid),
}

impl Event {
    /// When it happened.
    pub fn time(&self) -> u64 {
        match self {
            Self::Person(person) => person.time,
            Self::Auction(auction) => auction.time,
            Self::Bid(bid) => bid.time,
        }
    }

    /// The person, if it is one.
    pub fn person(self) -> Option<Person> {
        if let Self::Person(person) = self { Some(person) } else { None }
    }

    /// The auction, if it is one.
    pub fn auction(self) -> Option<Auction> {
        if let Self::Auction(auction) = self { Some(auction) } else { None }
    }

    /// The bid, if it is one.
    pub fn bid(self) -> Option<Bid> {
        if let Self::Bid(bid) = self { Some(bid) } else { None }
    }
}

/// Someone has signed up.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Person {
    pub id: u64,
    pub time: u64,
    pub name: String,
    pub email: String,
    pub credit_card: String,
    pub city: String,
    pub state: String,
    pub extra: String,
}

/// A person has put an item up for sale.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Auction {
    pub id: u64,
    pub initial_bid: u64,
    pub reserve: u64,
    pub time: u64,
    pub expires: u64,
    pub seller: u64,
    pub category: u64,
    pub item: String,
    pub description: String,
    pub extra: String,
}

/// A person has offered a price in an auction.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Bid {
    pub auction: u64,
    pub bidder: u64,
    pub price: u64,
    pub time: u64,
    pub channel: String,
    pub url: String,
    pub extra: String,
}
