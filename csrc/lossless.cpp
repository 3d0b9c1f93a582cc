#include "lossless.h"

#include <algorithm>
#include <atomic>
#include <cstring>

#include "lossless_panels.h"
#include "os.h"

namespace unstall {

namespace {

LosslessHeader header_of(const uint8_t* panel) {
    LosslessHeader header;
    std::memcpy(&header, panel, sizeof header);
    return header;
}

}  // namespace

size_t pack_lossless(Machine& machine, Span<const uint8_t> source, SourceKind kind, int columns, Span<uint8_t> out,
                     size_t exceptions_at) {
    const Encoding plain = encoding_named("bfloat16"), lossless = encoding_named("lossless");
    const size_t panel_bytes = packed_bytes(lossless, 1, columns), plain_bytes = packed_bytes(plain, 1, columns);
    require(columns <= kMostLosslessColumns, "a lossless matrix has too many columns");
    require(kind == SourceKind::bfloat16 || kind == SourceKind::float16 || kind == SourceKind::float32,
            "lossless cannot be made from such rows");
    const size_t row_bytes = size_t(columns) * (kind == SourceKind::float32 ? 4 : 2);
    require(source.size % row_bytes == 0 && source.size / row_bytes <= size_t(kMaxSize),
            "the source is not whole rows");
    const int rows = int(source.size / row_bytes), panels = divide_up(rows, kLanes);
    require(packed_bytes(lossless, rows, columns) <= exceptions_at && exceptions_at <= out.size &&
                uintptr_t(out.data) % 4 == 0,
            "the packed rows do not fit their buffer");

    // The lists are found in any order, and then copied in their panels'.
    const size_t weights = size_t(round_up(columns, kBlock)) * kLanes;
    const size_t room = std::min((out.size - exceptions_at) / sizeof(Exception), size_t(panels) * weights);
    const size_t threads = size_t(machine.pool.size()), scratch_bytes = plain_bytes + 2 * weights * sizeof(float);
    const os::Memory scratch(threads * scratch_bytes), found((room + 1) * sizeof(Exception));
    std::atomic<size_t> taken{0};
    std::vector<const Exception*> lists(size_t(panels), nullptr);
    machine.pool.run([&](Team& team) {
        uint8_t* staged = scratch.data() + size_t(team.index) * scratch_bytes;
        uint8_t* spare = staged + plain_bytes;
        team.each(panels, [&](int index) {
            uint8_t* panel = out.data + size_t(index) * panel_bytes;
            machine.kernels.encodings[int(plain)].from_floats({source.data + size_t(index) * kLanes * row_bytes, kind,
                                                               std::min(kLanes, rows - index * kLanes), columns,
                                                               nullptr, staged, (float*)spare, 0});
            machine.kernels.compress_panel(staged, columns, panel, (Exception*)spare);
            const size_t count = header_of(panel).exception_count;
            const size_t first = taken.fetch_add(count, std::memory_order_relaxed);
            if (first + count > room) return;
            Exception* list = found.data<Exception>() + first;
            std::memcpy(list, spare, count * sizeof(Exception));
            lists[size_t(index)] = list;
        });
    });

    const size_t end = exceptions_at + taken * sizeof(Exception);
    for (size_t index = 0; end <= out.size && index < lists.size(); ++index) {
        uint8_t* panel = out.data + index * panel_bytes;
        LosslessHeader header = header_of(panel);
        header.exceptions_at = exceptions_at - index * panel_bytes;
        std::memcpy(panel, &header, sizeof header);
        std::memcpy(out.data + exceptions_at, lists[index], header.exception_count * sizeof(Exception));
        exceptions_at += header.exception_count * sizeof(Exception);
    }
    return end;
}

bool is_whole_lossless(Span<const uint8_t> bytes, int rows, int columns) {
    const Encoding lossless = encoding_named("lossless");
    const size_t panel_bytes = packed_bytes(lossless, 1, columns), all = packed_bytes(lossless, rows, columns);
    if (bytes.size < all || columns > kMostLosslessColumns) return false;
    for (size_t start = 0; start < all; start += panel_bytes) {
        const LosslessHeader header = header_of(bytes.data + start);
        const size_t left = bytes.size - start;
        if (header.exceptions_at > left || header.exception_count > (left - header.exceptions_at) / sizeof(Exception))
            return false;
    }
    return true;
}

}  // namespace unstall
