"""A template is untrusted: whatever it does, it ends soon and in bounded memory. Honest ones are left alone."""

import tracemalloc

import pytest
from jinja2.sandbox import ImmutableSandboxedEnvironment

from unstall.core.errors import ArgumentError, CheckpointError
from unstall.text.sandbox import budget, render

BIG = "{% set big = 'ab' * 500000 %}"


def doubled(start, step, end=""):
    loop = "{% for _ in range(99) %}{% set n.x = " + step + " %}{% endfor %}"
    return "{% set n = namespace(x=" + start + ") %}" + loop + end


def tower(use):
    """A few tuples that stand for 2**99 items, and a second such that is equal to it."""
    twin = "{% set twin = n.x %}"
    return doubled("1", "(n.x, n.x)", twin) + doubled("1", "(n.x, n.x)", "{{ " + use + " }}")


ENDLESS = [
    "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
    "{% set r = range(99999) %}{% for a in r %}{% for b in r if false %}{% endfor %}{% endfor %}",
    "{% macro f(n) %}{% if n %}{% set a = f(n - 1) %}{% set b = f(n - 1) %}{% endif %}{% endmacro %}{{ f(60) }}",
    "{% for a in range(99999) recursive %}{% if loop.depth < 4 %}{{ loop(range(99999)) }}{% endif %}{% endfor %}",
]
GREEDY = [
    "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
    "{{ 9 ** (9 ** 9) }}",
    "{{ 'ab ' * 30000000 }}",
    "{{ 'ab ' * 1000000 }}",
    "{{ (999999999 * [1]) | length }}",
    "{% autoescape 'a' | center(999999999) %}{% endautoescape %}{{ 'a' | center(999999999) }}",
    "{{ 'a'.ljust(999999999) }}",
    "{{ ('\t' * 9999).expandtabs(99999) }}",
    "{{ ('a\n' * 99999) | indent(99999) }}",
    "{{ ['a'] | map('center', 999999999) | list }}",
    "{{ '%999999999d' % 1 }}",
    "{{ '%*d' | format(999999999, 1) }}",
    "{{ '{:999999999}'.format(1) }}",
    "{{ '{0:{1}}'.format(1, 999999999) }}",
    "{{ ('{:999999999}' | attr('format'))(1) }}",
    "{{ 1 | round(-999999999) }}",
    "{{ [1] | batch(999999999, 0) | list }}",
    "{{ [1] | slice(999999999) | list }}",
    "{{ [[1]] | tojson(indent=999999999) }}",
    "{{ (('f' * 999999) | int(base=16)) // 3 }}",
    "{{ strftime_now('%999Y' * 99999) }}",
    BIG + "{{ ('{0}' * 999).format(big) }}",
    BIG + "{{ ('%(a)s' * 999) % {'a': big} }}",
    BIG + "{{ big.replace('a', big) }}",
    BIG + "{{ big | replace('', big) }}",
    BIG + "{{ big.translate({97: big}) }}",
    BIG + "{{ big.join(range(999) | map('string')) }}",
    BIG + "{{ range(999) | join(big) }}",
    BIG + "{{ big.rfind('ab' * 99999 ~ 'c') }}",
    BIG + "{{ big | wordwrap(1, wrapstring=big) }}",
    BIG + "{{ [big] * 999 }}",
    BIG + "{{ namespace(x=[big] * 999) }}",
    BIG + "{{ " + " ~ ".join(["big"] * 999) + " }}",
    BIG + "{% set all %}{% for _ in range(999) %}{{ big }}{% endfor %}{% endset %}",
    BIG + "{% set n = namespace(x=0) %}{% for i in range(999) %}{% set n.x = [n.x, big[i:]] %}{% endfor %}",
    doubled("'a'", "n.x ~ n.x"),
    doubled("[1]", "n.x + n.x"),
    doubled("3", "n.x * n.x"),
    doubled("'\"'", "n.x | tojson"),
]
SLOW_TO_TRACE = [
    *map(tower, ["n.x", "n.x == twin", "n.x is eq twin", "{n.x: 1}", "{}[n.x]", "{}.get(n.x)", "n.x | trim"]),
    "a" * 600_000,
    "".join(f"{{% if a %}}{{% set v{index} = 1 %}}{{% endif %}}" for index in range(2100)),
]


