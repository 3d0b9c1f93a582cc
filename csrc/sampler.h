// Draws a token from a row of logits, as ir/sampling.py lays down. Nothing here sorts a vocabulary.
#pragma once

#include "step.h"

namespace unstall {

// One for each thread.
class Sampler {
public:
    Sampler(const ScoreKernels&, int vocabulary);

    // `history` holds the token in each slot of the cache. Writes whatever else the draw wants to the step's results.
    int32_t draw(const float* logits, const Draw&, const Step&, const int32_t* history);

private:
    void constrain(const Draw&, const Step&);
    void penalise(const Draw&, const Step&, const int32_t* history);
    int32_t first_scoring(float score);
    bool uses_top_k(const Draw& draw) const { return draw.top_k > 0 && draw.top_k < vocabulary_; }
    int32_t draw_from_all(const Draw&, float largest);
    int32_t draw_from_list(const Draw&, float largest);
    void list_from(float floor);
    void list_top(int count);
    void keep_typical(float mass, float largest);
    float cutoff(const float* merits, const float* weights, double mass);
    void keep_from(const float* merits, float floor);
    void report_logprobs(const float* logits, int32_t token, int top_count, float* out);

    const ScoreKernels& kernels_;
    const int vocabulary_;
    os::Memory memory_;
    float* scores_;
    // The candidates: the tokens still in the running, in ascending order, and their scores.
    int32_t* tokens_;
    float* kept_;
    int count_ = 0;
    float *weights_, *merits_, *spare_weights_, *spare_merits_;
    int32_t* seen_;  // zero between draws
};

}  // namespace unstall
