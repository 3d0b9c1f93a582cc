// AVX2 with FMA and F16C, and AVX-VNNI where the build enables it. portable.h says what each operation means.
#pragma once

namespace raw {

using F = __m256;
using I = __m256i;
constexpr int kWidth = 8;
constexpr int kAccumulators = 6;  // 12 of 16 registers

INLINE I as_int(F x) { return _mm256_castps_si256(x); }
INLINE F as_float(I x) { return _mm256_castsi256_ps(x); }
INLINE F load(const float* p) { return _mm256_loadu_ps(p); }
INLINE F load(const Half* p) { return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)p)); }
INLINE I load_int(const void* p) { return _mm256_loadu_si256((const I*)p); }
INLINE I load_unsigned_bytes(const uint8_t* p) { return _mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)p)); }
INLINE I load_signed_bytes(const uint8_t* p) { return _mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)p)); }
INLINE void store(float* p, F x) { _mm256_storeu_ps(p, x); }
INLINE void store(Half* p, F x) { _mm_storeu_si128((__m128i*)p, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
INLINE __m128i narrow(I x) { return _mm_packs_epi32(_mm256_castsi256_si128(x), _mm256_extracti128_si256(x, 1)); }
INLINE void store_bytes(uint8_t* p, I x) { _mm_storel_epi64((__m128i*)p, _mm_packs_epi16(narrow(x), narrow(x))); }
INLINE F splat(float x) { return _mm256_set1_ps(x); }
INLINE I splat_int(uint32_t x) { return _mm256_set1_epi32(int(x)); }

INLINE F add(F a, F b) { return _mm256_add_ps(a, b); }
INLINE F subtract(F a, F b) { return _mm256_sub_ps(a, b); }
INLINE F multiply(F a, F b) { return _mm256_mul_ps(a, b); }
INLINE F divide(F a, F b) { return _mm256_div_ps(a, b); }
INLINE F fma(F a, F b, F c) { return _mm256_fmadd_ps(a, b, c); }
INLINE F max(F a, F b) { return _mm256_max_ps(a, b); }
INLINE F min(F a, F b) { return _mm256_min_ps(a, b); }
INLINE F if_less(F a, F b, F yes, F no) { return _mm256_blendv_ps(no, yes, _mm256_cmp_ps(a, b, _CMP_LT_OQ)); }
INLINE uint32_t at_least(F a, F b) { return uint32_t(_mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_GE_OQ))); }
INLINE F to_float(I x) { return _mm256_cvtepi32_ps(x); }
INLINE I to_int(F x) { return _mm256_cvtps_epi32(x); }

template <int kDistance>
INLINE F swap_lanes(F x) {
    if constexpr (kDistance == 4) return _mm256_permute2f128_ps(x, x, 1);
    else return _mm256_permute_ps(x, kDistance == 2 ? 0x4E : 0xB1);
}

INLINE float sum_lanes(F x) {
    __m128 half = _mm_add_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
    half = _mm_add_ps(half, _mm_movehl_ps(half, half));
    return _mm_cvtss_f32(_mm_add_ss(half, _mm_movehdup_ps(half)));
}

INLINE float max_lanes(F x) {
    __m128 half = _mm_max_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
    half = _mm_max_ps(half, _mm_movehl_ps(half, half));
    return _mm_cvtss_f32(_mm_max_ss(half, _mm_movehdup_ps(half)));
}

INLINE I add(I a, I b) { return _mm256_add_epi32(a, b); }
INLINE I multiply(I a, I b) { return _mm256_mullo_epi32(a, b); }
INLINE I bit_and(I a, I b) { return _mm256_and_si256(a, b); }
INLINE I bit_or(I a, I b) { return _mm256_or_si256(a, b); }
INLINE I bit_xor(I a, I b) { return _mm256_xor_si256(a, b); }
INLINE I shift_left(I a, int n) { return _mm256_slli_epi32(a, n); }
INLINE I shift_right(I a, int n) { return _mm256_srli_epi32(a, n); }
INLINE I look_up_bytes(const uint8_t* table, I x) {
    return _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i*)table)), x);
}
INLINE I join_bytes(I low, I high, int half) {
    return half ? _mm256_unpackhi_epi8(low, high) : _mm256_unpacklo_epi8(low, high);
}
INLINE I narrow_words(I first, I second) { return _mm256_packus_epi16(first, second); }

#ifdef UNSTALL_VNNI
#define UNSTALL_BYTE_DOT 1
INLINE I dot_bytes(I sum, I codes, I inputs) { return _mm256_dpbusd_avx_epi32(sum, codes, inputs); }
INLINE I dot_words(I sum, I codes, I inputs) { return _mm256_dpwssd_avx_epi32(sum, codes, inputs); }
#else
INLINE I pair_bytes(I codes, I inputs) { return _mm256_maddubs_epi16(codes, inputs); }
INLINE I pair_words(I a, I b) { return _mm256_madd_epi16(a, b); }
INLINE I add_words(I a, I b) { return _mm256_add_epi16(a, b); }
INLINE I dot_words(I sum, I codes, I inputs) { return add(sum, pair_words(codes, inputs)); }
#endif

#define UNSTALL_WORD_DOT 1
INLINE I high_bytes(I x) { return _mm256_srli_epi16(x, 8); }
// Each four lanes go out in the order 0, 2, 1, 3, to meet a code word's low bytes and then its high bytes.
INLINE void store_words(uint8_t* p, I x) { _mm_storeu_si128((__m128i*)p, narrow(_mm256_shuffle_epi32(x, 0xD8))); }

// Stops the compiler from regrouping a chain of sums, which makes it run out of registers.
template <class Vector>
INLINE void pin([[maybe_unused]] Vector& x) {
#if defined(UNSTALL_GNU)
    asm volatile("" : "+x"(x));
#endif
}

}  // namespace raw
