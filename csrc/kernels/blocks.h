// Panels of integer codes, and the tiles that multiply them. floats.h lists what a format has.
//
// A format is a way to store codes (`Codes`) under a way to scale them (`Scales`), and either can be added alone.
//
// Activations are rounded to bytes too, so the work on a block is integer dot products, scaled once at the end:
//   step   One dot product: a quad of codes times four activations, which are the same in every lane.
//   run    The steps whose sum is kept as an integer, and then scaled: a block, or half of one.
//   Dot    Says which instructions take a step. Without VNNI their sums have only 16 bits, and are called narrow.
//          Widening one costs as much as a step, so a run is as long as it can be without overflowing.
#pragma once

// A block is multiplied in kSteps steps, each of which takes four bytes of a row's chunk.
struct ByteDot {
    using Chunk = ByteChunk;
    static constexpr int kSteps = kQuads;
    static constexpr bool kSpanWide = false;
    static constexpr int kSums = 1;  // of a block's activations, for as many minimums
#ifdef UNSTALL_BYTE_DOT
    static constexpr bool kNarrow = false;
    INLINE static I first(I codes, I inputs) { return dot_bytes(splat_int(0), codes, inputs); }
    INLINE static void add(I& sum, I codes, I inputs) {
        sum = dot_bytes(sum, codes, inputs);
        pin(sum);
    }
#else
    static constexpr bool kNarrow = true;  // a lane holds two sums of 16 bits
    INLINE static I first(I codes, I inputs) { return pair_bytes(codes, inputs); }
    INLINE static void add(I& sum, I codes, I inputs) { add_byte_pairs(sum, codes, inputs); }
#endif
    // x86 multiplies unsigned bytes by signed ones. The other instruction sets take both signed.
#ifdef UNSTALL_WORD_DOT
    static constexpr bool kSignedCodes = false;
#else
    static constexpr bool kSignedCodes = true;
#endif

    template <int kBits>
    INLINE static I codes(const uint8_t* stored, int step) {
        const I quad = Codes<kBits>::quad(stored, step);
        return kBits == 8 && kSignedCodes ? quad ^ splat_int(128 * kEachByte) : quad;
    }
};

// For whole scales under a factor for each span, a float16 that the span starts with. The activations have one scale
// there too, so the blocks make a subtotal that is scaled once.
struct SpanDot : ByteDot {
    using Chunk = SpanChunk;
    static constexpr bool kSpanWide = true;
    INLINE static F factor(const uint8_t* header) { return load((const Half*)header); }
#ifdef UNSTALL_BYTE_DOT
    INLINE static I multiplier(I scale) { return as_int(to_float(scale)); }
    INLINE static F gather(F subtotal, I sum, I multiplier) {
        return fma(to_float(sum), as_float(multiplier), subtotal);
    }
    INLINE static F value(F subtotal) { return subtotal; }
#else
    // Widening a narrow sum scales it too, so here a subtotal's bits are an integer.
    INLINE static I multiplier(I scale) { return (scale & 0xFFFF) | scale << 16; }
    INLINE static F gather(F subtotal, I sum, I multiplier) {
        return as_float(as_int(subtotal) + pair_words(sum, multiplier));
    }
    INLINE static F value(F subtotal) { return to_float(as_int(subtotal)); }
#endif
};

#ifdef UNSTALL_WORD_DOT
// For activations of 16 bits. A quad takes two steps: its low bytes, then its high ones.
template <int kGroup>
struct WordDot {
    using Chunk = WordChunk<kGroup>;
    static constexpr int kSteps = 2 * kQuads, kSums = 1;
    static constexpr bool kNarrow = false, kSpanWide = false;
    INLINE static void add(I& sum, I codes, I inputs) { add_word_pairs(sum, codes, inputs); }

    template <int kBits>
    INLINE static I codes(const uint8_t* stored, int step) {
        const I quad = Codes<kBits>::quad(stored, step / 2);
        return step % 2 ? high_bytes(quad) : quad & 0x00FF00FF;
    }
};
#endif

// For 8-bit codes with a scale for each block.
#ifdef UNSTALL_BYTE_DOT
using EightBitDot = ByteDot;
#else
using EightBitDot = WordDot<kBlock>;
#endif

