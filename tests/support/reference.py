"""Every op and the sampler in plain NumPy, and a back end made of them: what the kernels are tested against."""

import math
from functools import partial

import numpy as np

from unstall.ir.encodings import FLOAT32, Precision
from unstall.ir.ops import (
    Attend,
    AttendLatent,
    Convolve,
    Embed,
    Experts,
    Linear,
    LinearByHead,
    Modulate,
    Normalize,
    Pick,
    Recur,
    Route,
    SparseDown,
    SparseUp,
    stores_of,
)
from unstall.ir.program import stream_of
from unstall.ir.sampling import NO_TOKEN
from unstall.ir.spec import Alibi, DeltaNet, Rotary
from unstall.ir.step import NO_SLOT, Drawn, Limits, Logprobs
from unstall.ir.stores import KeyValues, Latents, SlotStore
from unstall.passes.lower import lower
from unstall.placement.report import Placement

ACTIVATIONS = {
    None: lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "relu2": lambda x: np.maximum(x, 0) ** 2,
    "silu": lambda x: x * 0.5 * (1 + np.tanh(x / 2)),
    "gelu": lambda x: x * 0.5 * (1 + np.vectorize(math.erf, otypes=[float])(x / math.sqrt(2))),
    "gelu_tanh": lambda x: x * 0.5 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
}


def sigmoid(x):
    return 0.5 * (1 + np.tanh(x / 2))


def gated(activation, gate, up):
    if activation != "clamped_swiglu":
        return ACTIVATIONS[activation](gate) * up
    gate = np.minimum(gate, 7)
    return gate * sigmoid(1.702 * gate) * (up.clip(-7, 7) + 1)


def soft_cap(x, cap):
    return x if cap is None else cap * np.tanh(x / cap)


def log_softmax(x):
    shifted = x - x.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def normalize(x, weighted, values):
    if weighted is None:
        return x
    if weighted.norm.kind == "layer":
        x = x - x.mean(-1, keepdims=True)
    x = x / np.sqrt((x * x).mean(-1, keepdims=True) + weighted.norm.epsilon) * values[weighted.weight.name]
    return x + values[weighted.bias.name] if weighted.bias else x


def linear(x, op, values):
    x = normalize(x, op.norm, values)

    def product(weight, bias):
        return x @ values[weight.name].T + (values[bias.name] if bias else 0)

    y = product(op.weight, op.bias)
    y = gated(op.activation, product(op.gate, op.gate_bias), y) if op.gate else ACTIVATIONS[op.activation](y)
    return soft_cap(op.scale * y, op.soft_cap)


def linear_by_head(x, op, values):
    heads = x.reshape(len(x), op.heads, -1)[..., : op.weight.columns]
    weight = values[op.weight.name].reshape(op.heads, -1, op.weight.columns)
    return np.einsum("thc,hoc->tho", heads, weight).reshape(len(x), -1)


def sparse_up(x, selector, op, values):
    y = normalize(x, op.norm, values) @ values[op.weight.name].T + (values[op.bias.name] if op.bias else 0)
    y = np.maximum(y, 0) if op.relu else y
    return selector * y if op.threshold is None else np.where(selector >= op.threshold, y, 0)


def sparse_down(x, op, values):
    return x @ values[op.weight.name] + (values[op.bias.name] if op.bias else 0)


def route(x, op, values):
    def best(ranks, count):
        return np.argsort(-ranks, axis=-1, kind="stable")[:, :count]

    router = op.router
    logits = x @ values[op.weight.name].T + (values[op.bias.name] if op.bias else 0)
    scores = np.exp(log_softmax(logits)) if router.scores == "softmax" else sigmoid(logits)
    ranks = scores + (values[op.choice_bias.name] if op.choice_bias else 0)
    groups = ranks.reshape(len(x), router.groups, -1)
    competes = np.zeros(groups.shape[:2], bool)
    np.put_along_axis(competes, best(np.sort(groups)[..., -router.group_best :].sum(-1), router.chosen_groups), True, 1)
    chosen = best(np.where(competes[..., None], groups, -np.inf).reshape(ranks.shape), router.chosen)
    weights = np.take_along_axis(scores, chosen, 1)
    if router.epsilon is not None:
        weights = weights / (weights.sum(-1, keepdims=True) + router.epsilon)
    weights = weights * router.scale * (values[op.expert_scales.name][chosen] if op.expert_scales else 1)
    return np.hstack([chosen, weights])


