// Threads fill direct buffers and run zlib, both on the C heap, while the JIT compiles. Prints checksums.
import java.nio.ByteBuffer;
import java.util.Random;
import java.util.concurrent.*;
import java.util.stream.IntStream;
import java.util.zip.*;

public class Workers {
    static int descend() { return descend() + 1; }

    static long work(int seed, int rounds) {
        var random = new Random(seed);
        var checksum = new CRC32();
        for (int round = 0; round < rounds; round++) {
            var plain = ByteBuffer.allocateDirect(1 + random.nextInt(1 << (4 + round % 14)));
            while (plain.hasRemaining()) plain.put((byte) random.nextInt(8));
            var packed = ByteBuffer.allocateDirect(plain.capacity() + 100);
            var deflater = new Deflater(1);
            deflater.setInput(plain.flip());
            deflater.finish();
            deflater.deflate(packed);
            deflater.end();
            checksum.update(packed.flip());
            try {
                // Once compiled, this null check is a SIGSEGV that the JVM handles.
                for (int i = 0; i < 2000; i++) checksum.update((i < 1999 ? "text" : null).length());
            } catch (NullPointerException expected) {
                checksum.update(round);
            }
        }
        try {
            descend();
        } catch (StackOverflowError expected) {
            checksum.update(seed);
        }
        System.gc();
        return checksum.getValue();
    }

    public static void main(String[] arguments) {
        int rounds = Integer.parseInt(arguments[0]);
        Executor newThread = task -> new Thread(task).start();
        IntStream.range(0, 8)
            .mapToObj(seed -> CompletableFuture.supplyAsync(() -> work(seed, rounds), newThread))
            .toList()
            .forEach(result -> System.out.println(result.join()));
    }
}
