// Checks an echo server with Boost.Asio on io_uring. usage: asio_client ADDRESS PORT

#define BOOST_ASIO_HAS_IO_URING
#define BOOST_ASIO_DISABLE_EPOLL
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/read.hpp>
#include <boost/asio/write.hpp>

namespace asio = boost::asio;

int main(int, char **arguments) {
    asio::io_context context;
    asio::ip::tcp::socket socket(context);
    socket.connect({asio::ip::make_address(arguments[1]), (unsigned short)std::atoi(arguments[2])});
    for (int round = 0; round < 100; round++) {
        std::string sent = "order " + std::to_string(round), received(sent.size(), 0);
        asio::async_write(socket, asio::buffer(sent), [](auto, auto) {});
        asio::async_read(socket, asio::buffer(received), [](auto, auto) {});
        context.restart();
        context.run();
        if (received != sent)
            return 1;
    }
}
