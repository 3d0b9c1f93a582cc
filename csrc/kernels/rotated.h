// Eight-bit codes that multiply as fast as four-bit ones.
//
// Products of whole bytes soon overflow a 16-bit sum, and without VNNI, widening them early doubles a matmul's cost.
// But a sum is at most the product of the two vectors' lengths. So a block of weights or of activations is scaled by
// its length, not only by its largest value, and then all of it fits in one run. That wastes least when the values are
// of a size, so both are first rotated by a Hadamard matrix, which leaves their dot product as it was.
#pragma once

// Each of a lane's two sums takes 16 of a block's columns, so rounding adds at most 2 to their length. The inputs' is a
// multiple of 4, so that a lone outlier, which becomes 32 values of a quarter of that length, is not rounded at all.
constexpr int kInputLength = 180, kWeightLength = 178;
static_assert((kInputLength + 2) * (kWeightLength + 2) <= INT16_MAX);
// Two neighbours are first multiplied by codes that count from 0, and that sum saturates where the others wrap round.
constexpr int kLargestWeight = 114, kLargestInputPair = 142;
static_assert(2 * kLargestWeight * (kLargestInputPair + 1) <= INT16_MAX);

// One stage of the Hadamard transform: lanes that are kDistance apart become their sum and their difference.
template <int kDistance>
INLINE F butterflies(F x) {
    static constexpr float kAll[] = {1, -1, 1, -1, 1, -1, 1, -1, 1, -1, 1, -1, 1, -1, 1, -1,  //
                                     1, 1, -1, -1, 1, 1, -1, -1, 1, 1, -1, -1, 1, 1, -1, -1,  //
                                     1, 1, 1, 1, -1, -1, -1, -1, 1, 1, 1, 1, -1, -1, -1, -1,  //
                                     1, 1, 1, 1, 1, 1, 1, 1, -1, -1, -1, -1, -1, -1, -1, -1};
    return fma(x, load(kAll + least(kDistance / 2, 3) * kLanes), swap_lanes<kDistance>(x));
}

// Twice over, this multiplies by kBlock.
INLINE void rotate_block(F& low, F& high) {
    const F sum = low + high, difference = low - high;
    low = butterflies<8>(butterflies<4>(butterflies<2>(butterflies<1>(sum))));
    high = butterflies<8>(butterflies<4>(butterflies<2>(butterflies<1>(difference))));
}

INLINE F square(F x) { return x * x; }
constexpr float inverse_square(int limit) { return 1.f / float(limit * limit); }

struct RotatedScale : RowFactor {
    static constexpr int kHeaderBytes = kVectorBytes, kBytes = kLanes;
    static constexpr bool kRotated = true;
    static constexpr bool kTakesCodes = false;  // an importer's are of values that were not rotated
    INLINE static I scale(const uint8_t*, const uint8_t* block, int) { return load_unsigned_bytes(block); }
};

using RotatedInt8 = Groups<8, RotatedScale, ByteDot, kLargestWeight>;

// In stages over the whole chunk, as each block's work is one long chain.
INLINE void fill_rotated(ByteChunk& chunk, const float* source, int blocks) {
    float rotated[kSpan], inverses[kSpan / kBlock];
    for (int b = 0; b < blocks; ++b) {
        F low = load(source + b * kBlock), high = load(source + b * kBlock + kLanes);
        rotate_block(low, high);
        store(rotated + b * kBlock, low);
        store(rotated + b * kBlock + kLanes, high);
    }
    for (int b = 0; b < blocks; ++b) {
        const F low = load(rotated + b * kBlock), high = load(rotated + b * kBlock + kLanes);
        const F pairs = max(square(low + swap_lanes<1>(low)), square(high + swap_lanes<1>(high)));
        F lengths = square(low) + square(high);
        lengths = lengths + swap_lanes<8>(lengths);
        lengths = lengths + swap_lanes<4>(lengths);
        lengths = lengths + swap_lanes<1>(lengths);
        // The least step that keeps each value, each pair and each sum's length within its limit.
        const F bound = max(max(square(low), square(high)) * splat(inverse_square(127)),
                            pairs * splat(inverse_square(kLargestInputPair)));
        const float step = sqrtf(max_lanes(max(bound, lengths * splat(inverse_square(kInputLength)))));
        chunk.scales[b] = step + rotated[b * kBlock] * 0;  // rotation has spread any NaN or infinity to every value
        inverses[b] = step > 1e-17f ? 1 / step : 0;
    }
    for (int i = 0; i < blocks * kBlock; i += kLanes)
        store_bytes(chunk.codes + i, to_int(load(rotated + i) * splat(inverses[i / kBlock])));
    for (int b = 0; b < blocks; ++b)
        chunk.starts[b] = ByteChunk::start_of(chunk.codes + b * kBlock, kBlock, RotatedInt8::kInputRuns.centre);
}

