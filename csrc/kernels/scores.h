// The sampler's passes over a whole vocabulary.
#pragma once

constexpr int kSummedAtOnce = 16 * kLanes;  // over a longer run, float32 would lose the small terms
constexpr float kLargestNoise = 16.7f;      // of the Gumbel noise that a draw adds to a score

float clean_scores(float* scores, int count) {
    F largest = splat(-kInfinity);
    for (int i = 0; i < count; i += kLanes) {
        const F x = first_lanes(max(load(scores + i), splat(-kInfinity)), count - i, -kInfinity);
        largest = max(x, largest);
        store(scores + i, x);
    }
    return max_lanes(largest);
}

void divide_scores(float* scores, int count, float divisor) {
    for (int i = 0; i < count; i += kLanes) store(scores + i, load(scores + i) / splat(divisor));
}

double exponentiate(const float* scores, int count, float largest, float* weights) {
    double total = 0;
    for (int first = 0; first < count; first += kSummedAtOnce) {
        F sum = zero();
        for (int i = first; i < least(count, first + kSummedAtOnce); i += kLanes) {
            const F weight = first_lanes(exp(load(scores + i) - splat(largest)), count - i, 0);
            sum = sum + weight;
            store(weights + i, weight);
        }
        total += double(sum_lanes(sum));
    }
    return total;
}

double weigh_above(const float* scores, const float* weights, int count, float score) {
    double total = 0;
    for (int first = 0; first < count; first += kSummedAtOnce) {
        F sum = zero();
        for (int i = first; i < least(count, first + kSummedAtOnce); i += kLanes) {
            sum = sum + if_less(splat(score), load(scores + i), load(weights + i), zero());
        }
        total += double(sum_lanes(sum));
    }
    return total;
}

// Lists the tokens that score at least `floor`.
int collect(const float* scores, int first, int stop, float floor, int32_t* tokens, float* kept) {
    int count = 0;
    for (int i = first; i < stop; i += kLanes) {
        const F x = load(scores + i);
        const uint32_t passed = at_least(x, splat(floor)) & (0xFFFFu >> most(0, i + kLanes - stop));
        if (passed == 0xFFFF) {
            store(kept + count, x);
            store_int(tokens + count, to_int(lane_numbers()) + splat_int(uint32_t(i)));
            count += kLanes;
        } else if (passed) {
            UNROLL
            for (int j = 0; j < kLanes; ++j) {
                kept[count] = scores[i + j], tokens[count] = i + j;
                count += int(passed >> j & 1);
            }
        }
    }
    return count;
}

INLINE I mix(I x) {
    x = (x ^ x >> 16) * splat_int(0x7FEB352D);
    x = (x ^ x >> 15) * splat_int(0x846CA68B);
    return x ^ x >> 16;
}

// The noise is at most -log(1 - u), and a float's bits, read as an integer, bound its logarithm. So the true noise
// is worked out only for the few tokens that might take the lead.
int draw(const float* scores, const int32_t* tokens, int count, float floor, uint64_t key) {
    double best = -HUGE_VAL;
    float bar = -kInfinity;
    int winner = 0;
    for (int i = 0; i < count; i += kLanes) {
        const uint32_t eligible = at_least(load(scores + i), splat(floor));
        if (!eligible) continue;
        const I token = tokens ? load_int(tokens + i) : to_int(lane_numbers()) + splat_int(uint32_t(i));
        const I hash = mix(mix(token ^ splat_int(uint32_t(key))) + splat_int(uint32_t(key >> 32)));
        const F uniform = (to_float(hash >> 9) + splat(0.5f)) * splat(0x1p-23f);
        const F bound = fma(to_float(as_int(splat(1.f) - uniform)), splat(-0.69314718f * 0x1p-23f),
                            splat(127 * 0.69314718f + 0.01f));
        const uint32_t hopeful = eligible & at_least(load(scores + i) + bound, splat(bar));
        for (int j = 0; hopeful >> j && i + j < count; ++j) {
            if (!(hopeful >> j & 1)) continue;
            const double noisy = double(scores[i + j]) - log(-log(double(lane(uniform, j))));
            if (noisy > best) best = noisy, bar = float(noisy), winner = i + j;
        }
        if (hopeful && bar - kLargestNoise > floor) floor = bar - kLargestNoise;
    }
    return tokens ? tokens[winner] : winner;
}
