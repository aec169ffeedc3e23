import java.io.IOException;
import java.net.InetSocketAddress;
import java.net.SocketAddress;
import java.net.StandardSocketOptions;
import java.nio.ByteBuffer;
import java.nio.channels.*;
import java.util.Random;

/** An NIO echo server for TCP and UDP ("server HOST PORT"), and a client that checks one. */
public class NioEcho {
    static final int CONNECTIONS = 8;
    static final int BYTES = 1 << 20;

    public static void main(String[] arguments) throws Exception {
        var address = new InetSocketAddress(arguments[1], Integer.parseInt(arguments[2]));
        if (arguments[0].equals("server")) {
            serve(address);
        } else {
            checkStreams(address);
            checkDatagrams(address);
            checkCloseWakesReader(address);
        }
    }

    static void serve(SocketAddress address) throws IOException {
        var selector = Selector.open();
        var listener = ServerSocketChannel.open().bind(address);
        var datagrams = DatagramChannel.open().bind(address);
        listener.configureBlocking(false).register(selector, SelectionKey.OP_ACCEPT);
        datagrams.configureBlocking(false).register(selector, SelectionKey.OP_READ);
        System.out.println("ready");
        while (selector.select() >= 0) {
            for (var key : selector.selectedKeys()) {
                if (key.channel() == listener) {
                    listener.accept().configureBlocking(false)
                        .register(selector, SelectionKey.OP_READ, ByteBuffer.allocate(1 << 16));
                } else if (key.channel() == datagrams) {
                    var buffer = ByteBuffer.allocate(2000);
                    var sender = datagrams.receive(buffer);
                    datagrams.send(buffer.flip(), sender);
                } else {
                    echo(key, (SocketChannel) key.channel(), (ByteBuffer) key.attachment());
                }
            }
            selector.selectedKeys().clear();
        }
    }

    /** Reads only while nothing is left to write. */
    static void echo(SelectionKey key, SocketChannel channel, ByteBuffer buffer)
            throws IOException {
        if (key.isReadable() && channel.read(buffer) < 0) {
            channel.close();
            return;
        }
        channel.write(buffer.flip());
        key.interestOps(buffer.hasRemaining() ? SelectionKey.OP_WRITE : SelectionKey.OP_READ);
        buffer.compact();
    }

    record Transfer(ByteBuffer out, ByteBuffer in) {}

    static void checkStreams(SocketAddress address) throws IOException {
        var selector = Selector.open();
        for (int index = 0; index < CONNECTIONS; index++) {
            var channel = SocketChannel.open().setOption(StandardSocketOptions.TCP_NODELAY, true);
            var transfer = new Transfer(random(BYTES, index), ByteBuffer.allocate(BYTES + 1));
            channel.configureBlocking(false).register(selector, SelectionKey.OP_CONNECT, transfer);
            channel.connect(address);
        }
        for (int open = CONNECTIONS; open > 0; selector.selectedKeys().clear()) {
            selector.select();
            for (var key : selector.selectedKeys()) {
                advance(key, (SocketChannel) key.channel(), (Transfer) key.attachment());
                open -= key.isValid() ? 0 : 1;
            }
        }
        selector.close();
    }

    static void advance(SelectionKey key, SocketChannel channel, Transfer transfer)
            throws IOException {
        if (key.isConnectable() && channel.finishConnect()) {
            key.interestOps(SelectionKey.OP_READ | SelectionKey.OP_WRITE);
        }
        if (key.isWritable() && channel.write(transfer.out) >= 0 && !transfer.out.hasRemaining()) {
            channel.shutdownOutput();
            key.interestOps(SelectionKey.OP_READ);
        }
        if (key.isReadable() && channel.read(transfer.in) < 0) {
            require(transfer.in.flip().equals(transfer.out.flip()), "the stream came back changed");
            channel.close();
        }
    }

    static void checkDatagrams(SocketAddress address) throws IOException {
        try (var channel = DatagramChannel.open().connect(address)) {
            for (int size = 1; size < 1400; size += 7) {
                var reply = ByteBuffer.allocate(2000);
                channel.write(random(size, size));
                channel.read(reply);
                require(reply.flip().equals(random(size, size)), "a datagram came back changed");
            }
        }
    }

    /** Java does this with dup2 over the socket, and a signal to the reading thread. */
    static void checkCloseWakesReader(SocketAddress address) throws Exception {
        var channel = SocketChannel.open(address);
        var closer = new Thread(() -> {
            try (channel) {
                Thread.sleep(200);
            } catch (IOException | InterruptedException error) {
                throw new IllegalStateException(error);
            }
        });
        closer.start();
        try {
            channel.read(ByteBuffer.allocate(1));
            require(false, "the read returned");
        } catch (ClosedChannelException expected) {
            closer.join();
        }
    }

    static ByteBuffer random(int length, int seed) {
        var bytes = new byte[length];
        new Random(seed).nextBytes(bytes);
        return ByteBuffer.wrap(bytes);
    }

    static void require(boolean condition, String otherwise) {
        if (!condition) {
            throw new IllegalStateException(otherwise);
        }
    }
}
