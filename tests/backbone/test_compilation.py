"""``torch.compile`` on the backbone's blocks."""

import pytest
import torch

from conditioners.none import NoActions
from ioi_lightning.backbone.adapter import TextEmbedding
from ioi_lightning.backbone.registry import FAMILIES

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.class_name)
def test_compiled_blocks_match_eager_and_share_graphs_across_prompt_lengths(family, monkeypatch):
    torch.compiler.reset()
    graph_sources = []

    def record_graph(graph, _):
        graph_sources.append(graph.code)
        return graph.forward

    original_compile = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda function, **options: original_compile(function, backend=record_graph, **options)
    )
    transformer = family.get_model_class()(**family.build_test_config(4)).requires_grad_(False)
    eager, compiled = (family.build_adapter(transformer) for _ in range(2))
    compiled.compile_blocks(NoActions(None))
    for token_count in (1, 5, 20):
        counts = torch.tensor([[1.0] * token_count + [512 - token_count]])
        text = TextEmbedding(torch.randn(1, token_count + 1, 8), counts)
        inputs = torch.randn(1, 4, 2, 4, 4), torch.tensor([[0.0, 500]]), text, 1, NoActions(None), None
        torch.testing.assert_close(compiled(*inputs), eager(*inputs), atol=1e-5, rtol=1e-4)
    assert len(graph_sources) == 2, "Expected one graph for the last block, and one for the others."
    assert not any("complex" in source for source in graph_sources)
