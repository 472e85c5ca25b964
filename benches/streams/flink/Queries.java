import static java.nio.charset.StandardCharsets.UTF_8;
import static org.apache.flink.api.common.typeinfo.Types.*;

import java.time.Duration;
import java.util.*;
import org.apache.flink.api.common.functions.AggregateFunction;
import org.apache.flink.api.common.functions.FlatMapFunction;
import org.apache.flink.api.common.functions.OpenContext;
import org.apache.flink.api.common.state.*;
import org.apache.flink.api.common.typeinfo.TypeInformation;
import org.apache.flink.api.java.tuple.*;
import org.apache.flink.streaming.api.datastream.DataStream;
import org.apache.flink.streaming.api.functions.KeyedProcessFunction;
import org.apache.flink.streaming.api.functions.windowing.AllWindowFunction;
import org.apache.flink.streaming.api.functions.windowing.WindowFunction;
import org.apache.flink.streaming.api.windowing.assigners.*;
import org.apache.flink.streaming.api.windowing.windows.TimeWindow;
import org.apache.flink.util.Collector;

/** Nexmark's queries on the DataStream API. Tuples cross shuffles: they need no reflection. */
public final class Queries {
    private static final Duration WINDOW = Duration.ofSeconds(10), SLIDE = Duration.ofSeconds(2);
    private static final TypeInformation<Tuple2<Long, Long>> PAIR = TUPLE(LONG, LONG);

    /** A bid without its channel and URL. */
    public static final class Offer {
        public long auction, bidder, price, time;
        public String extra;

        long digest() {
            return Tally.digest(auction, bidder, price, time, extra);
        }
    }

    static void q0(DataStream<Event> events) {
        Tally.take(events.flatMap(new Offers(1)), Offer::digest);
    }

    /** Prices are in thousandths, which is exact and quicker than a decimal type. */
    static void q1(DataStream<Event> events) {
        Tally.take(events.flatMap(new Offers(908)), Offer::digest);
    }

    static void q2(DataStream<Event> events) {
        FlatMapFunction<Event, Tuple2<Long, Long>> select = (event, out) -> {
            if (event.tag == Event.BID && event.bid.auction % 123 == 0) {
                out.collect(Tuple2.of(event.bid.auction, event.bid.price));
            }
        };
        take(events.flatMap(select, PAIR));
    }

    /** Both sides travel as (person, auction, name, city, state). An auction has no strings. */
    static void q3(DataStream<Event> events) {
        FlatMapFunction<Event, Tuple5<Long, Long, String, String, String>> sides = (event, out) -> {
            Event.Person it = event.person;
            if (event.tag == Event.AUCTION && event.auction.category == 10) {
                out.collect(Tuple5.of(event.auction.seller, event.auction.id, null, null, null));
            } else if (event.tag == Event.PERSON
                    && (it.state.equals("or") || it.state.equals("id") || it.state.equals("ca"))) {
                out.collect(Tuple5.of(it.id, 0L, it.name, it.city, it.state));
            }
        };
        take(events.flatMap(sides, TUPLE(LONG, LONG, STRING, STRING, STRING))
                .keyBy(it -> it.f0, LONG)
                .process(new LocalItems()));
    }

    /** It counts in panes of one slide, so that a bid updates one window instead of five. */
    static void q5(DataStream<Event> events) {
        FlatMapFunction<Event, Long> auctions = (event, out) -> {
            if (event.tag == Event.BID) {
                out.collect(event.bid.auction);
            }
        };
        WindowFunction<Long, Tuple2<Long, Long>, Long, TimeWindow> pane =
                (auction, window, count, out) -> out.collect(Tuple2.of(auction, only(count)));
        take(events.flatMap(auctions, LONG)
                .keyBy(it -> it, LONG)
                .window(TumblingEventTimeWindows.of(SLIDE))
                .aggregate(new Count(), pane, LONG_ARRAY, PAIR)
                .windowAll(SlidingEventTimeWindows.of(WINDOW, SLIDE))
                .aggregate(new HotItems(), new Each<>(), MAP(LONG, LONG), PAIR));
    }

