// The two types that all the kernels are written in:
//
//   F   a vector of kLanes floats
//   I   a vector of kLanes 32-bit integers. Where it holds codes, each lane is four bytes or two 16-bit words
//
// Each is made of as many registers, its parts, as that takes: one with AVX-512, two with AVX2, four with NEON. The
// namespace `raw`, from one of this folder's other headers, has each operation on one register. That header also gives:
//
//   kWidth             the lanes in a register
//   kAccumulators      the vectors that a tile may keep its sums in. The other registers hold weights and activations
//   UNSTALL_BYTE_DOT   defined if one instruction adds four products of bytes to a 32-bit sum, as with VNNI
//   UNSTALL_WORD_DOT   defined if there is a dot product of 16-bit words
//   UNSTALL_WORD_SUMS  defined with both, when one instruction adds two products of words to a 32-bit sum too
#pragma once

#if defined(__GNUC__) || defined(__clang__)  // clang-cl has the extensions but not the first macro
#define UNSTALL_GNU 1
#endif

#if defined(UNSTALL_QUICK_BUILD)  // for sanitizers and emulation, under which unrolled tiles take minutes to compile
#define INLINE [[maybe_unused]] inline
#define NOINLINE
#define UNROLL
#define UNROLL_TWICE
#define NO_UNROLL
#elif defined(UNSTALL_GNU)
#define INLINE [[gnu::always_inline]] inline
#define NOINLINE [[gnu::noinline]]
#define UNROLL _Pragma("GCC unroll 16")
#define UNROLL_TWICE _Pragma("GCC unroll 2")
#define NO_UNROLL _Pragma("GCC unroll 1")
#else
#define INLINE __forceinline
#define NOINLINE __declspec(noinline)
#define UNROLL
#define UNROLL_TWICE
#define NO_UNROLL
#endif

enum class Half : uint16_t {};

template <class T>
INLINE T read(const void* p) {
    T value;
    memcpy(&value, p, sizeof value);
    return value;
}

#if defined(UNSTALL_AVX512)
#include "avx512.h"
#elif defined(UNSTALL_AVX2)
#include "avx2.h"
#elif defined(UNSTALL_NEON)
#include "neon.h"
#else
#include "portable.h"
#define EACH_PART for (int i = 0; i < kParts; ++i)  // left as a loop, for the compiler to vectorise
#undef UNROLL
#define UNROLL  // there are no registers to keep a tile in, so it would only slow the build
#endif

#if defined(UNSTALL_BYTE_DOT) && defined(UNSTALL_WORD_DOT)
#define UNSTALL_WORD_SUMS 1
#endif

#ifndef EACH_PART
#define EACH_PART \
    UNROLL        \
    for (int i = 0; i < kParts; ++i)
#endif

using raw::kAccumulators;
using raw::kWidth;
constexpr int kParts = kLanes / kWidth;
constexpr int kVectorBytes = 4 * kLanes;

struct F {
    raw::F part[kParts];
};
struct I {
    raw::I part[kParts];
};

#define PARTWISE(Type, signature, expression)       \
    INLINE Type signature {                         \
        Type result;                                \
        EACH_PART result.part[i] = raw::expression; \
        return result;                              \
    }

PARTWISE(I, as_int(F x), as_int(x.part[i]))
PARTWISE(F, as_float(I x), as_float(x.part[i]))
PARTWISE(F, load(const float* p), load(p + i * kWidth))
PARTWISE(F, load(const Half* p), load(p + i * kWidth))
PARTWISE(I, load_int(const void* p), load_int((const uint8_t*)p + 4 * i * kWidth))
PARTWISE(I, load_unsigned_bytes(const uint8_t* p), load_unsigned_bytes(p + i * kWidth))
PARTWISE(I, load_signed_bytes(const uint8_t* p), load_signed_bytes(p + i * kWidth))
PARTWISE(F, splat(float x), splat(x))
PARTWISE(I, splat_int(uint32_t x), splat_int(x))
PARTWISE(F, operator+(F a, F b), add(a.part[i], b.part[i]))
PARTWISE(F, operator-(F a, F b), subtract(a.part[i], b.part[i]))
PARTWISE(F, operator*(F a, F b), multiply(a.part[i], b.part[i]))
PARTWISE(F, operator/(F a, F b), divide(a.part[i], b.part[i]))
PARTWISE(F, fma(F a, F b, F c), fma(a.part[i], b.part[i], c.part[i]))
PARTWISE(F, max(F a, F b), max(a.part[i], b.part[i]))
PARTWISE(F, min(F a, F b), min(a.part[i], b.part[i]))
PARTWISE(F, if_less(F a, F b, F yes, F no), if_less(a.part[i], b.part[i], yes.part[i], no.part[i]))
PARTWISE(F, to_float(I x), to_float(x.part[i]))
PARTWISE(I, to_int(F x), to_int(x.part[i]))
PARTWISE(I, operator+(I a, I b), add(a.part[i], b.part[i]))
PARTWISE(I, operator*(I a, I b), multiply(a.part[i], b.part[i]))
PARTWISE(I, operator&(I a, uint32_t b), bit_and(a.part[i], raw::splat_int(b)))
PARTWISE(I, operator|(I a, I b), bit_or(a.part[i], b.part[i]))
PARTWISE(I, operator^(I a, I b), bit_xor(a.part[i], b.part[i]))
PARTWISE(I, operator<<(I a, int n), shift_left(a.part[i], n))
PARTWISE(I, operator>>(I a, int n), shift_right(a.part[i], n))
PARTWISE(I, look_up_bytes(const uint8_t* table, I x), look_up_bytes(table, x.part[i]))

