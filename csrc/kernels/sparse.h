// The tasks of the sparse ops, for any format of neurons.h. Each reads only the rows that one of its tokens needs.
#pragma once

// A token of a task, and a neuron that it needs.
struct Pair {
    uint16_t row, neuron;
};

// A bit for each of the first `count` values that is not zero, or that reaches `threshold` if there is one.
INLINE uint32_t chosen(const float* values, int count, const float* threshold) {
    const F x = load(values);
    const uint32_t bits = threshold ? at_least(x, splat(*threshold)) : ~at_least(zero(), abs(x));
    return bits & ((1u << least(count, kLanes)) - 1);
}

// The same for up to 64, as a loop over bits mispredicts its end.
INLINE uint64_t chosen_among(const float* values, int count, const float* threshold) {
    uint64_t bits = 0;
    for (int i = 0; i < least(count, 64); i += kLanes) bits |= uint64_t(chosen(values + i, count - i, threshold)) << i;
    return bits;
}

INLINE int lowest_bit(uint64_t bits) {
#if defined(UNSTALL_GNU)
    return __builtin_ctzll(bits);
#else
    unsigned long index;
    _BitScanForward64(&index, bits);
    return int(index);
#endif
}

// Token by token. A token's last pair is repeated until it has a multiple of `together`.
NOINLINE int list_pairs(const float* selector, size_t stride, int rows, int neurons, const float* threshold,
                        int together, Pair* pairs) {
    int count = 0;
    for (int row = 0; row < rows; ++row, selector += stride) {
        for (int line = 0; row + 4 < rows && line < neurons; line += kLanes)
            prefetch(selector, (4 * stride + size_t(line)) * sizeof(float));
        for (int first = 0; first < neurons; first += 64) {
            for (uint64_t bits = chosen_among(selector + first, neurons - first, threshold); bits; bits &= bits - 1)
                pairs[count++] = {uint16_t(row), uint16_t(first + lowest_bit(bits))};
        }
        for (; count % together; ++count) pairs[count] = pairs[count - 1];
    }
    return count;
}

// Reads the same columns of the listed rows, R rows side by side. The processor cannot guess which rows come next, so
// the list is fetched as R streams, a fixed number of bytes ahead.
template <class Format, int R>
class RowReader {
public:
    INLINE RowReader(const NeuronMatrix& matrix, int first_neuron, int first_column, int stop_column, const Pair* pairs,
                     int count)
        : rows_(matrix.bytes + size_t(first_neuron) * matrix.row_bytes),
          row_bytes_(matrix.row_bytes),
          factors_at_(size_t(Format::bytes_for(matrix.columns))),
          columns_(matrix.columns),
          first_(first_column / Format::kColumns),
          stop_(divide_up(least(stop_column, columns_), Format::kColumns)),
          next_(pairs),
          end_(pairs + count) {
        for (int i = 0; i < least(kRowsAhead, count); ++i) touch(pairs[i]);
        for (int bytes = 0; bytes < kLead; bytes += R * Format::kTileBytes) fetch();
    }

    template <class Body>
    INLINE void each_tile(const Pair* pairs, const Body& body) {
        const int whole = int(unsigned(columns_) / Format::kColumns);
        const uint8_t* rows[R];
        alignas(kCacheLine) uint8_t tails[R][Format::kTileBytes];
        UNROLL
        for (int r = 0; r < R; ++r) {
            rows[r] = row_of(pairs[r]);
            if (stop_ > whole) Format::pad(rows[r] + whole * Format::kTileBytes, columns_ % Format::kColumns, tails[r]);
        }
        for (int index = first_; index < stop_; ++index) {
            fetch();
            Tile tiles[R];
            UNROLL
            for (int r = 0; r < R; ++r) {
                const uint8_t* bytes = index < whole ? rows[r] + index * Format::kTileBytes : tails[r];
                tiles[r] = {bytes, rows[r] + factors_at_, index, columns_};
            }
            body(tiles);
        }
    }

private:
    static constexpr int kLead = 2048;     // the bytes by which `fetch` is ahead of the reading, over all R streams
    static constexpr int kRowsAhead = 3;   // the rows by which `touch` is ahead of `fetch`
    static constexpr int kFirstLines = 4;  // of a row, that `touch` asks for

    INLINE const uint8_t* row_of(Pair pair) const { return rows_ + pair.neuron * row_bytes_; }

