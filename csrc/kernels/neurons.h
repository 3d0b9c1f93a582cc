// Matrices with a row for each neuron, in which a row is read without touching any other.
//
// A row is a series of tiles, then its factors. Here a tile is a run of one row's columns, which one pass of an inner
// loop takes. The last holds only the columns that exist, and is padded as it is read. A format has:
//   kColumns, kTileBytes        of a whole tile
//   bytes_for(columns)          the tiles of so many columns
//   factor_bytes(columns)
//   pad(tail, columns, tile)    makes the last tile whole
//   column_of(vector, lane)     where in its tile a value belongs
//   Decoder                     gives a tile's values, four vectors at a time
//   finish(low, high)           turns a block of a sum of such values into the true sum
//   Inputs, Sums, add_products  a tile of activations, and its dot product with a tile of weights
#pragma once

#if defined(UNSTALL_GNU) && !defined(UNSTALL_QUICK_BUILD)
#define LAMBDA_INLINE __attribute__((always_inline))
#else
#define LAMBDA_INLINE
#endif

struct Tile {
    const uint8_t *bytes, *factors;  // the factors are the row's
    int index, columns;              // so are the columns
};

// Plain rows.
template <class Pairs>
struct FloatRows {
    static constexpr int kColumns = 256, kVectors = kColumns / kLanes, kScalar = sizeof(typename Pairs::Scalar),
                         kTileBytes = kColumns * kScalar;

    static constexpr int bytes_for(int columns) { return columns * kScalar; }
    static constexpr int factor_bytes(int) { return 0; }
    static constexpr int column_of(int vector, int lane) {
        return Pairs::kRun == 1 ? vector * kLanes + lane : vector / 2 * 2 * kLanes + 2 * lane + vector % 2;
    }
    INLINE static void finish(F&, F&) {}

    static void pad(const uint8_t* tail, int columns, uint8_t* tile) {
        memset(tile, 0, kTileBytes);
        memcpy(tile, tail, size_t(bytes_for(columns)));
    }

    INLINE static F vector(const uint8_t* tile, int v) { return Pairs::get(tile + v / 2 * kBlock * kScalar, v % 2); }

    struct Decoder {
        const uint8_t* bytes;

        INLINE void start(const Tile& tile) { bytes = tile.bytes; }
        INLINE void seek(int) {}
        INLINE F values(int q, int k) const { return vector(bytes, 4 * q + k); }
    };

    struct Inputs {
        float values[kColumns];

        void fill(const float* source, int columns) {
            UNROLL
            for (int v = 0; v < kVectors; ++v) {
                float* out = values + v * kLanes;
                if (v / 2 * kBlock >= columns) store(out, zero());
                else
                    for (int lane = 0; lane < kLanes; ++lane) out[lane] = source[column_of(v, lane)];
            }
        }
    };

    static constexpr int kSums = 4;  // enough to hide the latency of a multiply-add
    INLINE static void add_products(const Tile& tile, const Inputs& inputs, F (&sums)[kSums]) {
        UNROLL
        for (int v = 0; v < kVectors; ++v)
            sums[v % kSums] = fma(vector(tile.bytes, v), load(inputs.values + v * kLanes), sums[v % kSums]);
    }
};

// A tile of activations, rounded as for a panel's matmul, with each block of columns in a lane of its own.
template <int kGroup, int kCodeBytes>
struct RoundedTile {
    static constexpr int kGroups = kBlock / kGroup, kSteps = kQuads * kCodeBytes;
    uint8_t codes[kSteps][kVectorBytes];
    float scales[kGroups][kLanes], sums[kGroups][kLanes];