// These two move bytes within each four lanes. `narrow_words` gives the eight words of `first`, which are below 256, as
// bytes, and then those of `second`. `join_bytes` makes words again of one `half` of such low and high bytes.
#if defined(UNSTALL_AVX2) || defined(UNSTALL_AVX512) || defined(UNSTALL_NEON)
PARTWISE(I, narrow_words(I first, I second), narrow_words(first.part[i], second.part[i]))
PARTWISE(I, join_bytes(I low, I high, int half), join_bytes(low.part[i], high.part[i], half))
#else
INLINE I narrow_words(I first, I second) {
    I result;
    EACH_PART {
        const uint32_t* words = (i % 4 < 2 ? first : second).part + i / 4 * 4 + i % 2 * 2;
        result.part[i] = ((words[0] | words[0] >> 8) & 0xFFFF) | (words[1] | words[1] >> 8) << 16;
    }
    return result;
}
INLINE I join_bytes(I low, I high, int half) {
    I result;
    EACH_PART {
        const int from = i / 4 * 4 + 2 * half + i % 4 / 2, shift = i % 2 * 16;
        const auto spread = [](uint32_t bytes) { return (bytes & 0xFF) | (bytes & 0xFF00) << 8; };
        result.part[i] = spread(low.part[from] >> shift) | spread(high.part[from] >> shift) << 8;
    }
    return result;
}
#endif

#ifdef UNSTALL_BYTE_DOT
PARTWISE(I, dot_bytes(I sum, I codes, I inputs), dot_bytes(sum.part[i], codes.part[i], inputs.part[i]))
#else
PARTWISE(I, pair_bytes(I codes, I inputs), pair_bytes(codes.part[i], inputs.part[i]))
PARTWISE(I, pair_words(I a, I b), pair_words(a.part[i], b.part[i]))

// sum += the products, in pairs. Pinned register by register, so that a tile needs only one to spare.
INLINE void add_byte_pairs(I& sum, I codes, I inputs) {
    EACH_PART {
        sum.part[i] = raw::add_words(sum.part[i], raw::pair_bytes(codes.part[i], inputs.part[i]));
        raw::pin(sum.part[i]);
    }
}

// The same into sums of 32 bits.
INLINE void add_widened_pairs(I& sum, I codes, I inputs) {
    EACH_PART {
        sum.part[i] = raw::dot_words(sum.part[i], raw::pair_bytes(codes.part[i], inputs.part[i]), raw::splat_int(0x10001));
        raw::pin(sum.part[i]);
    }
}
#endif

#if defined(UNSTALL_AVX2) || defined(UNSTALL_AVX512)
// As portable.h says. All 16 lanes' bytes fit in 256 bits, so they are made float16s together.
INLINE F load_e4m3(const uint8_t* p, int k) {
    const __m256i pairs = _mm256_loadu_si256((const __m256i*)p);
    const __m256i moved = k ? _mm256_srai_epi16(pairs, 1) : _mm256_maddubs_epi16(_mm256_set1_epi16(128), pairs);
    const __m256i halves = _mm256_and_si256(moved, _mm256_set1_epi16(int16_t(0x3F80 - 0x8000)));
#ifdef UNSTALL_AVX512
    return {{_mm512_cvtph_ps(halves)}};
#else
    return {{_mm256_cvtph_ps(_mm256_castsi256_si128(halves)), _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1))}};
#endif
}
#else
PARTWISE(F, load_e4m3(const uint8_t* p, int k), load_e4m3(p + 2 * i * kWidth, k))
#endif

#if defined(UNSTALL_AVX2) && !defined(UNSTALL_VNNI)
#define UNSTALL_TINY_E4M3 1
// The same over 2^120, by moving its bits into a float32's. E4M3's subnormals are then float32's. The even lanes come
// first and then the odd ones, which `interleave_parts` undoes.
INLINE F load_tiny_e4m3(const uint8_t* p, int k) {
    const __m256i pairs = raw::load_int(p);
    const __m256i moved = k ? _mm256_srai_epi16(pairs, 4) : _mm256_maddubs_epi16(_mm256_set1_epi16(16), pairs);
    const __m256i words = raw::bit_and(moved, raw::splat_int(0x87F087F0));
    const __m256i odd = _mm256_blend_epi16(words, _mm256_setzero_si256(), 0x55);
    return {{raw::as_float(raw::shift_left(words, 16)), raw::as_float(odd)}};
}
INLINE F interleave_parts(F x) {
    const __m256 low = _mm256_unpacklo_ps(x.part[0], x.part[1]), high = _mm256_unpackhi_ps(x.part[0], x.part[1]);
    return {{_mm256_permute2f128_ps(low, high, 0x20), _mm256_permute2f128_ps(low, high, 0x31)}};
}
// The pool's threads read subnormals as zeros, except while one of these lasts.
struct ReadingSubnormals {
    const unsigned saved = _mm_getcsr();
    ReadingSubnormals() { _mm_setcsr(saved & ~0x40u); }
    ~ReadingSubnormals() { _mm_setcsr(saved); }
};
#endif

