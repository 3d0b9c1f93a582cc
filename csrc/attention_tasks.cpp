#include "attention_tasks.h"

#include <algorithm>

namespace unstall {

void AttentionTasks::share_out(const Step& step, int threads) {
    const int group = shape.heads / shape.kv_heads;
    int units = 0;
    for (int sequence = 0; sequence < step.sequences(); ++sequence)
        units += shape.kv_heads * divide_up(step.length(sequence) * group, kQueryBlock);
    const bool split = threads > 1 && units < kUnitsPerThread * threads;
    stores_first = step.tokens.size() > size_t(step.sequences()) || group > kQueryBlock;

    tasks.clear();
    int unit = 0;
    size_t partials_at = 0;
    for (int sequence = 0; sequence < step.sequences(); ++sequence) {
        const int queries = step.length(sequence) * group,
                  position = step.positions[size_t(step.starts[size_t(sequence)])];
        for (int kv_head = 0; kv_head < shape.kv_heads; ++kv_head) {
            for (int first = 0; first < queries; first += kQueryBlock, ++unit) {
                const QueryRange range{kv_head, first, std::min(kQueryBlock, queries - first)};
                const int oldest =
                    shape.window ? std::max(0, position + first / group + 1 - shape.window) / kSegment : 0;
                const int newest = (position + (first + range.count - 1) / group) / kSegment,
                          segments = newest + 1 - oldest;
                const size_t floats = size_t(segments) * size_t(range.count * partial_floats(shape.head_size));
                if (!split || segments == 1 || partials_at + floats > kPartialFloats) {
                    tasks.push_back({sequence, range, !stores_first, 0, 0, 1, 0, 0});
                    continue;
                }
                for (int segment = oldest; segment <= newest; ++segment) {
                    tasks.push_back({sequence, range, !stores_first && segment == newest, segment, oldest, segments,
                                     unit, partials_at});
                }
                partials_at += floats;
            }
        }
    }
}

}  // namespace unstall
