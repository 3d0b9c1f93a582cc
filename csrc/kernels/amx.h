// Many rows times panels of codes, with AMX. The results are those of blocks.h, bit for bit.
//
// An unpacked block is already AMX's second operand, and 16 rows' bytes are its first. So one instruction gives a
// block's integer totals for 16 rows. But weights and activations both have a scale for each block, so the totals must
// then go through memory to the vector registers, to be scaled and added as blocks.h does it. That sets the pace: while
// AMX is in use, Intel's cores run only one of their two AVX-512 multipliers.
#pragma once

constexpr int kAmxPanels = 2;      // unpacked at a time. Four would crowd L1
constexpr int kRowsBeforeAmx = 8;  // up to here vectors are as quick, and nearly keep up with memory

// There are two registers of each kind, for the even blocks and the odd ones.
constexpr int kTotalsRegister = 0, kInputsRegister = 2, kCodesRegister = 4;
constexpr AmxShapes kBlockShapes = {1, 0, {},
                                    {kVectorBytes, kVectorBytes, kBlock, kBlock, kVectorBytes, kVectorBytes},
                                    {kAmxRows, kAmxRows, kAmxRows, kAmxRows, kQuads, kQuads}};

void get_amx_shapes(AmxShapes& shapes) { amx::store_shapes(shapes); }

// Looking takes a tenth as long as setting.
void set_amx_shapes(const AmxShapes& wanted) {
    AmxShapes present;
    amx::store_shapes(present);
    if (memcmp(&present, &wanted, sizeof present) != 0) amx::load_shapes(wanted);
}

// `to_float` for totals within 2^22 of zero, without the multiplier that it would take.
INLINE F small_to_float(I x) { return as_float(x + as_int(splat(kRounder))) - splat(kRounder); }

// Up to a span of kAmxPanels unpacked panels, on its way through all of a task's rows.
//
// A block takes four turns: its operands are loaded, they are multiplied, the totals are stored, and they are scaled.
// Each of those is slow to finish, so four blocks are under way at once, even from one panel or tile to the next.
template <bool kMinimum, bool kSpanWide>
struct AmxSweep {
    using Unpacked = UnpackedGroups<Arithmetic<ByteDot, 1, false, false, kMinimum>>;
    static constexpr int kBytes = Unpacked::kBlockBytes, kBlocks = kSpan / kBlock;
    static constexpr ptrdiff_t kRowBytes = sizeof(ByteChunk), kRowFloats = kRowBytes / sizeof(float);
    static constexpr ptrdiff_t kSumsAfterScales = (offsetof(ByteChunk, sums) - offsetof(ByteChunk, scales)) / sizeof(float);

    struct Pair {  // of blocks
        const uint8_t* codes;
        const uint8_t* inputs;  // the first row's,
        const float* scales;    // and their scales
        const uint8_t* later;   // the packed weights that take its place in the next sweep
    };

    alignas(kCacheLine) uint32_t totals[2][kAmxRows][kLanes];
    F factors[kAmxPanels];                     // each panel's, for a span; or else for the last sweep
    Pair pairs[kAmxPanels * kBlocks / 2 + 2];  // in their order, and then the next tile's first two
    int blocks, pair_count;
    int fetched_bytes;  // of each pair's `later`, by each tile
    bool is_first, is_last;

    template <int kOdd>
    INLINE static void load_operands(const Pair& pair, int row) {
        amx::load<kInputsRegister + kOdd>(pair.inputs + row * kRowBytes + kOdd * kBlock, kRowBytes);
        amx::load<kCodesRegister + kOdd>(pair.codes + kOdd * kBytes, kVectorBytes);
    }

    template <int kOdd>
    INLINE static void multiply() {
        amx::clear<kTotalsRegister + kOdd>();
        amx::dot_bytes<kTotalsRegister + kOdd, kInputsRegister + kOdd, kCodesRegister + kOdd>();
    }

    template <int kOdd>
    INLINE void store_totals() {
        amx::store<kTotalsRegister + kOdd>(totals[kOdd], kVectorBytes);
    }

