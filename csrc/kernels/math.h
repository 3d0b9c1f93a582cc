// Functions of each lane, and of whole rows.
#pragma once

constexpr float kInfinity = HUGE_VALF;

constexpr int least(int a, int b) { return a < b ? a : b; }
constexpr int most(int a, int b) { return a > b ? a : b; }

template <int N>
struct Count {
    static constexpr int value = N;
};

// Calls `body` with `count`, from 1 to Max, as a constant.
template <int Max, class Body>
INLINE void with_count(int count, const Body& body) {
    if constexpr (Max > 1) {
        if (count < Max) return with_count<Max - 1>(count, body);
    }
    body(Count<Max>{});
}

INLINE F zero() { return splat(0.f); }
INLINE F abs(F x) { return as_float(as_int(x) & 0x7FFFFFFF); }
INLINE F clamp(F x, float low, float high) { return min(splat(high), max(splat(low), x)); }  // keeps NaN

// 1.5 x 2^23. Floats of that size are one apart, so adding it rounds anything within 2^22 of zero to a whole number.
constexpr float kRounder = 12582912.f;
INLINE F nearest(F x) { return x + splat(kRounder) - splat(kRounder); }

INLINE F lane_numbers() {
    static constexpr float numbers[kLanes] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return load(numbers);
}

INLINE F first_lanes(F x, int count, float rest) {
    return count >= kLanes ? x : if_less(lane_numbers(), splat(float(count)), x, splat(rest));
}

// For x up to 88. Within 2e-7 of the truth, and exactly 0 below -87.7.
// exp(x) = 2^power x exp(r), where r = x - power x ln 2 is small enough for a short polynomial. ln 2 comes in two
// parts, the first of so few bits that its product is exact.
INLINE F exp(F x) {
    x = max(splat(-88.f), x);
    const F shifter = splat(kRounder + 127);  // leaves the power of two's biased exponent in the low bits
    const F shifted = fma(x, splat(1.44269504f), shifter), power = shifted - shifter;
    const F r = fma(power, splat(2.12194440e-4f), fma(power, splat(-0.693359375f), x));
    F series = fma(splat(8.290314e-3f), r, splat(4.189793e-2f));
    series = fma(fma(series, r, splat(1.6667636e-1f)), r, splat(4.999915e-1f));
    series = fma(fma(series, r, splat(9.999997e-1f)), r, splat(1.f));
    return series * as_float(as_int(shifted) << 23);
}

// x / (1 + exp(y))
INLINE F damp(F x, F y) { return x / (splat(1.f) + exp(min(splat(88.f), y))); }

INLINE F soft_cap(F x, float cap) { return splat(cap) - damp(splat(2 * cap), x * splat(2 / cap)); }

// The normal distribution's tail is Abramowitz and Stegun's formula 7.1.26.
INLINE F gelu(F x) {
    const F t = splat(1.f) / fma(abs(x), splat(0.3275911f * 0.70710678f), splat(1.f));
    F series = fma(fma(splat(1.061405429f), t, splat(-1.453152027f)), t, splat(1.421413741f));
    series = fma(fma(series, t, splat(-0.284496736f)), t, splat(0.254829592f));
    const F tail = series * t * splat(0.5f) * exp(x * x * splat(-0.5f));
    return x * if_less(x, zero(), tail, splat(1.f) - tail);
}

INLINE F activate(F x, Activation activation) {
    switch (activation) {
        case Activation::silu: return damp(x, zero() - x);
        case Activation::relu: return max(zero(), x);
        case Activation::gelu: return gelu(x);
        case Activation::gelu_tanh: return damp(x, x * fma(x * x, splat(-0.0713548163f), splat(-1.59576912f)));
        case Activation::relu2: return max(zero(), x) * max(zero(), x);
        default: return x;
    }
}

INLINE F activate_gated(F gate, F up, Activation activation) {
    if (activation != Activation::clamped_swiglu) return up * activate(gate, activation);
    gate = min(splat(7.f), gate);
    return (clamp(up, -7, 7) + splat(1.f)) * damp(gate, gate * splat(-1.702f));
}

void normalize(const float* values, int count, const Norm& norm, float* out) {
    const int padded = round_up(count, kBlock);
    if (norm.kind == NormKind::none) {
        for (int i = 0; i < padded; i += kLanes) store(out + i, first_lanes(load(values + i), count - i, 0));
        return;
    }
    F mean = zero(), squares = zero();
    if (norm.kind == NormKind::layer) {
        for (int i = 0; i < count; i += kLanes) mean = mean + first_lanes(load(values + i), count - i, 0);
        mean = splat(sum_lanes(mean) / float(count));
    }
    for (int i = 0; i < count; i += kLanes) {
        const F x = first_lanes(load(values + i) - mean, count - i, 0);
        squares = fma(x, x, squares);
    }
    const F scale = splat(1 / sqrtf(sum_lanes(squares) / float(count) + norm.epsilon));
    for (int i = 0; i < padded; i += kLanes) {
        const F x = (load(values + i) - mean) * scale * load(norm.weight + i);
        store(out + i, first_lanes(norm.bias ? x + load(norm.bias + i) : x, count - i, 0));
    }
}

void write_row(const float* values, int count, float scale, bool accumulate, float* out) {
    for (int i = 0; i < count; i += kLanes) {
        const F x = load(values + i) * splat(scale);
        store(out + i, accumulate ? load(out + i) + x : x);
    }
}

// out = scale x values x (first + second)
void modulate(const float* values, const float* first, const float* second, int count, float scale, float* out) {
    for (int i = 0; i < count; i += kLanes)
        store(out + i, load(values + i) * ((load(first + i) + load(second + i)) * splat(scale)));
}
