// Exact plain-code stand-ins for the intrinsics that the kernels use beyond AVX2, after Intel's definitions.
#pragma once
#include_next <immintrin.h>

#include <math.h>
#include <stdint.h>
#include <string.h>

namespace stand_in {

union Wide {
    float f[16];
    int32_t i[16];
    uint32_t u[16];
    int16_t words[32];
    uint16_t unsigned_words[32];
    int8_t bytes[64];
    uint8_t unsigned_bytes[64];
    __m256i halves[2];
    __m128i quarters[4];
};

// A type of its own, as the kernels overload on floats and integers.
struct Integers {
    Wide wide;
    Integers() = default;
    Integers(const Wide& x) : wide(x) {}
    operator const Wide&() const { return wide; }
};

#define STAND_IN __attribute__((noinline, unused)) static
#define LANES(name, parameters, count, field, value)        \
    STAND_IN Wide name parameters {                         \
        Wide r{};                                           \
        for (int k = 0; k < count; ++k) r.field[k] = value; \
        return r;                                           \
    }
#define TWO (const Wide& a, const Wide& b)

static inline Wide widen(__m256i x) {
    Wide r{};
    r.halves[0] = x;
    return r;
}
static inline Wide widen(__m128i x) {
    Wide r{};
    r.quarters[0] = x;
    return r;
}
static inline int16_t saturate(int x) { return int16_t(x > 32767 ? 32767 : x < -32768 ? -32768 : x); }
static inline float bfloat16(uint16_t x) {
    Wide r;
    r.u[0] = uint32_t(x) << 16;
    return r.f[0];
}
static inline uint32_t dot(const Wide& a, const Wide& b, int first, int count) {
    int sum = 0;
    for (int k = first; k < first + count; ++k) sum += a.unsigned_bytes[k] * b.bytes[k];
    return uint32_t(sum);
}

STAND_IN Wide load(const void* p) {
    Wide r;
    memcpy(&r, p, sizeof r);
    return r;
}
STAND_IN void store(void* p, const Wide& x) { memcpy(p, &x, sizeof x); }
LANES(splat, (float x), 16, f, x)
LANES(splat, (int x), 16, i, x)
LANES(from_half, (const Wide& a), 16, f, _cvtsh_ss(a.unsigned_words[k]))
LANES(to_half, (const Wide& a), 16, unsigned_words, _cvtss_sh(a.f[k], 0))
LANES(from_unsigned_bytes, (const Wide& a), 16, i, a.unsigned_bytes[k])
LANES(from_bytes, (const Wide& a), 16, i, a.bytes[k])
LANES(to_bytes, (const Wide& a), 16, bytes, int8_t(a.i[k]))
LANES(to_words, (const Wide& a), 16, words, int16_t(a.i[k]))
LANES(to_float, (const Wide& a), 16, f, float(a.i[k]))
LANES(to_int, (const Wide& a), 16, i, _mm_cvtss_si32(_mm_set_ss(a.f[k])))
LANES(add, TWO, 16, f, a.f[k] + b.f[k])
LANES(subtract, TWO, 16, f, a.f[k] - b.f[k])
LANES(multiply, TWO, 16, f, a.f[k] * b.f[k])
LANES(divide, TWO, 16, f, a.f[k] / b.f[k])
LANES(larger, TWO, 16, f, a.f[k] > b.f[k] ? a.f[k] : b.f[k])
LANES(smaller, TWO, 16, f, a.f[k] < b.f[k] ? a.f[k] : b.f[k])
LANES(fused, (const Wide& a, const Wide& b, const Wide& c), 16, f, fmaf(a.f[k], b.f[k], c.f[k]))
LANES(blend, (uint32_t mask, const Wide& a, const Wide& b), 16, u, mask >> k & 1 ? b.u[k] : a.u[k])
LANES(add_int, TWO, 16, u, a.u[k] + b.u[k])
LANES(multiply_int, TWO, 16, u, a.u[k] * b.u[k])
LANES(both, TWO, 16, u, a.u[k] & b.u[k])
LANES(either, TWO, 16, u, a.u[k] | b.u[k])
LANES(differ, TWO, 16, u, a.u[k] ^ b.u[k])
LANES(left, (const Wide& a, int n), 16, u, a.u[k] << n)
LANES(right, (const Wide& a, int n), 16, u, a.u[k] >> n)
LANES(right_words, (const Wide& a, int n), 32, unsigned_words, uint16_t(a.unsigned_words[k] >> n))
LANES(shuffle, (const Wide& a, int order), 16, u, a.u[k / 4 * 4 + (order >> k % 4 * 2 & 3)])
LANES(shuffle_fours, (const Wide& a, const Wide& b, int order), 16, u,
      (k < 8 ? a : b).u[(order >> k / 4 * 2 & 3) * 4 + k % 4])
LANES(shuffle_bytes, TWO, 64, bytes, b.bytes[k] < 0 ? int8_t(0) : a.bytes[k / 16 * 16 + (b.bytes[k] & 15)])
LANES(join_bytes, (const Wide& a, const Wide& b, int half), 64, bytes,
      (k % 2 ? b : a).bytes[k / 16 * 16 + 8 * half + k % 16 / 2])
static inline uint8_t saturate_unsigned(int x) { return uint8_t(x < 0 ? 0 : x > 255 ? 255 : x); }
LANES(narrow_unsigned, TWO, 64, unsigned_bytes, saturate_unsigned((k % 16 < 8 ? a : b).words[k / 16 * 8 + k % 8]))
LANES(repeat_four, (const Wide& a), 16, u, a.u[k % 4])
LANES(add_words, TWO, 32, words, int16_t(a.words[k] + b.words[k]))
LANES(pair_bytes, TWO, 32, words, saturate(int(dot(a, b, 2 * k, 2))))
LANES(pair_words, TWO, 16, u,
      uint32_t(a.words[2 * k] * b.words[2 * k]) + uint32_t(a.words[2 * k + 1] * b.words[2 * k + 1]))
LANES(dot_bytes, (const Wide& c, const Wide& a, const Wide& b), 16, u, c.u[k] + dot(a, b, 4 * k, 4))
LANES(dot_bfloat16, (const Wide& c, const Wide& a, const Wide& b), 16, f,
      fmaf(bfloat16(a.unsigned_words[2 * k]), bfloat16(b.unsigned_words[2 * k]),
           fmaf(bfloat16(a.unsigned_words[2 * k + 1]), bfloat16(b.unsigned_words[2 * k + 1]), c.f[k])))

STAND_IN uint32_t compare(const Wide& a, const Wide& b, int how) {
    if (how != _CMP_LT_OQ && how != _CMP_GE_OQ) __builtin_trap();
    uint32_t mask = 0;
    for (int k = 0; k < 16; ++k) mask |= uint32_t(how == _CMP_LT_OQ ? a.f[k] < b.f[k] : a.f[k] >= b.f[k]) << k;
    return mask;
}

STAND_IN float reduce(Wide x, bool sum) {
    for (int half = 8; half; half /= 2) {
        for (int k = 0; k < half; ++k)
            x.f[k] = sum ? x.f[k] + x.f[k + half] : x.f[k] > x.f[k + half] ? x.f[k] : x.f[k + half];
    }
    return x.f[0];
}

}  // namespace stand_in

