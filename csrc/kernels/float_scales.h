// The encodings of quantised safetensors files, whose scales are floats.
//
// Most have a float32 factor for each 32, 64 or 128 columns. One format serves all three, by `Slice::shift`.
#pragma once

struct FloatFactor : RareScales {
    static constexpr int kSharedBytes = kVectorBytes, kBytes = 0;
    INLINE static F scale(const uint8_t* shared, const uint8_t*, int) { return load((const float*)shared); }
    static void put(const CodeBlocks& source, uint8_t* shared, uint8_t*) { store((float*)shared, source.factor()); }
};

// value = factor x (code - zero)
struct FactorAndZero : FloatFactor {
    static constexpr int kSharedBytes = kVectorBytes + kLanes;
    static constexpr bool kMinimum = true;
    INLINE static F minimum(const uint8_t* shared, const uint8_t*, int) {
        return (zero() - load((const float*)shared)) * to_float(load_unsigned_bytes(shared + kVectorBytes));
    }
    static void put(const CodeBlocks& source, uint8_t* shared, uint8_t* block) {
        FloatFactor::put(source, shared, block);
        source.copy_zeros(shared + kVectorBytes);
    }
};

using Int4Groups = Groups<4, FloatFactor>;
using Uint4Groups = Groups<4, FactorAndZero>;
// It serves codes with no zero point too, as a byte of 128 for each group costs them less than 2%.
using Uint8Groups = Groups<8, FactorAndZero, EightBitDot>;

// NF4's values are not whole multiples of any unit. In this one, the nearest that are differ by at most 0.004, where
// the values are 0.08 or more apart. Rounding an activation changes a product as much.
struct Nf4Values {
    static constexpr float kOne = 112;
    static constexpr float kUnits[16] = {
        -kOne, -0.69619280f * kOne, -0.52507305f * kOne, -0.39491749f * kOne,
        -0.28444138f * kOne, -0.18477343f * kOne, -0.09105004f * kOne, 0,
        0.07958030f * kOne, 0.16093020f * kOne, 0.24611230f * kOne, 0.33791524f * kOne,
        0.44070983f * kOne, 0.56261700f * kOne, 0.72295684f * kOne, kOne};
};

struct Nf4Factor : FloatFactor {
    static void put(const CodeBlocks& source, uint8_t* shared, uint8_t*) {
        store((float*)shared, source.factor() / splat(Nf4Values::kOne));
    }
};

using Nf4 = TableGroups<Nf4Values, Nf4Factor>;

// An 8-bit float for each half of a block, under a factor for each row. A file's has a sign bit that it never uses.
// Here that is a fifth bit of the exponent, so none is subnormal, and a shift and an add make a float32 of it.
struct ByteFloatScales : RareScales {
    static constexpr int kHeaderBytes = kVectorBytes, kPieces = 2, kBytes = kPieces * kLanes;
    static constexpr uint32_t kLeast = (127 - 9) << 23;  // the bits of 2^-9, which a byte of 0 stands for
    INLINE static F scale(const uint8_t*, const uint8_t* block, int piece) {
        return as_float((load_unsigned_bytes(block + piece * kLanes) << 20) + splat_int(kLeast));
    }
    INLINE static F finish(const uint8_t* header, F sum) { return sum * load((const float*)header); }
};

struct Nvfp4 : Groups<4, ByteFloatScales, ByteDot, DoubledE2m1::kMiddle, DoubledE2m1> {
    static void put(const CodeBlocks& source, uint8_t* header, uint8_t* block) {
        store((float*)header, source.factor() * splat(0.5f));  // the codes are doubled
        I quads[kQuads];
        source.words(offsetof(CodeBlock, codes), kQuads, quads);
        for (int piece = 0; piece < kPieces; ++piece) {
            uint8_t* scales = block + piece * kLanes;
            source.copy_scales(piece, scales);
            const I e4m3 = load_unsigned_bytes(scales) & 0x7F;
            const F count = to_float(e4m3), normal = as_float((e4m3 << 20) + splat_int((127 - 7) << 23));
            const F size = if_less(count, splat(8), max(count, splat(1.f)) * as_float(splat_int(kLeast)), normal);
            store_bytes(scales, unsigned_byte(to_float((as_int(size) + splat_int(0 - kLeast)) >> 20)));
            // No byte stands for a scale of 0, so its codes become zeros instead.
            const I kept = to_int(min(count, splat(1.f)));
            for (int q = piece * kQuads / 2; q < (piece + 1) * kQuads / 2; ++q) quads[q] = quads[q] * kept;
        }
        Codes<4>::put(block + kBytes, quads);
    }
};

