"""`lint-imports` keeps the packages in layers. This keeps the modules within them free of circles."""

from graphlib import TopologicalSorter

import grimp


def test_imports_have_no_circle():
    """Imports inside functions, and those for type checking, count too."""
    graph = grimp.build_graph("unstall", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    for module in imports:
        # The top package imports its public names only when they are first used, and the compiled module counts as it.
        imports[module] -= {"unstall"}
    order = list(TopologicalSorter(imports).static_order())  # a CycleError lists the circle
    assert order.index("unstall.ir.ops") < order.index("unstall.model")
