#include "op_reader.h"

#include <algorithm>

#include "lossless.h"

namespace unstall {
namespace {

struct OpReader {
    Program& program;
    const std::vector<WeightDescription>& weights;
    FieldReader fields;
    Op op{};

    const Buffer* buffer(const char* name) { return &program.buffers[fields.index(name, program.buffers.size())]; }

    const Store* store(const char* name, Store::Kind kind) {
        const Store& store = program.stores[fields.index(name, program.stores.size())];
        require(store.kind == kind, "an op's store is of another kind");
        return &store;
    }

    void read_source() {
        op.source = buffer("source");
        require(op.out->outputs == op.source->outputs, "an op's rows differ");
    }

    const float* vector(const std::string& name, int size) {
        const size_t at = fields.index(name, weights.size());
        require(!program.vectors[at].empty() && weights[at].columns == size, "a vector has the wrong size");
        return program.vectors[at].data();
    }
    const float* optional_vector(const std::string& name, int size) {
        return fields.has(name) ? vector(name, size) : nullptr;
    }

    Matrix matrix(const char* name, int columns) {
        const WeightDescription& weight = weights[fields.index(name, weights.size())];
        const Encoding encoding = encoding_named(weight.encoding);
        require(weight.columns == columns, "a matrix has the wrong width");
        require(weight.encoding == "lossless" ? is_whole_lossless(weight.bytes, weight.rows, columns)
                                              : weight.bytes.size == packed_bytes(encoding, weight.rows, columns),
                "a packed matrix has the wrong size");
        require(uintptr_t(weight.bytes.data) % 4 == 0, "a packed matrix is not aligned");
        return {weight.bytes.data, packed_bytes(encoding, 1, columns), weight.rows, columns, encoding,
                shift_of(encoding), nullptr};
    }

    // The order of a matrix's columns, for each of its `count` experts, if it has one.
    void read_order(const std::string& name, Matrix& matrix, int count) {
        if (!fields.has(name + ".order")) return;
        const Span<const uint8_t> bytes = weights[fields.index(name + ".order", weights.size())].bytes;
        const size_t size = size_t(count) * size_t(matrix.columns);
        require(bytes.size == size * sizeof(int32_t) && uintptr_t(bytes.data) % 4 == 0, "an order has the wrong size");
        matrix.order = (const int32_t*)bytes.data;
        const auto is_column = [&](int32_t input) { return input >= 0 && input < matrix.columns; };
        require(std::all_of(matrix.order, matrix.order + size, is_column), "an order has a column that is out of range");
    }

    void read_orders(const char* name, Linear& linear, int count) {
        read_order(name, linear.weight, count);
        if (!linear.gate.bytes) return;
        read_order("gate", linear.gate, count);
        const int32_t *own = linear.weight.order, *gates = linear.gate.order;
        require(!own == !gates, "a gate differs from its weight");
        linear.gate_apart = own && !std::equal(own, own + size_t(count) * size_t(linear.weight.columns), gates);
    }

    NeuronMatrix neuron_matrix(const Buffer& neurons, const Buffer& across) {
        const WeightDescription& weight = weights[fields.index("weight", weights.size())];
        const Encoding encoding = encoding_named(weight.encoding);
        require(weight.rows == neurons.width && weight.columns == across.width && neurons.values != across.values,
                "a sparse op's buffers do not suit it");
        require(program.step_tokens <= kMaxStepRows, "a step has too many tokens for a sparse op");
        require(weight.bytes.size == neuron_bytes(encoding, weight.rows, weight.columns),
                "a packed matrix has the wrong size");
        require(uintptr_t(weight.bytes.data) % 4 == 0, "a packed matrix is not aligned");
        return {weight.bytes.data, neuron_bytes(encoding, 1, weight.columns), weight.rows, weight.columns, encoding};
    }

    Norm norm(const std::string& name, int size) {
        return {fields.choice<NormKind>(name + ".kind", {{"layer", NormKind::layer}, {"rms", NormKind::rms}}),
                fields.real(name + ".epsilon"), vector(name, size), optional_vector(name + ".bias", size)};
    }
    Norm optional_norm(const std::string& name, int size) { return fields.has(name) ? norm(name, size) : Norm{}; }