    void fill(const float* source, int columns) {
        if (columns < kBlock * kLanes) memset(this, 0, sizeof *this);
        for (int lane = 0; lane < least(kLanes, divide_up(columns, kBlock)); ++lane) {
            uint8_t rounded[kBlock * kCodeBytes];
            for (int group = 0; group < kGroups; ++group) {
                float sum, &scale = scales[group][lane];
                const auto put = [&](int i, I code) {
                    uint8_t* out = rounded + (group * kGroup + i) * kCodeBytes;
                    if constexpr (kCodeBytes == 1) store_bytes(out, code);
#ifdef UNSTALL_WORD_DOT
                    else store_words(out, code);
#endif
                };
                round_group(source + lane * kBlock + group * kGroup, kGroup, kCodeBytes == 1 ? 127 : 32767, scale, sum,
                            put);
                sums[group][lane] = sum * scale;
            }
            UNROLL
            for (int step = 0; step < kSteps; ++step) memcpy(codes[step] + 4 * lane, rounded + 4 * step, 4);
        }
    }
};

// A tile is laid out as a panel's block is, but its lanes hold consecutive blocks of one row. So a vector of scales
// meets a vector of codes, and there is one sum across lanes for a whole row.
template <int kBits, class Scaling>
struct CodeRows {
    using Scales = Scaling;
    static constexpr int kColumns = kBlock * kLanes, kScaleBytes = Scales::kFields * Scales::kFieldBytes * kLanes,
                         kTileBytes = kScaleBytes + kBits * kVectorBytes;
    static constexpr int kGroups = kBlock / Scales::kGroup, kGroupQuads = kQuads / kGroups;

    static constexpr int bytes_for(int columns) { return divide_up(columns, kBlock) * (kTileBytes / kLanes); }
    static constexpr int factor_bytes(int columns) { return Scales::factors(columns) * 4; }
    static constexpr int column_of(int vector, int lane) { return lane * kBlock + vector; }
    INLINE static void finish(F&, F&) {}

    // Calls body(offset, size) for each vector of a tile, where both count one lane's bytes.
    template <class Body>
    INLINE static void each_field(const Body& body) {
        for (int i = 0; i < Scales::kFields; ++i) body(i * Scales::kFieldBytes, Scales::kFieldBytes);
        for (int i = 0; i < kBits; ++i) body(kScaleBytes / kLanes + 4 * i, 4);
    }

    static void pad(const uint8_t* tail, int columns, uint8_t* tile) {
        const int lanes = divide_up(columns, kBlock);
        memset(tile, 0, kTileBytes);
        each_field([&](int at, int size) { memcpy(tile + at * kLanes, tail + at * lanes, size_t(size * lanes)); });
    }

    INLINE static I quad(const Tile& tile, int q) { return Codes<kBits>::quad(tile.bytes + kScaleBytes, q); }

    // A code is masked where it lies, and a smaller step makes up for its place.
    struct Decoder {
        Tile tile;
        Line line;
        F second, third;
        I codes;

        INLINE void start(const Tile& next) { tile = next; }
        INLINE void seek(int q) {
            if (q % kGroupQuads == 0) {
                line = Scales::line(tile, q / kGroupQuads);
                second = line.step * splat(0x1p-8f);
                third = line.step * splat(0x1p-16f);
            }
            codes = quad(tile, q);
        }
        INLINE F values(int, int k) const {
            const I code = k == 3 ? codes >> 24 : codes & 0xFFu << 8 * k;
            return fma(to_float(code), k == 1 ? second : k == 2 ? third : line.step, line.lowest);
        }
    };

#ifdef UNSTALL_WORD_DOT
    using Inputs = RoundedTile<Scales::kGroup, kBits == 8 ? 2 : 1>;
#else
    using Inputs = RoundedTile<Scales::kGroup, 1>;
#endif

