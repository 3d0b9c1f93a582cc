#include "sampler.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstring>

namespace unstall {
namespace {

constexpr float kBanned = -HUGE_VALF;
constexpr float kNoiseRange = 19.5f;  // the noise lies between -2.82 and 16.64, so a token this far behind cannot win
constexpr int kRun = 2048;            // scores that are searched at a time

float min_p_floor(const Draw& draw, float largest) {
    return draw.min_p > 0 ? std::min(largest, largest + std::log(draw.min_p)) : -FLT_MAX;
}

}  // namespace

Sampler::Sampler(const ScoreKernels& kernels, int vocabulary) : kernels_(kernels), vocabulary_(vocabulary) {
    const size_t stride = size_t(round_up(vocabulary, kBlock) + kLanes);
    memory_ = os::Memory(8 * stride * sizeof(float));
    float* next = memory_.data<float>();
    for (float** array : {&scores_, &kept_, &weights_, &merits_, &spare_weights_, &spare_merits_})
        *array = next, next += stride;
    tokens_ = reinterpret_cast<int32_t*>(next);
    seen_ = tokens_ + stride;
}

int32_t Sampler::draw(const float* logits, const Draw& draw, const Step& step, const int32_t* history) {
    const size_t row_bytes = size_t(vocabulary_) * sizeof(float);
    if (draw.logits_at >= 0) std::memcpy(step.results + draw.logits_at, logits, row_bytes);
    std::memcpy(scores_, logits, row_bytes);
    constrain(draw, step);
    if (draw.repetition_penalty != 1 || draw.frequency_penalty != 0 || draw.presence_penalty != 0)
        penalise(draw, step, history);
    const float largest = kernels_.clean(scores_, vocabulary_);

    int32_t token = -1;
    if (draw.temperature > 0 && std::isfinite(draw.temperature) && std::isfinite(largest / draw.temperature)) {
        kernels_.divide(scores_, vocabulary_, draw.temperature);
        const bool listed = uses_top_k(draw) || draw.typical_p < 1 || draw.scores_at >= 0;
        token =
            listed ? draw_from_list(draw, largest / draw.temperature) : draw_from_all(draw, largest / draw.temperature);
    } else if (largest > kBanned) {
        token = first_scoring(largest);
    }
    if (draw.scores_at >= 0) std::memcpy(step.results + draw.scores_at, scores_, row_bytes);
    if (draw.logprobs_at >= 0) report_logprobs(logits, token, draw.top_count, step.results + draw.logprobs_at);
    return token;
}

void Sampler::constrain(const Draw& draw, const Step& step) {
    for (int i = 0; draw.bias_at >= 0 && i < draw.bias_count; ++i) {
        const int32_t* token = step.operands.data() + draw.bias_at + i;
        float value;
        std::memcpy(&value, token + draw.bias_count, sizeof value);
        scores_[*token] += value;
    }
    for (int first = 0; draw.mask_at >= 0 && first < vocabulary_; first += 32) {
        const uint32_t allowed = uint32_t(step.operands[size_t(draw.mask_at + first / 32)]);
        if (allowed == 0) std::fill_n(scores_ + first, 32, kBanned);
        for (int bit = 0; allowed != 0 && allowed != ~0u && bit < 32; ++bit) {
            scores_[first + bit] = allowed >> bit & 1 ? scores_[first + bit] : kBanned;
        }
    }
}

void Sampler::penalise(const Draw& draw, const Step& step, const int32_t* history) {
    int distinct = 0;
    for (int position = 0; position <= step.positions[size_t(draw.row)]; ++position) {
        const int32_t token = history[step.history_slot(draw.sequence, position)];
        if (!seen_[token]) seen_[token] = 1, tokens_[distinct++] = token;
        seen_[token] += position >= draw.prompt_length;
    }
    for (int i = 0; i < distinct; ++i) {
        float& score = scores_[tokens_[i]];
        const int generated = std::exchange(seen_[tokens_[i]], 0) - 1;
        score = score > 0 ? score / draw.repetition_penalty : score * draw.repetition_penalty;
        if (generated) score -= draw.frequency_penalty * float(generated) + draw.presence_penalty;
    }
}

int32_t Sampler::first_scoring(float score) {
    for (int first = 0; first < vocabulary_; first += kRun) {
        if (kernels_.collect(scores_, first, std::min(first + kRun, vocabulary_), score, tokens_, kept_)) break;
    }
    return tokens_[0];
}

// Top-p needs no search for its cutoff. The winner among all tokens is the winner in the nucleus if it is in the
// nucleus, which one pass tells; and if it is not, then neither is any token that scores no more.
int32_t Sampler::draw_from_all(const Draw& draw, float largest) {
    const double nucleus =
        draw.top_p < 1 ? double(draw.top_p) * kernels_.exponentiate(scores_, vocabulary_, largest, weights_) : 0;
    for (float floor = std::max(min_p_floor(draw, largest), largest - kNoiseRange);;) {
        const int32_t token = kernels_.draw(scores_, nullptr, vocabulary_, floor, draw.key);
        const float score = scores_[token];
        if (draw.top_p >= 1 || score == largest ||
            kernels_.weigh_above(scores_, weights_, vocabulary_, score) < nucleus)
            return token;
        floor =
            std::min(largest, std::max(std::nextafter(score, largest), score + FLT_MIN));  // subnormals count as zero
    }
}

// Lists what top-k, top-p, min-p and typical-p keep, which is never nothing.
int32_t Sampler::draw_from_list(const Draw& draw, float largest) {
    const bool top_k = uses_top_k(draw), top_p = draw.top_p < 1;
    double total = 0;
    if (top_k) {
        list_top(draw.top_k);
    } else if (top_p) {
        // Tokens below this share could not hold 1 - p between them, so none is in the nucleus.
        total = kernels_.exponentiate(scores_, vocabulary_, largest, weights_);
        list_from(largest + std::min(0.f, float(std::log(0.5 * (1 - double(draw.top_p)) * total / vocabulary_))));
    } else {
        list_from(min_p_floor(draw, largest));
    }
    if (top_p) {
        const double listed = kernels_.exponentiate(kept_, count_, largest, weights_);
        keep_from(kept_, cutoff(kept_, weights_, double(draw.top_p) * (top_k ? listed : total)));
    }
    if (draw.min_p > 0 && (top_k || top_p)) keep_from(kept_, min_p_floor(draw, largest));
    if (draw.typical_p < 1) keep_typical(draw.typical_p, largest);
    if (draw.scores_at >= 0) {
        std::fill_n(scores_, vocabulary_, kBanned);
        for (int i = 0; i < count_; ++i) scores_[tokens_[i]] = kept_[i];
    }
    return kernels_.draw(kept_, tokens_, count_, -FLT_MAX, draw.key);
}

void Sampler::list_from(float floor) {
    count_ = kernels_.collect(scores_, 0, vocabulary_, std::max(floor, -FLT_MAX), tokens_, kept_);
}

// The floor rises as better scores turn up, so most of the vocabulary is passed over a vector at a time.
void Sampler::list_top(int count) {
    float floor = -FLT_MAX;
    count_ = 0;
    for (int first = 0, crowded = 2 * count; first < vocabulary_; first += kRun) {
        const int stop = std::min(first + kRun, vocabulary_);
        count_ += kernels_.collect(scores_, first, stop, floor, tokens_ + count_, kept_ + count_);
        if (count_ <= (stop == vocabulary_ ? count : crowded)) continue;
        std::fill_n(weights_, count_, 1.f);
        floor = cutoff(kept_, weights_, count);
        keep_from(kept_, floor);
        crowded = 2 * count_ + 64;
    }
}

void Sampler::keep_typical(float mass, float largest) {
    const double total = kernels_.exponentiate(kept_, count_, largest, weights_);
    double mean = 0;
    for (int i = 0; i < count_; ++i) mean += double(weights_[i]) * (double(kept_[i]) - double(largest));
    mean = mean / total + double(largest);
    for (int i = 0; i < count_; ++i) merits_[i] = -float(std::min(std::abs(double(kept_[i]) - mean), double(FLT_MAX)));
    keep_from(merits_, cutoff(merits_, weights_, double(mass) * total));
}

// The highest merit such that the candidates at or above it weigh `mass`, or else the lowest. Each round sorts the
// weight into bins and keeps only the bin in which the answer lies.
float Sampler::cutoff(const float* merits, const float* weights, double mass) {
    constexpr int kMaxBins = 1024, kWays = 4;  // several chains of comparisons, as one would wait on itself
    for (int count = count_;;) {
        float lows[kWays], highs[kWays];
        std::fill_n(lows, kWays, merits[count - 1]), std::fill_n(highs, kWays, merits[count - 1]);
        for (int i = 0; i + 1 < count; i += kWays) {
            for (int way = 0; way < kWays; ++way) {
                const float merit = merits[std::min(i + way, count - 1)];
                lows[way] = std::min(lows[way], merit), highs[way] = std::max(highs[way], merit);
            }
        }
        const float low = *std::min_element(lows, lows + kWays), high = *std::max_element(highs, highs + kWays);
        if (low == high) return low;
        const int bins = std::min(kMaxBins, count + 2);
        const double scale = (bins - 1) / (double(high) - double(low));
        const auto bin_of = [=](float merit) { return int((double(high) - double(merit)) * scale); };
        double held[kMaxBins];
        std::fill_n(held, bins, 0.0);
        for (int i = 0; i < count; ++i) held[bin_of(merits[i])] += double(weights[i]);
        int bin = 0;
        for (; bin < bin_of(low) && held[bin] < mass; ++bin) mass -= held[bin];
        int left = 0;
        for (int i = 0; i < count; ++i) {
            if (bin_of(merits[i]) == bin) spare_merits_[left] = merits[i], spare_weights_[left++] = weights[i];
        }
        merits = spare_merits_, weights = spare_weights_, count = left;
    }
}

void Sampler::keep_from(const float* merits, float floor) {
    int left = 0;
    for (int i = 0, count = count_; i < count; ++i) {
        const bool stays = merits[i] >= floor;
        tokens_[left] = tokens_[i], kept_[left] = kept_[i];
        left += stays;
    }
    count_ = left;
}

void Sampler::report_logprobs(const float* logits, int32_t token, int top_count, float* out) {
    std::memcpy(scores_, logits, size_t(vocabulary_) * sizeof(float));
    const float largest = kernels_.clean(scores_, vocabulary_);
    const double shift = double(largest) + std::log(kernels_.exponentiate(scores_, vocabulary_, largest, weights_));
    out[0] = token < 0 ? kBanned : float(double(scores_[token]) - shift);
    if (top_count == 0) return;
    if (std::isfinite(largest)) list_top(top_count);
    if (!std::isfinite(largest) || count_ < top_count)
        count_ = kernels_.collect(scores_, 0, vocabulary_, kBanned, tokens_, kept_);
    std::partial_sort(tokens_, tokens_ + top_count, tokens_ + count_,
                      [&](int32_t a, int32_t b) { return scores_[a] != scores_[b] ? scores_[a] > scores_[b] : a < b; });
    for (int i = 0; i < top_count; ++i) out[1 + i] = float(double(scores_[tokens_[i]]) - shift);
    std::memcpy(out + 1 + top_count, tokens_, size_t(top_count) * sizeof(int32_t));
}

}  // namespace unstall
