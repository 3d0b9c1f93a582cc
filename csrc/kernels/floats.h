// Panels of floats, and the tile that multiplies them. kernels.h defines panel, block, chunk, tile and stream.
//
// A format is a struct that says how one encoding's panels are laid out and multiplied. In its templates, P is the
// number of panels in a tile, R the number of rows of activations, and kStream whether the weights come straight from
// memory and so want prefetching. Here and in blocks.h, a format has:
//   Chunk                       the form of activations that it multiplies, from inputs.h
//   kBlockBytes                 the size of a block
//   value(header, block, k)     column k of a block, as floats
//   tile<P, R, kStream>         adds a chunk of P panels times R rows to their sums
//   Unpacked, unpack            a wider format that is quicker to multiply, worth making for many rows
//   kTilePanels                 P for that format. R is then as large as the registers allow
// and what FormatDefaults has. Every tile adds to an output in the same order, so its shape changes no bit.
#pragma once

// The floats between two panels' sums, in a task's scratch memory. The spare rows keep them in different sets of L1.
constexpr int kPanelSums = (kAmxRowBlock + 16) * kLanes;
constexpr int kCacheLine = 64;

struct FormatDefaults {
    static constexpr int kHeaderBytes = 0;        // before a panel's blocks
    static constexpr int kSpanBytes = 0;          // before each span's; they then take the header's place
    static constexpr int kSharedBytes = 0;        // before each run of 1 << shift blocks; so do these
    static constexpr int kStreamRows = kFewRows;  // the most in a tile that decodes weights as they arrive
    static constexpr bool kGrouped = false;       // it streams through `grouped_tile`, and has no `tile`
    static constexpr bool kTakesCodes = false;    // it has a `put`, with which `pack_codes` fills a panel
    static constexpr bool kRotated = false;       // as in rotated.h
    static constexpr int kOpenBytes = 0;          // of scratch memory for each stream, if it has an `open`
    static constexpr Runs kInputRuns = {1, 0};
    static constexpr int kColumnMultiple = 1;  // as in EncodingKernels
    static constexpr int kGgufBytes = 0;       // the same. With any, it has a `repack`, as in gguf.h

    INLINE static F finish(const uint8_t*, F sum) { return sum; }  // applies the header's factors
};

// A panel from one of its blocks on, and the factors that those blocks are under.
struct Slice {
    const uint8_t *header, *blocks;
    int shift = 0;  // as in EncodingKernels
};

// Block `b` of a slice that starts a chunk. The shift is passed by itself so that a tile's panels share the arithmetic.
template <class Format>
INLINE Slice blocks_after(const Slice& start, ptrdiff_t b, int shift) {
    if constexpr (Format::kSharedBytes == 0) return {start.header, start.blocks + b * Format::kBlockBytes};
    const ptrdiff_t runs = b >> shift, shared = runs * Format::kSharedBytes;
    return {start.header + shared + (runs << shift) * Format::kBlockBytes,
            start.blocks + shared + b * Format::kBlockBytes, shift};
}

template <class Format>
constexpr size_t span_bytes() {
    return Format::kSpanBytes + kSpan / kBlock * Format::kBlockBytes;
}

template <class Format>
INLINE Slice slice_of(const uint8_t* panel, int block, int shift = 0) {
    if (Format::kSharedBytes) return blocks_after<Format>({panel, panel + Format::kSharedBytes}, block, shift);
    const uint8_t* span = panel + Format::kHeaderBytes + size_t(block / (kSpan / kBlock)) * span_bytes<Format>();
    return {Format::kSpanBytes ? span : panel,
            span + Format::kSpanBytes + block % (kSpan / kBlock) * Format::kBlockBytes};
}

// How many bytes ahead each stream of codes is fetched. With four streams the processor's own prefetcher does most of
// the work, and only a short way ahead helps it.
constexpr int lead_for(int streams) {
    if (streams >= 4) return 448;
    return kWidth == 16 ? 3072 : 1408;  // tuned for AVX-512, and for AVX2
}

template <int kBytes, int kStreams>
INLINE void prefetch_ahead(const uint8_t* p) {
    constexpr size_t kDistance = lead_for(kStreams) + 128;
    UNROLL
    for (size_t line = 0; line < kBytes; line += kCacheLine) prefetch_stream(p, kDistance + line);
}

// Each way to store floats keeps a pair of columns together.
struct Float32Pairs {
    using Scalar = uint32_t;
    static constexpr int kRun = 1;  // consecutive columns in a lane
    INLINE static F get(const uint8_t* pair, int k) { return load((const float*)pair + k * kLanes); }
    INLINE static void put(uint8_t* pair, F even, F odd) {
        store((float*)pair, even);
        store((float*)pair + kLanes, odd);
    }
};

struct Float16Pairs {
    using Scalar = uint16_t;
    static constexpr int kRun = 1;
    INLINE static F get(const uint8_t* pair, int k) { return load((const Half*)pair + k * kLanes); }
    INLINE static void put(uint8_t* pair, F even, F odd) {
        store((Half*)pair, even);
        store((Half*)pair + kLanes, odd);
    }
};

