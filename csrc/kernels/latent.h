// Latent attention over pages of T, which is float, Half or int8_t. A page has a row for each token: its latent, then
// its rotated key. The whole row is every head's key, and the latent every head's value.
//
// Segments, the softmax and the order of every sum are those of attention.h. Scores need the keys transposed, so a task
// turns each page as it comes to it, once for all its queries.
#pragma once

constexpr int kTurnedColumns = 96;  // of a page at a time, so that they stay in L1 beside the queries

INLINE int latent_stride(const Attention& attention) {
    return round_up(attention.head_size + 2 * attention.frequencies, kLanes);
}

// Writes the first of each pair, and then the second, however they lie in `source`.
INLINE void rotate_pairs(const SequenceView& view, int token, const float* source, float* out) {
    const int half = view.attention->frequencies;
    const int step = view.attention->neighbours ? 2 : 1, partner = view.attention->neighbours ? 1 : half;
    const float *cosines = view.angles + size_t(token) * view.angles_stride, *sines = cosines + half;
    for (int i = 0; i < half; ++i) {
        const float a = source[i * step], b = source[i * step + partner];
        out[i] = a * cosines[i] - b * sines[i];
        out[half + i] = b * cosines[i] + a * sines[i];
    }
}

template <class T>
void store_latent(const SequenceView& view, int token, int) {
    const Attention& attention = *view.attention;
    const int rank = attention.head_size, stride = latent_stride(attention), position = view.first_position + token;
    const float* source = view.latents + size_t(token) * view.latents_stride;
    float row[kHeadFloats] = {};
    T *rows = keys_of<T>(view, position / kPageSize, 0), *stored = rows + position % kPageSize * stride;
    normalize(source, rank, attention.key_norm, row);
    if constexpr (kCoded<T>) {
        hadamard(row, rank);
        first_scales(rows)[position % kPageSize] = divide_by_scale(row, rank);
    }
    rotate_pairs(view, token, source + rank, row + rank);
    if constexpr (kCoded<T>) {
        hadamard(row + rank, 2 * attention.frequencies);
        second_scales(rows)[position % kPageSize] = divide_by_scale(row + rank, 2 * attention.frequencies);
    }
    for (int i = 0; i < stride; i += kLanes) store_finite(stored + i, load(row + i));
}

// Transposes a square of registers, by exchanging ever smaller blocks across its diagonal.
template <int kDistance = kWidth / 2>
INLINE void transpose([[maybe_unused]] raw::F (&rows)[kWidth]) {
    if constexpr (kDistance > 0) {
        float bits[kWidth];
        UNROLL
        for (int i = 0; i < kWidth; ++i) bits[i] = float(i & kDistance);
        const raw::F none = raw::splat(0.f), far = raw::load(bits);
        UNROLL
        for (int i = 0; i < kWidth; ++i) {
            if (i & kDistance) continue;
            const raw::F upper = rows[i], lower = rows[i | kDistance];
            rows[i] = raw::if_less(none, far, raw::swap_lanes<kDistance>(lower), upper);
            rows[i | kDistance] = raw::if_less(none, far, lower, raw::swap_lanes<kDistance>(upper));
        }
        transpose<kDistance / 2>(rows);
    }
}

// From (tokens, columns) to (columns, kPageSize), in whole squares. The same columns at `ahead` are fetched meanwhile.
template <class T>
NOINLINE void turn_keys(const T* rows, int stride, int tokens, int columns, const T* ahead, float* out) {
    for (int token = 0; token < tokens; token += kWidth) {
        for (int column = 0; column < columns; column += kWidth) {
            const int at = token * stride + column;
            if (size_t(column) * sizeof(T) % kCacheLine == 0) {
                UNROLL
                for (int i = 0; i < kWidth; ++i) prefetch(ahead, size_t(at + i * stride) * sizeof(T));
            }
            raw::F square[kWidth];
            UNROLL
            for (int i = 0; i < kWidth; ++i) square[i] = raw::load(rows + at + i * stride);
            transpose(square);
            UNROLL
            for (int i = 0; i < kWidth; ++i) raw::store(out + (column + i) * kPageSize + token, square[i]);
        }
    }
}

// A task's scratch memory.
struct LatentQueries : Queries {
    alignas(kCacheLine) float all_scores[kQueryBlock][kSegment];
    alignas(kCacheLine) float turned[kTurnedColumns][kPageSize];

