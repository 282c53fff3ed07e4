"""`llamapy graph`: show the graph that a model records, and where its tensors live."""

import json
from argparse import Namespace

from ..analysis.views.graph_listing import as_mermaid, as_text, graph_facts
from ..errors import whole_number
from .common import load_model


def main(options: Namespace) -> None:
    layers = None if options.layers is None else whole_number("--layers", options.layers, 1)
    with load_model(options) as model:
        facts = graph_facts(model.graph, model.engine.runner.placement, options.fused)
    show = as_mermaid if options.format == "mermaid" else as_text
    print(json.dumps(facts, indent=2) if options.json else show(facts, layers))