// A lane holds both of its row's columns. That is what a bfloat16 dot product takes, and without one, a shift or a mask
// makes a float of either.
struct Bfloat16Pairs {
    using Scalar = uint16_t;
    static constexpr int kRun = 2;
    INLINE static F get(const uint8_t* pair, int k) {
        return as_float(k ? load_int(pair) & 0xFFFF0000 : load_int(pair) << 16);
    }
    INLINE static void put(uint8_t* pair, F even, F odd) {
        store_int(pair, round_to_bfloat16(even) >> 16 | round_to_bfloat16(odd));
    }
};

template <class Storage>
struct Floats : FormatDefaults {
    using Pairs = Storage;
    using Chunk = FloatChunk;
    using Unpacked = Floats<Float32Pairs>;
    static constexpr int kPairBytes = 2 * kLanes * sizeof(typename Pairs::Scalar);
    static constexpr int kBlockBytes = kBlock / 2 * kPairBytes;
    static constexpr int kTilePanels = kAccumulators >= 24 ? 2 : 1;

    INLINE static F value(const uint8_t*, const uint8_t* block, int k) {
        return Pairs::get(block + k / 2 * kPairBytes, k % 2);
    }

    INLINE static void unpack(const uint8_t*, const uint8_t* block, uint8_t* out) {
        for (int pair = 0; pair < kBlock / 2; ++pair, block += kPairBytes, out += 2 * kVectorBytes) {
            Float32Pairs::put(out, Pairs::get(block, 0), Pairs::get(block, 1));
        }
    }

    template <int P, int R, bool kStream>
    NOINLINE static void tile(const Slice* slices, int blocks, const Chunk* inputs, float* sums) {
        F sum[P][R];
        UNROLL
        for (int p = 0; p < P; ++p) UNROLL
        for (int r = 0; r < R; ++r) sum[p][r] = load(sums + p * kPanelSums + r * kLanes);
        for (ptrdiff_t pair = 0; pair < blocks * (kBlock / 2); ++pair) {
            UNROLL
            for (int k = 0; k < 2; ++k) {
                F weights[P];
                UNROLL
                for (int p = 0; p < P; ++p) {
                    if (kStream && k == 0) prefetch_ahead<kPairBytes, P>(slices[p].blocks + pair * kPairBytes);
                    weights[p] = Pairs::get(slices[p].blocks + pair * kPairBytes, k);
                }
                UNROLL
                for (int r = 0; r < R; ++r) {
                    const F x = splat(inputs[r].values[2 * pair + k]);
                    UNROLL
                    for (int p = 0; p < P; ++p) sum[p][r] = fma(weights[p], x, sum[p][r]);
                }
            }
        }
        UNROLL
        for (int p = 0; p < P; ++p) UNROLL
        for (int r = 0; r < R; ++r) store(sums + p * kPanelSums + r * kLanes, sum[p][r]);
    }
};

using Float32 = Floats<Float32Pairs>;
using Float16 = Floats<Float16Pairs>;

#ifdef UNSTALL_BF16
// The same bytes, multiplied a pair at a time by activations that are rounded to bfloat16 too.
struct Bfloat16 : Floats<Bfloat16Pairs> {
    using Chunk = Bfloat16Chunk;
    using Unpacked = Bfloat16;

    INLINE static void unpack(const uint8_t*, const uint8_t* block, uint8_t* out) {
        UNROLL
        for (int i = 0; i < kBlockBytes; i += kVectorBytes) store_int(out + i, load_int(block + i));
    }

    template <int P, int R, bool kStream>
    NOINLINE static void tile(const Slice* slices, int blocks, const Chunk* inputs, float* sums) {
        F sum[P][R];
        UNROLL
        for (int p = 0; p < P; ++p) UNROLL
        for (int r = 0; r < R; ++r) sum[p][r] = load(sums + p * kPanelSums + r * kLanes);
        for (ptrdiff_t pair = 0; pair < blocks * (kBlock / 2); ++pair) {
            I weights[P];
            UNROLL
            for (int p = 0; p < P; ++p) {
                if (kStream) prefetch_ahead<kPairBytes, P>(slices[p].blocks + pair * kPairBytes);
                weights[p] = load_int(slices[p].blocks + pair * kPairBytes);
            }
            UNROLL
            for (int r = 0; r < R; ++r) {
                const I x = splat_int(read<uint32_t>(inputs[r].values + 2 * pair));
                UNROLL
                for (int p = 0; p < P; ++p) sum[p][r] = dot_bfloat16(sum[p][r], weights[p], x);
            }
        }
        UNROLL
        for (int p = 0; p < P; ++p) UNROLL
        for (int r = 0; r < R; ++r) store(sums + p * kPanelSums + r * kLanes, sum[p][r]);
    }
};
#else
using Bfloat16 = Floats<Bfloat16Pairs>;
#endif
