#include "attention_tasks.h"

#include <algorithm>

namespace unstall {

void AttentionTasks::find_runs(const Step& step) {
    runs_.clear();
    for (int sequence = 0; !draws_only && sequence < step.sequences(); ++sequence) {
        const int first = step.starts[size_t(sequence)];
        runs_.push_back({sequence, first, first, step.length(sequence)});
    }
    for (int row = 0; draws_only && row < int(step.draws.size()); ++row) {
        const Draw& draw = step.draws[size_t(row)];
        TokenRun* last = runs_.empty() ? nullptr : &runs_.back();
        if (last && last->sequence == draw.sequence && last->token + last->count == draw.row) ++last->count;
        else runs_.push_back({draw.sequence, draw.row, row, 1});
    }
}

int AttentionTasks::count_units(int block) const {
    int units = 0;
    for (const TokenRun& run : runs_)
        units += shape.kv_heads * divide_up(run.count * (shape.heads / shape.kv_heads), block);
    return units;
}

void AttentionTasks::share_out(const Step& step, int threads) {
    find_runs(step);
    const int group = shape.heads / shape.kv_heads;
    int block = shape.query_size ? kFewestQueries : kQueryBlock;  // latents' queries are long, and must stay in L1
    while (block > kFewestQueries && threads > 1 && count_units(block) < kLongUnitsPerThread * threads) block /= 2;
    const bool split = threads > 1 && count_units(block) < kUnitsPerThread * threads;
    stores_first = shape.kv_parts && (step.tokens.size() > size_t(step.sequences()) || group > block);
    const bool stores = shape.kv_parts && !stores_first;

    tasks.clear();
    int unit = 0;
    size_t partials_at = 0;
    for (const TokenRun& run : runs_) {
        const int queries = run.count * group, position = step.positions[size_t(run.token)];
        for (int kv_head = 0; kv_head < shape.kv_heads; ++kv_head) {
            // The last queries have the most keys. They go first, so that the phase ends on short tasks.
            for (int first = (queries - 1) / block * block; first >= 0; first -= block, ++unit) {
                const QueryRange range{kv_head, first, std::min(block, queries - first)};
                const int oldest =
                    shape.window ? std::max(0, position + first / group + 1 - shape.window) / kSegment : 0;
                const int newest = (position + (first + range.count - 1) / group) / kSegment,
                          segments = newest + 1 - oldest;
                const size_t floats = size_t(segments) * size_t(range.count * partial_floats(shape.head_size));
                if (!split || segments == 1 || partials_at + floats > kPartialFloats) {
                    tasks.push_back({run, range, stores, 0, 0, 1, 0, 0});
                    continue;
                }
                for (int segment = oldest; segment <= newest; ++segment) {
                    tasks.push_back(
                        {run, range, stores && segment == newest, segment, oldest, segments, unit, partials_at});
                }
                partials_at += floats;
            }
        }
    }
}

}  // namespace unstall
