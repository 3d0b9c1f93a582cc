// GGUF's rarer encodings, in the manner of gguf.h.
#pragma once

// A float16 scale and minimum for each block.
struct HalfScaleAndMinimum : RareScales {
    static constexpr int kBytes = 4 * kLanes, kColumnMultiple = kBlock;
    static constexpr bool kMinimum = true;
    INLINE static F scale(const uint8_t*, const uint8_t* block, int) { return load((const Half*)block); }
    INLINE static F minimum(const uint8_t*, const uint8_t* block, int) { return load((const Half*)block + kLanes); }
    static void put(const CodeBlocks& source, uint8_t*, uint8_t* block) {
        store((Half*)block, source.factor());
        store((Half*)block + kLanes, source.minimum_factor());
    }
};

// The scale and the minimum, then codes as Q4_0 or Q5_0 has them.
template <int kBits>
struct Q_1 : Groups<kBits, HalfScaleAndMinimum> {
    static constexpr int kGgufBytes = 4 + kBlock * kBits / 8;

    static void repack(const RowRecords& file, uint8_t* out) {
        file.copy<2>(0, out);
        file.copy<2>(2, out + 2 * kLanes);
        repack_nibbles<kBits>(file, 4, out + Q_1::kBytes);
    }
};

// The low two bits of a block's codes, of which each 32 bytes hold four blocks'.
INLINE I two_bits(I word, int block) { return word >> block % 4 * 2 & 3 * kEachByte; }

// For runs whose sums fit in 16 bits. VNNI scales one and adds it in one instruction, with the same exact result.
struct ShortSpanDot : SpanDot {
#ifdef UNSTALL_WORD_SUMS
    INLINE static I multiplier(I scale) { return scale & 0xFFFF; }
    INLINE static F gather(F subtotal, I sum, I multiplier) {
        I total = as_int(subtotal);
        add_word_pairs(total, sum, multiplier);
        return as_float(total);
    }
    INLINE static F value(F subtotal) { return to_float(as_int(subtotal)); }
#endif
};

// With a whole minimum for each run, under the span's second factor. They make an exact subtotal of their own, so it
// changes no bit whether a tile weighs them as it goes or at the span's end.
struct FineSpanDot : ShortSpanDot {
    using Chunk = FineSpanChunk;
    static constexpr int kSums = 2;
    INLINE static F minimum_factor(const uint8_t* header) { return zero() - load((const Half*)header + kLanes); }
#ifdef UNSTALL_WORD_SUMS
    INLINE static F minimum(I whole) { return as_float(whole); }
    INLINE static F add_product(F total, F minimum, F sum) { return gather(total, as_int(sum), as_int(minimum)); }
    INLINE static F value_of_minimums(F total) { return value(total); }
#else
    INLINE static F minimum(I whole) { return to_float(whole); }
    INLINE static F add_product(F total, F minimum, F sum) { return fma(minimum, sum, total); }
    INLINE static F value_of_minimums(F total) { return total; }
#endif

    // Adds a run's minimum times the sum of each row's activations there to that row's total.
    template <class Format, int R>
    INLINE static void weigh(Slice block, const Chunk* inputs, ptrdiff_t b, int run, F* totals) {
        const F low = Format::minimum(block.header, block.blocks, run);
        UNROLL
        for (int r = 0; r < R; ++r) totals[r] = add_product(totals[r], low, splat(inputs[r].sums[b * kSums + run]));
    }

    // A single row brings the total that it has `weighed`.
    template <class Format, int R>
    INLINE static void add_minimums(Slice span, const Chunk* inputs, const F* weighed, float* sums) {
        F totals[R];
        UNROLL
        for (int r = 0; r < R; ++r) totals[r] = R == 1 ? *weighed : zero();
        for (int b = 0; R > 1 && b < kSpan / kBlock; ++b) {
            UNROLL
            for (int run = 0; run < kSums; ++run) weigh<Format, R>(blocks_after<Format>(span, b, 0), inputs, b, run, totals);
        }
        const F factor = minimum_factor(span.header);
        UNROLL
        for (int r = 0; r < R; ++r, sums += kLanes)
            store(sums, fma(value_of_minimums(totals[r]) * factor, splat(inputs[r].scales[0]), load(sums)));
    }
};

// For each half of a block, a byte with a scale in its low nibble and in its high one a minimum, which is subtracted.
// Each has a float16 factor for each span.
struct NibbleScales : RareScales {
    static constexpr int kSpanBytes = 4 * kLanes, kPieces = 2, kBytes = kPieces * kLanes, kColumnMultiple = kSpan;
    static constexpr bool kWhole = true, kMinimum = true;
    INLINE static I whole_scale(const uint8_t* block, int piece) {
        return load_unsigned_bytes(block + piece * kLanes) & 15;
    }
    INLINE static F scale(const uint8_t* factors, const uint8_t* block, int piece) {
        return SpanDot::factor(factors) * to_float(whole_scale(block, piece));
    }
    INLINE static I whole_minimum(const uint8_t* block, int piece) {
        return load_unsigned_bytes(block + piece * kLanes) >> 4;
    }
    INLINE static F minimum(const uint8_t* factors, const uint8_t* block, int piece) {
        return FineSpanDot::minimum_factor(factors) * to_float(whole_minimum(block, piece));
    }
    static void put(const CodeBlocks& source, uint8_t* factors, uint8_t* block) {
        store((Half*)factors, source.factor());
        store((Half*)factors + kLanes, source.minimum_factor());
        for (int piece = 0; piece < kPieces; ++piece) {
            uint8_t *both = block + piece * kLanes, minimums[kLanes];
            source.copy_scales(piece, both);
            source.copy_minimums(piece, minimums);
            for (int row = 0; row < kLanes; ++row) both[row] = uint8_t((both[row] & 15) - minimums[row] * 16);
        }
    }
};