// What a tile does with a block. It is cut into runs, each of which is summed as integers and then scaled. Formats that
// agree in this share their tiles for many rows.
template <class DotProduct, int kRunCount, bool kIsCentred, bool kHasWholeScales, bool kHasMinimum>
struct Arithmetic {
    using Dot = DotProduct;
    static constexpr int kRuns = kRunCount;
    static constexpr bool kCentred = kIsCentred;  // a sum starts at what takes the middle code from every code
    static constexpr bool kWholeScales = kHasWholeScales, kMinimum = kHasMinimum;
    static constexpr int kMinimums = kMinimum ? Dot::kSums : 0;  // in a block

    // A multiplier is a scale in the form that `scaled` wants. Whole ones come free with widening a narrow sum.
    INLINE static I multiplier(F scale) { return as_int(scale); }
    INLINE static I multiplier(I scale) {
        return kWholeScales ? (scale & 0xFFFF) | scale << 16 : as_int(to_float(scale));
    }
    INLINE static F scaled(I sum, I multiplier) {
#ifndef UNSTALL_BYTE_DOT
        if (kWholeScales) return to_float(pair_words(sum, multiplier));
        if (Dot::kNarrow) sum = pair_words(sum, splat_int(0x10001));
#endif
        return to_float(sum) * as_float(multiplier);
    }
};

// One step's share of the block that is a little way ahead. A whole block at once would stall the tile, and hinder the
// processor's own prefetcher.
template <class Format, int kStreams>
INLINE void prefetch_share(const uint8_t* block, int step) {
    constexpr int kLines = divide_up(Format::kBlockBytes + Format::kSharedBytes, kCacheLine);
    constexpr int kSteps = Format::Math::Dot::kSteps;
    UNROLL
    for (int line = step * kLines / kSteps; line < (step + 1) * kLines / kSteps; ++line)
        prefetch_stream(block, size_t(lead_for(kStreams) + line * kCacheLine), codes_into_l1);
}

// The integer sums of one run of block `b`, for P panels times R rows.
template <class Format, int kStreams, int P, int R>
INLINE void sum_run(const Slice* block, const typename Format::Chunk* inputs, ptrdiff_t b, int run, I (&totals)[P][R]) {
    using Math = typename Format::Math;
    using Dot = typename Math::Dot;
    constexpr int kSteps = Dot::kSteps / Math::kRuns;
    UNROLL
    for (int i = 0; i < kSteps; ++i) {
        const int step = run * kSteps + i;
        I codes[P];
        UNROLL
        for (int p = 0; p < P; ++p) {
            if constexpr (kStreams > 0) prefetch_share<Format, kStreams>(block[p].blocks, step);
            codes[p] = Format::codes(block[p].blocks, step);
            pin(codes[p]);
        }
        UNROLL
        for (int r = 0; r < R; ++r) {
            const I x = splat_int(read<uint32_t>(inputs[r].codes + 4 * (b * Dot::kSteps + step)));
            UNROLL
            for (int p = 0; p < P; ++p) {
                if constexpr (Math::kCentred) {
                    if (i == 0) totals[p][r] = splat_int(inputs[r].starts[b * Math::kRuns + run]);
                } else if (i == 0) {
                    totals[p][r] = Dot::first(codes[p], x);
                    pin(totals[p][r]);
                    continue;
                }
                Dot::add(totals[p][r], codes[p], x);
            }
        }
    }
}

// Scales a run's sums, and adds them to the outputs' along with what the minimum gives.
// The float sums stay in memory, which leaves every register to the integer ones.
template <class Format, int P, int R>
INLINE void add_run(const Slice* block, const typename Format::Chunk* inputs, ptrdiff_t b, int run,
                    const I (&totals)[P][R], float* sums) {
    using Math = typename Format::Math;
    F products[P][R];
    UNROLL
    for (int p = 0; p < P; ++p) {
        const I multiplier = Format::multiplier(block[p].header, block[p].blocks, run);
        UNROLL
        for (int r = 0; r < R; ++r) products[p][r] = Math::scaled(totals[p][r], multiplier);
    }
    if (P * R > 2) forget_memory();
    UNROLL
    for (int p = 0; p < P; ++p) {
        const F minimum = Format::minimum(block[p].header, block[p].blocks, 0);
        UNROLL
        for (int r = 0; r < R; ++r) {
            float* place = sums + p * kPanelSums + r * kLanes;
            F sum = fma(products[p][r], splat(inputs[r].scales[b]), load(place));
            if constexpr (Math::kMinimum) sum = fma(minimum, splat(inputs[r].sums[b]), sum);
            store(place, sum);
        }
    }
}

