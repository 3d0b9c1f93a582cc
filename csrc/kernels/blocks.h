// Panels of integer codes, and the tiles that multiply them. floats.h lists what a format has.
//
// A quad is a vector with four consecutive columns' codes in the bytes of each lane: what one dot product takes.
// A format is a way to store codes (`Codes`) under a way to scale them (`Scales`), and either can be added alone.
#pragma once

constexpr int kQuads = kBlock / 4;
constexpr uint32_t kEachByte = 0x01010101;

template <int kBits>
struct Codes;

// A vector holds two quads.
template <>
struct Codes<4> {
    static constexpr int kBytes = 4 * kVectorBytes;
    INLINE static I quad(const uint8_t* codes, int q) {
        if (q % 2 == 0) return load_int(codes + q / 2 * kVectorBytes) & 0x0F * kEachByte;
        return (load_int(reread(codes) + q / 2 * kVectorBytes) & 0xF0 * kEachByte) >> 4;
    }
    static void put(uint8_t* codes, const I* quads) {
        for (int q = 0; q < kQuads; q += 2) store_int(codes + q / 2 * kVectorBytes, quads[q] | quads[q + 1] << 4);
    }
};

// Three vectors hold a quad each in their low bits, and a fourth among their top bits.
template <>
struct Codes<6> {
    static constexpr int kBytes = 6 * kVectorBytes;
    INLINE static I quad(const uint8_t* codes, int q) {
        if (q % 4 < 3) return load_int(codes + (q - q / 4) * kVectorBytes) & 0x3F * kEachByte;
        const uint8_t* three = reread(codes) + q / 4 * 3 * kVectorBytes;
        I bits = (load_int(three) & 0xC0 * kEachByte) >> 6;
        UNROLL
        for (int i = 1; i < 3; ++i)
            bits = bits | (load_int(three + i * kVectorBytes) & 0xC0 * kEachByte) >> (6 - 2 * i);
        return bits;
    }
    static void put(uint8_t* codes, const I* quads) {
        for (int v = 0; v < 6; ++v) {
            store_int(codes + v * kVectorBytes,
                      quads[v + v / 3] | (quads[v / 3 * 4 + 3] << (6 - v % 3 * 2) & 0xC0 * kEachByte));
        }
    }
};

template <>
struct Codes<8> {
    static constexpr int kBytes = 8 * kVectorBytes;
    INLINE static I quad(const uint8_t* codes, int q) { return load_int(codes + q * kVectorBytes); }
    static void put(uint8_t* codes, const I* quads) {
        for (int q = 0; q < kQuads; ++q) store_int(codes + q * kVectorBytes, quads[q]);
    }
};

template <int kBits>
INLINE F code_at(const uint8_t* codes, int k) {
    return to_float(Codes<kBits>::quad(codes, k / 4) >> k % 4 * 8 & 255);
}

// value = factor x (scale x code + minimum). A panel's header starts with its factors; a block's codes follow its
// scales.
struct ScaleAndMinimum {
    static constexpr int kHeaderBytes = 2 * kVectorBytes, kBytes = 2 * kLanes;  // the minimums' factor is relative
    static constexpr bool kSigned = false;
    INLINE static I scale(const uint8_t* block) { return load_unsigned_bytes(block); }
    INLINE static F minimum(const uint8_t* header, const uint8_t* block) {
        return to_float(load_signed_bytes(block + kLanes)) * load((const float*)header + kLanes);
    }
};

template <int kBits>
struct CentredScale {
    static constexpr int kHeaderBytes = kVectorBytes, kBytes = kLanes;
    static constexpr bool kSigned = true;
    INLINE static I scale(const uint8_t* block) { return load_signed_bytes(block); }
    INLINE static F minimum(const uint8_t*, const uint8_t* block) {
        return to_float(scale(block)) * splat(-(1 << (kBits - 1)));
    }
};

