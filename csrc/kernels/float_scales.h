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
