// The forms in which a matmul reads its activations. Each is one row's chunk: a run of kColumns columns.
//
// All rows' first chunks come first, then their second, so that a tile finds its rows at fixed distances. A row is
// rounded by itself and in one way, whatever else is in the step.
#pragma once

// How a block's products with codes are summed: in `count` runs, with `centre` taken from every code.
struct Runs {
    int count, centre;
};

struct FloatChunk {
    static constexpr int kColumns = kAccumulators >= 24 ? 128 : 256;  // so that a tile's unpacked weights fit in L1
    float values[kColumns];

    void fill(const float* source, int columns, Runs) { memcpy(values, source, size_t(columns) * sizeof(float)); }
};

// To the nearest, in the high half of each lane.
INLINE I round_to_bfloat16(F x) {
    const I bits = as_int(x), rounded = bits + splat_int(0x7FFF) + (bits >> 16 & 1);
    return as_int(if_less(abs(x), splat(kInfinity), as_float(rounded), x + x)) & 0xFFFF0000;
}

struct Bfloat16Chunk {
    static constexpr int kColumns = 256;
    uint16_t values[kColumns];

    void fill(const float* source, int columns, Runs) {
        for (int i = 0; i < columns; i += kLanes) {
            uint32_t rounded[kLanes];
            store_int(rounded, round_to_bfloat16(load(source + i)));
            for (int j = 0; j < kLanes; ++j) values[i + j] = uint16_t(rounded[j] >> 16);
        }
    }
};

INLINE float largest_of(const float* source, int columns) {
    F largest = zero();
    for (int i = 0; i < columns; i += kLanes) largest = max(abs(load(source + i)), largest);
    return max_lanes(largest);
}

// Rounds to integers so that `top` becomes `limit`, hands them to `put`, and returns their sum.
template <class Put>
INLINE float round_under(float top, const float* source, int columns, float limit, const Put& put) {
    const F inverse = splat(top > 1e-30f ? limit / top : 0);
    F total = zero();
    for (int i = 0; i < columns; i += kLanes) {
        const F code = nearest(load(source + i) * inverse);
        total = total + code;
        put(i, to_int(code));
    }
    return sum_lanes(total);
}

// The same under a scale of the group's own. A NaN or an infinity ends up in the scale.
template <class Put>
INLINE void round_group(const float* source, int columns, float limit, float& scale, float& sum, const Put& put) {
    const float top = largest_of(source, columns);
    sum = round_under(top, source, columns, limit, put);
    scale = top * (1 / limit) + sum * 0;
}

// Joins each lane with the one kDistance from it: `a`'s in the lower of the two, and `b`'s in the upper.
template <int kDistance, class Join>
INLINE F join_lanes(F a, F b, const Join& join) {
    const F numbers = lane_numbers(), partners = swap_lanes<kDistance>(numbers);
    return join(if_less(numbers, partners, a, b), swap_lanes<kDistance>(if_less(numbers, partners, b, a)));
}

// Lane i of the result joins all the lanes of x[i]. That takes half the work of eight reductions.
template <class Join>
INLINE F reduce_eight(const F (&x)[8], const Join& join) {
    const F low = join_lanes<2>(join_lanes<1>(x[0], x[1], join), join_lanes<1>(x[2], x[3], join), join);
    const F high = join_lanes<2>(join_lanes<1>(x[4], x[5], join), join_lanes<1>(x[6], x[7], join), join);
    const F halves = join_lanes<4>(low, high, join);
    return join(halves, swap_lanes<8>(halves));
}

// Signed bytes, with a scale for each block.
struct alignas(32) ByteChunk {
    static constexpr int kColumns = kSpan, kGroup = kBlock, kGroups = kColumns / kGroup;
    uint8_t codes[kColumns];
    float scales[kGroups];
    float sums[kGroups];           // of the rounded values, for the weights' minimums
    uint32_t starts[2 * kGroups];  // of each run's sum, if there is a centre

    // As `round_group` does, but with a lane for each group wherever that has one number.
    INLINE void fill(const float* source, int columns, Runs runs) {
        F each[kGroups];
        UNROLL
        for (int g = 0; g < kGroups; ++g) {
            const float* group = source + g * kGroup;
            each[g] = g * kGroup < columns ? max(abs(load(group + kLanes)), max(abs(load(group)), zero())) : zero();
        }
        const F tops = reduce_eight(each, [](F a, F b) { return max(a, b); });
        float numbers[kLanes];
        store(numbers, if_less(splat(1e-30f), tops, splat(127.f) / tops, zero()));
        forget_memory();
        UNROLL
        for (int g = 0; g < kGroups; ++g) {
            each[g] = zero();
            if (g * kGroup >= columns) continue;
            const F low = nearest(load(source + g * kGroup) * splat(numbers[g]));
            const F high = nearest(load(source + g * kGroup + kLanes) * splat(numbers[g]));
            store_bytes(codes + g * kGroup, to_int(low));
            store_bytes(codes + g * kGroup + kLanes, to_int(high));
            each[g] = low + high;
        }
        const F totals = reduce_eight(each, [](F a, F b) { return a + b; });
        const F steps = tops * splat(1 / 127.f) + totals * zero();
        store(numbers, steps);
        memcpy(scales, numbers, sizeof scales);
        store(numbers, totals * steps);
        memcpy(sums, numbers, sizeof sums);
        fill_starts(columns, runs);
    }

    INLINE void fill_starts(int columns, Runs runs) {
        const int length = kGroup / runs.count;
        for (int run = 0; run < columns / length; ++run)
            starts[run] = runs.centre ? start_of(codes + run * length, length, runs.centre) : 0;
    }