// value = factor x an 8-bit float. These span too wide a range for integers, so they meet float32 activations.
// A block has each pair of columns together. Unpacked, it is a vector for each column and then its factor.
template <bool kUnpacked>
struct ByteFloats : FormatDefaults {
    using Chunk = FloatChunk;
    using Unpacked = ByteFloats<true>;
    static constexpr int kSharedBytes = kUnpacked ? 0 : kVectorBytes, kPairBytes = 2 * kLanes;
    static constexpr int kBlockBytes = kUnpacked ? (kBlock + 1) * kVectorBytes : kBlock * kLanes;
    static constexpr int kTilePanels = Float32::kTilePanels, kStreamRows = RareScales::kStreamRows;
    static constexpr bool kTakesCodes = true;

    static void put(const CodeBlocks& source, uint8_t* shared, uint8_t* block) {
        store((float*)shared, source.factor() * splat(256));  // for `load_e4m3`
        for (int k = 0; k < kBlock; k += 2) source.copy<2>(int(offsetof(CodeBlock, codes)) + k, block + k * kLanes);
    }
    INLINE static F column(const uint8_t* block, ptrdiff_t pair, int k) {
        if (kUnpacked) return load((const float*)block + (2 * pair + k) * kLanes);
        return load_e4m3(block + pair * kPairBytes, k);
    }
    INLINE static F factor(const uint8_t* shared, const uint8_t* block) {
        return load(kUnpacked ? (const float*)block + kBlock * kLanes : (const float*)shared);
    }
    INLINE static F value(const uint8_t* shared, const uint8_t* block, int k) {
        return column(block, k / 2, k % 2) * factor(shared, block);
    }
    INLINE static void unpack(const uint8_t* shared, const uint8_t* block, uint8_t* out) {
        for (int pair = 0; pair < kBlock / 2; ++pair)
            Float32Pairs::put(out + 2 * pair * kVectorBytes, column(block, pair, 0), column(block, pair, 1));
        store((float*)out + kBlock * kLanes, factor(shared, block));
    }

    template <int P, int R, bool kStream>
    NOINLINE static void tile(const Slice* slices, int blocks, const Chunk* inputs, float* sums) {
        for (ptrdiff_t b = 0; b < blocks; ++b) {
            Slice block[P];
            F run[P][R];
            UNROLL
            for (int p = 0; p < P; ++p) {
                block[p] = blocks_after<ByteFloats>(slices[p], b, slices->shift);
                if (kStream) prefetch_ahead<kCacheLine, P>(block[p].blocks + kBlockBytes);  // the next factors
                UNROLL
                for (int r = 0; r < R; ++r) run[p][r] = zero();
            }
            NO_UNROLL
            for (ptrdiff_t pair = 0; pair < kBlock / 2; pair += 2) {  // a cache line of each panel
                UNROLL
                for (int k = 0; k < 4; ++k) {
                    UNROLL
                    for (int p = 0; p < P; ++p) {
                        if (kStream && k == 0) prefetch_ahead<kCacheLine, P>(block[p].blocks + pair * kPairBytes);
                        const F weights = column(block[p].blocks, pair + k / 2, k % 2);
                        UNROLL
                        for (int r = 0; r < R; ++r)
                            run[p][r] = fma(weights, splat(inputs[r].values[b * kBlock + 2 * pair + k]), run[p][r]);
                    }
                }
            }
            UNROLL
            for (int p = 0; p < P; ++p) UNROLL
            for (int r = 0; r < R; ++r) {
                float* sum = sums + p * kPanelSums + r * kLanes;
                store(sum, fma(run[p][r], factor(block[p].header, block[p].blocks), load(sum)));
            }
        }
    }
};

using Fp8 = ByteFloats<false>;
