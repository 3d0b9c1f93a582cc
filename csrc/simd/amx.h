// AMX: eight registers of up to 16 rows by 64 bytes, and the product of two of them.
//
// These are assembly because GCC's intrinsics take no template argument for a register, and some of its versions do not
// tell the optimiser what memory they read.
#pragma once

#ifndef UNSTALL_AMX_STAND_INS  // the tests have them in plain code
namespace amx {

// The shape of each register. All zeros means that none is in use.
INLINE void load_shapes(const AmxShapes& shapes) { asm volatile("ldtilecfg %0" : : "m"(shapes)); }
INLINE void store_shapes(AmxShapes& shapes) { asm volatile("sttilecfg %0" : "=m"(shapes)); }

template <int kRegister>
INLINE void clear() {
    asm volatile("tilezero %%tmm%c0" : : "i"(kRegister));
}

template <int kRegister>
INLINE void load(const void* rows, ptrdiff_t stride) {
    asm volatile("tileloadd (%1,%2,1), %%tmm%c0" : : "i"(kRegister), "r"(rows), "r"(stride) : "memory");
}

template <int kRegister>
INLINE void store(void* rows, ptrdiff_t stride) {
    asm volatile("tilestored %%tmm%c0, (%1,%2,1)" : : "i"(kRegister), "r"(rows), "r"(stride) : "memory");
}

// Adds to each row of the sums what `dot_bytes` would, for that row of the inputs and each row of the codes as a quad.
// Both are signed.
template <int kSums, int kInputs, int kCodes>
INLINE void dot_bytes() {
    asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kInputs), "i"(kCodes));
}

}  // namespace amx
#endif
