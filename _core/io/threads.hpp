// Native threads leave signals to Python's, whose sleeps they must interrupt.
#pragma once

#include <pthread.h>
#include <signal.h>

#include <thread>

namespace aliquot {

template <class Work>
std::thread thread_without_signals(Work work) {
    struct Blocked {
        sigset_t all, before;
        Blocked() {
            sigfillset(&all);
            pthread_sigmask(SIG_SETMASK, &all, &before);
        }
        ~Blocked() { pthread_sigmask(SIG_SETMASK, &before, nullptr); }
    } blocked;
    return std::thread(work);
}

}  // namespace aliquot