    // Both ends of a row, long before the rest, as their pages' addresses take longer to look up than a line to come.
    INLINE void touch(Pair pair) const {
        UNROLL
        for (int i = 0; i < kFirstLines; ++i)
            prefetch(row_of(pair), size_t(first_ * Format::kTileBytes + i * kCacheLine));
        prefetch(row_of(pair), size_t(Format::bytes_for(least(stop_ * Format::kColumns, columns_)) - 1));
        for (int i = 0; i < Format::factor_bytes(columns_); i += kCacheLine)
            prefetch(row_of(pair), factors_at_ + size_t(i));
    }

    INLINE void fetch() {
        if (tiles_left_ == 0) {
            if (next_ == end_) return;
            UNROLL
            for (int r = 0; r < R; ++r, ++next_) {
                if (end_ - next_ > kRowsAhead) touch(next_[kRowsAhead]);
                ahead_[r] = uintptr_t(row_of(*next_) + first_ * Format::kTileBytes);
            }
            tiles_left_ = stop_ - first_;
        }
        --tiles_left_;
        UNROLL
        for (int r = 0; r < R; ahead_[r++] += Format::kTileBytes) {
            UNROLL
            for (size_t line = 0; line < Format::kTileBytes; line += kCacheLine)
                prefetch_stream((const void*)ahead_[r], line);
        }
    }

    const uint8_t* const rows_;
    const size_t row_bytes_, factors_at_;
    const int columns_, first_, stop_;
    const Pair *next_, *const end_;
    uintptr_t ahead_[R] = {};
    int tiles_left_ = 0;
};

template <class Format>
size_t input_bytes(int columns) {
    return size_t(divide_up(columns, Format::kColumns)) * sizeof(typename Format::Inputs);
}

template <class Format>
void prepare_tiles(const float* values, int columns, uint8_t* inputs) {
    auto* tile = (typename Format::Inputs*)inputs;
    for (int first = 0; first < columns; first += Format::kColumns, ++tile) tile->fill(values + first, columns - first);
}

// A task's neurons stay in L2 while each token in turn, from L1, meets those that it needs.
template <class Format>
void sparse_up(const UpTask& task) {
    const Sparse& op = *task.op;
    const float* selector = task.selector + task.first_neuron;
    float* out = task.out + task.first_neuron;
    const float* threshold = op.thresholded ? &op.threshold : nullptr;
    Pair* pairs = (Pair*)task.scratch;
    static_assert(kUpPairs * sizeof(Pair) <= kSparseScratch && kUpPairs <= UINT16_MAX + 1);
    for (int i = 0; op.bias && i < task.neurons; i += kLanes) prefetch(op.bias + task.first_neuron + i, 0);
    const int count = list_pairs(selector, task.stride, task.rows, task.neurons, threshold, 1, pairs);
    RowReader<Format, 1> reader(op.weight, task.first_neuron, 0, op.weight.columns, pairs, count);
    for (int row = 0; row < task.rows; ++row) {
        for (int i = 0; i < task.neurons; i += kLanes) store(out + size_t(row) * task.stride + i, zero());
    }
    for (const Pair* pair = pairs; pair < pairs + count; ++pair) {
        const auto* inputs = (const typename Format::Inputs*)(task.inputs + pair->row * task.input_bytes);
        F sums[Format::kSums];
        UNROLL
        for (int i = 0; i < Format::kSums; ++i) sums[i] = zero();
        reader.each_tile(
            pair, [&](const Tile* tile) LAMBDA_INLINE { Format::add_products(*tile, inputs[tile->index], sums); });
        UNROLL
        for (int i = 1; i < Format::kSums; ++i) sums[0] = sums[0] + sums[i];
        float y = sum_lanes(sums[0]) + (op.bias ? op.bias[task.first_neuron + pair->neuron] : 0);
        if (op.relu && y < 0) y = 0;
        const size_t at = pair->row * task.stride + pair->neuron;
        out[at] = threshold ? y : y * selector[at];
    }
}

// With two registers to a vector, two rows' scales do not fit. So each pass keeps one register's lanes, and the
// compiler drops the work for the other.
constexpr int kPasses = kParts == 2 ? 2 : 1;

// Two rows at a time, as storing the sums takes longer than decoding one.
template <class Format>
INLINE void add_tiles(const Tile* tiles, const F (&x)[2], int pass, float* sums) {
    typename Format::Decoder first, second;
    first.start(tiles[0]);
    second.start(tiles[1]);
    UNROLL
    for (int q = 0; q < Format::kColumns / kLanes / 4; ++q) {
        first.seek(q);
        second.seek(q);
        UNROLL
        for (int k = 0; k < 4; ++k, sums += kLanes) {
            const F sum = fma(second.values(q, k), x[1], fma(first.values(q, k), x[0], load(sums)));
            if (kPasses == 1) store(sums, sum);
            else raw::store(sums + pass * kWidth, sum.part[pass]);
        }
    }
}