    Activation activation(const Linear& linear) {
        const Activation chosen = fields.choice<Activation>("activation",
                                                            {{"silu", Activation::silu},
                                                             {"relu", Activation::relu},
                                                             {"gelu", Activation::gelu},
                                                             {"gelu_tanh", Activation::gelu_tanh},
                                                             {"relu2", Activation::relu2},
                                                             {"clamped_swiglu", Activation::clamped_swiglu}},
                                                            Activation::none);
        require(chosen != Activation::clamped_swiglu || linear.gate.bytes, "a clamped SwiGLU needs a gate");
        return chosen;
    }

    void read_embed() {
        op.kind = Op::embed;
        op.table = matrix("table", op.out->width);
        op.index = fields.choice<Op::Index>(
            "index", {{"token", Op::by_token}, {"position", Op::by_position}, {"row", Op::by_row}});
        op.scale = fields.real("scale");
        op.accumulate = fields.flag("accumulate");
        const int needed[] = {program.vocabulary, program.context, program.step_tokens};
        require(op.table.rows >= needed[op.index], "an embedding has too few rows");
        require(!op.out->outputs, "an embedding needs a row for each token");
    }

    void read_angles() {
        op.kind = Op::angles;
        op.frequencies = vector("frequencies", op.out->width / 2);
        op.scale = fields.real("scale");
        require(!op.out->outputs, "angles need a row for each token");
    }

    void read_normalize() {
        op.kind = Op::normalize;
        read_source();
        op.first_column = fields.whole("first_column", 0);
        op.columns = weights[FieldReader(fields).index("norm", weights.size())].columns;  // a copy leaves it unread
        require(op.columns <= op.out->width - op.first_column, "a vector has the wrong size");
        op.norm = norm("norm", op.columns);
        op.accumulate = fields.flag("accumulate");
        op.scalar = optional_vector("scalar", 1);
        require(!op.scalar || op.accumulate, "a scalar needs a norm that adds to its rows");
        require(!op.accumulate || op.columns == op.out->width, "a norm cannot add to a part of a row");
        require(op.out->width == op.source->width, "an op's widths differ");
    }

    void read_modulate() {
        op.kind = Op::modulate;
        read_source();
        op.looked_up = buffer("looked_up"), op.projected = buffer("projected");
        op.first_column = fields.whole("column", 0);
        op.norm = norm("norm", op.out->width);
        op.scale = fields.real("scale");
        require(op.out->width == op.source->width, "an op's widths differ");
        for (const Buffer* term : {op.looked_up, op.projected}) {
            require(term->outputs == op.out->outputs && op.out->width <= term->width - op.first_column,
                    "a layer's embedding is not in its buffer");
        }
    }

    void read_pick() {
        op.kind = Op::pick;
        op.source = buffer("source");
        require(op.out->outputs && !op.source->outputs, "an op's rows differ");
        require(op.out->width == op.source->width, "an op's widths differ");
    }

    void read_linear() {
        op.kind = Op::matmul;
        read_source();
        op.norm = optional_norm("norm", op.source->width);
        Linear& linear = op.linear;
        linear.weight = matrix("weight", op.source->width);
        const int rows = linear.weight.rows;
        op.first_column = fields.whole("first_column", 0);
        require(rows <= op.out->width - op.first_column && op.out->values != op.source->values,
                "a matmul's output does not suit it");
        if (fields.has("gate")) {
            linear.gate = matrix("gate", op.source->width);
            require(linear.gate.rows == rows && linear.gate.encoding == linear.weight.encoding,
                    "a gate differs from its weight");
        }
        read_orders("weight", linear, 1);
        linear.bias = optional_vector("bias", rows);
        linear.gate_bias = optional_vector("gate_bias", rows);
        linear.activation = activation(linear);
        linear.scale = fields.real("scale");
        linear.soft_cap = fields.real_or_zero("soft_cap");
        linear.accumulate = fields.flag("accumulate");
    }