    // As `add_run` does, or `gather_run`.
    template <int kOdd, int R>
    INLINE void scale(const uint8_t* codes, const float* scales, F (&sums)[R]) const {
        const F multiplier = as_float(Unpacked::multiplier(nullptr, codes + kOdd * kBytes, 0));
        const F minimum = Unpacked::minimum(nullptr, codes + kOdd * kBytes, 0);
        UNROLL
        for (int r = 0; r < R; ++r) {
            const F total = small_to_float(load_int(totals[kOdd][r]));
            const float* own = scales + r * kRowFloats + kOdd;
            if constexpr (kSpanWide) sums[r] = fma(total, multiplier, sums[r]);
            else sums[r] = fma(total * multiplier, splat(*own), sums[r]);
            if constexpr (kMinimum && !kSpanWide) sums[r] = fma(minimum, splat(own[kSumsAfterScales]), sums[r]);
        }
    }

    // As `add_span` does. The subtotals become the sums.
    template <int R>
    INLINE void end_span(int p, int row, const float* before, F (&sums)[R]) const {
        const Pair& start = pairs[p * kBlocks / 2];
        const ByteChunk* inputs = (const ByteChunk*)start.inputs + row;
        UNROLL
        for (int r = 0; r < R; ++r)
            sums[r] = fma(sums[r] * factors[p], splat(inputs[r].scales[0]), is_first ? zero() : load(before + r * kLanes));
        for (int b = 0; kMinimum && b < kBlocks; ++b) {
            const F minimum = Unpacked::minimum(nullptr, start.codes + b * kBytes, 0);
            UNROLL
            for (int r = 0; r < R; ++r) sums[r] = fma(minimum, splat(inputs[r].sums[b]), sums[r]);
        }
    }

    // A pair's share of the inputs that are `distance` bytes after the first row's. The panels take some rows each.
    INLINE static void fetch_inputs(const Pair& pair, int p, ptrdiff_t left, ptrdiff_t distance) {
        constexpr int kRows = kAmxRows / kAmxPanels, kScaleRows = kRows / (kBlocks / 2);
        distance += p * kRows * kRowBytes;
        UNROLL
        for (int r = 0; r < kRows; ++r) prefetch(pair.inputs, size_t(distance + r * kRowBytes));
        distance += (left - 1) / 2 * kScaleRows * kRowBytes;
        UNROLL
        for (int r = 0; r < kScaleRows; ++r) prefetch(pair.scales, size_t(distance + r * kRowBytes));
    }

    // Gets the first three blocks under way.
    INLINE void start() {
        load_operands<0>(pairs[0], 0);
        load_operands<1>(pairs[0], 0);
        multiply<0>();
        multiply<1>();
        load_operands<0>(pairs[1], 0);
        store_totals<0>();
    }

    // Says where the next tile starts, counting from this one.
    INLINE void go_on_after(int rows) {
        for (int i = 0; i < 2; ++i) {
            pairs[pair_count + i].codes = pairs[i].codes;
            pairs[pair_count + i].inputs = pairs[i].inputs + rows * kRowBytes;
        }
    }

    // Adds to the sums of R rows from `row` on. AMX multiplies kAmxRows whatever R is.
    template <int R>
    NOINLINE void tile(int row, ptrdiff_t next_inputs, float* sums) {
        const ptrdiff_t fetched = fetched_bytes, first_fetched = row / kAmxRows * fetched;
        const Pair* pair = pairs;
        NO_UNROLL
        for (int p = 0; p < kAmxPanels; ++p, sums += kPanelSums) {
            F kept[R];
            UNROLL
            for (int r = 0; r < R; ++r) kept[r] = zero();
            if (!kSpanWide && !is_first) {
                UNROLL
                for (int r = 0; r < R; ++r) kept[r] = load(sums + r * kLanes);
            }
            for (ptrdiff_t left = blocks; left > 0; left -= 2, ++pair) {
                const uint8_t* codes = pair->codes;
                const float* scales = pair->scales + row * kRowFloats;
                multiply<0>();
                load_operands<1>(pair[1], row);
                store_totals<1>();
                for (ptrdiff_t i = 0; i < fetched; i += kCacheLine) prefetch(pair->later, size_t(first_fetched + i));
                scale<0>(codes, scales, kept);
                multiply<1>();
                load_operands<0>(pair[2], row);
                store_totals<0>();
                fetch_inputs(*pair, p, left, next_inputs);
                if (left > 1) scale<1>(codes, scales, kept);
            }
            if constexpr (kSpanWide) {
                end_span(p, row, sums, kept);
            } else if (is_last) {
                UNROLL
                for (int r = 0; r < R; ++r) kept[r] = kept[r] * factors[p];
            }
            UNROLL
            for (int r = 0; r < R; ++r) store(sums + r * kLanes, kept[r]);
        }
    }
};