def experts(x, routes, op, values):
    def product(inputs, expert, matrix, bias):
        rows = slice(expert * matrix.expert_rows, (expert + 1) * matrix.expert_rows)
        return inputs @ values[matrix.name][rows].T + (values[bias.name][rows] if bias else 0)

    total = np.zeros((len(x), op.out.width))
    for expert in range(op.up.count):
        tokens, choices = np.nonzero(routes[:, : op.chosen] == op.first_expert + expert)
        y = product(x[tokens], expert, op.up, op.up_bias)
        if op.gate:
            y = gated(op.activation, product(x[tokens], expert, op.gate, op.gate_bias), y)
        else:
            y = ACTIVATIONS[op.activation](y)
        total[tokens] += routes[tokens, op.chosen + choices][:, None] * product(y, expert, op.down, op.down_bias)
    return op.scale * total


def rotate(heads, positions, rotary):
    n = len(rotary.frequencies)
    angles = (positions[:, None, None].astype(np.float32) * np.float32(rotary.frequencies)).astype(float)
    cos, sin = np.cos(angles) * rotary.scale, np.sin(angles) * rotary.scale
    first, second = heads[..., :n], heads[..., n : 2 * n]
    return np.concatenate([first * cos - second * sin, second * cos + first * sin, heads[..., 2 * n :]], -1)


def split_heads(qkv, positions, op, values):
    """Queries, keys and values, each (tokens, heads, head size), ready to store and attend."""
    spec = op.attention
    heads = qkv[:, : spec.query_width + spec.kv_parts * spec.kv_width].reshape(len(qkv), -1, spec.head_size)
    if spec.clip is not None:
        heads = heads.clip(-spec.clip, spec.clip)
    q, k, v = np.split(heads, [spec.heads, spec.heads + spec.kv_heads], axis=1)
    v = k if spec.keys_are_values else v
    if spec.value_epsilon is not None:
        v = v / np.sqrt((v * v).mean(-1, keepdims=True) + spec.value_epsilon)
    q, k = normalize(q, op.query_norm, values), normalize(k, op.key_norm, values)
    if isinstance(spec.position, Rotary):
        q, k = rotate(q, positions, spec.position), rotate(k, positions, spec.position)
    return grown(q, positions, spec.query_growth), k, v


def split_latents(absorbed, queries, latents, positions, op, values):
    """Queries as (tokens, heads, stored size), and the rows to store as (tokens, 1, stored size)."""
    spec = op.attention

    def rotated_end(heads):
        end = heads[..., -spec.rotated_size :]
        return rotate(np.dstack([end[..., ::2], end[..., 1::2]]) if spec.neighbours else end, positions, spec.position)

    q = np.dstack(
        [absorbed.reshape(-1, spec.heads, spec.rank), rotated_end(queries.reshape(len(queries), spec.heads, -1))]
    )
    stored = np.dstack([normalize(latents[:, None, : spec.rank], op.norm, values), rotated_end(latents[:, None])])
    return grown(q, positions, spec.query_growth), stored


def hadamard(size):
    """With a block on its diagonal for each power of two in the size."""
    matrix, start = np.zeros((size, size)), 0
    while start < size:
        block = np.ones((1, 1))
        while start + 2 * len(block) <= size:
            block = np.kron(block, [[1, 1], [1, -1]]) / math.sqrt(2)
        matrix[start : start + len(block), start : start + len(block)] = block
        start += len(block)
    return matrix


def in_eight_bits(heads, spread=False):
    """The values that an 8-bit KV cache stands for."""
    rotation = hadamard(heads.shape[-1]) if spread else np.eye(heads.shape[-1])
    heads = heads @ rotation
    scales = (np.abs(heads).max(-1, keepdims=True) * 1.001 / 127 + 2**-24).astype(np.float16)
    return (np.round(heads / scales) * scales) @ rotation.T


