// How one step's attention is shared out, for all layers of one shape.
#pragma once

#include <atomic>
#include <vector>

#include "step.h"

namespace unstall {

struct AttentionTask {
    int sequence;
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

    explicit AttentionTasks(const Attention& attention) : shape(attention) {}

    bool suits(const Attention& other) const {
        return other.heads == shape.heads && other.kv_heads == shape.kv_heads && other.head_size == shape.head_size &&
               other.window == shape.window;
    }
    void share_out(const Step&, int threads);

    Attention shape;
    bool stores_first = false;  // in a phase of its own
    std::vector<AttentionTask> tasks;
};

}  // namespace unstall
