// Convolve and Recur. Both go token by token in one order of arithmetic, and carry only what a slot holds. So a prompt,
// its chunks and single decodes give the same bits, and the state after any token can be kept.
#pragma once

static_assert(kMaxTaps * kChannelRun * sizeof(float) <= kKernelScratch);
static_assert(kMaxKeySize * kVectorBytes <= kKernelScratch);

// A buffer's rows are too far apart for the processor to foresee, so they are asked for this many tokens early.
constexpr int kTokensAhead = 2;

INLINE float* row_of(Rows rows, int token) { return rows.first + size_t(token) * rows.stride; }
INLINE float* state_in(const SlotView& slots, int slot) { return slots.states + size_t(slot) * slots.slot_floats; }
INLINE size_t bytes_ahead(Rows rows) { return kTokensAhead * rows.stride * sizeof(float); }
INLINE F silu(F x) { return activate(x, Activation::silu); }

// Heads lie side by side, so the lanes past the end of one belong to the next.
INLINE void store_first(float* p, F x, int count) {
    if (count >= kLanes) return store(p, x);
    float values[kLanes];
    store(values, x);
    memcpy(p, values, size_t(count) * sizeof(float));
}

INLINE float sum_of_squares(const float* values, int count) {
    F squares = zero();
    for (int i = 0; i < count; i += kLanes) {
        const F x = first_lanes(load(values + i), count - i, 0);
        squares = fma(x, x, squares);
    }
    return sum_lanes(squares);
}

// log(1 + exp(x)), precise for small results too, as log(1 + e) = 2 atanh(e / (2 + e)) has a quick series.
INLINE F softplus(F x) {
    const F e = exp(zero() - abs(x)), ratio = e / (splat(2.f) + e);
    F series = zero();
    for (int n = 15; n > 0; n -= 2) series = fma(series, ratio * ratio, splat(2 / float(n)));
    return fma(series, ratio, max(zero(), x));
}

// The task's last inputs lie in a ring in scratch memory, so a token moves only pointers.
void convolve(const ConvolveTask& task) {
    const Convolution convolution = *task.convolution;
    const int channels = convolution.channels, kept = convolution.taps - 1, count = round_up(task.channels, kLanes);
    const size_t state_stride = size_t(round_up(channels, kLanes)), bytes = size_t(count) * sizeof(float);
    const auto kept_input = [&](int slot, int tap) {
        return state_in(task.slots, slot) + size_t(tap) * state_stride + task.first_channel;
    };
    float* inputs[kMaxTaps];  // oldest first
    for (int tap = 0; tap <= kept; ++tap) inputs[tap] = task.scratch + tap * count;
    for (int tap = 0; tap < kept; ++tap) {
        if (task.slots.read < 0) memset(inputs[tap], 0, bytes);
        else memcpy(inputs[tap], kept_input(task.slots.read, tap), bytes);
    }

    const float* weights = convolution.weights + task.first_channel;
    const size_t source_ahead = bytes_ahead(task.source), out_ahead = bytes_ahead(task.out);
    for (int token = 0; token < task.tokens; ++token) {
        const float* source = row_of(task.source, token) + convolution.source_column + task.first_channel;
        float* out = row_of(task.out, token) + task.first_channel;
        for (int i = 0; i < count; i += kLanes) {
            prefetch(source + i, source_ahead);
            prefetch(out + i, out_ahead);
            const F x = convolution.gated ? load(source + i) * load(source + 2 * channels + i) : load(source + i);
            store(inputs[kept] + i, x);
            F y = convolution.bias ? load(convolution.bias + task.first_channel + i) : zero();
            for (int tap = 0; tap < kept; ++tap) y = fma(load(inputs[tap] + i), load(weights + tap * channels + i), y);
            y = fma(x, load(weights + kept * channels + i), y);
            store(out + i, convolution.gated ? y * load(source + channels + i) : y);
        }
        for (int i = 0; convolution.silu && i < count; i += kLanes) store(out + i, silu(load(out + i)));

        float* oldest = inputs[0];
        for (int tap = 0; tap < kept; ++tap) inputs[tap] = inputs[tap + 1];
        inputs[kept] = oldest;
        const int slot = task.slots.writes[token];
        for (int tap = 0; slot >= 0 && tap < kept; ++tap) memcpy(kept_input(slot, tap), inputs[tap], bytes);
    }
}

INLINE void scale_to_length(float* values, int count, float length) {
    const F scale = splat(length / sqrtf(sum_of_squares(values, count) + 1e-6f));
    for (int i = 0; i < count; i += kLanes) store_first(values + i, load(values + i) * scale, count - i);
}

// What all of a head's panels need of a token is worked out once.
void prepare_recurrence(const Recurrence& rule, float* source, const float* projection, float* rates) {
    const float query_length = 1 / sqrtf(float(rule.key_size));
    for (int head = 0; rule.delta && head < rule.key_heads; ++head) {
        scale_to_length(source + rule.q + head * rule.key_size, rule.key_size, query_length);
        scale_to_length(source + rule.k + head * rule.key_size, rule.key_size, 1);
    }
    float* strengths = rates + rate_floats(rule.value_heads) / 2;
    for (int head = 0; head < rule.value_heads; head += kLanes) {
        const F step = softplus(load(projection + rule.a + head) + load(rule.step_bias + head));
        store(rates + head, exp(min(splat(88.f), load(rule.decay_rates + head) * step)));
        store(strengths + head, rule.delta ? damp(splat(1.f), zero() - load(projection + rule.b + head)) : step);
    }
}

// The sum of a panel's rows, each times one element of a query or a key. Even and odd rows are summed apart, as one
// chain of multiply-adds would leave the processor waiting.
struct RowSum {
    F halves[2] = {zero(), zero()};

