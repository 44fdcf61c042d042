// Holds signals back from Python, which would run their handlers between any two bytecodes.
//
// A mask will not do: the kernel would pick another thread, and Python would still hear. So for the
// time being, a signal's action is replaced by one that only takes note.
#pragma once

#include <pthread.h>
#include <signal.h>
#include <sys/eventfd.h>

#include <atomic>
#include <cerrno>
#include <cstdint>

namespace aliquot::signals {

constexpr int LAST = 64;

// Only the main thread writes these.
inline pthread_t main_thread;
inline bool are_held = false;
inline unsigned long resumptions = 0;
inline struct sigaction usual[LAST + 1];
inline int (*tell_python)(int);

inline std::atomic<uint64_t> diverted{0}, arrived{0};  // A bit for each signal.
inline std::atomic<int> bell{-1};                      // An eventfd that wakes the main thread.

inline uint64_t bit(int number) { return uint64_t{1} << (number - 1); }

inline bool claim(int number) { return arrived.fetch_and(~bit(number)) & bit(number); }

inline void take_note(int number) {
    int error = errno;
    arrived |= bit(number);
    if (int fd = bell; fd >= 0) eventfd_write(fd, 1);
    // This began just before `resume`, or something like system() saved this action and put it back.
    if (!(diverted & bit(number)) && claim(number)) tell_python(number);
    errno = error;
}

inline void divert(int number) {
    if (diverted.fetch_or(bit(number)) & bit(number)) return;
    struct sigaction noting = {};
    noting.sa_handler = take_note;
    noting.sa_flags = SA_ONSTACK;
    sigaction(number, &noting, &usual[number]);
}

// Put the actions back, and deliver what arrived meanwhile.
inline void resume() {
    are_held = false;
    resumptions++;
    for (uint64_t left = diverted; left; left &= left - 1) {
        int number = __builtin_ctzll(left) + 1;
        struct sigaction found;
        sigaction(number, &usual[number], &found);
        if (found.sa_handler != take_note) sigaction(number, &found, nullptr);  // It was changed since.
        diverted &= ~bit(number);
        if (claim(number)) raise(number);
    }
}

// From now on, ring this eventfd for a signal that is held back; at once if one is. -1 is none.
inline void ring_on_arrival(int fd) {
    bell = fd;
    if (fd >= 0 && arrived) eventfd_write(fd, 1);
}

inline bool on_main_thread() { return pthread_equal(pthread_self(), main_thread); }

inline void set_up(pthread_t main, int (*tell)(int)) {
    main_thread = main;
    tell_python = tell;
    pthread_atfork(nullptr, nullptr, [] {
        main_thread = pthread_self();
        arrived = 0;
        bell = -1;
        resume();
    });
}

}  // namespace aliquot::signals
