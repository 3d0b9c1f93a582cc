// Attention over pages of T, which is float or Half.
//
// A query takes a softmax over each segment of kSegment keys by itself, and folds the results together in order. A key
// that it may not see adds an exact zero, so its bits do not depend on which other queries share its tile.
#pragma once

constexpr int kQueryTile = least(6, kAccumulators);
constexpr int kHeadFloats = kMaxLatentSize + kBlock;  // room for a head and a vector's overhang
constexpr int kSegmentPages = kSegment / kPageSize;
constexpr int kRunsAhead = 3;  // of a page's keys or values, that a decode asks for
constexpr int kPartialFloats = partial_floats(kMaxHeadSize);

INLINE const float* head_in_row(const SequenceView& view, int token, int head) {
    return view.qkv + size_t(token) * view.qkv_stride + head * view.attention->head_size;
}

// For what is needed a whole task later.
INLINE void fetch_far(const void* start, size_t bytes) {
    for (size_t line = 0; line < bytes; line += kCacheLine) prefetch_stream(start, line);
}

// The rows lie far apart, and were mostly written by other cores.
INLINE void fetch_head(const SequenceView& view, int token, int head) {
    const int size = view.attention->head_size;
    for (int i = 0; i < size; i += kLanes)
        prefetch(view.qkv, (size_t(token) * view.qkv_stride + size_t(head * size + i)) * sizeof(float));
}

// Clips, normalises and rotates a head, and pads it with zeros.
void read_head(const SequenceView& view, int token, int head, const Norm* norm, float* out) {
    const Attention& attention = *view.attention;
    const int size = attention.head_size, half = attention.frequencies;
    const float* source = head_in_row(view, token, head);
    for (int i = 0; i < round_up(size, kBlock); i += kLanes) {
        const F x = first_lanes(load(source + i), size - i, 0);
        store(out + i, attention.clip != 0 ? clamp(x, -attention.clip, attention.clip) : x);
    }
    if (!norm) return;  // a value
    if (norm->kind != NormKind::none) normalize(out, size, *norm, out);
    if (!half) return;
    const float *cosines = view.angles + size_t(token) * view.angles_stride, *sines = cosines + half;
    int i = 0;
    for (; i + kLanes <= half; i += kLanes) {
        const F a = load(out + i), b = load(out + half + i), cosine = load(cosines + i), sine = load(sines + i);
        store(out + i, a * cosine - b * sine);
        store(out + half + i, b * cosine + a * sine);
    }
    for (; i < half; ++i) {
        const float a = out[i], b = out[half + i];
        out[i] = a * cosines[i] - b * sines[i];
        out[half + i] = b * cosines[i] + a * sines[i];
    }
}

INLINE uint8_t* head_in_page(const SequenceView& view, int page, int kv_head) {
    return view.cache + size_t(view.pages[page]) * view.page_bytes + view.attention->cache_offset +
           size_t(kv_head) * view.attention->head_bytes;
}

template <class T>
INLINE T* keys_of(const SequenceView& view, int page, int kv_head) {
    return (T*)(head_in_page(view, page, kv_head) + (kCoded<T> ? kScaleBytes : 0));
}

// For a task that reads from page `first` to page `last`. After those come the next head's.
INLINE const uint8_t* head_to_come(const SequenceView& view, int page, int kv_head, int first, int last) {
    return page <= last ? head_in_page(view, page, kv_head)
                        : head_in_page(view, least(first + page - last - 1, last), kv_head + 1);
}

// Fetches the pages that come next, while a segment is worked on. It takes a line from each in turn, as fewer streams
// would keep too few requests in flight, and it keeps pace with all of the work, so that memory is never idle.
struct Lookahead {
    const uint8_t* pages[kSegmentPages];
    int fetched, due, bytes;  // of each

    void start(const SequenceView& view, int kv_head, int segment, int oldest, int newest) {
        const int first = oldest / kPageSize, last = newest / kPageSize;
        for (int i = 0, page = least((segment + 1) * kSegmentPages, last + 1); i < kSegmentPages; ++i, ++page)
            pages[i] = head_to_come(view, page, kv_head, first, last);
        fetched = due = 0, bytes = int(view.attention->head_bytes);
    }