// A run of quads is summed as integers, then scaled. A `multiplier` is a scale in the form that `scaled` wants.
#ifdef UNSTALL_BYTE_DOT
constexpr int run_of(int) { return kQuads; }
INLINE I first_quad(I codes, I inputs) { return dot_bytes(splat_int(0), codes, inputs); }
INLINE void add_quad(I& sum, I codes, I inputs) { sum = dot_bytes(sum, codes, inputs), pin(sum); }
INLINE I multiplier_of(I scale, bool) { return as_int(to_float(scale)); }
INLINE F scaled(I sum, I multiplier) { return to_float(sum) * as_float(multiplier); }
#else
constexpr int run_of(int bits) { return 128 >> bits; }  // as many as cannot overflow 16 bits
INLINE I first_quad(I codes, I inputs) { return pair_bytes(codes, inputs); }
INLINE void add_quad(I& sum, I codes, I inputs) { add_byte_pairs(sum, codes, inputs); }
INLINE I multiplier_of(I scale, bool is_signed) { return (is_signed ? scale & 0xFFFF : scale) * splat_int(0x10001); }
INLINE F scaled(I sum, I multiplier) { return to_float(pair_words(sum, multiplier)); }
#endif

// One block's products, scaled, when the whole block is one run.
template <class Format, int P, int R>
INLINE void multiply_block(const uint8_t* const* block, const ByteChunk* inputs, ptrdiff_t b, F (&products)[P][R]) {
    I run[P][R];
    UNROLL
    for (int q = 0; q < kQuads; ++q) {
        I codes[P];
        UNROLL
        for (int p = 0; p < P; ++p) codes[p] = Format::quad(block[p], q), pin(codes[p]);
        UNROLL
        for (int r = 0; r < R; ++r) {
            const I x = splat_int(read<uint32_t>(inputs[r].codes + b * kBlock + 4 * q));
            UNROLL
            for (int p = 0; p < P; ++p) {
                if (q == 0) run[p][r] = first_quad(codes[p], x), pin(run[p][r]);
                else add_quad(run[p][r], codes[p], x);
            }
        }
    }
    UNROLL
    for (int p = 0; p < P; ++p) {
        const I multiplier = Format::multiplier(block[p]);
        UNROLL
        for (int r = 0; r < R; ++r) products[p][r] = scaled(run[p][r], multiplier);
    }
}

#ifndef UNSTALL_BYTE_DOT
// The same for wider codes, whose runs are short. Each is widened as it ends.
template <class Format, int P, int R>
INLINE void multiply_short_runs(const uint8_t* const* block, const ByteChunk* inputs, ptrdiff_t b,
                                F (&products)[P][R]) {
    constexpr int kRun = run_of(Format::kBits);
    UNROLL
    for (int p = 0; p < P; ++p) {
        const I multiplier = Format::multiplier(block[p]);
        I whole[R];
        UNROLL
        for (int first = 0; first < kQuads; first += kRun) {
            I codes[kRun];
            UNROLL
            for (int q = 0; q < kRun; ++q) codes[q] = Format::quad(block[p], first + q), pin(codes[q]);
            UNROLL
            for (int r = 0; r < R; ++r) {
                const uint8_t* x = inputs[r].codes + b * kBlock + 4 * first;
                I run = first_quad(codes[0], splat_int(read<uint32_t>(x)));
                UNROLL
                for (int q = 1; q < kRun; ++q) add_quad(run, codes[q], splat_int(read<uint32_t>(x + 4 * q)));
                if (first == 0) whole[r] = pair_words(run, multiplier), pin(whole[r]);
                else add_word_pairs(whole[r], run, multiplier);
            }
        }
        UNROLL
        for (int r = 0; r < R; ++r) products[p][r] = to_float(whole[r]);
    }
}
#endif

