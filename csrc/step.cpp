#include "step.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace unstall {
namespace {

template <class To, class From>
void copy(Span<const From> from, std::vector<To>& to) {
    require(from.size * sizeof(From) % sizeof(To) == 0, "an array is cut short");
    to.resize(from.size * sizeof(From) / sizeof(To));
    if (from.size) std::memcpy(to.data(), from.data, from.size * sizeof(From));
}

bool all_below(const int32_t* values, size_t count, int limit) {
    return std::all_of(values, values + count, [=](int32_t value) { return value >= 0 && value < limit; });
}

bool absent_or_within(int32_t at, int64_t count, size_t size) {
    return at == -1 || (at >= 0 && count >= 0 && at + count <= int64_t(size));
}

void check_draw(const Draw& draw, const Step& step, size_t results, int vocabulary) {
    require(draw.row >= 0 && size_t(draw.row) < step.tokens.size(), "a draw's row is not in the step");
    require(draw.sequence == step.sequence_of[size_t(draw.row)], "a draw's row is not in its sequence");
    require(draw.temperature >= 0 && draw.top_k >= 0 && draw.top_p >= 0 && draw.min_p >= 0 && draw.typical_p >= 0 &&
                draw.repetition_penalty >= 0 && !std::isnan(draw.frequency_penalty) &&
                !std::isnan(draw.presence_penalty),
            "a draw's sampling settings are out of range");
    require(absent_or_within(draw.bias_at, 2 * int64_t(draw.bias_count), step.operands.size()),
            "a draw's bias is cut short");
    require(draw.bias_at < 0 || all_below(step.operands.data() + draw.bias_at, size_t(draw.bias_count), vocabulary),
            "a biased token is outside the vocabulary");
    require(absent_or_within(draw.mask_at, divide_up(vocabulary, 32), step.operands.size()),
            "a draw's mask is cut short");
    require(draw.top_count >= 0 && draw.top_count <= vocabulary, "the number of log-probabilities is out of range");
    require(absent_or_within(draw.logprobs_at, 1 + 2 * int64_t(draw.top_count), results) &&
                absent_or_within(draw.logits_at, vocabulary, results) &&
                absent_or_within(draw.scores_at, vocabulary, results),
            "a draw's results do not fit");
}

void check_pages(const Step& step, const Program& program) {
    for (const PageCopy& copy : step.copies) {
        require(copy.pool >= 0 && size_t(copy.pool) < program.pools.size(), "a copy is in no pool");
        const int32_t pages[] = {copy.source, copy.target};
        require(all_below(pages, 2, program.pools[size_t(copy.pool)].pages), "a copied page is outside the cache");
    }
    for (size_t index = 0; index < program.pools.size(); ++index) {
        const PagePool& pool = program.pools[index];
        for (int sequence = 0; sequence < step.sequences(); ++sequence) {
            const int position = step.positions[size_t(step.starts[size_t(sequence)])];
            const int first = pool.window ? std::max(0, position + 1 - pool.window) / kPageSize : 0;
            const int last = (position + step.length(sequence) - 1) / kPageSize;
            require(all_below(step.pages(index, sequence) + first, size_t(last + 1 - first), pool.pages),
                    "a page that it reads is missing, or outside the cache");
        }
    }
}

void check_slots(const Step& step, const Program& program) {
    require(step.reads.size() == size_t(step.sequences()) && step.writes.size() == step.tokens.size(),
            "it needs a slot to read for each sequence, and one to write for each token");
    const auto is_valid = [&](int32_t slot) { return slot >= -1 && slot < program.slots; };
    require(std::all_of(step.reads.begin(), step.reads.end(), is_valid) &&
                std::all_of(step.writes.begin(), step.writes.end(), is_valid),
            "a slot is outside the stores");
    for (auto write = step.writes.begin(); write != step.writes.end(); ++write) {
        if (*write < 0) continue;
        require(std::find(step.writes.begin(), write, *write) == write, "it writes a slot twice");
        require(std::count(step.reads.begin(), step.reads.end(), *write) == 0, "it writes a slot that it reads");
    }
}

}  // namespace

void Step::read(const StepArrays& arrays, const Program& program) {
    require(arrays.tokens.size >= 1 && arrays.tokens.size <= size_t(program.step_tokens), "it has no tokens, or too many");
    require(arrays.starts.size >= 2 && arrays.starts.size <= size_t(program.step_draws) + 1,
            "it has no sequences, or too many");
    require(arrays.draws.size <= size_t(program.step_draws) * sizeof(Draw), "it has too many draws");
    copy(arrays.tokens, tokens), copy(arrays.positions, positions), copy(arrays.starts, starts);
    copy(arrays.page_tables, page_tables), copy(arrays.copies, copies);
    copy(arrays.reads, reads), copy(arrays.writes, writes);
    copy(arrays.draws, draws), copy(arrays.operands, operands);
    results = arrays.results.data;

    require(all_below(tokens.data(), tokens.size(), program.vocabulary), "a token is outside the vocabulary");
    require(positions.size() == tokens.size(), "it needs one position for each token");
    require(all_below(positions.data(), positions.size(), program.context), "a position is outside the context");
    const size_t tables = program.pools.size() * size_t(sequences());
    require(page_tables.size() % tables == 0, "it needs one page table for each sequence in each pool");
    require(starts.front() == 0 && starts.back() == int(tokens.size()) &&
                std::adjacent_find(starts.begin(), starts.end(), std::greater_equal<>()) == starts.end(),
            "its starts must rise from 0 to the number of tokens");
    table_width = page_tables.size() / tables;
    sequence_of.clear();
    for (int sequence = 0; sequence < sequences(); ++sequence) {
        const int32_t* position = positions.data() + starts[size_t(sequence)];
        for (int i = 0; i < length(sequence); ++i) {
            require(position[i] == position[0] + i, "a sequence's positions must be consecutive");
            require(size_t(position[i] / kPageSize) < table_width, "a page table is too short");
            sequence_of.push_back(sequence);
        }
    }
    check_pages(*this, program);
    if (program.slot_bytes) check_slots(*this, program);
    for (const Draw& draw : draws) check_draw(draw, *this, arrays.results.size, program.vocabulary);
}

}  // namespace unstall
