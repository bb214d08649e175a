// What the machine shares with the code that `instructions.py` generates.
#include <immintrin.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

// These have the names of PTX's types.
typedef uint8_t u8;
typedef uint16_t u16;
typedef uint32_t u32;
typedef uint64_t u64;
typedef int8_t s8;
typedef int16_t s16;
typedef int32_t s32;
typedef int64_t s64;

enum Kind { PLAIN, BRANCH, BARRIER, RETURN, WHOLE_WARP };
enum Access { LOAD, STORE, ATOMIC };

struct Warp;

// `program.INSTRUCTION` has the same layout.
struct Instruction {
    void (*run)(Warp *, const Instruction *, u32 lanes);
    s64 offset;
    s32 kind, predicate, is_negated, target, line, operands[11];
};

struct Warp {
    u64 (*registers)[32];  // A constant is a register too.
    s32 next[32];          // Each lane has its own place in the code.
    u32 alive, waiting;
    s32 number, program, barriers;
    u8 *shared, *parameters;
    u8 *(*in_global)(Warp *, const Instruction *, u64 address, int size, int access);
    u8 *(*in_shared)(Warp *, const Instruction *, u64 address, int size);
};

// A register holds bits. These read them as a number, and write a number as bits.
template <typename To, typename From> static inline To as(From value) {
    To result;
    memcpy(&result, &value, sizeof result);
    return result;
}
static inline float f32(u64 bits) { return as<float>((u32)bits); }
static inline double f64(u64 bits) { return as<double>(bits); }
static inline float f16(u64 bits) { return _cvtsh_ss((u16)bits); }
static inline float bf16(u64 bits) { return f32((u32)(u16)bits << 16); }
static inline u64 to_f32(float value) { return as<u32>(value); }
static inline u64 to_f64(double value) { return as<u64>(value); }
static inline u64 to_f16(float value) { return (u16)_cvtss_sh(value, 0); }
static inline u64 to_bf16(float value) {
    u32 bits = to_f32(value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

#define R(operand) warp->registers[instruction->operands[operand]][lane]
#define EACH_LANE(lanes) for (int lane = 0; lane < 32; lane++) if ((lanes) >> lane & 1)