    void read_route() {
        op.kind = Op::route;
        read_source();
        op.linear.weight = matrix("weight", op.source->width);
        op.linear.scale = 1;
        Router& router = op.router;
        const int experts = router.experts = op.linear.weight.rows;
        require(experts <= kMaxExperts, "a router has too many experts");
        op.linear.bias = optional_vector("bias", experts);
        router.choice_bias = optional_vector("choice_bias", experts);
        router.expert_scales = optional_vector("expert_scales", experts);
        router.softmax = fields.choice<bool>("scores", {{"softmax", true}, {"sigmoid", false}});
        router.groups = fields.whole("groups", 1, experts);
        require(experts % router.groups == 0, "a router's experts do not divide among its groups");
        router.chosen_groups = fields.whole("chosen_groups", 1, router.groups);
        router.group_best = fields.whole("group_best", 1, 2);
        router.chosen = fields.whole("chosen", 1, router.chosen_groups * (experts / router.groups));
        router.divides = fields.has("epsilon");
        router.epsilon = fields.real_or_zero("epsilon");
        router.scale = fields.real("scale");
        require(op.out->width == 2 * router.chosen, "a router's output does not suit it");
    }

    // The first of `count` experts, each of which starts a panel.
    Matrix first_expert(const char* name, int count, int rows, int columns) {
        Matrix stack = matrix(name, columns);
        require(divide_up(stack.rows, kLanes) == int64_t(count) * divide_up(rows, kLanes),
                "a matrix does not have the rows of its experts");
        stack.rows = rows;
        return stack;
    }

    void read_experts() {
        op.kind = Op::mix;
        read_source();
        Experts& experts = op.experts;
        const int total = fields.whole("total", 1, kMaxExperts), count = experts.count = fields.whole("count", 1, total);
        experts.first = fields.whole("first_expert", 0, total - count);
        op.routes = buffer("routes");
        experts.chosen = op.routes->width / 2;
        require(experts.chosen >= 1 && experts.chosen <= total && op.routes->outputs == op.out->outputs &&
                    op.out->values != op.routes->values && op.out->values != op.source->values,
                "the experts' buffers do not suit them");
        const int width = fields.whole("width", 1);
        Linear &up = experts.up, &down = experts.down;
        up.weight = first_expert("up", count, width, op.source->width);
        down.weight = first_expert("down", count, op.out->width, width);
        if (fields.has("gate")) {
            up.gate = first_expert("gate", count, width, op.source->width);
            require(up.gate.encoding == up.weight.encoding, "a gate differs from its weight");
        }
        read_orders("up", up, count);
        read_order("down", down.weight, count);
        up.bias = optional_vector("up_bias", count * width);
        up.gate_bias = optional_vector("gate_bias", count * width);
        down.bias = optional_vector("down_bias", count * op.out->width);
        up.activation = activation(up);
        up.scale = down.scale = 1;
        op.scale = fields.real("scale");
        op.accumulate = fields.flag("accumulate");
    }

    void read_sparse_up() {
        op.kind = Op::sparse_up;
        read_source();
        op.norm = optional_norm("norm", op.source->width);
        op.sparse.weight = neuron_matrix(*op.out, *op.source);
        op.sparse.bias = optional_vector("bias", op.out->width);
        op.sparse.thresholded = fields.has("threshold");
        op.sparse.threshold = fields.real_or_zero("threshold");
        op.sparse.relu = fields.flag("relu");
        op.selector = buffer("selector");
        require(op.selector->values != op.out->values && op.selector->width == op.out->width &&
                    op.selector->outputs == op.out->outputs,
                "a selector does not suit its op");
    }

    void read_sparse_down() {
        op.kind = Op::sparse_down;
        read_source();
        op.sparse.weight = neuron_matrix(*op.source, *op.out);
        op.sparse.bias = optional_vector("bias", op.out->width);
        op.sparse.accumulate = fields.flag("accumulate");
    }

    void read_query_scale() {
        op.attention.scale = fields.real("scale");
        if (fields.has("growth_rate")) {
            op.attention.growth_rate = fields.real("growth_rate");
            op.attention.growth_period = fields.whole("growth_period", 1);
        }
    }