// The 16 bytes of scales and minimums, the codes, then the factors.
struct Q2_K : Groups<2, NibbleScales, FineSpanDot> {
    static constexpr int kCodes = 16, kFactors = 80, kGgufBytes = 84;

    static void repack(const RowRecords& file, uint8_t* out) {
        I words[kQuads], quads[kQuads];
        file.copy<2>(kFactors, out);
        file.copy<2>(kFactors + 2, out + 2 * kLanes);
        out += kSpanBytes;
        for (int b = 0; b < kSpan / kBlock; ++b, out += kBlockBytes) {
            if (b % 4 == 0) file.words(kCodes + 8 * b, kQuads, words);
            file.copy<1>(2 * b, out);
            file.copy<1>(2 * b + 1, out + kLanes);
            for (int q = 0; q < kQuads; ++q) quads[q] = two_bits(words[q], b);
            Codes<2>::put(out + kBytes, quads);
        }
    }
};

// Q6_K's scales, as whole numbers for SpanDot.
struct WholeSpanScales : SpanScales {
    static constexpr int kStreamRows = RareScales::kStreamRows;
    static constexpr bool kWhole = true;
    INLINE static I whole_scale(const uint8_t* block, int piece) { return load_signed_bytes(block + piece * kLanes); }
};

// From a scale's low four bits and its top two, which are 32 too high.
INLINE void store_six_bit_scale(uint8_t* out, I low, I top) {
    store_bytes(out, ((low & 15) | (top & 3) << 4) + splat_int(uint32_t(-32)));
}

// The third bits, the low two, the scales' nibbles and their top bits, then the factor.
struct Q3_K : Groups<3, WholeSpanScales, ShortSpanDot> {
    static constexpr int kCodes = 32, kScales = 96, kFactor = 108, kGgufBytes = 110;

    static void repack(const RowRecords& file, uint8_t* out) {
        I thirds[kQuads], words[kQuads], sixes[3], quads[kQuads];
        file.copy<2>(kFactor, out);
        out += kSpanBytes;
        file.words(0, kQuads, thirds);
        file.words(kScales, 3, sixes);
        for (int b = 0; b < kSpan / kBlock; ++b, out += kBlockBytes) {
            if (b % 4 == 0) file.words(kCodes + 8 * b, kQuads, words);
            for (int i = 2 * b; i < 2 * b + 2; ++i) {
                store_six_bit_scale(out + i % 2 * kLanes, sixes[i / 4 % 2] >> (i % 4 * 8 + i / 8 * 4),
                                    sixes[2] >> (i % 4 * 8 + i / 4 * 2));
            }
            for (int q = 0; q < kQuads; ++q) quads[q] = two_bits(words[q], b) | (thirds[q] >> b & kEachByte) << 2;
            Codes<3>::put(out + kBytes, quads);
        }
    }
};

struct Iq4Values {
    static constexpr float kUnits[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
};

// Laid out as Q4_0 is.
struct Iq4Nl : TableGroups<Iq4Values, HalfScale> {
    static constexpr int kStreamRows = RareScales::kStreamRows, kGgufBytes = Q_0<4>::kGgufBytes;
    static void repack(const RowRecords& file, uint8_t* out) { Q_0<4>::repack(file, out); }
};

// A signed scale for each block, under a float16 factor for each span.
struct SpanScale : RareScales {
    static constexpr int kSpanBytes = 2 * kLanes, kBytes = kLanes, kColumnMultiple = kSpan;
    INLINE static F scale(const uint8_t* factors, const uint8_t* block, int) {
        return load((const Half*)factors) * to_float(load_signed_bytes(block));
    }
    static void put(const CodeBlocks& source, uint8_t* factors, uint8_t* block) {
        store((Half*)factors, source.factor());
        source.copy_scales(0, block);
    }
};

// The factor, the scales' top bits and their nibbles, then each block's codes as Q4_0 has them.
struct Iq4Xs : TableGroups<Iq4Values, SpanScale> {
    static constexpr int kCodes = 8, kGgufBytes = 136;

    static void repack(const RowRecords& file, uint8_t* out) {
        file.copy<2>(0, out);
        out += kSpanBytes;
        const I tops = file.word(0) >> 16, lows = file.word(4);
        for (int b = 0; b < kSpan / kBlock; ++b, out += kBlockBytes) {
            store_six_bit_scale(out, lows >> 4 * b, tops >> 2 * b);
            repack_nibbles<4>(file, kCodes + 16 * b, out + kBytes);
        }
    }
};