    INLINE void add(int half, F row, float element) { halves[half] = fma(row, splat(element), halves[half]); }
    INLINE F total() const { return halves[0] + halves[1]; }
};

// S'k: what the state recalls for a key.
INLINE F recall(const float* panel, const float* key, size_t key_size) {
    RowSum recalled;
    size_t row = 0;
    for (; row + 1 < key_size; row += 2) {
        recalled.add(0, load(panel + row * kLanes), key[row]);
        recalled.add(1, load(panel + (row + 1) * kLanes), key[row + 1]);
    }
    if (row < key_size) recalled.add(0, load(panel + row * kLanes), key[row]);
    return recalled.total();
}

// One token's pass over a panel: S = decay x S + k change'. It sums S'q on the way, and with kRecalls also what
// `recall` would give for the next token's key, which saves a prompt a second pass for each token.
struct Update {
    const float* from;  // the panel before the token
    float* to;          // and after it; may be the same
    const float *query, *key, *next_key;
    size_t key_size;
    F decay, change;
    RowSum result{}, recalled{};

    // With kStreams the panel is done with, and goes straight to memory.
    template <bool kRecalls, bool kStreams>
    INLINE void take_row(size_t row, int half) {
        const F state = fma(change, splat(key[row]), load(from + row * kLanes) * decay);
        if constexpr (kStreams) {
            store_stream(to + row * kLanes, state);
            prefetch(from + row * kLanes, key_size * kVectorBytes);  // in a decode, the panel of the thread's next task
        } else {
            store(to + row * kLanes, state);
        }
        result.add(half, state, query[row]);
        if constexpr (kRecalls) recalled.add(half, state, next_key[row]);
    }

    template <bool kRecalls, bool kStreams>
    INLINE void run() {
        size_t row = 0;
        for (; row + 1 < key_size; row += 2) {
            take_row<kRecalls, kStreams>(row, 0);
            take_row<kRecalls, kStreams>(row + 1, 1);
        }
        if (row < key_size) take_row<kRecalls, kStreams>(row, 0);
        if constexpr (kStreams) finish_streaming();
    }
};

// One panel, through a sequence's new tokens. It stays in L1: in scratch memory, or in the slot that a token writes.
void scan(const ScanTask& task) {
    const Recurrence rule = *task.recurrence;
    const size_t key_size = size_t(rule.key_size);
    const int key_head = rule.tiled ? task.head % rule.key_heads : task.head / (rule.value_heads / rule.key_heads);
    const int q = rule.q + key_head * rule.key_size, k = rule.k + key_head * rule.key_size;
    const int column = task.head * rule.value_size + task.panel * kLanes, lanes = rule.value_size - task.panel * kLanes;
    const size_t panel_at = size_t(task.head * divide_up(rule.value_size, kLanes) + task.panel) * key_size * kLanes;

    const float* from = task.scratch;
    if (task.slots.read < 0) memset(task.scratch, 0, key_size * kVectorBytes);
    else from = state_in(task.slots, task.slots.read) + panel_at;
    F recalled = rule.delta ? recall(from, task.source.first + k, key_size) : zero();
    for (int token = 0; token < task.tokens; ++token) {
        const float *source = row_of(task.source, token), *rates = row_of(task.rates, token) + task.head;
        float* out = row_of(task.out, token) + column;
        if (token + kTokensAhead < task.tokens) {
            const size_t ahead = bytes_ahead(task.source);
            for (int i = 0; i < rule.key_size; i += kLanes)
                prefetch(source + q + i, ahead), prefetch(source + k + i, ahead);
            prefetch(source + rule.v + column, ahead);
            prefetch(out, bytes_ahead(task.out));
        }

        const float decay = rates[0], strength = rates[rate_floats(rule.value_heads) / 2];
        const F value = first_lanes(load(source + rule.v + column), lanes, 0);
        const F change = (rule.delta ? fma(recalled, splat(-decay), value) : value) * splat(strength);
        const int slot = task.slots.writes[token];
        float* to = slot < 0 ? task.scratch : state_in(task.slots, slot) + panel_at;
        const bool is_last = token + 1 == task.tokens;
        const float* next_key = (is_last ? source : row_of(task.source, token + 1)) + k;
        Update update{from, to, source + q, source + k, next_key, key_size, splat(decay), change};
        if (rule.delta && !is_last) update.run<true, false>();
        else if (is_last && slot >= 0) update.run<false, true>();
        else update.run<false, false>();
        recalled = update.recalled.total();
        const F result = update.result.total();
        store_first(out, rule.delta ? result : fma(value, splat(rule.skip[task.head]), result), lanes);
        from = to;
    }
}

// DeltaNet normalises and then gates; Mamba-2 gates and then normalises.
void gate_results(const Recurrence& rule, const float* projection, float* out) {
    const int width = rule.value_heads * rule.value_size, count = rule.norm_width;
    const float* z = projection + rule.z;
    for (int i = 0; !rule.delta && i < width; i += kLanes) store(out + i, load(out + i) * silu(load(z + i)));
    for (int first = 0; first < width; first += count) {
        float* values = out + first;
        const float* weight = rule.norm_weight + (rule.delta ? 0 : first);
        const F scale = splat(1 / sqrtf(sum_of_squares(values, count) / float(count) + rule.epsilon));
        for (int i = 0; i < count; i += kLanes)
            store_first(values + i, load(values + i) * scale * load(weight + i), count - i);
    }
    for (int i = 0; rule.delta && i < width; i += kLanes) store(out + i, load(out + i) * silu(load(z + i)));
}

constexpr RecurrentKernels kRecurrentKernels = {convolve, prepare_recurrence, scan, gate_results};
