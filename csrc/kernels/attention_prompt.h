// Attention for many queries, where arithmetic sets the pace. Every sum is in the order of attention.h.
//
// A segment's keys, and then its values, are taken a square at a time. A square becomes floats once, and stays in L1
// while every tile of queries passes over it, so the inner loop has nothing to do but multiply.
#pragma once

constexpr int kSquare = 64;                                // tokens, and elements of a head: 16 KB
constexpr int kSquareVectors = value_vectors(kQueryTile);  // that a tile takes at a time

// With fewer queries, turning keys into floats as each tile loads them costs less than storing a square.
constexpr int kPromptQueries = 3 * kQueryTile;

// Rows that lay a power of two apart would crowd into a few of L1's sets.
constexpr int kScoreFloats = kSegment + kLanes;

// A task's scratch memory.
struct PromptQueries : Queries {
    alignas(kCacheLine) float square[kSquare][kSquare];
    alignas(kCacheLine) float all_scores[kQueryBlock][kScoreFloats];
    alignas(kCacheLine) float all_partials[kQueryBlock][kPartialFloats];
    Lookahead ahead;

    // The keys of a segment that any query of a tile sees, counted from the segment's start.
    struct Seen {
        int first, stop;
    };
    Seen seen_by(int q, int count, int base) const {
        return {most(oldest[q] - base, 0), least(position[q + count - 1] + 1 - base, kSegment)};
    }

    template <class T>
    NOINLINE static void widen(const T* source, int stride, int rows, int columns, float* out) {
        for (int column = 0; column < columns; column += 2 * kLanes) {
            const bool both = column + kLanes < columns;
            UNROLL_TWICE
            for (ptrdiff_t row = 0; row < rows; ++row) {
                store(out + row * kSquare + column, load(source + row * stride + column));
                if (both) store(out + row * kSquare + column + kLanes, load(source + row * stride + column + kLanes));
            }
        }
    }

    // out (kQueryTile x columns) (+)= left (kQueryTile x depth) times the square from `right` on.
    template <int kLeftStride, int kOutStride>
    INLINE static void times_square(const float* left, const float* right, int depth, int columns, bool fresh,
                                    float* out) {
        for (int i = 0; i < columns; i += kSquareVectors * kLanes) {
            with_count<kSquareVectors>(divide_up(columns - i, kLanes), [&](auto vectors) {
                small_matmul<kQueryTile, decltype(vectors)::value, kLeftStride, kOutStride, false>(
                    left, right + i, kSquare, depth, fresh, out + i);
            });
        }
    }

    // Fetches where a tile's results will go, and the next task's queries, which are those before this one's.
    static void fetch_rows(const SequenceView& view, QueryRange range, int first) {
        const int size = view.attention->head_size, group = view.attention->heads / view.attention->kv_heads;
        for (int q = range.first + first; q < range.first + first + kQueryTile; ++q) {
            const int head = range.kv_head * group + q % group, earlier = q / group - range.count / group;
            fetch_far(view.out + size_t(q / group) * view.out_stride + head * size, size_t(size) * sizeof(float));
            if (earlier >= 0) fetch_far(head_in_row(view, earlier, head), size_t(size) * sizeof(float));
        }
    }

    // Fills `all_scores` and `all_partials` for the first `count` queries, which are whole tiles.
    template <class T>
    void attend_tiles(const SequenceView& view, QueryRange range, int count, int base) {
        const Attention& attention = *view.attention;
        const int size = attention.head_size, padded = round_up(size, kLanes);
        const Seen all = seen_by(0, count, base);
        const int pace = divide_up(ahead.bytes, 2 * kSegment / kSquare * divide_up(size, kSquare) * count / kQueryTile);

        // Calls `take(keys, at)` for each page of the square at `key`, whose first token is the square's `at`th.
        const auto each_page = [&](int key, const auto& take) {
            for (int at = 0; at < kSquare && key + at < all.stop; at += kPageSize)
                if (key + at + kPageSize > all.first)
                    take(keys_of<T>(view, (base + key + at) / kPageSize, range.kv_head), at);
        };
        // Calls `take(q, from, stop, fresh)` for each tile that sees any of the square at `key`.
        const auto each_tile = [&](int key, const auto& take) {
            for (int q = 0; q < count; q += kQueryTile) {
                const Seen seen = seen_by(q, kQueryTile, base);
                const int from = most(seen.first - key, 0), stop = least(seen.stop - key, kSquare);
                ahead.advance(pace);
                if (from < stop) take(q, from, stop, seen.first >= key);
            }
        };

        for (int key = all.first / kSquare * kSquare; key < all.stop; key += kSquare) {
            for (int i = 0; i < size; i += kSquare) {
                const int depth = least(kSquare, size - i);
                each_page(key, [&](const T* keys, int at) {
                    widen(keys + i * kPageSize, kPageSize, depth, kPageSize, square[0] + at);
                });
                each_tile(key, [&](int q, int, int stop, bool) {
                    times_square<kHeadFloats, kScoreFloats>(heads[q] + i, square[0], depth, stop, i == 0,
                                                            all_scores[q] + key);
                });
            }
        }
        for (int q = 0; q < count; q += kQueryTile) {
            const Seen seen = seen_by(q, kQueryTile, base);
            if (position[range.count - 1] < base + kSegment) fetch_rows(view, range, q);
            softmax(attention, q, kQueryTile, base, seen.first, seen.stop, all_scores + q, all_partials + q);
        }
        for (int key = all.first / kSquare * kSquare; key < all.stop; key += kSquare) {
            for (int i = 0; i < padded; i += kSquare) {
                const int columns = least(kSquare, padded - i);
                each_page(key, [&](const T* keys, int at) {
                    widen(keys + size * kPageSize + i, padded, kPageSize, columns, square[at]);
                });
                each_tile(key, [&](int q, int from, int stop, bool fresh) {
                    times_square<kScoreFloats, kPartialFloats>(all_scores[q] + key + from, square[from], stop - from,
                                                               columns, fresh, all_partials[q] + i);
                });
            }
        }
    }

    // Hands each query's result over one segment to `take`.
    template <class T, class Take>
    void attend(const SequenceView& view, QueryRange range, int segment, const Take& take) {
        const int many = range.count < kPromptQueries ? 0 : range.count / kQueryTile * kQueryTile;
        if (many) {
            ahead.start(view, range.kv_head, segment, oldest[0], position[range.count - 1]);
            attend_tiles<T>(view, range, many, segment * kSegment);
            for (int q = 0; q < many; ++q) take(q, all_partials[q]);
        }
        Queries::attend<T>(view, range, segment, take, many);
    }
};
static_assert(sizeof(PromptQueries) <= kKernelScratch);