    // The sum of codes times inputs, over one group in each lane.
    INLINE static I dot(const Tile& tile, const Inputs& inputs, int first) {
        I sum = splat_int(0);
        if constexpr (kBits == 8) {
            UNROLL
            for (int q = first; q < first + kGroupQuads; ++q) {
                const I codes = quad(tile, q);
#ifdef UNSTALL_WORD_DOT
                add_word_pairs(sum, codes & 0x00FF00FF, load_int(inputs.codes[2 * q]));
                add_word_pairs(sum, high_bytes(codes), load_int(inputs.codes[2 * q + 1]));
#else
                // These dot products are signed, so a code goes in as its low seven bits and twice 64 times its top.
                const I x = load_int(inputs.codes[q]), top = codes >> 1 & 0x40 * kEachByte;
                sum = dot_bytes(dot_bytes(dot_bytes(sum, codes & 0x7F * kEachByte, x), top, x), top, x);
#endif
            }
        } else {
            constexpr int kRun = ByteDot::kNarrow ? 128 >> kBits : kGroupQuads;  // as many as cannot overflow 16 bits
            UNROLL
            for (int q = first; q < first + kGroupQuads; q += kRun) {
                I run = ByteDot::first(quad(tile, q), load_int(inputs.codes[q]));
                UNROLL
                for (int i = 1; i < kRun; ++i) ByteDot::add(run, quad(tile, q + i), load_int(inputs.codes[q + i]));
#ifndef UNSTALL_BYTE_DOT
                run = pair_words(run, splat_int(0x10001));
#endif
                sum = q == first ? run : sum + run;
            }
        }
        return sum;
    }

    static constexpr int kSums = 1;
    INLINE static void add_products(const Tile& tile, const Inputs& inputs, F (&sums)[kSums]) {
        UNROLL
        for (int group = 0; group < kGroups; ++group) {
            const F products = to_float(dot(tile, inputs, group * kGroupQuads)) * load(inputs.scales[group]);
            const Line line = Scales::line(tile, group);
            sums[0] = fma(line.lowest, load(inputs.sums[group]), fma(products, line.step, sums[0]));
        }
    }
};

template <int kBits>
INLINE Line centred(F step) {
    return {step, step * splat(-(1 << (kBits - 1)))};
}

// The ways to scale codes. A tile starts with kFields vectors of scales, and `line` gives a group's in each lane.
// A row ends with kFactors floats, for the whole of it or, with kSpanned, for each span.
template <int kFieldCount, int kFactorCount, bool kHasSpans = false>
struct TileScales {
    static constexpr int kGroup = kBlock, kFields = kFieldCount, kFieldBytes = 1, kFactors = kFactorCount;
    static constexpr bool kSpanned = kHasSpans;
    static constexpr int factors(int columns) { return kFactors * (kSpanned ? divide_up(columns, kSpan) : 1); }

    INLINE static F factor(const Tile& tile, int which) {
        const auto of_span = [&](int span) { return splat(read<float>(tile.factors + 4 * (span * kFactors + which))); };
        if (!kSpanned) return of_span(0);
        const int second = least(2 * tile.index + 1, (tile.columns - 1) / kSpan);
        return if_less(lane_numbers(), splat(kSpan / kBlock), of_span(2 * tile.index), of_span(second));
    }
};

struct Int4Scales : TileScales<2, 2> {  // the second factor is relative to the first
    INLINE static Line line(const Tile& tile, int) {
        return {to_float(load_unsigned_bytes(tile.bytes)) * factor(tile, 0),
                to_float(load_signed_bytes(tile.bytes + kLanes)) * (factor(tile, 0) * factor(tile, 1))};
    }
};

template <int kBits>
struct Q_0Scales : TileScales<1, 0> {
    static constexpr int kFieldBytes = 2;
    INLINE static Line line(const Tile& tile, int) { return centred<kBits>(load((const Half*)tile.bytes)); }
};

struct Q_KScales : TileScales<2, 2, true> {
    INLINE static Line line(const Tile& tile, int) {
        return {to_float(load_unsigned_bytes(tile.bytes)) * factor(tile, 0),
                to_float(load_signed_bytes(tile.bytes + kLanes)) * factor(tile, 1)};
    }
};

struct Q6_KScales : TileScales<2, 1, true> {
    static constexpr int kGroup = kBlock / 2;
    INLINE static Line line(const Tile& tile, int group) {
        return centred<6>(to_float(load_signed_bytes(tile.bytes + group * kLanes)) * factor(tile, 0));
    }
};

