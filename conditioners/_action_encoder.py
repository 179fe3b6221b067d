"""The action encoder of all vector schemes. Sharing it leaves the injection method as their only difference."""

from torch import Tensor, nn

from ioi_lightning.conditioner import Conditioner, Controls, Spec

_MIN_HIDDEN_WIDTH = 512


class VectorConditioner(Conditioner):
    """Encode the vector controls of each latent frame with an MLP, into an embedding (B, F, tokens, D).

    Args:
        spec: The shapes of the backbone and the controls.
        tokens: The number of action tokens per latent frame.
        size: The width of the two hidden layers.
    """

    requires = ("joints",)
    reads = "vectors"

    def __init__(self, spec: Spec, tokens: int = 1, size: int | None = None) -> None:
        super().__init__(spec)
        hidden_width = size or max(_MIN_HIDDEN_WIDTH, spec.width)
        self.encoder = nn.Sequential(
            nn.Linear(spec.stride * spec.vectors, hidden_width),
            nn.GELU(),
            nn.Linear(hidden_width, hidden_width),
            nn.GELU(),
            nn.Linear(hidden_width, tokens * spec.width),
            nn.Unflatten(-1, (tokens, spec.width)),
            nn.LayerNorm(spec.width),
        )

    def encode(self, controls: Controls) -> Tensor:
        actions = self.spec.by_latent_frame(controls.vectors).flatten(2)  # B F (stride vectors)
        return self.encoder(actions)
