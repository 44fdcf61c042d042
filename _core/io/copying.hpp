// Large copies. Nothing here touches Python.
#pragma once

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <thread>
#include <vector>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#include "threads.hpp"

namespace aliquot {

constexpr size_t CACHE_LINE = 64;
constexpr size_t COPY_BLOCK = 256 << 10;
constexpr size_t FITS_THE_CACHE = 8 << 20;    // Less than this is better left there, for its reader.
constexpr size_t BYTES_PER_COPIER = 2 << 20;  // Less would not repay starting a thread.
constexpr size_t MOST_COPIERS = 4;
constexpr size_t WORTH_A_FENCE = 16 << 10;

#if defined(__x86_64__)
// An ordinary store first reads the line that it replaces; these do not. glibc's memcpy uses them only
// above a size that it derives from the cache, which on a large server is hundreds of megabytes.
__attribute__((target("avx"))) inline void stream_lines(char* target, const char* source, size_t size) {
    for (size_t at = 0; at < size; at += sizeof(__m256i)) {
        __m256i bytes = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(source + at));
        _mm256_stream_si256(reinterpret_cast<__m256i*>(target + at), bytes);
    }
    _mm_sfence();  // Unlike other stores, they could pass the message that announces them.
}
#endif

inline void copy_past_cache(char* target, const char* source, size_t size) {
#if defined(__x86_64__)
    if (size >= WORTH_A_FENCE && __builtin_cpu_supports("avx")) {
        size_t head = std::min(size, -reinterpret_cast<uintptr_t>(target) % CACHE_LINE);
        size_t lines = (size - head) / CACHE_LINE * CACHE_LINE;
        std::memcpy(target, source, head);
        stream_lines(target + head, source + head, lines);
        target += head + lines, source += head + lines, size -= head + lines;
    }
#endif
    std::memcpy(target, source, size);
}

inline size_t usable_cores() {
    cpu_set_t cores;
    return sched_getaffinity(0, sizeof cores, &cores) ? MOST_COPIERS : CPU_COUNT(&cores);
}

// Many ranges, which count as one copy: a model's weights are large together, and small one by one.
class BulkCopy {
  public:
    size_t total = 0;

    void add(char* target, const char* source, size_t size) {
        for (size_t at = 0; at < size; at += COPY_BLOCK)
            blocks_.push_back({target + at, source + at, std::min(COPY_BLOCK, size - at)});
        total += size;
    }

    // One core cannot use all of the memory's bandwidth. A few take blocks in turn, so that one which has
    // other work to do holds nobody up.
    void run() const noexcept {
        std::atomic<size_t> next{0};
        auto copy_blocks = [&] {
            for (size_t at; (at = next++) < blocks_.size();) {
                const Block& block = blocks_[at];
                if (total < FITS_THE_CACHE) std::memcpy(block.target, block.source, block.size);
                else copy_past_cache(block.target, block.source, block.size);
            }
        };
        if (total < 2 * BYTES_PER_COPIER) return copy_blocks();
        size_t copiers = std::min({total / BYTES_PER_COPIER, MOST_COPIERS, usable_cores()});
        std::vector<std::thread> helpers;
        try {
            helpers.reserve(copiers);
            while (helpers.size() + 1 < copiers) helpers.push_back(thread_without_signals(copy_blocks));
        } catch (const std::exception&) {  // No thread is to be had, so this one does more.
        }
        copy_blocks();
        for (std::thread& helper : helpers) helper.join();
    }

  private:
    struct Block {
        char* target;
        const char* source;
        size_t size;
    };
    std::vector<Block> blocks_;
};

// Writes one byte of each page back as it is: atomically, since another thread may be writing there.
inline void touch_pages(char* start, size_t size) noexcept {
    constexpr size_t SMALLEST_PAGE = 4096;
    for (size_t at = 0; at < size; at += SMALLEST_PAGE) {
        char seen = __atomic_load_n(start + at, __ATOMIC_RELAXED);
        __atomic_compare_exchange_n(start + at, &seen, seen, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);
    }
}

}  // namespace aliquot