// In place of simd/amx.h. They trap where the processor would: on a register with no shape, or on shapes that disagree.
#define UNSTALL_AMX_STAND_INS
namespace amx {

struct State {
    struct {
        uint8_t header[16];
        uint16_t row_bytes[16];
        uint8_t rows[16];
    } shapes;
    stand_in::Wide registers[8][16];
};
static thread_local State state;

STAND_IN int rows_of(int index) {
    if (state.shapes.header[0] != 1 || !state.shapes.rows[index]) __builtin_trap();
    return state.shapes.rows[index];
}

template <class Shapes>
STAND_IN void load_shapes(const Shapes& shapes) {
    state = State{};
    memcpy(&state.shapes, &shapes, sizeof shapes);
}
template <class Shapes>
STAND_IN void store_shapes(Shapes& shapes) {
    memcpy(&shapes, &state.shapes, sizeof shapes);
}
template <int kIndex>
STAND_IN void clear() {
    for (int r = 0; r < rows_of(kIndex); ++r) state.registers[kIndex][r] = stand_in::Wide{};
}
template <int kIndex>
STAND_IN void load(const void* rows, ptrdiff_t stride) {
    for (int r = 0; r < rows_of(kIndex); ++r)
        memcpy(&state.registers[kIndex][r], (const char*)rows + r * stride, state.shapes.row_bytes[kIndex]);
}
template <int kIndex>
STAND_IN void store(void* rows, ptrdiff_t stride) {
    for (int r = 0; r < rows_of(kIndex); ++r)
        memcpy((char*)rows + r * stride, &state.registers[kIndex][r], state.shapes.row_bytes[kIndex]);
}
template <int kSums, int kInputs, int kCodes>
STAND_IN void dot_bytes() {
    const int rows = rows_of(kSums), depth = 4 * rows_of(kCodes), bytes = state.shapes.row_bytes[kSums];
    if (rows_of(kInputs) != rows || state.shapes.row_bytes[kInputs] != depth || state.shapes.row_bytes[kCodes] != bytes)
        __builtin_trap();
    auto& all = state.registers;
    for (int r = 0; r < rows; ++r) {
        for (int k = 0; k < depth; ++k) {
            for (int lane = 0; lane < bytes / 4; ++lane)
                all[kSums][r].u[lane] += uint32_t(all[kInputs][r].bytes[k] * all[kCodes][k / 4].bytes[4 * lane + k % 4]);
        }
    }
}

}  // namespace amx

