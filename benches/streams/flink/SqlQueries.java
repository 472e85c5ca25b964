import static java.nio.charset.StandardCharsets.UTF_8;

import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import org.apache.flink.api.common.functions.FlatMapFunction;
import org.apache.flink.streaming.api.datastream.DataStream;
import org.apache.flink.table.api.Schema;
import org.apache.flink.table.api.bridge.java.StreamTableEnvironment;
import org.apache.flink.table.data.*;
import org.apache.flink.table.functions.AggregateFunction;
import org.apache.flink.table.runtime.typeutils.InternalTypeInfo;
import org.apache.flink.table.types.logical.RowType;
import org.apache.flink.table.types.logical.utils.LogicalTypeParser;
import org.apache.flink.types.Row;

/**
 * The queries for which SQL can aggregate in two phases, the first before the shuffle.
 *
 * <p>Nexmark's own text joins each window's rows to their maximum, which keeps them all in state.
 * An aggregate function that keeps only the leaders gives the same rows sooner.
 */
public final class SqlQueries {
    static void q5(DataStream<Event> events) {
        FlatMapFunction<Event, RowData> bids = (event, out) -> {
            if (event.tag == Event.BID) {
                TimestampData time = TimestampData.fromEpochMillis(event.bid.time);
                out.collect(GenericRowData.of(event.bid.auction, time));
            }
        };
        run(events, bids, "auction BIGINT NOT NULL", """
                WITH counts AS (
                    SELECT auction, COUNT(*) AS bids, window_start, window_end
                    FROM TABLE(HOP(TABLE bid, DESCRIPTOR(ts),
                        INTERVAL '2' SECOND, INTERVAL '10' SECOND))
                    GROUP BY auction, window_start, window_end)
                SELECT it.auction, it.bids
                FROM (
                    SELECT hot_items(auction, bids) AS items
                    FROM counts GROUP BY window_start, window_end)
                CROSS JOIN UNNEST(items) AS it
                """);
    }

    static void q7(DataStream<Event> events) {
        FlatMapFunction<Event, RowData> bids = (event, out) -> {
            Event.Bid it = event.bid;
            if (event.tag == Event.BID) {
                TimestampData time = TimestampData.fromEpochMillis(it.time);
                byte[] extra = it.extra.getBytes(UTF_8);
                out.collect(
                        GenericRowData.of(it.auction, it.bidder, it.price, it.time, extra, time));
            }
        };
        String columns = "auction BIGINT NOT NULL, bidder BIGINT NOT NULL, price BIGINT NOT NULL,"
                + " millis BIGINT NOT NULL, extra BYTES";
        run(events, bids, columns, """
                SELECT it.auction, it.bidder, it.price, it.millis, it.extra
                FROM (
                    SELECT highest(auction, bidder, price, millis, extra) AS offers
                    FROM TABLE(TUMBLE(TABLE bid, DESCRIPTOR(ts), INTERVAL '10' SECOND))
                    GROUP BY window_start, window_end)
                CROSS JOIN UNNEST(offers) AS it
                """);
    }

    /** The rows are in Flink's internal form, so nothing converts them on their way in. */
    private static void run(
            DataStream<Event> events,
            FlatMapFunction<Event, RowData> bids,
            String columns,
            String sql) {
        var tables = StreamTableEnvironment.create(events.getExecutionEnvironment());
        var type = (RowType) LogicalTypeParser.parse(
                "ROW<" + columns + ", ts TIMESTAMP(3)>", SqlQueries.class.getClassLoader());
        var schema = Schema.newBuilder().watermark("ts", "SOURCE_WATERMARK()").build();
        tables.createTemporaryView("bid", events.flatMap(bids, InternalTypeInfo.of(type)), schema);
        tables.createTemporarySystemFunction("hot_items", HotItems.class);
        tables.createTemporarySystemFunction("highest", Highest.class);
        Tally.take(tables.toDataStream(tables.sqlQuery(sql)), SqlQueries::digest);
    }

    private static long digest(Row row) {
        Object[] fields = new Object[row.getArity()];
        Arrays.setAll(fields, row::getField);
        return Tally.digest(fields);
    }

    /** Whether a row with this score joins the leaders, whom it ousts if it beats them. */
    private static boolean leads(long score, long best, List<?> leaders) {
        if (score > best) {
            leaders.clear();
        }
        return score >= best;
    }

    public record Item(long auction, long bids) {}

    public static final class Items {
        public long most;
        public List<Item> rows = new ArrayList<>();
    }

    public static final class HotItems extends AggregateFunction<List<Item>, Items> {
        public Items createAccumulator() {
            return new Items();
        }

        public void accumulate(Items items, long auction, long bids) {
            if (leads(bids, items.most, items.rows)) {
                items.most = bids;
                items.rows.add(new Item(auction, bids));
            }
        }

        public void merge(Items items, Iterable<Items> others) {
            for (Items other : others) {
                other.rows.forEach(it -> accumulate(items, it.auction, it.bids));
            }
        }

        public List<Item> getValue(Items items) {
            return items.rows;
        }
    }

    public record Offer(long auction, long bidder, long price, long millis, byte[] extra) {}

    public static final class Offers {
        public long price;
        public List<Offer> rows = new ArrayList<>();
    }

    public static final class Highest extends AggregateFunction<List<Offer>, Offers> {
        public Offers createAccumulator() {
            return new Offers();
        }

        public void accumulate(
                Offers offers, long auction, long bidder, long price, long millis, byte[] extra) {
            if (leads(price, offers.price, offers.rows)) {
                offers.price = price;
                offers.rows.add(new Offer(auction, bidder, price, millis, extra));
            }
        }

        public void merge(Offers offers, Iterable<Offers> others) {
            for (Offers other : others) {
                for (Offer it : other.rows) {
                    accumulate(offers, it.auction, it.bidder, it.price, it.millis, it.extra);
                }
            }
        }

        public List<Offer> getValue(Offers offers) {
            return offers.rows;
        }
    }
}
