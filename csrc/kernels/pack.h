// From a checkpoint's rows to a panel. Each lane fits its own row, so choosing codes needs no sums across lanes.
#pragma once

// Transposes the rows into a panel of their own encoding, padded with zeros.
template <class Format>
void interleave(const PackTask& task, uint8_t* panel) {
    constexpr size_t kScalar = sizeof(typename Format::Pairs::Scalar), kUnit = kScalar * Format::Pairs::kRun;
    for (int first = 0; first < task.columns; first += kBlock, panel += Format::kBlockBytes) {
        const size_t bytes = size_t(least(kBlock, task.columns - first)) * kScalar;
        for (int row = 0; row < kLanes; ++row) {
            uint8_t padded[kBlock * kScalar];
            const uint8_t* source = padded;
            if (row < task.rows) source = task.source + (size_t(row) * size_t(task.columns) + size_t(first)) * kScalar;
            if (row >= task.rows || bytes < sizeof padded) {
                memset(padded, 0, sizeof padded);
                if (row < task.rows) memcpy(padded, source, bytes);
                source = padded;
            }
            prefetch(source, 256);
            UNROLL
            for (size_t i = 0; i < sizeof padded; i += kUnit)
                memcpy(panel + i * kLanes + size_t(row) * kUnit, source + i, kUnit);
        }
    }
}

template <class Format>
void widen(const PackTask& task, uint8_t* staged) {
    interleave<Format>(task, staged);
    for (size_t b = 0; b < size_t(divide_up(task.columns, kBlock)); ++b) {
        Format::unpack(nullptr, staged + b * Format::kBlockBytes, (uint8_t*)task.scratch + b * Float32::kBlockBytes);
    }
}

// Leaves a vector for each column at the start of the scratch memory, and returns the free half.
float* read_columns(const PackTask& task) {
    float* rest = task.scratch + size_t(round_up(task.columns, kBlock)) * kLanes;
    if (task.source_kind == SourceKind::bfloat16) widen<Floats<Bfloat16Pairs>>(task, (uint8_t*)rest);
    else if (task.source_kind == SourceKind::float16) widen<Float16>(task, (uint8_t*)rest);
    else interleave<Float32>(task, (uint8_t*)task.scratch);
    return rest;
}

template <class Format, SourceKind kOwnKind>
void pack_floats(const PackTask& task) {
    if (task.source_kind == kOwnKind) return interleave<Format>(task, task.panel);
    read_columns(task);
    for (size_t pair = 0; pair < size_t(round_up(task.columns, kBlock) / 2); ++pair) {
        const float* columns = task.scratch + 2 * pair * kLanes;
        Format::Pairs::put(task.panel + pair * Format::kPairBytes, load(columns), load(columns + kLanes));
    }
}

// From codes that an importer has read. Blocks that share a header each write the same factors there.
template <class Format>
void pack_codes(const PackTask& task) {
    static constexpr uint8_t kZeros[sizeof(CodeBlock)] = {};  // for the rows that the last panel lacks
    const int blocks = divide_up(task.columns, kBlock);
    for (int b = 0; b < blocks; ++b) {
        CodeBlocks source;
        for (int row = 0; row < kLanes; ++row) {
            const size_t index = size_t(row) * size_t(blocks) + size_t(b);
            source.rows[row] = row < task.rows ? task.source + index * sizeof(CodeBlock) : kZeros;
        }
        const Slice place = slice_of<Format>(task.panel, b, task.shift);
        Format::put(source, const_cast<uint8_t*>(place.header), const_cast<uint8_t*>(place.blocks));
    }
}

// Codes cannot hold a NaN or an infinity, so a row that has one gets NaN for its factor, and the damage shows.
void store_factor(const PackTask& task, F factor) {
    F damage = zero();
    for (size_t k = 0; k < size_t(task.columns); ++k) damage = damage + load(task.scratch + k * kLanes) * zero();
    store((float*)task.panel, factor + damage);
}

INLINE F inverse_of(F step) { return if_less(abs(step), splat(1e-30f), zero(), splat(1.f) / step); }
INLINE F code_between(F x, float low, float high) { return nearest(min(max(x, splat(low)), splat(high))); }

// From 0 to 255, for `store_bytes`, which takes signed ones.
INLINE I unsigned_byte(F x) { return to_int(if_less(x, splat(128), x, x - splat(256))); }

