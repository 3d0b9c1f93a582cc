// Which experts a token goes to, and a step's tokens in order of their experts.
#pragma once

#include <vector>

#include "kernels.h"

namespace unstall {

constexpr int kMaxExperts = 4096;

// ir/spec.py says what each setting means.
struct Router {
    int experts, chosen, groups, chosen_groups, group_best;
    bool softmax, divides;
    float epsilon, scale;
    const float *choice_bias, *expert_scales;  // or null
};

// Writes a token's row of routes. It overwrites the logits, and takes kKernelScratch bytes of scratch memory.
void choose_experts(const Router&, float* logits, float* routes, uint8_t* scratch);

// The first expert of each matrix and bias, which the others follow.
struct Experts {
    Linear up, down;
    int first, count, chosen;
};

Linear expert_of(const Linear& first, int expert);

// A visit is one token's going to one expert. Visits are numbered expert by expert, and cut into batches.
class Visits {
public:
    struct Batch {
        int expert, first, rows;  // up to kRowBlock visits, from `first` on
        int64_t start, cost;      // the cost of the batches before it, and its own
    };

    void reserve(const Experts&, int tokens);
    // Takes no more memory than was reserved. A choice that is not one of the op's experts makes no visit.
    void sort(const Experts&, const float* routes, size_t stride, int tokens);

    int token_of(int visit) const { return tokens_[size_t(visit)]; }
    int visit_of(int token, int choice) const { return visits_[size_t(token * chosen_ + choice)]; }  // or -1
    const std::vector<Batch>& batches() const { return batches_; }

private:
    int chosen_ = 0;
    std::vector<int> tokens_, visits_, next_;
    std::vector<Batch> batches_;
};

}  // namespace unstall