// Unpacks a sweep's blocks, from `first` on, of the streams from `stream` on.
template <class Format, class Sweep>
INLINE void unpack_sweep(const Matmul<Format>& matmul, int stream, int first, Sweep& sweep) {
    constexpr int kPairBytes = 2 * (int(span_bytes<Format>()) / Sweep::kBlocks + Format::kSharedBytes);  // at most
    uint8_t* out = (uint8_t*)(matmul.sums + kMaxStreams * kPanelSums);
    sweep.fetched_bytes = round_up(divide_up(kPairBytes, divide_up(matmul.task.rows, kAmxRows)), kCacheLine);
    sweep.pair_count = 0;
    for (int p = 0; p < kAmxPanels; ++p) {
        const uint8_t* header = matmul.slice(stream + p, first).header;
        sweep.factors[p] = Format::Math::Dot::kSpanWide ? SpanDot::factor(header) : Format::finish(header, splat(1.f));
        const uint8_t* later = matmul.slice(stream + p, first + sweep.blocks).blocks;
        for (unsigned b = unsigned(first), stop = b + unsigned(sweep.blocks); b < stop; ++b, out += Sweep::kBytes) {
            const Slice block = matmul.slice(stream + p, int(b));
            Format::template unpack<true>(block.header, block.blocks, out);
            if (b % 2) continue;
            const ByteChunk* inputs = matmul.inputs(int(b));
            const unsigned place = b % Sweep::kBlocks;
            sweep.pairs[sweep.pair_count++] = {out, inputs->codes + place * kBlock, inputs->scales + place, later};
            later += kPairBytes;
        }
    }
}

// For several tiles of rows, which share what is unpacked.
template <class Format>
void sweep_panels(const Matmul<Format>& matmul) {
    using Sweep = AmxSweep<Format::Math::kMinimum, Format::Math::Dot::kSpanWide>;
    const MatmulTask& task = matmul.task;
    const int blocks = matmul.blocks;
    // The sweeps are of one length, as a short one is slow for its size.
    const int length = round_up(divide_up(blocks, divide_up(blocks, Sweep::kBlocks)), 2);
    Sweep sweep;
    for (int stream = 0; stream < task.streams; stream += kAmxPanels) {
        for (int first = 0; first < blocks; first += length) {
            sweep.blocks = least(length, blocks - first);
            sweep.is_first = first == 0;
            sweep.is_last = first + length >= blocks;
            unpack_sweep(matmul, stream, first, sweep);
            sweep.start();
            const ptrdiff_t next_sweep = matmul.inputs(sweep.is_last ? 0 : first + length) - matmul.inputs(first);
            for (int row = 0; row < task.rows; row += kAmxRows) {
                const int stop = least(row + kAmxRows, task.rows);
                sweep.go_on_after(stop < task.rows ? kAmxRows : 0);
                for (int p = stream; sweep.is_last && p < least(stream + kAmxPanels, matmul.outputs); ++p)
                    matmul.fetch_outputs(p, row, stop);
                // Only even heights are compiled. The sums of a row too many are never read.
                with_count<kAmxRows / 2>(divide_up(stop - row, 2), [&](auto half) {
                    sweep.template tile<2 * decltype(half)::value>(row, (stop < task.rows ? stop : next_sweep) * Sweep::kRowBytes,
                                                                  matmul.sums + stream * kPanelSums + row * kLanes);
                });
            }
        }
    }
}

// Unpacks a task's blocks, panel after panel, into a ring of pairs. Past the end of a panel or of the task, it repeats some.
template <class Format, class Sweep>
struct AmxRing {
    static constexpr unsigned kPairs = 4;
    static constexpr size_t kFar = 4096, kNear = 1024;  // how far ahead weights are fetched into L2, and into L1

    const Matmul<Format>& matmul;
    const ByteChunk* const inputs = matmul.inputs(0);
    const int blocks = matmul.blocks, input_rows = matmul.task.input_rows, shift = matmul.task.linear->weight.shift;
    uint8_t* const memory = (uint8_t*)(matmul.sums + kMaxStreams * kPanelSums);
    const uint8_t* panel = matmul.panels[0];
    int stream = 0, first = 0;  // of the pair that is next

