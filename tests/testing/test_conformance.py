import re
from contextlib import closing

import numpy as np
import pytest

from tests.support.commands import turnout
from tests.testing.faulty import adapters, architectures, blocks, kernels, losses, meshes, optimizers, others
from turnout import UserError
from turnout.api import Kernels, LossBuilder, Unavailable
from turnout.registry.discovery import Registry
from turnout.testing import assert_conforms, check_component, load_component
from turnout.testing.conformance import findings
from turnout.testing.lab import Lab
from turnout.testing.operations import OPERATIONS
from turnout_plugins.losses.plain import cross_entropy

BUILT_INS = [
    (offer.kind, offer.qualified_name)
    for offer in Registry.installed().offers
    if offer.plugin == "turnout" and offer.kind not in ("source", "logger") and offer.component.name != "tasks"
]
"""Those that need no file and no service."""
QUICKER = {"turnout/samples": ["max_tokens=3"]}
FAULTS = {
    f"{module.__name__.rpartition('.')[2]}: {name}": fault
    for module in (adapters, architectures, blocks, kernels, losses, meshes, optimizers, others)
    for name, fault in module.FAULTS.items()
}


@pytest.fixture(scope="module")
def lab():
    with closing(Lab(live=True)) as lab:
        yield lab


def problems(component, lab):
    return [str(finding) for finding in findings(component, lab) if finding.problem]


@pytest.mark.parametrize(("kind", "name"), BUILT_INS)
def test_every_built_in_conforms(kind, name, lab):
    assert problems(load_component(kind, name, *QUICKER.get(name, ())), lab) == []


@pytest.mark.parametrize("options", ["cp=2", "tp=2", "pp=2"])
def test_every_axis_of_the_built_in_mesh_conforms(options, lab):
    assert problems(load_component("mesh", "fsdp", options), lab) == []


def test_a_source_a_logger_and_an_optimizer_that_gathers_conform(lab, tmp_path):
    np.save(tmp_path / "tokens.npy", np.arange(9000, dtype=np.uint16))
    source = load_component("source", "npy", f"path={tmp_path / 'tokens.npy'}")
    for component in (source, load_component("logger", "tensorboard"), optimizers.Builder()):
        assert problems(component, lab) == []


@pytest.mark.parametrize(("component", "message"), FAULTS.values(), ids=FAULTS)
def test_a_faulty_plugin_fails_with_an_explanation(component, message, lab):
    seen = []
    for finding in findings(component, lab):
        if finding.problem and re.search(message, finding.problem):
            return
        seen.append(str(finding))
    pytest.fail("\n".join(seen))


def test_every_operation_of_the_kernels_has_calls():
    methods = {name for name, member in vars(Kernels).items() if callable(member) and not name.startswith("_")}
    assert methods - {"resolve", "recorder"} == OPERATIONS.keys()


def test_what_cannot_be_checked_is_reported_and_does_not_fail():
    class Elsewhere(kernels.Tanh):
        def resolve(self, device, precision):
            raise Unavailable("they need a TPU")

    class Undivided(LossBuilder):
        def build(self):
            def loss(hidden, head, labels, grad):
                if head.merge is not None:
                    raise UserError("Set mesh.tp=1.")
                return cross_entropy(hidden, head, labels, grad)

            return loss

    unopened = others.logger(len, start=lambda run: pytest.fail("The logger was opened."))
    for component, reason in ((Elsewhere(), "they need a TPU"), (Undivided(), "mesh.tp=1"), (unopened, "--live")):
        assert_conforms(component)
        assert re.search(f"Not checked: .*{reason}", str(list(check_component(component))[-1]))


def test_assert_conforms_names_each_failed_check():
    with pytest.raises(AssertionError, match=r"Tanh fails these checks:\nEach overridden operation"):
        assert_conforms(kernels.Tanh())


def test_the_command_finds_the_kernels_of_an_unpackaged_plugin_on_every_rank():
    arguments = ("block", "optimized", "kernels=tanh", "--plugin", kernels.__file__)
    output = turnout("plugins", "verify", *arguments, status=1, fresh=True).stdout
    assert "FAIL If it claims the standard layout" in output
    assert "ok   If it states a split" in output
