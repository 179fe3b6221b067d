"""Every bundled scheme passes the contract, and each check detects the defect that it targets."""

from pathlib import Path

import pytest
import torch
from torch import nn

from ioi_lightning import InputError, contract
from ioi_lightning.head import PixelHead
from ioi_lightning.models.schemes import Scheme, load_scheme_class
from ioi_lightning.plugins.registry import SCHEMES

DOCS_DIRECTORY = Path(__file__).parents[2] / "docs"
FILM_PATH = DOCS_DIRECTORY / "examples/film.py"
FiLM = load_scheme_class(str(FILM_PATH))


@pytest.mark.slow
@pytest.mark.parametrize("check", contract.CHECKS, ids=lambda check: check.__name__)
@pytest.mark.parametrize("scheme", [*SCHEMES.list_names(), str(FILM_PATH)], ids=lambda scheme: Path(scheme).stem)
def test_scheme_passes_the_contract(scheme, check):
    check(Scheme(scheme))


class DelayedActions(FiLM):
    def encode(self, controls):
        return super().encode(controls._replace(joints=controls.joints.roll(1, 1)))


class ConstantActions(FiLM):
    def encode(self, controls):
        return super().encode(controls.map(torch.ones_like))


class UnusedParameter(FiLM):
    def __init__(self, spec):
        super().__init__(spec)
        self.unused = nn.Linear(1, 1)


class BatchCentered(FiLM):
    def encode(self, controls):
        return super().encode(controls.map(lambda joints: joints - joints.mean(0)))


class Stateful(FiLM):
    def encode(self, controls):
        self.last_embedding = super().encode(controls)
        return self.last_embedding

    def enter(self, stream, embedding):
        return stream._replace(tokens=stream.tokens + self.last_embedding[:, :, None, :1])


class UnfreezesBackbone(FiLM):
    def __init__(self, spec):
        super().__init__(spec)

        def unfreeze_block(_, arguments):
            arguments[0].requires_grad_()

        self.wrappers["0"].register_forward_pre_hook(unfreeze_block)


def add_head(finish_frames):
    """Return a scheme whose head returns ``finish_frames(decoded, gain)``."""

    class Head(PixelHead):
        def __init__(self, spec, size):
            super().__init__(spec, size)
            self.gain = nn.Parameter(torch.ones(()))
            self.offset = nn.Parameter(torch.zeros(()))

        def forward(self, inputs):
            return finish_frames(inputs.decoded, self.gain) + self.offset

    class SchemeWithHead(FiLM):
        pixel_head = Head

    return SchemeWithHead


@pytest.mark.parametrize(
    ("scheme_class", "check", "message"),
    [
        (DelayedActions, contract.check_actions_align_with_frames, "should act mainly on latent frame"),
        (ConstantActions, contract.check_output_depends_on_actions, "ignores 'joints'"),
        (UnusedParameter, contract.check_every_parameter_has_a_gradient, "unused.weight gets no gradient"),
        (BatchCentered, contract.check_clips_are_independent, "depends on another clip"),
        (Stateful, contract.check_calls_are_stateless, "depends on an earlier call"),
        (UnfreezesBackbone, contract.check_backbone_stays_frozen, r"blocks\.0\..* is not frozen"),
        (add_head(lambda frames, gain: gain * frames[:, :1]), contract.check_pixel_head, r"returns \(2, 1, 32"),
        (add_head(lambda frames, gain: gain * frames.flip(0)), contract.check_pixel_head, "on another frame"),
        (add_head(lambda frames, gain: frames), contract.check_pixel_head, "gain gets no gradient"),
    ],
)
def test_check_detects_a_defective_scheme(scheme_class, check, message):
    with pytest.raises(contract.ContractError, match=message):
        check(scheme_class)


def test_guide_contains_the_example_and_it_passes_ioi_check(invoke_cli):
    assert FILM_PATH.read_text() in (DOCS_DIRECTORY / "guides/custom-scheme.md").read_text()
    status, output = invoke_cli("check", FILM_PATH)
    assert status == 0
    assert output.count("ok") == len(contract.CHECKS)


def test_option_names_and_types_are_validated():
    assert Scheme("mkai").stored_options == {"every": 2, "size": None, "controls": []}
    with pytest.raises(InputError, match="Did you mean 'conditioner.every'"):
        Scheme("mkai", {"evry": 1})
    with pytest.raises(InputError, match="conditioner.every is 'two'"):
        Scheme("mkai", {"every": "two"})


def test_file_without_a_scheme_is_rejected(tmp_path):
    (tmp_path / "empty.py").write_text("x = 1")
    with pytest.raises(InputError, match="exactly one"):
        load_scheme_class(str(tmp_path / "empty.py"))
