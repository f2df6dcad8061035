"""No files import each other in a circle, even late or only for their types."""

from graphlib import TopologicalSorter

import grimp


def test_no_files_import_each_other_in_a_circle():
    graph = grimp.build_graph("corpusmill", cache_dir=None)
    # An import of the stub `_keywords` is taken for one of the package itself.
    imports = {
        module: graph.find_modules_directly_imported_by(module) - {"corpusmill"}
        for module in graph.modules
    }
    order = list(TopologicalSorter(imports).static_order())  # A circle raises, and is named.
    assert order.index("corpusmill._train.step") < order.index("corpusmill._train.fit")