@pytest.mark.parametrize("template", ENDLESS)
def test_endless_work_is_stopped(template, monkeypatch):
    monkeypatch.setattr(budget, "_SECONDS", 0.05)
    with pytest.raises(CheckpointError, match=r"ran past its limit.*chat_template="):
        render(template, {})


@pytest.mark.parametrize("template", GREEDY, ids=lambda template: template[-50:])
def test_a_greedy_template_is_stopped_before_it_takes_the_memory(template, monkeypatch):
    monkeypatch.setattr(budget, "_SECONDS", 60)
    tracemalloc.start()
    try:
        with pytest.raises(CheckpointError, match=r"(MiB of memory|bits|characters|deeply).*chat_template="):
            render(template, {})
        assert tracemalloc.get_traced_memory()[1] < 100 * 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("template", SLOW_TO_TRACE, ids=lambda template: template[-30:])
def test_what_is_too_large_to_go_through_is_refused(template, monkeypatch):
    monkeypatch.setattr(budget, "_BYTES", 2**20)
    with pytest.raises(CheckpointError, match=r"MiB of memory|characters|too many to compile"):
        render(template, {})


@pytest.mark.parametrize("call", ["lipsum(999999999)", "(1).to_bytes(999999999, 'big')", "'a'.encode('punycode')"])
def test_what_no_chat_needs_is_not_offered(call):
    with pytest.raises(ArgumentError, match=r"undefined|not offered"):
        render("{{ " + call + " }}", {})


def test_a_long_chat_may_be_gathered_in_one_string():
    template = (
        "{% set n = namespace(text='') %}{% for m in messages %}{% set n.text = n.text + m.content | trim %}"
        "{% endfor %}{{ n.text.replace('b', 'cc').split('!')[0] }}"
    )
    assert render(template, {"messages": [{"content": "ab" * 1000}] * 1000}) == "acc" * 1_000_000


def test_guards_change_no_result():
    template = """
        {% macro pair(a, b=2) %}{{ a ~ b }}{{ caller() if caller }}{% endmacro %}{% call pair(*[1]) %}c{% endcall %}
        {% for k, v in d | dictsort if v is not none %}{{ loop.length }}{{ loop.cycle(k, v) }}{% else %}no{% endfor %}
        {{ d.a }} {{ d.missing is defined }} {{ d.get('z', 3) }} {{ d.items() | list }} {{ 'a' in d }} {{ 1 < 2 < 3 }}
        {{ '%s-%3d' % ('a', 2) }} {{ '{}:{x:>4}'.format(1, x=2) }} {{ 2 ** 10 - 7 % 4 }} {{ 2 ** -1 }} {{ [1] * 2 }}
        {{ [d] | selectattr('a', 'eq', 1) | map(attribute='b') | join(', ') | indent(2, true) }} {{ 4 is even }}
        {% filter upper %}{{ 'abc'[::-1] }}{% endfilter %} {% set t | trim %} x {% endset %}{{ t }} {{ dict(a=1) }}
    """
    variables = {"d": {"a": 1, "b": "two", "c": None}}
    plain = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True).from_string(template)
    assert render(template, variables) == plain.render(variables)


@pytest.mark.parametrize("change", ["append(1)", "pop(0)"])
def test_a_template_may_no_more_change_its_own_list_than_under_transformers(change):
    template = "{% set queue = namespace(ids=[0]) %}{% set _ = queue.ids." + change + " %}"
    with pytest.raises(Exception, match="unsafe"):
        ImmutableSandboxedEnvironment().from_string(template).render()
    with pytest.raises(ArgumentError, match="unsafe"):
        render(template, {})
