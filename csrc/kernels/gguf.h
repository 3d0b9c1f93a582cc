// GGUF's encodings, and a short cut from a file's rows to a panel. Bits move, and no value changes.
//
// Each `repack` gives the panel that `pack_codes` gives after quant/gguf_blocks.py has unpacked the same bytes, several
// times sooner. An encoding needs none. In the comments on a file's layout, a block is still 32 columns.
#pragma once

INLINE I nibbles(I word, int high) { return word >> 4 * high & 0x0F * kEachByte; }

struct GgufScales : ScalesDefaults {
    static constexpr int kStreamRows = 6;  // taller tiles for six formats would take minutes to compile
};

// A float16 for each block, which comes first in the file too.
struct HalfScale : GgufScales {
    static constexpr int kBytes = 2 * kLanes, kColumnMultiple = kBlock;
    INLINE static F scale(const uint8_t*, const uint8_t* block, int) { return load((const Half*)block); }
    static void put(const CodeBlocks& source, uint8_t*, uint8_t* block) { store((Half*)block, source.factor()); }
};

// 16 bytes, whose low nibbles are the first 16 codes. Any fifth bits come before them, in order.
template <int kBits>
void repack_nibbles(const RowRecords& file, int offset, uint8_t* out) {
    I words[kQuads / 2], quads[kQuads];
    file.words(kBits == 5 ? offset + 4 : offset, kQuads / 2, words);
    const I fifths = kBits == 5 ? file.word(offset) : splat_int(0);
    for (int q = 0; q < kQuads; ++q) {
        quads[q] = nibbles(words[q % 4], q / 4);
        // The multiplication puts a copy of each of four bits at the bottom of a byte of its own.
        if (kBits == 5) quads[q] = quads[q] | ((fifths >> 4 * q & 15) * splat_int(0x204081) & kEachByte) << 4;
    }
    Codes<kBits>::put(out, quads);
}

template <int kBits>
struct Q_0 : Groups<kBits, HalfScale> {
    static constexpr int kGgufBytes = 2 + kBlock * kBits / 8;

    static void repack(const RowRecords& file, uint8_t* out) {
        file.copy<2>(0, out);
        repack_nibbles<kBits>(file, 2, out + HalfScale::kBytes);
    }
};

struct Q8_0 : Groups<8, HalfScale, EightBitDot> {
    static constexpr int kGgufBytes = 2 + kBlock;

    static void repack(const RowRecords& file, uint8_t* out) {
        I quads[kQuads];
        file.copy<2>(0, out);
        for (int q = 0; q < kQuads; ++q) quads[q] = file.word(2 + 4 * q) ^ splat_int(128 * kEachByte);
        Codes<8>::put(out + HalfScale::kBytes, quads);
    }
};

// A scale and a minimum for each block, under two float16 factors for each span. The file gives them six bits and a
// panel eight, which takes 3% more memory and no unpacking.
struct SpanScaleAndMinimum : GgufScales {
    static constexpr int kSpanBytes = 4 * kLanes, kBytes = 2 * kLanes, kColumnMultiple = kSpan;
    static constexpr bool kWhole = true, kMinimum = true;
    INLINE static I whole_scale(const uint8_t* block, int) { return load_unsigned_bytes(block); }
    INLINE static F scale(const uint8_t* factors, const uint8_t* block, int piece) {
        return SpanDot::factor(factors) * to_float(whole_scale(block, piece));
    }
    INLINE static F minimum(const uint8_t* factors, const uint8_t* block, int) {
        return load((const Half*)factors + kLanes) * to_float(load_signed_bytes(block + kLanes));
    }
    static void put(const CodeBlocks& source, uint8_t* factors, uint8_t* block) {
        store((Half*)factors, source.factor());
        store((Half*)factors + kLanes, source.minimum_factor());
        source.copy_scales(0, block);
        source.copy_minimums(0, block + kLanes);
    }
};

// The factors, 12 bytes of scales and minimums, Q5_K's fifth bits, then 32 bytes of nibbles for each two blocks.
template <int kBits>
struct Q_K : Groups<kBits, SpanScaleAndMinimum, SpanDot> {
    static constexpr int kGgufBytes = 16 + kSpan * kBits / 8;