// The float sums stay in memory, which leaves every register to the integer ones.
template <class Format, int P, int R, bool kStream>
NOINLINE void grouped_tile(const Slice* slices, int blocks, const ByteChunk* inputs, float* sums) {
    if constexpr (run_of(Format::kBits) < kQuads && (P * R > kAccumulators * 2 / 3)) {
        // Short runs need more registers, so the tile is halved.
        constexpr int kTop = R / 2;
        grouped_tile<Format, P, kTop, kStream>(slices, blocks, inputs, sums);
        grouped_tile<Format, P, R - kTop, kStream>(slices, blocks, inputs + kTop, sums + kTop * kLanes);
    } else {
        const uint8_t *block[P], *header[P];
        UNROLL
        for (int p = 0; p < P; ++p) block[p] = slices[p].blocks, header[p] = slices[p].header;
        for (ptrdiff_t b = 0; b < blocks; ++b) {
            UNROLL
            for (int p = 0; p < P; ++p)
                if (kStream) prefetch_ahead<Format::kBlockBytes, P>(block[p]);
            F products[P][R];
            if constexpr (run_of(Format::kBits) == kQuads) multiply_block<Format>(block, inputs, b, products);
#ifndef UNSTALL_BYTE_DOT
            else multiply_short_runs<Format>(block, inputs, b, products);
#endif
            if (P * R > 2) forget_memory();
            UNROLL
            for (int p = 0; p < P; ++p) {
                const F minimum = Format::minimum(header[p], block[p]);
                UNROLL
                for (int r = 0; r < R; ++r) {
                    float* sum = sums + p * kPanelSums + r * kLanes;
                    store(sum, fma(minimum, splat(inputs[r].sums[b]),
                                   fma(products[p][r], splat(inputs[r].scales[b]), load(sum))));
                }
                block[p] += Format::kBlockBytes;
            }
        }
    }
}

template <int kCodeBits>
struct UnpackedGroups {
    static constexpr int kBits = kCodeBits, kBlockBytes = (kQuads + 2) * kVectorBytes;
    INLINE static I quad(const uint8_t* block, int q) { return load_int(block + q * kVectorBytes); }
    INLINE static I multiplier(const uint8_t* block) { return quad(block, kQuads); }
    INLINE static F minimum(const uint8_t*, const uint8_t* block) { return as_float(quad(block, kQuads + 1)); }

    template <int P, int R, bool kStream>
    INLINE static void tile(const Slice* slices, int blocks, const ByteChunk* inputs, float* sums) {
        grouped_tile<UnpackedGroups, P, R, kStream>(slices, blocks, inputs, sums);
    }
};

template <int kCodeBits, class Scales>
struct Groups : Scales {
    using Chunk = ByteChunk;
    using Unpacked = UnpackedGroups<kCodeBits>;
    static constexpr int kBits = kCodeBits, kBlockBytes = Scales::kBytes + Codes<kBits>::kBytes;
    static constexpr int kTilePanels = kAccumulators >= 24 ? 4 : 1;

    INLINE static I quad(const uint8_t* block, int q) { return Codes<kBits>::quad(block + Scales::kBytes, q); }
    INLINE static I multiplier(const uint8_t* block) { return multiplier_of(Scales::scale(block), Scales::kSigned); }
    INLINE static F finish(const uint8_t* header, F sum) { return sum * load((const float*)header); }

    INLINE static F value(const uint8_t* header, const uint8_t* block, int k) {
        const F code = code_at<kBits>(block + Scales::kBytes, k);
        return finish(header, fma(code, to_float(Scales::scale(block)), Scales::minimum(header, block)));
    }

    INLINE static void unpack(const uint8_t* header, const uint8_t* block, uint8_t* out) {
        UNROLL
        for (int q = 0; q < kQuads; ++q) store_int(out + q * kVectorBytes, quad(block, q));
        store_int(out + kQuads * kVectorBytes, multiplier(block));
        store((float*)out + (kQuads + 1) * kLanes, Scales::minimum(header, block));
    }

    template <int P, int R, bool kStream>
    INLINE static void tile(const Slice* slices, int blocks, const Chunk* inputs, float* sums) {
        grouped_tile<Groups, P, R, kStream>(slices, blocks, inputs, sums);
    }
};

