// Drives the extension's native threads and signal handling as the poller does, for ThreadSanitizer.
// .ci/sanitize builds and runs it. Python's threads take turns by the GIL, which a mutex plays here.
#include <fcntl.h>

#include <cstdio>
#include <cstdlib>

#include "io/copying.hpp"
#include "io/outbox.hpp"
#include "io/signals.hpp"
#include "store/slots.hpp"

using namespace aliquot;

namespace {

constexpr int WRITERS = 3, CONNECTIONS = 20, FRAMES = 300, SIGNALS = 300;

std::mutex gil;
std::atomic<int> handled{0};

void require(bool condition, const char* complaint) {
    if (condition) return;
    fprintf(stderr, "%s\n", complaint);
    abort();
}

// Frame `n` is `n` repeated. Some overflow the socket's buffer, so that the pacer has to finish them.
std::vector<int> frame(int n) { return std::vector<int>(n % 100 == 1 ? 60'000 : 3, n); }

void read_exactly(int fd, void* into, size_t size) {
    for (size_t got = 0; got < size;) {
        pollfd readable{fd, POLLIN, 0};
        require(poll(&readable, 1, 20'000) > 0, "a frame was never flushed");
        int descriptor;
        ssize_t count = receive(fd, static_cast<char*>(into) + got, size - got, &descriptor);
        require(count > 0, "the connection ended early");
        if (descriptor >= 0) close(descriptor);
        got += count;
    }
}

void read_frames(int fd) {
    for (int n = 0; n < FRAMES; n++) {
        uint32_t length;
        read_exactly(fd, &length, sizeof length);
        std::vector<int> body(length / sizeof(int));
        read_exactly(fd, body.data(), length);
        require(body == frame(n), "a frame came changed or out of order");
    }
}

void write_frames(Pacer& pacer, Outbox& outbox) {
    for (int n = 0; n < FRAMES; n++) {
        std::lock_guard<std::mutex> turn(gil);
        if (n % 70 == 0) {
            pacer.enter_foreground();
            pacer.leave_foreground(n % 140 == 0);
        }
        std::vector<int> body = frame(n);
        std::lock_guard<std::mutex> held(pacer.mutex);
        if (n % 50 == 0) outbox.descriptors.push_back(open("/dev/null", O_RDONLY));
        require(outbox.append(reinterpret_cast<char*>(body.data()), body.size() * sizeof(int)), "no memory");
        if (n % 7 == 0 && outbox.flush()) pacer.forget(&outbox);
        else pacer.watch(&outbox);
    }
}

void open_write_and_close(Pacer& pacer) {
    for (int round = 0; round < CONNECTIONS; round++) {
        int ends[2];
        require(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0, "no socket");
        Outbox outbox;
        outbox.fd = ends[0];
        std::thread reader(read_frames, ends[1]);
        write_frames(pacer, outbox);
        reader.join();
        std::lock_guard<std::mutex> held(pacer.mutex);
        pacer.forget(&outbox);
        close(ends[0]);
        close(ends[1]);
    }
}

void every_frame_leaves_in_order() {
    int outer = epoll_create1(0), inner = epoll_create1(0);
    epoll_event event{};
    epoll_ctl(outer, EPOLL_CTL_ADD, inner, &event);
    Pacer pacer(outer, inner, eventfd(0, EFD_NONBLOCK));
    std::vector<std::thread> writers;
    for (int i = 0; i < WRITERS; i++) writers.emplace_back(open_write_and_close, std::ref(pacer));
    for (std::thread& writer : writers) writer.join();
    pacer.stop();
}

void no_signal_is_lost_whichever_thread_takes_it() {
    signals::set_up(pthread_self(), [](int) { return handled++; });
    signal(SIGUSR1, [](int) { handled++; });
    int bell = eventfd(0, EFD_NONBLOCK);
    std::atomic<bool> finished{false};
    std::thread sender([&] {
        for (int sent = 1; sent <= SIGNALS; sent++) {
            raise(SIGUSR1);
            auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(20);
            while (handled < sent) {
                require(std::chrono::steady_clock::now() < deadline, "a signal was lost");
                std::this_thread::yield();
            }
        }
        finished = true;
    });
    while (!finished) {
        signals::divert(SIGUSR1);
        signals::ring_on_arrival(bell);
        std::this_thread::yield();
        signals::ring_on_arrival(-1);
        signals::resume();
    }
    sender.join();
    require(handled == SIGNALS, "a signal was handled twice");
}

// Threads stand in for processes, so that the sanitizer sees a write that overlaps a read.
void no_slot_is_written_while_it_is_read() {
    constexpr int CLIENTS = 3, ROUNDS = 5000, RANGES = 4;
    static SharedSlots table;
    int64_t arena[RANGES] = {};
    for (int slot = 0; slot < RANGES; slot++) table.open(slot, slot, 1), table.free(slot);
    auto write_and_read = [&](int64_t client) {
        for (int64_t blob = client * ROUNDS; blob < (client + 1) * ROUNDS; blob++) {
            int own = table.begin_writing(blob, 1, client);
            if (own != SharedSlots::NONE) arena[own] = blob, table.end_writing(own, blob);
            std::this_thread::yield();
            int slot = blob % RANGES;
            int64_t other = table.latest_blob[slot];
            if (int cell = table.pin(slot, other, client); cell != SharedSlots::NONE) {
                std::this_thread::yield();
                require(arena[slot] == other, "a pinned blob changed");
                table.unpin(slot, cell, client);
            }
            if (own != SharedSlots::NONE) table.release(own, blob, client);
        }
    };
    std::vector<std::thread> clients;
    for (int client = 1; client <= CLIENTS; client++) clients.emplace_back(write_and_read, client);
    for (std::thread& client : clients) client.join();
}

void a_copy_on_several_threads_is_whole() {
    std::vector<char> source(2 * BYTES_PER_COPIER + 1, 1), target(source.size());
    BulkCopy copy;
    copy.add(target.data(), source.data(), source.size());
    copy.run();
    require(target == source, "a block was not copied");
}

}  // namespace

int main() {
    every_frame_leaves_in_order();
    no_signal_is_lost_whichever_thread_takes_it();
    no_slot_is_written_while_it_is_read();
    a_copy_on_several_threads_is_whole();
    puts("The native threads kept their promises.");
}
