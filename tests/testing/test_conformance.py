import pytest

from tests.support.commands import turnout
from tests.testing import faulty
from turnout.registry.discovery import Registry
from turnout.testing import assert_conforms, check_component, load_component

BUILT_INS = [
    (offer.kind, offer.qualified_name)
    for offer in Registry.installed().offers
    if offer.plugin == "turnout" and offer.kind not in ("source", "logger")
]


@pytest.mark.parametrize(("kind", "name"), BUILT_INS)
def test_every_built_in_conforms(kind, name):
    findings = list(check_component(load_component(kind, name)))
    assert len(findings) > 1
    assert [str(finding) for finding in findings if finding.problem] == []


@pytest.mark.parametrize(
    ("builder", "message"),
    [
        (faulty.Peeking, "sees the future"),
        (faulty.Bypassing, "bypasses the attention function"),
        (faulty.Noisy, "Two calls gave two results"),
        (faulty.Renamed, "claims the standard layout, but its parameters differ: blocks.0.extra"),
        (faulty.Missplit, "away from one process's"),
        (faulty.Repeating, "repeats or loses samples: .* never has 1 of them"),
        (faulty.Overlapping, "repeats or loses samples at step 1"),
        (faulty.Forgetful, "loses state on resume"),
        (faulty.Averaging, "Return a sum, not a mean"),
        (faulty.Unscaled, "loss scale changed the update"),
    ],
)
def test_a_faulty_plugin_fails_with_an_explanation(builder, message):
    with pytest.raises(AssertionError, match=message):
        assert_conforms(builder())


def test_the_command_fails_an_unpackaged_mesh_that_does_not_reduce_gradients():
    output = turnout("plugins", "verify", "mesh", "unreduced", "--plugin", faulty.__file__, status=1).stdout
    assert "FAIL On several ranks" in output
    assert "must reduce gradients" in output
