// Many rows times panels of codes, with AMX. The results are those of blocks.h, bit for bit.
//
// An unpacked block is already AMX's second operand, and 16 rows' bytes are its first. So one instruction gives a
// block's integer totals for 16 rows. But weights and activations both have a scale for each block, so the totals must
// then go through memory to the vector registers, to be scaled and added as blocks.h does it. That sets the pace: while
// AMX is in use, Intel's cores run only one of their two AVX-512 multipliers.
#pragma once

constexpr int kAmxPanels = 2;  // unpacked at a time. Four would crowd L1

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

// One chunk of kAmxPanels unpacked panels, on its way through all of a task's rows.
//
// A block takes four turns: its operands are loaded, they are multiplied, the totals are stored, and they are scaled.
// Each of those is slow to finish, so four blocks are under way at once, even from one panel or tile to the next.
template <bool kMinimum, bool kSpanWide>
struct AmxChunk {
    using Unpacked = UnpackedGroups<Arithmetic<ByteDot, 1, false, false, kMinimum>>;
    static constexpr int kBytes = Unpacked::kBlockBytes, kBlocks = kSpan / kBlock;

    struct Pair {  // of blocks
        const uint8_t* codes;
        const uint8_t* inputs;  // the first row's
        const uint8_t* later;   // the packed weights that take its place in the next chunk
    };

    alignas(kCacheLine) uint32_t totals[2][kAmxRows][kLanes];
    Pair pairs[kAmxPanels * kBlocks / 2 + 2];  // in their order, and then the next tile's first two
    int blocks, pair_count;
    int fetched_bytes;  // of each pair's `later`, by each tile

    template <int kOdd>
    INLINE static void load_operands(const Pair& pair, int row) {
        amx::load<kInputsRegister + kOdd>(pair.inputs + size_t(row) * sizeof(ByteChunk) + kOdd * kBlock, sizeof(ByteChunk));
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
    INLINE void scale(const Pair& pair, const ByteChunk* inputs, ptrdiff_t b, F (&sums)[R]) const {
        const uint8_t* block = pair.codes + kOdd * kBytes;
        const F multiplier = as_float(Unpacked::multiplier(nullptr, block, 0));
        const F minimum = Unpacked::minimum(nullptr, block, 0);
        UNROLL
        for (int r = 0; r < R; ++r) {
            const F total = small_to_float(load_int(totals[kOdd][r]));
            if constexpr (kSpanWide) sums[r] = fma(total, multiplier, sums[r]);
            else sums[r] = fma(total * multiplier, splat(inputs[r].scales[b]), sums[r]);
            if constexpr (kMinimum && !kSpanWide) sums[r] = fma(minimum, splat(inputs[r].sums[b]), sums[r]);
        }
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
            pairs[pair_count + i].inputs = pairs[i].inputs + size_t(rows) * sizeof(ByteChunk);
        }
    }

    // Adds to the sums of R rows from `row` on. AMX multiplies kAmxRows whatever R is.
    template <int R>
    NOINLINE void tile(int row, const Slice* panels, float* sums) {
        const ByteChunk* inputs = (const ByteChunk*)pairs[0].inputs + row;
        const ptrdiff_t count = blocks, first_fetched = row / kAmxRows * fetched_bytes, fetched = fetched_bytes;
        const Pair* pair = pairs;
        NO_UNROLL
        for (int p = 0; p < kAmxPanels; ++p, sums += kPanelSums) {
            F kept[R];
            UNROLL
            for (int r = 0; r < R; ++r) kept[r] = kSpanWide ? zero() : load(sums + r * kLanes);
            for (ptrdiff_t b = 0; b < count; b += 2, ++pair) {
                multiply<0>();
                load_operands<1>(pair[1], row);
                store_totals<1>();
                for (ptrdiff_t i = 0; i < fetched; i += kCacheLine) prefetch_stream(pair->later, size_t(first_fetched + i));
                scale<0>(*pair, inputs, b, kept);
                multiply<1>();
                load_operands<0>(pair[2], row);
                store_totals<0>();
                if (b + 1 < count) scale<1>(*pair, inputs, b + 1, kept);
            }
            if constexpr (kSpanWide) {
                const F factor = SpanDot::factor(panels[p].header);
                UNROLL
                for (int r = 0; r < R; ++r)
                    kept[r] = fma(kept[r] * factor, splat(inputs[r].scales[0]), load(sums + r * kLanes));
                for (int b = 0; kMinimum && b < kBlocks; ++b) {
                    const F minimum = Unpacked::minimum(nullptr, panels[p].blocks + b * kBytes, 0);
                    UNROLL
                    for (int r = 0; r < R; ++r) kept[r] = fma(minimum, splat(inputs[r].sums[b]), kept[r]);
                }
            }
            UNROLL
            for (int r = 0; r < R; ++r) store(sums + r * kLanes, kept[r]);
        }
    }
};

