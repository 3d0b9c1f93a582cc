// A step as it arrives from Python. ir/step.py says what it means.
#pragma once

#include <vector>

#include "program.h"

namespace unstall {

// backends/native/draws.py packs these. Offsets count 32-bit words, and -1 is "not wanted".
struct Draw {
    uint64_t key;
    int32_t row, sequence, prompt_length, top_k;
    float temperature, top_p, min_p, typical_p, repetition_penalty, frequency_penalty, presence_penalty;
    int32_t bias_at, bias_count;     // in the operands: the tokens, then their values
    int32_t mask_at;                 // in the operands
    int32_t logprobs_at, top_count;  // in the results: the drawn token's, the likeliest tokens', then those tokens
    int32_t logits_at, scores_at;    // in the results
};
static_assert(sizeof(Draw) == 80);

struct PageCopy {
    int32_t pool, source, target;
};

struct StepArrays {
    Span<const int32_t> tokens, positions, starts, page_tables, copies, reads, writes;
    Span<const uint8_t> draws, operands;
    Span<float> results;
};

// A checked copy, which no other Python thread can change while the step runs.
struct Step {
    void read(const StepArrays&, const Program&);

    int sequences() const { return int(starts.size()) - 1; }
    int length(int sequence) const { return starts[size_t(sequence) + 1] - starts[size_t(sequence)]; }
    const int32_t* pages(size_t pool, int sequence) const {
        return page_tables.data() + (pool * size_t(sequences()) + size_t(sequence)) * table_width;
    }
    size_t history_slot(int sequence, int position) const {
        return size_t(pages(0, sequence)[position / kPageSize]) * kPageSize + size_t(position % kPageSize);
    }

    std::vector<int32_t> tokens, positions, starts, operands;
    std::vector<int32_t> page_tables;  // (pools, sequences, table_width). Only entries that it reads are checked
    std::vector<PageCopy> copies;
    std::vector<int32_t> reads, writes;  // slots; checked only if the program has slot stores
    std::vector<int32_t> sequence_of;  // each row
    std::vector<Draw> draws;
    size_t table_width = 0;
    float* results = nullptr;
};

}  // namespace unstall
