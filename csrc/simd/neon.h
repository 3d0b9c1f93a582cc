// 64-bit NEON with the dot product. portable.h says what each operation means.
#pragma once

namespace raw {

using F = float32x4_t;
using I = uint32x4_t;
constexpr int kWidth = 4;
constexpr int kAccumulators = 6;  // 24 of 32 registers
#define UNSTALL_BYTE_DOT 1

INLINE I as_int(F x) { return vreinterpretq_u32_f32(x); }
INLINE F as_float(I x) { return vreinterpretq_f32_u32(x); }
INLINE F load(const float* p) { return vld1q_f32(p); }
INLINE F load(const Half* p) { return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8((const uint8_t*)p))); }
INLINE I load_int(const void* p) { return vreinterpretq_u32_u8(vld1q_u8((const uint8_t*)p)); }
INLINE I load_unsigned_bytes(const uint8_t* p) {
    return vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(read<uint32_t>(p)))));
}
INLINE I load_signed_bytes(const uint8_t* p) {
    return vreinterpretq_u32_s32(vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(read<uint32_t>(p))))));
}
INLINE F load_e4m3(const uint8_t* p, int k) {
    const int16x4_t pairs = vreinterpret_s16_u8(vld1_u8(p)), high = k ? pairs : vshl_n_s16(pairs, 8);
    return vcvt_f32_f16(vreinterpret_f16_s16(vand_s16(vshr_n_s16(high, 1), vdup_n_s16(int16_t(0xBF80)))));
}
INLINE void store(float* p, F x) { vst1q_f32(p, x); }
INLINE void store(Half* p, F x) { vst1_u8((uint8_t*)p, vreinterpret_u8_f16(vcvt_f16_f32(x))); }
INLINE void store_bytes(uint8_t* p, I x) {
    const uint32_t bytes = vget_lane_u32(vreinterpret_u32_u8(vmovn_u16(vcombine_u16(vmovn_u32(x), vmovn_u32(x)))), 0);
    memcpy(p, &bytes, 4);
}
INLINE F splat(float x) { return vdupq_n_f32(x); }
INLINE I splat_int(uint32_t x) { return vdupq_n_u32(x); }

INLINE F add(F a, F b) { return vaddq_f32(a, b); }
INLINE F subtract(F a, F b) { return vsubq_f32(a, b); }
INLINE F multiply(F a, F b) { return vmulq_f32(a, b); }
INLINE F divide(F a, F b) { return vdivq_f32(a, b); }
INLINE F fma(F a, F b, F c) { return vfmaq_f32(c, a, b); }
INLINE F if_less(F a, F b, F yes, F no) { return vbslq_f32(vcltq_f32(a, b), yes, no); }
INLINE F max(F a, F b) { return if_less(b, a, a, b); }  // NEON's own has another rule for NaN
INLINE F min(F a, F b) { return if_less(a, b, a, b); }
INLINE uint32_t at_least(F a, F b) {
    const uint32_t bits[] = {1, 2, 4, 8};
    return vaddvq_u32(vandq_u32(vcgeq_f32(a, b), vld1q_u32(bits)));
}
INLINE float sum_lanes(F x) { return vaddvq_f32(x); }
INLINE float max_lanes(F x) { return vmaxvq_f32(x); }
INLINE F to_float(I x) { return vcvtq_f32_s32(vreinterpretq_s32_u32(x)); }
INLINE I to_int(F x) { return vreinterpretq_u32_s32(vcvtnq_s32_f32(x)); }

template <int kDistance>
INLINE F swap_lanes(F x) {
    return kDistance == 2 ? vextq_f32(x, x, 2) : vrev64q_f32(x);
}

INLINE I add(I a, I b) { return vaddq_u32(a, b); }
INLINE I multiply(I a, I b) { return vmulq_u32(a, b); }
INLINE I bit_and(I a, I b) { return vandq_u32(a, b); }
INLINE I bit_or(I a, I b) { return vorrq_u32(a, b); }
INLINE I bit_xor(I a, I b) { return veorq_u32(a, b); }
INLINE I shift_left(I a, int n) { return vshlq_u32(a, vdupq_n_s32(n)); }
INLINE I shift_right(I a, int n) { return vshlq_u32(a, vdupq_n_s32(-n)); }
INLINE I look_up_bytes(const uint8_t* table, I x) {
    return vreinterpretq_u32_u8(vqtbl1q_u8(vld1q_u8(table), vreinterpretq_u8_u32(x)));
}
INLINE I join_bytes(I low, I high, int half) {
    const uint8x16_t a = vreinterpretq_u8_u32(low), b = vreinterpretq_u8_u32(high);
    return vreinterpretq_u32_u8(half ? vzip2q_u8(a, b) : vzip1q_u8(a, b));
}
INLINE I narrow_words(I first, I second) {
    return vreinterpretq_u32_u8(vuzp1q_u8(vreinterpretq_u8_u32(first), vreinterpretq_u8_u32(second)));
}

INLINE I dot_bytes(I sum, I codes, I inputs) {
    return vreinterpretq_u32_s32(
        vdotq_s32(vreinterpretq_s32_u32(sum), vreinterpretq_s8_u32(codes), vreinterpretq_s8_u32(inputs)));
}

template <class Vector>
INLINE void pin(Vector&) {}

}  // namespace raw