// value = step x code + lowest
struct Line {
    F step, lowest;
};

// A block's columns and what an error in each of them costs.
struct Group {
    const float* columns;
    int count;
    float weights[kBlock], total_weight;

    Group(const PackTask& task, int block)
        : columns(task.scratch + size_t(block) * kBlock * kLanes), count(least(kBlock, task.columns - block * kBlock)) {
        const float* importance = task.importance ? task.importance + block * kBlock : nullptr;
        float largest = 1e-30f;
        for (int k = 0; importance && k < count; ++k) largest = importance[k] > largest ? importance[k] : largest;
        total_weight = 0;
        // The floor keeps the regression well conditioned in float32 beside a column of huge activations.
        for (int k = 0; k < count; ++k) {
            weights[k] = importance ? importance[k] / largest + 1e-4f : 1;
            total_weight += weights[k];
        }
    }

    INLINE F at(int k) const { return load(columns + k * kLanes); }

    void range(F& low, F& high) const {
        low = high = at(0);
        for (int k = 1; k < count; ++k) {
            low = min(at(k), low);
            high = max(at(k), high);
        }
    }

    // Rounds to `line`, and returns the weighted means of the code, its square and its product with value - centre.
    INLINE void moments(Line line, F centre, float low, float high, F& code, F& square, F& product) const {
        const F inverse = inverse_of(line.step), shift = zero() - line.lowest * inverse;
        code = square = product = zero();
        for (int k = 0; k < count; ++k) {
            const F q = code_between(fma(at(k), inverse, shift), low, high);
            const F weighted = q * splat(weights[k]);
            code = code + weighted;
            square = fma(weighted, q, square);
            product = fma(weighted, at(k) - centre, product);
        }
        const F share = splat(1 / total_weight);
        code = code * share;
        square = square * share;
        product = product * share;
    }

    F mean() const {
        F sum = zero();
        for (int k = 0; k < count; ++k) sum = fma(at(k), splat(weights[k]), sum);
        return sum / splat(total_weight);
    }

    template <int kBits>
    void put_codes(Line line, uint8_t* codes) const {
        const F inverse = inverse_of(line.step), shift = zero() - line.lowest * inverse;
        put_codes<kBits>(inverse, shift, codes);
    }

    template <int kBits>
    void put_codes(F inverse, F shift, uint8_t* codes) const {
        I quads[kQuads];
        for (int k = 0; k < kBlock; ++k) {
            const I code = to_int(code_between(fma(at(k), inverse, shift), 0, (1 << kBits) - 1));
            quads[k / 4] = k % 4 ? quads[k / 4] | code << k % 4 * 8 : code;
        }
        Codes<kBits>::put(codes, quads);
    }
};

// Weighted least squares: rounding and regression take turns, from a few starts, and the best end wins.
// Codes are counted from the middle of their range, which keeps the sums small.
// backends/torch/quantize.py does the same on a GPU, and a test holds the two together.
Line fit_line(const Group& group, float top_code) {
    // The steps by which the grid stops short of the least value and of the greatest. The turns only find the nearest
    // minimum, and it often pays to clip an extreme for a finer step.
    static constexpr float kStarts[][2] = {{0, 0}, {0.45f, 0.45f}, {0.6f, -0.2f}, {-0.2f, 0.6f}, {-0.3f, -0.3f}};
    const float middle = (top_code + 1) / 2;
    const F mean = group.mean();
    F low, high, best_gain = splat(-1.f);
    group.range(low, high);
    Line best = {zero(), mean};
    for (const auto& cut : kStarts) {
        const F step = (high - low) / splat(top_code + cut[0] + cut[1]);
        Line line = {step, fma(step, splat(cut[0] + middle), low)};
        F gain = zero();  // the variance that the line explains
        for (int turn = 0; turn < 3; ++turn) {
            F code, square, covariance;
            group.moments(line, mean, -middle, top_code - middle, code, square, covariance);
            const F variance = square - code * code;
            line.step = if_less(variance, splat(1e-4f), line.step, max(covariance / variance, zero()));
            line.lowest = mean - line.step * code;
            gain = line.step * (covariance + covariance - line.step * variance);
        }
        best = {if_less(best_gain, gain, line.step, best.step), if_less(best_gain, gain, line.lowest, best.lowest)};
        best_gain = max(gain, best_gain);
    }
    return {best.step, fma(best.step, splat(-middle), best.lowest)};
}