using Int4 = Groups<4, ScaleAndMinimum>;
using Int6 = Groups<6, CentredScale<6>>;

// value = factor x (code - 128). A block is multiplied in kSteps steps, each of which takes four bytes of a row.
template <bool kUnpacked>
struct WholeRows {
#ifdef UNSTALL_WORD_DOT
    using Chunk = WordChunk;
    static constexpr int kSteps = 2 * kQuads;
    INLINE static I widen(I quad, int step) { return step % 2 ? high_bytes(quad) : quad & 0x00FF00FF; }
    INLINE static I start(const Chunk& row) { return splat_int(row.correction); }
    INLINE static void add_step(I& sum, I codes, I inputs) { add_word_pairs(sum, codes, inputs); }
#else
    using Chunk = ByteChunk;
    static constexpr int kSteps = kQuads;
    INLINE static I widen(I quad, int) { return quad ^ splat_int(128 * kEachByte); }  // these dot products are signed
    INLINE static I start(const Chunk&) { return splat_int(0); }
    INLINE static void add_step(I& sum, I codes, I inputs) { add_quad(sum, codes, inputs); }
#endif
    using Unpacked = WholeRows<true>;
    static constexpr int kHeaderBytes = kVectorBytes, kBlockBytes = (kUnpacked ? kSteps : kQuads) * kVectorBytes;
    static constexpr int kTilePanels = Float32::kTilePanels;

    INLINE static I codes_for(const uint8_t* block, int step) {
        return kUnpacked ? load_int(block + step * kVectorBytes)
                         : widen(Codes<8>::quad(block, step * kQuads / kSteps), step);
    }
    INLINE static F finish(const uint8_t* header, F sum) { return sum * load((const float*)header); }
    INLINE static F value(const uint8_t* header, const uint8_t* block, int k) {
        return finish(header, code_at<8>(block, k) - splat(128));
    }
    INLINE static void unpack(const uint8_t*, const uint8_t* block, uint8_t* out) {
        UNROLL
        for (int step = 0; step < kSteps; ++step) store_int(out + step * kVectorBytes, codes_for(block, step));
    }

    template <int P, int R, bool kStream>
    NOINLINE static void tile(const Slice* slices, int blocks, const Chunk* inputs, float* sums) {
        constexpr int kGroupBlocks = Chunk::kGroup / kBlock;
        for (int group = 0; group * kGroupBlocks < blocks; ++group) {
            I run[P][R];
            UNROLL
            for (int p = 0; p < P; ++p) UNROLL
            for (int r = 0; r < R; ++r) run[p][r] = start(inputs[r]);
            const int stop = kGroupBlocks == 1 ? group + 1 : least(blocks, (group + 1) * kGroupBlocks);
            for (ptrdiff_t b = group * kGroupBlocks; b < stop; ++b) {
                UNROLL
                for (int step = 0; step < kSteps; ++step) {
                    I codes[P];
                    UNROLL
                    for (int p = 0; p < P; ++p) {
                        const uint8_t* block = slices[p].blocks + b * kBlockBytes;
                        if (kStream && step * kQuads % kSteps == 0)
                            prefetch_ahead<kCacheLine, P>(block + step * kBlockBytes / kSteps);
                        codes[p] = codes_for(block, step), pin(codes[p]);
                    }
                    UNROLL
                    for (int r = 0; r < R; ++r) {
                        const I x = splat_int(read<uint32_t>(inputs[r].codes + 4 * (b * kSteps + step)));
                        UNROLL
                        for (int p = 0; p < P; ++p) add_step(run[p][r], codes[p], x);
                    }
                }
            }
            if (P * R > 2) forget_memory();
            UNROLL
            for (int p = 0; p < P; ++p) UNROLL
            for (int r = 0; r < R; ++r) {
                float* sum = sums + p * kPanelSums + r * kLanes;
                store(sum, fma(to_float(run[p][r]), splat(inputs[r].scales[group]), load(sum)));
            }
        }
    }
};

using Int8 = WholeRows<false>;
