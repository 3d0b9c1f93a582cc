// value = factor x an 8-bit float. These span too wide a range for integers, so they meet float32 activations.
//
// A block has each pair of columns together, and its factor is shared as in float_scales.h.
#pragma once

// Times 2^64, so that products with the smallest of the weights below are normal floats.
struct RaisedFloatChunk : FloatChunk {
    void fill(const float* source, int columns, Runs) {
        for (int i = 0; i < columns; i += kLanes) store(values + i, load(source + i) * splat(0x1p64f));
    }
};

// The ways to read a block. Their weights and sums are off by powers of two, which `total` undoes, so all give the same
// bits.
struct ThroughHalves {
    static constexpr int kBlockBytes = kBlock * kLanes, kSharedBytes = kVectorBytes;
    INLINE static F column(const uint8_t* pair, int k) { return load_e4m3(pair, k); }
    INLINE static F total(F sum) { return sum * splat(0x1p-56f); }
    INLINE static F factor(Slice block) { return load((const float*)block.header); }
};

#ifdef UNSTALL_TINY_E4M3
// Zen 3 and its forerunners convert float16 slowly, and this takes about three fifths of the time.
struct ThroughBits : ThroughHalves {
    INLINE static F column(const uint8_t* pair, int k) { return load_tiny_e4m3(pair, k); }
    INLINE static F total(F sum) { return interleave_parts(sum) * splat(0x1p56f); }
};
#endif

// Unpacked: a vector for each column, and then the factor.
struct AsFloats : ThroughHalves {
    static constexpr int kBlockBytes = (kBlock + 1) * kVectorBytes, kSharedBytes = 0;
    INLINE static F column(const uint8_t* pair, int k) { return Float32Pairs::get(pair, k); }
    INLINE static F factor(Slice block) { return load((const float*)block.blocks + kBlock * kLanes); }
};

// Each block is summed by itself and then scaled, which costs less than scaling each weight.
template <class Reader, int P, int R, bool kStream>
INLINE void add_fp8_block(const Slice* slices, ptrdiff_t b, const RaisedFloatChunk* inputs, float* sums) {
    constexpr int kColumnBytes = Reader::kBlockBytes / kBlock / kLanes * kLanes;
    Slice block[P];
    F run[P][R];
    UNROLL
    for (int p = 0; p < P; ++p) {
        block[p] = blocks_after<Reader>(slices[p], b, slices->shift);
        // Any factors. On Zen 3, asking out of turn costs more than it saves.
        if (kStream && kWidth == 16) prefetch_ahead<kCacheLine, P>(block[p].blocks + Reader::kBlockBytes);
        UNROLL
        for (int r = 0; r < R; ++r) run[p][r] = zero();
    }
    NO_UNROLL
    for (ptrdiff_t first = 0; first < kBlock; first += 4) {  // a cache line of each panel's codes
        UNROLL
        for (int k = 0; k < 4; ++k) {
            UNROLL
            for (int p = 0; p < P; ++p) {
                const uint8_t* pair = block[p].blocks + (first + k / 2 * 2) * kColumnBytes;
                if (kStream && k == 0) prefetch_ahead<kCacheLine, P>(pair);
                const F weights = Reader::column(pair, k % 2);
                UNROLL
                for (int r = 0; r < R; ++r) {
                    run[p][r] = fma(weights, splat(inputs[r].values[b * kBlock + first + k]), run[p][r]);
                    pin(run[p][r]);
                }
            }
        }
    }
    forget_memory();
    UNROLL
    for (int p = 0; p < P; ++p) UNROLL
    for (int r = 0; r < R; ++r) {
        float* sum = sums + p * kPanelSums + r * kLanes;
        store(sum, fma(Reader::total(run[p][r]), Reader::factor(block[p]), load(sum)));
    }
}

template <class Reader, int P, int R, bool kStream>
NOINLINE void fp8_tile(const Slice* slices, int blocks, const RaisedFloatChunk* inputs, float* sums) {
    for (ptrdiff_t b = 0; b < blocks; ++b) add_fp8_block<Reader, P, R, kStream>(slices, b, inputs, sums);
}

struct Fp8 : FormatDefaults {
    using Chunk = RaisedFloatChunk;
    static constexpr int kBlockBytes = ThroughHalves::kBlockBytes, kSharedBytes = ThroughHalves::kSharedBytes;
    static constexpr int kTilePanels = Float32::kTilePanels, kStreamRows = RareScales::kStreamRows;
    static constexpr bool kTakesCodes = true;

    struct Unpacked : AsFloats {
        template <int P, int R, bool kStream>
        INLINE static void tile(const Slice* slices, int blocks, const Chunk* inputs, float* sums) {
            fp8_tile<AsFloats, P, R, false>(slices, blocks, inputs, sums);
        }
    };

    static void put(const CodeBlocks& source, uint8_t* shared, uint8_t* block) {
        const F factor = source.factor();  // a subnormal one would be zero to only some of the tiles
        store((float*)shared, if_less(abs(factor), splat(0x1p-126f), zero(), factor));
        for (int k = 0; k < kBlock; k += 2) source.copy<2>(int(offsetof(CodeBlock, codes)) + k, block + k * kLanes);
    }
    INLINE static F value(const uint8_t* shared, const uint8_t* block, int k) {
        return load_e4m3(block + k / 2 * 2 * kLanes, k % 2) * splat(256) * load((const float*)shared);
    }
    INLINE static void unpack(const uint8_t* shared, const uint8_t* block, uint8_t* out) {
        for (int k = 0; k < kBlock; k += 2, block += 2 * kLanes, out += 2 * kVectorBytes)
            Float32Pairs::put(out, load_e4m3(block, 0), load_e4m3(block, 1));
        store((float*)out, load((const float*)shared));
    }

    template <int P, int R, bool kStream>
    INLINE static void tile(const Slice* slices, int blocks, const Chunk* inputs, float* sums) {
#ifdef UNSTALL_TINY_E4M3
        if (quick_subnormals) {
            const ReadingSubnormals reading;
            return fp8_tile<ThroughBits, P, R, kStream>(slices, blocks, inputs, sums);
        }
#endif
        fp8_tile<ThroughHalves, P, R, kStream>(slices, blocks, inputs, sums);
    }
};