template <class Format>
void add_amx_products(const Matmul<Format>& matmul) {
    using Chunk = AmxChunk<Format::Math::kMinimum, Format::Math::Dot::kSpanWide>;
    constexpr int kBlocks = Chunk::kBlocks;
    constexpr int kPairBytes = 2 * (int(span_bytes<Format>()) / kBlocks + Format::kSharedBytes);  // at most
    const MatmulTask& task = matmul.task;
    uint8_t* unpacked = (uint8_t*)(matmul.sums + kMaxStreams * kPanelSums);
    Chunk chunk;
    chunk.fetched_bytes = round_up(divide_up(kPairBytes, divide_up(task.rows, kAmxRows)), kCacheLine);
    set_amx_shapes(kBlockShapes);
    for (int first = 0; first < task.streams; first += kAmxPanels) {
        for (int block = 0; block < matmul.blocks; block += kBlocks) {
            const int count = chunk.blocks = least(kBlocks, matmul.blocks - block);
            const uint8_t* inputs = (const uint8_t*)matmul.inputs(block);
            Slice panels[kAmxPanels];
            chunk.pair_count = 0;
            for (int p = 0; p < kAmxPanels; ++p) {
                const Slice packed = matmul.open(first + p, block);
                const uint8_t* later = matmul.slice(first + p, block + count).blocks;
                uint8_t* out = unpacked + p * kBlocks * Chunk::kBytes;
                panels[p] = {packed.header, out};
                for (int b = 0; b < count; ++b, out += Chunk::kBytes) {
                    const Slice each = blocks_after<Format>(packed, b, packed.shift);
                    Format::template unpack<true>(each.header, each.blocks, out);
                    if (b % 2 == 0) chunk.pairs[chunk.pair_count++] = {out, inputs + b * kBlock, later + b / 2 * kPairBytes};
                }
            }
            chunk.start();
            for (int row = 0; row < task.rows; row += kAmxRows) {
                const int rows = least(kAmxRows, task.rows - row);
                chunk.go_on_after(row + rows < task.rows ? rows : 0);
                for (int stream = first; block == 0 && stream < least(first + kAmxPanels, matmul.outputs); ++stream)
                    matmul.fetch_outputs(stream, row, row + rows);
                // Only even heights are compiled. The sums of a row too many are never read.
                with_count<kAmxRows / 2>(divide_up(rows, 2), [&](auto half) {
                    chunk.template tile<2 * decltype(half)::value>(row, panels,
                                                                   matmul.sums + first * kPanelSums + row * kLanes);
                });
            }
        }
    }
}

template <class Format>
void multiply_with_amx(const MatmulTask& task) {
    if (task.input_rows <= kFewRows) multiply<Format>(task);
    else multiply<Format, add_amx_products<Format>>(task);
}

// With a scale for each half of a block, there would be as much scaling as AMX saves.
template <class Format>
constexpr bool suits_amx() {
    if constexpr (Format::kGrouped) return Format::Math::kRuns == 1;
    else return false;
}