// The same for SpanDot, whose runs go to subtotals.
template <class Format, int P, int R>
INLINE void gather_run(const Slice* block, int run, const I (&totals)[P][R], float (*subtotals)[R][kLanes]) {
    UNROLL
    for (int p = 0; p < P; ++p) {
        const I multiplier = Format::multiplier(block[p].header, block[p].blocks, run);
        UNROLL
        for (int r = 0; r < R; ++r)
            store(subtotals[p][r], Format::Math::Dot::gather(load(subtotals[p][r]), totals[p][r], multiplier));
    }
    if (P * R > 2) forget_memory();
}

// Ends one panel's span: its subtotals, then its blocks' minimums. `weighed` is as in FineSpanDot.
template <class Format, int R>
INLINE void add_span(Slice span, const typename Format::Chunk* inputs, const float (&subtotals)[R][kLanes],
                     const F* weighed, float* sums) {
    using Dot = typename Format::Math::Dot;
    const F factor = SpanDot::factor(span.header);
    F sum[R];
    UNROLL
    for (int r = 0; r < R; ++r) {
        const F scaled = Dot::value(load(subtotals[r])) * factor;
        sum[r] = fma(scaled, splat(inputs[r].scales[0]), load(sums + r * kLanes));
    }
    for (int b = 0; Format::Math::kMinimums == 1 && b < kSpan / kBlock; ++b) {
        const F minimum = Format::minimum(span.header, span.blocks + b * Format::kBlockBytes, 0);
        UNROLL
        for (int r = 0; r < R; ++r) sum[r] = fma(minimum, splat(inputs[r].sums[b]), sum[r]);
    }
    UNROLL
    for (int r = 0; r < R; ++r) store(sums + r * kLanes, sum[r]);
    if constexpr (Dot::kSums > 1) Dot::template add_minimums<Format, R>(span, inputs, weighed, sums);
}

// P panels that are unpacked, if kStreams is 0. Otherwise that many as they come from memory: they take turns at each
// block, P at a time, so that no stream ever pauses for long.
template <class Format, int P, int R, int kStreams>
NOINLINE void grouped_tile(const Slice* slices, int blocks, const typename Format::Chunk* inputs, float* sums) {
    constexpr int kPanels = most(P, kStreams);
    constexpr bool kSpanWide = Format::Math::Dot::kSpanWide;
    [[maybe_unused]] alignas(kCacheLine) float subtotals[kPanels][R][kLanes];
    UNROLL
    for (int i = 0; kSpanWide && i < kPanels * R; ++i) store(subtotals[i / R][i % R], zero());
    // Between spans nothing is prefetched, so a single row takes its runs' minimums as it goes.
    constexpr bool kWeighs = R == 1 && Format::Math::kMinimums > 1;
    [[maybe_unused]] F weighed[kPanels];
    UNROLL
    for (int p = 0; kWeighs && p < kPanels; ++p) weighed[p] = zero();
    Slice own[P];  // in registers, where there are no turns
    UNROLL
    for (int p = 0; p < P; ++p) own[p] = slices[p];
    const int shift = slices->shift;
    for (ptrdiff_t b = 0; b < blocks; ++b) {
        NO_UNROLL
        for (int first = 0; first < kPanels; first += P) {
            Slice block[P];
            UNROLL
            for (int p = 0; p < P; ++p)
                block[p] = blocks_after<Format>(kPanels == P ? own[p] : slices[first + p], b, shift);
            UNROLL
            for (int run = 0; run < Format::Math::kRuns; ++run) {
                I totals[P][R];
                sum_run<Format, kStreams>(block, inputs, b, run, totals);
                if constexpr (kSpanWide) gather_run<Format>(block, run, totals, subtotals + first);
                else add_run<Format>(block, inputs, b, run, totals, sums + first * kPanelSums);
                if constexpr (kWeighs) {
                    UNROLL
                    for (int p = 0; p < P; ++p)
                        Format::Math::Dot::template weigh<Format, 1>(block[p], inputs, b, run, weighed + first + p);
                }
            }
        }
    }
    if constexpr (kSpanWide) {
        NO_UNROLL
        for (int p = 0; p < kPanels; ++p)
            add_span<Format>(slices[p], inputs, subtotals[p], weighed + p, sums + p * kPanelSums);
    }
}

// A vector for each step, then a multiplier for each run, then the minimums.
template <class Arithmetic>
struct UnpackedGroups {
    using Math = Arithmetic;
    using Chunk = typename Math::Dot::Chunk;
    static constexpr int kSteps = Math::Dot::kSteps;
    static constexpr int kBlockBytes = (kSteps + Math::kRuns + Math::kMinimums) * kVectorBytes, kSharedBytes = 0;
    INLINE static I codes(const uint8_t* block, int step) { return load_int(block + step * kVectorBytes); }
    INLINE static I multiplier(const uint8_t*, const uint8_t* block, int run) { return codes(block, kSteps + run); }
    INLINE static F minimum(const uint8_t*, const uint8_t* block, int piece) {
        return Math::kMinimum ? as_float(codes(block, kSteps + Math::kRuns + piece)) : zero();
    }

