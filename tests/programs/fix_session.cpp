// One end of a FIX 4.2 session on QuickFIX. It knows nothing of sidewire.
//
// usage: fix_session exchange|trader select|threads HOST PORT
//
// The trader logs on, sends orders one after another and checks each fill, stays idle until
// heartbeats have gone both ways, and logs out. Both ends run until their standard input closes.

#include <quickfix/Application.h>
#include <quickfix/MessageStore.h>
#include <quickfix/Session.h>
#include <quickfix/SocketAcceptor.h>
#include <quickfix/SocketInitiator.h>
#include <quickfix/ThreadedSocketAcceptor.h>
#include <quickfix/ThreadedSocketInitiator.h>

#include <atomic>
#include <cstdio>
#include <ctime>
#include <sstream>
#include <string>

namespace tag = FIX::FIELD;

constexpr int ORDERS = 200;

static void say(const std::string &line) {
    std::puts(line.c_str());
    std::fflush(stdout);
}

static std::string type_of(const FIX::Message &message) {
    return message.getHeader().getField(tag::MsgType);
}

/// One that idleness caused, as opposed to the answer to a test request.
static bool is_heartbeat(const FIX::Message &message) {
    return type_of(message) == "0" && !message.isSetField(tag::TestReqID);
}

static std::string quantity_of(int order) { return std::to_string(100 + 7 * order); }

class Exchange : public FIX::NullApplication {
    void onLogon(const FIX::SessionID &) override { say("logged on"); }

    void fromAdmin(const FIX::Message &message, const FIX::SessionID &) noexcept override {
        if (is_heartbeat(message)) say("heard a heartbeat");
        if (type_of(message) == "5") say("logged out");
    }

    void fromApp(const FIX::Message &order, const FIX::SessionID &session) noexcept override {
        FIX::Message fill;
        fill.getHeader().setField(tag::MsgType, "8");
        fill.setField(tag::OrdStatus, "2");
        fill.setField(tag::ClOrdID, order.getField(tag::ClOrdID));
        fill.setField(tag::CumQty, order.getField(tag::OrderQty));
        FIX::Session::sendToTarget(fill, session);
    }
};

class Trader : public FIX::NullApplication {
    std::atomic<int> sent{0}, filled{0};
    std::atomic<bool> has_beaten{false};

    void send_order(const FIX::SessionID &session) {
        const int number = ++sent;
        FIX::Message order;
        order.getHeader().setField(tag::MsgType, "D");
        order.setField(tag::ClOrdID, std::to_string(number));
        order.setField(tag::Symbol, "WIRE");
        order.setField(tag::Side, "1");
        order.setField(tag::OrderQty, quantity_of(number));
        FIX::Session::sendToTarget(order, session);
    }

    // A machine that stalls for seconds ends the connection, and the session goes on in the next.
    void onLogon(const FIX::SessionID &session) override {
        say("logged on");
        if (sent == 0) send_order(session);
    }

    void toAdmin(FIX::Message &message, const FIX::SessionID &) override {
        if (is_heartbeat(message)) has_beaten = true;
    }

    void fromAdmin(const FIX::Message &message, const FIX::SessionID &session) noexcept override {
        if (type_of(message) == "5") say("logged out");
        if (!is_heartbeat(message)) return;
        say("heard a heartbeat");
        if (filled == ORDERS && has_beaten) FIX::Session::lookupSession(session)->logout();
    }

    void fromApp(const FIX::Message &fill, const FIX::SessionID &session) noexcept override {
        const int number = ++filled;
        if (fill.getField(tag::ClOrdID) != std::to_string(number) ||
            fill.getField(tag::CumQty) != quantity_of(number)) {
            say("wrong fill: " + fill.toString());
        } else if (number == ORDERS) {
            say("filled " + std::to_string(number) + " orders");
        } else {
            send_order(session);
        }
    }
};

static std::string time_of_day(int hours_from_now) {
    const std::time_t time = std::time(nullptr) + 3600 * hours_from_now;
    char text[sizeof "00:00:00"];
    std::strftime(text, sizeof text, "%T", std::gmtime(&time));
    return text;
}

static FIX::SessionSettings settings_for(bool trader, const char *host, const char *port) {
    std::stringstream text;
    text << "[DEFAULT]\nReconnectInterval=1\n"
         << "[SESSION]\nBeginString=FIX.4.2\nUseDataDictionary=N\nSocketNodelay=Y\n"
         << "StartTime=" << time_of_day(-1) << "\nEndTime=" << time_of_day(1) << '\n'
         << "HeartBtInt=2\nLogonTimeout=60\nLogoutTimeout=60\n";
    if (trader) {
        text << "ConnectionType=initiator\nSenderCompID=TRADER\nTargetCompID=EXCHANGE\n"
             << "SocketConnectHost=" << host << "\nSocketConnectPort=" << port << '\n';
    } else {
        text << "ConnectionType=acceptor\nSenderCompID=EXCHANGE\nTargetCompID=TRADER\n"
             << "SocketAcceptPort=" << port << '\n';
    }
    return FIX::SessionSettings(text);
}

template <class Role, class Engine> static void run(const FIX::SessionSettings &settings) {
    Role role;
    FIX::MemoryStoreFactory store;
    Engine engine(role, store, settings);
    engine.start();
    say("ready");
    while (std::getchar() != EOF) {}
    engine.stop();
}

int main(int count, char **words) {
    if (count != 5) return 2;
    const bool trader = std::string(words[1]) == "trader";
    const bool threads = std::string(words[2]) == "threads";
    const auto settings = settings_for(trader, words[3], words[4]);
    if (trader && threads) run<Trader, FIX::ThreadedSocketInitiator>(settings);
    else if (trader) run<Trader, FIX::SocketInitiator>(settings);
    else if (threads) run<Exchange, FIX::ThreadedSocketAcceptor>(settings);
    else run<Exchange, FIX::SocketAcceptor>(settings);
}