    void read(const SequenceView& view, QueryRange range) {
        const Attention& attention = *view.attention;
        const int rank = attention.head_size, rotated = 2 * attention.frequencies;
        for (int q = 0; q < range.count; ++q) {
            const int token = (range.first + q) / attention.heads, head = (range.first + q) % attention.heads;
            const float* head_end = view.queries + size_t(token) * view.queries_stride + (head + 1) * attention.query_size;
            memcpy(heads[q], view.qkv + size_t(token) * view.qkv_stride + head * rank, size_t(rank) * sizeof(float));
            rotate_pairs(view, token, head_end - rotated, heads[q] + rank);
            if (attention.coded_latents) hadamard(heads[q], rank), hadamard(heads[q] + rank, rotated);
            position[q] = view.first_position + token, oldest[q] = 0;
            write_row(heads[q], rank + rotated, query_scale(attention, position[q]), false, heads[q]);
        }
    }

    // Multiplies `turned` by the scales of its page. Its first `latent_columns` are of the latents.
    void scale_turned(const int8_t* rows, int latent_columns, int columns) {
        for (int key = 0; key < kPageSize; key += kLanes) {
            const F latent = load(first_scales(rows) + key), rotated = load(second_scales(rows) + key);
            for (int i = 0; i < columns; ++i)
                store(turned[i] + key, load(turned[i] + key) * (i < latent_columns ? latent : rotated));
        }
    }

    // Fills `all_scores` for the first `keys` of the segment that starts at `base`.
    template <class T>
    void score(const SequenceView& view, int count, int base, int keys) {
        const Attention& attention = *view.attention;
        const int size = attention.head_size + 2 * attention.frequencies, stride = latent_stride(attention);
        for (int first = 0; first < keys; first += kPageSize) {
            const int page = (base + first) / kPageSize, tokens = least(kPageSize, keys - first);
            const T* rows = keys_of<T>(view, page, 0);
            const T* ahead = keys_of<T>(view, least(page + 1, position[count - 1] / kPageSize), 0);
            if constexpr (kCoded<T>) prefetch(first_scales(ahead), 0), prefetch(second_scales(ahead), 0);
            for (int column = 0; column < size; column += kTurnedColumns) {
                const int depth = least(kTurnedColumns, size - column);
                turn_keys(rows + column, stride, round_up(tokens, kLanes), depth, ahead + column, turned[0]);
                if constexpr (kCoded<T>) scale_turned(rows, attention.head_size - column, depth);
                for (int q = 0; q < count; q += kQueryTile) {
                    with_count<kQueryTile>(least(kQueryTile, count - q), [&](auto tile) {
                        constexpr int Q = decltype(tile)::value, V = least(kPageSize / kLanes, kAccumulators / Q);
                        for (int key = 0; key < tokens; key += V * kLanes) {
                            small_matmul<Q, V, kHeadFloats, kSegment>(heads[q] + column, turned[0] + key, kPageSize,
                                                                      depth, column == 0, all_scores[q] + first + key,
                                                                      turned);
                        }
                    });
                }
            }
        }
    }

    // Fills `partials` for queries q to q + Q, from their scores.
    template <int Q, class T>
    void weigh(const SequenceView& view, int q, int base, int keys) {
        const Attention& attention = *view.attention;
        const int padded = round_up(attention.head_size, kLanes), stride = latent_stride(attention);
        softmax(attention, q, Q, base, 0, keys, all_scores + q, partials);
        constexpr int kVectors = value_vectors(Q);
        for (int first = 0; first < keys; first += kPageSize) {
            const T* rows = keys_of<T>(view, (base + first) / kPageSize, 0);
            for (int key = 0; kCoded<T> && key < kPageSize; key += kLanes) {
                const F scale = load(first_scales(rows) + key);
                for (int i = q; i < q + Q; ++i)
                    store(all_scores[i] + first + key, load(all_scores[i] + first + key) * scale);
            }
            for (int i = 0; i < padded; i += kVectors * kLanes) {
                with_count<kVectors>((padded - i) / kLanes, [&](auto vectors) {
                    small_matmul<Q, decltype(vectors)::value, kSegment, kPartialFloats>(
                        all_scores[q] + first, rows + i, stride, least(kPageSize, keys - first), first == 0,
                        partials[0] + i, turned);
                });
            }
        }
    }

    // Hands each query's result over one segment to `take`.
    template <class T, class Take>
    void attend(const SequenceView& view, QueryRange range, int segment, const Take& take) {
        const int base = segment * kSegment;
        const auto keys_for = [&](int q) { return least(position[q] + 1 - base, kSegment); };
        score<T>(view, range.count, base, keys_for(range.count - 1));
        for (int q = 0; q < range.count; q += kQueryTile) {
            const int count = least(kQueryTile, range.count - q), keys = keys_for(q + count - 1);
            if (keys <= 0) continue;
            with_count<kQueryTile>(count, [&](auto tile) { weigh<decltype(tile)::value, T>(view, q, base, keys); });
            for (int i = 0; i < count; ++i) take(q + i, partials[i]);
        }
    }
};
static_assert(sizeof(LatentQueries) <= kKernelScratch);
