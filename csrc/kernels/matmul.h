// One task of a matmul, for any format: a few panels times a block of rows, and all that is fused after it.
// kernels.h defines the terms, and floats.h says what a format has.
//
// The sums of the whole task live in its scratch memory, a vector for each panel and row. The columns are taken a chunk
// at a time, and each tile adds its chunk to them. The epilogue (bias, activation, gate, residual) writes them out.
#pragma once

// The panels in a task with many rows. That is the widest tile's P, so that a task is whole tiles.
constexpr int kMaxStreams = 4;

// The ways to read for few rows that measured best on processors of each kind: the streams for a single row, and how
// many panels of codes share a tile.
#ifdef UNSTALL_AVX2
constexpr int kStreamsForOneRow = 4, kMostGroupedPanels = 1;
#else
constexpr int kStreamsForOneRow = 2, kMostGroupedPanels = 2;
#endif

// Where in a task's scratch memory the sums of Pass::gate wait.
constexpr size_t kWaitingGates = kKernelScratch - kMaxStreams / 2 * kPanelSums * sizeof(float);

constexpr int streams_for(int rows) {
    if (rows == 1) return kStreamsForOneRow;
    return rows <= kFewRows ? 2 : kMaxStreams;
}

// With a gate, the second half of the streams read the gate's panels for the same outputs as the first half's.
// A stream that has run out repeats the last panel, and its sums are dropped.
INLINE const uint8_t* panel_of(const MatmulTask& task, int stream, int streams) {
    const Linear& linear = *task.linear;
    const bool gate = linear.gate.bytes && stream >= streams / 2;
    const int panel = task.first_panel + (gate ? stream - streams / 2 : stream) * task.panel_stride;
    return (gate ? linear.gate : linear.weight).bytes +
           size_t(least(panel, (linear.weight.rows - 1) / kLanes)) * linear.weight.panel_bytes;
}

// A tile prefetches some way ahead of itself, so nothing fetches a stream's first lines. This does, while the thread
// is still preparing the activations.
void warm_up(const MatmulTask& task) {
    constexpr int kWarmBytes = kWidth == 16 ? 2 * lead_for(2) : 2048;
    const int streams = task.streams;
    for (int stream = 0; stream < streams; ++stream) {
        const uint8_t* panel = panel_of(task, stream, streams);
        for (int line = 0; line < kWarmBytes / streams; line += kCacheLine) prefetch_stream(panel, size_t(line));
    }
}

// Only even heights and a single row are compiled, which halves the build's time.
template <class Unpacked, int P, int kRows, class Chunk>
INLINE void unpacked_tiles(const Slice* slices, int blocks, const Chunk* inputs, int rows, float* sums) {
    if (rows > 1) {
        with_count<kRows / 2>(rows / 2, [&](auto pairs) {
            Unpacked::template tile<P, 2 * decltype(pairs)::value, false>(slices, blocks, inputs, sums);
        });
    }
    if (rows % 2) Unpacked::template tile<P, 1, false>(slices, blocks, inputs + rows - 1, sums + (rows - 1) * kLanes);
}

template <class Format>
struct Matmul {
    using Chunk = typename Format::Chunk;
    using Unpacked = typename Format::Unpacked;
    static constexpr int kChunkBlocks = Chunk::kColumns / kBlock;
    static constexpr size_t kOpenedAt = kWaitingGates - kMaxStreams * Format::kOpenBytes;  // in the scratch memory

    const MatmulTask& task;
    const uint8_t* panels[kMaxStreams];
    int blocks;   // in a panel
    int outputs;  // the streams that are not the gate's
    float* sums;

    INLINE explicit Matmul(const MatmulTask& given)
        : task(given),
          panels{},
          blocks(divide_up(task.linear->weight.columns, kBlock)),
          outputs(task.linear->gate.bytes ? task.streams / 2 : task.streams),
          sums((float*)task.scratch) {
        for (int stream = 0; stream < task.streams; ++stream) panels[stream] = panel_of(task, stream, task.streams);
    }

    Slice slice(int stream, int block) const { return slice_of<Format>(panels[stream], block, task.linear->weight.shift); }

    // The same for a chunk that is decoded next. Each stream's chunks are opened once, and in order.
    Slice open(int stream, int block) const {
        if constexpr (Format::kOpenBytes == 0) return slice(stream, block);
        else return Format::open(slice(stream, block), block, task.scratch + kOpenedAt + stream * Format::kOpenBytes);
    }