#ifdef UNSTALL_WORD_DOT
PARTWISE(I, high_bytes(I x), high_bytes(x.part[i]))
INLINE void store_words(uint8_t* p, I x) { EACH_PART raw::store_words(p + 2 * i * kWidth, x.part[i]); }
INLINE void add_word_pairs(I& sum, I codes, I inputs) {
    EACH_PART {
        sum.part[i] = raw::dot_words(sum.part[i], codes.part[i], inputs.part[i]);
        raw::pin(sum.part[i]);
    }
}
#endif

#ifdef UNSTALL_BF16
PARTWISE(F, dot_bfloat16(F sum, I a, I b), dot_bfloat16(sum.part[i], a.part[i], b.part[i]))
#endif

INLINE void store(float* p, F x) { EACH_PART raw::store(p + i * kWidth, x.part[i]); }
INLINE void store(Half* p, F x) { EACH_PART raw::store(p + i * kWidth, x.part[i]); }
INLINE void store_int(void* p, I x) { store((float*)p, as_float(x)); }
INLINE void store_bytes(uint8_t* p, I x) { EACH_PART raw::store_bytes(p + i * kWidth, x.part[i]); }
INLINE void pin(I& x) { EACH_PART raw::pin(x.part[i]); }
INLINE void pin(F& x) { EACH_PART raw::pin(x.part[i]); }

// For a whole, aligned cache line that will not be read soon. x86 would fetch it from memory before an ordinary store.
// Other threads are sure to see such stores only after `finish_streaming`.
INLINE void store_stream(float* p, F x) {
#if defined(UNSTALL_AVX512)
    _mm512_stream_ps(p, x.part[0]);
#elif defined(UNSTALL_AVX2)
    EACH_PART _mm256_stream_ps(p + i * kWidth, x.part[i]);
#else
    store(p, x);
#endif
}
INLINE void finish_streaming() {
#if defined(UNSTALL_AVX2) || defined(UNSTALL_AVX512)
    _mm_sfence();
#endif
}

// Stops the compiler from holding values that are in memory in registers too, which it has not got to spare.
INLINE void forget_memory() {
#if defined(UNSTALL_GNU)
    asm volatile("" ::: "memory");
#endif
}

// The same pointer, but loads through it are not merged with earlier ones. With AVX2, a load that is folded into
// another instruction takes neither an instruction nor one of the few registers.
INLINE const uint8_t* reread(const uint8_t* p) {
#if defined(UNSTALL_GNU) && defined(UNSTALL_AVX2)
    asm("" : "+r"(p));
#endif
    return p;
}

INLINE uint32_t at_least(F a, F b) {
    uint32_t bits = 0;
    EACH_PART bits |= raw::at_least(a.part[i], b.part[i]) << i * kWidth;
    return bits;
}

template <int kDistance>
INLINE F swap_lanes(F x) {
    F result;
    EACH_PART {
        if constexpr (kDistance >= kWidth) result.part[i] = x.part[i ^ kDistance / kWidth];
        else result.part[i] = raw::swap_lanes<kDistance>(x.part[i]);
    }
    return result;
}

INLINE float sum_lanes(F x) {
    EACH_PART if (i) x.part[0] = raw::add(x.part[0], x.part[i]);
    return raw::sum_lanes(x.part[0]);
}

INLINE float max_lanes(F x) {
    EACH_PART if (i) x.part[0] = raw::max(x.part[i], x.part[0]);
    return raw::max_lanes(x.part[0]);
}

INLINE float lane(F x, int index) {
    float values[kLanes];
    store(values, x);
    return values[index];
}

// The address is only a hint, and may lie outside any object.
INLINE void prefetch([[maybe_unused]] const void* base, [[maybe_unused]] size_t offset) {
#if defined(UNSTALL_GNU)
    __builtin_prefetch((const void*)(uintptr_t(base) + offset));
#elif defined(UNSTALL_AVX2) || defined(UNSTALL_AVX512)
    _mm_prefetch((const char*)(uintptr_t(base) + offset), _MM_HINT_T0);
#endif
}

// For weights, which come from memory and are read once.
INLINE void prefetch_stream(const void* base, size_t offset, [[maybe_unused]] bool into_l1 = streams_into_l1) {
#if defined(UNSTALL_AVX512)
    if (!into_l1) return _mm_prefetch((const char*)(uintptr_t(base) + offset), _MM_HINT_T1);
#endif
    prefetch(base, offset);
}