    template <int kOdd>
    INLINE void unpack(Sweep& sweep, unsigned slot) {
        const unsigned b = unsigned(kOdd ? least(first + 1, blocks - 1) : first), place = b % Sweep::kBlocks;
        const Slice block = slice_of<Format>(panel, int(b), shift);
        uint8_t* out = memory + (2 * slot + kOdd) * Sweep::kBytes;
        Format::template unpack<true>(block.header, block.blocks, out);
        UNROLL
        for (size_t line = 0; line < Format::kBlockBytes + Format::kSharedBytes; line += kCacheLine) {
            prefetch_stream(block.blocks, kFar + line);
            prefetch(block.blocks, kNear + line);
        }
        if constexpr (!kOdd) {
            const ByteChunk& chunk = inputs[size_t(b / Sweep::kBlocks) * size_t(input_rows)];
            sweep.pairs[slot] = {out, chunk.codes + place * kBlock, chunk.scales + place, nullptr};
        } else if ((first += 2) >= blocks) {
            first = 0;
            stream = least(stream + 1, matmul.task.streams - 1);
            panel = matmul.panels[stream];
        }
    }
};

// For one tile, of up to R rows, whose sweeps would spend much of their time starting and stopping. Instead the whole
// task is one run of blocks, each unpacked a few turns before AMX needs it.
template <class Format, int R>
NOINLINE void stream_panels(const Matmul<Format>& matmul) {
    using Sweep = AmxSweep<Format::Math::kMinimum, false>;
    constexpr unsigned kRing = AmxRing<Format, Sweep>::kPairs;
    const int blocks = matmul.blocks, streams = matmul.task.streams;
    Sweep sweep;
    AmxRing<Format, Sweep> ring{matmul};
    for (int stream = 0; stream < matmul.outputs; ++stream) matmul.fetch_outputs(stream, 0, matmul.task.rows);
    NO_UNROLL
    for (unsigned slot = 0; slot < kRing - 1; ++slot) {
        ring.template unpack<0>(sweep, slot);
        ring.template unpack<1>(sweep, slot);
    }
    sweep.start();
    for (unsigned stream = 0, pair = 0; stream < unsigned(streams); ++stream) {
        F kept[R];
        UNROLL
        for (int r = 0; r < R; ++r) kept[r] = zero();
        for (int left = blocks; left > 0; left -= 2, ++pair) {
            const typename Sweep::Pair own = sweep.pairs[pair % kRing];
            Sweep::template multiply<0>();
            Sweep::template load_operands<1>(sweep.pairs[(pair + 1) % kRing], 0);
            sweep.template store_totals<1>();
            sweep.template scale<0>(own.codes, own.scales, kept);
            ring.template unpack<0>(sweep, (pair + 3) % kRing);
            Sweep::template multiply<1>();
            Sweep::template load_operands<0>(sweep.pairs[(pair + 2) % kRing], 0);
            sweep.template store_totals<0>();
            if (left > 1) sweep.template scale<1>(own.codes, own.scales, kept);
            ring.template unpack<1>(sweep, (pair + 3) % kRing);
        }
        UNROLL
        for (int r = 0; r < R; ++r)
            store(matmul.sums + stream * kPanelSums + r * kLanes, Format::finish(matmul.panels[stream], kept[r]));
    }
}

template <class Format>
NOINLINE void multiply_in_tiles(const MatmulTask& task) {
    constexpr bool kStreams = !Format::Math::Dot::kSpanWide;
    const Matmul<Format> matmul(task);
    set_amx_shapes(kBlockShapes);
    if (!kStreams || task.rows > kAmxRows) {
        sweep_panels(matmul);
    } else if constexpr (kStreams) {
        if (task.rows > kFewRows) stream_panels<Format, kAmxRows>(matmul);
        else stream_panels<Format, kFewRows>(matmul);
    }
    write_panels(task, matmul.sums, matmul.outputs);
}

template <class Format>
void multiply_with_amx(const MatmulTask& task) {
    if (task.input_rows <= (Format::Math::Dot::kSpanWide ? kFewRows : kRowsBeforeAmx)) multiply<Format>(task);
    else multiply_in_tiles<Format>(task);
}

// With a scale for each half of a block, there would be as much scaling as AMX saves.
template <class Format>
constexpr bool suits_amx() {
    if constexpr (Format::kGrouped) return Format::Math::kRuns == 1;
    else return false;
}