    // Another core usually read these lines last, and they take long to come.
    void fetch_outputs(int stream, int first, int stop) const {
        const size_t column = size_t(task.first_panel + stream * task.panel_stride) * kLanes;
        for (int row = first; row < stop; ++row)
            prefetch(task.out, (size_t(task.first_row + row) * task.out_stride + column) * sizeof(float));
    }

    const Chunk* inputs(int block) const {
        return (const Chunk*)task.inputs + size_t(block / kChunkBlocks) * size_t(task.input_rows) + task.first_row;
    }

    // Memory sets the pace, so the weights are decoded in registers as they arrive.
    template <int kStreams, int kMostRows>
    void multiply_few() const {
        // Decoding takes registers too, so the sums get only five sixths of their usual number.
        static constexpr int kRegisters = most(1, kAccumulators * 5 / 6);
        static constexpr int kRows = least(Format::kGrouped ? kAccumulators : kRegisters, kMostRows);
        for (int stream = 0; stream < outputs; ++stream) fetch_outputs(stream, 0, task.rows);
        // Rows that need several tiles are shared evenly among them, as a short tile decodes as much as a tall one.
        const int even_rows = kMostRows == 1 ? 1 : divide_up(task.rows, divide_up(task.rows, kRows));
        for (int block = 0; block < blocks; block += kChunkBlocks) {
            const int count = least(kChunkBlocks, blocks - block);
            Slice slices[kStreams];
            for (int p = 0; p < kStreams; ++p) slices[p] = open(p, block);
            for (int row = 0; row < task.rows; row += even_rows) {
                with_count<kRows>(least(even_rows, task.rows - row), [&](auto rows) {
                    constexpr int R = decltype(rows)::value;
                    constexpr int P = kStreams * R <= kRegisters ? kStreams : 1;
                    if constexpr (Format::kGrouped) {
                        grouped_tile<Format, least(P, kMostGroupedPanels), R, kStreams>(
                            slices, count, inputs(block) + row, sums + row * kLanes);
                    } else {
                        for (int p = 0; p < kStreams; p += P) {
                            Format::template tile<P, R, true>(slices + p, count, inputs(block) + row,
                                                              sums + p * kPanelSums + row * kLanes);
                        }
                    }
                });
            }
        }
    }

    // Arithmetic sets the pace, so a chunk of the weights is decoded once, into L1, for all rows.
    void multiply_many() const {
        static constexpr int P = Format::kTilePanels;
        static constexpr int kRows = kAccumulators / P;  // the tallest tile's
        static constexpr int kPackedBytes = kChunkBlocks * (Format::kBlockBytes + Format::kSharedBytes);  // at most
        static constexpr int kUnpackedBytes = kChunkBlocks * Unpacked::kBlockBytes;
        static_assert(kMaxStreams * kPanelSums * sizeof(float) + P * kUnpackedBytes <= kOpenedAt);
        uint8_t* unpacked = (uint8_t*)(sums + kMaxStreams * kPanelSums);
        const int tiles = divide_up(task.rows, kRows);
        const int share = round_up(divide_up(kPackedBytes, tiles), kCacheLine);
        for (int block = 0; block < blocks; block += kChunkBlocks) {
            const int count = least(kChunkBlocks, blocks - block);
            for (int stream = 0; stream < kMaxStreams; stream += P) {
                Slice slices[P];
                for (int p = 0; p < P; ++p) {
                    const Slice packed = open(stream + p, block);
                    uint8_t* out = unpacked + p * kUnpackedBytes;
                    for (int b = 0; b < count; ++b) {
                        const Slice each = blocks_after<Format>(packed, b, packed.shift);
                        Format::unpack(each.header, each.blocks, out + b * Unpacked::kBlockBytes);
                    }
                    slices[p] = {packed.header, out};
                }
                const bool wraps = stream + P == kMaxStreams;  // next comes the first stream's next chunk
                for (int row = 0, fetched = 0; row < task.rows; row += kRows) {
                    // Each tile fetches its share of the weights that are unpacked next.
                    for (const int stop = least(fetched + share, kPackedBytes); fetched < stop; fetched += kCacheLine) {
                        for (int p = 0; p < P; ++p) {
                            prefetch_stream((wraps ? slice(p, block + count) : slice(stream + P + p, block)).blocks,
                                            size_t(fetched));
                        }
                    }
                    for (int p = stream; block == 0 && p < least(stream + P, outputs); ++p)
                        fetch_outputs(p, row, least(row + kRows, task.rows));
                    unpacked_tiles<Unpacked, P, kRows>(slices, count, inputs(block) + row,
                                                       least(kRows, task.rows - row),
                                                       sums + stream * kPanelSums + row * kLanes);
                }
            }
        }
    }
};

