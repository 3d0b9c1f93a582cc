// Rounding keys, values and latents for a KV cache. ir/stores.py defines the 8-bit one.
#pragma once

template <class T>
constexpr bool kCoded = sizeof(T) == 1;

namespace raw {
INLINE F load(const int8_t* p) { return to_float(load_signed_bytes((const uint8_t*)p)); }
}  // namespace raw

INLINE void store_finite(float* p, F x) { store(p, x); }
INLINE void store_finite(Half* p, F x) { store(p, clamp(x, -65504, 65504)); }
INLINE void store_finite(int8_t* p, F x) { store_bytes((uint8_t*)p, to_int(clamp(x, -127, 127))); }

// The orthonormal Hadamard transform of a power of two of values.
void hadamard_run(float* x, int count) {
    const float scale = 1 / sqrtf(float(count));
    if (count < kLanes) {
        for (int distance = 1; distance < count; distance *= 2) {
            for (int i = 0; i < count; i = (i + distance + 1) & ~distance) {
                const float a = x[i], b = x[i + distance];
                x[i] = a + b, x[i + distance] = a - b;
            }
        }
        for (int i = 0; i < count; ++i) x[i] *= scale;
        return;
    }
    for (int i = 0; i < count; i += kLanes)
        store(x + i, butterflies<8>(butterflies<4>(butterflies<2>(butterflies<1>(load(x + i) * splat(scale))))));
    for (int distance = kLanes; distance < count; distance *= 2) {
        for (int i = 0; i < count; i = (i + distance + kLanes) & ~distance) {
            const F a = load(x + i), b = load(x + i + distance);
            store(x + i, a + b);
            store(x + i + distance, a - b);
        }
    }
}

// In runs of powers of two, the longest first. It is its own inverse.
void hadamard(float* x, int size) {
    static_assert(kMaxLatentSize < 2 * kMaxHeadSize);
    for (int count = kMaxHeadSize; count; count /= 2) {
        if (size & count) hadamard_run(x, count), x += count;
    }
}

// NaN if any is not finite. Zeros must follow them, to the end of a vector.
INLINE float largest_size(const float* x, int count) {
    F largest = zero(), spoilt = zero();
    for (int i = 0; i < count; i += kLanes) {
        largest = max(abs(load(x + i)), largest);
        spoilt = fma(load(x + i), zero(), spoilt);
    }
    return max_lanes(largest) + sum_lanes(spoilt);
}

// Returns their scale, and leaves them as multiples of it.
Half divide_by_scale(float* x, int count) {
    Half scale[kLanes];  // a little too large, so that it is not too small once rounded
    store_finite(scale, splat(largest_size(x, count) * (1.001f / 127) + 0x1p-24f));
    const F inverse = splat(1.f) / load(scale);
    for (int i = 0; i < count; i += kLanes) store(x + i, load(x + i) * inverse);
    return scale[0];
}

// A page's two rows of scales lie before its codes.
INLINE Half* first_scales(const void* codes) { return (Half*)((const uint8_t*)codes - kScaleBytes); }
INLINE Half* second_scales(const void* codes) { return first_scales(codes) + kPageSize; }