    // Minus `centre` times the sum of a run's bytes. A sum that starts there ends as if `centre` had been taken from
    // each code, which would cost an instruction for each vector of weights.
    INLINE static uint32_t start_of(const uint8_t* run, int length, int centre) {
        constexpr uint64_t kLowBytes = 0x00FF00FF00FF00FF;
        uint64_t pairs = 0;  // four sums of 16 bits, of bytes that are made 128 too high
        for (int i = 0; i < length; i += 8) {
            const uint64_t bytes = read<uint64_t>(run + i) ^ 0x8080808080808080;
            pairs += (bytes & kLowBytes) + (bytes >> 8 & kLowBytes);
        }
        pairs += pairs >> 32;
        const auto start = [&](int shift) { return uint32_t((64 * length - int(pairs >> shift & 0xFFFF)) * centre); };
#ifdef UNSTALL_BYTE_DOT
        return start(0) + start(16);
#else
        return (start(0) & 0xFFFF) | start(16) << 16;
#endif
    }
};

// Rounds a span under one scale, which it returns, and gives the sum of each kGroup codes.
template <int kGroup>
INLINE float round_span(const float* source, uint8_t* codes, float* sums) {
    const float top = largest_of(source, kSpan);
    const F inverse = splat(top > 1e-30f ? 127 / top : 0);
    F spoilt = zero();
    for (int first = 0; first < kSpan / kGroup; first += 8) {
        F each[8];
        UNROLL
        for (int g = 0; g < 8; ++g) {
            each[g] = zero();
            UNROLL
            for (int i = 0; i < kGroup; i += kLanes, source += kLanes, codes += kLanes) {
                const F code = nearest(load(source) * inverse);
                store_bytes(codes, to_int(code));
                each[g] = each[g] + code;
            }
        }
        const F totals = reduce_eight(each, [](F a, F b) { return a + b; });
        float numbers[kLanes];
        store(numbers, totals);
        memcpy(sums + first, numbers, 8 * sizeof(float));
        spoilt = fma(totals, zero(), spoilt);
    }
    return top * (1 / 127.f) + sum_lanes(spoilt);  // keeps a NaN
}

// A whole span under `scales[0]`, which is how llama.cpp rounds for Q4_K and Q5_K. It is coarser, and enough so that
// a file's distribution would otherwise not be the one that its users know.
struct SpanChunk : ByteChunk {
    INLINE void fill(const float* source, int, Runs runs) {
        scales[0] = round_span<kGroup>(source, codes, sums);
        for (float& sum : sums) sum *= scales[0];
        fill_starts(kSpan, runs);
    }
};

// The same with a sum for each half of a block, for weights that have a whole minimum for each. These are not scaled.
struct alignas(32) FineSpanChunk {
    static constexpr int kColumns = kSpan, kGroup = kBlock / 2;
    uint8_t codes[kColumns];
    float sums[kColumns / kGroup];  // with UNSTALL_WORD_SUMS, their bits are integers
    float scales[1];

    INLINE void fill(const float* source, int, Runs) {
        scales[0] = round_span<kGroup>(source, codes, sums);
#ifdef UNSTALL_WORD_SUMS
        store_int(sums, to_int(load(sums)));
#endif
    }
};

#ifndef UNSTALL_BYTE_DOT
// For codes of up to 254. Two neighbours' products saturate their sum unless those two add up to at most 129, so the
// scale allows for that. Its step is about a quarter longer than ByteChunk's, and no longer beside an outlier.
struct PairChunk : ByteChunk {
    INLINE void fill(const float* source, int columns, Runs runs) {
        for (int group = 0; group < columns / kGroup; ++group, source += kGroup) {
            const F low = load(source), high = load(source + kLanes);
            const F pairs = max(abs(low + swap_lanes<1>(low)), abs(high + swap_lanes<1>(high)));
            const float top = max_lanes(max(max(abs(low), abs(high)), pairs * splat(127.f / 128)));
            const float sum = round_under(top, source, kGroup, 127,
                                          [&](int i, I code) { store_bytes(codes + group * kGroup + i, code); });
            scales[group] = top * (1 / 127.f) + sum * 0;
            starts[group] = sum == sum ? uint32_t(int32_t(sum) * -runs.centre) : 0;
        }
    }
};
#endif

#ifdef UNSTALL_WORD_DOT
// For 8-bit codes, whose own error is so small that rounding the activations to bytes would nearly double it. Without
// VNNI this costs nothing, as two products of whole bytes would saturate their 16-bit sum.
template <int kGroupColumns>
struct alignas(32) WordChunk {
    static constexpr int kColumns = kSpan, kGroup = kGroupColumns, kGroups = kColumns / kGroup;
    uint8_t codes[2 * kColumns];
    float scales[kGroups];
    uint32_t starts[kGroups];  // take away what the codes add by being stored 128 too high
    float sums[kGroups];

    void fill(const float* source, int columns, Runs) {
        for (int group = 0, first = 0; first < columns; ++group, first += kGroup) {
            float sum;
            round_group(source + first, least(kGroup, columns - first), 32767, scales[group], sum,
                        [&](int i, I code) { store_words(codes + 2 * (first + i), code); });
            starts[group] = sum == sum ? uint32_t(int32_t(sum) * -128) : 0;
            sums[group] = sum * scales[group];
        }
    }
};
#endif

template <class Chunk, int kRuns = 1, int kCentre = 0>
void prepare(const float* values, int columns, int row, int rows, uint8_t* inputs) {
    const int padded = round_up(columns, kBlock);
    for (int first = 0; first < padded; first += Chunk::kColumns) {
        Chunk& chunk = ((Chunk*)inputs)[size_t(first / Chunk::kColumns) * size_t(rows) + size_t(row)];
        chunk.fill(values + first, least(Chunk::kColumns, padded - first), {kRuns, kCentre});
    }
}
