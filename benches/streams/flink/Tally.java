import static java.nio.charset.StandardCharsets.UTF_8;

import com.sun.management.OperatingSystemMXBean;
import java.io.IOException;
import java.io.Serializable;
import java.lang.management.ManagementFactory;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Locale;
import org.apache.flink.api.connector.sink2.Sink;
import org.apache.flink.api.connector.sink2.SinkWriter;
import org.apache.flink.streaming.api.datastream.DataStream;

/**
 * The sink, which counts rows and drops them. {@code src/tally.rs} does the same arithmetic.
 *
 * <p>It also times a run, from the first read to the end of the sink's input. That leaves out
 * planning, deployment and the last checkpoint. All tasks are in this JVM, so statics will do.
 */
final class Tally {
    private static final OperatingSystemMXBean SYSTEM =
            ManagementFactory.getPlatformMXBean(OperatingSystemMXBean.class);

    private static boolean verifies, hasBegun;
    private static long rows, digest, checkpoints, startNanos, startCpuNanos, nanos, cpuNanos;

    interface Digester<T> extends Serializable {
        long digest(T row);
    }

    static synchronized void reset(boolean verifying) {
        verifies = verifying;
        hasBegun = false;
        rows = digest = checkpoints = 0;
    }

    static synchronized void begin() {
        if (!hasBegun) {
            hasBegun = true;
            startNanos = System.nanoTime();
            startCpuNanos = SYSTEM.getProcessCpuTime();
        }
    }

    private static synchronized void end(Writer<?> writer) {
        nanos = System.nanoTime() - startNanos;
        cpuNanos = SYSTEM.getProcessCpuTime() - startCpuNanos;
        rows += writer.rows;
        digest += writer.digest;
        checkpoints = Math.max(checkpoints, writer.checkpoints);
    }

    static synchronized String json() throws IOException {
        String status = Files.readString(Path.of("/proc/self/status"));
        return String.format(
                Locale.ROOT,
                "{\"seconds\": %.4f, \"rows\": %d, \"digest\": %s, \"checkpoints\": %d,"
                        + " \"peak_kib\": %s, \"cpu_seconds\": %.2f}",
                nanos / 1e9,
                rows,
                verifies ? String.format("\"%016x\"", digest) : "null",
                checkpoints,
                status.split("VmHWM:\\s*")[1].split(" ")[0],
                cpuNanos / 1e9);
    }

    /** Ends a stream here, in the tasks that produce it. */
    static <T> void take(DataStream<T> rows, Digester<T> digester) {
        Digester<T> used = verifies ? digester : null;
        Sink<T> sink = context -> new Writer<>(used);
        rows.sinkTo(sink).setParallelism(rows.getParallelism());
    }

    /** A hash of one row's fields, each a long, a string or its bytes. */
    static long digest(Object... fields) {
        long hash = 1;
        for (Object field : fields) {
            if (field instanceof Long number) {
                hash = mix(hash, number);
                continue;
            }
            byte[] bytes = field instanceof String it ? it.getBytes(UTF_8) : (byte[]) field;
            hash = mix(hash, bytes.length);
            for (byte it : bytes) {
                hash = mix(hash, it & 0xff);
            }
        }
        return hash;
    }

    private static long mix(long hash, long number) {
        long mixed = (hash ^ number) * 0x9e3779b97f4a7c15L;
        return mixed ^ (mixed >>> 32);
    }

    private static final class Writer<T> implements SinkWriter<T> {
        private final Digester<T> digester;
        private long rows, digest, checkpoints;

        Writer(Digester<T> digester) {
            this.digester = digester;
        }

        @Override
        public void write(T row, Context context) {
            rows++;
            if (digester != null) {
                digest += digester.digest(row);
            }
        }

        @Override
        public void flush(boolean endOfInput) {
            if (endOfInput) {
                end(this);
            } else {
                checkpoints++;
            }
        }

        @Override
        public void close() {}
    }
}
