// Runs one launch. Its programs run in a shuffled order, and so do a program's warps, each alone
// from one barrier to the next. A result that depends on either order is then likely to show.
#include "machine.h"

#include <algorithm>
#include <numeric>
#include <random>
#include <vector>

// `program.FAULTS` has the same order.
enum Fault { OUTSIDE, MISALIGNED, RACE_OF_PROGRAMS, RACE_OF_WARPS, STUCK };

// Who last touched two bytes. Programs count from 1, so 0 is nobody and SEVERAL is more than one.
const s32 SEVERAL = -1;
struct Visit {
    s32 program, warp, barriers;
};
struct History {
    Visit write, read;
};

struct Allocation {
    u64 start, end;
    std::vector<History> history;  // It is empty if the allocation is too large to watch.
};

static thread_local std::vector<Allocation> allocations;
static thread_local s64 *faults;  // Each kind has the line of its first, or 0.
static thread_local u64 shared_bytes;
static u8 nowhere[64];

static void note(Fault fault, const Instruction *instruction) {
    if (!faults[fault]) faults[fault] = instruction->line;
}

static void compare(const Visit &earlier, const Visit &now, const Instruction *instruction) {
    if (!earlier.program) return;
    if (earlier.program != now.program) {
        note(RACE_OF_PROGRAMS, instruction);
    } else if (earlier.barriers == now.barriers && earlier.warp != now.warp) {
        note(RACE_OF_WARPS, instruction);
    }
}

static void record(History &history, Visit now, int access, const Instruction *instruction) {
    compare(history.write, now, instruction);
    Visit &read = history.read;
    if (access == STORE) {
        compare(read, now, instruction);
        history.write = now;
    } else if (read.program && read.program != now.program) {
        read.program = SEVERAL;
    } else {
        if (read.program && read.barriers == now.barriers && read.warp != now.warp) now.warp = SEVERAL;
        read = now;
    }
}

static u8 *in_global(Warp *warp, const Instruction *instruction, u64 address, int size, int access) {
    if (address % size) note(MISALIGNED, instruction);
    if (access == ATOMIC) {  // It releases and acquires, which orders all that came before it.
        for (auto &each : allocations) std::fill(each.history.begin(), each.history.end(), History{});
    }
    for (auto &each : allocations) {
        if (address < each.start || address + size > each.end) continue;
        if (access != ATOMIC && !each.history.empty()) {
            Visit now = {warp->program + 1, warp->number, warp->barriers};
            for (u64 at = (address - each.start) / 2; at < (address + size - each.start + 1) / 2; at++) {
                record(each.history[at], now, access, instruction);
            }
        }
        return (u8 *)address;
    }
    note(OUTSIDE, instruction);
    return nowhere;
}

static u8 *in_shared(Warp *warp, const Instruction *instruction, u64 address, int size) {
    address = (u32)address;
    if (address % size) note(MISALIGNED, instruction);
    if (address + size <= shared_bytes) return warp->shared + address;
    note(OUTSIDE, instruction);
    return nowhere;
}

static u32 chosen(Warp *warp, const Instruction *instruction, u32 lanes) {
    if (instruction->predicate < 0) return lanes;
    u32 found = 0;
    EACH_LANE(lanes) {
        found |= (u32)((warp->registers[instruction->predicate][lane] & 1) ^ instruction->is_negated) << lane;
    }
    return found;
}

// Runs some lanes that are at one place, until they branch, end or must wait for the others.
static void run_together(Warp *warp, const Instruction *code, int at, u32 lanes) {
    for (;; at++) {
        const Instruction *instruction = code + at;
        u32 active = chosen(warp, instruction, lanes);
        int kind = instruction->kind;
        if (kind == PLAIN || (kind == WHOLE_WARP && lanes == warp->alive)) {
            if (active) instruction->run(warp, instruction, active);
            continue;
        }
        if (kind == BRANCH) {
            EACH_LANE(lanes) warp->next[lane] = active >> lane & 1 ? instruction->target : at + 1;
        } else if (kind == RETURN) {
            warp->alive &= ~active;
            EACH_LANE(lanes) warp->next[lane] = at + 1;
        } else {
            warp->waiting |= lanes;
            EACH_LANE(lanes) warp->next[lane] = at;
        }
        return;
    }
}

// The lanes that are furthest behind run first, which brings them together again after a branch.
static void run_to_barrier(Warp *warp, const Instruction *code) {
    while (warp->alive) {
        if (warp->waiting == warp->alive) {
            int at = warp->next[__builtin_ctz(warp->alive)];
            EACH_LANE(warp->alive) if (warp->next[lane] != at) {
                note(STUCK, code + at);
                warp->alive = 0;
            }
            warp->waiting = 0;
            if (code[at].kind == BARRIER || !warp->alive) {
                EACH_LANE(warp->alive) warp->next[lane]++;
                return;
            }
        }
        u32 ready = warp->alive & ~warp->waiting, lanes = 0;
        int first = INT32_MAX;
        EACH_LANE(ready) first = std::min(first, warp->next[lane]);
        EACH_LANE(ready) lanes |= (u32)(warp->next[lane] == first) << lane;
        run_together(warp, code, first, lanes);
    }
}

static std::vector<int> shuffled(int count, std::mt19937 &random) {
    std::vector<int> order(count);
    std::iota(order.begin(), order.end(), 0);
    std::shuffle(order.begin(), order.end(), random);
    return order;
}

// `bounds` has the start and the end of each allocation that the kernel was given.
extern "C" void launch(const Instruction *code, const u64 *first_values, int registers, u8 *parameters,
                       int programs, int threads, int shared, const u64 *bounds, int bound_count,
                       s64 *found, int seed) {
    faults = found;
    shared_bytes = shared;
    for (int at = 0; at < bound_count; at++) {
        u64 start = bounds[2 * at], end = bounds[2 * at + 1];
        size_t watched = end - start < (8 << 20) ? (end - start) / 2 + 1 : 0;
        allocations.push_back({start, end, std::vector<History>(watched)});
    }
    std::mt19937 random(seed);
    std::vector<Warp> warps(threads / 32);
    std::vector<u64> values(warps.size() * registers * 32);
    for (size_t at = 0; at < values.size(); at++) values[at] = first_values[at / 32 % registers];
    std::vector<u8> memory(shared + 64);

    for (int program : shuffled(programs, random)) {
        std::fill(memory.begin(), memory.end(), 0xff);  // What was never written reads as NaN.
        for (int number = 0; number < (int)warps.size(); number++) {
            auto own = (u64(*)[32]) & values[(size_t)number * registers * 32];
            warps[number] = {own, {}, ~0u, 0, number, program, 0, memory.data(), parameters, in_global, in_shared};
            EACH_LANE(~0u) {  // These are `program.SPECIAL`.
                own[0][lane] = number * 32 + lane;
                own[1][lane] = program;
                own[2][lane] = lane;
                own[3][lane] = programs;
            }
        }
        while (std::any_of(warps.begin(), warps.end(), [](Warp &warp) { return warp.alive; })) {
            for (int number : shuffled(warps.size(), random)) {
                run_to_barrier(&warps[number], code);
                warps[number].barriers++;
            }
        }
    }
    allocations.clear();
}
