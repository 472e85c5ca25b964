import java.util.HexFormat;
import org.apache.flink.api.common.functions.OpenContext;
import org.apache.flink.api.common.functions.RichFilterFunction;
import org.apache.flink.api.common.functions.RichMapFunction;
import org.apache.flink.api.common.state.ValueState;
import org.apache.flink.api.common.state.ValueStateDescriptor;
import org.apache.flink.api.common.typeinfo.Types;
import org.apache.flink.streaming.api.environment.StreamExecutionEnvironment;

/** The job with large state: distinct URLs through a keyed "seen" flag. */
final class Seen {
    static void build(StreamExecutionEnvironment environment, long urls) {
        var firstSightings = environment
                .fromSequence(0, urls - 1)
                .map(new Url())
                .keyBy(it -> it, Types.STRING)
                .filter(new IsNew());
        Tally.take(firstSightings, url -> Tally.digest(url));
    }

    /** 51 bytes. An odd factor keeps them distinct, and out of the order that flatters a store. */
    private static final class Url extends RichMapFunction<Long, String> {
        private transient boolean hasBegun;

        @Override
        public String map(Long number) {
            if (!hasBegun) {
                hasBegun = true;
                Tally.begin();
            }
            String name = HexFormat.of().toHexDigits(number * 0x9e3779b97f4a7c15L, 13);
            return "https://images.example.com/photos/" + name + ".jpg";
        }
    }

    private static final class IsNew extends RichFilterFunction<String> {
        private transient ValueState<Boolean> seen;

        @Override
        public void open(OpenContext context) {
            seen = getRuntimeContext().getState(new ValueStateDescriptor<>("seen", Types.BOOLEAN));
        }

        @Override
        public boolean filter(String url) throws Exception {
            if (seen.value() != null) {
                return false;
            }
            seen.update(true);
            return true;
        }
    }
}