// The epilogue, for one panel's outputs.
NOINLINE void write_panel(const MatmulTask& task, int panel, const float* sums, const float* gate_sums) {
    const Linear& linear = *task.linear;
    const F bias = linear.bias ? load(linear.bias + panel * kLanes) : zero();
    const F gate_bias = linear.gate_bias ? load(linear.gate_bias + panel * kLanes) : zero();
    const auto write = [&](const auto& finish) {
        const size_t stride = task.out_stride;
        const bool accumulate = linear.accumulate;
        float* out = task.out + size_t(task.first_row) * stride + panel * kLanes;
        for (int at = 0, stop = task.rows * kLanes; at < stop; at += kLanes, out += stride) {
            const F y = finish(load(sums + at) + bias, at);
            store(out, accumulate ? load(out) + y : y);
        }
    };
    // The two usual cases have short loops of their own, in which many rows can wait for their cache lines at once.
    const bool unscaled = linear.scale == 1 && linear.soft_cap == 0;
    if (unscaled && !gate_sums && linear.activation == Activation::none) return write([](F y, int) { return y; });
    if (unscaled && gate_sums && linear.activation == Activation::silu)
        return write([&](F y, int at) { return activate_gated(load(gate_sums + at) + gate_bias, y, Activation::silu); });
    write([&](F y, int at) {
        if (gate_sums) y = activate_gated(load(gate_sums + at) + gate_bias, y, linear.activation);
        else y = activate(y, linear.activation);
        if (linear.scale != 1) y = y * splat(linear.scale);
        return linear.soft_cap != 0 ? soft_cap(y, linear.soft_cap) : y;
    });
}

NOINLINE void write_panels(const MatmulTask& task, const float* sums, int outputs) {
    const int panels = divide_up(task.linear->weight.rows, kLanes);
    for (int stream = 0, panel = task.first_panel; stream < outputs && panel < panels;
         ++stream, panel += task.panel_stride) {
        const float* gates = task.linear->gate.bytes ? sums + (outputs + stream) * kPanelSums : nullptr;
        float* waiting = (float*)(task.scratch + kWaitingGates) + stream * kPanelSums;
        if (gates && task.pass == Pass::gate) memcpy(waiting, gates, size_t(task.rows) * kVectorBytes);
        else write_panel(task, panel, sums + stream * kPanelSums, task.pass == Pass::weight ? waiting : gates);
    }
}

template <class Format>
void multiply(const MatmulTask& task) {
    const Matmul<Format> matmul(task);
    const int streams = task.streams;
    float* sums = matmul.sums;
    for (int stream = 0; stream < streams; ++stream) {
        for (int row = 0; row < task.rows; ++row) store(sums + stream * kPanelSums + row * kLanes, zero());
    }
    if (task.input_rows == 1 && streams == streams_for(1)) matmul.template multiply_few<streams_for(1), 1>();
    else if (task.input_rows <= kFewRows) matmul.template multiply_few<streams_for(kFewRows), Format::kStreamRows>();
    else matmul.multiply_many();
    if constexpr (Format::kHeaderBytes > 0) {
        for (int stream = 0; stream < streams; ++stream) {
            float* sum = sums + stream * kPanelSums;
            for (const float* stop = sum + task.rows * kLanes; sum < stop; sum += kLanes)
                store(sum, Format::finish(matmul.panels[stream], load(sum)));
        }
    }
    write_panels(task, sums, matmul.outputs);
}

template <class Format>
void decode_row(const Matrix& matrix, int row, float* values) {
    const uint8_t* panel = matrix.bytes + size_t(row / kLanes) * matrix.panel_bytes;
    for (int first = 0; first < matrix.columns; first += kBlock) {
        const Slice block = slice_of<Format>(panel, first / kBlock, matrix.shift);
        for (int k = 0; k < kBlock; ++k)
            values[first + k] = lane(Format::value(block.header, block.blocks, k), row % kLanes);
    }
}

// Reads as a matmul does, without the arithmetic.
uint32_t read_memory(const uint8_t* bytes, size_t count, int streams, int prefetch_distance) {
    I seen = splat_int(0);
    with_count<8>(streams, [&](auto constant) {
        constexpr size_t kStreams = decltype(constant)::value;
        const size_t length = count / kStreams / kVectorBytes * kVectorBytes;
        for (size_t offset = 0; offset < length; offset += kVectorBytes) {
            UNROLL
            for (size_t stream = 0; stream < kStreams; ++stream) {
                if (prefetch_distance) prefetch_stream(bytes + stream * length + offset, size_t(prefetch_distance));
                seen = seen | load_int(bytes + stream * length + offset);
            }
        }
    });
    return at_least(to_float(seen), zero());
}
