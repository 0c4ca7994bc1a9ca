"""`turnout schema`"""

import json

from turnout.cli.plugins import Files, registry_with


def schema(files: Files = None) -> None:
    """Print a JSON Schema of recipes, with the installed plugins' options, for completion in editors."""
    from turnout.recipe.schema import recipe_schema

    print(json.dumps(recipe_schema(registry_with(files)), indent=1))
