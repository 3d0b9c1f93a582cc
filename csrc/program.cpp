#include "program.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstring>

namespace unstall {
namespace {

int whole(const Fields& fields, const std::string& name, int low, int high = kMaxSize) {
    const auto found = fields.find(name);
    const double value = found == fields.end() ? 0 : found->second;
    if (!(value >= low && value <= high)) {
        throw std::invalid_argument(name + " must be from " + std::to_string(low) + " to " + std::to_string(high));
    }
    return int(value);
}

float real(const Fields& fields, const std::string& name) {
    const auto found = fields.find(name);
    if (found == fields.end()) return 0;
    if (!(std::abs(found->second) <= double(FLT_MAX))) throw std::invalid_argument(name + " must be finite");
    return float(found->second);
}

// Reads one op, and checks that its operands' sizes agree.
struct OpReader {
    Program& program;
    const std::vector<WeightDescription>& weights;
    const Fields& fields;

    bool has(const std::string& name) const { return fields.count(name) != 0; }
    size_t index(const std::string& name, size_t count) const {
        if (!has(name)) throw std::invalid_argument("an op lacks its " + name);
        return size_t(whole(fields, name, 0, int(count) - 1));
    }
    const Buffer* buffer(const char* name) const { return &program.buffers[index(name, program.buffers.size())]; }

    const float* vector(const std::string& name, int size) const {
        const size_t at = index(name, weights.size());
        require(!program.vectors[at].empty() && weights[at].columns == size, "a vector has the wrong size");
        return program.vectors[at].data();
    }
    const float* optional_vector(const std::string& name, int size) const {
        return has(name) ? vector(name, size) : nullptr;
    }

    Matrix matrix(const char* name, int columns) const {
        const WeightDescription& weight = weights[index(name, weights.size())];
        const Encoding encoding = encoding_named(weight.encoding);
        require(weight.columns == columns, "a matrix has the wrong width");
        require(weight.bytes.size == packed_bytes(encoding, weight.rows, columns),
                "a packed matrix has the wrong size");
        require(uintptr_t(weight.bytes.data) % 4 == 0, "a packed matrix is not aligned");
        return {weight.bytes.data, packed_bytes(encoding, 1, columns), weight.rows, columns, encoding};
    }

    Norm norm(const std::string& name, int size) const {
        if (!has(name)) return {};
        return {whole(fields, name + ".centred", 0, 1) ? NormKind::layer : NormKind::rms,
                real(fields, name + ".epsilon"), vector(name, size), optional_vector(name + ".bias", size)};
    }

    void read_embed(Op& op) const {
        op.linear.weight = matrix("weight", op.out->width);
        op.by_position = whole(fields, "by_position", 0, 1);
        require(op.linear.weight.rows >= (op.by_position ? program.context : program.vocabulary),
                "an embedding has too few rows");
        require(!op.out->outputs, "an embedding needs a row for each token");
    }

    void read_matmul(Op& op) const {
        Linear& linear = op.linear;
        linear.weight = matrix("weight", op.source->width);
        const int rows = linear.weight.rows;
        op.first_column = whole(fields, "first_column", 0);
        require(rows <= op.out->width - op.first_column && op.out->values != op.source->values,
                "a product's output does not suit it");
        if (has("gate")) {
            linear.gate = matrix("gate", op.source->width);
            require(linear.gate.rows == rows && linear.gate.encoding == linear.weight.encoding,
                    "a gate differs from its weight");
        }
        linear.bias = optional_vector("bias", rows);
        linear.gate_bias = optional_vector("gate_bias", rows);
        linear.activation = Activation(whole(fields, "activation", 0, int(Activation::gelu_tanh)));
        linear.soft_cap = real(fields, "soft_cap");
    }

    void read_sparse(Op& op, const Buffer& neurons, const Buffer& across) const {
        const WeightDescription& weight = weights[index("weight", weights.size())];
        const Encoding encoding = encoding_named(weight.encoding);
        require(weight.rows == neurons.width && weight.columns == across.width && op.out->values != op.source->values,
                "a sparse op's buffers do not suit it");
        require(weight.bytes.size == neuron_bytes(encoding, weight.rows, weight.columns),
                "a packed matrix has the wrong size");
        require(uintptr_t(weight.bytes.data) % 4 == 0, "a packed matrix is not aligned");
        op.sparse = {
            {weight.bytes.data, neuron_bytes(encoding, 1, weight.columns), weight.rows, weight.columns, encoding},
            optional_vector("bias", op.out->width),
            real(fields, "threshold"),
            has("threshold"),
            whole(fields, "relu", 0, 1) != 0,
            op.linear.accumulate};
        if (op.kind == Op::sparse_down) return;
        op.selector = buffer("selector");
        require(op.selector->values != op.out->values && op.selector->width == op.out->width &&
                    op.selector->outputs == op.out->outputs,
                "a selector does not suit its op");
    }