    INLINE void advance(int count) {
        for (due = least(due + count, bytes); fetched < due; fetched += kCacheLine) {
            UNROLL
            for (int i = 0; i < kSegmentPages; ++i) prefetch_stream(pages[i], size_t(fetched));
        }
    }
};

void read_key_and_value(const SequenceView& view, int token, int kv_head, float* key, float* value) {
    const Attention& attention = *view.attention;
    const int size = attention.head_size;
    const int value_head = attention.heads + (attention.kv_parts - 1) * attention.kv_heads + kv_head;
    fetch_head(view, token, value_head);
    fetch_head(view, token + 1, attention.heads + kv_head);
    if (kv_head + 1 < attention.kv_heads) {  // the next task's, for the same tokens
        fetch_far(head_in_row(view, token, attention.heads + kv_head + 1), size_t(size) * sizeof(float));
        fetch_far(head_in_row(view, token, value_head + 1), size_t(size) * sizeof(float));
        const int position = view.first_position + token;
        const size_t share = attention.head_bytes / kPageSize;
        fetch_far(head_in_page(view, position / kPageSize, kv_head + 1) + size_t(position % kPageSize) * share, share);
    }
    read_head(view, token, attention.heads + kv_head, &attention.key_norm, key);
    read_head(view, token, value_head, nullptr, value);
    if (attention.value_epsilon == 0) return;
    F squares = zero();
    for (int i = 0; i < size; i += kLanes) squares = fma(load(value + i), load(value + i), squares);
    write_row(value, size, 1 / sqrtf(sum_lanes(squares) / float(size) + attention.value_epsilon), false, value);
}

template <class T>
void store_token(const SequenceView& view, int token, int kv_head) {
    const Attention& attention = *view.attention;
    const int size = attention.head_size, padded = round_up(size, kLanes), position = view.first_position + token;
    const int slot = position % kPageSize;
    T *keys = keys_of<T>(view, position / kPageSize, kv_head), *values = keys + size * kPageSize;
    float key[kHeadFloats], value[kHeadFloats];
    T rounded[kMaxHeadSize];
    read_key_and_value(view, token, kv_head, key, value);
    for (int i = 0; i < size; i += kLanes) store_finite(rounded + i, load(key + i));
    for (int i = 0; i < size; ++i) keys[i * kPageSize + slot] = rounded[i];
    for (int i = 0; i < size; i += kLanes) store_finite(values + slot * padded + i, load(value + i));
}

// out (Q x V vectors) (+)= left (Q x depth) times right (depth x V vectors). Meanwhile as many bytes are fetched from
// `ahead`, and with AVX-512 from `far` too, which keeps more requests in flight than L1 has room for.
template <int Q, int V, int kLeftStride, int kOutStride, bool kFetches = true, class T>
NOINLINE void small_matmul(const float* left, const T* right, int right_stride, int depth, bool fresh, float* out,
                           const void* ahead = nullptr, const void* far = nullptr) {
    constexpr int W = V * kParts, kBytes = V * kLanes * sizeof(T);
    constexpr int kLong = most(Q, W), kShort = least(Q, W);
    raw::F sum[Q][W];
    UNROLL
    for (int q = 0; q < Q; ++q) UNROLL
    for (int w = 0; w < W; ++w) {
        sum[q][w] = fresh ? raw::splat(0.f) : raw::load(out + q * kOutStride + w * kWidth);
    }
    UNROLL_TWICE
    for (ptrdiff_t k = 0; k < depth; ++k, right += right_stride) {
        UNROLL
        for (int line = 0; kFetches && line < kBytes; line += kCacheLine) {
            prefetch(ahead, size_t(k * kBytes + line));
            if (kParts == 1) prefetch_stream(far, size_t(k * kBytes + line));
        }
        // The shorter side of the tile stays in registers while the longer one passes by.
        UNROLL
        for (int outer = 0; outer < kLong; ++outer) UNROLL
        for (int inner = 0; inner < kShort; ++inner) {
            const int q = Q > W ? outer : inner, w = Q > W ? inner : outer;
            sum[q][w] = raw::fma(raw::load(right + w * kWidth), raw::splat(left[q * kLeftStride + k]), sum[q][w]);
        }
    }
    UNROLL
    for (int q = 0; q < Q; ++q) UNROLL
    for (int w = 0; w < W; ++w) raw::store(out + q * kOutStride + w * kWidth, sum[q][w]);
}

