// Outgoing bytes, and the one native thread that sees to them. Nothing here touches Python, so a
// message that was held back for coalescing still leaves while user code keeps the GIL.
#pragma once

#include <poll.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cstdint>
#include <cstring>
#include <deque>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "threads.hpp"

namespace aliquot {

struct Outbox {
    int fd = -1;  // Bytes wait here until a socket is attached.
    std::string bytes;
    size_t written = 0;
    std::deque<int> descriptors;  // Each leaves no later than the frame that speaks of it.
    bool listed = false;

    size_t unsent() const { return bytes.size() - written; }

    // Add a whole frame, or nothing if there is no memory for it.
    bool append(const char* body, uint32_t length) noexcept {
        size_t before = bytes.size();
        try {
            bytes.append(reinterpret_cast<const char*>(&length), sizeof length).append(body, length);
            return true;
        } catch (const std::bad_alloc&) {
            bytes.resize(before);
            return false;
        }
    }

    void discard() {
        for (int descriptor : descriptors) close(descriptor);
        descriptors.clear();
        if (bytes.capacity() > KEPT_CAPACITY) std::string().swap(bytes);
        bytes.clear();
        written = 0;
    }

    // Write what the socket takes, and say whether that was everything. A broken socket takes
    // everything: its reader finds out.
    bool flush() {
        if (fd < 0) return unsent() == 0;
        while (unsent()) {
            ssize_t count = descriptors.empty() ? send(fd, &bytes[written], unsent(), FLAGS) : send_descriptor();
            if (count >= 0) {
                written += count;
            } else if (errno == EAGAIN) {
                compact();
                return false;
            } else if (errno != EINTR) {
                shutdown(fd, SHUT_WR);
                break;
            }
        }
        discard();
        return true;
    }

  private:
    static constexpr int FLAGS = MSG_DONTWAIT | MSG_NOSIGNAL;
    static constexpr size_t KEPT_CAPACITY = 1 << 18;

    void compact() {
        if (written < KEPT_CAPACITY || written < unsent()) return;
        bytes.erase(0, written);
        written = 0;
    }

    // One descriptor at a time, so that a receiver that has run out knows which one it lost.
    ssize_t send_descriptor() {
        iovec part{&bytes[written], descriptors.size() > 1 ? 1 : unsent()};
        alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
        msghdr message{};
        message.msg_iov = &part;
        message.msg_iovlen = 1;
        message.msg_control = control;
        message.msg_controllen = sizeof control;
        cmsghdr* header = CMSG_FIRSTHDR(&message);
        header->cmsg_level = SOL_SOCKET;
        header->cmsg_type = SCM_RIGHTS;
        header->cmsg_len = CMSG_LEN(sizeof(int));
        memcpy(CMSG_DATA(header), &descriptors.front(), sizeof(int));
        ssize_t count = sendmsg(fd, &message, FLAGS);
        if (count >= 0) {
            close(descriptors.front());
            descriptors.pop_front();
        }
        return count;
    }
};

constexpr int NO_DESCRIPTOR = -2;

// Read without blocking. `descriptor` is the one that came along, -1 if this process had no room
// for it, or NO_DESCRIPTOR.
inline ssize_t receive(int fd, char* into, size_t size, int* descriptor) {
    iovec part{into, size};
    alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))];
    msghdr message{};
    message.msg_iov = &part;
    message.msg_iovlen = 1;
    message.msg_control = control;
    message.msg_controllen = CMSG_LEN(sizeof(int));
    *descriptor = NO_DESCRIPTOR;
    ssize_t count = recvmsg(fd, &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    if (count <= 0) return count;
    cmsghdr* header = CMSG_FIRSTHDR(&message);
    if (header && header->cmsg_type == SCM_RIGHTS && header->cmsg_len == CMSG_LEN(sizeof(int))) {
        memcpy(descriptor, CMSG_DATA(header), sizeof(int));
    } else if (message.msg_flags & MSG_CTRUNC) {
        *descriptor = -1;
    }
    return count;
}