#undef _mm512_cmp_ps_mask
#undef _mm512_cvtps_ph
#undef _mm512_shuffle_epi32
#undef _mm512_shuffle_f32x4
#undef _mm256_dpbusd_avx_epi32
#undef _mm256_dpwssd_avx_epi32
#define __m512 stand_in::Wide
#define __m512i stand_in::Integers
#define __m512bh stand_in::Integers
#define _mm512_castps_si512(x) (x)
#define _mm512_castsi512_ps(x) (x)
#define _mm512_loadu_ps stand_in::load
#define _mm512_loadu_si512 stand_in::load
#define _mm512_storeu_ps stand_in::store
#define _mm512_stream_ps stand_in::store
#define _mm512_set1_ps stand_in::splat
#define _mm512_set1_epi32 stand_in::splat
#define _mm512_cvtph_ps(x) stand_in::from_half(stand_in::widen(x))
#define _mm512_cvtps_ph(x, nearest) stand_in::to_half(x).halves[0]
#define _mm512_cvtepu8_epi32(x) stand_in::from_unsigned_bytes(stand_in::widen(x))
#define _mm512_cvtepi8_epi32(x) stand_in::from_bytes(stand_in::widen(x))
#define _mm512_cvtepi32_epi8(x) stand_in::to_bytes(x).quarters[0]
#define _mm512_cvtepi32_epi16(x) stand_in::to_words(x).halves[0]
#define _mm512_cvtepi32_ps stand_in::to_float
#define _mm512_cvtps_epi32 stand_in::to_int
#define _mm512_add_ps stand_in::add
#define _mm512_sub_ps stand_in::subtract
#define _mm512_mul_ps stand_in::multiply
#define _mm512_div_ps stand_in::divide
#define _mm512_max_ps stand_in::larger
#define _mm512_min_ps stand_in::smaller
#define _mm512_fmadd_ps stand_in::fused
#define _mm512_cmp_ps_mask stand_in::compare
#define _mm512_mask_blend_ps stand_in::blend
#define _mm512_reduce_add_ps(x) stand_in::reduce(x, true)
#define _mm512_reduce_max_ps(x) stand_in::reduce(x, false)
#define _mm512_add_epi32 stand_in::add_int
#define _mm512_mullo_epi32 stand_in::multiply_int
#define _mm512_and_si512 stand_in::both
#define _mm512_or_si512 stand_in::either
#define _mm512_xor_si512 stand_in::differ
#define _mm512_slli_epi32 stand_in::left
#define _mm512_srli_epi32 stand_in::right
#define _mm512_srli_epi16 stand_in::right_words
#define _mm512_shuffle_epi32 stand_in::shuffle
#define _mm512_shuffle_f32x4 stand_in::shuffle_fours
#define _mm512_shuffle_epi8 stand_in::shuffle_bytes
#define _mm512_unpacklo_epi8(a, b) stand_in::join_bytes(a, b, 0)
#define _mm512_unpackhi_epi8(a, b) stand_in::join_bytes(a, b, 1)
#define _mm512_packus_epi16 stand_in::narrow_unsigned
#define _mm512_broadcast_i32x4(x) stand_in::repeat_four(stand_in::widen(x))
#define _mm512_add_epi16 stand_in::add_words
#define _mm512_maddubs_epi16 stand_in::pair_bytes
#define _mm512_madd_epi16 stand_in::pair_words
#define _mm512_dpbusd_epi32 stand_in::dot_bytes
#define _mm512_dpbf16_ps stand_in::dot_bfloat16
#define _mm256_dpbusd_avx_epi32(c, a, b) \
    stand_in::dot_bytes(stand_in::widen(c), stand_in::widen(a), stand_in::widen(b)).halves[0]
#define _mm512_dpwssd_epi32(c, a, b) stand_in::add_int(c, stand_in::pair_words(a, b))
#define _mm256_dpwssd_avx_epi32(c, a, b) _mm256_add_epi32(c, _mm256_madd_epi16(a, b))
