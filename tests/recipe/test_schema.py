import json

import jsonschema
import pytest
import yaml

from tests.support.commands import turnout
from turnout.recipe.merging import built_in_recipes


@pytest.fixture(scope="module")
def validator():
    schema = json.loads(turnout("schema").stdout)
    jsonschema.Draft202012Validator.check_schema(schema)
    return jsonschema.Draft202012Validator(schema)


@pytest.mark.parametrize("name", built_in_recipes())
def test_the_schema_accepts_each_built_in_recipe(validator, name):
    assert list(validator.iter_errors(yaml.safe_load(built_in_recipes()[name].read_text()))) == []


@pytest.mark.parametrize(
    "text",
    [
        "lr: 1",
        "block: nonesuch",
        "precision: {name: pure, param_dtype: bf16}",
        "optimizer: {lr: fast}",
        "model: {norm: x}",
    ],
)
def test_the_schema_rejects_what_the_loader_rejects(validator, text):
    assert not validator.is_valid(yaml.safe_load(text))
