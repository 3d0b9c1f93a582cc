// AVX-512, with VNNI and BF16 where the build enables them. portable.h says what each operation means.
#pragma once

namespace raw {

using F = __m512;
using I = __m512i;
constexpr int kWidth = 16;
constexpr int kAccumulators = 24;  // of 32 registers

INLINE I as_int(F x) { return _mm512_castps_si512(x); }
INLINE F as_float(I x) { return _mm512_castsi512_ps(x); }
INLINE F load(const float* p) { return _mm512_loadu_ps(p); }
INLINE F load(const Half* p) { return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i*)p)); }
INLINE I load_int(const void* p) { return _mm512_loadu_si512(p); }
INLINE I load_unsigned_bytes(const uint8_t* p) { return _mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i*)p)); }
INLINE I load_signed_bytes(const uint8_t* p) { return _mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i*)p)); }
INLINE void store(float* p, F x) { _mm512_storeu_ps(p, x); }
INLINE void store(Half* p, F x) { _mm256_storeu_si256((__m256i*)p, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
INLINE void store_bytes(uint8_t* p, I x) { _mm_storeu_si128((__m128i*)p, _mm512_cvtepi32_epi8(x)); }
INLINE F splat(float x) { return _mm512_set1_ps(x); }
INLINE I splat_int(uint32_t x) { return _mm512_set1_epi32(int(x)); }

INLINE F add(F a, F b) { return _mm512_add_ps(a, b); }
INLINE F subtract(F a, F b) { return _mm512_sub_ps(a, b); }
INLINE F multiply(F a, F b) { return _mm512_mul_ps(a, b); }
INLINE F divide(F a, F b) { return _mm512_div_ps(a, b); }
INLINE F fma(F a, F b, F c) { return _mm512_fmadd_ps(a, b, c); }
INLINE F max(F a, F b) { return _mm512_max_ps(a, b); }
INLINE F min(F a, F b) { return _mm512_min_ps(a, b); }
INLINE F if_less(F a, F b, F yes, F no) { return _mm512_mask_blend_ps(_mm512_cmp_ps_mask(a, b, _CMP_LT_OQ), no, yes); }
INLINE uint32_t at_least(F a, F b) { return _mm512_cmp_ps_mask(a, b, _CMP_GE_OQ); }
INLINE float sum_lanes(F x) { return _mm512_reduce_add_ps(x); }
INLINE float max_lanes(F x) { return _mm512_reduce_max_ps(x); }
INLINE F to_float(I x) { return _mm512_cvtepi32_ps(x); }
INLINE I to_int(F x) { return _mm512_cvtps_epi32(x); }

template <int kDistance>
INLINE F swap_lanes(F x) {
    if constexpr (kDistance >= 4) return _mm512_shuffle_f32x4(x, x, kDistance == 8 ? 0x4E : 0xB1);
    else return as_float(_mm512_shuffle_epi32(as_int(x), kDistance == 2 ? _MM_PERM_BADC : _MM_PERM_CDAB));
}

INLINE I add(I a, I b) { return _mm512_add_epi32(a, b); }
INLINE I multiply(I a, I b) { return _mm512_mullo_epi32(a, b); }
INLINE I bit_and(I a, I b) { return _mm512_and_si512(a, b); }
INLINE I bit_or(I a, I b) { return _mm512_or_si512(a, b); }
INLINE I bit_xor(I a, I b) { return _mm512_xor_si512(a, b); }
INLINE I shift_left(I a, int n) { return _mm512_slli_epi32(a, uint8_t(n)); }
INLINE I shift_right(I a, int n) { return _mm512_srli_epi32(a, uint8_t(n)); }
INLINE I look_up_bytes(const uint8_t* table, I x) {
    return _mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i*)table)), x);
}
INLINE I join_bytes(I low, I high, int half) {
    return half ? _mm512_unpackhi_epi8(low, high) : _mm512_unpacklo_epi8(low, high);
}
INLINE I narrow_words(I first, I second) { return _mm512_packus_epi16(first, second); }

#ifdef UNSTALL_VNNI
#define UNSTALL_BYTE_DOT 1
INLINE I dot_bytes(I sum, I codes, I inputs) { return _mm512_dpbusd_epi32(sum, codes, inputs); }
INLINE I dot_words(I sum, I codes, I inputs) { return _mm512_dpwssd_epi32(sum, codes, inputs); }
#else
INLINE I pair_bytes(I codes, I inputs) { return _mm512_maddubs_epi16(codes, inputs); }
INLINE I pair_words(I a, I b) { return _mm512_madd_epi16(a, b); }
INLINE I add_words(I a, I b) { return _mm512_add_epi16(a, b); }
INLINE I dot_words(I sum, I codes, I inputs) { return add(sum, pair_words(codes, inputs)); }
#endif

#define UNSTALL_WORD_DOT 1
INLINE I high_bytes(I x) { return _mm512_srli_epi16(x, 8); }
INLINE void store_words(uint8_t* p, I x) {
    _mm256_storeu_si256((__m256i*)p, _mm512_cvtepi32_epi16(_mm512_shuffle_epi32(x, _MM_PERM_DBCA)));
}

#ifdef UNSTALL_BF16
INLINE F dot_bfloat16(F sum, I a, I b) { return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b); }
#endif

template <class Vector>
INLINE void pin([[maybe_unused]] Vector& x) {
#if defined(UNSTALL_GNU) && defined(__AVX512F__)
    asm volatile("" : "+v"(x));
#endif
}

}  // namespace raw
