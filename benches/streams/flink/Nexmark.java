import java.nio.file.Path;
import java.time.Duration;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import org.apache.flink.api.common.eventtime.WatermarkStrategy;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.streaming.api.environment.StreamExecutionEnvironment;

/** Runs one job several times in this JVM, and prints a line of JSON for each run but a warm-up. */
public final class Nexmark {
    private static final String USAGE = """
            usage: Nexmark warm|time|verify[,...] QUERY EVENTS_DIR STATE_DIR CHECKPOINT_MILLIS
                   Nexmark warm|time|verify[,...] seen URL_COUNT STATE_DIR CHECKPOINT_MILLIS
            -Dflink.KEY=VALUE overrides a setting.""";
    private static final int TASKS = 2;
    private static final long WARM_UP_URLS = 1_000_000;

    public static void main(String[] arguments) throws Exception {
        if (arguments.length != 5 || !arguments[0].matches("((warm|time|verify),?)+")) {
            System.err.println(USAGE);
            System.exit(2);
        }
        String job = arguments[1], input = arguments[2];
        for (String mode : arguments[0].split(",")) {
            Tally.reset(mode.equals("verify"));
            var settings = settings(job, Path.of(arguments[3]).toAbsolutePath(), arguments[4]);
            var environment = StreamExecutionEnvironment.createLocalEnvironment(TASKS, settings);
            if (job.equals("seen")) {
                long urls = Long.parseLong(input);
                Seen.build(environment, mode.equals("warm") ? Math.min(urls, WARM_UP_URLS) : urls);
            } else {
                build(environment, job, input);
            }
            // The run before must not leave its garbage to this one.
            System.gc();
            environment.execute(job);
            if (!mode.equals("warm")) {
                System.out.println(Tally.json());
            }
        }
    }

    private static void build(StreamExecutionEnvironment environment, String query, String folder) {
        WatermarkStrategy<Event> watermarks = query.matches("read|q[0-3]")
                ? WatermarkStrategy.noWatermarks()
                : WatermarkStrategy.forBoundedOutOfOrderness(Duration.ofSeconds(4));
        var events = environment.fromSource(new EventSource(folder), watermarks, "events");
        switch (query) {
            case "read" -> Tally.take(events, Event::digest);
            case "q0" -> Queries.q0(events);
            case "q1" -> Queries.q1(events);
            case "q2" -> Queries.q2(events);
            case "q3" -> Queries.q3(events);
            case "q5" -> Queries.q5(events);
            case "q7" -> Queries.q7(events);
            case "q8" -> Queries.q8(events);
            case "q11" -> Queries.q11(events);
            case "q5-sql" -> SqlQueries.q5(events);
            case "q7-sql" -> SqlQueries.q7(events);
            default -> throw new IllegalArgumentException("there is no query " + query);
        }
    }

    private static Configuration settings(String job, Path stateDir, String checkpointMillis) {
        Map<String, String> it = new HashMap<>();
        for (String address : List.of(
                "rest.address", "rest.bind-address", "jobmanager.rpc.address",
                "jobmanager.bind-host", "taskmanager.host", "taskmanager.bind-host")) {
            it.put(address, "127.0.0.1");
        }
        it.put("io.tmp.dirs", stateDir.toString());
        it.put("execution.runtime-mode", "STREAMING");
        it.put("pipeline.object-reuse", "true");
        // A type that would need Kryo is an error.
        it.put("pipeline.generic-types", "false");
        // A restart would count rows twice.
        it.put("restart-strategy.type", "none");

        it.put("execution.checkpointing.mode", "EXACTLY_ONCE");
        it.put("execution.checkpointing.dir", stateDir.resolve("checkpoints").toUri().toString());
        it.put("execution.checkpointing.interval", checkpointMillis + " ms");
        // blobflow's interval runs from the end of one checkpoint to the start of the next.
        it.put("execution.checkpointing.min-pause", checkpointMillis + " ms");

        it.put("state.backend.type", job.equals("seen") ? "rocksdb" : "hashmap");
        if (job.equals("seen")) {
            it.put("execution.checkpointing.incremental", "true");
            // Every lookup is of a key that is not there.
            it.put("state.backend.rocksdb.use-bloom-filter", "true");
            it.put("taskmanager.memory.managed.size", "512m");
        } else if (job.endsWith("-sql")) {
            it.put("table.optimizer.agg-phase-strategy", "TWO_PHASE");
            it.put("table.exec.mini-batch.enabled", "true");
            it.put("table.exec.mini-batch.allow-latency", "2 s");
            it.put("table.exec.mini-batch.size", "50000");
            // It holds the windows' buffers. Larger ones were no faster.
            it.put("taskmanager.memory.managed.size", "32m");
        }

        for (String name : System.getProperties().stringPropertyNames()) {
            if (name.startsWith("flink.")) {
                it.put(name.substring("flink.".length()), System.getProperty(name));
            }
        }
        return Configuration.fromMap(it);
    }
}