// Flushes outboxes that their owner left unsent, and hands reading back to the background thread
// once the program's own threads have stopped doing it. It ticks only while one of those is due.
class Pacer {
  public:
    std::mutex mutex;  // Guards this object and every outbox that it may flush.

    // The background thread sleeps on `outer`, which holds `inner`, which holds the sockets.
    Pacer(int outer, int inner, int bell) : outer_(outer), inner_(inner), bell_(bell) {
        thread_ = thread_without_signals([this] { run(); });
    }

    void stop() {
        {
            std::lock_guard<std::mutex> held(mutex);
            stopping_ = true;
            ring();
        }
        thread_.join();
    }

    // These four need the mutex.
    bool all_sent() const { return unsent_.empty(); }

    void watch(Outbox* outbox) {
        if (outbox->listed) return;
        outbox->listed = true;
        unsent_.push_back(outbox);
        ring();
    }

    void forget(Outbox* outbox) {
        if (!outbox->listed) return;
        outbox->listed = false;
        unsent_.erase(std::find(unsent_.begin(), unsent_.end(), outbox));
    }

    void flush_all() {
        auto finished = [](Outbox* outbox) { return !(outbox->listed = !outbox->flush()); };
        unsent_.erase(std::remove_if(unsent_.begin(), unsent_.end(), finished), unsent_.end());
    }

    // A thread of the program is about to read, so the background thread need not wake.
    void enter_foreground() {
        std::lock_guard<std::mutex> held(mutex);
        flush_all();
        readers_++;
        visits_++;
        if (background_reads_) set_background(false);
    }

    void leave_foreground(bool others_wait) {
        std::lock_guard<std::mutex> held(mutex);
        readers_--;
        visits_++;
        if (background_reads_) return;
        // Ticking pays only if the thread will soon be back; otherwise it is three wake-ups for one call.
        auto now = std::chrono::steady_clock::now();
        bool comes_seldom = asleep_ && now - left_at_ > std::chrono::milliseconds(TICK_MS);
        left_at_ = now;
        if (others_wait || (comes_seldom && readers_ == 0)) set_background(true);
        else ring();
    }

  private:
    static constexpr int TICK_MS = 1;

    int outer_, inner_, bell_;
    std::thread thread_;
    std::vector<Outbox*> unsent_;
    int readers_ = 0;
    unsigned long visits_ = 0;
    std::chrono::steady_clock::time_point left_at_;
    bool background_reads_ = true, asleep_ = false, stopping_ = false;

    void ring() {
        if (asleep_) eventfd_write(bell_, 1);
        asleep_ = false;
    }

    void set_background(bool reads) {
        epoll_event event{};
        event.events = reads ? EPOLLIN : 0;
        event.data.fd = inner_;
        epoll_ctl(outer_, EPOLL_CTL_MOD, inner_, &event);
        background_reads_ = reads;
    }

    void run() {
        std::unique_lock<std::mutex> held(mutex);
        std::vector<pollfd> full;
        while (!stopping_) {
            unsigned long visits_before = visits_;
            held.unlock();
            poll(full.data(), full.size(), TICK_MS);
            held.lock();
            flush_all();
            full.clear();
            for (Outbox* outbox : unsent_) full.push_back({outbox->fd, POLLOUT, 0});
            if (visits_ != visits_before || stopping_) continue;
            if (!background_reads_ && readers_ == 0) set_background(true);
            sleep(held, full);
        }
    }

    void sleep(std::unique_lock<std::mutex>& held, std::vector<pollfd>& full) {
        asleep_ = true;
        held.unlock();
        full.push_back({bell_, POLLIN, 0});
        poll(full.data(), full.size(), -1);
        full.pop_back();
        held.lock();
        eventfd_t rings;
        eventfd_read(bell_, &rings);
        asleep_ = false;
    }
};

}  // namespace aliquot
