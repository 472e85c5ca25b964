import java.io.IOException;
import java.io.RandomAccessFile;
import java.io.UncheckedIOException;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.CompletableFuture;
import org.apache.flink.api.connector.source.*;
import org.apache.flink.core.io.InputStatus;
import org.apache.flink.core.io.SimpleVersionedSerializer;

/** Reads the files that {@code src/files.rs} describes, one for each task. */
final class EventSource implements Source<Event, EventSource.Position, Long> {
    private static final int HEADER_BYTES = 12;

    private final String folder;

    EventSource(String folder) {
        this.folder = folder;
    }

    /** A file, and the offset of its next frame. */
    record Position(int split, long offset) implements SourceSplit {
        @Override
        public String splitId() {
            return Integer.toString(split);
        }
    }

    @Override
    public Boundedness getBoundedness() {
        return Boundedness.BOUNDED;
    }

    @Override
    public SourceReader<Event, Position> createReader(SourceReaderContext context) {
        return new Reader(folder);
    }

    @Override
    public SplitEnumerator<Position, Long> createEnumerator(
            SplitEnumeratorContext<Position> context) {
        return new Dealer(context, 0);
    }

    @Override
    public SplitEnumerator<Position, Long> restoreEnumerator(
            SplitEnumeratorContext<Position> context, Long dealt) {
        return new Dealer(context, dealt);
    }

    @Override
    public SimpleVersionedSerializer<Position> getSplitSerializer() {
        return new SimpleVersionedSerializer<>() {
            public int getVersion() {
                return 1;
            }

            public byte[] serialize(Position it) {
                return ByteBuffer.allocate(12).putInt(it.split).putLong(it.offset).array();
            }

            public Position deserialize(int version, byte[] bytes) {
                ByteBuffer buffer = ByteBuffer.wrap(bytes);
                return new Position(buffer.getInt(), buffer.getLong());
            }
        };
    }

    @Override
    public SimpleVersionedSerializer<Long> getEnumeratorCheckpointSerializer() {
        return new SimpleVersionedSerializer<>() {
            public int getVersion() {
                return 1;
            }

            public byte[] serialize(Long dealt) {
                return ByteBuffer.allocate(8).putLong(dealt).array();
            }

            public Long deserialize(int version, byte[] bytes) {
                return ByteBuffer.wrap(bytes).getLong();
            }
        };
    }

    /** Gives each task the split of its own number. Its state has a bit for each that is dealt. */
    private static final class Dealer implements SplitEnumerator<Position, Long> {
        private final SplitEnumeratorContext<Position> context;
        private long dealt;

        Dealer(SplitEnumeratorContext<Position> context, long dealt) {
            this.context = context;
            this.dealt = dealt;
        }

        public void addReader(int task) {
            if ((dealt & 1L << task) == 0) {
                context.assignSplit(new Position(task, 0), task);
                dealt |= 1L << task;
            }
        }

        public void addSplitsBack(List<Position> splits, int task) {
            splits.forEach(it -> dealt &= ~(1L << it.split));
        }

        public Long snapshotState(long checkpoint) {
            return dealt;
        }

        public void handleSplitRequest(int task, String host) {}

        public void start() {}

        public void close() {}
    }

    /** Reads in the task's own thread: the files are in the page cache, so a fetcher only costs. */
    private static final class Reader implements SourceReader<Event, Position> {
        private final String folder;
        private final CompletableFuture<Void> assigned = new CompletableFuture<>();
        private final Event event = new Event();
        private RandomAccessFile file;
        private int split;
        private long offset, size;
        private ByteBuffer frame = ByteBuffer.allocate(HEADER_BYTES).order(ByteOrder.LITTLE_ENDIAN);
        private int text;

        Reader(String folder) {
            this.folder = folder;
        }

        public void addSplits(List<Position> splits) {
            split = splits.get(0).split;
            offset = splits.get(0).offset;
            try {
                file = new RandomAccessFile(folder + "/" + split + ".events", "r");
                file.seek(offset);
                size = file.length();
            } catch (IOException error) {
                throw new UncheckedIOException(error);
            }
            Tally.begin();
            assigned.complete(null);
        }

        /** Emits a whole frame, which spares the task's loop a turn for each event. */
        public InputStatus pollNext(ReaderOutput<Event> output) throws IOException {
            if (file == null) {
                return InputStatus.NOTHING_AVAILABLE;
            }
            if (offset == size) {
                return InputStatus.END_OF_INPUT;
            }
            read(HEADER_BYTES);
            int count = frame.getInt(), fixedBytes = frame.getInt(), textBytes = frame.getInt();
            read(fixedBytes + textBytes);
            text = fixedBytes;
            for (int i = 0; i < count; i++) {
                decode();
                output.collect(event, event.time());
            }
            return InputStatus.MORE_AVAILABLE;
        }

        private void read(int bytes) throws IOException {
            if (frame.capacity() < bytes) {
                frame = ByteBuffer.allocate(2 * bytes).order(ByteOrder.LITTLE_ENDIAN);
            }
            file.readFully(frame.clear().array(), 0, bytes);
            offset += bytes;
        }

        private void decode() throws IOException {
            event.tag = frame.get();
            switch (event.tag) {
                case Event.PERSON -> decode(event.person);
                case Event.AUCTION -> decode(event.auction);
                case Event.BID -> decode(event.bid);
                default -> throw new IOException("split " + split + " is damaged");
            }
        }

        private void decode(Event.Person it) {
            it.id = frame.getLong();
            it.time = frame.getLong();
            it.name = string();
            it.email = string();
            it.creditCard = string();
            it.city = string();
            it.state = string();
            it.extra = string();
        }

        private void decode(Event.Auction it) {
            it.id = frame.getLong();
            it.initialBid = frame.getLong();
            it.reserve = frame.getLong();
            it.time = frame.getLong();
            it.expires = frame.getLong();
            it.seller = frame.getLong();
            it.category = frame.getLong();
            it.item = string();
            it.description = string();
            it.extra = string();
        }

        private void decode(Event.Bid it) {
            it.auction = frame.getLong();
            it.bidder = frame.getLong();
            it.price = frame.getLong();
            it.time = frame.getLong();
            it.channel = string();
            it.url = string();
            it.extra = string();
        }

        private String string() {
            int length = frame.getChar();
            text += length;
            return new String(frame.array(), text - length, length, StandardCharsets.UTF_8);
        }

        public List<Position> snapshotState(long checkpoint) {
            return new ArrayList<>(file == null ? List.of() : List.of(new Position(split, offset)));
        }

        public CompletableFuture<Void> isAvailable() {
            return assigned;
        }

        public void notifyNoMoreSplits() {}

        public void start() {}

        public void close() throws IOException {
            if (file != null) {
                file.close();
            }
        }
    }
}
