/** One event. The source reuses it, and {@code tag} says which of its three parts is current. */
public final class Event {
    static final byte PERSON = 0, AUCTION = 1, BID = 2;

    public byte tag;
    public Person person = new Person();
    public Auction auction = new Auction();
    public Bid bid = new Bid();

    public static final class Person {
        public long id, time;
        public String name, email, creditCard, city, state, extra;
    }

    public static final class Auction {
        public long id, initialBid, reserve, time, expires, seller, category;
        public String item, description, extra;
    }

    public static final class Bid {
        public long auction, bidder, price, time;
        public String channel, url, extra;
    }

    long time() {
        return tag == BID ? bid.time : tag == AUCTION ? auction.time : person.time;
    }

    long digest() {
        Person p = person;
        Auction a = auction;
        Bid b = bid;
        return switch (tag) {
            case PERSON -> Tally.digest(
                    p.id, p.time, p.name, p.email, p.creditCard, p.city, p.state, p.extra);
            case AUCTION -> Tally.digest(
                    a.id, a.initialBid, a.reserve, a.time, a.expires, a.seller, a.category,
                    a.item, a.description, a.extra);
            default -> Tally.digest(
                    b.auction, b.bidder, b.price, b.time, b.channel, b.url, b.extra);
        };
    }
}