// How many vectors of the values a tile of this many queries takes at a time.
constexpr int value_vectors(int queries) { return kAccumulators / queries >= 4 ? 4 : least(2, kAccumulators / queries); }

INLINE float query_scale(const Attention& attention, int position) {
    if (attention.growth_rate == 0) return attention.scale;
    return attention.scale * (1 + attention.growth_rate * logf(float(1 + position / attention.growth_period)));
}

// Multiplies a head's result by the sigmoid of its gates, which follow the values in the token's row.
INLINE void gate_head(const SequenceView& view, int token, int head, float* result) {
    const Attention& attention = *view.attention;
    const int size = attention.head_size;
    const int before = attention.heads + attention.kv_parts * attention.kv_heads;
    const float* gates = view.qkv + size_t(token) * view.qkv_stride + before * size;
    for (int i = 0; i < size; i += kLanes) {
        const F gate = attention.gate == GateKind::head ? splat(gates[head]) : load(gates + head * size + i);
        store(result + i, damp(load(result + i), zero() - gate));
    }
}

// A task's scratch memory.
struct Queries {
    float heads[kQueryBlock][kHeadFloats];
    float totals[kQueryBlock][kPartialFloats];
    float scores[kQueryTile][kSegment];
    float partials[kQueryTile][kPartialFloats];
    int oldest[kQueryBlock], position[kQueryBlock];  // the first and last key that each query sees
    float slopes[kQueryBlock];

    void read(const SequenceView& view, QueryRange range) {
        const Attention& attention = *view.attention;
        const int group = attention.heads / attention.kv_heads;
        for (int q = range.first; q < range.first + range.count; ++q)
            fetch_head(view, q / group, range.kv_head * group + q % group);
        for (int q = 0; q < range.count; ++q) {
            const int token = (range.first + q) / group, head = range.kv_head * group + (range.first + q) % group;
            read_head(view, token, head, &attention.query_norm, heads[q]);
            position[q] = view.first_position + token;
            write_row(heads[q], attention.head_size, query_scale(attention, position[q]), false, heads[q]);
            oldest[q] = attention.window ? most(0, position[q] + 1 - attention.window) : 0;
            slopes[q] = attention.slopes ? attention.slopes[head] : 0;
        }
    }

    // Caps and biases query q's scores, hides those that it may not see, and returns the largest. `first` starts a
    // vector. It, `stop` and the row count keys from `base`.
    INLINE float finish_scores(const Attention& attention, int q, int base, int first, int stop, float* row) const {
        const int low = oldest[q] - base, high = position[q] + 1 - base;
        const F hidden = splat(-kInfinity);
        for (int key = first; attention.soft_cap != 0 && key < stop; key += kLanes)
            store(row + key, soft_cap(load(row + key), attention.soft_cap));
        for (int key = first; attention.slopes && key < stop; key += kLanes)
            store(row + key, fma(lane_numbers() + splat(float(key + 1 - high)), splat(slopes[q]), load(row + key)));
        for (int key = first; key < least(low, stop); key += kLanes)
            store(row + key, if_less(lane_numbers(), splat(float(low - key)), hidden, load(row + key)));
        for (int key = most(high, first) & -kLanes; key < stop; key += kLanes)
            store(row + key, first_lanes(load(row + key), high - key, -kInfinity));
        F largest = hidden;
        UNROLL_TWICE
        for (ptrdiff_t key = first; key < stop; key += kLanes) largest = max(load(row + key), largest);
        return max_lanes(largest);
    }

