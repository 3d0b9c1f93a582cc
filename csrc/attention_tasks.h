// How one step's attention is shared out, for all layers of one shape.
#pragma once

#include <atomic>
#include <vector>

#include "step.h"

namespace unstall {

// Tokens that follow each other in one sequence, and whose queries do in an op's buffers.
struct TokenRun {
    int sequence;
    int token, row;  // the first one's index in the step, and in the buffers. They differ where only draws have rows
    int count;
};

struct AttentionTask {
    TokenRun run;
    QueryRange queries;
    bool stores;  // the sequence's one new key and value, which no other task reads
    // If the queries' keys are split among several tasks, the last of them to finish merges their results.
    int segment, first_segment, segments;
    int unit;            // counts the finished ones
    size_t partials_at;  // of the first segment
};

struct AttentionTasks {
    static constexpr size_t kPartialFloats = size_t(8) << 20;  // splitting stops short of needing more
    static constexpr int kUnitsPerThread = 4;                  // with this many, splitting gains nothing
    // A task of more queries is a little quicker for each, but the others wait longer for the last one.
    static constexpr int kFewestQueries = kQueryBlock / 4, kLongUnitsPerThread = 8;

    explicit AttentionTasks(const Op& op) : shape(op.attention), draws_only(op.out->outputs) {}

    bool suits(const Op& op) const {
        const Attention& other = op.attention;
        return other.heads == shape.heads && other.kv_heads == shape.kv_heads && other.head_size == shape.head_size &&
               other.window == shape.window && other.kv_parts == shape.kv_parts && op.out->outputs == draws_only;
    }
    void share_out(const Step&, int threads);

    Attention shape;
    bool draws_only;
    bool stores_first = false;  // in a phase of its own
    std::vector<AttentionTask> tasks;

private:
    void find_runs(const Step&);
    int count_units(int block) const;

    std::vector<TokenRun> runs_;
};

}  // namespace unstall