void prepare_rotated(const float* values, int columns, int row, int rows, uint8_t* inputs) {
    for (int first = 0; first < columns; first += kSpan) {
        fill_rotated(((ByteChunk*)inputs)[size_t(first / kSpan) * size_t(rows) + size_t(row)], values + first,
                     divide_up(least(kSpan, columns - first), kBlock));
    }
}

void decode_rotated_row(const Matrix& matrix, int row, float* values) {
    decode_row<RotatedInt8>(matrix, row, values);
    for (int first = 0; first < matrix.columns; first += kBlock) {
        F low = load(values + first), high = load(values + first + kLanes);
        rotate_block(low, high);
        store(values + first, low);
        store(values + first + kLanes, high);
    }
}

// Rotates a block that has a vector for each column, and returns the least step that keeps its codes within bounds.
F rotate_weights(float* columns) {
    const auto at = [&](int k) { return load(columns + k * kLanes); };
    for (int distance = 1; distance < kBlock; distance *= 2) {
        for (int k = 0; k < kBlock; k = (k + distance + 1) & ~distance) {
            const F a = at(k) * splat(0.5f), b = at(k + distance) * splat(0.5f);
            store(columns + k * kLanes, a + b);
            store(columns + (k + distance) * kLanes, a - b);
        }
    }
    F largest = zero(), lengths[2] = {zero(), zero()};
    for (int k = 0; k < kBlock; ++k) largest = max(abs(at(k)), largest);
    const F inverse = inverse_of(largest);
    for (int k = 0; k < kBlock; ++k) lengths[k / 2 % 2] = lengths[k / 2 % 2] + square(at(k) * inverse);
    float length[kLanes];
    store(length, max(lengths[0], lengths[1]));
    for (float& each : length) each = sqrtf(each);
    return largest * max(splat(1.f / kLargestWeight), load(length) * splat(1.f / kWeightLength));
}

// Scales that are nearly alike round quite differently, and the luckiest of a few has a sixth less squared error.
void pack_rotated(const PackTask& task) {
    constexpr int kTries = 6;
    float* steps = read_columns(task);
    const int blocks = divide_up(task.columns, kBlock);
    F top_step = zero();
    for (int b = 0; b < blocks; ++b) {
        store(steps + b * kLanes, rotate_weights(task.scratch + size_t(b) * kBlock * kLanes));
        top_step = max(load(steps + b * kLanes), top_step);
    }
    const F factor = top_step / splat(255 - kTries);
    store_factor(task, factor);
    for (int b = 0; b < blocks; ++b) {
        const Group group(task, b);
        F scale = code_between(load(steps + b * kLanes) * inverse_of(factor) + splat(0.501f), 1, 256 - kTries);
        F best = scale, least_error = splat(kInfinity);
        for (int attempt = 0; attempt < kTries; ++attempt, scale = scale + splat(1.f)) {
            const F inverse = inverse_of(scale * factor);
            F error = zero();
            for (int k = 0; k < kBlock; ++k) {
                const F exact = group.at(k) * inverse;
                error = error + square(exact - nearest(exact));
            }
            error = error * square(scale);
            best = if_less(error, least_error, scale, best);
            least_error = min(error, least_error);
        }
        uint8_t* block = task.panel + RotatedInt8::kHeaderBytes + size_t(b) * RotatedInt8::kBlockBytes;
        store_bytes(block, unsigned_byte(best));
        group.put_codes<8>(inverse_of(best * factor), splat(kLargestWeight), block + RotatedInt8::kBytes);
    }
}