    // Turns the scores of `count` queries from q on into weights, and writes the tails of their results. A row gets
    // what `adjust(place, key, weights)` returns.
    template <int kStride, class Adjust>
    INLINE void softmax(const Attention& attention, int q, int count, int base, int first, int stop,
                        float (*rows)[kStride], float (*results)[kPartialFloats], const Adjust& adjust) const {
        const int tail = round_up(attention.head_size, kLanes);
        first &= -kLanes;
        for (int i = 0; i < count; ++i) results[i][tail] = finish_scores(attention, q + i, base, first, stop, rows[i]);
        for (int i = 0; i < count; ++i) {
            const F shift = splat(results[i][tail] > -kInfinity ? results[i][tail] : 0);
            F sum = zero();
            UNROLL_TWICE
            for (ptrdiff_t key = first; key < stop; key += kLanes) {
                const F weight = exp(load(rows[i] + key) - shift);
                sum = sum + weight;
                store(rows[i] + key, adjust(rows[i] + key, size_t(key), weight));
            }
            results[i][tail + 1] = sum_lanes(sum);
        }
    }

    // The same with the weights as they are. Meanwhile it fetches the next tile's rows, which a prompt has in L2.
    template <int kStride>
    NOINLINE void softmax(const Attention& attention, int q, int count, int base, int first, int stop,
                          float (*rows)[kStride], float (*results)[kPartialFloats]) const {
        softmax(attention, q, count, base, first, stop, rows, results, [](const float* place, size_t, F weight) {
            prefetch(place, kQueryTile * kStride * sizeof(float));
            return weight;
        });
    }

    // Fills `partials` for queries q to q + Q. False if none of them sees this segment.
    template <int Q, class T>
    bool attend_tile(const SequenceView& view, int kv_head, int q, int segment) {
        const Attention& attention = *view.attention;
        const int size = attention.head_size, padded = round_up(size, kLanes), base = segment * kSegment;
        const int first = most(oldest[q] - base, 0), stop = least(position[q + Q - 1] + 1 - base, kSegment);
        if (first >= stop) return false;
        const int first_page = first / kPageSize, last_page = (stop - 1) / kPageSize;

        // Keys and values in the order in which they are read, and on into the next segment.
        const int pages = last_page + 1 - first_page;
        const T* runs[2 * kSegmentPages + kRunsAhead];
        for (int i = 0; i < pages; ++i) {
            runs[i] = keys_of<T>(view, base / kPageSize + first_page + i, kv_head);
            runs[pages + i] = runs[i] + size * kPageSize;
        }
        for (int i = 0; i < kRunsAhead; ++i) {
            runs[2 * pages + i] = (const T*)head_to_come(view, base / kPageSize + last_page + 1 + i, kv_head,
                                                         oldest[q] / kPageSize, position[q + Q - 1] / kPageSize);
        }
        const T** run = runs;

        constexpr int kKeyVectors = least(kPageSize / kLanes, kAccumulators / Q);
        for (int page = first_page; page <= last_page; ++page, ++run) {
            for (int key = 0; key < kPageSize && page * kPageSize + key < stop; key += kKeyVectors * kLanes) {
                small_matmul<Q, kKeyVectors, kHeadFloats, kSegment>(heads[q], run[0] + key, kPageSize, size, true,
                                                                    scores[0] + page * kPageSize + key,
                                                                    run[1] + key * size, run[kRunsAhead] + key * size);
            }
        }
        softmax(attention, q, Q, base, first, stop, scores, partials);

        constexpr int kValueVectors = value_vectors(Q);
        for (int page = first_page; page <= last_page; ++page, ++run) {
            const int from = most(first, page * kPageSize), count = least(stop, (page + 1) * kPageSize) - from;
            const T* rows = run[0] + from % kPageSize * padded;
            for (int i = 0; i < padded; i += kValueVectors * kLanes) {
                with_count<kValueVectors>((padded - i) / kLanes, [&](auto vectors) {
                    small_matmul<Q, decltype(vectors)::value, kSegment, kPartialFloats>(
                        scores[0] + from, rows + i, padded, count, page == first_page, partials[0] + i,
                        run[1] + i * kPageSize, run[kRunsAhead] + i * kPageSize);
                });
            }
        }
        return true;
    }