    void read_attend(Op& op) const {
        Attention& attention = op.attention;
        const int heads = attention.heads = whole(fields, "heads", 1, 4096);
        const int kv_heads = attention.kv_heads = whole(fields, "kv_heads", 1, heads);
        const int size = attention.head_size = whole(fields, "head_size", 1, kMaxHeadSize);
        require(heads % kv_heads == 0, "the query heads do not divide among the KV heads");
        require(op.source->width == (heads + 2 * kv_heads) * size && op.out->width == heads * size && !op.out->outputs,
                "attention's buffers do not suit it");
        if (has("rotation")) {
            op.rotation = buffer("rotation");
            require(op.rotation->width <= size && !op.rotation->outputs, "a rotation is wider than its head");
            attention.frequencies = op.rotation->width / 2;
        }
        attention.window = whole(fields, "window", 0);
        attention.soft_cap = real(fields, "soft_cap");
        attention.clip = real(fields, "clip");
        attention.scale = op.scale;
        attention.slopes = optional_vector("slopes", heads);
        attention.query_norm = norm("query_norm", size);
        attention.key_norm = norm("key_norm", size);
        attention.cache_offset = program.page_bytes;
        attention.head_bytes = size_t(kPageSize * (size + round_up(size, kLanes))) * (program.wide_cache ? 4 : 2);
        program.page_bytes += size_t(kv_heads) * attention.head_bytes;
    }

    Op read(const std::string& kind) const {
        Op op{};
        op.out = buffer("out");
        op.scale = real(fields, "scale");
        op.linear.accumulate = whole(fields, "accumulate", 0, 1);
        if (kind == "embed") {
            op.kind = Op::embed;
            read_embed(op);
            return op;
        }
        if (kind == "angles") {
            op.kind = Op::angles;
            op.frequencies = vector("frequencies", op.out->width / 2);
            require(!op.out->outputs, "angles need a row for each token");
            return op;
        }
        op.source = buffer("source");
        op.norm = norm("norm", op.source->width);
        require(kind == "pick" ? op.out->outputs && !op.source->outputs : op.out->outputs == op.source->outputs,
                "an op's rows differ");
        if (kind == "linear") op.kind = Op::matmul, read_matmul(op);
        else if (kind == "sparseup") op.kind = Op::sparse_up, read_sparse(op, *op.out, *op.source);
        else if (kind == "sparsedown") op.kind = Op::sparse_down, read_sparse(op, *op.source, *op.out);
        else if (kind == "attend") op.kind = Op::attend, read_attend(op);
        else if (kind == "normalize" || kind == "pick") op.kind = kind == "pick" ? Op::pick : Op::normalize;
        else throw std::invalid_argument("there is no op " + kind);
        require((op.kind != Op::normalize && op.kind != Op::pick) || op.out->width == op.source->width,
                "an op's widths differ");
        return op;
    }
};

// A buffer may name an earlier one whose memory it shares, which is then as large as the largest of them needs.
void allocate_buffers(Program& program, const std::vector<Fields>& described) {
    std::vector<size_t> owners, bytes(described.size());
    for (const Fields& fields : described) {
        const int index = int(owners.size()), width = whole(fields, "width", 1, kMaxSize / 4);
        const bool outputs = whole(fields, "outputs", 0, 1);
        // Room to read a block from any column, and an odd number of lines, so that rows spread over the cache's sets.
        const size_t stride = size_t(round_up(width, kBlock) + kBlock + kLanes);
        const size_t owner = owners.emplace_back(fields.count("memory") ? whole(fields, "memory", 0, index) : index);
        bytes[owner] =
            std::max(bytes[owner], size_t(outputs ? program.step_draws : program.step_tokens) * stride * sizeof(float));
        program.buffers.push_back({nullptr, width, stride, outputs});
    }
    for (const size_t size : bytes) program.memories.push_back(size ? os::Memory(size) : os::Memory());
    for (size_t i = 0; i < owners.size(); ++i) program.buffers[i].values = program.memories[owners[i]].data<float>();
}

}  // namespace

Program::Program(const Description& description)
    : vocabulary(whole(description.limits, "vocabulary", 1)),
      context(whole(description.limits, "context", 1)),
      pages(whole(description.limits, "pages", 1)),
      step_tokens(whole(description.limits, "step_tokens", 1, kMaxStepRows)),
      step_draws(whole(description.limits, "step_draws", 1, kMaxStepRows)),
      wide_cache(whole(description.limits, "wide_cache", 0, 1)) {
    allocate_buffers(*this, description.buffers);
    for (const WeightDescription& weight : description.weights) {
        std::vector<float>& values = vectors.emplace_back();
        if (weight.encoding != "vector") continue;
        require(weight.columns >= 1 && weight.columns <= kMaxSize &&
                    weight.bytes.size == size_t(weight.columns) * sizeof(float),
                "a vector's bytes do not match its size");
        values.resize(size_t(round_up(weight.columns, kBlock)));
        std::memcpy(values.data(), weight.bytes.data, weight.bytes.size);
    }
    require(!description.ops.empty() && description.ops.size() < size_t(Team::kMaxPhases / 4),
            "a program has too many ops, or none");
    for (const auto& [kind, fields] : description.ops)
        ops.push_back(OpReader{*this, description.weights, fields}.read(kind));
    if (description.limits.count("logits")) {
        logits = &buffers[size_t(whole(description.limits, "logits", 0, int(buffers.size()) - 1))];
        require(logits->outputs && logits->width == vocabulary, "the logits' buffer has the wrong shape");
    }
    // An odd number of 4 KiB, or a head's keys in all pages would compete for the same few sets of the cache.
    page_bytes = (divide_up<size_t>(page_bytes, 4096) | 1) * 4096;
    require(page_bytes <= SIZE_MAX / 2 / size_t(pages), "the KV cache is too large");
}

}  // namespace unstall