template <class Format>
void pack_with_minimum(const PackTask& task) {
    constexpr float kTopCode = (1 << Format::kBits) - 1;
    float* lines = read_columns(task);
    const int blocks = divide_up(task.columns, kBlock);
    F top_step = zero(), top_lowest = zero();
    for (int b = 0; b < blocks; ++b) {
        const Line line = fit_line(Group(task, b), kTopCode);
        store(lines + 2 * b * kLanes, line.step);
        store(lines + (2 * b + 1) * kLanes, line.lowest);
        top_step = max(line.step, top_step);
        top_lowest = max(abs(line.lowest), top_lowest);
    }
    // Never zero, even for a constant row, as the minimums' factor is stored relative to it.
    const F factor = max(max(top_step, top_lowest * splat(1e-6f)), splat(1e-25f)) / splat(255);
    const F minimum_factor = top_lowest / splat(127);
    store_factor(task, factor);
    store((float*)task.panel + kLanes, minimum_factor / factor);
    for (int b = 0; b < blocks; ++b) {
        const Group group(task, b);
        uint8_t* block = task.panel + Format::kHeaderBytes + size_t(b) * Format::kBlockBytes;
        const Line ideal = {load(lines + 2 * b * kLanes), load(lines + (2 * b + 1) * kLanes)};
        // The minimum is the coarser of the two, so it is rounded first and the scale is fitted to what it leaves.
        const F minimum = code_between(ideal.lowest * inverse_of(minimum_factor), -127, 127);
        const F lowest = minimum * minimum_factor;
        F code, square, product;
        group.moments(ideal, lowest, 0, kTopCode, code, square, product);
        const F scale = code_between(product * inverse_of(square) / factor, 0, 255);
        store_bytes(block, unsigned_byte(scale));
        store_bytes(block + kLanes, to_int(minimum));
        group.put_codes<Format::kBits>(Line{scale * factor, lowest}, block + Format::kBytes);
    }
}

// The value of largest magnitude goes near the lowest code, which has no positive twin; the scale takes the sign.
F fit_step(const Group& group, float middle) {
    F low, high, best = zero(), best_gain = zero();
    group.range(low, high);
    const F extreme = if_less(abs(low), abs(high), high, low);
    for (float cut = -1.5f; cut < 0.6f; cut += 0.25f) {
        F code, square, product;
        group.moments({extreme / splat(-middle - cut), zero()}, zero(), -middle, middle - 1, code, square, product);
        const F step = product * inverse_of(square);
        const F gain = step * product;
        best = if_less(best_gain, gain, step, best);
        best_gain = max(gain, best_gain);
    }
    return best;
}

template <class Format>
void pack_centred(const PackTask& task) {
    constexpr float kMiddle = 1 << (Format::kBits - 1);
    float* steps = read_columns(task);
    const int blocks = divide_up(task.columns, kBlock);
    F top_step = zero();
    for (int b = 0; b < blocks; ++b) {
        store(steps + b * kLanes, fit_step(Group(task, b), kMiddle));
        top_step = max(abs(load(steps + b * kLanes)), top_step);
    }
    const F factor = top_step / splat(127);
    store_factor(task, factor);
    for (int b = 0; b < blocks; ++b) {
        uint8_t* block = task.panel + Format::kHeaderBytes + size_t(b) * Format::kBlockBytes;
        const F scale = code_between(load(steps + b * kLanes) * inverse_of(factor), -127, 127);
        store_bytes(block, to_int(scale));
        Group(task, b).put_codes<Format::kBits>(inverse_of(scale * factor), splat(kMiddle), block + Format::kBytes);
    }
}

void pack_int8(const PackTask& task) {
    read_columns(task);
    F largest = zero();
    for (size_t k = 0; k < size_t(task.columns); ++k) largest = max(abs(load(task.scratch + k * kLanes)), largest);
    const F factor = largest / splat(127), inverse = inverse_of(factor);
    store_factor(task, factor);
    for (int b = 0; b < divide_up(task.columns, kBlock); ++b) {
        Group(task, b).put_codes<8>(inverse, splat(128),
                                    task.panel + Int8::kHeaderBytes + size_t(b) * Int8::kBlockBytes);
    }
}