def grown(q, positions, growth):
    return q * (1 + growth.rate * np.log1p(positions // growth.period))[:, None, None] if growth else q


def gate_heads(attended, qkv, spec):
    if not spec.gate:
        return attended
    gates = qkv[:, -spec.parts["g"] :].repeat(spec.head_size if spec.gate == "head" else 1, axis=1)
    return attended / (1 + np.exp(-gates))


def attend(q, positions, keys, values, spec, sinks=None):
    """One sequence's queries over all its keys and values from position 0."""
    keys, values = (x.repeat(spec.heads // spec.kv_heads, axis=1) for x in (keys, values))
    scores = soft_cap(np.einsum("qhd,khd->hqk", q, keys) * spec.scale, spec.soft_cap)
    distance = positions[:, None] - np.arange(len(keys))
    if isinstance(spec.position, Alibi):
        scores = scores - np.array(spec.position.slopes)[:, None, None] * distance
    scores = np.where((distance >= 0) & (distance < (spec.window or math.inf)), scores, -np.inf)
    if sinks is not None:
        scores = np.concatenate([scores, np.broadcast_to(sinks[:, None, None], (spec.heads, len(q), 1))], -1)
    return np.einsum("hqk,khd->qhd", np.exp(log_softmax(scores))[..., : len(keys)], values).reshape(len(q), -1)


def convolve(row, recent, op, values):
    """One token's result, and the state after it."""
    channels = op.out.width
    b, c, x = np.split(row, 3) if op.gated else (1, 1, row[op.source_column : op.source_column + channels])
    inputs = np.vstack([recent, b * x])
    y = (inputs * values[op.taps.name].reshape(-1, channels)).sum(0) + (values[op.bias.name] if op.bias else 0)
    return c * ACTIVATIONS[op.activation](y), inputs[1:]


def recur(convolved, projection, state, op, values):
    """One token's result, and the state after it."""
    rule = op.rule

    def cut(row, widths):
        return dict(zip(widths, np.split(row, np.cumsum(list(widths.values()))[:-1]), strict=True))

    def rms(x):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + op.norm.norm.epsilon)

    parts = cut(projection, rule.parts) | cut(convolved, {p: width for p, width in rule.parts.items() if p in "qkv"})
    heads, is_delta = np.arange(rule.value_heads), isinstance(rule, DeltaNet)
    key_head = heads % rule.key_heads if is_delta and rule.tiled else heads // (rule.value_heads // rule.key_heads)
    q, k = (parts[part].reshape(rule.key_heads, -1)[key_head] for part in "qk")
    v, z = (parts[part].reshape(rule.value_heads, -1) for part in "vz")
    step = np.logaddexp(0, parts["a"] + values[op.step_bias.name])
    state = state * np.exp(values[op.decay_rates.name] * step)[:, None, None]
    gate, weight = ACTIVATIONS["silu"](z), values[op.norm.weight.name]
    if is_delta:
        q, k = (x / np.sqrt((x * x).sum(-1, keepdims=True) + 1e-6) for x in (q, k))
        change = (v - np.einsum("hkv,hk->hv", state, k)) / (1 + np.exp(-parts["b"][:, None]))
        state = state + k[:, :, None] * change[:, None]
        return (rms(np.einsum("hkv,hk->hv", state, q) / math.sqrt(rule.key_size)) * weight * gate).ravel(), state
    state = state + k[:, :, None] * (step[:, None] * v)[:, None]
    y = np.einsum("hkv,hk->hv", state, q) + values[op.skip.name][:, None] * v
    return rms((y * gate).reshape(rule.norm_groups, -1)).ravel() * weight, state


def scan(advance, rows, store, step):
    """Carry each sequence's state through its rows of `rows`, a tuple of buffers."""
    reads, writes = step.slots
    written = writes[writes != NO_SLOT].tolist()
    assert len(set(written)) == len(written) and not set(written) & set(reads.tolist())
    results = []
    for slot, start, stop in zip(reads, step.starts, step.starts[1:], strict=False):
        state = np.zeros(store.shape[1:]) if slot == NO_SLOT else store[slot]
        for token in range(start, stop):
            result, state = advance(*(each[token] for each in rows), state)
            results.append(result)
            if writes[token] != NO_SLOT:
                store[writes[token]] = state
    return np.stack(results)


def gumbel(key, vocabulary):
    def mix(x):
        x = (x ^ x >> 16) * np.uint32(0x7FEB352D)
        x = (x ^ x >> 15) * np.uint32(0x846CA68B)
        return x ^ x >> 16

    h = mix(mix(np.arange(vocabulary, dtype=np.uint32) ^ np.uint32(key & 0xFFFFFFFF)) + np.uint32(key >> 32))
    return -np.log(-np.log(((h >> 9) + 0.5) / 2**23))


def _keep_mass(scores, rank, mass):
    """Keep tokens by ascending rank until they hold `mass`."""
    order = np.argsort(rank, kind="stable")
    held = np.cumsum(np.exp(log_softmax(scores.astype(float)))[order])
    return np.where(rank <= rank[order[min(np.searchsorted(held, mass), len(order) - 1)]], scores, -np.inf)


def process(logits, draw, history):
    """The scores before the noise. `history` is the sequence up to and including the drawn row's token."""
    how, scores = draw.sampling, np.array(logits, np.float32)
    if draw.bias is not None:
        scores[draw.bias.token_ids] += draw.bias.values
    if draw.mask is not None:
        scores[np.unpackbits(draw.mask.view(np.uint8), bitorder="little")[: len(scores)] == 0] = -np.inf
    scores[np.isnan(scores)] = -np.inf
    seen = np.unique(np.asarray(history, int))
    scores[seen] = np.where(
        scores[seen] > 0, scores[seen] / how.repetition_penalty, scores[seen] * how.repetition_penalty
    )
    counts = np.bincount(np.asarray(history[draw.prompt_length :], int), minlength=len(scores))
    scores -= (how.frequency_penalty * counts + how.presence_penalty * (counts > 0)).astype(np.float32)
    if how.temperature == 0 or scores.max() == -np.inf:
        return scores
    scores /= np.float32(how.temperature)
    if 0 < how.top_k < len(scores):
        scores = np.where(scores >= np.sort(scores)[-how.top_k], scores, -np.inf)
    if how.top_p < 1:
        scores = _keep_mass(scores, -scores, how.top_p)
    if how.min_p > 0:
        scores = np.where(scores >= scores.max() + math.log(how.min_p), scores, -np.inf)
    if how.typical_p < 1:
        logprobs = log_softmax(scores.astype(float))
        finite = logprobs[np.isfinite(logprobs)]
        scores = _keep_mass(scores, np.abs(logprobs - (np.exp(finite) * finite).sum()), how.typical_p)
    return scores.astype(np.float32)


def sample(logits, draw, history):
    scores = process(logits, draw, history)
    noise = gumbel(draw.key, len(scores)) if draw.sampling.temperature else 0
    token = NO_TOKEN if scores.max() == -np.inf else int(np.argmax(scores + noise))
    logprobs = None
    if draw.logprobs is not None:
        row = log_softmax(logits.astype(float))
        top = np.argsort(-row, kind="stable")[: draw.logprobs]
        logprobs = Logprobs(float(row[token]), {int(t): float(row[t]) for t in top})
    return Drawn(token, logprobs, logits if draw.keep_logits else None, scores if draw.keep_scores else None)


class Done:
    def __init__(self, drawn):
        self.drawn = drawn

    def result(self):
        return self.drawn


class ReferenceBackend:
    """Runs steps in float64. A slot that was never written holds NaN."""

    def __init__(self, spec, weights, limits=None, cache="float32"):
        self.limits = limits or Limits(page_size=4, pages=256, step_tokens=64, step_draws=64, slots=64)
        self.program = lower(spec, Precision(FLOAT32, FLOAT32, FLOAT32, cache=cache))
        self.values = {w.name: weights[w.name].read(0, w.shape[0]).astype(float) for w in self.program.weights}
        pages = (self.limits.pages, self.limits.page_size)
        self.placement = Placement("reference", (), math.prod(pages), 0)
        self.history = np.full(pages, -1)
        self.kv = {
            store: np.full((*pages, 2, store.kv_heads, store.head_size), np.nan)
            for store in stores_of(self.program.ops)
            if isinstance(store, KeyValues)
        }
        self.kv |= {
            store: np.full((*pages, 1, store.size), np.nan)
            for store in stores_of(self.program.ops)
            if isinstance(store, Latents)
        }
        self.states = {
            store: np.full((self.limits.slots, *store.shape), np.nan)
            for store in stores_of(self.program.ops)
            if isinstance(store, SlotStore)
        }
        self.previous = []

    def submit(self, step):
        for source, target in step.copies:
            for store in (self.history, *self.kv.values()):
                store[target] = store[source]
        tokens = np.array([t if t >= 0 else max(self.previous[~t].token, 0) for t in step.tokens])
        self._store(self.history, step, tokens)
        buffers, hidden = {}, {}
        for op in self.program.ops:
            if op.weights and op.weights[0].layer is not None:
                hidden.setdefault(op.weights[0].layer, buffers[stream_of(self.program.spec)])
            result = self._run(op, buffers, step, tokens)
            buffers[op.out] = buffers[op.out] + result if op.accumulate else result
            if isinstance(op, Normalize) and op.scalar:
                buffers[op.out] = buffers[op.out] * self.values[op.scalar.name]
        self.previous = [
            sample(row.astype(np.float32), draw, self._load(self.history, step, draw.sequence, draw.row))
            for row, draw in zip(buffers[self.program.logits], step.draws, strict=True)
        ]
        hidden[len(hidden)] = self._last_hidden(buffers[stream_of(self.program.spec)])
        tapped = [Drawn(NO_TOKEN, hidden=[hidden[depth][tap.rows] for depth in tap.depths]) for tap in step.taps]
        return Done(self.previous + tapped)

    def close(self):
        self.kv = None

    def _last_hidden(self, stream):
        *_, before, head = self.program.ops
        return (
            normalize(stream, head.norm, self.values)
            if isinstance(before, Pick)
            else linear(stream, before, self.values)
        )

    def _run(self, op, buffers, step, tokens):
        match op:
            case Embed():
                return op.scale * self.values[op.table.name][tokens if op.index == "token" else step.positions]
            case Normalize():
                rows = buffers[op.source].copy()
                rows[:, op.columns] = normalize(rows[:, op.columns], op.norm, self.values)
                return rows
            case Modulate():
                looked_up, projected = (buffers[term][:, op.columns] for term in (op.looked_up, op.projected))
                return op.scale * buffers[op.source] * (looked_up + normalize(projected, op.norm, self.values))
            case Linear():
                return linear(buffers[op.source], op, self.values)
            case LinearByHead():
                return linear_by_head(buffers[op.source], op, self.values)
            case SparseUp():
                return sparse_up(buffers[op.source], buffers[op.selector], op, self.values)
            case SparseDown():
                return sparse_down(buffers[op.source], op, self.values)
            case Route():
                return route(buffers[op.source], op, self.values)
            case Experts():
                return experts(buffers[op.source], buffers[op.routes], op, self.values)
            case Pick():
                return buffers[op.source][[draw.row for draw in step.draws]]
            case Convolve() | Recur():
                advance = partial(convolve if isinstance(op, Convolve) else recur, op=op, values=self.values)
                return scan(advance, [buffers[each] for each in op.inputs], self.states[op.store], step)
            case Attend():
                q, k, v = split_heads(buffers[op.source], step.positions, op, self.values)
                if op.writes_stores:
                    if op.store.encoding == "int8":
                        k, v = in_eight_bits(k, spread=True), in_eight_bits(v)
                    self._store(self.kv[op.store], step, np.stack([k, v], 1))
                rows, sinks = [], op.sinks and self.values[op.sinks.name]
                for sequence, (start, stop) in enumerate(zip(step.starts, step.starts[1:], strict=False)):
                    kv, positions = self._load(self.kv[op.store], step, sequence, stop - 1), step.positions[start:stop]
                    rows.append(attend(q[start:stop], positions, kv[:, 0], kv[:, 1], op.attention, sinks))
                return gate_heads(np.concatenate(rows), buffers[op.source], op.attention)
            case AttendLatent():
                q, stored = split_latents(*(buffers[each] for each in op.inputs), step.positions, op, self.values)
                if op.store.encoding == "int8":
                    stored = np.dstack([in_eight_bits(x, spread=True) for x in np.dsplit(stored, [op.attention.rank])])
                self._store(self.kv[op.store], step, stored)
                spec, rows = op.attention, []
                for sequence, (start, stop) in enumerate(zip(step.starts, step.starts[1:], strict=False)):
                    keys = self._load(self.kv[op.store], step, sequence, stop - 1)
                    rows.append(
                        attend(q[start:stop], step.positions[start:stop], keys, keys[..., : spec.rank], spec.absorbed)
                    )
                return np.concatenate(rows)
        raise NotImplementedError(f"The reference has no form of the op {type(op).__name__}.")

    def _store(self, store, step, rows):
        sequences = np.repeat(np.arange(len(step.page_tables)), np.diff(step.starts))
        page, slot = np.divmod(step.positions, self.limits.page_size)
        store[step.page_tables[sequences, page], slot] = rows

    def _load(self, store, step, sequence, last_row):
        return np.concatenate(store[step.page_tables[sequence]])[: step.positions[last_row] + 1]