    void read_attend() {
        op.kind = Op::attend;
        read_source();
        Attention& attention = op.attention;
        const int heads = attention.heads = fields.whole("heads", 1, 4096);
        const int kv_heads = attention.kv_heads = fields.whole("kv_heads", 1, heads);
        const int size = attention.head_size = fields.whole("head_size", 1, kMaxHeadSize);
        require(heads % kv_heads == 0, "the query heads do not divide among the KV heads");
        attention.gate =
            fields.choice<GateKind>("gate", {{"element", GateKind::element}, {"head", GateKind::head}}, GateKind::none);
        const int gates = attention.gate == GateKind::none ? 0 : heads * (attention.gate == GateKind::head ? 1 : size);
        const int kv_parts = attention.kv_parts = fields.whole("kv_parts", 0, 2);
        attention.value_epsilon = fields.real_or_zero("value_epsilon");
        require(!op.out->outputs || !kv_parts, "attention must store every token");
        require(op.source->width == (heads + kv_parts * kv_heads) * size + gates && op.out->width == heads * size,
                "attention's buffers do not suit it");
        if (fields.has("rotation")) {
            op.rotation = buffer("rotation");
            require(op.rotation->width <= size && !op.rotation->outputs, "a rotation is wider than its head");
            attention.frequencies = op.rotation->width / 2;
        }
        attention.window = fields.has("window") ? fields.whole("window", 0) : 0;
        attention.soft_cap = fields.real_or_zero("soft_cap");
        attention.clip = fields.real_or_zero("clip");
        read_query_scale();
        attention.slopes = optional_vector("slopes", heads);
        attention.sinks = optional_vector("sinks", heads);
        attention.query_norm = optional_norm("query_norm", size);
        attention.key_norm = optional_norm("key_norm", size);
        op.store = store("store", Store::key_values);
        require(op.store->kv_heads == kv_heads && op.store->head_size == size, "attention's store does not suit it");
        const int kept = program.pools[op.store->pool].window;
        require(!kept || (attention.window && attention.window <= kept), "attention sees further than its store keeps");
        attention.cache_offset = op.store->offset;
        attention.head_bytes = op.store->head_bytes;
    }

    void read_linear_by_head() {
        op.kind = Op::by_head;
        read_source();
        op.heads = fields.whole("heads", 1, 4096);
        const int columns = weights[FieldReader(fields).index("weight", weights.size())].columns;  // leaves it unread
        op.linear.weight = matrix("weight", columns);
        op.linear.scale = 1;
        require(op.out->width == op.linear.weight.rows && op.out->width % op.heads == 0 &&
                    op.source->width % op.heads == 0 && columns <= op.source->width / op.heads &&
                    op.out->values != op.source->values,
                "the buffers of a matmul by head do not suit it");
    }

    void read_attend_latent() {
        op.kind = Op::attend;
        read_source();
        op.queries = buffer("queries"), op.latents = buffer("latents"), op.rotation = buffer("rotation");
        op.store = store("store", Store::latents);
        Attention& attention = op.attention;
        const int heads = attention.heads = fields.whole("heads", 1, 4096), rotated = op.rotation->width;
        const int rank = attention.head_size = fields.whole("rank", 1, kMaxHeadSize);
        attention.kv_heads = attention.kv_parts = 1;
        attention.frequencies = rotated / 2;
        attention.query_size = fields.whole("query_size", rotated, kMaxSize / heads);
        attention.neighbours = fields.flag("neighbours");
        read_query_scale();
        attention.key_norm = norm("norm", rank);
        require(op.source->width == heads * rank && op.out->width == heads * rank && rotated % 2 == 0 &&
                    op.queries->width == heads * attention.query_size && op.latents->width == rank + rotated,
                "latent attention's buffers do not suit it");
        for (const Buffer* each : {op.out, op.queries, op.latents, op.rotation})
            require(!each->outputs, "attention must store every token");
        require(op.store->head_size == rank + rotated && op.store->pool == 0, "attention's store does not suit it");
        attention.cache_offset = op.store->offset;
        attention.coded_latents = op.store->type == CacheType::int8;
    }

