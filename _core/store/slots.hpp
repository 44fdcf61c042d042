// The table through which a node's processes write and read large values without asking their agent.
// It lies in shared memory, and nothing here waits: a process may be stopped or killed at any line.
//
// A slot is a range of the arena that the agent has opened. Its `holder` alone may change it, and its
// `state` names the blob inside. Readers note themselves in cells. Whoever is about to reuse a range first
// clears the state and then looks at the cells, and a reader does the same two steps in the other order,
// so that at least one of them sees the other.
#pragma once

#include <atomic>
#include <cstdint>

namespace aliquot {

struct SharedSlots {
    static constexpr int SLOTS = 16384, CELLS = 32, NONE = -1;
    // Holders other than a client. A retired slot waits for its last reader, to go back to the arena.
    static constexpr int64_t NOBODY = 0, AGENT = -1, RETIRED = -2;
    // A held blob is one client's, and the agent has no record of it. A kept one is the agent's.
    enum Phase : uint64_t { WRITING = 1, HELD = 2, KEPT = 3 };

    // An array for each field, because a search reads one or two of every slot.
    std::atomic<int> opened;  // No slot from this index on was ever used.
    std::atomic<bool> is_closed;
    std::atomic<uint64_t> state[SLOTS];
    std::atomic<int64_t> holder[SLOTS], room[SLOTS], offset[SLOTS], size[SLOTS], latest_blob[SLOTS];
    std::atomic<uint8_t> cells_used[SLOTS];
    std::atomic<bool> was_read[SLOTS];
    std::atomic<int64_t> readers[SLOTS][CELLS];

    // For clients.

    // The narrowest free slot that `wanted` bytes fit, and fill at least half of.
    int best_fit(int64_t wanted) const {
        int best = NONE;
        int64_t narrowest = 2 * wanted + 1;
        for (int slot = 0, end = opened; slot < end; slot++) {
            if (holder[slot] != NOBODY) continue;
            int64_t width = room[slot];
            if (wanted <= width && width < narrowest && !is_read(slot)) best = slot, narrowest = width;
        }
        return best;
    }

    int begin_writing(int64_t blob, int64_t wanted, int64_t client) {
        for (int slot; !is_closed && (slot = best_fit(wanted)) != NONE;) {
            if (!swap(holder[slot], NOBODY, client)) continue;
            if (room[slot] < wanted || is_read(slot)) {  // It changed hands since the search.
                swap(holder[slot], client, NOBODY);
                continue;
            }
            size[slot] = wanted, latest_blob[slot] = blob, state[slot] = tag(blob, WRITING);
            return slot;
        }
        return NONE;
    }

    bool end_writing(int slot, int64_t blob) { return advance(slot, blob, WRITING, HELD) && !is_closed; }

    // This and `release` fail if the agent has adopted the blob.
    bool hand_over(int slot, int64_t blob, int64_t client) {
        if (!advance(slot, blob, HELD, WRITING)) return false;  // So that it is not adopted from the wrong one.
        holder[slot] = client;
        advance(slot, blob, WRITING, HELD);
        return true;
    }

    bool release(int slot, int64_t blob, int64_t client) {
        if (!swap(state[slot], tag(blob, HELD), 0) && !swap(state[slot], tag(blob, WRITING), 0)) return false;
        swap(holder[slot], client, NOBODY);
        return true;
    }

    int find(int64_t blob) const {
        for (int slot = 0, end = opened; slot < end; slot++)
            if (is_readable(slot, blob)) return slot;
        return NONE;
    }

    bool is_held(int slot, int64_t blob) const { return state[slot] == tag(blob, HELD); }

    // Returns the cell.
    int pin(int slot, int64_t blob, int64_t client) {
        for (uint8_t cell = 0; cell < CELLS; cell++) {
            for (uint8_t used = cells_used[slot]; used <= cell;) cells_used[slot].compare_exchange_weak(used, cell + 1);
            if (!swap(readers[slot][cell], NOBODY, client)) continue;
            if (is_readable(slot, blob) && !is_closed) {
                was_read[slot].store(true, std::memory_order_relaxed);
                return cell;
            }
            unpin(slot, cell, client);
            break;
        }
        return NONE;
    }

    void unpin(int slot, int cell, int64_t client) { swap(readers[slot][cell], client, NOBODY); }

    bool is_read(int slot) const {
        for (int cell = 0, end = cells_used[slot]; cell < end; cell++)
            if (readers[slot][cell] != NOBODY) return true;
        return false;
    }

    // For the agent.

    // It is the agent's until `free`.
    void open(int slot, int64_t start, int64_t width) {
        holder[slot] = AGENT, offset[slot] = start, room[slot] = width;
        if (slot >= opened) opened = slot + 1;
    }

    void keep(int slot, int64_t blob, int64_t length) {
        size[slot] = length, latest_blob[slot] = blob, state[slot] = tag(blob, KEPT);
    }

    // Returns the client that held it, or NOBODY.
    int64_t adopt(int slot, int64_t blob) {
        return advance(slot, blob, HELD, KEPT) ? holder[slot].exchange(AGENT) : NOBODY;
    }

    // Have no more readers find a kept blob, unless it has some now.
    bool withdraw(int slot) {
        uint64_t before = state[slot].exchange(0);
        if (!is_read(slot)) return true;
        state[slot] = before;
        return false;
    }

    void free(int slot) { state[slot] = 0, holder[slot] = NOBODY; }

    bool retire(int slot) { return swap(holder[slot], NOBODY, RETIRED); }

    void forget(int64_t client) {
        for (int slot = 0, end = opened; slot < end; slot++) {
            if (holder[slot] == client) free(slot);
            for (int cell = 0, used = cells_used[slot]; cell < used; cell++)
                if (readers[slot][cell] == client) unpin(slot, cell, client);
        }
    }

  private:
    static uint64_t tag(int64_t blob, Phase phase) { return static_cast<uint64_t>(blob) << 2 | phase; }

    template <class Word>
    static bool swap(std::atomic<Word>& word, typename std::atomic<Word>::value_type expected,
                     typename std::atomic<Word>::value_type value) {
        return word.compare_exchange_strong(expected, value);
    }

    bool advance(int slot, int64_t blob, Phase from, Phase to) {
        return swap(state[slot], tag(blob, from), tag(blob, to));
    }

    bool is_readable(int slot, int64_t blob) const { return (state[slot] | 1) == tag(blob, KEPT); }  // Or HELD.
};

}  // namespace aliquot