    static void repack(const RowRecords& file, uint8_t* out) {
        I sixes[3], fifths[kQuads], words[kQuads], quads[kQuads];
        file.copy<2>(0, out);
        file.copy<2>(2, out + 2 * kLanes);
        out += Q_K::kSpanBytes;
        file.words(4, 3, sixes);
        if (kBits == 5) file.words(16, kQuads, fifths);
        for (int b = 0; b < kSpan / kBlock; ++b, out += Q_K::kBlockBytes) {
            // The last four blocks' have a nibble in the third word, and their top bits above the first four's.
            const auto six_bits = [&](int which) {
                const I own = sixes[which] >> b % 4 * 8;
                return b < 4 ? own & 0x3F : (sixes[2] >> (b % 4 * 8 + 4 * which) & 0x0F) | (own >> 2 & 0x30);
            };
            store_bytes(out, six_bits(0));
            store_bytes(out + kLanes, six_bits(1) * splat_int(~0u));  // the file's are subtracted
            if (b % 2 == 0) file.words(kGgufBytes - kSpan / 2 + 16 * b, kQuads, words);
            for (int q = 0; q < kQuads; ++q) {
                quads[q] = nibbles(words[q], b % 2);
                if (kBits == 5) quads[q] = quads[q] | (fifths[q] >> b & kEachByte) << 4;
            }
            Codes<kBits>::put(out + Q_K::kBytes, quads);
        }
    }
};

// A signed scale for each half of a block, under a float16 factor for each span.
struct SpanScales : GgufScales {
    static constexpr int kSpanBytes = 2 * kLanes, kPieces = 2, kBytes = kPieces * kLanes, kColumnMultiple = kSpan;
    INLINE static F scale(const uint8_t* factors, const uint8_t* block, int piece) {
        return load((const Half*)factors) * to_float(load_signed_bytes(block + piece * kLanes));
    }
    static void put(const CodeBlocks& source, uint8_t* factors, uint8_t* block) {
        store((Half*)factors, source.factor());
        source.copy_scales(0, block);
        source.copy_scales(1, block + kLanes);
    }
};

// For each four blocks 64 bytes of nibbles, then for each four 32 bytes of top bits, then the scales and the factor.
// It does without SpanDot, whose coarser activations would double the error of weights as fine as these.
struct Q6_K : Groups<6, SpanScales> {
    static constexpr int kTops = 128, kScales = 192, kFactor = 208, kGgufBytes = 210;

    static void repack(const RowRecords& file, uint8_t* out) {
        I words[2 * kQuads], tops[kQuads], quads[kQuads];
        file.copy<2>(kFactor, out);
        out += kSpanBytes;
        for (int b = 0; b < kSpan / kBlock; ++b, out += kBlockBytes) {
            if (b % 4 == 0) {
                file.words(16 * b, 2 * kQuads, words);
                file.words(kTops + 8 * b, kQuads, tops);
            }
            file.copy<1>(kScales + 2 * b, out);
            file.copy<1>(kScales + 2 * b + 1, out + kLanes);
            for (int q = 0; q < kQuads; ++q) {
                const I top = tops[q] >> b % 4 * 2 & 3 * kEachByte;
                quads[q] = nibbles(words[b % 2 * kQuads + q], b % 4 / 2) | top << 4;
            }
            Codes<6>::put(out + kBytes, quads);
        }
    }
};

template <class Format>
void repack(const PackTask& task) {
    static constexpr uint8_t kZeros[Format::kGgufBytes] = {};  // for the rows that the last panel lacks
    constexpr size_t kPanelBytes = Format::kSpanBytes + Format::kColumnMultiple / kBlock * Format::kBlockBytes;
    const size_t blocks = size_t(task.columns / Format::kColumnMultiple);
    for (size_t b = 0; b < blocks; ++b) {
        RowRecords file;
        for (int row = 0; row < kLanes; ++row) {
            file.rows[row] = row < task.rows ? task.source + (size_t(row) * blocks + b) * Format::kGgufBytes : kZeros;
            prefetch(file.rows[row], 256);
        }
        Format::repack(file, task.panel + b * kPanelBytes);
    }
}