    void read_convolve() {
        op.kind = Op::convolve;
        read_source();
        op.store = store("store", Store::recent_inputs);
        Convolution& convolution = op.convolution;
        const int channels = convolution.channels = op.out->width;
        require(op.store->shape[1] == channels, "a convolution's store does not suit it");
        convolution.taps = op.store->shape[0] + 1;
        convolution.weights = vector("taps", convolution.taps * channels);
        convolution.bias = optional_vector("bias", channels);
        convolution.silu = fields.choice<bool>("activation", {{"silu", true}}, false);
        convolution.gated = fields.flag("gated");
        require(!convolution.silu || !convolution.gated, "a gated convolution has no activation");
        convolution.source_column = fields.whole("source_column", 0);
        require(convolution.source_column + (convolution.gated ? 3 : 1) * channels <= op.source->width &&
                    op.out->values != op.source->values && !op.out->outputs,
                "a convolution's buffers do not suit it");
        require(int64_t(divide_up(channels, kLanes)) * program.step_draws <= Team::kMaxTasks,
                "a convolution has too many channels");
    }

    void read_recur() {
        op.kind = Op::recur;
        read_source();
        op.projection = buffer("projection");
        op.store = store("store", Store::head_states);
        Recurrence& rule = op.recurrence;
        rule.delta = fields.choice<bool>("rule", {{"DeltaNet", true}, {"Mamba2", false}});
        const int heads = rule.value_heads = op.store->shape[0];
        rule.key_size = op.store->shape[1];
        rule.value_size = op.store->shape[2];
        rule.key_heads = fields.whole("key_heads", 1, heads);
        require(heads % rule.key_heads == 0, "a recurrence's value heads do not divide among its key heads");
        const int keys = rule.key_heads * rule.key_size, values = heads * rule.value_size;
        const auto column = [&](const char* part, int width, const Buffer* in) {
            const int first = fields.whole(part, 0);
            require(first + width <= in->width, "a recurrence's inputs are too narrow");
            return first;
        };
        rule.q = column("q", keys, op.source);
        rule.k = column("k", keys, op.source);
        rule.v = column("v", values, op.source);
        rule.z = column("z", values, op.projection);
        rule.a = column("a", heads, op.projection);
        if (rule.delta) {
            rule.b = column("b", heads, op.projection);
            rule.tiled = fields.flag("tiled");
            rule.norm_width = rule.value_size;
        } else {
            rule.skip = vector("skip", heads);
            const int groups = fields.whole("norm_groups", 1, values);
            require(values % groups == 0, "a recurrence's values do not divide among its norm's groups");
            rule.norm_width = values / groups;
        }
        rule.decay_rates = vector("decay_rates", heads);
        rule.step_bias = vector("step_bias", heads);
        const Norm gated = norm("norm", rule.delta ? rule.value_size : values);
        require(gated.kind == NormKind::rms && !gated.bias, "a recurrence's norm is not a plain RMS norm");
        rule.norm_weight = gated.weight;
        rule.epsilon = gated.epsilon;
        require(op.out->width == values && !op.out->outputs && !op.projection->outputs &&
                    op.out->values != op.source->values && op.out->values != op.projection->values,
                "a recurrence's buffers do not suit it");
        require(int64_t(heads) * divide_up(rule.value_size, kLanes) * program.step_draws <= Team::kMaxTasks,
                "a recurrence has too many values");
    }

    // By the names of the classes in ir/ops.py.
    Op read(const std::string& name) {
        op.out = buffer("out");
        if (name == "Embed") read_embed();
        else if (name == "Angles") read_angles();
        else if (name == "Normalize") read_normalize();
        else if (name == "Modulate") read_modulate();
        else if (name == "Pick") read_pick();
        else if (name == "Linear") read_linear();
        else if (name == "Route") read_route();
        else if (name == "Experts") read_experts();
        else if (name == "SparseUp") read_sparse_up();
        else if (name == "SparseDown") read_sparse_down();
        else if (name == "Attend") read_attend();
        else if (name == "LinearByHead") read_linear_by_head();
        else if (name == "AttendLatent") read_attend_latent();
        else if (name == "Convolve") read_convolve();
        else if (name == "Recur") read_recur();
        else throw std::invalid_argument("there is no op " + name);
        fields.finish();
        return op;
    }
};

}  // namespace

Op read_op(Program& program, const std::vector<WeightDescription>& weights, const std::string& name,
           const Fields& fields) {
    return OpReader{program, weights, FieldReader(name, fields)}.read(name);
}

}  // namespace unstall