    /** A few arbitrary keys spread the work, with far fewer windows than a key for each auction. */
    static void q7(DataStream<Event> events) {
        // Flink copies bytes at once, but a string one character at a time.
        FlatMapFunction<Event, Tuple5<Long, Long, Long, Long, byte[]>> offers = (event, out) -> {
            Event.Bid it = event.bid;
            if (event.tag == Event.BID) {
                byte[] extra = it.extra.getBytes(UTF_8);
                out.collect(Tuple5.of(it.auction, it.bidder, it.price, it.time, extra));
            }
        };
        TypeInformation<Tuple5<Long, Long, Long, Long, byte[]>> offer =
                TUPLE(LONG, LONG, LONG, LONG, PRIMITIVE_ARRAY(BYTE));
        take(events.flatMap(offers, offer)
                .keyBy(it -> (int) (it.f2 % 64), INT)
                .window(TumblingEventTimeWindows.of(WINDOW))
                .aggregate(new Highest<>(), new Each<>(), LIST(offer), offer)
                .windowAll(TumblingEventTimeWindows.of(WINDOW))
                .aggregate(new Highest<>(), new Each<>(), LIST(offer), offer));
    }

    /** Both sides travel as (person, name), with no name for an auction. */
    static void q8(DataStream<Event> events) {
        FlatMapFunction<Event, Tuple2<Long, String>> sides = (event, out) -> {
            if (event.tag == Event.PERSON) {
                out.collect(Tuple2.of(event.person.id, event.person.name));
            } else if (event.tag == Event.AUCTION) {
                out.collect(Tuple2.of(event.auction.seller, null));
            }
        };
        WindowFunction<Tuple2<String, Boolean>, Tuple3<Long, String, Long>, Long, TimeWindow> row =
                (id, window, found, out) -> {
                    Tuple2<String, Boolean> it = only(found);
                    if (it.f0 != null && it.f1) {
                        out.collect(Tuple3.of(id, it.f0, window.getStart()));
                    }
                };
        TypeInformation<Tuple2<String, Boolean>> found = TUPLE(STRING, BOOLEAN);
        take(events.flatMap(sides, TUPLE(LONG, STRING))
                .keyBy(it -> it.f0, LONG)
                .window(TumblingEventTimeWindows.of(WINDOW))
                .aggregate(new NameAndSells(), row, found, TUPLE(LONG, STRING, LONG)));
    }

    static void q11(DataStream<Event> events) {
        FlatMapFunction<Event, Long> bidders = (event, out) -> {
            if (event.tag == Event.BID) {
                out.collect(event.bid.bidder);
            }
        };
        WindowFunction<Long, Tuple4<Long, Long, Long, Long>, Long, TimeWindow> row =
                (bidder, window, count, out) -> out.collect(
                        Tuple4.of(bidder, only(count), window.getStart(), window.getEnd()));
        take(events.flatMap(bidders, LONG)
                .keyBy(it -> it, LONG)
                .window(EventTimeSessionWindows.withGap(WINDOW))
                .aggregate(new Count(), row, LONG_ARRAY, TUPLE(LONG, LONG, LONG, LONG)));
    }

    private static <T extends Tuple> void take(DataStream<T> rows) {
        Tally.take(rows, row -> {
            Object[] fields = new Object[row.getArity()];
            Arrays.setAll(fields, row::getField);
            return Tally.digest(fields);
        });
    }

    private static <T> T only(Iterable<T> aggregate) {
        return aggregate.iterator().next();
    }

    private static final class Offers implements FlatMapFunction<Event, Offer> {
        private final long rate;
        private transient Offer row;

        Offers(long rate) {
            this.rate = rate;
        }

        @Override
        public void flatMap(Event event, Collector<Offer> out) {
            if (event.tag != Event.BID) {
                return;
            }
            if (row == null) {
                row = new Offer();
            }
            row.auction = event.bid.auction;
            row.bidder = event.bid.bidder;
            row.price = event.bid.price * rate;
            row.time = event.bid.time;
            row.extra = event.bid.extra;
            out.collect(row);
        }
    }

    private static final class LocalItems extends KeyedProcessFunction<
            Long,
            Tuple5<Long, Long, String, String, String>,
            Tuple4<String, String, String, Long>> {
        private transient ValueState<Tuple3<String, String, String>> seller;
        private transient ListState<Long> waiting;

        @Override
        public void open(OpenContext context) {
            seller = getRuntimeContext()
                    .getState(new ValueStateDescriptor<>("seller", TUPLE(STRING, STRING, STRING)));
            waiting = getRuntimeContext().getListState(new ListStateDescriptor<>("waiting", LONG));
        }

        @Override
        public void processElement(
                Tuple5<Long, Long, String, String, String> side,
                Context context,
                Collector<Tuple4<String, String, String, Long>> out)
                throws Exception {
            if (side.f2 != null) {
                seller.update(Tuple3.of(side.f2, side.f3, side.f4));
                for (Long auction : waiting.get()) {
                    out.collect(Tuple4.of(side.f2, side.f3, side.f4, auction));
                }
                waiting.clear();
                return;
            }
            Tuple3<String, String, String> known = seller.value();
            if (known == null) {
                waiting.add(side.f1);
            } else {
                out.collect(Tuple4.of(known.f0, known.f1, known.f2, side.f1));
            }
        }
    }