struct RotatedScales : TileScales<1, 1> {
    INLINE static Line line(const Tile& tile, int) {
        const F step = to_float(load_unsigned_bytes(tile.bytes)) * factor(tile, 0);
        return {step, step * splat(-kLargestWeight)};
    }
};

// As rotated.h has them. Rows are added up as they are stored, and only their sum is rotated back.
struct RotatedRows : CodeRows<8, RotatedScales> {
    struct Inputs {
        uint8_t codes[kQuads][kVectorBytes];
        uint32_t starts[kLanes];
        float scales[kLanes];

        void fill(const float* source, int columns) {
            if (columns < kColumns) memset(this, 0, sizeof *this);
            ByteChunk chunk;
            const int lanes = least(kLanes, divide_up(columns, kBlock));
            for (int lane = 0; lane < lanes; ++lane) {
                const int b = lane % chunk.kGroups;
                if (b == 0) fill_rotated(chunk, source + lane * kBlock, least(chunk.kGroups, lanes - lane));
                starts[lane] = chunk.starts[b];
                scales[lane] = chunk.scales[b];
                UNROLL
                for (int q = 0; q < kQuads; ++q) memcpy(codes[q] + 4 * lane, chunk.codes + b * kBlock + 4 * q, 4);
            }
        }
    };

    INLINE static void add_products(const Tile& tile, const Inputs& inputs, F (&sums)[kSums]) {
        I sum = load_int(inputs.starts);
        UNROLL
        for (int q = 0; q < kQuads; ++q)
            ByteDot::add(sum, RotatedInt8::codes(tile.bytes, q), load_int(inputs.codes[q]));
        const F products = RotatedInt8::Math::scaled(sum, RotatedInt8::multiplier(nullptr, tile.bytes, 0));
        sums[0] = fma(products, load(inputs.scales) * Scales::factor(tile, 0), sums[0]);
    }

    INLINE static void finish(F& low, F& high) { rotate_block(low, high); }
};

// Rows start on a register's boundary where that costs little.
template <class Format>
size_t neuron_bytes(int columns) {
    const int bytes = Format::bytes_for(columns) + Format::factor_bytes(columns);
    const int aligned = round_up(bytes, 32);
    return size_t(Format::factor_bytes(columns) && (aligned - bytes) * 64 <= bytes ? aligned : bytes);
}

// Copies each row out of a panel of the same encoding.
template <class Format, class Panels>
void split_panel(const uint8_t* panel, int rows, int columns, uint8_t* out) {
    using Scales = typename Format::Scales;
    static_assert(Format::kTileBytes == Panels::kBlockBytes);
    const int blocks = divide_up(columns, kBlock);
    const size_t row_bytes = neuron_bytes<Format>(columns);
    for (int row = 0; row < rows; ++row, out += row_bytes) {
        for (int b = 0; b < blocks; ++b) {
            const uint8_t* block = slice_of<Panels>(panel, b).blocks;
            uint8_t* tile = out + b / kLanes * Format::kTileBytes;
            const int lanes = least(kLanes, blocks - b / kLanes * kLanes);
            Format::each_field([&](int at, int size) {
                memcpy(tile + at * lanes + b % kLanes * size, block + at * kLanes + row * size, size_t(size));
            });
        }
        uint8_t* factors = out + Format::bytes_for(columns);
        memset(factors, 0, row_bytes - size_t(Format::bytes_for(columns)));
        for (int i = 0; i < Scales::factors(columns); ++i) {
            float factor;
            if constexpr (Scales::kSpanned) {
                const uint8_t* halves = slice_of<Panels>(panel, i / Scales::kFactors * (kSpan / kBlock)).header;
                factor = lane(load((const Half*)halves + i % Scales::kFactors * kLanes), row);
            } else {
                factor = read<float>(panel + i * kVectorBytes + 4 * row);
            }
            memcpy(factors + 4 * i, &factor, 4);
        }
    }
}
