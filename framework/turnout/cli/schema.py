"""`turnout schema`"""

__lazy_modules__ = ["turnout.recipe.schema"]

import json

from turnout.cli.plugins import Files, registry_with
from turnout.recipe.schema import recipe_schema


def schema(files: Files = None) -> None:
    """Print a JSON Schema of recipes, with the installed plugins' options, for completion in editors."""
    print(json.dumps(recipe_schema(registry_with(files)), indent=1))