    @SuppressWarnings("unchecked")
    private static final TypeInformation<long[]> LONG_ARRAY =
            (TypeInformation<long[]>) PRIMITIVE_ARRAY(LONG);

    /** It counts in an array, which spares a boxed number for each bid. */
    private static final class Count implements AggregateFunction<Long, long[], Long> {
        public long[] createAccumulator() {
            return new long[1];
        }

        public long[] add(Long key, long[] count) {
            count[0]++;
            return count;
        }

        public long[] merge(long[] count, long[] other) {
            count[0] += other[0];
            return count;
        }

        public Long getResult(long[] count) {
            return count[0];
        }
    }

    private static final class HotItems implements AggregateFunction<
            Tuple2<Long, Long>, Map<Long, Long>, List<Tuple2<Long, Long>>> {
        public Map<Long, Long> createAccumulator() {
            return new HashMap<>();
        }

        public Map<Long, Long> add(Tuple2<Long, Long> pane, Map<Long, Long> counts) {
            counts.merge(pane.f0, pane.f1, Long::sum);
            return counts;
        }

        public Map<Long, Long> merge(Map<Long, Long> counts, Map<Long, Long> other) {
            other.forEach((auction, count) -> counts.merge(auction, count, Long::sum));
            return counts;
        }

        public List<Tuple2<Long, Long>> getResult(Map<Long, Long> counts) {
            long most = Collections.max(counts.values());
            List<Tuple2<Long, Long>> rows = new ArrayList<>();
            counts.forEach((auction, count) -> {
                if (count == most) {
                    rows.add(Tuple2.of(auction, count));
                }
            });
            return rows;
        }
    }

    private static final class Highest<T extends Tuple5<Long, Long, Long, Long, byte[]>>
            implements AggregateFunction<T, List<T>, List<T>> {
        public List<T> createAccumulator() {
            return new ArrayList<>();
        }

        /** It can keep the offer, since records that come from a shuffle are not reused. */
        public List<T> add(T offer, List<T> highest) {
            int order = highest.isEmpty() ? 0 : offer.f2.compareTo(highest.get(0).f2);
            if (order > 0) {
                highest.clear();
            }
            if (order >= 0) {
                highest.add(offer);
            }
            return highest;
        }

        public List<T> merge(List<T> highest, List<T> other) {
            other.forEach(offer -> add(offer, highest));
            return highest;
        }

        public List<T> getResult(List<T> highest) {
            return highest;
        }
    }

    private static final class NameAndSells implements AggregateFunction<
            Tuple2<Long, String>, Tuple2<String, Boolean>, Tuple2<String, Boolean>> {
        public Tuple2<String, Boolean> createAccumulator() {
            return Tuple2.of(null, false);
        }

        public Tuple2<String, Boolean> add(
                Tuple2<Long, String> side, Tuple2<String, Boolean> found) {
            if (side.f1 == null) {
                found.f1 = true;
            } else {
                found.f0 = side.f1;
            }
            return found;
        }

        public Tuple2<String, Boolean> merge(Tuple2<String, Boolean> a, Tuple2<String, Boolean> b) {
            return Tuple2.of(a.f0 == null ? b.f0 : a.f0, a.f1 || b.f1);
        }

        public Tuple2<String, Boolean> getResult(Tuple2<String, Boolean> found) {
            return found;
        }
    }

    /** Emits each row of a window's aggregate. */
    private static final class Each<T, K>
            implements WindowFunction<List<T>, T, K, TimeWindow>,
                    AllWindowFunction<List<T>, T, TimeWindow> {
        public void apply(K key, TimeWindow window, Iterable<List<T>> rows, Collector<T> out) {
            apply(window, rows, out);
        }

        public void apply(TimeWindow window, Iterable<List<T>> rows, Collector<T> out) {
            only(rows).forEach(out::collect);
        }
    }
}