    template <int P, int R, bool kStream>
    INLINE static void tile(const Slice* slices, int blocks, const Chunk* inputs, float* sums) {
        grouped_tile<UnpackedGroups, P, R, 0>(slices, blocks, inputs, sums);
    }
};

// value = finish(scale x code + minimum), or with no minimum, finish(scale x (code - the middle code)).
// A block is its scales, then its codes. A way to scale codes has what follows, and also:
//   kBytes                          the size of a block's scales and minimums
//   scale(header, block, piece)     each lane's, as I or F
//   put(source, header, block)      writes the factors, scales and minimums of 16 CodeBlocks
struct ScalesDefaults : FormatDefaults {
    static constexpr int kPieces = 1;        // the scales in a block of one row
    static constexpr bool kWhole = false;    // they are whole numbers
    static constexpr bool kMinimum = false;  // a block has a minimum too
    static constexpr bool kTakesCodes = true;
    INLINE static F minimum(const uint8_t*, const uint8_t*, int) { return zero(); }
};

// For the less common encodings. Tiles of every height for them all would double the build's time.
struct RareScales : ScalesDefaults {
    static constexpr int kStreamRows = 4;
};

// Bytes under a factor for each row, which the panel's header starts with.
struct RowFactor : ScalesDefaults {
    static constexpr bool kWhole = true;
    INLINE static F finish(const uint8_t* header, F sum) { return sum * load((const float*)header); }
};

struct ScaleAndMinimum : RowFactor {
    static constexpr int kHeaderBytes = 2 * kVectorBytes, kBytes = 2 * kLanes;  // the minimums' factor is relative
    static constexpr bool kMinimum = true;
    INLINE static I scale(const uint8_t*, const uint8_t* block, int) { return load_unsigned_bytes(block); }
    INLINE static F minimum(const uint8_t* header, const uint8_t* block, int) {
        return to_float(load_signed_bytes(block + kLanes)) * load((const float*)header + kLanes);
    }
    static void put(const CodeBlocks& source, uint8_t* header, uint8_t* block) {
        const F factor = source.factor();
        store((float*)header, factor);
        store((float*)header + kLanes, if_less(zero(), abs(factor), source.minimum_factor() / factor, zero()));
        source.copy_scales(0, block);
        source.copy_minimums(0, block + kLanes);
    }
};

struct SignedScale : RowFactor {
    static constexpr int kHeaderBytes = kVectorBytes, kBytes = kLanes;
    INLINE static I scale(const uint8_t*, const uint8_t* block, int) { return load_signed_bytes(block); }
    static void put(const CodeBlocks& source, uint8_t* header, uint8_t* block) {
        store((float*)header, source.factor());
        source.copy_scales(0, block);
    }
};

INLINE F to_float(F x) { return x; }

// What a quad of codes stands for, as four bytes. For most encodings that is the codes; others have a table.
struct PlainCodes {
    INLINE static I of(I codes) { return codes; }
};

// The format for codes of kCodeBits under `Scales`. With no minimum, the byte kMiddle stands for zero.
template <int kCodeBits, class Scales, class Dot = ByteDot, int kMiddle = 1 << (kCodeBits - 1),
          class Bytes = PlainCodes>
struct Groups : Scales {
    static constexpr int kBits = kCodeBits;
    // A narrow sum holds a block's products with codes of up to 16, or half a block's with codes of up to 32. Counting
    // codes from their middle halves them, and the sum may wrap round on its way. Wider codes need rotated.h.
    static constexpr bool kCentred = !Scales::kMinimum || (Dot::kNarrow && kBits > 4) || kBits == 8;
    static constexpr int kRuns = Dot::kNarrow && kBits == 6 ? 2 : Scales::kPieces;
    using Math = Arithmetic<Dot, kRuns, kCentred, Dot::kNarrow && Scales::kWhole, Scales::kMinimum>;
    using Chunk = typename Dot::Chunk;
    using Unpacked = UnpackedGroups<Math>;
    static constexpr int kBlockBytes = Scales::kBytes + Codes<kBits>::kBytes;
    static constexpr int kTilePanels = kAccumulators >= 24 ? 4 : 1;
    static constexpr bool kGrouped = true;
    static constexpr int kTaken = kBits == 8 && ByteDot::kSignedCodes ? 128 : 0;  // from each code, to make it signed
    static constexpr Runs kInputRuns = {kRuns, kCentred ? kMiddle - kTaken : 0};