// For few rows: each token's neurons are decoded in registers as they stream from memory.
template <class Format>
void sum_segment(const DownTask& task, int segment, float* sums, size_t sums_stride) {
    const NeuronMatrix& weight = task.op->weight;
    constexpr int R = 2;
    const int first = segment * kNeuronSegment;
    const float* source = task.source + first;
    Pair* pairs = (Pair*)task.scratch;
    const int count = list_pairs(source, task.source_stride, task.rows, least(kNeuronSegment, weight.rows - first),
                                 nullptr, R, pairs);
    RowReader<Format, R> reader(weight, first, task.first_column, task.stop_column, pairs, count);
    for (int row = 0; row < task.rows; ++row) {
        memset(sums + size_t(row) * sums_stride + task.first_column, 0,
               size_t(task.stop_column - task.first_column) * sizeof(float));
    }
    for (const Pair* pair = pairs; pair < pairs + count; pair += R) {
        F x[R];
        UNROLL
        for (int r = 0; r < R; ++r) {
            const bool repeated = r > 0 && pair[r].neuron == pair[r - 1].neuron;
            x[r] = splat(repeated ? 0 : source[pair->row * task.source_stride + pair[r].neuron]);
        }
        float* row = sums + pair->row * sums_stride;
        reader.each_tile(pair, [&](const Tile* tiles) LAMBDA_INLINE {
            UNROLL
            for (int pass = 0; pass < kPasses; ++pass)
                add_tiles<Format>(tiles, x, pass, row + tiles->index * Format::kColumns);
        });
    }
}

// `totals` has a band of one row, in the order of the format's vectors.
template <class Format>
NOINLINE void write_band(const DownTask& task, int row, const float* totals) {
    const Sparse& op = *task.op;
    float ordered[kBand];
    for (int first = 0; first < kBand; first += Format::kColumns) {
        for (int v = 0; v < Format::kColumns / kLanes; ++v) {
            UNROLL
            for (int lane = 0; lane < kLanes; ++lane) ordered[first + Format::column_of(v, lane)] = *totals++;
        }
    }
    float* out = task.out + size_t(row) * task.out_stride;
    for (int first = task.first_column; first < least(task.stop_column, op.weight.columns); first += kBlock) {
        F y[2] = {load(ordered + first % kBand), load(ordered + first % kBand + kLanes)};
        Format::finish(y[0], y[1]);
        for (int half = 0, i = first; half < 2; ++half, i += kLanes) {
            if (op.bias) y[half] = y[half] + load(op.bias + i);
            store(out + i, op.accumulate ? load(out + i) + y[half] : y[half]);
        }
    }
}

template <class Format>
void add_segments(const DownTask& task, int row, const float* sums, size_t segment_stride) {
    float totals[kBand] = {};
    for (int first = 0; first < task.op->weight.rows; first += kNeuronSegment, sums += segment_stride)
        write_row(sums + task.first_column, kBand, 1, true, totals);
    write_band<Format>(task, row, totals);
}

// For many rows: a band of 64 neurons is decoded once. A strip of it then stays in L1, while each token adds up its
// own neurons in registers.
struct DownBlock {
    static constexpr int kNeurons = 64;                           // so that one word says which a token needs
    static constexpr int kVectors = kAccumulators >= 24 ? 8 : 4;  // a token's sums, in registers
    static constexpr int kStrip = kVectors * kLanes;              // columns
    static constexpr int kStrips = kBand / kStrip;
    static_assert(kNeuronSegment % kNeurons == 0);

    float weights[kStrips][kNeurons + 1][kStrip];  // the spare row keeps the strips in different sets of the cache
    float sums[kStrips][kDownRows + 1][kStrip], totals[kDownRows][kBand];
    uint64_t needs[kDownRows];

    // Notes the neurons that each token needs, and lists those that any does.
    NOINLINE int choose(const DownTask& task, int first, Pair* pairs) {
        uint64_t any = 0;
        for (int row = 0; row < task.rows; ++row) {
            const float* source = task.source + size_t(row) * task.source_stride + first;
            for (size_t line = 0; line < kNeurons * sizeof(float); line += kCacheLine)
                prefetch(source, 8 * task.source_stride * sizeof(float) + line);
            needs[row] = chosen_among(source, task.op->weight.rows - first, nullptr);
            any |= needs[row];
        }
        int count = 0;
        for (; any; any &= any - 1) pairs[count++] = {0, uint16_t(lowest_bit(any))};
        return count;
    }