    // Hands each query's result over one segment to `take`, from query `first` on.
    template <class T, class Take>
    void attend(const SequenceView& view, QueryRange range, int segment, const Take& take, int first = 0) {
        for (int q = first; q < range.count; q += kQueryTile) {
            const int count = least(kQueryTile, range.count - q);
            bool seen = false;
            with_count<kQueryTile>(count, [&](auto tile) {
                seen = attend_tile<decltype(tile)::value, T>(view, range.kv_head, q, segment);
            });
            for (int i = 0; seen && i < count; ++i) take(q + i, partials[i]);
        }
    }

    void clear_totals(int count, int padded) {
        for (int q = 0; q < count; ++q) totals[q][padded + 1] = 0;
    }

    void fold(int q, const float* partial, int padded) {
        float* total = totals[q];
        if (partial[padded + 1] == 0) return;
        if (total[padded + 1] == 0) return void(memcpy(total, partial, size_t(padded + 2) * sizeof(float)));
        const float difference = partial[padded] - total[padded],
                    top = difference > 0 ? partial[padded] : total[padded];
        const F lesser = exp(zero() - abs(splat(difference)));
        const F mine = if_less(zero(), splat(difference), lesser, splat(1.f));
        const F theirs = if_less(zero(), splat(difference), splat(1.f), lesser);
        for (int i = 0; i < padded; i += kLanes)
            store(total + i, fma(load(total + i), mine, load(partial + i) * theirs));
        total[padded] = top;
        total[padded + 1] = total[padded + 1] * lane(mine, 0) + partial[padded + 1] * lane(theirs, 0);
    }

    void write(const SequenceView& view, QueryRange range) {
        const int size = view.attention->head_size, group = view.attention->heads / view.attention->kv_heads;
        for (int q = 0; q < range.count; ++q) {
            const int token = (range.first + q) / group, head = range.kv_head * group + (range.first + q) % group;
            const float* tail = totals[q] + round_up(size, kLanes);
            // A sink joins after the segments are folded, so that it counts once. If it overflows, the result is 0.
            const float sink = view.attention->sinks ? expf(view.attention->sinks[head] - tail[0]) : 0;
            write_row(totals[q], size, 1 / (tail[1] + sink), false, totals[q]);
            if (view.attention->coded_latents) hadamard(totals[q], size);  // back, as they were stored as keys
            if (view.attention->gate != GateKind::none) gate_head(view, token, head, totals[q]);
            memcpy(view.out + size_t(token) * view.out_stride + head * size, totals[q], size_t(size) * sizeof(float));
        }
    }
};
static_assert(sizeof(Queries) <= kKernelScratch);

// `Task` is `Queries`, or one of the kinds that derive from it.
template <class T, class Task>
void attend(const SequenceView& view, QueryRange range, uint8_t* scratch) {
    Task& queries = *(Task*)scratch;
    const int padded = round_up(view.attention->head_size, kLanes);
    queries.read(view, range);
    queries.clear_totals(range.count, padded);
    for (int segment = queries.oldest[0] / kSegment; segment <= queries.position[range.count - 1] / kSegment;
         ++segment) {
        queries.template attend<T>(view, range, segment,
                                   [&](int q, const float* partial) { queries.fold(q, partial, padded); });
    }
    queries.write(view, range);
}

template <class T, class Task>
void attend_segment(const SequenceView& view, QueryRange range, int segment, float* partials, uint8_t* scratch) {
    Task& queries = *(Task*)scratch;
    const int padded = round_up(view.attention->head_size, kLanes), stride = partial_floats(padded);
    queries.read(view, range);
    for (int q = 0; q < range.count; ++q) partials[q * stride + padded + 1] = 0;
    queries.template attend<T>(view, range, segment, [&](int q, const float* partial) {
        memcpy(partials + q * stride, partial, size_t(padded + 2) * sizeof(float));
    });
}

void merge_segments(const SequenceView& view, QueryRange range, int segments, const float* partials, uint8_t* scratch) {
    Queries& queries = *(Queries*)scratch;
    const int padded = round_up(view.attention->head_size, kLanes);
    queries.clear_totals(range.count, padded);
    for (int segment = 0; segment < segments; ++segment) {
        for (int q = 0; q < range.count; ++q, partials += partial_floats(padded)) queries.fold(q, partials, padded);
    }
    queries.write(view, range);
}