    INLINE static I codes(const uint8_t* block, int step) {
        return Bytes::of(Dot::template codes<kBits>(block + Scales::kBytes, step));
    }
    INLINE static I multiplier(const uint8_t* header, const uint8_t* block, int run) {
        const int piece = run * Scales::kPieces / kRuns;
        if constexpr (Dot::kSpanWide) return Dot::multiplier(Scales::whole_scale(block, piece));
        else return Math::multiplier(Scales::scale(header, block, piece));
    }
    INLINE static F minimum(const uint8_t* header, const uint8_t* block, int piece) {
        if constexpr (Dot::kSums > 1) return Dot::minimum(Scales::whole_minimum(block, piece));
        const F stored = Scales::minimum(header, block, piece);
        if (!Scales::kMinimum || !kCentred) return stored;
        return fma(to_float(Scales::scale(header, block, 0)), splat(kMiddle), stored);
    }

    static void put(const CodeBlocks& source, uint8_t* header, uint8_t* block) {
        Scales::put(source, header, block);
        source.put_codes<kBits>(block + Scales::kBytes);
    }

    INLINE static F value(const uint8_t* header, const uint8_t* block, int k) {
        const I quad = Bytes::of(Codes<kBits>::quad(block + Scales::kBytes, k / 4));
        const F code = to_float(quad >> k % 4 * 8 & 255) - splat(Scales::kMinimum ? 0 : kMiddle);
        const int piece = k * Scales::kPieces / kBlock;
        const F scale = to_float(Scales::scale(header, block, piece));
        return Scales::finish(header, fma(code, scale, Scales::minimum(header, block, piece)));
    }

    // With kSigned, the middle is taken from each code, and no sum needs a start.
    template <bool kSigned = false>
    INLINE static void unpack(const uint8_t* header, const uint8_t* block, uint8_t* out) {
        UNROLL
        for (int step = 0; step < Dot::kSteps; ++step, out += kVectorBytes) {
            const I quad = codes(block, step);
            if constexpr (!kSigned || !kCentred) store_int(out, quad);
            else store_int(out, (quad + splat_int((128 - kMiddle) * kEachByte)) ^ splat_int(128 * kEachByte));
        }
        UNROLL
        for (int run = 0; run < kRuns; ++run, out += kVectorBytes) store_int(out, multiplier(header, block, run));
        UNROLL
        for (int piece = 0; piece < Math::kMinimums; ++piece)
            store((float*)out + piece * kLanes, minimum(header, block, piece));
    }
};

using Int4 = Groups<4, ScaleAndMinimum>;
using Int6 = Groups<6, SignedScale>;

// value = factor x (code - 128), with one factor for each row. No block has a scale, so a run can be a whole chunk.
template <bool kUnpacked>
struct WholeRows : FormatDefaults {
#ifdef UNSTALL_WORD_DOT
    using Dot = WordDot<kSpan>;
    INLINE static I start(const typename Dot::Chunk& row) { return splat_int(row.starts[0]); }
#else
    using Dot = ByteDot;
    INLINE static I start(const ByteChunk&) { return splat_int(0); }
#endif
    using Chunk = typename Dot::Chunk;
    static constexpr int kSteps = Dot::kSteps;
    using Unpacked = WholeRows<true>;
    static constexpr int kHeaderBytes = kVectorBytes, kBlockBytes = (kUnpacked ? kSteps : kQuads) * kVectorBytes;
    static constexpr int kTilePanels = Float32::kTilePanels;
    static constexpr bool kTakesCodes = true;

    static void put(const CodeBlocks& source, uint8_t* header, uint8_t* block) {
        store((float*)header, source.factor());
        source.put_codes<8>(block);
    }
    INLINE static I codes_for(const uint8_t* block, int step) {
        return kUnpacked ? load_int(block + step * kVectorBytes) : Dot::template codes<8>(block, step);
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
                        codes[p] = codes_for(block, step);
                        pin(codes[p]);
                    }
                    UNROLL
                    for (int r = 0; r < R; ++r) {
                        const I x = splat_int(read<uint32_t>(inputs[r].codes + 4 * (b * kSteps + step)));
                        UNROLL
                        for (int p = 0; p < P; ++p) Dot::add(run[p][r], codes[p], x);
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
