#include "routing.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace unstall {
namespace {

// Reading and decoding an expert's weights takes about as long as multiplying this many rows by them.
constexpr int kRowsInReading = 8;

// The numbers with the highest ranks among those that it is offered, the best first. Of equals, the earlier wins.
struct Best {
    const float* ranks;
    int* numbers;
    int wanted, found = 0;

    void offer(int number) {
        if (found == wanted && !(ranks[number] > ranks[numbers[found - 1]])) return;
        int place = found < wanted ? found++ : found - 1;
        for (; place > 0 && ranks[number] > ranks[numbers[place - 1]]; --place) numbers[place] = numbers[place - 1];
        numbers[place] = number;
    }
};

void score(const Router& router, float* logits) {
    float* stop = logits + router.experts;
    if (!router.softmax) {
        for (float* x = logits; x < stop; ++x) *x = 1 / (1 + std::exp(-*x));
        return;
    }
    const float largest = *std::max_element(logits, stop);
    float total = 0;
    for (float* x = logits; x < stop; ++x) total += *x = std::exp(*x - largest);
    for (float* x = logits; x < stop; ++x) *x /= total;
}

}  // namespace

void choose_experts(const Router& router, float* logits, float* routes, uint8_t* scratch) {
    struct Arrays {
        float ranks[kMaxExperts], group_ranks[kMaxExperts];
        int groups[kMaxExperts], experts[kMaxExperts];
    };
    static_assert(sizeof(Arrays) <= kKernelScratch);
    Arrays& arrays = *(Arrays*)scratch;
    score(router, logits);
    const float* scores = logits;
    for (int i = 0; i < router.experts; ++i) {
        const float rank = router.choice_bias ? scores[i] + router.choice_bias[i] : scores[i];
        arrays.ranks[i] = std::isnan(rank) ? INFINITY : rank;  // as in torch, so that a damaged router shows
    }

    const int size = router.experts / router.groups;
    Best groups{arrays.group_ranks, arrays.groups, router.chosen_groups};
    for (int group = 0; group < router.groups; ++group) {
        Best leaders{arrays.ranks, arrays.experts, router.group_best};
        for (int i = 0; router.groups > 1 && i < size; ++i) leaders.offer(group * size + i);
        arrays.group_ranks[group] = 0;
        for (int i = 0; i < leaders.found; ++i) arrays.group_ranks[group] += arrays.ranks[leaders.numbers[i]];
        groups.offer(group);
    }
    std::sort(groups.numbers, groups.numbers + groups.found);
    Best chosen{arrays.ranks, arrays.experts, router.chosen};
    for (int group = 0; group < groups.found; ++group) {
        for (int i = 0; i < size; ++i) chosen.offer(groups.numbers[group] * size + i);
    }

    float total = 0;
    for (int i = 0; i < router.chosen; ++i) total += scores[chosen.numbers[i]];
    const float divisor = router.divides ? total + router.epsilon : 1;
    for (int i = 0; i < router.chosen; ++i) {
        const int expert = chosen.numbers[i];
        const float own_scale = router.expert_scales ? router.expert_scales[expert] : 1;
        routes[i] = float(expert);
        routes[router.chosen + i] = scores[expert] / divisor * router.scale * own_scale;
    }
}

Linear expert_of(const Linear& first, int expert) {
    Linear linear = first;
    const size_t rows = size_t(first.weight.rows), panels = size_t(expert) * divide_up<size_t>(rows, kLanes);
    linear.weight.bytes += panels * first.weight.panel_bytes;
    if (first.gate.bytes) linear.gate.bytes += panels * first.gate.panel_bytes;
    const size_t columns = size_t(expert) * size_t(first.weight.columns);
    if (first.weight.order) linear.weight.order += columns;
    if (first.gate.order) linear.gate.order += columns;
    if (first.bias) linear.bias += size_t(expert) * rows;
    if (first.gate_bias) linear.gate_bias += size_t(expert) * rows;
    return linear;
}

void Visits::reserve(const Experts& experts, int tokens) {
    const size_t visits = std::max(visits_.size(), size_t(tokens) * size_t(experts.chosen));
    tokens_.resize(visits);
    visits_.resize(visits);
    next_.resize(std::max(next_.size(), size_t(experts.count)));
    batches_.reserve(next_.size() + visits / kRowBlock);
}

void Visits::sort(const Experts& experts, const float* routes, size_t stride, int tokens) {
    chosen_ = experts.chosen;
    std::fill_n(next_.begin(), experts.count, 0);
    for (int token = 0; token < tokens; ++token) {
        for (int choice = 0; choice < chosen_; ++choice) {
            const float number = routes[size_t(token) * stride + size_t(choice)] - float(experts.first);
            const int expert = number >= 0 && number < float(experts.count) ? int(number) : -1;
            visits_[size_t(token * chosen_ + choice)] = expert;
            if (expert >= 0) ++next_[size_t(expert)];
        }
    }
    batches_.clear();
    int64_t start = 0;
    for (int expert = 0, first = 0; expert < experts.count; ++expert) {
        int left = std::exchange(next_[size_t(expert)], first);
        while (left > 0) {
            // Of even sizes, as a short batch decodes as much as a long one, and in whole tiles.
            const int rows = std::min(left, round_up(divide_up(left, divide_up(left, kRowBlock)), kFewRows));
            batches_.push_back({expert, first, rows, start, kRowsInReading + rows});
            start += kRowsInReading + rows, first += rows, left -= rows;
        }
    }
    for (int index = 0; index < tokens * chosen_; ++index) {
        int& visit = visits_[size_t(index)];
        if (visit < 0) continue;
        visit = next_[size_t(visit)]++;
        tokens_[size_t(visit)] = index / chosen_;
    }
}

}  // namespace unstall