    NOINLINE void multiply(const float* source, size_t stride, int rows, int strip) {
        for (int row = 0; row < rows; ++row, source += stride) {
            F sum[kVectors];
            UNROLL
            for (int v = 0; v < kVectors; ++v) {
                sum[v] = load(sums[strip][row] + v * kLanes);
                prefetch(sums[strip][row], (2 * kStrip + size_t(v) * kLanes) * sizeof(float));
            }
            UNROLL
            for (size_t line = 0; line < kNeurons * sizeof(float); line += kCacheLine)
                prefetch(source, 2 * stride * sizeof(float) + line);
            for (uint64_t bits = needs[row]; bits; bits &= bits - 1) {
                const size_t neuron = unsigned(lowest_bit(bits));
                const F x = splat(source[neuron]);
                UNROLL
                for (int v = 0; v < kVectors; ++v) sum[v] = fma(load(weights[strip][neuron] + v * kLanes), x, sum[v]);
            }
            UNROLL
            for (int v = 0; v < kVectors; ++v) store(sums[strip][row] + v * kLanes, sum[v]);
        }
    }

    NOINLINE void end_segment(int rows, int strips) {
        for (int row = 0; row < rows; ++row) {
            for (int strip = 0; strip < strips; ++strip) {
                write_row(sums[strip][row], kStrip, 1, true, totals[row] + strip * kStrip);
                for (int i = 0; i < kStrip; i += kLanes) store(sums[strip][row] + i, zero());
            }
        }
    }
};
static_assert(sizeof(DownBlock) <= kSparseScratch);

template <class Format>
void sparse_down(const DownTask& task) {
    const NeuronMatrix& weight = task.op->weight;
    DownBlock& block = *(DownBlock*)task.scratch;
    const int columns = least(kBand, round_up(weight.columns - task.first_column, Format::kColumns));
    const int strips = columns / block.kStrip;
    memset(block.totals, 0, size_t(task.rows) * sizeof block.totals[0]);
    for (int strip = 0; strip < strips; ++strip)
        memset(block.sums[strip], 0, size_t(task.rows) * sizeof block.sums[0][0]);
    for (int first = 0; first < weight.rows; first += block.kNeurons) {
        Pair pairs[DownBlock::kNeurons];
        const int count = block.choose(task, first, pairs);
        RowReader<Format, 1> reader(weight, first, task.first_column, task.stop_column, pairs, count);
        for (const Pair* pair = pairs; pair < pairs + count; ++pair) {
            reader.each_tile(pair, [&](const Tile* tile) LAMBDA_INLINE {
                auto* strips = block.weights + unsigned(tile->index) * Format::kColumns % kBand / block.kStrip;
                const size_t neuron = pair->neuron;
                typename Format::Decoder decoder;
                decoder.start(*tile);
                UNROLL
                for (int q = 0; q < Format::kColumns / kLanes / 4; ++q) {
                    decoder.seek(q);
                    UNROLL
                    for (int k = 0, at = 4 * q * kLanes; k < 4; ++k, at += kLanes)
                        store(strips[at / block.kStrip][neuron] + at % block.kStrip, decoder.values(q, k));
                }
            });
        }
        for (int strip = 0; count && strip < strips; ++strip)
            block.multiply(task.source + first, task.source_stride, task.rows, strip);
        const int stop = first + block.kNeurons;
        if (stop % kNeuronSegment == 0 || stop >= weight.rows) block.end_segment(task.rows, strips);
    }
    for (int row = 0; row < task.rows; ++row) write_band<Format>(task, row, block.totals[row]);
}

template <class Format>
constexpr NeuronKernels neuron_kernels(decltype(NeuronKernels::split_panel) split) {
    return {neuron_bytes<Format>,  input_bytes<Format>, split,
            prepare_tiles<Format>, sparse_up<Format>,   sum_segment<Format>,
            add_segments<Format>,  sparse_down<Format>};
}

template <class Pairs>
constexpr NeuronKernels kFloatNeurons = neuron_kernels<FloatRows<Pairs>>(nullptr);

template <class Format, class Panels>
constexpr NeuronKernels kCodeNeurons = neuron_kernels<Format>(split_panel<Format, Panels>);
