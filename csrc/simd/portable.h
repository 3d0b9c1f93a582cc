// One lane in plain C++. It also defines what each operation means on the other instruction sets.
#pragma once

namespace raw {

using F = float;
using I = uint32_t;
constexpr int kWidth = 1;
constexpr int kAccumulators = 2;  // vectors of kLanes that a tile may keep in registers
#define UNSTALL_BYTE_DOT 1        // `dot_bytes` exists; otherwise `pair_bytes` and `pair_words` do

INLINE I as_int(F x) { return read<I>(&x); }
INLINE F as_float(I x) { return read<F>(&x); }
INLINE F load(const float* p) { return read<F>(p); }
INLINE I load_int(const void* p) { return read<I>(p); }
INLINE I load_unsigned_bytes(const uint8_t* p) { return *p; }
INLINE I load_signed_bytes(const uint8_t* p) { return I(int8_t(*p)); }
INLINE void store(float* p, F x) { memcpy(p, &x, 4); }
INLINE void store_bytes(uint8_t* p, I x) { *p = uint8_t(x); }  // each lane holds -128 to 127
INLINE F splat(float x) { return x; }
INLINE I splat_int(uint32_t x) { return x; }

INLINE F add(F a, F b) { return a + b; }
INLINE F subtract(F a, F b) { return a - b; }
INLINE F multiply(F a, F b) { return a * b; }
INLINE F divide(F a, F b) { return a / b; }
INLINE F fma(F a, F b, F c) { return a * b + c; }
INLINE F max(F a, F b) { return a > b ? a : b; }  // b if either is NaN
INLINE F min(F a, F b) { return a < b ? a : b; }
INLINE F if_less(F a, F b, F yes, F no) { return a < b ? yes : no; }
INLINE uint32_t at_least(F a, F b) { return a >= b; }  // a bit for each lane
INLINE float sum_lanes(F x) { return x; }
INLINE float max_lanes(F x) { return x; }
INLINE F to_float(I x) { return float(int32_t(x)); }
// To the nearest, within 2^22 of zero: the sum leaves the integer in the low bits.
INLINE I to_int(F x) { return as_int(x + 12582912.f) - as_int(12582912.f); }

template <int kDistance>
F swap_lanes(F x);  // lane i changes places with lane i ^ kDistance, which one lane has no use for

INLINE I add(I a, I b) { return a + b; }
INLINE I multiply(I a, I b) { return a * b; }
INLINE I bit_and(I a, I b) { return a & b; }
INLINE I bit_or(I a, I b) { return a | b; }
INLINE I bit_xor(I a, I b) { return a ^ b; }
INLINE I shift_left(I a, int n) { return a << n; }
INLINE I shift_right(I a, int n) { return a >> n; }

// Each byte, which is below 16, becomes that entry of the table.
INLINE I look_up_bytes(const uint8_t* table, I x) {
    I found = 0;
    for (int shift = 0; shift < 32; shift += 8) found |= I(table[x >> shift & 15]) << shift;
    return found;
}

INLINE I dot_bytes(I sum, I codes, I inputs) {
    for (int shift = 0; shift < 32; shift += 8) sum += I(int8_t(codes >> shift) * int8_t(inputs >> shift));
    return sum;
}

INLINE F load(const Half* p) {
    const I bits = read<uint16_t>(p), magnitude = bits & 0x7FFF;
    const I normal = (magnitude << 13) + ((magnitude >= 0x7C00 ? 224u : 112u) << 23);
    return as_float((magnitude < 0x400 ? as_int(to_float(magnitude) * 0x1p-24f) : normal) | (bits & 0x8000) << 16);
}

// A lane has two bytes, and this is byte `k` as an E4M3 float, over 256. Moved down a bit, it is that float16.
INLINE F load_e4m3(const uint8_t* p, int k) {
    const Half half = Half((p[k] & 0x80) << 8 | (p[k] & 0x7F) << 7);
    return load(&half);
}

INLINE void store(Half* p, F x) {
    const I magnitude = as_int(x) & 0x7FFFFFFF;
    I bits = (magnitude - (112u << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
    if (magnitude < 113u << 23) bits = to_int(as_float(magnitude) * 0x1p24f);
    if (magnitude >= 143u << 23) bits = magnitude > 0x7F800000 ? 0x7E00 : 0x7C00;
    *p = Half(bits | (as_int(x) >> 16 & 0x8000));
}

template <class Vector>
INLINE void pin(Vector&) {}

}  // namespace raw
